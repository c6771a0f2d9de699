"""Blocking SPDY and WebSocket connections to a streaming URL."""

import itertools
import socket
import threading
from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Self
from urllib.parse import urlsplit

from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Protocol, Side, State

from testing import spdy_codec

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 32 << 10  # as client-go sends
TUNNEL_PROTOCOL = "SPDY/3.1+portforward.k8s.io"


class UpgradeRejected(Exception):
    """The server responded with a status other than 101."""

    def __init__(self, status: int, headers: Sequence[tuple[str, str]], body: str) -> None:
        super().__init__(f"HTTP {status}: {body}")
        self.status = status
        self.headers = headers
        self.body = body


def connect_to_url(url: str) -> socket.socket:
    """Open a TCP connection to the host and port of `url`."""
    parts = urlsplit(url)
    connection = socket.create_connection((parts.hostname, parts.port or 80), TIMEOUT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def request_upgrade(
    url: str, headers: Sequence[tuple[str, str]], method: str = "GET"
) -> tuple[socket.socket, dict[str, str]]:
    """Send a `method` request with `headers` to `url`, and return the upgraded connection.

    The second result is the response's headers, with lower-case names. Raise UpgradeRejected.
    """
    parts = urlsplit(url)
    lines = [f"{method} {parts.path} HTTP/1.1", f"Host: {parts.netloc}", *map(": ".join, headers)]
    connection = connect_to_url(url)
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    with connection.makefile("rb", buffering=0) as response:
        if not (status_line := response.readline()):
            connection.close()
            raise ConnectionResetError("the server closed the connection without a response")
        status = int(status_line.split()[1])
        fields = (
            line.partition(":") for line in iter(lambda: response.readline().decode(), "\r\n")
        )
        response_headers = [(name.lower(), value.strip()) for name, _, value in fields]
    if status != 101:
        with connection:
            raise UpgradeRejected(status, response_headers, connection.recv(4096).decode())
    return connection, dict(response_headers)


class Connection(ABC):
    """A multiplexed connection. Any thread may write, and one may read.

    Data is received only during a read.
    """

    def __init__(self, connection: socket.socket, protocol: str) -> None:
        self.socket = connection
        self.protocol = protocol
        self.is_closed = False
        self._send_lock = threading.RLock()
        self._receive_buffers: defaultdict[int, deque[bytes | memoryview]] = defaultdict(deque)
        self._finished_streams: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def read(self, stream_id: int) -> bytes:
        """Return the next bytes of `stream_id`, or b"" at its end."""
        buffer = self._receive_buffers[stream_id]
        while not buffer and stream_id not in self._finished_streams and not self.is_closed:
            self.receive_frames()
        data = b"".join(buffer)
        buffer.clear()
        return data

    def write(self, stream_id: int, data: bytes) -> None:
        """Send `data` on `stream_id`, in chunks of CHUNK_BYTES."""
        view = memoryview(data)
        for start in range(0, len(view), CHUNK_BYTES):
            self._send_chunk(stream_id, view[start : start + CHUNK_BYTES])

    def receive_frames(self) -> None:
        """Read from the socket once, and dispatch the frames to their streams."""
        try:
            data = self.socket.recv(256 << 10)
            self._dispatch_input(data)
        except ConnectionError:
            data = b""
        self.is_closed = self.is_closed or not data

    @abstractmethod
    def close_write(self, stream_id: int) -> None:
        """Half-close `stream_id`."""

    @abstractmethod
    def _send_chunk(self, stream_id: int, data: memoryview) -> None: ...

    @abstractmethod
    def _dispatch_input(self, data: bytes) -> None: ...


class _WebSocket:
    def __init__(self, url: str, protocols: Sequence[str]) -> None:
        headers = [
            ("Connection", "Upgrade"),
            ("Upgrade", "websocket"),
            ("Origin", "http://localhost"),
            ("Sec-WebSocket-Version", "13"),
            ("Sec-WebSocket-Key", b64encode(bytes(16)).decode()),
        ]
        if protocols:
            headers.append(("Sec-WebSocket-Protocol", ", ".join(protocols)))
        self.socket, response_headers = request_upgrade(url, headers)
        self.protocol = response_headers.get("sec-websocket-protocol", "")
        self.state = Protocol(Side.CLIENT, state=State.OPEN)
        self._protocol_lock = threading.Lock()
        self._send_lock = threading.Lock()

    def send(self, data: bytes, text: bool = False) -> None:
        """Send `data` as one message: a text message if `text` is true."""
        with self._send_lock:
            with self._protocol_lock:
                if self.state.state is not State.OPEN:
                    raise BrokenPipeError("the WebSocket is closed")
                (self.state.send_text if text else self.state.send_binary)(data)
            self._flush_output()

    def decode_messages(self, data: bytes) -> list[bytes]:
        """Return the payloads that `data` completes, and respond to control frames."""
        with self._protocol_lock:
            self.state.receive_data(data)
            events = self.state.events_received()
        # A blocked writer must not block the reader. It sends the pending responses later.
        if self._send_lock.acquire(blocking=False):
            try:
                self._flush_output()
            except ConnectionError:
                pass  # the server has disconnected, but the received messages are valid
            finally:
                self._send_lock.release()
        return [
            bytes(event.data)
            for event in events
            if isinstance(event, Frame) and event.opcode in DATA_OPCODES
        ]

    def _flush_output(self) -> None:
        with self._protocol_lock:
            data = b"".join(self.state.data_to_send())
        if data:
            self.socket.sendall(data)


class ChannelConnection(Connection):
    """A WebSocket whose messages start with a channel's number."""

    def __init__(self, url: str, protocols: Sequence[str]) -> None:
        self._websocket = _WebSocket(url, protocols)
        super().__init__(self._websocket.socket, self._websocket.protocol)
        self.first_message: bytes | None = None

    @property
    def close_code(self) -> int | None:
        close = self._websocket.state.close_rcvd
        return close.code if close else None

    def close_write(self, stream_id: int) -> None:
        if not self.protocol.startswith("v5."):
            raise ValueError(f"the protocol {self.protocol!r} has no half-close")
        self._websocket.send(bytes([255, stream_id]))

    def _send_chunk(self, stream_id: int, data: memoryview) -> None:
        if "base64" in self.protocol:
            self._websocket.send(b"%d%s" % (stream_id, b64encode(data)), text=True)
        else:
            self._websocket.send(bytes([stream_id]) + data)

    def _dispatch_input(self, data: bytes) -> None:
        for message in self._websocket.decode_messages(data):
            self.first_message = self.first_message or message
            if len(message) == 1:
                continue
            if "base64" in self.protocol:
                self._receive_buffers[int(message[:1])].append(b64decode(message[1:]))
            else:
                self._receive_buffers[message[0]].append(memoryview(message)[1:])
        self.is_closed = self.close_code is not None


class SpdyConnection(Connection):
    """SPDY/3.1: plain, or inside a WebSocket if `protocols` has TUNNEL_PROTOCOL."""

    def __init__(self, url: str, protocols: Sequence[str]) -> None:
        self._tunnel = _WebSocket(url, protocols) if TUNNEL_PROTOCOL in protocols else None
        if self._tunnel:
            super().__init__(self._tunnel.socket, self._tunnel.protocol)
        else:
            protocol_headers = [("X-Stream-Protocol-Version", protocol) for protocol in protocols]
            headers = [("Connection", "Upgrade"), ("Upgrade", "SPDY/3.1"), *protocol_headers]
            connection, response_headers = request_upgrade(url, headers, "POST")
            super().__init__(connection, response_headers["x-stream-protocol-version"])
        self._codec = spdy_codec.SpdyCodec()
        self._stream_ids = itertools.count(1, 2)
        self._accepted_streams: set[int] = set()
        self.ping_ids: list[int] = []  # of the pings received

    def open_stream(self, headers: Mapping[str, str]) -> int:
        """Open a stream with `headers`, wait for SYN_REPLY, and return the stream's id."""
        stream_id = next(self._stream_ids)
        self.send_frame(self._codec.encode_syn_stream(stream_id, headers))
        while stream_id not in self._accepted_streams:
            if self.is_closed or stream_id in self._finished_streams:
                raise ConnectionError(f"the server did not accept the stream {headers}")
            self.receive_frames()
        return stream_id

    def close_write(self, stream_id: int) -> None:
        self.send_frame(spdy_codec.encode_data_frame(stream_id, b"", spdy_codec.FLAG_FIN))

    def reset_stream(self, stream_id: int) -> None:
        """Send RST_STREAM for `stream_id`."""
        body = stream_id.to_bytes(4) + spdy_codec.STATUS_CANCEL.to_bytes(4)
        self.send_frame(spdy_codec.encode_control_frame(spdy_codec.RST_STREAM, body))

    def send_frame(self, frame: bytes) -> None:
        """Send the encoded `frame`."""
        with self._send_lock:
            (self._tunnel.send if self._tunnel else self.socket.sendall)(frame)

    def _send_chunk(self, stream_id: int, data: memoryview) -> None:
        self.send_frame(spdy_codec.encode_data_frame(stream_id, data))

    def _dispatch_input(self, data: bytes) -> None:
        if self._tunnel:
            data = b"".join(self._tunnel.decode_messages(data))
        for frame in self._codec.decode_frames(data):
            if frame.frame_type == spdy_codec.DATA:
                if frame.payload:
                    self._receive_buffers[frame.stream_id].append(frame.payload)
                if frame.is_final:
                    self._finished_streams.add(frame.stream_id)
            elif frame.frame_type == spdy_codec.SYN_REPLY:
                self._accepted_streams.add(frame.stream_id)
            elif frame.frame_type == spdy_codec.RST_STREAM:
                self._finished_streams.add(frame.stream_id)
            elif frame.frame_type == spdy_codec.PING:
                self.ping_ids.append(frame.stream_id)
            elif frame.frame_type == spdy_codec.GOAWAY:
                self.is_closed = True
