"""Creating a mount namespace that has only the mounts on given paths. All functions block."""

import os
import stat
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache

from cri_shim.linux import symlinks, syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.util import thread_pool

_THREAD_NAMESPACE_PATH = "/proc/thread-self/ns/mnt"
_empty_namespace_lock = threading.Lock()


def create_partial_namespace(paths: Iterable[str], trees: Iterable[str]) -> int:
    """Return a descriptor of a mount namespace in which `paths` and `trees` resolve as in ours.

    It also has the mounts below each of `trees`. Every mount is a slave, so nothing propagates to
    the host. The mount table is never read or copied. Requires Linux 5.12.

    The calling thread stays in the namespace, so it must exit, and import nothing before that.
    """
    finder = _MountPointFinder()
    for path in paths:
        finder.resolve_path(path)
    tree_roots = set(filter(None, map(finder.resolve_path, trees)))
    with ExitStack() as stack:
        clone_fds = {
            path: stack.enter_context(closing_fd(_clone_mount(path, recursive=path in tree_roots)))
            for path in sorted(finder.mount_points | tree_roots)  # parents first
            if tree_roots.isdisjoint(_list_ancestors(path))
        }
        proc_fd = stack.enter_context(closing_fd(os.open("/proc", os.O_PATH)))
        with _empty_namespace_lock:
            empty_namespace_fd = _get_empty_namespace()
        os.unshare(os.CLONE_FS)
        os.setns(empty_namespace_fd)
        os.unshare(os.CLONE_NEWNS)
        for mount_point, clone_fd in clone_fds.items():
            syscalls.move_mount(clone_fd, mount_point)
            if mount_point == b"/":
                os.fchdir(clone_fd)
                os.chroot(".")
        return os.open("thread-self/ns/mnt", os.O_RDONLY, dir_fd=proc_fd)


class _MountPointFinder:
    """Collects the mount points that path resolution crosses."""

    def __init__(self) -> None:
        self.mount_points = {b"/"}
        self._file_types: dict[bytes, int] = {b"/": stat.S_IFDIR}
        self._current_path = b"/"

    def resolve_path(self, path: str) -> bytes | None:
        """Walk the absolute `path`. Return its real path if it is a directory, or else None."""
        self._enter_root()
        with suppress(FileNotFoundError, NotADirectoryError):
            symlinks.walk_path(
                os.fsencode(path).split(b"/"),
                enter_child=self._enter_child,
                enter_parent=self._enter_parent,
                enter_root=self._enter_root,
            )
            if self._file_types[self._current_path] == stat.S_IFDIR:
                return self._current_path
        return None

    def _enter_child(self, name: bytes) -> bytes | None:
        child = self._current_path.rstrip(b"/") + b"/" + name
        if child not in self._file_types:
            mode, attributes = syscalls.statx(child)
            self._file_types[child] = stat.S_IFMT(mode)
            if attributes & syscalls.STATX_ATTR_MOUNT_ROOT:
                self.mount_points.add(child)
        if self._file_types[child] == stat.S_IFLNK:
            return os.readlink(child)
        self._current_path = child
        return None

    def _enter_parent(self) -> None:
        self._current_path = os.path.dirname(self._current_path)

    def _enter_root(self) -> None:
        self._current_path = b"/"


def _list_ancestors(path: bytes) -> list[bytes]:
    ancestors = []
    while path != b"/":
        path = path.rpartition(b"/")[0] or b"/"
        ancestors.append(path)
    return ancestors


def _clone_mount(path: bytes, *, recursive: bool) -> int:
    """A clone of a shared mount is its peer, until it is made a slave."""
    flags = syscalls.AT_RECURSIVE if recursive else 0
    clone_fd = syscalls.open_tree(syscalls.AT_FDCWD, path, syscalls.OPEN_TREE_CLONE | flags)
    try:
        syscalls.mount_setattr(clone_fd, 0, propagation=syscalls.MS_SLAVE, flags=flags)
    except BaseException:
        os.close(clone_fd)
        raise
    return clone_fd


@cache
def _get_empty_namespace() -> int:
    """Return a descriptor of a mount namespace whose only mount is an empty tmpfs."""

    def create_empty_namespace() -> int:
        os.unshare(os.CLONE_NEWNS)
        with closing_fd(os.open(_THREAD_NAMESPACE_PATH, os.O_RDONLY)) as namespace_fd:
            syscalls.mount("", "/", flags=syscalls.MS_PRIVATE | syscalls.MS_REC)
            syscalls.mount("tmpfs", "/proc", "tmpfs", syscalls.MS_RDONLY)
            os.chdir("/proc")
            syscalls.pivot_root(".", ".")
            syscalls.umount2(".", syscalls.MNT_DETACH)
            return os.dup(namespace_fd)

    return thread_pool.start_thread(create_empty_namespace).result()
