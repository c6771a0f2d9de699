"""Streams over WebSocket: numbered channels, or SPDY in a tunnel."""

import asyncio
import binascii
from collections.abc import Iterator

from websockets.frames import DATA_OPCODES, CloseCode, Frame
from websockets.protocol import Protocol, Side, State

from cri_shim.streaming.multiplexer import END_OF_INPUT_GRACE_SECONDS, Multiplexer, Stream
from cri_shim.streaming.spdy import SpdyMultiplexer
from cri_shim.streaming.tcp_connection import BytesLike, ProtocolError, TcpConnection

MAX_MESSAGE_BYTES = 16 << 20
_HALF_CLOSE_CHANNEL = 255
_DISPATCH_QUOTA_BYTES = 64 << 10


class _WebSocket:
    """The server side of an upgraded WebSocket connection."""

    def __init__(self, connection: TcpConnection) -> None:
        self._connection = connection
        self._protocol = Protocol(Side.SERVER, state=State.OPEN, max_size=MAX_MESSAGE_BYTES)
        self._protocol.debug = False  # or what users type would reach a debug log
        self._fragments = bytearray()

    @property
    def has_received_close(self) -> bool:
        return self._protocol.close_rcvd is not None

    def decode_messages(self, data: bytes) -> Iterator[bytes]:
        """Yield the messages that `data` completes, and reply to ping and close frames."""
        self._protocol.receive_data(data)
        self._flush_frames()
        for frame in self._protocol.events_received():
            if not isinstance(frame, Frame) or frame.opcode not in DATA_OPCODES:
                continue
            if frame.fin and not self._fragments:
                yield bytes(frame.data)
                continue
            self._fragments += frame.data
            if frame.fin:
                yield bytes(self._fragments)
                self._fragments.clear()
        if error := self._protocol.parser_exc:
            raise ProtocolError(f"bad WebSocket frame: {error}")

    def send_message(self, *parts: BytesLike, text: bool = False) -> None:
        if self._protocol.state is State.OPEN:
            (self._protocol.send_text if text else self._protocol.send_binary)(b"".join(parts))
            self._flush_frames()

    def send_pong(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_pong(b"")
            self._flush_frames()

    def close(self, code: CloseCode = CloseCode.NORMAL_CLOSURE) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(code)
            self._flush_frames()

    def _flush_frames(self) -> None:
        if frames := self._protocol.data_to_send():
            self._connection.write(*frames)


class ChannelMultiplexer(Multiplexer):
    """Kubernetes' channel protocols, in which a message starts with its channel's number."""

    def __init__(self, connection: TcpConnection, *, base64: bool, half_close: bool) -> None:
        """With `base64`, messages are text. With `half_close`, the client can end a channel."""
        super().__init__(connection)
        self._websocket = _WebSocket(connection)
        self._is_base64 = base64
        self._has_half_close = half_close

    def open_channel(self, stream_id: int) -> Stream:
        """Return a new stream for the channel `stream_id`."""
        self.streams[stream_id] = Stream(self, stream_id)
        return self.streams[stream_id]

    async def dispatch_input(self, data: bytes) -> bool:
        for message in filter(None, self._websocket.decode_messages(data)):
            if self._has_half_close and message[0] == _HALF_CLOSE_CHANNEL:
                self._handle_half_close(message)
            elif stream := self.streams.get(message[0] - ord("0") * self._is_base64):
                payload = memoryview(message)[1:]
                stream.feed_data(self._decode_base64(payload) if self._is_base64 else payload)
                if payload and not self._has_half_close:
                    self.input_grace = END_OF_INPUT_GRACE_SECONDS
        return not self._websocket.has_received_close

    def send_data(self, stream_id: int, data: BytesLike) -> None:
        if self._is_base64:
            encoded = binascii.b2a_base64(data, newline=False)
            self._websocket.send_message(bytes([ord("0") + stream_id]), encoded, text=True)
        else:
            self._websocket.send_message(bytes([stream_id]), data)

    def send_eof(self, stream: Stream) -> None:
        # The protocol cannot signal this to the client, which would never close its own side.
        stream.feed_eof()

    def send_keepalive(self) -> None:
        self._websocket.send_pong()

    def send_close(self) -> None:
        self._websocket.close()

    def _handle_half_close(self, message: bytes) -> None:
        if len(message) != 2:
            raise self._close_with_error(
                f"a half-close message has {len(message)} bytes; expected 2"
            )
        if stream := self.streams.get(message[1]):
            stream.feed_eof()

    def _decode_base64(self, payload: memoryview) -> bytes:
        try:
            return binascii.a2b_base64(payload)
        except binascii.Error as error:
            raise self._close_with_error(f"a message is not base64: {error}") from error

    def _close_with_error(self, message: str) -> ProtocolError:
        self._websocket.close(CloseCode.PROTOCOL_ERROR)
        return ProtocolError(message)


class TunnelMultiplexer(SpdyMultiplexer):
    """SPDY tunnelled in binary WebSocket messages, whose boundaries are not significant."""

    def __init__(self, connection: TcpConnection) -> None:
        super().__init__(connection)
        self._websocket = _WebSocket(connection)

    async def dispatch_input(self, data: bytes) -> bool:
        for message in self._websocket.decode_messages(data):
            for start in range(0, len(message), _DISPATCH_QUOTA_BYTES):
                if start:  # one message can hold a million frames
                    await asyncio.sleep(0)
                    await self._wait_for_capacity()
                if not await super().dispatch_input(message[start : start + _DISPATCH_QUOTA_BYTES]):
                    return False
        return not self._websocket.has_received_close

    def send_close(self) -> None:
        super().send_close()
        self._websocket.close()

    def _write_frames(self, *parts: BytesLike) -> None:
        self._websocket.send_message(*parts)
