"""The client's side of SPDY/3.1 framing.

It shares no code with cri_shim.streaming, so that an error in the server's framing fails a test.
"""

import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

# Control frame types. DATA is not on the wire, where a data frame has no type field.
DATA = 0
SYN_STREAM = 1
SYN_REPLY = 2
RST_STREAM = 3
PING = 6
GOAWAY = 7

FLAG_FIN = 0x01
STATUS_CANCEL = 5

_CONTROL_BIT = 1 << 31
_VERSION = 3
_FRAME_HEADER = struct.Struct("!II")
# The preset zlib dictionary of section 2.6.10.1 of the protocol. Its Adler-32 is 0xe3c6a7c2.
_DICTIONARY = Path(__file__).with_name("spdy_dictionary.bin").read_bytes()


class SpdyFrame(NamedTuple):
    """A control frame, or the part of a data frame that one read returned."""

    frame_type: int
    stream_id: int
    """For PING, the ping's id."""
    payload: bytes | memoryview
    is_final: bool


class SpdyCodec:
    """The framing and header compression state of one connection."""

    def __init__(self) -> None:
        self._compressor = zlib.compressobj(zdict=_DICTIONARY)
        self._decompressor = zlib.decompressobj(zdict=_DICTIONARY)
        self._unparsed = b""
        # The data frame that is being received.
        self._data_stream_id = 0
        self._data_has_fin = False
        self._remaining_bytes = 0

    def encode_syn_stream(self, stream_id: int, headers: Mapping[str, str]) -> bytes:
        """Return the frame that opens `stream_id` with `headers`. Send these in encoding order."""
        block = len(headers).to_bytes(4)
        for header in headers.items():
            block += b"".join(len(field).to_bytes(4) + field for field in map(str.encode, header))
        compressed = self._compressor.compress(block) + self._compressor.flush(zlib.Z_SYNC_FLUSH)
        # The associated stream id, the priority and the credential slot are zero.
        return encode_control_frame(
            SYN_STREAM, struct.pack("!IIBB", stream_id, 0, 0, 0) + compressed
        )

    def decode_frames(self, data: bytes) -> Iterator[SpdyFrame]:
        """Yield the frames in `data`, the next bytes received. Raise ValueError if malformed."""
        view = memoryview(self._unparsed + data)
        offset = 0
        while True:
            if self._remaining_bytes:
                payload = view[offset : offset + self._remaining_bytes]
                if not payload:
                    break
                offset += len(payload)
                self._remaining_bytes -= len(payload)
                is_final = self._data_has_fin and not self._remaining_bytes
                yield SpdyFrame(DATA, self._data_stream_id, payload, is_final)
            body_offset = offset + _FRAME_HEADER.size
            if body_offset > len(view):
                break
            first_word, flags_and_length = _FRAME_HEADER.unpack_from(view, offset)
            has_fin = bool(flags_and_length >> 24 & FLAG_FIN)
            length = flags_and_length & 0xFFFFFF
            if not first_word & _CONTROL_BIT:
                offset = body_offset
                self._data_stream_id = first_word
                self._data_has_fin = has_fin
                self._remaining_bytes = length
                if not length:
                    yield SpdyFrame(DATA, first_word, b"", has_fin)
            elif body_offset + length <= len(view):
                offset = body_offset + length
                yield self._decode_control_frame(first_word, view[body_offset:offset], has_fin)
            else:
                break
        self._unparsed = bytes(view[offset:])

    def _decode_control_frame(self, first_word: int, body: memoryview, has_fin: bool) -> SpdyFrame:
        version, frame_type = divmod(first_word - _CONTROL_BIT, 1 << 16)
        if version != _VERSION:
            raise ValueError(f"control frame has SPDY version {version}; expected {_VERSION}")
        payload = bytes(body[4:])
        if frame_type == SYN_REPLY:
            payload = self._decompressor.decompress(payload)
            _validate_header_block(payload)
        return SpdyFrame(frame_type, int.from_bytes(body[:4]), payload, has_fin)


def encode_control_frame(frame_type: int, body: bytes) -> bytes:
    """Return a control frame of `frame_type` with `body` and no flags."""
    return _FRAME_HEADER.pack(_CONTROL_BIT | _VERSION << 16 | frame_type, len(body)) + body


def encode_data_frame(stream_id: int, payload: bytes | memoryview, flags: int = 0) -> bytes:
    """Return a data frame of `stream_id` with `payload` and `flags`."""
    return _FRAME_HEADER.pack(stream_id, flags << 24 | len(payload)) + payload


def _validate_header_block(block: bytes) -> None:
    offset = 4
    for _ in range(2 * int.from_bytes(block[:4])):
        offset += 4 + int.from_bytes(block[offset : offset + 4])
        if offset > len(block):
            break
    if offset != len(block):
        raise ValueError(f"header block has {len(block)} bytes; its fields require {offset}")
