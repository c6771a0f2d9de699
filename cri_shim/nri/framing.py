"""NRI's multiplexed frames, and the ttrpc messages in them. It performs no I/O."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

PLUGIN_CHANNEL = 1
"""The channel on which the runtime calls the plugin."""
RUNTIME_CHANNEL = 2
"""The channel on which the plugin calls the runtime."""
REQUEST_TYPE = 1
RESPONSE_TYPE = 2
MAX_BODY_BYTES = 4 << 20

_FRAME_HEADER = struct.Struct(">II")  # channel, length
_MESSAGE_HEADER = struct.Struct(">IIBB")  # length, stream id, type, flags
_MAX_FRAME_BYTES = MAX_BODY_BYTES + _MESSAGE_HEADER.size
_RECEIVED_TYPES = {PLUGIN_CHANNEL: RESPONSE_TYPE, RUNTIME_CHANNEL: REQUEST_TYPE}


class FramingError(Exception):
    """The received bytes are not a valid stream."""


class TtrpcMessage(NamedTuple):
    """A request or response. A response repeats the `stream_id` of its request."""

    message_type: int
    stream_id: int
    body: bytes


class MessageDecoder:
    """Decodes the stream from a plugin. It buffers at most one frame, and a message a channel."""

    def __init__(self) -> None:
        self._frame_buffer = bytearray()
        self._channel_buffers = {channel: bytearray() for channel in _RECEIVED_TYPES}

    def decode_messages(self, data: bytes) -> Iterator[TtrpcMessage]:
        """Yield the messages that `data` completes. Raise `FramingError`."""
        buffer = self._frame_buffer
        buffer += data
        while len(buffer) >= _FRAME_HEADER.size:
            channel, length = _FRAME_HEADER.unpack_from(buffer)
            if length > _MAX_FRAME_BYTES:
                raise FramingError(f"a frame has {length} bytes; the limit is {_MAX_FRAME_BYTES}")
            if (payload := _take_payload(buffer, _FRAME_HEADER.size, length)) is None:
                return
            if channel in self._channel_buffers:
                yield from self._decode_channel(channel, payload)

    def _decode_channel(self, channel: int, payload: bytes) -> Iterator[TtrpcMessage]:
        buffer = self._channel_buffers[channel]
        buffer += payload
        while len(buffer) >= _MESSAGE_HEADER.size:
            length, stream_id, message_type, _ = _MESSAGE_HEADER.unpack_from(buffer)
            if length > MAX_BODY_BYTES:
                raise FramingError(f"a message has {length} bytes; the limit is {MAX_BODY_BYTES}")
            if message_type != _RECEIVED_TYPES[channel]:
                raise FramingError(
                    f"a message on channel {channel} has the type {message_type};"
                    f" expected {_RECEIVED_TYPES[channel]}"
                )
            if (body := _take_payload(buffer, _MESSAGE_HEADER.size, length)) is None:
                return
            yield TtrpcMessage(message_type, stream_id, body)


def encode_message(message: TtrpcMessage) -> bytes:
    """Return the frames that carry the runtime's `message`, whose body is not empty.

    The header is one frame and the body another: a Go plugin hangs on a frame that is larger than
    its current read, and disconnects after 256 unread frames.
    """
    channel = PLUGIN_CHANNEL if message.message_type == REQUEST_TYPE else RUNTIME_CHANNEL
    header = _MESSAGE_HEADER.pack(len(message.body), message.stream_id, message.message_type, 0)
    return b"".join(
        _FRAME_HEADER.pack(channel, len(payload)) + payload for payload in (header, message.body)
    )


def _take_payload(buffer: bytearray, header_size: int, length: int) -> bytes | None:
    """Remove a header and `length` bytes from `buffer` and return those, if all have arrived."""
    end = header_size + length
    if len(buffer) < end:
        return None
    payload = bytes(buffer[header_size:end])
    del buffer[:end]
    return payload
