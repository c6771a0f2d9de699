"""Formatting of CRI log records (`TIME STREAM F|P CONTENT`), and the log file writer."""

import os
import sys
import time
lazy from collections.abc import Callable

from cri_shim.keeper.event_loop import EventLoop, Timer, call_and_log_errors
from cri_shim.keeper.io_threads import CompletionCallback, DeferredThreadPool, IoThreadPool
from cri_shim.keeper.minimal_stdlib import deque

MAX_RECORD_BYTES = 16 << 10
RECORD_PREFIX_BYTES = 40
MAX_BACKLOG_BYTES = 1 << 20
"""For records that are queued or being written. One step, under 640 KiB, can exceed it."""
MAX_PENDING_REOPENS = 16
_LINES_PER_STEP = 8 << 10  # formatting adds RECORD_PREFIX_BYTES to each line
_ENTRY_OVERHEAD_BYTES = 64  # the memory of a backlog entry beyond its length
_RETRY_SECONDS = 0.2
_MAX_RETRY_SECONDS = 1.0
_DROP_REPORT_DELAY_SECONDS = 2
_RETRY_AFTER_CLOSE_SECONDS = 3600
_OPEN_FLAGS = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW


def format_timestamp(nanoseconds: int) -> bytes:
    """Return `nanoseconds` since the epoch in RFC 3339 form, with all nine digits."""
    seconds, fraction = divmod(nanoseconds, 10**9)
    return b"%04d-%02d-%02dT%02d:%02d:%02d.%09dZ" % (*time.gmtime(seconds)[:6], fraction)


def format_drop_record(byte_count: int, timestamp: bytes) -> bytes:
    """Return a record with `timestamp` that reports `byte_count` dropped bytes."""
    text = b"cri-shim: dropped %d bytes of output because the log could not be written" % byte_count
    return b"%s stderr F %s\n" % (timestamp, text)


def count_content_bytes(records: bytes) -> int:
    """Return how many bytes of a container's output `records` holds."""
    fields = (record.split(b" ", 3) for record in records.split(b"\n")[:-1])
    return sum(len(content) + (tag == b"F") for _, _, tag, content in fields)


class TooManyLines(Exception):
    """A chunk has more than `max_lines` lines. The formatter's state is unchanged."""


class CriLogFormatter:
    """Formats one stream's bytes as records, with Python work per 16 KiB and not per line."""

    def __init__(self, stream: str) -> None:
        self._stream = stream.encode()
        self._tail = b""
        self._is_line_open = False  # whether the last record was partial

    def format_chunk(self, chunk: bytes, timestamp: bytes, max_lines: int = sys.maxsize) -> bytes:
        """Return the records that `chunk` completes, each with `timestamp`.

        Raise TooManyLines above `max_lines`. That bounds the result, which for empty lines is 41
        times the size of the input.
        """
        data = self._tail + chunk
        full_prefix = b"%s %s F " % (timestamp, self._stream)
        records = []
        start = 0
        is_line_open = self._is_line_open
        while True:
            end = _find_end_of_short_lines(data, start)
            if end > start:
                lines = data[start : end - 1].replace(b"\n", b"\n" + full_prefix, max_lines)
                # The growth gives the line count without another pass over the data.
                max_lines -= (len(lines) - (end - 1 - start)) // len(full_prefix) + 1
                if max_lines < 0:
                    raise TooManyLines
                records += [full_prefix, lines, b"\n"]
                is_line_open = False
            if len(data) - end <= MAX_RECORD_BYTES:
                self._tail = data[end:]
                self._is_line_open = is_line_open
                return b"".join(records)
            start = end + MAX_RECORD_BYTES
            is_line_open = True
            records.append(self._format_partial_record(data[end:start], timestamp))

    def skip_chunk(self, chunk: bytes) -> int:
        """Discard `chunk` and return the number of bytes discarded.

        The start of an unfinished line is retained, so that the log resumes with a whole line. An
        empty `chunk` ends the stream, and discards that too.
        """
        data = self._tail + chunk
        tail = data[data.rfind(b"\n") + 1 :]
        self._tail = tail if chunk and len(tail) <= MAX_RECORD_BYTES else b""
        return len(data) - len(self._tail)

    def terminate_line(self, timestamp: bytes) -> bytes:
        """Return a record that ends a partly logged line, so that readers join nothing to it."""
        is_line_open = self._is_line_open
        self._is_line_open = False
        return b"%s %s F \n" % (timestamp, self._stream) if is_line_open else b""

    def flush_partial_line(self, timestamp: bytes) -> bytes:
        """Return a partial record with `timestamp` for an unterminated line, if there is one."""
        tail = self._tail
        self._tail = b""
        return self._format_partial_record(tail, timestamp) if tail else b""

    def _format_partial_record(self, content: bytes, timestamp: bytes) -> bytes:
        return b"%s %s P %s\n" % (timestamp, self._stream, content)


class LogFile:
    """Appends records to a container's log, through a bounded backlog.

    A slow disk applies backpressure to the container. A failing disk does not: output beyond the
    backlog is dropped until writes succeed again, and a record at the gap gives its size.
    """

    def __init__(
        self,
        loop: EventLoop,
        thread_pool: IoThreadPool | DeferredThreadPool,
        path: str,
        on_drain: Callable[[], None],
        on_dropped: Callable[[int], None] | None = None,
        on_formatted: Callable[[int], None] | None = None,
    ) -> None:
        """Log to `path`. `on_drain` follows each job.

        `on_dropped` gets counts of dropped bytes, and `on_formatted` the sizes of new records.
        """
        self._loop = loop
        self._thread_pool = thread_pool
        self._path = path
        self._on_drain = on_drain
        self._on_dropped = on_dropped
        self._on_formatted = on_formatted
        self._fd: int | None = None
        self._pending_chunks: deque[tuple[CriLogFormatter, bytes, bytes]] = deque()
        self._backlog: list[bytes] = []
        self._backlog_bytes = 0  # includes the batch in flight
        self._reopen_callbacks: list[CompletionCallback] = []
        self._on_closed: Callable[[], None] | None = None
        self._is_busy = False
        self._is_failing = False
        self._retry_seconds = _RETRY_SECONDS
        self._closed_at: float | None = None
        self._unreported_bytes = 0
        self._report_timer: Timer | None = None
        self.unrecorded_bytes = 0
        """Dropped bytes that no record in the log accounts for yet."""

    @property
    def is_full(self) -> bool:
        return not (self._has_capacity or self._is_failing)

    def append_records(self, formatter: CriLogFormatter, chunk: bytes) -> None:
        """Log `chunk` of the stream of `formatter`. An empty `chunk` ends the stream."""
        self._pending_chunks.append((formatter, chunk, format_timestamp(time.time_ns())))
        self._start_next_job()

    def reopen(self, on_done: CompletionCallback) -> None:
        """Open the path again, as after rotation, and pass any error to `on_done`."""
        if len(self._reopen_callbacks) >= MAX_PENDING_REOPENS:
            on_done(OSError(f"{MAX_PENDING_REOPENS} requests to reopen {self._path} are pending"))
            return
        self._reopen_callbacks.append(on_done)
        self._start_next_job()

    def record_dropped(self, byte_count: int) -> None:
        """Write the record for `byte_count` bytes that an earlier keeper dropped and reported."""
        self.unrecorded_bytes += byte_count
        self._start_next_job()

    def close(self, on_done: Callable[[], None]) -> None:
        """Call `on_done` once the backlog is written, or counted as dropped."""
        self._on_closed = on_done
        self._start_next_job()

    @property
    def _has_capacity(self) -> bool:
        # Output that follows a gap must also follow the gap's record.
        return self._backlog_bytes < MAX_BACKLOG_BYTES and not self.unrecorded_bytes

    def _format_pending_chunks(self) -> None:
        while self._pending_chunks and not self.is_full:
            formatter, chunk, timestamp = self._pending_chunks.popleft()
            if not self._has_capacity:
                self._enqueue_records(formatter.terminate_line(timestamp))
                self._count_dropped(formatter.skip_chunk(chunk))
                continue
            try:
                self._enqueue_records(
                    formatter.format_chunk(chunk, timestamp, _LINES_PER_STEP)
                    if chunk
                    else formatter.flush_partial_line(timestamp)
                )
            except TooManyLines:
                for start in reversed(range(0, len(chunk), _LINES_PER_STEP)):
                    subchunk = chunk[start : start + _LINES_PER_STEP]
                    self._pending_chunks.appendleft((formatter, subchunk, timestamp))

    def _enqueue_records(self, records: bytes) -> None:
        if records:
            self._backlog.append(records)
            self._backlog_bytes += len(records) + _ENTRY_OVERHEAD_BYTES
            if self._on_formatted:
                self._on_formatted(len(records))

    def _count_dropped(self, byte_count: int) -> None:
        self.unrecorded_bytes += byte_count
        self._unreported_bytes += byte_count
        if not self._report_timer:
            self._report_timer = self._loop.call_later(
                _DROP_REPORT_DELAY_SECONDS, self._report_dropped
            )

    def _report_dropped(self) -> None:
        if self._report_timer:
            self._report_timer.cancel()
            self._report_timer = None
        byte_count = self._unreported_bytes
        self._unreported_bytes = 0
        if byte_count and (on_dropped := self._on_dropped):
            call_and_log_errors(lambda: on_dropped(byte_count))

    def _start_next_job(self) -> None:
        self._format_pending_chunks()
        if self._is_busy:
            return
        if self._reopen_callbacks:
            self._submit_job(self._open_file, self._reopen_callbacks.pop(0))
        elif self._backlog:
            self._write_backlog()
        elif self.unrecorded_bytes:
            self._write_drop_record()
        elif self._on_closed:
            self._finish_closing()

    def _submit_job(self, job: Callable[[], None], on_done: CompletionCallback) -> None:
        def on_finished(error: Exception | None) -> None:
            self._is_busy = False
            on_done(error)
            self._start_next_job()
            self._on_drain()

        self._is_busy = True
        self._thread_pool.submit(job, on_finished)

    def _write_backlog(self) -> None:
        batch = self._backlog
        batch_bytes = self._backlog_bytes
        self._backlog = []
        is_last_attempt = self._on_closed is not None

        def on_written(error: Exception | None) -> None:
            self._backlog[:0] = batch
            self._backlog_bytes += (
                sum(map(len, batch)) + len(batch) * _ENTRY_OVERHEAD_BYTES - batch_bytes
            )
            self._handle_write_result(error, is_last_attempt=is_last_attempt)

        self._submit_job(lambda: self._write_batch(batch), on_written)

    def _write_drop_record(self) -> None:
        byte_count = self.unrecorded_bytes
        is_last_attempt = self._on_closed is not None
        batch = [format_drop_record(byte_count, format_timestamp(time.time_ns()))]

        def on_written(error: Exception | None) -> None:
            if not batch:
                self.unrecorded_bytes -= byte_count
                self._report_dropped()
            self._handle_write_result(error if batch else None, is_last_attempt=is_last_attempt)

        self._submit_job(lambda: self._write_batch(batch), on_written)

    def _handle_write_result(self, error: Exception | None, *, is_last_attempt: bool) -> None:
        self._is_failing = error is not None
        if error is None:
            self._retry_seconds = _RETRY_SECONDS
        elif self._closed_at is not None:
            # Only the drop record is left. It is abandoned once the log file has been deleted.
            is_expired = time.monotonic() - self._closed_at > _RETRY_AFTER_CLOSE_SECONDS
            if is_expired or isinstance(error, FileNotFoundError):
                self.unrecorded_bytes = 0
            else:
                self._schedule_retry()
        elif is_last_attempt:
            self._drop_backlog()
            self._finish_closing()
        elif not self._on_closed:
            self._schedule_retry()

    def _drop_backlog(self) -> None:
        self._count_dropped(sum(map(count_content_bytes, self._backlog)))
        while self._pending_chunks:
            formatter, chunk, _ = self._pending_chunks.popleft()
            self._count_dropped(formatter.skip_chunk(chunk))
        self._backlog = []
        self._backlog_bytes = 0

    def _finish_closing(self) -> None:
        on_done = self._on_closed
        self._on_closed = None
        assert on_done
        self._closed_at = time.monotonic()
        self._report_dropped()
        if self._fd is None:
            on_done()
        else:
            self._submit_job(self._close_file, lambda error: on_done())

    def _schedule_retry(self) -> None:
        self._is_busy = True
        self._loop.call_later(self._retry_seconds, self._retry_write)
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    def _retry_write(self) -> None:
        self._is_busy = False
        self._start_next_job()

    # The remaining methods run in the thread pool, one job at a time.

    def _open_file(self) -> None:
        """The path belongs to kubelet, so its directory can be deleted at any time."""
        if self._closed_at is None:
            os.makedirs(os.path.dirname(self._path), 0o755, exist_ok=True)
            fd = os.open(self._path, _OPEN_FLAGS | os.O_CREAT, 0o640)
        else:
            fd = os.open(self._path, _OPEN_FLAGS)
        try:
            size = os.fstat(fd).st_size
            if size and os.pread(fd, 1, size - 1) != b"\n":  # a keeper was killed during a write
                os.write(fd, b"\n")
            self._close_file()
        except OSError:
            os.close(fd)
            raise
        self._fd = fd

    def _write_batch(self, batch: list[bytes]) -> None:
        """Write `batch`, and leave in it what could not be written."""
        try:
            if self._fd is None or not os.fstat(self._fd).st_nlink:
                self._open_file()
            assert self._fd is not None
            _write_records(self._fd, batch)
        finally:
            if self._closed_at is not None:
                self._close_file()

    def _close_file(self) -> None:
        fd = self._fd
        self._fd = None
        if fd is not None:
            os.close(fd)


def _write_records(fd: int, batch: list[bytes]) -> None:
    """Remove each entry of `batch` once it is written. An error leaves no partial record."""
    while batch:
        records = batch[0]
        written_bytes = 0
        try:
            while written_bytes < len(records):
                written_bytes += os.write(fd, memoryview(records)[written_bytes:])
        except OSError:
            complete_bytes = records.rfind(b"\n", 0, written_bytes) + 1
            batch[0] = records[complete_bytes:]
            if written_bytes > complete_bytes:
                os.ftruncate(fd, os.fstat(fd).st_size - (written_bytes - complete_bytes))
            raise
        del batch[0]


def _find_end_of_short_lines(data: bytes, position: int) -> int:
    """Return the offset of the first line from `position` that is too long or unterminated."""
    while (newline := data.rfind(b"\n", position, position + MAX_RECORD_BYTES + 1)) >= 0:
        position = newline + 1
    return position
