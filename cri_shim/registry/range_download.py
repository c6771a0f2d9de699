"""Parallel range requests for one large blob, when a single connection is the bottleneck.

Parts that arrive early are spooled to unnamed files, so more connections use no more memory.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Protocol

from cri_shim.registry.errors import FetchError

PART_BYTES = 8 << 20

_SAMPLE_SECONDS = 0.3
_MIN_REMAINING_SECONDS = 1.5


class RangeFetcher(Protocol):
    """Downloads a byte range of one blob."""

    def __call__(self, offset: int, end: int | None = None) -> Generator[bytes]:
        """Yield the bytes from `offset`. With `end`, raise FetchError if Range is unsupported."""


class RangedDownload:
    """Yields a blob of `size` bytes in order, on up to `max_connections` connections."""

    def __init__(
        self,
        fetch_range: RangeFetcher,
        size: int,
        max_connections: int,
        spool_directory: str,
        chunk_size: int,
    ) -> None:
        self._fetch_range = fetch_range
        self._size = size
        self._max_connections = max_connections
        self._spool_directory = spool_directory
        self._chunk_size = chunk_size
        self._position = 0
        self._initial_stream: Generator[bytes] | None = fetch_range(0)

    def __iter__(self) -> Iterator[bytes]:
        for read_phase in (self._read_until_slow, self._read_parts, self._read_remainder):
            for chunk in read_phase():
                self._position += len(chunk)
                yield chunk

    def _read_until_slow(self) -> Iterator[bytes]:
        assert self._initial_stream
        waited_seconds = 0.0
        start_time = time.monotonic()
        while not self._should_split(waited_seconds, time.monotonic() - start_time):
            read_time = time.monotonic()
            if (chunk := next(self._initial_stream, None)) is None:
                return
            if self._position:
                waited_seconds += time.monotonic() - read_time
            else:  # the time to the first byte says nothing about bandwidth
                start_time = time.monotonic()
            yield chunk

    def _should_split(self, waited_seconds: float, elapsed_seconds: float) -> bool:
        """Return whether the download is network-bound, and would be for long enough."""
        if waited_seconds < _SAMPLE_SECONDS or waited_seconds < elapsed_seconds / 2:
            return False
        remaining_bytes = self._size - self._position
        remaining_seconds = remaining_bytes / self._position * waited_seconds
        return remaining_bytes > 2 * PART_BYTES and remaining_seconds > _MIN_REMAINING_SECONDS

    def _read_parts(self) -> Iterator[bytes]:
        if not self._initial_stream or self._position == self._size:
            return
        offsets = range(self._position + PART_BYTES, self._size, PART_BYTES)
        unstarted_parts = map(self._start_part, offsets)
        parts = deque(islice(unstarted_parts, self._max_connections - 1))
        # The initial connection continues through one part, so nothing is lost if ranges fail.
        while self._position < parts[0].offset:
            yield next(self._initial_stream)
        while parts and parts[0].wait_for_completion():
            if self._initial_stream:
                self._initial_stream.close()
                self._initial_stream = None
            part = parts.popleft()
            parts.extend(islice(unstarted_parts, self._max_connections - len(parts)))
            with part.file as file:
                file.seek(self._position - part.offset)
                yield from iter(partial(file.read, self._chunk_size), b"")
        for part in parts:
            part.wait_for_completion()
            part.file.close()

    def _read_remainder(self) -> Iterator[bytes]:
        """Continue on one connection after a part failed: a server may limit connections."""
        if self._position < self._size:
            yield from self._initial_stream or self._fetch_range(self._position)

    def _start_part(self, offset: int) -> _SpooledPart:
        chunks = self._fetch_range(offset, min(offset + PART_BYTES, self._size))
        return _SpooledPart(offset, chunks, self._spool_directory)


class _SpooledPart:
    """Uses a plain thread, since `concurrent.futures` and `tempfile` add 3 MiB to a worker."""

    def __init__(self, offset: int, chunks: Iterator[bytes], spool_directory: str) -> None:
        self.offset = offset
        self.file = os.fdopen(os.open(spool_directory, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b")
        self._is_complete = False
        self._thread = threading.Thread(target=self._write_chunks, args=(chunks,), daemon=True)
        self._thread.start()

    def wait_for_completion(self) -> bool:
        """Wait for the download to end, and return whether it succeeded."""
        self._thread.join()
        return self._is_complete

    def _write_chunks(self, chunks: Iterator[bytes]) -> None:
        with suppress(FetchError, OSError):  # the single connection reports a persistent error
            self.file.writelines(chunks)
            self._is_complete = True
