"""The files of a lazy layer that say which part of the blob belongs in which span.

A span file is empty until all of its data is verified. A read beyond its end fails with EIO, and a
hole would read as zeros, so nothing may ever extend one without writing its data.
"""

import json
import marshal
import mmap
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import batched
from typing import Any, Literal, NamedTuple, Self

from cri_shim import layout
from cri_shim.archive import tar
from cri_shim.archive.extract import get_mtime_ns
from cri_shim.linux.filesystem import closing_fd, sync_paths
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots.erofs import MAX_SPAN_COUNT, align_up
lazy from cri_shim.archive.toc import Toc

MIN_SPAN_BYTES = 1 << 20
MAX_SPAN_BYTES = 8 << 20
_TARGET_SPAN_COUNT = 768  # each span adds to the time that a mount takes
_CHUNK = struct.Struct("<QQQQ32s")
_ENTRY_BATCH_SIZE = 256
_MARSHAL_VERSION = 2  # it does not look for repeated objects, which would double the time

type Verdict = Literal["equal", "rounded", "mismatch"]
"""How the tar archive compares with the TOC. "rounded" is equal except for fractions of mtimes."""
type EntryRecord = tuple[bytes, int, int, int, tuple[Any, ...]]
"""An entry's path, address, size, mtime in nanoseconds, and other attributes."""


class ChunkRecord(NamedTuple):
    """A `toc.Chunk`, and the `address` of its data."""

    offset: int
    inner_offset: int
    size: int
    address: int
    digest: bytes


class SpanLayout(NamedTuple):
    """The position of a layer's data in its spans."""

    span_bytes: int
    span_lengths: list[int]
    span_offsets: list[int]
    """The blob offset of each span's first chunk, and then the end of the last chunk's stream."""


class SpanIndex(NamedTuple):
    """A lazy layer's description. It is stored as a JSON object, so a new field needs a default."""

    span_bytes: int
    span_lengths: list[int]
    span_offsets: list[int]
    landmark_span_count: int
    """The spans that precede eStargz's prefetch landmark."""
    blob_digest: str
    blob_size: int
    diff_id: str
    image: str
    """The name that it was first pulled by."""
    boot_id: str
    metadata_checksum: int | None = None
    """The CRC-32 of the EROFS metadata, for `cri-shim verify`."""

    @classmethod
    def load(cls, layer_directory: str) -> Self:
        """Read the index in `layer_directory`."""
        with open(f"{layer_directory}/{layout.LAYER_INDEX_FILE}", "rb") as file:
            return cls(**json.load(file))

    def save(self, layer_directory: str) -> None:
        """Write the index in `layer_directory`."""
        with open(f"{layer_directory}/{layout.LAYER_INDEX_FILE}", "w") as file:
            file.write(json.dumps(self._asdict()))

    def list_missing_spans(self, layer_directory: str) -> list[int]:
        """Return the indexes of the spans in `layer_directory` that are not completely written."""
        return [
            index
            for index, length in enumerate(self.span_lengths)
            if os.stat(get_span_path(layer_directory, index)).st_size < length
        ]


class ChunkTable:
    """The chunks of the layer in `layer_directory`, read from disk on demand."""

    def __init__(self, layer_directory: str, index: SpanIndex) -> None:
        self._index = index
        path = f"{layer_directory}/{layout.LAYER_CHUNKS_FILE}"
        with closing_fd(os.open(path, os.O_RDONLY)) as fd:
            self._data = mmap.mmap(fd, 0, prot=mmap.PROT_READ, trackfd=False)

    def __len__(self) -> int:
        return len(self._data) // _CHUNK.size

    def __getitem__(self, index: int) -> ChunkRecord:
        return ChunkRecord._make(_CHUNK.unpack_from(self._data, index * _CHUNK.size))

    def iterate_streams(self, chunks: range) -> Iterator[tuple[int, list[ChunkRecord]]]:
        """Yield the size and the records of each compressed stream in `chunks`."""
        data = memoryview(self._data)[chunks.start * _CHUNK.size : chunks.stop * _CHUNK.size]
        stream: list[ChunkRecord] = []
        for chunk in map(ChunkRecord._make, _CHUNK.iter_unpack(data)):
            if stream and chunk.offset != stream[0].offset:
                yield chunk.offset - stream[0].offset, stream
                stream = []
            stream.append(chunk)
        yield self.get_offset(chunks.stop) - stream[0].offset, stream

    def get_offset(self, index: int) -> int:
        """Return the blob offset of chunk `index`, or the end of the data after the last chunk."""
        return self[index].offset if index < len(self) else self._index.span_offsets[-1]

    def find_chunks(self, spans: range) -> range:
        """Return the indexes of the chunks in all compressed streams that `spans` need."""
        indexes = range(len(self))
        end_address = spans.stop * self._index.span_bytes
        last = bisect_left(indexes, end_address, key=lambda index: self[index].address) - 1
        return range(
            bisect_left(indexes, self._index.span_offsets[spans.start], key=self.get_offset),
            bisect_right(indexes, self.get_offset(last), key=self.get_offset),
        )

    def find_spans(self, chunks: range) -> range:
        """Return the spans whose data is entirely in `chunks`."""
        span_bytes = self._index.span_bytes
        start = 0
        stop = len(self._index.span_lengths)
        if chunks.start:
            previous = self[chunks.start - 1]
            start = -(-(previous.address + previous.size) // span_bytes)
        if chunks.stop < len(self):
            stop = self[chunks.stop].address // span_bytes
        return range(start, stop)


def assign_addresses(toc: Toc, data_end: int) -> tuple[SpanLayout, list[int], bytes]:
    """Place the files of `toc`, whose data ends at the blob offset `data_end`, in spans.

    Return the layout, each entry's address, and the content of the chunk table.
    """
    total_bytes = sum(entry.size for entry in toc.entries)
    span_bytes = 1 << (total_bytes // _TARGET_SPAN_COUNT).bit_length()
    span_bytes = min(max(span_bytes, MIN_SPAN_BYTES), MAX_SPAN_BYTES)
    lengths: list[int] = []
    offsets: list[int] = []
    addresses = []
    records = []
    chunks = iter(toc.chunks)
    address = 0
    for entry in toc.entries:
        if address % span_bytes + entry.size > span_bytes:
            address = align_up(address, span_bytes)
        addresses.append(address)
        if not entry.size:
            continue
        if (file_end := address + entry.size) > MAX_SPAN_COUNT * span_bytes:
            raise FetchError("refused", f"the files need more than {MAX_SPAN_COUNT} spans")
        while address < file_end:
            offset, inner_offset, size, digest = next(chunks)
            records.append(_CHUNK.pack(offset, inner_offset, size, address, digest))
            address += size
            while len(offsets) * span_bytes < address:
                offsets.append(offset)
                lengths.append(span_bytes)
        address = align_up(address)
        lengths[-1] = address - (len(lengths) - 1) * span_bytes
    return SpanLayout(span_bytes, lengths, [*offsets, data_end]), addresses, b"".join(records)


def get_span_path(layer_directory: str, index: int) -> str:
    """Return the path of the span file `index` in `layer_directory`."""
    return f"{layer_directory}/{layout.LAYER_SPANS_DIRECTORY}/{index}"


def get_attributes(entry: tar.TarEntry) -> tuple[Any, ...]:
    """Return the last field of the EntryRecord for `entry`."""
    target = entry.link_target if entry.entry_type in (tar.HARD_LINK, tar.SYMLINK) else b""
    xattrs = tuple(sorted(entry.xattrs))
    return entry.entry_type, entry.mode, entry.uid, entry.gid, target, entry.device, xattrs


def write_entries(layer_directory: str, entries: list[tar.TarEntry], addresses: list[int]) -> None:
    """Store `entries` and their `addresses` in `layer_directory`."""
    records = (
        (entry.path, address, entry.size, get_mtime_ns(entry), get_attributes(entry))
        for entry, address in zip(entries, addresses, strict=True)
    )
    with open(f"{layer_directory}/{layout.LAYER_ENTRIES_FILE}", "wb") as file:
        for batch in batched(records, _ENTRY_BATCH_SIZE, strict=False):
            # Nested, because `marshal.load` would make one call to the file for each value.
            marshal.dump(marshal.dumps(batch, _MARSHAL_VERSION), file, _MARSHAL_VERSION)


def read_entries(layer_directory: str) -> Iterator[EntryRecord]:
    """Yield the records that `write_entries` stored in `layer_directory`."""
    with open(f"{layer_directory}/{layout.LAYER_ENTRIES_FILE}", "rb") as file:
        while file.peek(1):
            yield from marshal.loads(marshal.load(file))


def read_verdict(layer_directory: str) -> tuple[str, str]:
    """Return the Verdict in `layer_directory` and its explanation, or empty strings."""
    try:
        with open(f"{layer_directory}/{layout.LAYER_VERDICT_FILE}") as file:
            verdict, _, message = file.read().partition("\n")
    except FileNotFoundError:
        return "", ""
    return verdict, message


def write_verdict(layer_directory: str, verdict: Verdict, message: str = "") -> None:
    """Durably store `verdict` and `message` in `layer_directory`, whose files must be synced."""
    path = f"{layer_directory}/{layout.LAYER_VERDICT_FILE}"
    with open(f"{path}.new", "w") as file:
        file.write(f"{verdict}\n{message}")
    sync_paths(f"{path}.new")
    os.rename(f"{path}.new", path)
    sync_paths(layer_directory)
