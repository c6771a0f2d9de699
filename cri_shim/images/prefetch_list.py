"""Prefetch lists: the parts of files that a start reads. They are hints, and never trusted."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from cri_shim import layout
from cri_shim.archive.toc import normalize_path
from cri_shim.errors import CriError, PullFailed
from cri_shim.images.fetcher import Fetcher
from cri_shim.images.worker.span_protocol import FileRanges
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots import span_index
from cri_shim.util import thread_pool

ARTIFACT_TYPE = "application/vnd.cri-shim.prefetch-list.v1+json"
MAX_RANGES = 1 << 16
_RANGE_BYTES = 1 << 20


class _PrefetchList(msgspec.Struct):
    files: dict[str, list[tuple[int, int]]]
    """The offset and length of each range, by absolute path."""


async def fetch_prefetch_list(fetcher: Fetcher, digests: Sequence[str]) -> FileRanges:
    """Return the last list that is attached to the first of `digests` that has one."""
    for digest in digests:
        with suppress(CriError):
            async for referrers in fetcher.fetch_referrer_pages(digest):
                if lists := [item for item in referrers if item.artifact_type == ARTIFACT_TYPE]:
                    _, manifest = await fetcher.fetch_manifest(lists[-1].digest, lists[-1].size)
                    for layer in (manifest.layers or ())[:1]:
                        data = await fetcher.read_blob(layer.blob, "prefetch list")
                        return await thread_pool.run_in_thread(parse_prefetch_list, data)
    return {}


def parse_prefetch_list(data: bytes) -> FileRanges:
    """Decode the JSON `data`. Raise PullFailed if it is malformed."""
    try:
        if (count := data.count(b"[")) > 2 * MAX_RANGES:
            raise ValueError(f"it has {count} files and ranges; the limit is {2 * MAX_RANGES}")
        files = msgspec.json.decode(data, type=_PrefetchList).files
        return {normalize_path(path.encode()): ranges for path, ranges in files.items()}
    except (msgspec.DecodeError, FetchError, ValueError, RecursionError) as error:
        raise PullFailed(f"the prefetch list is malformed: {error}") from None


def record_prefetch_list(layer_directories: Sequence[Path]) -> bytes:
    """Return the list of what has been read from the lazy layers in `layer_directories`. Blocking.

    The page cache is the record. Events would miss each read of a span that is already stored.
    """
    files: dict[str, list[tuple[int, int]]] = {}
    resolve = syscalls.RESOLVE_BENEATH | syscalls.RESOLVE_NO_SYMLINKS
    for directory in layer_directories:
        with closing_fd(os.open(directory / layout.LAYER_FILES_DIRECTORY, os.O_PATH)) as root_fd:
            for path, _, size, _, _ in span_index.read_entries(str(directory)):
                with suppress(OSError):  # A later entry may have replaced the file.
                    if size and (ranges := list(_find_cached_ranges(root_fd, path, size, resolve))):
                        files.setdefault(f"/{path.decode()}", ranges)
    return msgspec.json.encode(_PrefetchList(files))


def _find_cached_ranges(
    root_fd: int, path: bytes, size: int, resolve: int
) -> Iterator[tuple[int, int]]:
    with closing_fd(syscalls.openat2(root_fd, path, os.O_PATH, resolve=resolve)) as path_fd:
        if os.fstat(path_fd).st_size != size:  # Opening a device would have side effects.
            return
        with closing_fd(os.open(f"/proc/self/fd/{path_fd}", os.O_RDONLY)) as fd:
            start = None
            for offset in range(0, size + _RANGE_BYTES, _RANGE_BYTES):
                if offset < size and syscalls.cachestat(fd, offset, _RANGE_BYTES):
                    start = offset if start is None else start
                elif start is not None:
                    yield start, min(offset, size) - start
                    start = None
