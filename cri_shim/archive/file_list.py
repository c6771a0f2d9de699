"""The record of what an extraction wrote, against which `cri-shim verify` checks a layer.

It is a journal, so that extraction needs no index: a later record replaces an earlier one of the
same path. Each record is a header, followed by NUL-separated fields. It is a stored format.
"""

import errno
import os
import stat
import struct

lazy from isal.isal_zlib import crc32

from cri_shim import layout
from cri_shim.archive.directory_cursor import (
    IMPLICIT_DIRECTORY_MODE,
    OpenDirectory,
    PathComponents,
    join_path,
)
from cri_shim.archive.tar import TarEntry

CAPABILITY_XATTR = "security.capability"
SYMLINK_MODE = stat.S_IFLNK | 0o777
RECORD_HEADER = struct.Struct("<BHIIQII")
"""The type, st_mode, uid, gid, size or device, CRC, and length of the fields."""
PARENT_RECORD = 0  # field: the next entries' directory. Any mode is that of implicit ones
ENTRY_RECORD = 1  # fields: name, and optionally the symlink's target and the file capabilities
SPARSE_FILE_RECORD = 2  # the same, without a CRC
HARD_LINK_RECORD = 3  # fields: name, the target's path, the file capabilities
CRC_BYTES = 4
_FLUSH_BYTES = 1 << 18
_MAX_PLAIN_ID = 2**31 - 1


class FileListWriter:
    """Writes the file list of `layer_directory`. Record each entry after it is extracted."""

    def __init__(self, layer_directory: str) -> None:
        self._path = os.path.join(layer_directory, layout.LAYER_FILE_LIST)
        self._buffer = bytearray()
        self._checksum = 0
        self._parent: OpenDirectory | None = None
        # Whether a file's owner and mode may differ from those in its header.
        self._needs_stat = bool(os.geteuid() or os.getegid())

    def set_parent(self, parent: OpenDirectory) -> None:
        """Make `parent` the directory of the following entries."""
        if parent is not self._parent:
            self._parent = parent
            path = join_path(parent.path)
            mode = 0 if self._needs_stat else stat.S_IFDIR | IMPLICIT_DIRECTORY_MODE
            self._buffer += RECORD_HEADER.pack(PARENT_RECORD, mode, 0, 0, 0, 0, len(path)) + path
        if len(self._buffer) > _FLUSH_BYTES:
            self._flush_buffer()

    def record_entry(
        self, name: bytes, entry: TarEntry, mode: int, size: int = 0, checksum: int = 0
    ) -> None:
        """Record `name`, extracted from `entry` with `mode`, which includes the file type.

        A regular file has `size` bytes with the CRC-32 `checksum`.
        """
        uid = entry.uid
        gid = entry.gid
        if size and entry.extents is not None:
            self._record_status(SPARSE_FILE_RECORD, name)
        elif entry.xattrs or self._needs_stat or not 0 <= uid | gid <= _MAX_PLAIN_ID:
            self._record_status(ENTRY_RECORD, name, checksum=checksum)
        else:  # nearly every entry, so it makes no system call
            fields = b"%s\0%s" % (name, entry.link_target) if mode == SYMLINK_MODE else name
            self._buffer += RECORD_HEADER.pack(
                ENTRY_RECORD, mode, uid, gid, size, checksum, len(fields)
            )
            self._buffer += fields

    def record_directory(self, name: bytes, entry: TarEntry, *, has_default_acl: bool) -> None:
        """Record the directory `name`, from `entry`.

        With `has_default_acl`, later files may inherit a mode.
        """
        self._needs_stat |= has_default_acl
        self.record_entry(name, entry, stat.S_IFDIR | entry.mode)

    def record_special_file(self, name: bytes) -> None:
        """Record `name`, which has no data: a device, a FIFO, a whiteout or a placeholder."""
        self._record_status(ENTRY_RECORD, name)

    def record_hard_link(self, name: bytes, target: PathComponents) -> None:
        """Record `name` as a hard link to the path `target` in this layer."""
        self._record_status(HARD_LINK_RECORD, name, join_path(target))

    def finish_list(self) -> None:
        """Write the remaining records, and the CRC-32 of the whole list."""
        self._buffer += crc32(self._buffer, self._checksum).to_bytes(CRC_BYTES)
        self._flush_buffer()

    def _record_status(
        self, record_type: int, name: bytes, target: bytes = b"", *, checksum: int = 0
    ) -> None:
        assert self._parent
        status = os.lstat(name, dir_fd=self._parent.fd)
        capabilities = b""
        if stat.S_ISREG(status.st_mode):
            capabilities = read_capabilities(b"/proc/self/fd/%d/%s" % (self._parent.fd, name))
        elif stat.S_ISLNK(status.st_mode) and record_type != HARD_LINK_RECORD:
            target = os.readlink(name, dir_fd=self._parent.fd)
        fields = b"\0".join((name, target, capabilities))
        owner = status.st_uid, status.st_gid
        self._buffer += RECORD_HEADER.pack(
            record_type, status.st_mode, *owner, get_size_or_device(status), checksum, len(fields)
        )
        self._buffer += fields

    def _flush_buffer(self) -> None:
        self._checksum = crc32(self._buffer, self._checksum)
        with open(self._path, "ab") as file:
            file.write(self._buffer)
        self._buffer.clear()


def get_size_or_device(status: os.stat_result) -> int:
    """Return the size in `status` for a regular file, and otherwise its device number or 0."""
    return status.st_size if stat.S_ISREG(status.st_mode) else status.st_rdev


def read_capabilities(file: int | bytes) -> bytes:
    """Return the file capabilities of `file`, a descriptor or a path. Empty if it has none."""
    try:
        return os.getxattr(file, CAPABILITY_XATTR)
    except OSError as error:
        # EINVAL and EOVERFLOW: the value is malformed, or belongs to another user namespace.
        if error.errno not in (errno.ENODATA, errno.ENOTSUP, errno.EINVAL, errno.EOVERFLOW):
            raise
        return b""
