"""Overlay and idmapped mounts, and unmounting. All functions block."""

import errno
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path

from cri_shim import layout
from cri_shim.linux import host_info, syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.util import thread_pool

MAX_LAYERS = 500  # overlayfs's own limit
MAX_PENDING_SYNCS = 1024
_pending_syncs = threading.BoundedSemaphore(MAX_PENDING_SYNCS)


def mount_overlay(
    target: Path, lower: Sequence[Path], writable: Path | None = None, options: Iterable[str] = ()
) -> None:
    """Mount an overlay of the `lower` directories, topmost first, at `target`, with `options`.

    `writable` contains the upper and work directories. Without it the mount is read-only, and
    overlayfs requires at least two lower directories.
    """
    with ExitStack() as stack:
        # Descriptor numbers as relative paths keep 500 layers within the 4 KiB limit on options,
        # and leave no character that would need escaping.
        def open_as_relative_path(directory: Path) -> str:
            return str(stack.enter_context(closing_fd(os.open(directory, os.O_PATH))))

        data = ["lowerdir=" + ":".join(map(open_as_relative_path, lower)), "index=off", *options]
        if host_info.is_in_user_namespace():
            data.append("userxattr")
        if writable:
            data.append("upperdir=" + open_as_relative_path(writable / layout.UPPER_DIRECTORY))
            data.append("workdir=" + open_as_relative_path(writable / layout.WORK_DIRECTORY))
        flags = 0 if writable else syscalls.MS_RDONLY

        def mount_from_fd_directory() -> None:
            absolute_target = target.absolute()
            _set_thread_directory("/proc/self/fd")
            syscalls.mount("overlay", absolute_target, "overlay", flags, ",".join(data))

        thread_pool.start_thread(mount_from_fd_directory).result()


def bind_idmapped(source: Path, target: Path, user_namespace: Path) -> None:
    """Bind-mount `source` read-only at `target`, with the id mappings of `user_namespace`."""
    with (
        closing_fd(
            syscalls.open_tree(syscalls.AT_FDCWD, source, syscalls.OPEN_TREE_CLONE)
        ) as tree_fd,
        closing_fd(os.open(user_namespace, os.O_RDONLY)) as userns_fd,
    ):
        attributes = syscalls.MOUNT_ATTR_IDMAP | syscalls.MOUNT_ATTR_RDONLY
        syscalls.mount_setattr(tree_fd, attributes, userns=userns_fd)
        syscalls.move_mount(tree_fd, target)


def unmount(target: Path) -> None:
    """Detach every mount at `target`. A busy mount is freed when its last reference is dropped."""
    try:
        while True:
            syscalls.umount2(target, syscalls.MNT_DETACH | syscalls.UMOUNT_NOFOLLOW)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise


def detach_overlay(target: Path) -> None:
    """Unmount the overlay at `target`, without waiting for other processes' dirty pages.

    Dropping the last reference to a writable overlay syncs its whole upper filesystem. A
    background thread holds that reference as its working directory: a descriptor would be copied
    into children that start meanwhile. If the process dies, the kernel drops the reference.
    Beyond `MAX_PENDING_SYNCS` such threads, the caller waits for one to end.
    """
    detached: Future[None] = Future()

    def detach_and_sync() -> None:
        try:
            absolute_target = target.absolute()
            with suppress(FileNotFoundError, PermissionError):
                _set_thread_directory(absolute_target)
            unmount(absolute_target)
        except BaseException as error:
            detached.set_exception(error)
        else:
            detached.set_result(None)
            _set_thread_directory("/")

    _pending_syncs.acquire()
    try:
        thread_result = thread_pool.start_thread(detach_and_sync)
    except BaseException:
        _pending_syncs.release()
        raise
    thread_result.add_done_callback(lambda _: _pending_syncs.release())
    detached.result()


def _set_thread_directory(directory: str | Path) -> None:
    """Change the working directory of the calling thread alone, which must then end."""
    os.unshare(os.CLONE_FS)
    os.chdir(directory)
