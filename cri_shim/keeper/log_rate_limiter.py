"""A token bucket for the bytes of a container's log.

It limits what is read, so the excess waits in the container's pipe and not in the keeper's memory.
"""

import os
import time
lazy from collections.abc import Callable

from cri_shim.keeper.container_log import MAX_RECORD_BYTES, RECORD_PREFIX_BYTES
from cri_shim.keeper.event_loop import EventLoop
from cri_shim.keeper.transport import close_fds
from cri_shim.linux import syscalls

# Reading pauses below the first level and resumes at the second, in seconds' worth of tokens.
_PAUSE_LEVEL_SECONDS = 0.02
_RESUME_LEVEL_SECONDS = 0.1
_PEEK_BYTES = 64 << 10
_MIN_TERMINAL_READ_BYTES = 64


class LogRateLimiter:
    """Allows `bytes_per_second`, with a burst of one second. `on_resume` ends each pause."""

    def __init__(
        self, loop: EventLoop, bytes_per_second: int, on_resume: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._bytes_per_second = bytes_per_second
        self._on_resume = on_resume
        self._tokens = float(bytes_per_second)
        self._refilled_at = time.monotonic()
        self.is_exhausted = False

    def consume_tokens(self, byte_count: int) -> None:
        """Account for `byte_count` bytes of log records, and pause if too few tokens remain."""
        self._refill_tokens()
        self._tokens -= byte_count
        level_seconds = self._tokens / self._bytes_per_second
        if level_seconds < _PAUSE_LEVEL_SECONDS and not self.is_exhausted:
            self.is_exhausted = True
            self._loop.call_later(_RESUME_LEVEL_SECONDS - level_seconds, self._end_pause)

    def get_read_size(self, fd: int) -> int:
        """Return how many bytes to read from `fd`, so that their records fit the tokens.

        For a pipe that is whole lines, so a keeper that dies during a pause holds no part of one.
        """
        self._refill_tokens()
        try:
            data = _peek_pipe(fd)
        except OSError:  # A terminal cannot be peeked, so assume that every byte is a line.
            return max(int(self._tokens) // (RECORD_PREFIX_BYTES + 1), _MIN_TERMINAL_READ_BYTES)
        size = len(data) or 1
        while size > 1 and size + RECORD_PREFIX_BYTES * data.count(b"\n", 0, size) > self._tokens:
            size //= 2
        next_newline = data.find(b"\n", size - 1, size + MAX_RECORD_BYTES)
        return next_newline + 1 or data.rfind(b"\n", 0, size) + 1 or size

    def _refill_tokens(self) -> None:
        now = time.monotonic()
        refill = (now - self._refilled_at) * self._bytes_per_second
        self._tokens = min(self._tokens + refill, self._bytes_per_second)
        self._refilled_at = now

    def _end_pause(self) -> None:
        self.is_exhausted = False
        self.consume_tokens(0)  # records that were formatted during the pause extend it
        self._on_resume()


def _peek_pipe(fd: int) -> bytes:
    """Return the first bytes in the pipe `fd`, without consuming them."""
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        return os.read(read_fd, syscalls.tee(fd, write_fd, _PEEK_BYTES))
    finally:
        close_fds([read_fd, write_fd])
