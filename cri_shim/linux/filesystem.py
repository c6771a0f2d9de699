"""File operations. Those on untrusted paths never leave their root directory."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
lazy from pathlib import Path  # an eager import would slow each pull worker's start

from cri_shim.linux import syscalls
from cri_shim.linux.syscalls import StrPath

_MAX_EAGAIN_RETRIES = 128
_SUBDIRECTORY_BATCH_SIZE = 4096
_MORE_ENTRIES = b""  # marks a directory that has entries beyond the current batch


@contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    """Yield `fd`, and close it on exit."""
    try:
        yield fd
    finally:
        os.close(fd)


def sync_paths(*paths: StrPath) -> None:
    """Fsync the files and directories at `paths`, in order."""
    for path in paths:
        with closing_fd(os.open(path, os.O_RDONLY)) as fd:
            os.fsync(fd)


def open_in_root(root: int | Path, path: StrPath, flags: int = os.O_PATH) -> int:
    """Open `path` with `flags`, resolving it as if `root` were the root directory."""
    if not isinstance(root, int):
        with closing_fd(os.open(root, os.O_PATH | os.O_DIRECTORY)) as dir_fd:
            return open_in_root(dir_fd, path, flags)
    resolve = syscalls.RESOLVE_IN_ROOT | syscalls.RESOLVE_NO_MAGICLINKS
    # While it resolves "..", a mount or rename anywhere on the node causes EAGAIN.
    for _ in range(_MAX_EAGAIN_RETRIES):
        try:
            return syscalls.openat2(root, path, flags, resolve=resolve)
        except BlockingIOError:
            continue
    return syscalls.openat2(root, path, flags, resolve=resolve)


def read_regular_file(path_fd: int, limit: int) -> bytes:
    """Return the content of the O_PATH descriptor `path_fd`, a regular file of up to `limit` bytes.

    The type is checked first: opening a FIFO would block, and opening a device has side effects.
    """
    status = os.fstat(path_fd)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    if status.st_size > limit:
        raise OSError(errno.EFBIG, f"larger than {limit >> 20} MiB")
    with closing_fd(os.open(f"/proc/self/fd/{path_fd}", os.O_RDONLY)) as fd:
        return os.read(fd, status.st_size)


def remove_tree(directory: Path) -> None:
    """Delete `directory` if it exists, without following symlinks or crossing mount points.

    `shutil.rmtree` fails on a tree deeper than the recursion limit, which any container can
    create, and would empty a volume that is still mounted inside.
    """
    try:
        dir_fd = os.open(directory, os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return
    try:
        pending = [_unlink_files(dir_fd)]  # for each level, the subdirectories still to remove
        while pending[-1] or len(pending) > 1:
            if pending[-1] == [_MORE_ENTRIES]:
                pending[-1] = _unlink_files(dir_fd)
            elif pending[-1]:
                dir_fd = _change_directory(dir_fd, pending[-1][-1])
                pending.append(_unlink_files(dir_fd))
            else:
                pending.pop()
                dir_fd = _change_directory(dir_fd, b"..")
                os.rmdir(pending[-1].pop(), dir_fd=dir_fd)
    finally:
        os.close(dir_fd)
    directory.rmdir()


def _change_directory(dir_fd: int, name: bytes) -> int:
    resolve = syscalls.RESOLVE_NO_XDEV | syscalls.RESOLVE_NO_SYMLINKS
    new_fd = syscalls.openat2(dir_fd, name, os.O_DIRECTORY, resolve=resolve)
    os.close(dir_fd)
    return new_fd


def _unlink_files(dir_fd: int) -> list[bytes]:
    """Delete the entries of `dir_fd`, except non-empty subdirectories, and return those.

    It stops after one batch, because a container controls their number. `os.scandir` would release
    the GIL for each entry, which slows concurrent removals.
    """
    subdirectories: list[bytes] = []
    while entries := syscalls.getdents64(dir_fd):
        for name, _, is_directory in entries:
            if name not in (b".", b"..") and not _try_unlink(dir_fd, name, is_directory):
                subdirectories.append(name)
            if len(subdirectories) == _SUBDIRECTORY_BATCH_SIZE:
                return [_MORE_ENTRIES, *subdirectories]
    return subdirectories


def _try_unlink(dir_fd: int, name: bytes, is_directory: bool) -> bool:
    """Delete `name`. Return False if it is a directory that must be emptied first."""
    try:
        (os.rmdir if is_directory else os.unlink)(name, dir_fd=dir_fd)
    except OSError as error:
        if is_directory or isinstance(error, IsADirectoryError):
            return False
        raise
    return True
