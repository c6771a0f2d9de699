"""A streaming reader of V7, ustar, star, PAX and GNU archives that does not copy file data.

It interprets headers as Go's `archive/tar` does. `tarfile` is several times slower, and keeps
every header in memory.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from zlib import adler32

from cri_shim.registry.errors import FetchError

FILE = b"0"
HARD_LINK = b"1"
SYMLINK = b"2"
CHARACTER_DEVICE = b"3"
BLOCK_DEVICE = b"4"
DIRECTORY = b"5"
FIFO = b"6"
GLOBAL_HEADER = b"g"
MAX_METADATA_BYTES = 1 << 20
"""The limit on each PAX header, GNU long name and sparse map."""

_LEGACY_FILE = b"\0"
_CONTIGUOUS_FILE = b"7"
_GNU_SPARSE_FILE = b"S"
_GNU_LONG_PATH = b"L"
_GNU_LONG_LINK = b"K"
_GNU_VOLUME_LABEL = b"V"
_PAX_HEADER = b"x"
_SOLARIS_PAX_HEADER = b"X"
_HEADER_ONLY_TYPES = frozenset(
    (HARD_LINK, SYMLINK, CHARACTER_DEVICE, BLOCK_DEVICE, DIRECTORY, FIFO)
)
_EXTENSION_TYPES = frozenset(
    (_PAX_HEADER, _SOLARIS_PAX_HEADER, _GNU_LONG_PATH, _GNU_LONG_LINK, _GNU_VOLUME_LABEL)
)

_BLOCK_BYTES = 512
_END_BLOCK = bytes(_BLOCK_BYTES)
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s64x8s8s155s12x")
_USTAR_MAGIC = b"ustar\0"
_GNU_MAGIC = b"ustar  \0"
_STAR_TRAILER = b"tar\0"
_STAR_PREFIX_BYTES = 131
_ADLER_MODULUS = 65521
_XATTR_PREFIX = b"SCHILY.xattr."
_SPARSE_MAP = b"GNU.sparse.map"

type _PaxRecords = dict[bytes, bytes]


class TarEntry:
    """The header of one archive member, with its extension headers applied."""

    link_target = b""
    device = (0, 0)
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    extents: list[tuple[int, int]] | None = None
    """The offsets and lengths of a sparse file's data."""
    has_attributes = True
    """False for a hard link that leaves its inode's owner, mode and time unchanged."""

    def __init__(
        self,
        path: bytes,
        entry_type: bytes,
        mode: int = 0,
        uid: int = 0,
        gid: int = 0,
        size: int = 0,
        mtime_ns: int = 0,
    ) -> None:
        self.path = path
        self.entry_type = entry_type
        self.mode = mode
        self.uid = uid
        self.gid = gid
        self.size = size
        self.mtime_ns = mtime_ns


class TarReader:
    """Iterates over the archive in `chunks`. Raises `FetchError` if it is corrupt."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = memoryview(b"")
        self._chunk_start = 0  # in the archive
        self._offset = 0  # in the chunk

    def __iter__(self) -> Iterator[TarEntry]:
        """Yield each entry. The caller may read its data with `read_chunk` before the next."""
        extensions: dict[bytes, bytes] = {}  # by type; a later header replaces an earlier one
        while self._has_data() and (header := self._read_exactly(_BLOCK_BYTES)) != _END_BLOCK:
            try:
                entry = _parse_header(header)
                if entry.entry_type in _EXTENSION_TYPES:
                    extensions[entry.entry_type] = self._read_extension(entry)
                    self._skip_to_block(self._get_position())
                    continue
                data_end = self._complete_entry(entry, header, extensions)
            except (ValueError, IndexError) as error:
                raise FetchError("corrupt", f"invalid tar archive: {error}") from None
            extensions.clear()
            yield entry
            self._skip_to_block(data_end)

    def read_chunk(self, max_bytes: int) -> memoryview:
        """Return the next contiguous bytes: at least one, and at most `max_bytes`."""
        if self._offset == len(self._chunk) and not self._has_data():
            raise FetchError("corrupt", "the tar archive is truncated")
        view = self._chunk[self._offset : self._offset + max_bytes]
        self._offset += len(view)
        return view

    def _get_position(self) -> int:
        return self._chunk_start + self._offset

    def _has_data(self) -> bool:
        while self._offset == len(self._chunk):
            if (chunk := next(self._chunks, None)) is None:
                return False
            self._chunk_start += self._offset
            self._chunk = memoryview(chunk)
            self._offset = 0
        return True

    def _read_exactly(self, size: int) -> bytes:
        data = bytes(self._chunk[self._offset : self._offset + size])
        self._offset += len(data)
        while len(data) < size:
            data += self.read_chunk(size - len(data))
        return data

    def _skip_to_block(self, data_end: int) -> None:
        """Skip to the position `data_end`, and then its padding."""
        if (offset := data_end + -data_end % _BLOCK_BYTES - self._chunk_start) <= len(self._chunk):
            self._offset = offset
            return
        while (remaining_bytes := data_end - self._get_position()) > 0:
            self.read_chunk(remaining_bytes)
        # umoci omits the padding after the last file.
        while (padding_bytes := -self._get_position() % _BLOCK_BYTES) and self._has_data():
            self.read_chunk(padding_bytes)

    def _read_extension(self, extension: TarEntry) -> bytes:
        _check_metadata_size(extension.size)
        return self._read_exactly(extension.size)

    def _complete_entry(
        self, entry: TarEntry, header: bytes, extensions: dict[bytes, bytes]
    ) -> int:
        """Apply `extensions` and any sparse map to `entry`. Return where its data ends."""
        records = None
        if entry.entry_type == GLOBAL_HEADER:
            # Go applies its records to no other entry, and discards pending extensions.
            entry.path = _parse_pax_records(self._read_extension(entry)).get(b"path") or entry.path
            entry.size = 0
        elif extensions:
            records = _apply_extensions(entry, extensions)
        if entry.entry_type == _LEGACY_FILE:
            entry.entry_type = DIRECTORY if entry.path.endswith(b"/") else FILE
        if entry.entry_type in _HEADER_ONLY_TYPES:
            return self._get_position()
        if (stored_bytes := entry.size) < 0:
            raise ValueError(f"an entry has the negative size {stored_bytes}")
        if entry.entry_type == _GNU_SPARSE_FILE:
            self._read_gnu_sparse_map(entry, header)
        data_end = self._get_position() + stored_bytes
        if records and entry.extents is None:
            self._read_pax_sparse_map(entry, records)
        if entry.extents is not None:
            _check_extents(entry.extents, entry.size, data_end - self._get_position())
        if entry.entry_type in (_CONTIGUOUS_FILE, _GNU_SPARSE_FILE):
            entry.entry_type = FILE
        return data_end

    def _read_gnu_sparse_map(self, entry: TarEntry, header: bytes) -> None:
        table = header[386:482]
        is_extended = header[482]
        while is_extended:
            _check_metadata_size(len(table))
            block = self._read_exactly(_BLOCK_BYTES)
            table += block[:504]
            is_extended = block[504]
        numbers = [_parse_number(table[start : start + 12]) for start in range(0, len(table), 12)]
        entry.extents = _pair_numbers(numbers)
        entry.size = _parse_number(header[483:495])

    def _read_pax_sparse_map(self, entry: TarEntry, records: _PaxRecords) -> None:
        """Read the map of sparse format 0.0, 0.1 or 1.0. Any other version is a regular file."""
        version = records.get(b"GNU.sparse.major", b""), records.get(b"GNU.sparse.minor", b"")
        sparse_map = records.get(_SPARSE_MAP)
        if version == (b"1", b"0"):
            fields = self._read_sparse_map_lines()
        elif version in ((b"0", b"0"), (b"0", b"1")) or (sparse_map and not any(version)):
            fields = sparse_map.split(b",") if sparse_map else []
        else:
            return
        entry.extents = _pair_numbers([int(field) for field in fields])
        entry.path = records.get(b"GNU.sparse.name") or entry.path
        size = records.get(b"GNU.sparse.size") or records.get(b"GNU.sparse.realsize")
        entry.size = int(size or entry.size)

    def _read_sparse_map_lines(self) -> list[bytes]:
        text = self._read_exactly(_BLOCK_BYTES)
        field_count = 2 * int(text.partition(b"\n")[0])
        line_count = text.count(b"\n")
        while line_count <= field_count:
            _check_metadata_size(len(text))
            block = self._read_exactly(_BLOCK_BYTES)
            text += block
            line_count += block.count(b"\n")
        return text.split(b"\n")[1 : field_count + 1]


def _parse_header(header: bytes) -> TarEntry:
    name, mode, uid, gid, size, mtime, checksum, entry_type, link, magic, major, minor, prefix = (
        _HEADER.unpack(header)
    )
    # The low half of Adler-32 is the sum of the bytes plus one, and is far faster than sum().
    # The checksum field itself counts as eight spaces.
    byte_sum = (adler32(header) & 0xFFFF) - 1 - sum(checksum) + 8 * ord(" ")
    if difference := (byte_sum - _parse_number(checksum)) % _ADLER_MODULUS:
        _check_signed_checksum(header, difference)
    path = name.partition(b"\0")[0]
    if prefix[0] and (directory := _parse_prefix(header, magic, prefix)):
        path = directory + b"/" + path
    entry = TarEntry(
        path,
        entry_type,
        _parse_number(mode) & 0o7777,
        _parse_number(uid),
        _parse_number(gid),
        _parse_number(size),
        _parse_number(mtime) * 10**9,
    )
    if entry_type != FILE:
        entry.link_target = link.partition(b"\0")[0]
        is_device = entry_type in (CHARACTER_DEVICE, BLOCK_DEVICE)
        if is_device and magic.startswith((_USTAR_MAGIC, _GNU_MAGIC)):
            entry.device = _parse_number(major), _parse_number(minor)
    return entry


def _check_signed_checksum(header: bytes, difference: int) -> None:
    """Accept the `difference` from the unsigned sum that summing signed bytes gives."""
    negative_byte_count = sum(byte >= 0x80 for byte in header[:148] + header[156:])
    if difference != 256 * negative_byte_count % _ADLER_MODULUS:
        raise ValueError("a header has the wrong checksum")


def _parse_prefix(header: bytes, magic: bytes, prefix: bytes) -> bytes:
    """Return the directory in the `prefix` field, whose meaning depends on the format."""
    directory = prefix.partition(b"\0")[0]
    if magic.startswith(_USTAR_MAGIC):
        return directory[:_STAR_PREFIX_BYTES] if header.endswith(_STAR_TRAILER) else directory
    if magic == _GNU_MAGIC:
        # GNU has the access and change times here, but Go before 1.8 wrote a prefix.
        try:
            for time_field in (prefix[:12], prefix[12:24]):
                if time_field[0]:
                    _parse_number(time_field)
        except ValueError:
            return directory if directory.isascii() else b""
    return b""


@lru_cache(maxsize=1024)  # Modes, owners and times repeat.
def _parse_number(field: bytes) -> int:
    """Parse an octal field, or GNU's base 256, which has the first bit set."""
    if field[0] < 0x80:
        try:
            return int(field.strip(b" \0") or b"0", 8)
        except ValueError:
            return int(field.strip(b" \0").partition(b"\0")[0], 8)
    if field[0] & 0x40:
        return int.from_bytes(field, signed=True)
    return int.from_bytes(field) - (0x80 << 8 * (len(field) - 1))


def _apply_extensions(entry: TarEntry, extensions: dict[bytes, bytes]) -> _PaxRecords:
    """Update `entry` and return its PAX records. GNU long names take priority over those."""
    records = _parse_pax_records(
        extensions.get(_PAX_HEADER) or extensions.get(_SOLARIS_PAX_HEADER, b"")
    )
    long_path = extensions.get(_GNU_LONG_PATH, b"").partition(b"\0")[0]
    long_link = extensions.get(_GNU_LONG_LINK, b"").partition(b"\0")[0]
    entry.path = long_path or records.get(b"path") or entry.path
    entry.link_target = long_link or records.get(b"linkpath") or entry.link_target
    entry.uid = int(records.get(b"uid") or entry.uid)
    entry.gid = int(records.get(b"gid") or entry.gid)
    entry.size = int(records.get(b"size") or entry.size)
    if mtime := records.get(b"mtime"):
        seconds, _, fraction = mtime.partition(b".")
        entry.mtime_ns = int(seconds + fraction[:9].ljust(9, b"0"))
    entry.xattrs = tuple(
        (key.removeprefix(_XATTR_PREFIX), value)
        for key, value in records.items()
        if key.startswith(_XATTR_PREFIX)
    )
    return records


def _parse_pax_records(data: bytes) -> _PaxRecords:
    records = {}
    sparse_fields = []
    start = 0
    while start < len(data) and data[start]:
        space_index = data.index(b" ", start)
        end = start + int(data[start:space_index])
        key, separator, value = data[space_index + 1 : max(end - 1, 0)].partition(b"=")
        if not separator or data[end - 1 : end] != b"\n":
            raise ValueError(f"the PAX record at offset {start} is malformed")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # repeated in format 0.0
            sparse_fields.append(value)
        else:
            records[key] = value
        start = end
    if sparse_fields:
        records[_SPARSE_MAP] = b",".join(sparse_fields)
    return records


def _pair_numbers(numbers: list[int]) -> list[tuple[int, int]]:
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _check_extents(extents: list[tuple[int, int]], file_size: int, stored_bytes: int) -> None:
    if not all(0 <= offset <= offset + length <= file_size for offset, length in extents):
        raise ValueError(f"a sparse file's map exceeds its size of {file_size} bytes")
    if (mapped_bytes := sum(length for _, length in extents)) != stored_bytes:
        raise ValueError(f"a sparse file's map has {mapped_bytes} bytes; expected {stored_bytes}")


def _check_metadata_size(size: int) -> None:
    if size < 0:
        raise ValueError(f"an extension header has the negative size {size}")
    if size > MAX_METADATA_BYTES:
        raise FetchError(
            "refused", f"an extension header has {size} bytes; the limit is {MAX_METADATA_BYTES}"
        )
