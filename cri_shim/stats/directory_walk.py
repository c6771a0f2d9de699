"""Incrementally measuring a directory tree that a container may be modifying."""

import errno
import os
import stat
from array import array
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cri_shim.linux import syscalls

MAX_NAMED_DEPTH = 4096
"""A deeper level keeps only its inode and offset: 16 bytes, for a directory that uses a block."""
_READ_AHEAD_LEVELS = 4
_DIRECTORY_FLAGS = os.O_DIRECTORY | os.O_NOFOLLOW
_CHANGED_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_REMOVED_ERRNOS = (errno.ENOENT, errno.EINVAL)  # ext4 cannot seek in a removed directory
_BLOCK_BYTES = 512


@dataclass
class DiskUsageTotals:
    """The running totals of a walk. `size` is in allocated bytes."""

    size: float = 0
    inode_count: float = 0

    def add_file(self, status: os.stat_result) -> None:
        """Add the file with `status`. Each hard link adds a fraction, so no inode is tracked."""
        link_count = 1 if stat.S_ISDIR(status.st_mode) else status.st_nlink or 1
        self.size += status.st_blocks * _BLOCK_BYTES / link_count
        self.inode_count += 1 / link_count


@dataclass(slots=True)
class _Level:
    name: bytes
    inode: int
    offset: int = 0
    """The directory offset at which reading resumes."""
    pending_entries: list[tuple[bytes, int, bool]] = field(default_factory=list)
    """Entries already read past `offset`, last first. Reading them again is expensive."""


def measure_directory(root: Path, totals: DiskUsageTotals) -> Generator[None]:
    """Add the tree at `root` to `totals`, yielding at each entry.

    The walk holds one descriptor and few names, and follows no symlink.
    """
    cursor = _WalkCursor(root)
    try:
        if cursor.enter_directory(bytes(root)):
            totals.add_file(os.stat(cursor.fd))
        while cursor.levels:
            for name in cursor.iterate_unread_names():
                yield
                with suppress(FileNotFoundError):
                    totals.add_file(status := os.lstat(name, dir_fd=cursor.fd))
                    if stat.S_ISDIR(status.st_mode) and cursor.enter_directory(name):
                        break
            else:
                yield from cursor.leave_directory()
                yield
    finally:
        os.close(cursor.fd)


class _WalkCursor:
    def __init__(self, root: Path) -> None:
        self.fd = os.open(root.anchor, _DIRECTORY_FLAGS)
        self.levels: list[_Level] = []
        # The (inode, offset) pairs of the levels between the named ones and the current one.
        self._packed_levels = array("Q")

    def enter_directory(self, name: bytes) -> bool:
        if entered := self._change_directory(name):
            if len(self.levels) > MAX_NAMED_DEPTH:
                parent = self.levels.pop()
                self._packed_levels.extend((parent.inode, parent.offset))
            self.levels.append(_Level(name, os.stat(self.fd).st_ino))
            if len(self.levels) > _READ_AHEAD_LEVELS:
                self.levels[-1 - _READ_AHEAD_LEVELS].pending_entries.clear()
        return entered

    def iterate_unread_names(self) -> Iterator[bytes]:
        """Yield the names in the current directory, resuming at its saved offset."""
        level = self.levels[-1]
        while level.pending_entries or self._read_ahead(level):
            name, level.offset, _ = level.pending_entries.pop()
            if name not in (b".", b".."):
                yield name

    def leave_directory(self) -> Iterator[None]:
        """Return to the parent. If the directory was moved, resolve the path from the root."""
        levels = self.levels
        levels.pop()
        if self._packed_levels:
            offset = self._packed_levels.pop()
            inode = self._packed_levels.pop()
            levels.append(_Level(b"", inode, offset))
        if not levels or (
            self._change_directory(b"..") and os.stat(self.fd).st_ino == levels[-1].inode
        ):
            return
        del self._packed_levels[:], levels[MAX_NAMED_DEPTH:]
        for depth, level in enumerate(levels):
            if not self._change_directory(level.name):
                del levels[depth:]
                return
            yield

    def _read_ahead(self, level: _Level) -> bool:
        try:
            os.lseek(self.fd, level.offset, os.SEEK_SET)
            level.pending_entries = syscalls.getdents64(self.fd)[::-1]
        except OSError as error:
            if error.errno not in _REMOVED_ERRNOS:
                raise
        return bool(level.pending_entries)

    def _change_directory(self, name: bytes) -> bool:
        try:
            fd = os.open(name, _DIRECTORY_FLAGS, dir_fd=self.fd)
        except OSError as error:
            if error.errno not in _CHANGED_ERRNOS:
                raise
            return False
        os.close(self.fd)
        self.fd = fd
        return True
