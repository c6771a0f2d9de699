"""A client's TCP connection, with backpressure in both directions."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import cast, override

CLOSE_TIMEOUT_SECONDS = 5
_READ_AHEAD_BYTES = 128 << 10
# Clients upload in frames of 32 KiB. Coalescing a few halves the cost of reading them, and
# keystrokes are too small to be delayed.
_MIN_COALESCE_BYTES = 16 << 10
_COALESCE_SECONDS = 0.001

BytesLike = bytes | memoryview


class ProtocolError(ConnectionError):
    """The client violated the protocol or a limit. Only its connection is closed."""


class TcpConnection(asyncio.Protocol):
    """A connection that, unlike asyncio's streams, copies nothing and retains input at a reset."""

    def __init__(self, on_connected: Callable[[TcpConnection], None], idle_timeout: float) -> None:
        """Call `on_connected` once connected. Abort after `idle_timeout` seconds of no traffic."""
        self._on_connected = on_connected
        self._idle_timeout = idle_timeout
        self._chunks: deque[bytes] = deque()
        self._buffered_bytes = 0
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._has_eof = False
        self._is_coalescing = False
        self._last_traffic_time = time.monotonic()

    async def read(self) -> bytes:
        """Return the next chunk of input, or b"" at end of file."""
        if self._is_coalescing and not self._chunks:
            await asyncio.sleep(_COALESCE_SECONDS)
        while not self._chunks and not self._has_eof:
            self._readable.clear()
            self._transport.resume_reading()
            await self._readable.wait()
        chunk = self._chunks.popleft() if self._chunks else b""
        self._buffered_bytes -= len(chunk)
        return chunk

    def push_back(self, data: bytes) -> None:
        """Make `data` the result of the next `read`."""
        if data:
            self._chunks.appendleft(data)
            self._buffered_bytes += len(data)

    def write(self, *parts: BytesLike) -> None:
        """Queue `parts` without waiting. They are dropped if the connection is closed."""
        if not self.is_closed:
            self._last_traffic_time = time.monotonic()
            self._transport.writelines(parts)

    async def drain(self) -> None:
        """Wait until the write buffer is below its limit, or the connection is closed."""
        await asyncio.sleep(0)  # a fast stream must yield to the daemon's other tasks
        while not self._writable.is_set():
            await self._writable.wait()

    @property
    def write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size()

    @property
    def is_closed(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        """Send what is queued, for at most CLOSE_TIMEOUT_SECONDS, and close."""
        if not self.is_closed:
            self._transport.close()
            self._set_timer(CLOSE_TIMEOUT_SECONDS, self._transport.abort)

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(self._idle_timeout, self._abort_if_idle)
        self._on_connected(self)

    @override
    def data_received(self, data: bytes) -> None:
        self._last_traffic_time = time.monotonic()
        self._chunks.append(data)
        self._buffered_bytes += len(data)
        self._readable.set()
        self._is_coalescing = _MIN_COALESCE_BYTES <= len(data) < _READ_AHEAD_BYTES
        if self._is_coalescing or self._buffered_bytes > _READ_AHEAD_BYTES:
            self._transport.pause_reading()

    @override
    def eof_received(self) -> bool:
        self._has_eof = True
        self._readable.set()
        return True  # a response may still be written

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.eof_received()
        self.resume_writing()

    @override
    def pause_writing(self) -> None:
        self._writable.clear()

    @override
    def resume_writing(self) -> None:
        self._writable.set()

    def _abort_if_idle(self) -> None:
        remaining_seconds = self._last_traffic_time + self._idle_timeout - time.monotonic()
        if remaining_seconds > 0:
            self._set_timer(remaining_seconds, self._abort_if_idle)
        else:
            self._transport.abort()

    def _set_timer(self, delay: float, callback: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, callback)
