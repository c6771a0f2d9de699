"""A lazy layer in the span fetcher: which spans it has, which to fetch next, and storing them."""

import os
import time
from collections.abc import Iterator

from cri_shim.images.worker.span_protocol import FileRanges, LayerStatus
from cri_shim.images.worker.span_reader import SpanContent
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.registry.client import RegistryClient
from cri_shim.registry.errors import FetchError
from cri_shim.registry.types import Blob, EndpointEvent, RegistryLocation
from cri_shim.snapshots import span_index
from cri_shim.snapshots.span_index import ChunkTable, SpanIndex

MISSING = 0
REQUESTED = 1
STORED = 2
MAX_REQUEST_BYTES = 8 << 20
"""The compressed size at which a request ends, since a reader may be waiting for its last span."""
READ_AHEAD_BYTES = 7 << 20
_MAX_RETRY_SECONDS = 5.0
_MAX_EVENTS_PER_REPORT = 256


class ServedLayer:
    """The layer in `directory`, downloaded from `location`. The fetcher's lock protects it."""

    def __init__(self, directory: str, location: RegistryLocation) -> None:
        self.directory = directory
        self.index = SpanIndex.load(directory)
        self.table = ChunkTable(directory, self.index)
        self.blob = Blob(self.index.blob_digest, self.index.blob_size)
        self.states = bytearray([STORED]) * len(self.index.span_lengths)
        self.prefetch_spans = set(range(self.index.landmark_span_count))
        self.background_time = float("inf")
        """When the background download may start."""
        self.last_read_time = 0.0
        self.last_read_span = 0
        self.retry_time = 0.0
        self.corrupt_count = 0
        self.has_verdict = bool(span_index.read_verdict(directory)[0])
        self._missing_bytes = 0
        self._failure_time = 0.0
        self._last_error = ""
        self._events: list[EndpointEvent] = []
        for index in self.index.list_missing_spans(directory):
            self.states[index] = MISSING
            self._missing_bytes += self._get_compressed_size(index)
        self._open_client(location)

    @property
    def is_downloaded(self) -> bool:
        return self.states.count(STORED) == len(self.states)

    @property
    def is_failing(self) -> bool:
        return bool(self._failure_time)

    def replace_location(self, location: RegistryLocation) -> None:
        """Send later requests to `location`. Those in progress fail, and are repeated."""
        self.client.close()
        self._open_client(location)
        self.retry_time = 0
        self._failure_time = 0

    def claim_spans(self, first: int) -> tuple[range, set[int]]:
        """Mark the missing span `first` as requested, and its read-ahead with it.

        Return the chunks to download, and the claimed spans, which include any that come free.
        """
        offsets = self.index.span_offsets
        max_count = self._count_read_ahead_spans(first)
        stop = first + 1
        while (
            stop < min(first + max_count, len(self.states))
            and self.states[stop] == MISSING
            and offsets[stop] - offsets[first] < MAX_REQUEST_BYTES
        ):
            stop += 1
        chunks = self.table.find_chunks(range(first, stop))
        spans = {index for index in self.table.find_spans(chunks) if self.states[index] == MISSING}
        for index in spans:
            self.states[index] = REQUESTED
        return chunks, spans

    def release_spans(self, spans: set[int]) -> None:
        """Undo `claim_spans` for `spans`, which were not stored."""
        for index in spans:
            self.states[index] = MISSING

    def find_prefetch_span(self) -> int:
        """Return the first missing span that is to be prefetched, or -1."""
        self.prefetch_spans = {i for i in self.prefetch_spans if self.states[i] != STORED}
        return min((i for i in self.prefetch_spans if self.states[i] == MISSING), default=-1)

    def _count_read_ahead_spans(self, first: int) -> int:
        """Return how many spans to request from `first`. A prefetch list says where to stop."""
        max_count = max(READ_AHEAD_BYTES // self.index.span_bytes, 1)
        if first not in self.prefetch_spans:
            return max_count
        return next(
            (n for n in range(max_count) if first + n not in self.prefetch_spans), max_count
        )

    def find_background_span(self) -> int:
        """Return a missing span, preferably after the latest read, or -1."""
        index = self.states.find(MISSING, self.last_read_span)
        return index if index >= 0 else self.states.find(MISSING)

    def locate_files(self, files: FileRanges) -> Iterator[int]:
        """Yield the spans with the ranges in `files`. Paths of other layers are ignored."""
        span_bytes = self.index.span_bytes
        for path, address, size, _, _ in span_index.read_entries(self.directory):
            for offset, length in files.get(path, ()):
                if 0 <= offset < (end := min(offset + length, size)):
                    first = (address + offset) // span_bytes
                    yield from range(first, (address + end - 1) // span_bytes + 1)

    def write_span(self, span: SpanContent) -> None:
        """Write `span`. This needs no lock, and waits for the thread that answers events."""
        content = memoryview(span.encode_file())
        path = span_index.get_span_path(self.directory, span.index)
        with closing_fd(os.open(path, os.O_WRONLY)) as fd:
            while content:
                content = content[os.write(fd, content) :]
            # EROFS reads with direct I/O, which would first wait for this.
            syscalls.sync_file_range(fd, 0, 0, syscalls.SYNC_FILE_RANGE_WRITE)

    def record_success(self, index: int) -> None:
        """Note that the span `index` has been written."""
        self.states[index] = STORED
        self._missing_bytes -= self._get_compressed_size(index)
        self._failure_time = 0
        self.corrupt_count = 0

    def record_failure(self, error: FetchError) -> None:
        """Delay the next request after `error`, and avoid an endpoint that sent wrong bytes."""
        now = time.monotonic()
        self._failure_time = self._failure_time or now
        self._last_error = str(error)
        delay = min(0.1 + (now - self._failure_time) / 2, _MAX_RETRY_SECONDS)
        self.retry_time = now + max(delay, error.retry_after)
        if error.cause == "corrupt":
            self.corrupt_count += 1
            if not self.client.report_corrupt_blob(self.blob, str(error))[1]:
                self.location.endpoint_state.excluded_endpoints.clear()

    def take_status(self) -> LayerStatus:
        """Return the status, with the endpoint events since the previous call."""
        events = self._events
        self._events = []
        failing_seconds = self._failure_time and time.monotonic() - self._failure_time
        return LayerStatus(
            self._missing_bytes, failing_seconds, self._last_error, events, self.has_verdict
        )

    def _open_client(self, location: RegistryLocation) -> None:
        self.location = location
        self.client = RegistryClient(location, None, self._record_event)

    def _record_event(self, event: EndpointEvent) -> None:
        if len(self._events) < _MAX_EVENTS_PER_REPORT:
            self._events.append(event)

    def _get_compressed_size(self, index: int) -> int:
        return self.index.span_offsets[index + 1] - self.index.span_offsets[index]
