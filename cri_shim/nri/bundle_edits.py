"""Writing a merged adjustment to a container's bundle. All functions block."""

import dataclasses
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from cri_shim.api import cri_pb2 as cri
from cri_shim.api import nri_pb2 as nri
from cri_shim.cgroups.hierarchy import Cgroup, CgroupManager
from cri_shim.cgroups.resources import validate_resources
from cri_shim.config.containers import ContainersConfig
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.nri import resources, spec_edits
from cri_shim.nri.merge import REMOVAL_PREFIX
from cri_shim.oci import cdi, mounts, resource_classes, spec_resources
from cri_shim.pods import bundle
from cri_shim.pods.bundle import BundleSpec
from cri_shim.pods.container import Container

_SYSTEMD_PATH_PATTERN = re.compile(r"([^:]*):([\w.-]+):([\w.-]+)(?<!\.slice)", re.ASCII)
_PROPAGATIONS = {
    "rshared": cri.PROPAGATION_BIDIRECTIONAL,
    "rslave": cri.PROPAGATION_HOST_TO_CONTAINER,
}
_CGROUP_FS_TYPES = ("cgroup", "cgroup2")
_PRIVATE_FS_TYPES = ("tmpfs", "ramfs", "hugetlbfs", "devpts", "mqueue")
_HOST_PATHS_BY_FS_TYPE = {"proc": "/proc", "sysfs": "/sys", "devtmpfs": "/dev"}


def write_adjustment(
    container: Container,
    spec: BundleSpec,
    adjustment: nri.ContainerAdjustment,
    settings: ContainersConfig,
) -> cri.ContainerConfig:
    """Apply `adjustment` to the `spec` of `container`, with the classes in `settings`.

    Return the container's config with the host access that the adjustment adds, for admission.
    """
    context = spec.context
    draft = spec.draft
    linux = adjustment.linux
    additions = cri.ContainerConfig()
    _resolve_mounts(adjustment, additions)
    mounts.validate_mounts(dataclasses.replace(context, config=additions))
    _apply_classes(spec, linux.resources, settings)
    injected_names = cdi.get_requested_devices(context.config)
    names = [device.name for device in adjustment.cdi_devices if device.name not in injected_names]
    spec.builder.inject_cdi_devices(draft, context, list(dict.fromkeys(names)))
    spec_edits.apply_adjustment(draft, adjustment)
    _resolve_devices(linux, draft.device_sources, additions)
    _require_features(spec)
    limits = resources.adjust_limits(spec.result.resources, linux.resources)
    if linux.HasField("oom_score_adj"):
        limits.oom_score_adj = linux.oom_score_adj.value
    cgroups = container.pod.cgroups
    validate_resources(limits, cgroups)
    extended = resources.get_extended_values(linux.resources)
    spec_resources.replace_limits(draft.spec.linux, limits, extended, cgroups)
    if linux.cgroups_path not in ("", container.cgroup.oci_path):
        container.set_cgroup(_resolve_cgroup(linux.cgroups_path, cgroups))
        draft.spec.linux.cgroups_path = container.cgroup.oci_path
    spec.builder.adapt_draft(draft, context)
    spec.result = spec.builder.encode_draft(draft, context)._replace(resources=limits)
    bundle.replace_unused_spec(container, spec.result.spec)
    config = container.config
    config.MergeFrom(additions)
    _describe_namespaces(linux, config.linux.security_context)
    return config


def _resolve_mounts(adjustment: nri.ContainerAdjustment, additions: cri.ContainerConfig) -> None:
    """Replace each host source by its real path, so that admission checks what is mounted."""
    for mount in adjustment.mounts:
        if mount.destination.startswith(REMOVAL_PREFIX):
            continue
        if not spec_edits.is_bind_mount(mount):
            _describe_filesystem(mount, additions)
            if not mount.source.startswith("/"):
                continue
        if mount.source.startswith("/") and "\0" not in mount.source:
            mount.source = os.path.realpath(mount.source)
        modes = (mode for option, mode in _PROPAGATIONS.items() if option in mount.options)
        additions.mounts.add(
            container_path=mount.destination,
            host_path=mount.source,
            propagation=next(modes, cri.PROPAGATION_PRIVATE),
        )


def _describe_filesystem(mount: nri.Mount, additions: cri.ContainerConfig) -> None:
    """Add to `additions` the host access of `mount`, which is not a bind mount."""
    if mount.type in _CGROUP_FS_TYPES:
        modes = [option for option in mount.options if option in ("ro", "rw")]
        if modes[-1:] != ["ro"]:
            additions.linux.security_context.cgroup_mount_mode = cri.CGROUP_MOUNT_MODE_READ_WRITE
    elif mount.type not in _PRIVATE_FS_TYPES:
        # Other types can expose any host path, as overlayfs does through `lowerdir`.
        host_path = _HOST_PATHS_BY_FS_TYPE.get(mount.type, "/")
        additions.mounts.add(container_path=mount.destination, host_path=host_path)


def _apply_classes(
    spec: BundleSpec, change: nri.LinuxResources, settings: ContainersConfig
) -> None:
    linux = spec.draft.spec.linux
    if change.HasField("blockio_class"):
        linux.resources.block_io = resource_classes.resolve_blockio_class(
            "blockio_class", change.blockio_class.value, settings
        )
    if change.HasField("rdt_class"):
        linux.intel_rdt = resource_classes.resolve_rdt_class(
            "rdt_class", change.rdt_class.value, settings, spec.context.pod.features
        )


def _require_features(spec: BundleSpec) -> None:
    """A runtime that lacks these would silently ignore them."""
    linux = spec.draft.spec.linux
    features = spec.context.pod.features
    if linux.net_devices and not features.has_net_devices:
        name = min(linux.net_devices)
        raise Unsupported(f"{features.version} cannot move the network device {name!r}")
    if linux.intel_rdt:
        features.require_rdt()


def _resolve_devices(
    linux: nri.LinuxContainerAdjustment, sources: dict[str, str], additions: cri.ContainerConfig
) -> None:
    """Add the host path of each device and cgroup rule in `linux` to `sources` and `additions`."""
    for device in linux.devices:
        if not device.path.startswith(REMOVAL_PREFIX) and device.type != "p":
            host_path = _find_host_device(device.type, device.major, device.minor, device.path)
            sources[device.path] = host_path
            additions.devices.add(container_path=device.path, host_path=host_path)
    for rule in linux.resources.devices:
        if not rule.allow:
            continue
        host_path = "/dev"  # A wildcard may match any device.
        numbers = (rule.major.value, rule.minor.value)
        is_exact = rule.HasField("major") and rule.HasField("minor") and min(numbers) >= 0
        if is_exact and rule.type in ("b", "c"):
            host_path = _find_host_device(rule.type, *numbers)
        additions.devices.add(host_path=host_path)


def _find_host_device(device_type: str, major: int, minor: int, likely_path: str = "") -> str:
    """Return the host's path of a device. Some drivers, such as NVIDIA's, are not in sysfs."""
    is_block = device_type == "b"
    with suppress(OSError):
        status = os.stat(likely_path)
        has_type = stat.S_ISBLK(status.st_mode) if is_block else stat.S_ISCHR(status.st_mode)
        has_numbers = (os.major(status.st_rdev), os.minor(status.st_rdev)) == (major, minor)
        # A pod can create a node with any numbers in its own volume, which admission allows.
        if has_type and has_numbers and os.path.realpath(likely_path).startswith("/dev/"):
            return likely_path
    name = f"{'block' if is_block else 'char'}/{major}:{minor}"
    with suppress(OSError):
        if match := re.search("(?m)^DEVNAME=(.+)", Path("/sys/dev", name, "uevent").read_text()):
            name = match[1]
    return f"/dev/{name}"


def _describe_namespaces(
    linux: nri.LinuxContainerAdjustment, security: cri.LinuxContainerSecurityContext
) -> None:
    """Set in `security` the CRI's equivalent of each namespace change in `linux`."""
    for namespace in linux.namespaces:
        namespace_type = namespace.type.removeprefix(REMOVAL_PREFIX)
        is_host = namespace_type != namespace.type
        with suppress(OSError):
            host_path = f"/proc/self/ns/{spec_edits.NAMESPACE_FILES[namespace_type]}"
            is_host = is_host or os.path.samefile(namespace.path, host_path)
        if is_host and namespace_type in ("network", "pid", "ipc"):
            setattr(security.namespace_options, namespace_type, cri.NODE)
        elif is_host and namespace_type == "cgroup":
            security.namespace_options.cgroupns_options.mode = cri.NODE
        elif namespace_type == "mount" and (is_host or namespace.path):
            security.privileged = True
        elif namespace_type == "pid" and namespace.path:
            security.namespace_options.pid = cri.TARGET


def _resolve_cgroup(oci_path: str, cgroups: CgroupManager) -> Cgroup:
    """The cgroup must be new, because the container's removal kills every process in it."""
    if cgroups.is_systemd and (match := _SYSTEMD_PATH_PATTERN.fullmatch(oci_path)):
        cgroup = cgroups.get_child_cgroup(match[1], match[3], match[2])
    elif not cgroups.is_systemd and oci_path.startswith("/"):
        path = cgroups.resolve_parent_path(oci_path)
        cgroup = Cgroup(path, path)
    else:
        expected = "slice:prefix:name" if cgroups.is_systemd else "an absolute path"
        raise InvalidRequest(f"cgroups_path is {oci_path[:200]!r}; expected {expected}")
    if any(os.path.exists(f"{hierarchy}{cgroup.path}") for hierarchy in cgroups.hierarchies):
        raise InvalidRequest(f"cgroups_path {oci_path!r} exists; expected a new cgroup")
    return cgroup
