"""System calls under their kernel names. Failures raise `OSError`.

These are the calls that `os` lacks, and those that a portable build of Python omits because it was
compiled against an old C library. The keeper imports this module, so it imports little.
"""

import ctypes
import os
import struct
lazy from collections.abc import Mapping, Sequence

StrPath = str | bytes | os.PathLike[str]

AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000
STATX_ATTR_MOUNT_ROOT = 0x2000

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MS_SLAVE = 0x80000
MS_SHARED = 0x100000
MNT_DETACH = 0x2
UMOUNT_NOFOLLOW = 0x8

OPEN_TREE_CLONE = 0x1
MOVE_MOUNT_F_EMPTY_PATH = 0x4
MOUNT_ATTR_RDONLY = 0x1
MOUNT_ATTR_IDMAP = 0x100000

RESOLVE_NO_XDEV = 0x01
RESOLVE_NO_MAGICLINKS = 0x02
RESOLVE_NO_SYMLINKS = 0x04
RESOLVE_BENEATH = 0x08
RESOLVE_IN_ROOT = 0x10

SYNC_FILE_RANGE_WRITE = 0x2
FALLOC_FL_KEEP_SIZE = 0x1

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

# Calls added since Linux 5.1 have one number on every architecture.
_PIDFD_SEND_SIGNAL = 424
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_FSOPEN = 430
_FSCONFIG = 431
_FSMOUNT = 432
_PIDFD_OPEN = 434
_OPENAT2 = 437
_MOUNT_SETATTR = 442
_CACHESTAT = 451
_QUOTACTL_FD = 443

_FS_CLOEXEC = 0x1
_FSCONFIG_SET_FLAG = 0
_FSCONFIG_SET_STRING = 1
_FSCONFIG_CMD_CREATE = 6
_MFD_CLOEXEC = 0x1
_SPLICE_F_NONBLOCK = 0x2
_POSIX_SPAWN_SETSIGDEF = 0x04
_POSIX_SPAWN_SETSIGMASK = 0x08
_POSIX_SPAWN_SETSID = 0x80
# Holds any opaque type of posix_spawn; the largest, posix_spawnattr_t, has 336 bytes.
_OpaqueStruct = ctypes.c_uint64 * 64

_DIRENT = struct.Struct("8xqHB")  # of a linux_dirent64: d_off, d_reclen and d_type
_STATX = struct.Struct("8xQ12xH226x")  # of a statx: stx_attributes and stx_mode
_STATX_TYPE = 0x1
_AT_SYMLINK_NOFOLLOW = 0x100
_DT_DIR = 4
_DIRENTS_BYTES = 4096

_libc = ctypes.CDLL(None, use_errno=True)


def mount(
    source: StrPath, target: StrPath, fs_type: str = "", flags: int = 0, data: str = ""
) -> None:
    """Mount `source` at `target`. `data` holds the options of `fs_type`. See mount(2)."""
    arguments = os.fsencode(source), os.fsencode(target), fs_type.encode(), ctypes.c_ulong(flags)
    _check_result(_libc.mount(*arguments, os.fsencode(data)), target)


def umount2(target: StrPath, flags: int = 0) -> None:
    """Unmount `target` with `flags`. See umount2(2)."""
    _check_result(_libc.umount2(os.fsencode(target), flags), target)


def pivot_root(new_root: StrPath, put_old: StrPath) -> None:
    """Make `new_root` the root mount, and move the previous one to `put_old`."""
    _check_result(_libc.pivot_root(os.fsencode(new_root), os.fsencode(put_old)), new_root)


def statx(path: StrPath) -> tuple[int, int]:
    """Return the file type and the STATX_ATTR_* flags of `path`, without following a symlink."""
    buffer = ctypes.create_string_buffer(_STATX.size)
    arguments = AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_TYPE
    _check_result(_libc.statx(*arguments, buffer), path)
    attributes, mode = _STATX.unpack(buffer)
    return mode, attributes


def sethostname(name: bytes) -> None:
    """Set the hostname of the calling thread's UTS namespace to `name`."""
    _check_result(_libc.sethostname(name, ctypes.c_size_t(len(name))))


def prctl(option: int, argument: int = 0) -> int:
    """Perform `option` with one `argument`, and return its result. See prctl(2)."""
    return _check_result(_libc.prctl(option, *map(ctypes.c_ulong, (argument, 0, 0, 0))))


def syncfs(fd: int) -> None:
    """Flush the filesystem that contains `fd`."""
    _check_result(_libc.syncfs(fd))


def sync_file_range(fd: int, offset: int, length: int, flags: int) -> None:
    """Start or wait for writeback of `length` bytes at `offset` in `fd`, as `flags` selects."""
    _check_result(_libc.sync_file_range(fd, ctypes.c_int64(offset), ctypes.c_int64(length), flags))


def fallocate(fd: int, mode: int, offset: int, length: int) -> None:
    """Allocate `length` bytes at `offset` in `fd`, with the FALLOC_FL_* flags `mode`."""
    _check_result(_libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def cachestat(fd: int, offset: int, length: int) -> int:
    """Return how many pages of the `length` bytes at `offset` in `fd` are in the page cache."""
    counts = (ctypes.c_uint64 * 5)()
    byte_range = struct.pack("QQ", offset, length)
    _check_result(_call_syscall(_CACHESTAT, fd, byte_range, ctypes.addressof(counts), 0))
    return int(counts[0])


def fanotify_init(flags: int, event_flags: int) -> int:
    """Return a new fanotify group with `flags`, which opens events' files with `event_flags`."""
    return _check_result(_libc.fanotify_init(flags, event_flags))


def fanotify_mark(group_fd: int, flags: int, mask: int, dir_fd: int, path: StrPath) -> None:
    """Add or remove, as `flags` selects, the events `mask` of `path` in `dir_fd` for `group_fd`."""
    arguments = group_fd, flags, ctypes.c_uint64(mask), dir_fd, os.fsencode(path)
    _check_result(_libc.fanotify_mark(*arguments), path)


def fsopen(fs_type: str) -> int:
    """Return a context in which to configure a filesystem of `fs_type`."""
    return _check_result(_call_syscall(_FSOPEN, fs_type.encode(), _FS_CLOEXEC))


def fsconfig(context_fd: int, key: str, value: str = "") -> None:
    """Set the option `key` of `context_fd` to `value`. Without a value it is a flag."""
    command = _FSCONFIG_SET_STRING if value else _FSCONFIG_SET_FLAG
    arguments = context_fd, command, key.encode(), os.fsencode(value) or 0, 0
    _check_result(_call_syscall(_FSCONFIG, *arguments))


def fsmount(context_fd: int, attributes: int) -> int:
    """Create the filesystem of `context_fd`. Return a detached mount with `attributes`."""
    _check_result(_call_syscall(_FSCONFIG, context_fd, _FSCONFIG_CMD_CREATE, 0, 0, 0))
    return _check_result(_call_syscall(_FSMOUNT, context_fd, _FS_CLOEXEC, attributes))


def mallopt(parameter: int, value: int) -> None:
    """Set the glibc allocator's `parameter` to `value`."""
    _libc.mallopt(parameter, value)


def malloc_trim() -> None:
    """Return free heap memory to the kernel."""
    _libc.malloc_trim(0)


def getdents64(dir_fd: int) -> list[tuple[bytes, int, bool]]:
    """Return the next batch of entries of `dir_fd`, as (name, next offset, is a directory).

    `lseek` accepts the offset on any descriptor of that directory. An unknown type gives False.
    """
    buffer = ctypes.create_string_buffer(_DIRENTS_BYTES)
    size = _check_result(_libc.getdents64(dir_fd, buffer, ctypes.c_size_t(_DIRENTS_BYTES)))
    data = buffer.raw
    start = 0
    entries = []
    while start < size:
        offset, length, entry_type = _DIRENT.unpack_from(data, start)
        name = start + _DIRENT.size
        entries.append((data[name : data.index(0, name)], offset, entry_type == _DT_DIR))
        start += length
    return entries


def openat2(dir_fd: int, path: StrPath, flags: int, *, resolve: int, mode: int = 0) -> int:
    """Open `path` relative to `dir_fd` with the RESOLVE_* flags `resolve`, and close-on-exec."""
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, mode, resolve)
    return _check_result(_call_syscall(_OPENAT2, dir_fd, os.fsencode(path), how, len(how)), path)


def open_tree(dir_fd: int, path: StrPath, flags: int) -> int:
    """Return a mount descriptor for `path` relative to `dir_fd`. See open_tree(2)."""
    return _check_result(
        _call_syscall(_OPEN_TREE, dir_fd, os.fsencode(path), flags | os.O_CLOEXEC), path
    )


def move_mount(tree_fd: int, target: StrPath) -> None:
    """Attach the mount `tree_fd` at `target`."""
    arguments = tree_fd, b"", AT_FDCWD, os.fsencode(target), MOVE_MOUNT_F_EMPTY_PATH
    _check_result(_call_syscall(_MOVE_MOUNT, *arguments), target)


def mount_setattr(
    tree_fd: int, attributes: int, *, userns: int = 0, propagation: int = 0, flags: int = 0
) -> None:
    """Set MOUNT_ATTR_* `attributes` and the MS_* type `propagation` on `tree_fd`.

    `userns` is the descriptor for an idmap, and `flags` may be AT_RECURSIVE.
    """
    attr = struct.pack("QQQQ", attributes, 0, propagation, userns)
    flags |= AT_EMPTY_PATH
    _check_result(_call_syscall(_MOUNT_SETATTR, tree_fd, b"", flags, attr, len(attr)))


def quotactl_fd(fd: int, command: int, quota_id: int, argument: bytes) -> bytes:
    """Run `command` for `quota_id` on the filesystem of `fd`, and return the updated `argument`."""
    buffer = ctypes.create_string_buffer(argument, len(argument))
    _check_result(_call_syscall(_QUOTACTL_FD, fd, command, quota_id, ctypes.addressof(buffer)))
    return buffer.raw


def tee(source_fd: int, target_fd: int, length: int) -> int:
    """Copy up to `length` bytes between two pipes without consuming them or blocking."""
    size = ctypes.c_size_t(length)
    return _check_result(_libc.tee(source_fd, target_fd, size, _SPLICE_F_NONBLOCK))


def memfd_create(name: str) -> int:
    """Create an anonymous file, with close-on-exec set. `name` shows only in /proc."""
    return _check_result(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Return a descriptor that refers to the process `pid`."""
    return _check_result(_call_syscall(_PIDFD_OPEN, pid, 0))


def pidfd_send_signal(pidfd: int, signal_number: int) -> None:
    """Send `signal_number` to the process that `pidfd` refers to."""
    _check_result(_call_syscall(_PIDFD_SEND_SIGNAL, pidfd, signal_number, 0, 0))


def posix_spawn(
    executable: str, argv: Sequence[str], env: Mapping[str, str], stdio: Mapping[int, int]
) -> int:
    """Start `executable` in a new session with default signal handling, and return its pid.

    `stdio` maps the child's descriptors 0 to 2 to the caller's; a missing one is /dev/null.
    """
    c_argv = _create_string_array(argv)
    c_env = _create_string_array([f"{name}={value}" for name, value in env.items()])
    attributes = _create_spawn_attributes()
    actions = _OpaqueStruct()
    pid = ctypes.c_int()
    _check_errno(_libc.posix_spawn_file_actions_init(actions))
    try:
        for fd in range(3):
            _check_errno(
                _libc.posix_spawn_file_actions_adddup2(actions, stdio[fd], fd)
                if fd in stdio
                else _libc.posix_spawn_file_actions_addopen(actions, fd, b"/dev/null", os.O_RDWR, 0)
            )
        path = os.fsencode(executable)
        result = _libc.posix_spawn(ctypes.byref(pid), path, actions, attributes, c_argv, c_env)
        _check_errno(result, executable)
    finally:
        _libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


def _create_spawn_attributes() -> ctypes.Array[ctypes.c_uint64]:
    attributes = _OpaqueStruct()
    signals = _OpaqueStruct()
    _libc.posix_spawnattr_init(attributes)
    _libc.posix_spawnattr_setsigmask(attributes, signals)
    # sigfillset omits glibc's signals 32 and 33, which posix_spawn would then leave ignored.
    ctypes.memset(signals, 0xFF, ctypes.sizeof(signals))
    _libc.posix_spawnattr_setsigdefault(attributes, signals)
    flags = _POSIX_SPAWN_SETSID | _POSIX_SPAWN_SETSIGDEF | _POSIX_SPAWN_SETSIGMASK
    _check_errno(_libc.posix_spawnattr_setflags(attributes, flags))
    return attributes


def _create_string_array(strings: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    """Encode `strings` as a NULL-terminated C array."""
    encoded = [os.fsencode(string) for string in strings]
    if any(b"\0" in string for string in encoded):
        raise ValueError("an argument or environment variable contains a NUL byte")
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def _call_syscall(*arguments: int | bytes) -> int:
    result: int = _libc.syscall(
        *(
            ctypes.c_long(argument) if isinstance(argument, int) else argument
            for argument in arguments
        )
    )
    return result


def _check_result(result: int, path: StrPath | None = None) -> int:
    if result < 0:
        _check_errno(ctypes.get_errno(), path)
    return result


def _check_errno(number: int, path: StrPath | None = None) -> None:
    if number:
        raise OSError(number, os.strerror(number), *([] if path is None else [os.fsdecode(path)]))
