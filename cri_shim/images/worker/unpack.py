"""Unpacks a layer as one stream: download, hash, decompress, hash, extract."""

import os
import queue
import threading
from collections.abc import Callable, Iterator

from cri_shim.archive import tar
from cri_shim.archive.compression import decompress_chunks
from cri_shim.archive.extract import LayerExtractor
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.images.worker_protocol import UnpackJob
from cri_shim.registry.content import ContentSource, coalesce_chunks, limit_chunks, verify_chunks
from cri_shim.registry.errors import FetchError

_PREFETCH_CHUNK_COUNT = 2


class PrefetchIterator:
    """Reads `chunks` ahead in a thread. Hashing, inflating and system calls release the GIL."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._queue: queue.Queue[bytes | Exception] = queue.Queue(_PREFETCH_CHUNK_COUNT)
        threading.Thread(target=self._fill_queue, args=(chunks,), daemon=True).start()

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        item = self._queue.get()
        if isinstance(item, Exception):
            self._queue.put(item)  # Later calls raise it too.
            raise item
        return item

    def _fill_queue(self, chunks: Iterator[bytes]) -> None:
        try:
            for chunk in chunks:
                self._queue.put(chunk)
            self._queue.put(StopIteration())
        except Exception as error:
            self._queue.put(error)


def unpack_layer(
    source: ContentSource,
    job: UnpackJob,
    count_bytes: Callable[[Iterator[bytes]], Iterator[bytes]],
) -> LayerInfo:
    """Run `job` on the blob from `source`, whose chunks pass through `count_bytes`."""
    chunks = count_bytes(source.stream_blob(job.blob, job.buffer_size // 2, job.output_directory))
    chunks = coalesce_chunks(chunks, job.buffer_size // 4)
    chunks = verify_chunks(chunks, job.blob.digest, job.blob.size)
    blob = _prefetch_chunks(_copy_chunks(chunks, job.blob_path) if job.blob_path else chunks, job)
    try:
        return _extract_blob(blob, job)
    except (FetchError, OSError) as error:
        # A digest mismatch is the more useful error, and selects another endpoint. Other errors
        # do not wait for the rest of the download.
        cause = FetchError.from_exception(error).cause
        if cause == "corrupt" or (cause == "refused" and source.has_fallback_endpoint(job.blob)):
            _drain_chunks(blob)
        raise


def _extract_blob(blob: Iterator[bytes], job: UnpackJob) -> LayerInfo:
    decompressed = (
        blob
        if job.file_name
        else _prefetch_chunks(
            coalesce_chunks(decompress_chunks(blob, job.buffer_size), job.buffer_size // 4), job
        )
    )
    contents = verify_chunks(
        limit_chunks(decompressed, job.max_layer_bytes), job.diff_id, digest_name="diff ID"
    )
    if not job.output_directory:
        _drain_chunks(contents)
        return LayerInfo()
    reader = tar.TarReader(contents)
    with LayerExtractor(job.output_directory) as extractor:
        if job.file_name:
            file = tar.TarEntry(os.fsencode(job.file_name), tar.FILE, 0o644, 0, 0, job.blob.size, 0)
            extractor.extract_entry(file, reader)
        else:
            for entry in reader:
                extractor.extract_entry(entry, reader)
        _drain_chunks(contents)
        return extractor.finish_layer()


def _prefetch_chunks(chunks: Iterator[bytes], job: UnpackJob) -> Iterator[bytes]:
    """For a blob that fits in one buffer, a thread costs more than it saves."""
    return chunks if 0 <= job.blob.size <= job.buffer_size else PrefetchIterator(chunks)


def _copy_chunks(chunks: Iterator[bytes], path: str) -> Iterator[bytes]:
    """Never create `path`: the daemon deletes it when it cancels the job."""
    with open(path, "r+b") as file:
        for chunk in chunks:
            file.write(chunk)
            yield chunk


def _drain_chunks(chunks: Iterator[bytes]) -> None:
    for _ in chunks:
        pass
