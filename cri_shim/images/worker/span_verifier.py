"""Checks that a lazy layer is the tar archive that its diff ID names, and makes it durable."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, zip_longest

from cri_shim import layout
from cri_shim.archive import tar
from cri_shim.archive.compression import decompress_chunks
from cri_shim.archive.directory_cursor import format_path, join_path, split_path
from cri_shim.archive.extract import get_mtime_ns
from cri_shim.images.worker.span_reader import (
    READ_BYTES,
    check_chunk_digest,
    read_spans,
    rebuild_archive,
)
from cri_shim.linux.filesystem import closing_fd, sync_paths
from cri_shim.registry.client import RegistryClient
from cri_shim.registry.content import limit_chunks, verify_chunks
from cri_shim.registry.errors import FetchError
from cri_shim.registry.types import Blob
from cri_shim.snapshots import span_index
from cri_shim.snapshots.span_index import ChunkTable, SpanIndex, Verdict


class TocVerifier:
    """Compares the table of contents in `layer_directory` with its blob, from `client`."""

    def __init__(
        self, layer_directory: str, index: SpanIndex, client: RegistryClient, max_layer_bytes: int
    ) -> None:
        self._directory = layer_directory
        self._index = index
        self._client = client
        self._max_layer_bytes = max_layer_bytes
        self._blob = Blob(index.blob_digest, index.blob_size)

    def verify_spans(self) -> tuple[Verdict, str]:
        """Return the verdict for a layer that has all spans, and the cause of a mismatch."""
        offsets = self._index.span_offsets
        archive = chain(
            self._decompress_range(0, offsets[0]),
            rebuild_archive(self._directory, self._index),
            self._decompress_range(offsets[-1], self._blob.size),
        )
        try:
            return self._compare_archive(archive), ""
        except FetchError as error:
            if error.cause not in ("corrupt", "refused"):
                raise
        # No digest covered the tar headers in transit, so only the whole blob proves a mismatch.
        return self._verify_blob(
            lambda blob: self._compare_archive(decompress_chunks(blob, READ_BYTES))
        )

    def find_chunk_mismatch(self) -> str:
        """Download the blob, and return why a chunk is not at the offset in the TOC, or ""."""
        return self._verify_blob(self._compare_chunks)[1]

    def _verify_blob(self, compare: Callable[[Iterator[bytes]], Verdict]) -> tuple[Verdict, str]:
        """Run `compare` on a download of the blob. Raises `FetchError` unless that is intact."""
        is_intact = False

        def download_blob() -> Iterator[bytes]:
            nonlocal is_intact
            chunks = self._client.stream_blob(self._blob, READ_BYTES, "")
            yield from verify_chunks(chunks, self._blob.digest, self._blob.size)
            is_intact = True

        blob = download_blob()
        try:
            return compare(blob), ""
        except FetchError as error:
            for _ in blob:
                pass
            if not is_intact:
                raise
            return "mismatch", str(error)

    def _decompress_range(self, offset: int, end: int) -> Iterator[bytes]:
        if offset < end:
            chunks = self._client.stream_range(self._blob, offset, end)
            yield from decompress_chunks(chunks, READ_BYTES)

    def _compare_chunks(self, blob: Iterator[bytes]) -> Verdict:
        """Raise FetchError unless every span can be read from the whole `blob`."""
        table = ChunkTable(self._directory, self._index)
        data = _skip_bytes(blob, self._index.span_offsets[0])
        for _ in read_spans(self._directory, self._index, table, range(len(table)), data):
            pass
        return "equal"

    def _compare_archive(self, archive: Iterator[bytes]) -> Verdict:
        """Raise FetchError unless `archive` has the diff ID, and the TOC's entries and chunks."""
        archive = limit_chunks(archive, self._max_layer_bytes)
        archive = verify_chunks(archive, self._index.diff_id, digest_name="diff ID")
        reader = tar.TarReader(archive)
        table = ChunkTable(self._directory, self._index)
        chunks = map(table.__getitem__, range(len(table)))
        verdict: Verdict = "equal"
        for entry, record in zip_longest(reader, span_index.read_entries(self._directory)):
            if not entry or not record:
                path = format_path(entry.path if entry else record[0])
                raise FetchError("corrupt", f"only one of the archive and its TOC has {path}")
            if _compare_entry(entry, record):
                verdict = "rounded"
            remaining_bytes = record[2]
            while remaining_bytes:
                chunk = next(chunks)
                check_chunk_digest(chunk, _read_data(reader, chunk.size))
                remaining_bytes -= chunk.size
        for _ in archive:
            pass
        return verdict


def sync_layer(layer_directory: str) -> None:
    """Sync the files in `layer_directory`, and evict the spans, which EROFS reads directly."""
    spans_directory = f"{layer_directory}/{layout.LAYER_SPANS_DIRECTORY}"
    for directory in (spans_directory, layer_directory):
        for entry in os.scandir(directory):
            if entry.is_file():
                with closing_fd(os.open(entry.path, os.O_RDONLY)) as fd:
                    os.fsync(fd)
                    with suppress(OSError):
                        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    sync_paths(spans_directory, layer_directory, os.path.dirname(layer_directory))


def _compare_entry(entry: tar.TarEntry, record: span_index.EntryRecord) -> bool:
    """Raise FetchError if `entry` and `record` differ. Return whether the mtime was rounded."""
    path, _, size, mtime_ns, attributes = record
    mtime_difference = abs(get_mtime_ns(entry) - mtime_ns)
    if (
        join_path(split_path(entry.path)) != path
        or (entry.size if entry.entry_type == tar.FILE else 0) != size
        or span_index.get_attributes(entry) != attributes
        or entry.extents is not None
        or mtime_difference >= 10**9
    ):
        raise FetchError(
            "corrupt",
            f"the archive's entry {format_path(entry.path)} differs from "
            f"the TOC's entry {format_path(path)}",
        )
    return mtime_difference > 0


def _skip_bytes(buffers: Iterator[bytes], byte_count: int) -> Iterator[bytes]:
    for buffer in buffers:
        yield buffer[byte_count:]
        byte_count = max(byte_count - len(buffer), 0)


def _read_data(reader: tar.TarReader, size: int) -> Iterator[memoryview]:
    while size:
        view = reader.read_chunk(size)
        size -= len(view)
        yield view
