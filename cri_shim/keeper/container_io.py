"""Copying of a container's output to its log file and to attached clients."""

import fcntl
import os
lazy from collections.abc import Callable

from cri_shim.keeper.attach import AttachClient
from cri_shim.keeper.container_log import CriLogFormatter, LogFile
from cri_shim.keeper.event_loop import EventLoop
from cri_shim.keeper.io_threads import DeferredThreadPool, IoThreadPool
from cri_shim.keeper.log_rate_limiter import LogRateLimiter
from cri_shim.keeper.terminal import open_slave

READ_QUOTA_BYTES = 256 << 10
"""The most that is read from one source in one iteration of the event loop."""
_DEFAULT_PIPE_BYTES = 64 << 10
_TERMINAL_BUFFER_BYTES = 1 << 20  # above what a pseudoterminal buffers


class ContainerOutput:
    """Reads a container's pipes or terminal, and pauses while a destination is full."""

    def __init__(
        self,
        loop: EventLoop,
        thread_pool: IoThreadPool | DeferredThreadPool,
        log_path: str,
        on_dropped: Callable[[int], None] | None = None,
        log_bytes_per_second: int = 0,
    ) -> None:
        """Log to `log_path` unless it is empty, at `log_bytes_per_second` unless that is 0.

        `on_dropped` gets counts of dropped bytes.
        """
        self._loop = loop
        self._rate_limiter = (
            LogRateLimiter(loop, log_bytes_per_second, self._apply_backpressure)
            if log_path and log_bytes_per_second
            else None
        )
        on_formatted = self._rate_limiter.consume_tokens if self._rate_limiter else None
        self.log_file = (
            LogFile(loop, thread_pool, log_path, self._apply_backpressure, on_dropped, on_formatted)
            if log_path
            else None
        )
        self._closed_log: LogFile | None = None
        self._slave_fds: dict[int, int] = {}
        self._sources: dict[int, tuple[str, CriLogFormatter]] = {}
        self._grown_fds: set[int] = set()
        self._attach_clients: set[AttachClient] = set()
        self._is_paused = False

    @property
    def unrecorded_dropped_bytes(self) -> int:
        """After `stop_reading`, the dropped bytes that no record in the log accounts for."""
        return self._closed_log.unrecorded_bytes if self._closed_log else 0

    def record_dropped(self, byte_count: int) -> None:
        """Log `byte_count`, the `unrecorded_dropped_bytes` of an earlier keeper."""
        if self.log_file:
            self.log_file.record_dropped(byte_count)

    def open_log(self) -> None:
        """Create the log file if it is missing. After an error, the first write tries again."""
        if self.log_file:
            self.log_file.reopen(lambda error: None)

    def add_source(self, stream: str, fd: int) -> None:
        """Read the output of `stream` from `fd`, which the caller still owns."""
        os.set_blocking(fd, False)
        self._sources[fd] = stream, CriLogFormatter(stream)
        if (slave_fd := open_slave(fd)) is not None:
            self._slave_fds[fd] = slave_fd
        if not self._is_paused:
            self._watch_source(fd)

    def add_attach_client(
        self, pipes: dict[str, int], on_closed: Callable[[bool], None]
    ) -> AttachClient:
        """Copy further output to `pipes`. `on_closed` gets whether all of it was delivered."""

        def on_client_closed(is_complete: bool) -> None:
            self._attach_clients.discard(client)
            on_closed(is_complete)

        client = AttachClient(self._loop, pipes, self._apply_backpressure, on_client_closed)
        self._attach_clients.add(client)
        return client

    def drain_and_close(self, on_done: Callable[[], None]) -> None:
        """Read what remains in the sources, and call `on_done` when it is in the log."""
        self._rate_limiter = None  # the exit is reported only after the last record
        for fd in list(self._sources):
            remaining_bytes = _get_buffer_size(fd)  # a surviving child could write indefinitely
            while remaining_bytes > 0 and (byte_count := self._read_source(fd)):
                remaining_bytes -= byte_count
        for client in list(self._attach_clients):
            client.close_when_drained()
        self.stop_reading(on_done)

    def stop_reading(self, on_done: Callable[[], None]) -> None:
        """Stop reading, and call `on_done` when all that was read is in the log."""
        for fd in list(self._sources):
            self._remove_source(fd)
        log_file = self.log_file
        self.log_file = None
        if log_file:
            self._closed_log = log_file
            log_file.close(on_done)
        else:
            on_done()

    def _watch_source(self, fd: int) -> None:
        self._loop.add_reader(fd, lambda: self._read_source(fd))

    def _read_source(self, fd: int) -> int:
        read_size = READ_QUOTA_BYTES
        if self._rate_limiter:
            read_size = min(read_size, self._rate_limiter.get_read_size(fd))
            self._sources[fd] = self._sources.pop(fd)  # after a pause, the other stream is first
        try:
            chunk = os.read(fd, read_size)
        except BlockingIOError:
            return 0
        except OSError:  # a terminal that was hung up
            chunk = b""
        if not chunk:
            self._remove_source(fd)
            return 0
        is_busy = len(chunk) > _DEFAULT_PIPE_BYTES // 2
        if is_busy and not self._rate_limiter and fd not in self._grown_fds:
            self._grow_pipe_buffer(fd)
        stream, formatter = self._sources[fd]
        if self.log_file:
            self.log_file.append_records(formatter, chunk)
        for client in list(self._attach_clients):
            client.send_chunk(stream, chunk)
        self._apply_backpressure()
        return len(chunk)

    def _grow_pipe_buffer(self, fd: int) -> None:
        """Only for busy pipes, because pipe buffers count against a per-user limit."""
        self._grown_fds.add(fd)
        try:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 2 * READ_QUOTA_BYTES)
        except OSError:
            return

    def _remove_source(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        _, formatter = self._sources.pop(fd)
        if fd in self._slave_fds:
            os.close(self._slave_fds.pop(fd))
        if self.log_file:
            self.log_file.append_records(formatter, b"")

    def _apply_backpressure(self) -> None:
        is_paused = (
            bool(self.log_file and self.log_file.is_full)
            or bool(self._rate_limiter and self._rate_limiter.is_exhausted)
            or any(client.is_full for client in self._attach_clients)
        )
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            for fd in self._sources:
                if is_paused:
                    self._loop.remove_reader(fd)
                else:
                    self._watch_source(fd)


def _get_buffer_size(fd: int) -> int:
    try:
        return fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)
    except OSError:
        return _TERMINAL_BUFFER_BYTES
