"""Applying a merged adjustment to an OCI spec. It performs no I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

from cri_shim.api import nri_pb2 as nri
from cri_shim.errors import InvalidRequest
from cri_shim.nri.merge import REMOVAL_PREFIX
from cri_shim.nri.views import HOOK_FIELDS
from cri_shim.oci import devices, mounts, process
from cri_shim.oci import spec as oci
from cri_shim.oci.context import SpecDraft
from cri_shim.oci.hooks import HookCommand

NAMESPACE_FILES = {
    "cgroup": "cgroup",
    "ipc": "ipc",
    "mount": "mnt",
    "network": "net",
    "pid": "pid",
    "time": "time",
    "user": "user",
    "uts": "uts",
}
"""The name in /proc/PID/ns of each OCI namespace type."""

_DEFAULT_DEVICE_MODE = 0o666


def apply_adjustment(draft: SpecDraft, adjustment: nri.ContainerAdjustment) -> None:
    """Apply `adjustment` to `draft`, except for limits, classes and CDI devices.

    Raise `InvalidRequest` if a value is invalid.
    """
    spec = draft.spec
    linux = adjustment.linux
    spec.annotations = _edit_mapping(spec.annotations, adjustment.annotations)
    _edit_devices(draft, linux)
    _edit_mounts(spec, adjustment.mounts)
    _add_hooks(spec, adjustment.hooks)
    _edit_environment(spec.process, adjustment.env)
    _edit_process(spec.process, adjustment)
    _edit_namespaces(spec.linux, linux.namespaces)
    _edit_linux(spec.linux, linux)


def is_bind_mount(mount: nri.Mount) -> bool:
    """Return whether `mount` has the type or an option of a bind mount."""
    return mount.type == "bind" or not {"bind", "rbind"}.isdisjoint(mount.options)


def _edit_mapping[V](current: Mapping[str, V], changes: Mapping[str, V]) -> dict[str, V]:
    """Return `current` without the keys that `changes` removes, and with those that it sets."""
    edited = {key: value for key, value in current.items() if REMOVAL_PREFIX + key not in changes}
    return edited | {
        key: value for key, value in changes.items() if not key.startswith(REMOVAL_PREFIX)
    }


def _edit_mounts(spec: oci.Spec, changes: Iterable[nri.Mount]) -> None:
    edited = _edit_mapping(
        {mount.destination: mount for mount in spec.mounts},
        {mount.destination: _convert_mount(mount) for mount in changes},
    )
    spec.mounts = [edited[path] for path in sorted(edited, key=oci.get_path_depth)]
    spec.linux.rootfs_propagation = mounts.get_root_propagation(spec.mounts)


def _convert_mount(mount: nri.Mount) -> oci.Mount:
    options = list(mount.options)
    if not is_bind_mount(mount):
        return oci.Mount(mount.destination, mount.type, mount.source, options)
    if {"bind", "rbind"}.isdisjoint(options):
        options.insert(0, "rbind")  # runc detects a bind mount by its options only.
    return oci.Mount(mount.destination, "bind", mount.source, options)


def _edit_devices(draft: SpecDraft, changes: nri.LinuxContainerAdjustment) -> None:
    linux = draft.spec.linux
    paths = {device.path.removeprefix(REMOVAL_PREFIX) for device in changes.devices}
    previous = linux.devices or []
    # In a user namespace, `bind_renamed_devices` has replaced some devices by bind mounts.
    bound_paths = paths - {device.path for device in previous}
    draft.spec.mounts = [
        mount
        for mount in draft.spec.mounts
        if mount.destination not in bound_paths
        or mount.source != draft.device_sources.get(mount.destination)
    ]
    linux.devices = [device for device in previous if device.path not in paths]
    revoked = set(map(_get_device_numbers, previous)) - set(map(_get_device_numbers, linux.devices))
    linux.resources.devices = [
        rule
        for rule in linux.resources.devices
        if not (rule.allow and _get_device_numbers(rule) in revoked)
    ]
    for change in changes.devices:
        if not change.path.startswith(REMOVAL_PREFIX):
            device = _convert_device(change)
            devices.add_device(draft, device, device.path, "rwm" if device.type == "b" else "rw")
    linux.resources.devices += [
        oci.DeviceRule(
            allow=rule.allow,
            access=rule.access or "rwm",
            type=rule.type,
            major=_get_optional(rule, "major"),
            minor=_get_optional(rule, "minor"),
        )
        for rule in changes.resources.devices
    ]


def _get_device_numbers(device: oci.Device | oci.DeviceRule) -> tuple[str, int | None, int | None]:
    return device.type, device.major, device.minor


def _convert_device(device: nri.LinuxDevice) -> oci.Device:
    numbers = (device.major, device.minor)
    if device.type not in ("b", "c", "u", "p") or not all(0 <= part < 2**32 for part in numbers):
        raise InvalidRequest(
            f"the device {device.path} has the type {device.type!r} and the numbers"
            f" {device.major}:{device.minor}; expected b, c, u or p, and unsigned 32-bit numbers"
        )
    mode = _get_optional(device, "file_mode")
    return oci.Device(
        path=device.path,
        type="c" if device.type == "u" else device.type,
        major=device.major,
        minor=device.minor,
        file_mode=_DEFAULT_DEVICE_MODE if mode is None else mode & 0o7777,
        uid=device.uid.value,
        gid=device.gid.value,
    )


def _add_hooks(spec: oci.Spec, hooks: nri.Hooks) -> None:
    for stage, field_name in HOOK_FIELDS.items():
        for hook in getattr(hooks, field_name):
            if not hook.path.startswith("/"):
                raise InvalidRequest(f"the {stage} hook {hook.path!r} must be an absolute path")
            timeout = hook.timeout.value if hook.timeout.value > 0 else None
            command = HookCommand(path=hook.path, args=hook.args, env=hook.env, timeout=timeout)
            command.add_to_spec(spec, [stage])


def _edit_environment(spec_process: oci.Process, changes: Iterable[nri.KeyValue]) -> None:
    entries = {change.key: f"{change.key}={change.value}" for change in changes}
    for name in entries:
        if not name or "=" in name:
            raise InvalidRequest(f"the environment variable name {name!r} is empty or contains =")
    current = {entry.partition("=")[0]: entry for entry in spec_process.env}
    spec_process.env = process.merge_environment(_edit_mapping(current, entries).values())


def _edit_process(spec_process: oci.Process, adjustment: nri.ContainerAdjustment) -> None:
    linux = adjustment.linux
    if any("\0" in argument for argument in adjustment.args):
        raise InvalidRequest("args contains a NUL character")
    spec_process.args = list(adjustment.args) or spec_process.args
    rlimits = {rlimit.type: rlimit for rlimit in spec_process.rlimits}
    for rlimit in adjustment.rlimits:
        if rlimit.soft > rlimit.hard:
            raise InvalidRequest(f"{rlimit.type} has soft {rlimit.soft} above hard {rlimit.hard}")
        rlimits[rlimit.type] = oci.Rlimit(rlimit.type, rlimit.soft, rlimit.hard)
    spec_process.rlimits = list(rlimits.values())
    if linux.HasField("oom_score_adj"):
        if abs(score := linux.oom_score_adj.value) > 1000:
            raise InvalidRequest(f"oom_score_adj is {score}; expected -1000 to 1000")
        spec_process.oom_score_adj = score
    if linux.HasField("io_priority"):
        priority = linux.io_priority
        class_name = _get_enum_name(nri.IOPrioClass, priority.priority_class)
        spec_process.io_priority = (
            oci.IoPriority(class_name, priority.priority) if priority.priority_class else None
        )
    if linux.HasField("scheduler"):
        spec_process.scheduler = _convert_scheduler(linux.scheduler)


def _convert_scheduler(scheduler: nri.LinuxScheduler) -> oci.Scheduler | None:
    if scheduler.policy == nri.SCHED_NONE:
        return None
    return oci.Scheduler(
        policy=_get_enum_name(nri.LinuxSchedulerPolicy, scheduler.policy),
        nice=scheduler.nice,
        priority=scheduler.priority,
        flags=[_get_enum_name(nri.LinuxSchedulerFlag, flag) for flag in scheduler.flags],
        runtime=scheduler.runtime,
        deadline=scheduler.deadline,
        period=scheduler.period,
    )


def _edit_namespaces(linux: oci.Linux, changes: Iterable[nri.LinuxNamespace]) -> None:
    entries = {change.type: oci.Namespace(change.type, change.path) for change in changes}
    for key, entry in entries.items():
        if key.removeprefix(REMOVAL_PREFIX) not in NAMESPACE_FILES:
            raise InvalidRequest(
                f"the namespace type {key!r} is not one of {', '.join(NAMESPACE_FILES)}"
            )
        if entry.path and (not entry.path.startswith("/") or "\0" in entry.path):
            raise InvalidRequest(f"the {key} namespace {entry.path!r} must be an absolute path")
    current = {namespace.type: namespace for namespace in linux.namespaces}
    linux.namespaces = list(_edit_mapping(current, entries).values())


def _edit_linux(linux: oci.Linux, changes: nri.LinuxContainerAdjustment) -> None:
    linux.cgroups_path = changes.cgroups_path or linux.cgroups_path
    linux.sysctl = _edit_mapping(linux.sysctl, changes.sysctl)
    net_devices = {key: oci.NetDevice(device.name) for key, device in changes.net_devices.items()}
    linux.net_devices = _edit_mapping(linux.net_devices, net_devices)
    if changes.HasField("seccomp_policy"):
        linux.seccomp = _convert_seccomp(changes.seccomp_policy)
    if changes.HasField("memory_policy"):
        policy = changes.memory_policy
        linux.memory_policy = oci.MemoryPolicy(
            mode=_get_enum_name(nri.MpolMode, policy.mode),
            nodes=policy.nodes,
            flags=[_get_enum_name(nri.MpolFlag, flag) for flag in policy.flags],
        )
    if changes.rdt.remove:
        linux.intel_rdt = None
    for descriptor, wrapper in changes.rdt.ListFields():
        if descriptor.name != "remove":
            linux.intel_rdt = linux.intel_rdt or oci.IntelRdt()
            value = list(wrapper.value) if descriptor.name == "schemata" else wrapper.value
            setattr(linux.intel_rdt, descriptor.name, value)


def _convert_seccomp(policy: nri.LinuxSeccomp) -> oci.Seccomp:
    if not policy.default_action:
        raise InvalidRequest("seccomp_policy has no default_action")
    rules = [
        oci.SeccompRule(
            names=list(rule.names),
            action=rule.action,
            args=[
                oci.SeccompArgument(argument.index, argument.op, argument.value, argument.value_two)
                for argument in rule.args
            ],
            errno_ret=_get_optional(rule, "errno_ret"),
        )
        for rule in policy.syscalls
    ]
    return oci.Seccomp(
        default_action=policy.default_action,
        architectures=list(policy.architectures) or None,
        listener_path=policy.listener_path,
        listener_metadata=policy.listener_metadata,
        syscalls=rules,
        default_errno_ret=_get_optional(policy, "default_errno"),
        flags=list(policy.flags) or None,
    )


def _get_optional(message: Any, field_name: str) -> int | None:
    return getattr(message, field_name).value if message.HasField(field_name) else None


def _get_enum_name(enum_type: Any, number: int) -> str:
    """The names in NRI are those of the OCI spec."""
    if number not in enum_type.values():
        raise InvalidRequest(f"{number} is not a value of {enum_type.DESCRIPTOR.name}")
    return str(enum_type.Name(number))
