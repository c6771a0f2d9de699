"""Extraction of tar entries into a directory that overlayfs can use as a lower layer."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, Self
lazy import shutil

lazy from isal.isal_zlib import crc32

from cri_shim.archive import layer_metadata, tar
from cri_shim.archive.directory_cursor import (
    IMPLICIT_DIRECTORY_MODE,
    IMPLICIT_DIRECTORY_MTIME_NS,
    DirectoryCursor,
    OpenDirectory,
    PathComponents,
    format_path,
    has_only_whiteouts,
    is_whiteout,
    join_path,
    split_path,
)
from cri_shim.archive.file_list import SYMLINK_MODE, FileListWriter
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.archive.path_table import PathTable
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import open_in_root
from cri_shim.linux.host_info import is_in_user_namespace
from cri_shim.registry.errors import FetchError

WHITEOUT_PREFIX = b".wh."
OPAQUE_MARKER = b".wh..wh..opq"
DEFAULT_ACL_XATTR = b"system.posix_acl_default"
MAX_LOWER_LINK_BYTES = 2 << 20
NODE_TYPES = {
    tar.CHARACTER_DEVICE: stat.S_IFCHR,
    tar.BLOCK_DEVICE: stat.S_IFBLK,
    tar.FIFO: stat.S_IFIFO,
}
NODE_XATTR_PREFIXES = (b"trusted.", b"user.overlay.", b"security.selinux")
"""Extended attributes that only the node may set: they control overlayfs, or are its labels."""

_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_DISK_BLOCK_BYTES = 4096
_LARGE_FILE_BYTES = 1 << 16
_WRITEBACK_BYTES = 4 << 20
_ZEROS = bytes(16 << 20)  # never written, so it takes no memory
_UINT32_MAX = 2**32 - 1
_MAX_TIME_NS = 2**63 - 1


class EntryDataReader(Protocol):
    """The source of a file entry's data."""

    def read_chunk(self, max_bytes: int) -> memoryview:
        """Return the next bytes: at least one, and at most `max_bytes`."""


class LayerExtractor:
    """Creates `layer_directory` and extracts entries into it, independently of lower layers."""

    def __init__(self, layer_directory: str) -> None:
        self._cursor = DirectoryCursor(layer_directory)
        self._file_list = FileListWriter(layer_directory)
        self._file_bytes = 0
        self._file_count = 0
        self._lower_links = PathTable()
        self._lower_link_bytes = 0
        self._omitted_devices = PathTable()  # a rootless node cannot create devices
        self._cached_parent: tuple[bytes, PathComponents] = (b"", ())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lower_links.close()
        self._omitted_devices.close()
        self._cursor.close()

    def extract_entry(self, entry: tar.TarEntry, reader: EntryDataReader) -> None:
        """Create the file that `entry` describes, with the data in `reader`.

        Raises `FetchError` or `OSError`, with the entry's path in the message.
        """
        try:
            self._dispatch_entry(entry, reader)
        except FetchError as error:
            if error.cause != "refused":
                raise
            raise FetchError("refused", f"{_describe_entry(entry)}: {error}") from None
        except OSError as error:
            cause = error.strerror
            if error.errno == errno.EINVAL and is_in_user_namespace():
                cause = f"its owner {entry.uid}:{entry.gid} is beyond /etc/subuid or /etc/subgid"
            raise OSError(error.errno, f"{_describe_entry(entry)}: {cause}") from None
        except (ValueError, OverflowError) as error:
            raise FetchError("refused", f"{_describe_entry(entry)}: {error}") from None

    def finish_layer(self) -> LayerInfo:
        """Store the hard links to lower layers, and return the layer's totals."""
        cursor = self._cursor
        self._file_list.finish_list()
        for path, target in self._lower_links.items():
            layer_metadata.append_paths(cursor.layer_directory, "links", path, target)
        return LayerInfo(
            size=self._file_bytes + cursor.directory_count * _DISK_BLOCK_BYTES,
            inode_count=self._file_count + cursor.directory_count,
            needs_fixup=cursor.has_implicit_directories or self._lower_links.is_initialized,
        )

    def _dispatch_entry(self, entry: tar.TarEntry, reader: EntryDataReader) -> None:
        parent_path, name = self._split_entry_path(entry.path)
        if not name:
            return  # containerd and CRI-O ignore an entry for the root, whatever its type
        if name.startswith(WHITEOUT_PREFIX):
            # Some builders also delete the contents of a directory that they delete or replace.
            with suppress(NotADirectoryError):
                is_marker = name == OPAQUE_MARKER
                parent = self._cursor.change_directory(parent_path, replace_whiteouts=is_marker)
                self._file_list.set_parent(parent)
                self._extract_whiteout(parent, name)
            return
        parent = self._cursor.change_directory(parent_path)
        self._file_list.set_parent(parent)
        if entry.entry_type == tar.GLOBAL_HEADER:
            return  # containerd and CRI-O create its parent directory too
        if self._lower_links.is_initialized:
            self._lower_links.discard(join_path((*parent.path, name)))
        if entry.entry_type == tar.FILE:
            self._extract_file(parent, name, entry, reader)
        elif is_in_user_namespace() and self._is_device(entry):
            self._omitted_devices.put(join_path((*parent.path, name)))
            self._create_whiteout(parent, name)  # hides the file that the device replaces
        elif entry.entry_type == tar.DIRECTORY:
            self._extract_directory(name, entry)
        elif entry.entry_type == tar.HARD_LINK:
            self._extract_hard_link(parent, name, entry)
        else:
            self._extract_special_file(parent, name, entry)

    def _split_entry_path(self, path: bytes) -> tuple[PathComponents, bytes]:
        """Return the parent and name of `path`. Most entries share the previous one's parent."""
        parent, _, name = path.rpartition(b"/")
        if name in (b"", b".", b".."):
            components = split_path(path)
            return components[:-1], b"".join(components[-1:])
        if parent != self._cached_parent[0]:
            self._cached_parent = parent, split_path(parent)
        return self._cached_parent[1], name

    def _is_device(self, entry: tar.TarEntry) -> bool:
        if entry.entry_type == tar.HARD_LINK:
            return join_path(split_path(entry.link_target)) in self._omitted_devices
        return entry.entry_type in (tar.CHARACTER_DEVICE, tar.BLOCK_DEVICE)

    def _extract_file(
        self, parent: OpenDirectory, name: bytes, entry: tar.TarEntry, reader: EntryDataReader
    ) -> None:
        mode = entry.mode & 0o777
        try:  # as `_create_or_replace`, without the cost of a closure for each file
            fd = os.open(name, _CREATE_FLAGS, mode, dir_fd=parent.fd)
        except FileExistsError:
            _remove_entry(parent, name)
            fd = os.open(name, _CREATE_FLAGS, mode, dir_fd=parent.fd)
        try:
            if entry.size < _LARGE_FILE_BYTES and entry.extents is None:
                checksum = _write_small_file(fd, reader, entry.size)
                self._file_bytes += -(-entry.size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES
            else:
                checksum = _write_large_file(fd, reader, entry)
                self._file_bytes += os.fstat(fd).st_blocks * 512
            # chown is first, because it clears the set-id bits and file capabilities.
            if entry.uid or entry.gid or parent.is_setgid:
                os.chown(fd, *_get_owner(entry))
            if entry.mode != mode:
                os.chmod(fd, entry.mode)
            if entry.xattrs:
                _set_xattrs(fd, entry)
            mtime_ns = get_mtime_ns(entry)
            os.utime(fd, ns=(mtime_ns, mtime_ns))
        finally:
            os.close(fd)
        self._file_list.record_entry(name, entry, stat.S_IFREG | entry.mode, entry.size, checksum)
        self._file_count += 1

    def _extract_directory(self, name: bytes, entry: tar.TarEntry) -> None:
        directory = self._cursor.create_directory(name)
        has_other_attributes = directory.is_setgid or directory.is_preexisting
        if entry.uid or entry.gid or has_other_attributes:
            os.chown(directory.fd, *_get_owner(entry))
        if entry.mode != IMPLICIT_DIRECTORY_MODE or has_other_attributes:
            os.chmod(directory.fd, entry.mode)
        if entry.xattrs:
            _set_xattrs(directory.fd, entry)
            directory.default_acl = dict(entry.xattrs).get(DEFAULT_ACL_XATTR, b"")
        directory.is_setgid = bool(entry.mode & stat.S_ISGID)
        directory.mtime_ns = get_mtime_ns(entry)
        if directory.mtime_ns == IMPLICIT_DIRECTORY_MTIME_NS:
            directory.mtime_ns += 1
        self._file_list.record_directory(name, entry, has_default_acl=bool(directory.default_acl))

    def _extract_special_file(
        self, parent: OpenDirectory, name: bytes, entry: tar.TarEntry
    ) -> None:
        if entry.entry_type == tar.SYMLINK:
            _create_or_replace(
                parent, name, lambda: os.symlink(entry.link_target, name, dir_fd=parent.fd)
            )
        elif entry.entry_type in NODE_TYPES:
            mode = NODE_TYPES[entry.entry_type] | entry.mode
            device = os.makedev(*entry.device) & _UINT32_MAX  # the kernel's dev_t
            _create_or_replace(parent, name, lambda: os.mknod(name, mode, device, dir_fd=parent.fd))
            parent.has_whiteouts |= entry.entry_type == tar.CHARACTER_DEVICE and not device
        else:
            raise FetchError("refused", f"unknown entry type {entry.entry_type!r}")
        _set_attributes(parent, name, entry, is_symlink=entry.entry_type == tar.SYMLINK)
        if entry.entry_type == tar.SYMLINK:
            self._file_list.record_entry(name, entry, SYMLINK_MODE)
        else:
            self._file_list.record_special_file(name)
        self._file_count += 1

    def _extract_hard_link(self, parent: OpenDirectory, name: bytes, entry: tar.TarEntry) -> None:
        if not (target := split_path(entry.link_target)):
            raise FetchError("refused", "the hard link's target is the root directory")
        if lower_target := self._lower_links.get(join_path(target)):
            target = split_path(lower_target)
        elif inode := self._link_within_layer(parent, name, target):
            # As in containerd and CRI-O, the last header of an inode sets its attributes.
            if entry.has_attributes:
                _set_attributes(parent, name, entry, is_symlink=stat.S_ISLNK(inode.st_mode))
            self._file_list.record_hard_link(name, target)
            return
        self._lower_link_bytes += len(entry.path) + len(entry.link_target)
        if self._lower_link_bytes > MAX_LOWER_LINK_BYTES:
            raise FetchError(
                "refused",
                "too many hard links to files of lower layers; "
                f"the limit on their paths is {MAX_LOWER_LINK_BYTES} bytes",
            )
        # An empty placeholder, which the fix-up layer will cover with the real file.
        _create_or_replace(parent, name, lambda: os.mknod(name, stat.S_IFREG, dir_fd=parent.fd))
        self._file_list.record_special_file(name)
        self._lower_links.put(join_path((*parent.path, name)), join_path(target))
        self._file_count += 1

    def _link_within_layer(
        self, parent: OpenDirectory, name: bytes, target: PathComponents
    ) -> os.stat_result | None:
        """Link `name` to `target` and return its status, or None if this layer lacks `target`."""
        try:
            target_fd = open_in_root(self._cursor.root_fd, join_path((b".", *target[:-1])))
        except FileNotFoundError:
            return None

        def create_link() -> None:
            os.link(
                target[-1], name, src_dir_fd=target_fd, dst_dir_fd=parent.fd, follow_symlinks=False
            )

        try:
            inode = os.lstat(target[-1], dir_fd=target_fd)
            parent.has_whiteouts |= is_whiteout(inode)  # a link to a whiteout is a whiteout
            # GNU tar links a file to itself if the file was named twice.
            if target != (*parent.path, name):
                _create_or_replace(parent, name, create_link)
        except FileNotFoundError:
            return None
        finally:
            os.close(target_fd)
        return inode

    def _extract_whiteout(self, parent: OpenDirectory, name: bytes) -> None:
        """Hide a file of the lower layers. This layer's files stay, in any order of entries."""
        hidden_name = name.removeprefix(WHITEOUT_PREFIX)
        if name == OPAQUE_MARKER:
            if parent.path:  # overlayfs ignores an opaque root, and so do containerd and CRI-O
                self._cursor.mark_opaque(parent.path)
        elif hidden_name in (b"", b".", b".."):
            raise FetchError("refused", "the whiteout points outside its directory")
        elif not hidden_name.startswith(WHITEOUT_PREFIX):  # other such names are AUFS metadata
            exists = os.path.lexists(_get_proc_path(parent, hidden_name))
            if not exists or has_only_whiteouts(hidden_name, parent.fd):
                self._create_whiteout(parent, hidden_name)
            elif stat.S_ISDIR(os.lstat(hidden_name, dir_fd=parent.fd).st_mode):
                self._cursor.mark_opaque((*parent.path, hidden_name))

    def _create_whiteout(self, parent: OpenDirectory, name: bytes) -> None:
        _create_or_replace(parent, name, lambda: os.mknod(name, stat.S_IFCHR, 0, dir_fd=parent.fd))
        self._file_list.record_special_file(name)
        parent.has_whiteouts = True
        self._file_count += 1


def _create_or_replace[T](parent: OpenDirectory, name: bytes, create_file: Callable[[], T]) -> T:
    """Call `create_file`, first removing what an earlier entry left at `name`, if anything."""
    try:
        return create_file()
    except FileExistsError:
        _remove_entry(parent, name)
        return create_file()


def _remove_entry(parent: OpenDirectory, name: bytes) -> None:
    if stat.S_ISDIR(os.lstat(name, dir_fd=parent.fd).st_mode):
        shutil.rmtree(os.fsdecode(name), dir_fd=parent.fd)
    else:
        os.unlink(name, dir_fd=parent.fd)


def _write_small_file(fd: int, reader: EntryDataReader, size: int) -> int:
    """Return the CRC-32 of the data."""
    checksum = 0
    while size:
        view = reader.read_chunk(size)
        checksum = crc32(view, checksum)
        size -= len(view)
        while (written_bytes := os.write(fd, view)) < len(view):
            view = view[written_bytes:]
    return checksum


def _write_large_file(fd: int, reader: EntryDataReader, entry: tar.TarEntry) -> int:
    """Leave holes for runs of zeros, and start the writeback that the final sync waits for."""
    checksum = 0
    synced_offset = 0
    for offset, length in [(0, entry.size)] if entry.extents is None else entry.extents:
        end = offset + length
        while offset < end:
            view = reader.read_chunk(end - offset)
            checksum = crc32(view, checksum)
            if _ZEROS.startswith(view):
                offset += len(view)
                continue
            while view:
                written_bytes = os.pwrite(fd, view, offset)
                view = view[written_bytes:]
                offset += written_bytes
            if offset - synced_offset >= _WRITEBACK_BYTES:
                syscalls.sync_file_range(
                    fd, synced_offset, _WRITEBACK_BYTES, syscalls.SYNC_FILE_RANGE_WRITE
                )
                synced_offset += _WRITEBACK_BYTES
    if os.fstat(fd).st_size < entry.size:
        os.ftruncate(fd, entry.size)
    return checksum


def _set_attributes(
    parent: OpenDirectory, name: bytes, entry: tar.TarEntry, *, is_symlink: bool
) -> None:
    os.chown(name, *_get_owner(entry), dir_fd=parent.fd, follow_symlinks=False)
    if not is_symlink:  # chmod would follow it
        os.chmod(name, entry.mode, dir_fd=parent.fd)
    if entry.xattrs:
        _set_xattrs(_get_proc_path(parent, name), entry)
    mtime_ns = get_mtime_ns(entry)
    os.utime(name, ns=(mtime_ns, mtime_ns), dir_fd=parent.fd, follow_symlinks=False)


def _set_xattrs(file: int | bytes, entry: tar.TarEntry) -> None:
    for name, value in entry.xattrs:
        if name.startswith(NODE_XATTR_PREFIXES) or name == DEFAULT_ACL_XATTR:
            continue
        try:
            os.setxattr(file, name, value, follow_symlinks=isinstance(file, int))
        except OSError as error:
            # Another operating system's attribute, or one that this file type cannot have.
            if error.errno not in (errno.ENOTSUP, errno.EPERM):
                raise


def _get_owner(entry: tar.TarEntry) -> tuple[int, int]:
    """Return the ids for `os.chown`. Go truncates them to 32 bits, where all ones is -1."""
    return ((entry.uid + 1) & _UINT32_MAX) - 1, ((entry.gid + 1) & _UINT32_MAX) - 1


def get_mtime_ns(entry: tar.TarEntry) -> int:
    """Return the mtime of `entry`. containerd and CRI-O replace one out of range with 0."""
    return entry.mtime_ns if 0 <= entry.mtime_ns <= _MAX_TIME_NS else 0


def _get_proc_path(parent: OpenDirectory, name: bytes) -> bytes:
    """Return a path to `name` in `parent`, for system calls that take no `dir_fd`."""
    return b"/proc/self/fd/%d/%s" % (parent.fd, name)


def _describe_entry(entry: tar.TarEntry) -> str:
    link = f" -> {format_path(entry.link_target)}" if entry.link_target else ""
    return f"entry {format_path(entry.path)}{link}"
