"""Comparing a complete lazy layer's stored data with the digests in its table of contents."""

import hashlib
import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path

lazy from isal.isal_zlib import crc32

from cri_shim import layout
from cri_shim.snapshots import span_index
from cri_shim.snapshots.span_index import ChunkRecord, ChunkTable, SpanIndex


def find_damage(layer_directory: str) -> Iterator[tuple[bytes, str]]:
    """Yield the path and the error of each damaged file in the layer in `layer_directory`.

    It reads the span files, because the page cache of the mount may still have the intact data.
    """
    index = SpanIndex.load(layer_directory)
    metadata = Path(layer_directory, layout.LAYER_METADATA_FILE).read_bytes()
    if index.metadata_checksum not in (None, crc32(metadata)):
        yield b"", f"{layout.LAYER_METADATA_FILE} changed"
    table = ChunkTable(layer_directory, index)
    chunk_indexes = count()
    reader = _SpanReader(layer_directory, index.span_bytes)
    for path, _, remaining_bytes, _, _ in span_index.read_entries(layer_directory):
        description = ""
        while remaining_bytes > 0:
            if (chunk_index := next(chunk_indexes)) >= len(table):
                raise ValueError(f"{layout.LAYER_CHUNKS_FILE} has only {len(table)} chunks")
            chunk = table[chunk_index]
            remaining_bytes -= chunk.size
            description = description or reader.check_chunk(chunk)
        if description:
            yield b"/" + path, description
    if (checked_count := next(chunk_indexes)) != len(table):
        raise ValueError(f"the entries have {checked_count} chunks; expected {len(table)}")


class _SpanReader:
    """Chunks are in order of address, so only the latest span is kept in memory."""

    def __init__(self, layer_directory: str, span_bytes: int) -> None:
        self._layer_directory = layer_directory
        self._span_bytes = span_bytes
        self._span_index = -1
        self._content = memoryview(b"")

    def check_chunk(self, chunk: ChunkRecord) -> str:
        hasher = hashlib.sha256()
        address = chunk.address
        while remaining_bytes := chunk.address + chunk.size - address:
            index, offset = divmod(address, self._span_bytes)
            length = min(remaining_bytes, self._span_bytes - offset)
            try:
                hasher.update(self._read_span(index)[offset : offset + length])
            except FileNotFoundError:
                return "missing"
            except OSError as error:
                return f"unreadable: {error.strerror}"
            address += length
        return "" if hasher.digest() == chunk.digest else "content changed"

    def _read_span(self, index: int) -> memoryview:
        if index != self._span_index:
            with open(span_index.get_span_path(self._layer_directory, index), "rb") as file:
                self._content = memoryview(file.read())
                # EROFS reads spans with direct I/O, so cached pages would only waste memory.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._span_index = index
        return self._content
