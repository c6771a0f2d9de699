"""Writes the metadata of an EROFS filesystem whose file data is on extra devices, the spans.

File data has an *address*: the span's index times the span size, plus the offset in that span.
"""

import os
import stat
import struct
from collections.abc import Sequence

BLOCK_BYTES = 4096
MAX_SPAN_COUNT = 0xFFFF

_BLOCK_BITS = 12
_MAGIC = 0xE0F5E1E2
_SUPERBLOCK_OFFSET = 1024
_SUPERBLOCK = struct.Struct("<I8xBxHQ12xII4x16s16xI2xHH38x")
_FEATURES = 0x4 | 0x8  # chunk-based files, and a device table
_DEVICE_SLOT = struct.Struct("<64xI60x")
_INODE = struct.Struct("<HHH2xQIIIIQII16x")
_SLOT_BYTES = 32
_EXTENDED = 1
_PLAIN_FORMAT = _EXTENDED
_INLINE_FORMAT = _EXTENDED | 2 << 1
_CHUNKED_FORMAT = _EXTENDED | 4 << 1
_CHUNK_INDEXES = 0x20
_CHUNK_INDEX = struct.Struct("<2xHI")
_DIRECTORY_ENTRY = struct.Struct("<QHBx")
_XATTR_HEADER = bytes(12)
_XATTR_ENTRY = struct.Struct("<BBH")
_XATTR_PREFIXES = {
    b"user.": 1,
    b"system.posix_acl_access": 2,
    b"system.posix_acl_default": 3,
    b"trusted.": 4,
    b"security.": 6,
}
_FILE_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFLNK: 7,
}


class Inode:
    """A file of any type. A hard link is the same object in several `children`."""

    address = 0
    """Of a regular file's data. Data that exceeds one span starts at the start of a span."""
    link_target = b""
    device = 0
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    children: dict[bytes, Inode] | None = None

    def __init__(self, mode: int, uid: int, gid: int, mtime_ns: int, size: int = 0) -> None:
        self.mode = mode
        self.uid = uid
        self.gid = gid
        self.mtime_ns = mtime_ns
        self.size = size
        self._link_count = 0
        self._nid = 0
        if stat.S_ISDIR(mode):
            self.children = {}


def build_image(root: Inode, span_bytes: int, span_lengths: Sequence[int]) -> bytearray:
    """Return the image of the tree `root`, for spans of `span_lengths`, at most `span_bytes` each.

    `span_bytes` is a power of two. A tree can be written only once. Raises `ValueError` or
    `struct.error` for a value that EROFS cannot store.
    """
    return _ImageBuilder(span_bytes, span_lengths).build_image(root)


def align_up(value: int, alignment: int = BLOCK_BYTES) -> int:
    """Round `value` up to a multiple of `alignment`."""
    return value + -value % alignment


class _ImageBuilder:
    """The layout is: superblock, device table, inodes, and data that does not fit beside them."""

    def __init__(self, span_bytes: int, span_lengths: Sequence[int]) -> None:
        self._span_bytes = span_bytes
        self._span_lengths = span_lengths
        self._table_offset = _SUPERBLOCK_OFFSET + _SUPERBLOCK.size
        self._inodes_offset = align_up(self._table_offset + len(span_lengths) * _DEVICE_SLOT.size)
        self._inodes_end = _SLOT_BYTES  # readdir(3) would skip an inode with the number 0
        self._inodes: list[tuple[Inode, bytes, bool]] = []  # with xattrs, and whether it is inline
        self._directory_blocks: dict[Inode, list[list[tuple[bytes, Inode]]]] = {}

    def build_image(self, root: Inode) -> bytearray:
        self._allocate_tree(root)
        image = bytearray(align_up(self._inodes_offset + self._inodes_end))
        for number, (inode, xattrs, is_inline) in enumerate(self._inodes, 1):
            self._write_inode(image, inode, number, xattrs, is_inline)
        for index, length in enumerate(self._span_lengths):
            offset = self._table_offset + index * _DEVICE_SLOT.size
            _DEVICE_SLOT.pack_into(image, offset, length // BLOCK_BYTES)
        _SUPERBLOCK.pack_into(
            image,
            _SUPERBLOCK_OFFSET,
            _MAGIC,
            _BLOCK_BITS,
            root._nid,
            len(self._inodes),
            len(image) // BLOCK_BYTES,
            self._inodes_offset // BLOCK_BYTES,
            os.urandom(16),  # overlayfs tells lower filesystems apart by their UUIDs
            _FEATURES,
            len(self._span_lengths),
            self._table_offset // _DEVICE_SLOT.size,
        )
        return image

    def _allocate_tree(self, root: Inode) -> None:
        """Give each inode a position, beside those of its directory, and count its links."""
        directories = [(root, root)]
        for directory, parent in directories:
            assert directory.children is not None
            entries = sorted({b".": directory, b"..": parent, **directory.children}.items())
            blocks, directory.size = _split_directory(entries)
            self._directory_blocks[directory] = blocks
            self._allocate_inode(directory)
            for name, inode in entries:
                inode._link_count += 1
                if inode.children is None:
                    if not inode._nid:
                        self._allocate_inode(inode)
                elif name in directory.children:
                    directories.append((inode, directory))

    def _allocate_inode(self, inode: Inode) -> None:
        xattrs = _encode_xattrs(inode.xattrs) if inode.xattrs else b""
        size = _INODE.size + len(xattrs)
        is_inline = False
        if inode.link_target:
            inode.size = len(inode.link_target)
        if stat.S_ISREG(inode.mode):
            size = align_up(size, 8) + -(-inode.size // self._span_bytes) * _CHUNK_INDEX.size
        elif inode.size and size + inode.size <= BLOCK_BYTES:
            is_inline = True
            size += inode.size
            if self._inodes_end % BLOCK_BYTES + size > BLOCK_BYTES:  # it must be in one block
                self._inodes_end = align_up(self._inodes_end)
        inode._nid = self._inodes_end // _SLOT_BYTES
        self._inodes_end += size + -size % _SLOT_BYTES
        self._inodes.append((inode, xattrs, is_inline))

    def _write_inode(
        self, image: bytearray, inode: Inode, number: int, xattrs: bytes, is_inline: bool
    ) -> None:
        trailer = xattrs
        if not inode.size:
            inode_format = _PLAIN_FORMAT
            location = inode.device
        elif stat.S_ISREG(inode.mode):
            inode_format = _CHUNKED_FORMAT
            location = _CHUNK_INDEXES | self._span_bytes.bit_length() - 1 - _BLOCK_BITS
            trailer += bytes(len(xattrs) % 8) + self._encode_chunk_indexes(inode)
        elif is_inline:
            inode_format = _INLINE_FORMAT
            location = 0
            trailer += inode.link_target or self._encode_directory(inode)
        else:
            inode_format = _PLAIN_FORMAT
            location = len(image) // BLOCK_BYTES
            data = inode.link_target or self._encode_directory(inode)
            image += data.ljust(align_up(len(data)), b"\0")
        seconds, nanoseconds = divmod(inode.mtime_ns, 10**9)
        record = _INODE.pack(
            inode_format,
            (len(xattrs) - len(_XATTR_HEADER)) // 4 + 1 if xattrs else 0,
            inode.mode,
            inode.size,
            location,
            number,
            inode.uid,
            inode.gid,
            seconds,
            nanoseconds,
            inode._link_count,
        )
        offset = self._inodes_offset + inode._nid * _SLOT_BYTES
        image[offset : offset + len(record) + len(trailer)] = record + trailer

    def _encode_chunk_indexes(self, inode: Inode) -> bytes:
        """Device 0 is the image itself, so a span's device is its index plus one."""
        span_index, offset = divmod(inode.address, self._span_bytes)
        if inode.size <= self._span_bytes:
            return _CHUNK_INDEX.pack(span_index + 1, offset // BLOCK_BYTES)
        end_index = span_index + -(-inode.size // self._span_bytes)
        return b"".join(_CHUNK_INDEX.pack(index + 1, 0) for index in range(span_index, end_index))

    def _encode_directory(self, directory: Inode) -> bytes:
        blocks = []
        for entries in self._directory_blocks[directory]:
            name_offset = len(entries) * _DIRECTORY_ENTRY.size
            parts = []
            for name, inode in entries:
                file_type = _FILE_TYPES[stat.S_IFMT(inode.mode)]
                parts.append(_DIRECTORY_ENTRY.pack(inode._nid, name_offset, file_type))
                name_offset += len(name)
            parts += [name for name, _ in entries]
            blocks.append(b"".join(parts).ljust(BLOCK_BYTES, b"\0"))
        return b"".join(blocks)[: directory.size]


def _split_directory(
    entries: list[tuple[bytes, Inode]],
) -> tuple[list[list[tuple[bytes, Inode]]], int]:
    """Return `entries` by block, and the directory's size."""
    blocks: list[list[tuple[bytes, Inode]]] = [[]]
    used_bytes = 0
    for entry in entries:
        entry_bytes = _DIRECTORY_ENTRY.size + len(entry[0])
        if used_bytes + entry_bytes > BLOCK_BYTES:
            blocks.append([])
            used_bytes = 0
        blocks[-1].append(entry)
        used_bytes += entry_bytes
    return blocks, (len(blocks) - 1) * BLOCK_BYTES + used_bytes


def _encode_xattrs(xattrs: tuple[tuple[bytes, bytes], ...]) -> bytes:
    encoded = _XATTR_HEADER
    for name, value in xattrs:
        if not (prefix := next(filter(name.startswith, _XATTR_PREFIXES), None)):
            raise ValueError(f"EROFS cannot store the extended attribute {name[:200]!r}")
        suffix = name.removeprefix(prefix)
        entry = _XATTR_ENTRY.pack(len(suffix), _XATTR_PREFIXES[prefix], len(value)) + suffix + value
        encoded += entry.ljust(align_up(len(entry), 4), b"\0")
    return encoded
