"""The `allowed_host_paths` rule. All functions block; call them in a thread."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from cri_shim.admission.rules import Denial
from cri_shim.api import cri_pb2 as cri
from cri_shim.linux import mountinfo


def check_host_paths(
    allowed: Sequence[Path], container: cri.ContainerConfig, pod_uid: str
) -> Denial | None:
    """Return a denial if `container` uses a host path outside `allowed`.

    Paths in kubelet's directory for `pod_uid` are always allowed.
    """
    allowed_roots = [_resolve_path(path) for path in allowed]

    def is_allowed(path: Path) -> bool:
        return (
            any(map(path.is_relative_to, allowed_roots))
            or _get_path_in_pod_directory(path, pod_uid) is not None
        )

    for host_path in _list_host_paths(container):
        real_paths = _list_real_paths(host_path, pod_uid)
        if not any(map(is_allowed, real_paths)):
            resolution = (
                f", which is {str(real_paths[0])!r},"
                if real_paths and real_paths[0] != Path(host_path)
                else ""
            )
            message = f"host path {host_path!r}{resolution} is not allowed on this node"
            return Denial(message, "allowed_host_paths")
    return None


def _list_host_paths(container: cri.ContainerConfig) -> Iterator[str]:
    for mount in container.mounts:
        if mount.host_path or not mount.image.image:
            yield mount.host_path
    for device in container.devices:
        yield device.host_path


def _list_real_paths(host_path: str, pod_uid: str) -> list[Path]:
    """Return the resolved paths to check for `host_path`: none if it is invalid."""
    if not host_path.startswith("/") or "\0" in host_path:
        return []
    real_path = _resolve_path(host_path)
    if (
        _resolve_path(real_path) != real_path
    ):  # at a symlink loop, realpath leaves the rest unresolved
        return []
    # kubelet binds a volume's subPath into the pod's directory, even that of a hostPath.
    if _is_sub_path(real_path, pod_uid):
        return [alias for alias in _list_aliases(real_path) if not _is_sub_path(alias, pod_uid)]
    return [real_path]


def _resolve_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _get_path_in_pod_directory(path: Path, pod_uid: str) -> Path | None:
    """Return `path` relative to kubelet's directory for `pod_uid`. kubelet's root varies."""
    for directory in reversed(path.parents):
        if directory.parts[-2:] == ("pods", pod_uid) and os.path.isdir(directory / "volumes"):
            return path.relative_to(directory)
    return None


def _is_sub_path(path: Path, pod_uid: str) -> bool:
    relative_path = _get_path_in_pod_directory(path, pod_uid)
    return relative_path is not None and relative_path.is_relative_to("volume-subpaths")


def _list_aliases(path: Path) -> Iterator[Path]:
    """Yield every path at which a mount exposes the file at `path`."""
    mounts = mountinfo.read_mounts()
    containing_mount = mountinfo.find_mount(path, mounts)
    relative_path = containing_mount.root / path.relative_to(containing_mount.mount_point)
    for mount in mounts:
        if mount.device == containing_mount.device and relative_path.is_relative_to(mount.root):
            yield mount.mount_point / relative_path.relative_to(mount.root)
