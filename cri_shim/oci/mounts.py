"""The mounts of a container: validation, spec entries, and their sources on the host."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.linux import mountinfo
from cri_shim.linux.filesystem import closing_fd
from cri_shim.oci import namespaces, selinux, volumes
from cri_shim.oci.context import ContainerContext, PodContext, RuntimeFeatures, SpecDraft
from cri_shim.oci.spec import Mount, get_path_depth, normalize_container_path

_RESTRICTED_OPTIONS = ("nosuid", "noexec", "nodev")
_SHM_PATH = "/dev/shm"
_PROPAGATION_OPTIONS = {
    cri.PROPAGATION_PRIVATE: "rprivate",
    cri.PROPAGATION_HOST_TO_CONTAINER: "rslave",
    cri.PROPAGATION_BIDIRECTIONAL: "rshared",
}


def validate_mounts(context: ContainerContext) -> None:
    """Raise `InvalidRequest` or `Unsupported` if a mount requested in `context` cannot work."""
    for request in context.config.mounts:
        description = f"the mount at {request.container_path!r}"
        _validate_paths(request, description)
        _validate_options(request, description, context.pod.features)


def add_container_mounts(draft: SpecDraft, context: ContainerContext, cgroup_mount: Mount) -> None:
    """Add the default mounts, `cgroup_mount` and those that `context` requests to `draft`."""
    security = context.config.linux.security_context
    requested: dict[str, Mount] = {}
    for request in context.config.mounts:
        mount = _build_requested_mount(request, context)
        mount.options += dict.fromkeys(request.mount_options)
        requested[mount.destination] = mount
        if not request.image.image:
            draft.host_mounts.append((mount, request))
    # A kernel filesystem below a requested mount would hide a part of it, or propagate to the host.
    requested_prefixes = tuple(f"{path}/" for path in requested)
    defaults = {
        mount.destination: mount
        for mount in (
            *_build_kernel_mounts(context.pod, privileged=security.privileged),
            cgroup_mount,
        )
        if not mount.destination.startswith(requested_prefixes)
    }
    for path, source in context.pod.shared_mounts.items():
        if path not in requested:
            read_only = security.readonly_rootfs and path != _SHM_PATH
            defaults[path] = build_bind_mount(source, path, read_only=read_only)
    draft.default_mounts = defaults
    draft.spec.mounts += (defaults | requested).values()


def remove_propagating_defaults(draft: SpecDraft) -> None:
    """Remove each default mount of `draft` whose parent mount is a bidirectional one.

    It would propagate to the host and outlive the container: below /dev, the pod's /dev/shm would
    hide the node's.
    """
    spec = draft.spec
    if get_root_propagation(spec.mounts) != "rshared":
        return

    def is_default(mount: Mount) -> bool:
        return draft.default_mounts.get(mount.destination) is mount

    volumes_by_path = {mount.destination: mount for mount in spec.mounts if not is_default(mount)}

    def has_shared_parent(mount: Mount) -> bool:
        for path in map(str, PurePosixPath(mount.destination).parents):
            if path in volumes_by_path:
                return "rshared" in volumes_by_path[path].options
        return False

    spec.mounts = [
        mount for mount in spec.mounts if not (is_default(mount) and has_shared_parent(mount))
    ]


def prepare_mounts(draft: SpecDraft, context: ContainerContext) -> None:
    """Create and label the mount sources of `draft`, add the image's VOLUMEs, and sort the mounts.

    Of two mounts with one destination, only the later is kept. Blocking.
    """
    spec = draft.spec
    label = spec.linux.mount_label
    for mount, request in draft.host_mounts:
        _prepare_source(mount, label if request.selinux_relabel else "")
    for path, source in context.pod.shared_mounts.items():
        if path in draft.default_mounts and path != _SHM_PATH:
            selinux.relabel_shared_file(source, label, context.pod)
    mounts = {mount.destination: mount for mount in spec.mounts}
    # At equal depth the order is: defaults, VOLUMEs, others. A VOLUME thus never hides the others.
    ordered = {path: mount for path, mount in mounts.items() if path in draft.default_mounts}
    volume_directories = volumes.copy_image_volumes(context, mounts.keys(), spec.process.user)
    for path, directory in volume_directories.items():
        selinux.relabel_tree(str(directory), label)
        ordered[path] = build_bind_mount(directory, path, read_only=False)
        draft.default_mounts[path] = ordered[path]
    ordered |= mounts
    spec.mounts = [ordered[path] for path in sorted(ordered, key=get_path_depth)]
    spec.linux.rootfs_propagation = get_root_propagation(spec.mounts)


def build_pause_mounts(pod: PodContext) -> list[Mount]:
    """Return /proc and /dev for the pause process of `pod`: runc needs both to start a process."""
    mounts = _build_kernel_mounts(pod, privileged=False)
    return [mount for mount in mounts if mount.destination in ("/proc", "/dev")]


def build_bind_mount(
    source: str | Path, path: str, *, read_only: bool, propagation: str = "rprivate"
) -> Mount:
    """Return a recursive bind mount of the host's `source` at the container's `path`."""
    return Mount(path, "bind", str(source), ["rbind", propagation, "ro" if read_only else "rw"])


def get_root_propagation(mounts: Iterable[Mount]) -> str:
    """Return the root's propagation: events reach `mounts` only if they reach the root."""
    options = {option for mount in mounts for option in mount.options}
    return next((mode for mode in ("rshared", "rslave") if mode in options), "")


def _build_filesystem_mount(path: str, fs_type: str, *options: str) -> Mount:
    return Mount(path, fs_type, source=fs_type, options=list(options))


def _build_kernel_mounts(pod: PodContext, *, privileged: bool) -> list[Mount]:
    access = "rw" if privileged else "ro"
    sysfs = _build_filesystem_mount("/sys", "sysfs", *_RESTRICTED_OPTIONS, access)
    if "user" in pod.namespaces and "net" not in pod.namespaces:
        # Only the owner of the network namespace may mount a new sysfs.
        sysfs = Mount("/sys", "bind", "/sys", ["rbind", *_RESTRICTED_OPTIONS, "ro", "rro"])
    devpts_options = ("newinstance", "ptmxmode=0666", "mode=0620", "gid=5")
    return [
        _build_filesystem_mount("/proc", "proc", *_RESTRICTED_OPTIONS),
        _build_filesystem_mount(
            "/dev", "tmpfs", "nosuid", "strictatime", "mode=755", "size=65536k"
        ),
        _build_filesystem_mount("/dev/pts", "devpts", "nosuid", "noexec", *devpts_options),
        _build_filesystem_mount("/dev/mqueue", "mqueue", *_RESTRICTED_OPTIONS),
        _build_filesystem_mount(
            _SHM_PATH, "tmpfs", *_RESTRICTED_OPTIONS, "mode=1777", "size=65536k"
        ),
        sysfs,
    ]


def _build_requested_mount(request: cri.Mount, context: ContainerContext) -> Mount:
    path = normalize_container_path(request.container_path)
    if request.image.image:
        return build_bind_mount(context.image_mounts[request.container_path], path, read_only=True)
    propagation = _PROPAGATION_OPTIONS[request.propagation]
    mount = build_bind_mount(
        request.host_path, path, read_only=request.readonly, propagation=propagation
    )
    if request.recursive_read_only:
        mount.options.append("rro")
    if request.uidMappings:
        mount.uid_mappings = namespaces.build_id_mappings(request.uidMappings)
        mount.gid_mappings = namespaces.build_id_mappings(request.gidMappings)
    return mount


def _prepare_source(mount: Mount, label: str) -> None:
    """Replace the source of `mount` by its real path, and apply `label` unless it is empty."""
    host_path = mount.source
    try:
        mount.source = _resolve_or_create(host_path)
        selinux.relabel_tree(mount.source, label)
    except OSError as error:
        raise InvalidRequest(
            f"cannot mount {host_path!r} at {mount.destination!r}: {error}"
        ) from error


def _resolve_or_create(host_path: str) -> str:
    """Return the real path of `host_path`, creating a directory there if it is missing."""
    try:
        fd = os.open(host_path, os.O_PATH)
    except FileNotFoundError:
        os.makedirs(os.path.realpath(host_path), 0o755, exist_ok=True)
        fd = os.open(host_path, os.O_PATH)
    with closing_fd(fd):
        return os.readlink(f"/proc/self/fd/{fd}")


def _validate_paths(request: cri.Mount, description: str) -> None:
    host_path = request.host_path
    if not request.container_path:
        raise InvalidRequest(f"the mount of {host_path!r} has no container_path")
    if "\0" in request.container_path + host_path:
        raise InvalidRequest(f"{description}: container_path or host_path contains a NUL character")
    if request.image.image:
        if host_path:
            raise InvalidRequest(f"{description} has both an image and a host_path; expected one")
    elif not host_path.startswith("/"):
        raise InvalidRequest(f"{description}: host_path {host_path!r} must be an absolute path")


def _validate_options(request: cri.Mount, description: str, features: RuntimeFeatures) -> None:
    if request.propagation not in _PROPAGATION_OPTIONS:
        raise InvalidRequest(f"{description} has the unknown propagation {request.propagation}")
    for option in request.mount_options:
        # Others, such as rw or rshared, would override fields that admission has checked.
        if option not in _RESTRICTED_OPTIONS:
            raise InvalidRequest(
                f"{description}: mount_options has {option[:100]!r};"
                f" expected one of {', '.join(_RESTRICTED_OPTIONS)}"
            )
    is_private = request.propagation == cri.PROPAGATION_PRIVATE
    if request.recursive_read_only:
        if not (request.readonly and is_private):
            raise InvalidRequest(
                f"{description}: recursive_read_only requires readonly and private propagation"
            )
        if not features.has_recursive_read_only:
            raise Unsupported(
                f"RROUnsupported: {description}: {features.version} does not support"
                " recursive read-only mounts on this node"
            )
    if bool(request.uidMappings) != bool(request.gidMappings):
        raise InvalidRequest(f"{description} needs both uidMappings and gidMappings, or neither")
    if request.uidMappings and not features.has_user_namespaces:
        raise Unsupported(
            f"{description}: {features.version} does not support idmapped mounts on this node"
        )
    if not is_private and not request.image.image:
        _validate_propagation(request, description)


def _validate_propagation(request: cri.Mount, description: str) -> None:
    real_path = Path(os.path.realpath(request.host_path))
    tags = mountinfo.find_mount(real_path, mountinfo.read_mounts()).propagation_tags
    if request.propagation == cri.PROPAGATION_BIDIRECTIONAL and "shared" not in tags:
        raise Unsupported(f"{description}: host_path {request.host_path} is not on a shared mount")
    if not tags & {"shared", "master"}:
        raise Unsupported(
            f"{description}: host_path {request.host_path} is not on a shared or slave mount"
        )
