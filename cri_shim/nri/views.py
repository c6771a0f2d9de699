"""Pods and containers as plugins see them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from cri_shim.api import cri_pb2 as cri
from cri_shim.api import nri_pb2 as nri
from cri_shim.nri import resources
from cri_shim.oci import cdi, security_profiles
from cri_shim.oci.spec import HookStage, Linux, Process, Seccomp, Spec, decode_process
from cri_shim.oci.spec_resources import get_extended_limits
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod

HOOK_FIELDS: dict[HookStage, str] = {
    "prestart": "prestart",
    "createRuntime": "create_runtime",
    "createContainer": "create_container",
    "startContainer": "start_container",
    "poststart": "poststart",
    "poststop": "poststop",
}
_PROFILE_TYPES = {
    cri.SecurityProfile.RuntimeDefault: nri.SecurityProfile.RUNTIME_DEFAULT,
    cri.SecurityProfile.Unconfined: nri.SecurityProfile.UNCONFINED,
    cri.SecurityProfile.Localhost: nri.SecurityProfile.LOCALHOST,
    cri.SecurityProfile.OCI: nri.SecurityProfile.LOCALHOST,  # NRI's only type of custom profile
}


def build_pod_view(pod: Pod, addresses: Sequence[str]) -> nri.PodSandbox:
    """Return `pod` with `addresses`, which its record loses as soon as a stop begins."""
    config = pod.config
    view = nri.PodSandbox(
        id=pod.id,
        name=config.metadata.name,
        uid=config.metadata.uid,
        namespace=config.metadata.namespace,
        labels=config.labels,
        annotations=config.annotations,
        runtime_handler=pod.record.handler,
        pid=pod.pause_task.pid if pod.pause_task else 0,
        linux=nri.LinuxPodSandbox(
            pod_overhead=resources.convert_limits(config.linux.overhead),
            pod_resources=resources.convert_limits(config.linux.resources),
            resources=resources.convert_limits(cri.LinuxContainerResources()),
            cgroup_parent=pod.cgroup_parent,
            cgroups_path=pod.cgroup.oci_path,
        ),
    )
    if not pod.is_torn_down:
        view.ips.extend(addresses)
        for namespace_type, path in pod.namespace_paths.items():
            oci_type = "network" if namespace_type == "net" else namespace_type
            view.linux.namespaces.add(type=oci_type, path=str(path))
    return view


def build_static_view(container: Container, spec: Spec | None) -> nri.Container:
    """Return `container` with its `spec`, without the state and limits that change."""
    config = container.config
    lease = container.record.image_lease
    view = nri.Container(
        id=container.id,
        pod_sandbox_id=container.pod.id,
        name=config.metadata.name,
        labels=config.labels,
        created_at=container.record.created_at,
        cdi_devices=[nri.CDIDevice(name=name) for name in cdi.get_requested_devices(config)],
        image=nri.Image(
            name=lease.name, digest=lease.image_ref.partition("@")[2], config_digest=lease.image_id
        ),
    )
    if profile := security_profiles.get_seccomp_profile(config.linux.security_context):
        view.linux.seccomp_profile.profile_type = _PROFILE_TYPES[profile.profile_type]
        view.linux.seccomp_profile.localhost_ref = profile.localhost_ref or profile.oci_ref
    if spec:
        _add_spec(view, spec)
    elif container.record.process_spec:
        _add_process(view, decode_process(container.record.process_spec))
        view.linux.cgroups_path = container.cgroup.oci_path
    view.annotations.update(config.annotations)
    return view


def add_limits(view: nri.Container, limits: cri.LinuxContainerResources) -> None:
    """Add the CRI's `limits` to the static `view`."""
    view.linux.resources.MergeFrom(resources.convert_limits(limits))


def add_state(view: nri.Container, container: Container) -> None:
    """Add the current state and limits of `container` to its static `view`."""
    record = container.record
    add_limits(view, container.resources)
    view.pid = container.task.pid
    view.started_at = record.started_at
    view.state = nri.CONTAINER_RUNNING if container.is_running else nri.CONTAINER_CREATED
    if exit_status := record.exit_status:
        view.state = nri.CONTAINER_STOPPED
        view.finished_at = exit_status.finished_at
        view.exit_code = exit_status.code
        view.status_reason = exit_status.reason
        view.status_message = exit_status.message


def _add_spec(view: nri.Container, spec: Spec) -> None:
    view.annotations.update(spec.annotations)
    for mount in spec.mounts:
        view.mounts.add(
            destination=mount.destination,
            type=mount.type,
            source=mount.source,
            options=mount.options,
        )
    view.hooks.SetInParent()
    for stage, hooks in spec.hooks.items():
        for hook in hooks:
            getattr(view.hooks, HOOK_FIELDS[stage]).add(
                path=hook.path, args=hook.args, env=hook.env, timeout=_wrap_value(hook.timeout)
            )
    _add_process(view, spec.process)
    _add_linux(view.linux, spec.linux)


def _add_process(view: nri.Container, process: Process) -> None:
    user = process.user
    view.args.extend(process.args)
    view.env.extend(process.env)
    view.user.CopyFrom(nri.User(uid=user.uid, gid=user.gid, additional_gids=user.additional_gids))
    for rlimit in process.rlimits:
        view.rlimits.add(type=rlimit.type, hard=rlimit.hard, soft=rlimit.soft)
    view.linux.oom_score_adj.value = process.oom_score_adj
    if priority := process.io_priority:
        view.linux.io_priority.CopyFrom(
            nri.LinuxIOPriority(priority_class=priority.priority_class, priority=priority.priority)
        )
    if scheduler := process.scheduler:
        fields = {name: getattr(scheduler, name) for name in scheduler.__struct_fields__}
        view.linux.scheduler.CopyFrom(nri.LinuxScheduler(**fields))


def _add_linux(view: nri.LinuxContainer, linux: Linux) -> None:
    view.cgroups_path = linux.cgroups_path
    view.sysctl.update(linux.sysctl)
    for namespace in linux.namespaces:
        view.namespaces.add(type=namespace.type, path=namespace.path)
    for device in linux.devices or ():
        view.devices.add(
            path=device.path,
            type=device.type,
            major=device.major,
            minor=device.minor,
            file_mode=_wrap_value(device.file_mode),
            uid=_wrap_value(device.uid),
            gid=_wrap_value(device.gid),
        )
    for host_name, net_device in linux.net_devices.items():
        view.net_devices[host_name].name = net_device.name
    view.resources.CopyFrom(resources.convert_extended_limits(get_extended_limits(linux.resources)))
    for rule in linux.resources.devices:
        view.resources.devices.add(
            allow=rule.allow,
            type=rule.type,
            major=_wrap_value(rule.major),
            minor=_wrap_value(rule.minor),
            access=rule.access,
        )
    if rdt := linux.intel_rdt:
        view.rdt.clos_id.value = rdt.clos_id
        view.rdt.schemata.value.extend(rdt.schemata)
        view.rdt.enable_monitoring.value = rdt.enable_monitoring
    if linux.seccomp:
        view.seccomp_policy.MergeFromString(_convert_seccomp(msgspec.json.encode(linux.seccomp)))


@lru_cache(maxsize=8)
def _convert_seccomp(profile_json: bytes) -> bytes:
    """Return the serialized `LinuxSeccomp` for `profile_json`, which most containers share."""
    seccomp = msgspec.json.decode(profile_json, type=Seccomp)
    view = nri.LinuxSeccomp(default_action=seccomp.default_action)
    view.architectures.extend(seccomp.architectures or ())
    view.flags.extend(seccomp.flags or ())
    view.listener_path = seccomp.listener_path
    view.listener_metadata = seccomp.listener_metadata
    if seccomp.default_errno_ret is not None:
        view.default_errno.value = seccomp.default_errno_ret
    for rule in seccomp.syscalls or ():
        syscall = view.syscalls.add(
            names=rule.names, action=rule.action, errno_ret=_wrap_value(rule.errno_ret)
        )
        for argument in rule.args or ():
            syscall.args.add(
                index=argument.index,
                value=argument.value,
                value_two=argument.value_two,
                op=argument.op,
            )
    return view.SerializeToString()


def _wrap_value(value: int | None) -> Any:
    """Return `value` as the initializer of an Optional* message."""
    return None if value is None else {"value": value}
