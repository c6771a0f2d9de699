"""The table of contents (TOC) of a zstd:chunked or eStargz layer. Its contents are untrusted."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import msgspec

from cri_shim.archive import tar
from cri_shim.archive.directory_cursor import format_path, join_path, split_path
from cri_shim.registry.errors import FetchError

MAX_TOC_BYTES = 128 << 20
MAX_TOC_ENTRIES = 1 << 19
_ENTRY_TYPES = {
    "reg": tar.FILE,
    "hardlink": tar.HARD_LINK,
    "symlink": tar.SYMLINK,
    "char": tar.CHARACTER_DEVICE,
    "block": tar.BLOCK_DEVICE,
    "dir": tar.DIRECTORY,
    "fifo": tar.FIFO,
}
_TIME_PATTERN = re.compile(r"([0-9-]{10}T[0-9:]{8})(?:\.([0-9]{1,9}))?(Z|[+-][0-9:]{5})")
_MAX_OFFSET = 1 << 62

type Chunk = tuple[int, int, int, bytes]
"""A part of a file: the blob offset of the compressed stream that contains it, its offset in that
stream's output, its size, and its SHA-256."""


class TocEntry(msgspec.Struct, rename="camel", gc=False):
    """A tar entry, or with the type "chunk" a later part of the preceding file."""

    type: str
    name: str = ""
    link_name: str = ""
    mode: int = 0
    size: int = 0
    uid: int = 0
    gid: int = 0
    modtime: str | None = None
    dev_major: int = 0
    dev_minor: int = 0
    xattrs: dict[str, bytes] | None = None
    digest: str = ""
    offset: int = 0
    inner_offset: int = 0
    chunk_offset: int = 0
    chunk_size: int = 0
    chunk_digest: str = ""


class _TocDocument(msgspec.Struct):
    version: int
    entries: list[TocEntry]


class Toc(NamedTuple):
    """Entries with normalized paths, and the chunks that cover each file's data, in blob order."""

    entries: list[tar.TarEntry]
    chunks: list[Chunk]


def parse_toc(data: bytes, data_end: int, last_entry: TocEntry | None = None) -> Toc:
    """Parse the JSON `data`, plus `last_entry`. All chunks must start before `data_end`.

    Raises `FetchError` if it is invalid.
    """
    try:
        # Decoding allocates for each object, which may take far fewer bytes than an entry does.
        if (count := data.count(b'"type"')) > MAX_TOC_ENTRIES:
            raise ValueError(f"it has {count} entries; the limit is {MAX_TOC_ENTRIES}")
        document = msgspec.json.decode(data, type=_TocDocument)
        if document.version != 1:
            raise ValueError(f"its version is {document.version}; expected 1")
        if last_entry:
            document.entries.append(last_entry)
        toc = _convert_entries(iter(document.entries))
        _check_chunk_order(toc.chunks, data_end)
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise FetchError("refused", f"invalid table of contents: {error}") from None
    return toc


def normalize_path(path: bytes) -> bytes:
    """Return the archive path `path` as the extractor interprets it, without a leading slash."""
    path = path.removeprefix(b"./").removesuffix(b"/")
    if path.startswith((b"/", b".")) or path.endswith(b"/") or b"/." in path or b"//" in path:
        return join_path(split_path(path))
    return path


def _convert_entries(items: Iterator[TocEntry]) -> Toc:
    toc = Toc([], [])
    for item in items:
        entry = _convert_entry(item)
        toc.entries.append(entry)
        position = 0
        part: TocEntry | None = item
        while position < entry.size:
            if position and (not (part := next(items, None)) or part.type != "chunk"):
                raise ValueError(f"the chunks of {format_path(entry.path)} end at {position}")
            assert part
            size = part.chunk_size or entry.size - position
            if part.chunk_offset != position or not 0 < size <= entry.size - position:
                raise ValueError(
                    f"a chunk of {format_path(entry.path)} has offset {part.chunk_offset} and size "
                    f"{size}; expected offset {position} and at most {entry.size - position} bytes"
                )
            digest = part.chunk_digest or (item.digest if size == entry.size else "")
            if not digest.startswith("sha256:") or len(raw := bytes.fromhex(digest[7:])) != 32:
                raise ValueError(
                    f"a chunk of {format_path(entry.path)} has the digest {digest[:80]!r}; "
                    "expected a SHA-256"
                )
            toc.chunks.append((part.offset, part.inner_offset, size, raw))
            position += size
    return toc


def _convert_entry(item: TocEntry) -> tar.TarEntry:
    if not (entry_type := _ENTRY_TYPES.get(item.type)):
        raise ValueError(f"entry {item.name[:200]!r} has the unexpected type {item.type[:20]!r}")
    size = item.size if entry_type == tar.FILE else 0
    if not 0 <= size < _MAX_OFFSET:
        raise ValueError(f"entry {item.name[:200]!r} has the size {size}")
    path = normalize_path(_encode_name(item.name))
    mtime_ns = _parse_time(item.modtime) if item.modtime else 0
    entry = tar.TarEntry(path, entry_type, item.mode & 0o7777, item.uid, item.gid, size, mtime_ns)
    if entry_type in (tar.HARD_LINK, tar.SYMLINK):
        entry.link_target = _encode_name(item.link_name)
    elif entry_type in (tar.CHARACTER_DEVICE, tar.BLOCK_DEVICE):
        entry.device = item.dev_major, item.dev_minor
    if item.xattrs:
        entry.xattrs = tuple((_encode_name(name), value) for name, value in item.xattrs.items())
    return entry


def _encode_name(name: str) -> bytes:
    """Go's JSON encoder replaces bytes that are not UTF-8, so the real name would be unknown."""
    if "\N{REPLACEMENT CHARACTER}" in name or "\0" in name:
        raise ValueError(f"the name {name[:200]!r} has a NUL, or bytes that are not UTF-8")
    return name.encode()


@lru_cache(maxsize=1024)
def _parse_time(text: str) -> int:
    """Return the RFC 3339 time `text` in nanoseconds, which `datetime` alone would truncate."""
    if not (match := _TIME_PATTERN.fullmatch(text)):
        raise ValueError(f"modtime is {text[:80]!r}; expected an RFC 3339 time")
    date_time, fraction, zone = match.groups("")
    return _parse_seconds(date_time + zone) * 10**9 + int(fraction.ljust(9, "0"))


@lru_cache(maxsize=1024)  # Many files' times differ only in the fraction.
def _parse_seconds(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())


def _check_chunk_order(chunks: list[Chunk], data_end: int) -> None:
    previous_end = 0, 0
    for offset, inner_offset, size, _ in chunks:
        is_in_blob = offset < data_end and 0 <= inner_offset < _MAX_OFFSET
        if (offset, inner_offset) < previous_end or not is_in_blob:
            raise ValueError(
                f"the chunk at offset {offset} overlaps the previous one, "
                f"or is beyond the {data_end} bytes of data"
            )
        previous_end = offset, inner_offset + size
