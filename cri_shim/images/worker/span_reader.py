"""Turns a range of a blob into verified spans.

The bytes between files, such as tar headers, are kept after each span's data as its *recipe*. The
tar archive can then be rebuilt and checked without a second download.
"""

import hashlib
import marshal
import os
from collections.abc import Iterable, Iterator
from compression import zstd
from functools import partial

from cri_shim.archive.compression import decompress_chunks
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots.span_index import ChunkRecord, ChunkTable, SpanIndex, get_span_path

READ_BYTES = 1 << 20
MAX_BUFFERED_CHUNK_BYTES = 4 << 20
MAX_RECIPE_BYTES = 4 << 20
_MARSHAL_VERSION = 2
_EMPTY_VIEW = memoryview(b"")

type _Part = tuple[int, memoryview, bool]
"""An address, bytes of the tar archive, and whether they are file data or only adjacent to it."""


class _ByteStream:
    def __init__(self, buffers: Iterable[bytes]) -> None:
        self._buffers = iter(buffers)
        self._view = _EMPTY_VIEW

    def read_exactly(self, size: int) -> Iterator[memoryview]:
        while size:
            while not self._view:
                if (buffer := next(self._buffers, None)) is None:
                    raise FetchError("corrupt", "a compressed stream ends within a chunk")
                self._view = memoryview(buffer)
            part = self._view[:size]
            self._view = self._view[size:]
            size -= len(part)
            yield part

    def read_remainder(self) -> Iterator[memoryview]:
        if self._view:
            yield self._view
        for buffer in self._buffers:
            yield memoryview(buffer)


class SpanContent:
    """The data of the span `index`, and the recipe for its part of the tar archive."""

    def __init__(self, index: int, length: int) -> None:
        self.index = index
        self._data = bytearray(length)
        self._recipe: list[bytes | tuple[int, int]] = []
        self._recipe_bytes = 0

    def add_part(self, offset: int, part: memoryview, is_file_data: bool) -> None:
        """Add `part`, which belongs at `offset` if `is_file_data`."""
        if is_file_data:
            end = offset + len(part)
            memoryview(self._data)[offset:end] = part  # A bytearray would copy `part` twice.
            self._recipe.append((offset, end))
            return
        self._recipe_bytes += len(part)
        if self._recipe_bytes <= MAX_RECIPE_BYTES:  # or else verification downloads the blob
            self._recipe.append(bytes(part))

    def encode_file(self) -> bytearray:
        """Return the content of the span's file."""
        self._data += zstd.compress(marshal.dumps(self._recipe, _MARSHAL_VERSION), 1)
        return self._data


def read_spans(
    layer_directory: str, index: SpanIndex, table: ChunkTable, chunks: range, blob: Iterable[bytes]
) -> Iterator[SpanContent]:
    """Yield each span that is entirely in `chunks` of `table`. `blob` starts at the first chunk.

    Raises `FetchError` at a chunk with the wrong digest, before any span that has its data.
    """
    spans = table.find_spans(chunks)
    span = SpanContent(spans.start, index.span_lengths[spans.start])
    span_bytes = index.span_bytes
    for address, data, is_file_data in _read_parts(
        layer_directory, table, chunks, blob, span_bytes
    ):
        span_index, offset = divmod(address, span_bytes)
        if span_index == span.index + 1 and span.index in spans:
            yield span
            length = index.span_lengths[span_index] if span_index in spans else 0
            span = SpanContent(span_index, length)
        if data and span_index in spans:
            span.add_part(offset, data, is_file_data)
    if span.index in spans:
        yield span


def rebuild_archive(layer_directory: str, index: SpanIndex) -> Iterator[bytes]:
    """Yield the part of the tar archive that the spans in `layer_directory` were read from."""
    for span_index, length in enumerate(index.span_lengths):
        with open(get_span_path(layer_directory, span_index), "rb") as file:
            content = memoryview(file.read())
        try:
            recipe = marshal.loads(zstd.decompress(content[length:]))
        except zstd.ZstdError, EOFError:  # A fetcher was killed while it wrote the recipe.
            raise FetchError("corrupt", f"span {span_index} has no recipe") from None
        yield b"".join(
            step if isinstance(step, bytes) else content[step[0] : step[1]] for step in recipe
        )


def _read_parts(
    layer_directory: str, table: ChunkTable, chunks: range, blob: Iterable[bytes], span_bytes: int
) -> Iterator[_Part]:
    """No part of file data crosses a multiple of `span_bytes`."""
    compressed = _ByteStream(blob)
    for stream_bytes, stream_chunks in table.iterate_streams(chunks):
        stream = map(bytes, compressed.read_exactly(stream_bytes))
        output = _ByteStream(decompress_chunks(stream, READ_BYTES))
        position = 0
        address = stream_chunks[0].address
        for chunk in stream_chunks:
            if chunk.inner_offset > position:
                for gap in output.read_exactly(chunk.inner_offset - position):
                    yield address, gap, False
            address = chunk.address
            if not address % span_bytes:  # The previous span must not wait for this chunk.
                yield address, _EMPTY_VIEW, False
            for data in _verify_chunk(layer_directory, chunk, output.read_exactly(chunk.size)):
                while len(data) > (free_bytes := span_bytes - address % span_bytes):
                    yield address, data[:free_bytes], True
                    address += free_bytes
                    data = data[free_bytes:]
                yield address, data, True
                address += len(data)
            address -= 1  # The following bytes belong to the span of the chunk's last byte.
            position = chunk.inner_offset + chunk.size
        for remainder in output.read_remainder():
            yield address, remainder, False
    for _ in compressed.read_remainder():  # Reading to the end lets the connection be reused.
        pass


def _verify_chunk(
    layer_directory: str, chunk: ChunkRecord, parts: Iterator[memoryview]
) -> Iterable[memoryview]:
    """Return `parts`, of which none can be read until all have been verified."""
    if chunk.size > MAX_BUFFERED_CHUNK_BYTES:
        return _verify_large_chunk(layer_directory, chunk, parts)
    buffered_parts = list(parts)
    check_chunk_digest(chunk, buffered_parts)
    return buffered_parts


def _verify_large_chunk(
    layer_directory: str, chunk: ChunkRecord, parts: Iterator[memoryview]
) -> Iterator[memoryview]:
    """`parts` wait in an unnamed file, which bounds memory."""
    with open(os.open(layer_directory, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b") as file:
        file.writelines(parts)
        file.seek(0)
        check_chunk_digest(chunk, iter(partial(file.read, READ_BYTES), b""))
        file.seek(0)
        while data := file.read(READ_BYTES):
            yield memoryview(data)


def check_chunk_digest(chunk: ChunkRecord, parts: Iterable[bytes | memoryview]) -> None:
    """Raise `FetchError` unless the concatenation of `parts` has the digest of `chunk`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    if hasher.digest() != chunk.digest:
        raise FetchError(
            "corrupt",
            f"the chunk at offset {chunk.offset} has the digest sha256:{hasher.hexdigest()}; "
            f"the table of contents has sha256:{chunk.digest.hex()}",
        )
