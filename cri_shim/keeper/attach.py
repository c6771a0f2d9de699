"""One attached client's copy of a container's output."""

import os
import time
lazy from collections.abc import Callable

from cri_shim.keeper.event_loop import EventLoop, Timer
from cri_shim.keeper.minimal_stdlib import deque
from cri_shim.keeper.transport import close_fds

MAX_BACKLOG_BYTES = 4 << 20
DRAIN_TIMEOUT_SECONDS = 1
_CHUNK_OVERHEAD_BYTES = 256  # the memory of a backlog entry beyond its length


class AttachClient:
    """Writes a container's output to one client's pipes, through a bounded backlog.

    If a burst fills the backlog, the container is paused for up to DRAIN_TIMEOUT_SECONDS while it
    drains. A client that misses that timeout is disconnected. So is one that fell MAX_BACKLOG_BYTES
    behind without a burst, for which the container is never paused.
    """

    def __init__(
        self,
        loop: EventLoop,
        pipes: dict[str, int],
        on_drain: Callable[[], None],
        on_closed: Callable[[bool], None],
    ) -> None:
        """Take ownership of `pipes`, the write ends by stream name.

        `on_drain` is called when `is_full` becomes false. `on_closed` gets whether all output was
        delivered.
        """
        self._loop = loop
        self._pipes = pipes
        self._on_drain = on_drain
        self._on_closed = on_closed
        self._backlog: deque[tuple[int, memoryview, float]] = deque()
        self._backlog_bytes = 0
        self._drain_timer: Timer | None = None
        self._is_closing = False
        for fd in pipes.values():
            os.set_blocking(fd, False)

    @property
    def is_full(self) -> bool:
        return self._drain_timer is not None

    def send_chunk(self, stream: str, chunk: bytes) -> None:
        """Write or queue `chunk`, if the client has a pipe for `stream`."""
        if stream not in self._pipes:
            return
        self._backlog.append((self._pipes[stream], memoryview(chunk), time.monotonic()))
        self._backlog_bytes += len(chunk) + _CHUNK_OVERHEAD_BYTES
        if len(self._backlog) == 1:
            self._write_backlog()
        elif self._backlog_bytes >= MAX_BACKLOG_BYTES and not self._drain_timer:
            _, _, oldest_queue_time = self._backlog[0]
            if time.monotonic() - oldest_queue_time > DRAIN_TIMEOUT_SECONDS:
                self.close()
            else:
                self._drain_timer = self._loop.call_later(DRAIN_TIMEOUT_SECONDS, self.close)

    def close_when_drained(self) -> None:
        """Close once the backlog is delivered."""
        self._is_closing = True
        self._cancel_drain_timeout()
        if not self._backlog:
            self.close()

    def close(self) -> None:
        """Close the pipes now, and discard the backlog."""
        pipes = self._pipes
        self._pipes = {}
        if not pipes:
            return
        for fd in pipes.values():
            self._loop.remove_writer(fd)
        close_fds(pipes.values())
        self._on_closed(self._is_closing and not self._backlog)
        self._backlog.clear()
        self._cancel_drain_timeout()

    def _write_backlog(self) -> None:
        while self._backlog:
            fd, chunk, queue_time = self._backlog[0]
            try:
                written_bytes = os.write(fd, chunk)
            except BlockingIOError:
                self._loop.add_writer(fd, self._write_backlog)
                return
            except BrokenPipeError:
                self.close()
                return
            self._backlog[0] = fd, chunk[written_bytes:], queue_time
            self._backlog_bytes -= written_bytes
            if written_bytes == len(chunk):
                self._backlog.popleft()
                self._backlog_bytes -= _CHUNK_OVERHEAD_BYTES
                self._loop.remove_writer(fd)
        self._cancel_drain_timeout()
        if self._is_closing:
            self.close()

    def _cancel_drain_timeout(self) -> None:
        if self._drain_timer:
            self._drain_timer.cancel()
            self._drain_timer = None
            self._on_drain()
