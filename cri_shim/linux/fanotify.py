"""fanotify pre-content events, which suspend an access to a file until a listener answers.

Only inode marks are offered: a mount or filesystem mark would block unrelated processes.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cri_shim.linux import syscalls

_FAN_CLOEXEC = 0x1
_FAN_NONBLOCK = 0x2
_FAN_CLASS_PRE_CONTENT = 0x8
_FAN_UNLIMITED_QUEUE = 0x10
_FAN_UNLIMITED_MARKS = 0x20
_FAN_MARK_ADD = 0x1
_FAN_MARK_REMOVE = 0x2
_FAN_PRE_ACCESS = 0x100000
_FAN_ALLOW = 0x1
_FAN_DENY = 0x2
_FAN_ERRNO_SHIFT = 24
_EVENT = struct.Struct("I12xii")  # of fanotify_event_metadata: event_len, fd and pid
_RESPONSE = struct.Struct("iI")
_READ_BYTES = 4096


class AccessEvent(NamedTuple):
    """A suspended access by the process `pid`. The number of `fd` identifies it in the answer."""

    fd: int
    pid: int


def create_group() -> int:
    """Return the non-blocking descriptor of a new group. Closing its last copy allows all."""
    flags = _FAN_CLOEXEC | _FAN_NONBLOCK | _FAN_CLASS_PRE_CONTENT
    flags |= _FAN_UNLIMITED_QUEUE | _FAN_UNLIMITED_MARKS
    return syscalls.fanotify_init(flags, os.O_RDONLY | os.O_CLOEXEC)


def add_mark(group_fd: int, dir_fd: int, name: str) -> None:
    """Report accesses to `name` in `dir_fd` to `group_fd`, if it is opened after this call."""
    syscalls.fanotify_mark(group_fd, _FAN_MARK_ADD, _FAN_PRE_ACCESS, dir_fd, name)


def remove_mark(group_fd: int, path: str) -> None:
    """Remove the mark of `group_fd` from `path`, if it has one."""
    with suppress(FileNotFoundError):
        syscalls.fanotify_mark(group_fd, _FAN_MARK_REMOVE, _FAN_PRE_ACCESS, syscalls.AT_FDCWD, path)


def read_events(group_fd: int) -> Iterator[AccessEvent]:
    """Yield one batch of the events of `group_fd`. The caller must answer and close each."""
    try:
        data = os.read(group_fd, _READ_BYTES)
    except BlockingIOError:
        return
    offset = 0
    while offset < len(data):
        length, fd, pid = _EVENT.unpack_from(data, offset)
        offset += length
        yield AccessEvent(fd, pid)


def answer_event(group_fd: int, event_fd: int, error_number: int = 0) -> None:
    """Allow the oldest event numbered `event_fd`, if any, or fail it with `error_number`."""
    response = _FAN_DENY | error_number << _FAN_ERRNO_SHIFT if error_number else _FAN_ALLOW
    with suppress(FileNotFoundError):
        os.write(group_fd, _RESPONSE.pack(event_fd, response))
