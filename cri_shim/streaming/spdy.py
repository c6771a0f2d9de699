"""Streams over Kubernetes' subset of SPDY/3.1: opened by the client, with no flow control."""

import asyncio

from cri_shim.streaming import spdy_frames as frames
from cri_shim.streaming.multiplexer import Multiplexer, Stream
from cri_shim.streaming.spdy_frames import ControlFrame, DataChunk, FrameType
from cri_shim.streaming.tcp_connection import BytesLike, ProtocolError, TcpConnection

MAX_STREAMS = 2048
# A stream retains only these headers, truncated. All of them could take 200 KiB for each stream.
_RETAINED_HEADERS = ("streamtype", "port", "requestid")
_MAX_HEADER_LENGTH = 256
_REFUSED_STREAM = 3
_KEEPALIVE_PING_ID = 2  # the ids of a server's pings are even
_CLOSE_PING_ID = 4


class SpdyMultiplexer(Multiplexer):
    """The server side of a SPDY connection."""

    def __init__(self, connection: TcpConnection) -> None:
        super().__init__(connection)
        self._decoder = frames.FrameDecoder()
        self._encoder = frames.FrameEncoder()
        self._accept_queue: asyncio.Queue[Stream | None] = asyncio.Queue()
        self._last_stream_id = 0
        self._is_rejecting_streams = False

    async def accept_stream(self) -> Stream | None:
        """Return the next stream that the client opens, or None if it has disconnected."""
        return await self._accept_queue.get()

    def reject_new_streams(self) -> None:
        """Close the streams that are not yet accepted, and reset any that the client opens."""
        self._is_rejecting_streams = True
        while not self._accept_queue.empty():
            if stream := self._accept_queue.get_nowait():
                stream.close()

    async def receive_until_closed(self) -> None:
        try:
            await super().receive_until_closed()
        finally:
            self._accept_queue.put_nowait(None)

    async def dispatch_input(self, data: bytes) -> bool:
        for frame in self._decoder.decode_frames(data):
            if isinstance(frame, DataChunk):
                self._deliver_data(frame.stream_id, frame.data, frame.is_final)
            elif frame.frame_type is FrameType.PING and frame.stream_or_ping_id == _CLOSE_PING_ID:
                return False
            else:
                self._handle_control_frame(frame)
        return True

    def send_data(self, stream_id: int, data: BytesLike) -> None:
        self._write_frames(frames.encode_data_header(stream_id, len(data)), data)

    def send_eof(self, stream: Stream) -> None:
        self._write_frames(frames.encode_data_header(stream.stream_id, 0, is_final=True))

    def send_keepalive(self) -> None:
        self._write_frames(frames.encode_control_frame(FrameType.PING, _KEEPALIVE_PING_ID))

    def send_close(self) -> None:
        # Closing any sooner lets a TCP reset, here or at a proxy, discard the end of the output.
        # The reply to this ping proves that the client has received it.
        self.reject_new_streams()
        self._write_frames(
            frames.encode_control_frame(FrameType.PING, _CLOSE_PING_ID),
            frames.encode_control_frame(FrameType.GOAWAY, self._last_stream_id, 0),
        )

    def _write_frames(self, *parts: BytesLike) -> None:
        self.connection.write(*parts)

    def _deliver_data(self, stream_id: int, data: BytesLike, is_final: bool) -> None:
        if stream := self.streams.get(stream_id):
            stream.feed_data(data)
            if is_final:
                stream.feed_eof()
        elif not 0 < stream_id <= self._last_stream_id:
            raise ProtocolError(f"data for SPDY stream {stream_id}, which was never opened")

    def _handle_control_frame(self, frame: ControlFrame) -> None:
        match frame.frame_type:
            case FrameType.SYN_STREAM:
                self._open_stream(frame)
            case FrameType.HEADERS:
                self._deliver_data(frame.stream_or_ping_id, b"", frame.is_final)
            case FrameType.RST_STREAM if stream := self.streams.get(frame.stream_or_ping_id):
                stream.mark_peer_closed()
            case FrameType.PING if frame.stream_or_ping_id % 2:
                self._write_frames(
                    frames.encode_control_frame(FrameType.PING, frame.stream_or_ping_id)
                )

    def _open_stream(self, frame: ControlFrame) -> None:
        stream_id = frame.stream_or_ping_id
        if stream_id <= self._last_stream_id or stream_id % 2 == 0:
            raise ProtocolError(f"SPDY stream id {stream_id} is even or out of order")
        self._last_stream_id = stream_id
        if self._is_rejecting_streams or len(self.streams) >= MAX_STREAMS:
            self._write_frames(
                frames.encode_control_frame(FrameType.RST_STREAM, stream_id, _REFUSED_STREAM)
            )
            return
        headers = {
            name: frame.headers.get(name, "")[:_MAX_HEADER_LENGTH] for name in _RETAINED_HEADERS
        }
        stream = Stream(self, stream_id, headers)
        self.streams[stream_id] = stream
        self._write_frames(self._encoder.encode_frame(FrameType.SYN_REPLY, stream_id, {}))
        self._deliver_data(stream_id, b"", frame.is_final)
        self._accept_queue.put_nowait(stream)
