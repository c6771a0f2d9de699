"""A container's view of cgroups: its cgroup namespace, and its mount of /sys/fs/cgroup."""

from typing import NamedTuple

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci.context import ContainerContext
from cri_shim.oci.spec import Mount, normalize_container_path

_MOUNT_PATH = "/sys/fs/cgroup"


class CgroupAccess(NamedTuple):
    """Whether a container has its own cgroup namespace, and its mount of the cgroup filesystem."""

    has_namespace: bool
    mount: Mount


def resolve_cgroup_access(context: ContainerContext, cgroups: CgroupManager) -> CgroupAccess:
    """Apply `cgroupns_options` and `cgroup_mount_mode` in `context` to the node's `cgroups`.

    Raise `InvalidRequest` for a combination that the CRI forbids, and `Unsupported` for one that
    the node or the runtime cannot apply. Blocking.
    """
    security = context.config.linux.security_context
    if security.namespace_options.HasField("cgroupns_options"):
        mode = security.namespace_options.cgroupns_options.mode
        _validate_namespace_mode(mode, context)
        has_namespace = mode == cri.CONTAINER
    else:
        has_namespace = cgroups.is_unified and not security.privileged
    if security.cgroup_mount_mode != cri.CGROUP_MOUNT_MODE_UNSPECIFIED:
        _validate_mount_mode(context, cgroups)
    is_writable = (
        security.privileged or security.cgroup_mount_mode == cri.CGROUP_MOUNT_MODE_READ_WRITE
    )
    options = ["nosuid", "noexec", "nodev", "relatime", "rw" if is_writable else "ro"]
    if cgroups.is_unified and not has_namespace and context.pod.features.has_host_cgroups:
        # A new cgroup2 mount in the initial cgroup namespace would reset the options of the whole
        # hierarchy. Without nsdelegate, a container with writable cgroups can raise its own limits.
        options.remove("relatime")  # a user namespace may not change the source's atime mode
        mount = Mount(_MOUNT_PATH, "bind", _MOUNT_PATH, ["rbind", "rprivate", *options])
    else:
        mount = Mount(_MOUNT_PATH, "cgroup", "cgroup", options)
    return CgroupAccess(has_namespace, mount)


def _validate_namespace_mode(mode: int, context: ContainerContext) -> None:
    security = context.config.linux.security_context
    features = context.pod.features
    if mode not in (cri.CONTAINER, cri.NODE):
        raise InvalidRequest(f"cgroupns_options: the mode must be CONTAINER or NODE, not {mode}")
    if mode == cri.NODE:
        if "user" in context.pod.namespaces:
            raise InvalidRequest(
                "cgroupns_options: a container in a user namespace cannot have the mode NODE"
            )
        if security.cgroup_mount_mode == cri.CGROUP_MOUNT_MODE_READ_WRITE and (
            not security.privileged
        ):
            raise InvalidRequest(
                "cgroupns_options: only a privileged container can have the mode NODE with"
                " cgroup_mount_mode READ_WRITE"
            )
    if not features.has_host_cgroups:
        raise Unsupported(f"{features.version} does not support cgroupns_options")


def _validate_mount_mode(context: ContainerContext, cgroups: CgroupManager) -> None:
    security = context.config.linux.security_context
    features = context.pod.features
    mode = security.cgroup_mount_mode
    if mode not in cri.CgroupMountMode.values():
        raise InvalidRequest(f"cgroup_mount_mode must be READ_ONLY or READ_WRITE, not {mode}")
    if mode == cri.CGROUP_MOUNT_MODE_READ_ONLY and security.privileged:
        raise InvalidRequest("cgroup_mount_mode is READ_ONLY, but the container is privileged")
    for mount in context.config.mounts:
        if f"{_MOUNT_PATH}/".startswith(f"{normalize_container_path(mount.container_path)}/"):
            raise InvalidRequest(f"cgroup_mount_mode is set, but a mount replaces {_MOUNT_PATH}")
    if not features.has_host_cgroups:
        raise Unsupported(f"{features.version} does not support cgroup_mount_mode")
    if mode == cri.CGROUP_MOUNT_MODE_READ_WRITE and not cgroups.has_nsdelegate():
        raise Unsupported(
            "cgroup_mount_mode READ_WRITE needs cgroup v2 mounted with nsdelegate,"
            " which this node lacks"
        )
