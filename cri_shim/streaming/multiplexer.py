"""Multiplexing of streams over one connection: the base of SPDY and of WebSocket channels."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping

from cri_shim.streaming.tcp_connection import BytesLike, TcpConnection

CHUNK_BYTES = 256 << 10
# Neither transport has flow control. Above this much unread input, TCP applies backpressure.
MAX_UNREAD_INPUT_BYTES = 1 << 20
KEEPALIVE_INTERVAL_SECONDS = 2
STREAM_OPEN_TIMEOUT_SECONDS = 30
# How long input is still delivered after its client has disconnected.
INPUT_GRACE_SECONDS = 3
# The same before WebSocket v5, where a client can end its input only by disconnecting. Copying a
# file into a container relies on the rest arriving, even with a slow disk.
END_OF_INPUT_GRACE_SECONDS = 300
_MAX_WRITE_BUFFER_BYTES = 4 << 20
_CHUNK_OVERHEAD_BYTES = 256


class Stream:
    """One bidirectional byte stream of a `Multiplexer`."""

    def __init__(
        self, multiplexer: Multiplexer, stream_id: int, headers: Mapping[str, str] | None = None
    ) -> None:
        self.stream_id = stream_id
        self.headers = headers or {}
        self.peer_closed = asyncio.Event()  # the client will neither send nor read any more
        self._multiplexer = multiplexer
        self._chunks: list[bytes] = []
        self._buffered_bytes = 0
        self._readable = asyncio.Event()
        self._is_read_closed = False
        self._is_write_closed = False

    async def read(self) -> bytes:
        """Wait for input and return all that is buffered, or b"" at end of file."""
        if not self._is_read_closed:
            await self._readable.wait()
            self._readable.clear()
        data = b"".join(self._chunks)
        self._clear_buffer()
        return data

    def write(self, data: bytes) -> None:
        """Queue `data` for the client. Call `drain` between large writes."""
        view = memoryview(data)
        if not self._is_write_closed:
            for start in range(0, len(view), CHUNK_BYTES):
                self._multiplexer.send_data(self.stream_id, view[start : start + CHUNK_BYTES])

    @property
    def input_grace(self) -> float:
        return self._multiplexer.input_grace

    async def drain(self) -> None:
        """Wait until the connection's write buffer is below its limit."""
        await self._multiplexer.connection.drain()

    def close_write(self) -> None:
        """Tell the client that no more output follows."""
        if not self._is_write_closed:
            self._is_write_closed = True
            self._multiplexer.send_eof(self)

    def discard_input(self) -> None:
        """Discard buffered and future input."""
        self.feed_eof()
        self._clear_buffer()

    def close(self) -> None:
        """Close both directions, and remove the stream from its multiplexer."""
        self.close_write()
        self.discard_input()
        self._multiplexer.streams.pop(self.stream_id, None)

    def feed_data(self, data: BytesLike) -> None:
        """Buffer `data` from the client for `read`."""
        if data and not self._is_read_closed:
            # A copy, since a view of a few bytes would keep a whole read in memory.
            self._chunks.append(bytes(data))
            self._buffered_bytes += len(data) + _CHUNK_OVERHEAD_BYTES
            self._multiplexer.unread_bytes += len(data) + _CHUNK_OVERHEAD_BYTES
            self._readable.set()

    def feed_eof(self) -> None:
        """Mark the end of the client's input."""
        self._is_read_closed = True
        self._readable.set()

    def mark_peer_closed(self) -> None:
        """Record that the client reset the stream. Buffered input can still be read."""
        self._is_write_closed = True
        self.feed_eof()
        self.peer_closed.set()

    def _clear_buffer(self) -> None:
        self._multiplexer.unread_bytes -= self._buffered_bytes
        self._multiplexer.input_consumed.set()
        self._chunks.clear()
        self._buffered_bytes = 0


class Multiplexer(ABC):
    """Routes a connection's input to its streams. Subclasses implement the framing."""

    def __init__(self, connection: TcpConnection) -> None:
        self.connection = connection
        self.streams: dict[int, Stream] = {}
        self.unread_bytes = 0
        self.input_consumed = asyncio.Event()
        self.input_grace: float = INPUT_GRACE_SECONDS

    async def receive_until_closed(self) -> None:
        """Dispatch input to the streams until the client disconnects. Raise ProtocolError."""
        try:
            while (data := await self.connection.read()) and await self.dispatch_input(data):
                await self._wait_for_capacity()
        finally:
            self.connection.close()
            for stream in self.streams.values():
                stream.mark_peer_closed()

    def close_gracefully(self) -> None:
        """Close all streams. `receive_until_closed` returns once the client has all output."""
        for stream in list(self.streams.values()):
            stream.close()
        self.send_close()

    async def _wait_for_capacity(self) -> None:
        if self.connection.write_buffer_size > _MAX_WRITE_BUFFER_BYTES:
            # A client can send pings and never read the replies.
            await self.connection.drain()
        while self.unread_bytes > MAX_UNREAD_INPUT_BYTES and not self.connection.is_closed:
            self.input_consumed.clear()
            try:
                async with asyncio.timeout(KEEPALIVE_INTERVAL_SECONDS):
                    await self.input_consumed.wait()
            except TimeoutError:
                # The client's pings, and its FIN if it has died, are queued behind its input. A
                # keepalive stops a live client from timing out, and gets a reset from a dead one.
                if not self.connection.write_buffer_size:
                    self.send_keepalive()

    @abstractmethod
    async def dispatch_input(self, data: bytes) -> bool:
        """Process `data` from the client, and return whether more can follow."""

    @abstractmethod
    def send_data(self, stream_id: int, data: BytesLike) -> None:
        """Send `data` on the stream `stream_id`."""

    @abstractmethod
    def send_eof(self, stream: Stream) -> None:
        """Signal the end of the output of `stream`."""

    @abstractmethod
    def send_keepalive(self) -> None:
        """Send a frame that has no effect on any stream."""

    @abstractmethod
    def send_close(self) -> None:
        """Start the protocol's closing handshake."""
