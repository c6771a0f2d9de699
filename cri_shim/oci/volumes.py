"""The VOLUME directories of an image, which stay writable under a read-only root filesystem."""

import errno
import os
from collections.abc import Set
from pathlib import Path

from cri_shim.errors import CriError, InvalidRequest
from cri_shim.linux import process, symlinks
from cri_shim.linux.filesystem import closing_fd, open_in_root
from cri_shim.oci import namespaces
from cri_shim.oci.context import ContainerContext
from cri_shim.oci.spec import User, get_path_depth, normalize_container_path

MAX_VOLUMES = 256  # each one costs a `cp` process
_MAX_VISITED_PATHS = 256  # while resolving one mount destination, symlink targets included


def copy_image_volumes(
    context: ContainerContext, mounted_paths: Set[str], user: User
) -> dict[str, Path]:
    """Copy each VOLUME outside `mounted_paths` from the image of `context` to a new directory.

    If the image has no directory at that path, the new one is empty and `user` owns it.
    Return the directories by container path. Blocking.
    """
    directories = {}
    for index, path in enumerate(_select_volumes(context, mounted_paths)):
        directory = context.volumes_directory / str(index)
        try:
            source_fd = open_in_root(context.rootfs, path, os.O_PATH | os.O_DIRECTORY)
        except FileNotFoundError:
            _create_directory(directory, context, user.uid, user.gid)
        except NotADirectoryError:
            continue  # a file cannot be a volume, so it stays in the root filesystem
        except OSError as error:
            raise InvalidRequest(f"the image's VOLUME {path!r}: {error.strerror}") from error
        else:
            with closing_fd(source_fd):
                _create_directory(directory, context)
                _copy_tree(source_fd, directory, path)
        directories[path] = directory
    return directories


def _select_volumes(context: ContainerContext, mounted_paths: Set[str]) -> list[str]:
    """Return the VOLUMEs that hide no part of a mount in `mounted_paths`, even through symlinks."""
    if len(declared := context.image_config.volumes or {}) > MAX_VOLUMES:
        raise InvalidRequest(f"the image has {len(declared)} VOLUMEs; the limit is {MAX_VOLUMES}")
    if not (paths := set(map(normalize_container_path, declared)) - mounted_paths):
        return []
    mount_points = [
        (get_path_depth(path), _trace_path(context.rootfs, path)[-1]) for path in mounted_paths
    ]

    def conflicts_with_mount(path: str) -> bool:
        if "\0" in path:
            raise InvalidRequest(f"the image's VOLUME {path!r} contains a NUL character")
        visited = _trace_path(context.rootfs, path)
        resolved = visited[-1]
        return resolved == "/" or any(
            mount_point in visited
            or (mount_point.startswith(f"{resolved}/") and depth < get_path_depth(path))
            for depth, mount_point in mount_points
        )

    return sorted(path for path in paths if not conflicts_with_mount(path))


def _trace_path(rootfs: Path, path: str) -> list[str]:
    """Return each symlink-free path that resolving `path` in `rootfs` visits, the result last.

    Like an OCI runtime, and unlike the kernel, this continues past a missing component.
    """
    visited = ["/"]

    def visit_path(next_path: str) -> None:
        if len(visited) == _MAX_VISITED_PATHS:
            raise OSError(errno.ELOOP, "Too many levels of directories and symbolic links")
        visited.append(next_path)

    def enter_child(name: bytes) -> bytes | None:
        child = os.path.join(visited[-1], os.fsdecode(name))
        try:
            # The parent contains no symlink, so this stays inside `rootfs`.
            return os.readlink(os.fsencode(f"{rootfs}{child}"))
        except OSError:
            visit_path(child)
            return None

    try:
        symlinks.walk_path(
            os.fsencode(path).split(b"/"),
            enter_child=enter_child,
            enter_parent=lambda: visit_path(os.path.dirname(visited[-1])),
            enter_root=lambda: visit_path("/"),
        )
    except OSError as error:
        raise InvalidRequest(f"the image's path {path!r}: {error.strerror}") from error
    return visited


def _create_directory(
    directory: Path, context: ContainerContext, uid: int = 0, gid: int = 0
) -> None:
    """`uid` and `gid` are the owner's ids inside the container."""
    directory.mkdir(parents=True)
    directory.chmod(0o755)
    if mappings := namespaces.get_id_mappings(context.pod.config):
        uid += mappings.uids.host_id
        gid += mappings.gids.host_id
    if uid or gid:
        os.chown(directory, uid, gid)


def _copy_tree(source_fd: int, directory: Path, volume_path: str) -> None:
    """`cp -a` preserves owners, xattrs, hard links and holes, and follows no symlink."""
    result = process.run_process_sync(
        ["cp", "-a", f"/proc/self/fd/{source_fd}/.", directory], pass_fds=[source_fd]
    )
    if result.exit_code:
        raise CriError(f"cannot copy the image's VOLUME {volume_path!r}: {result.error_message}")
