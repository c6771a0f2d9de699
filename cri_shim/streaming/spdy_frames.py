"""SPDY/3.1 framing, without I/O."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from cri_shim.streaming.tcp_connection import ProtocolError

MAX_HEADER_BYTES = 16 << 10  # for a control frame, and for its headers once inflated

_CONTROL_VERSION = 0x8003  # with the bit that marks a control frame
_FLAG_FIN = 1
_ID_MASK = 0x7FFFFFFF
_FRAME_HEADER = struct.Struct("!II")
_WORD = struct.Struct("!I")

# The preset dictionary of header compression, as the protocol's section 2.6.10.1 fixes it.
_DICTIONARY_WORDS = (
    "options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,accept-language,"
    "accept-ranges,age,allow,authorization,cache-control,connection,content-base,"
    "content-encoding,content-language,content-length,content-location,content-md5,"
    "content-range,content-type,date,etag,expect,expires,from,host,if-match,if-modified-since,"
    "if-none-match,if-range,if-unmodified-since,last-modified,location,max-forwards,pragma,"
    "proxy-authenticate,proxy-authorization,range,referer,retry-after,server,te,trailer,"
    "transfer-encoding,upgrade,user-agent,vary,via,warning,www-authenticate,method,get,status,"
    "200 OK,version,HTTP/1.1,url,public,set-cookie,keep-alive,origin"
)
_DICTIONARY_TAIL = (
    b"1001012012022052063003023033043053063074024054064074084094104114124134144154164175025045"
    b"05203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request"
    b"401 Unauthorized403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented"
    b"503 Service UnavailableJan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 "
    b"Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,"
    b"application/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age="
    b"gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0."
)


def _encode_string(text: str) -> bytes:
    return _WORD.pack(len(text)) + text.encode("latin-1")


HEADER_DICTIONARY = b"".join(map(_encode_string, _DICTIONARY_WORDS.split(","))) + _DICTIONARY_TAIL


class FrameType(IntEnum):
    """The types of control frame that Kubernetes uses."""

    SYN_STREAM = 1
    SYN_REPLY = 2
    RST_STREAM = 3
    PING = 6
    GOAWAY = 7
    HEADERS = 8


_HEADERS_OFFSET: dict[int, int] = {
    FrameType.SYN_STREAM: 10,
    FrameType.SYN_REPLY: 4,
    FrameType.HEADERS: 4,
}
_FRAME_TYPES = frozenset(FrameType)


class DataChunk(NamedTuple):
    """The received part of a data frame. A frame can have 16 MiB, and is never buffered whole."""

    stream_id: int
    data: memoryview
    is_final: bool


class ControlFrame(NamedTuple):
    """A decoded control frame."""

    frame_type: FrameType
    stream_or_ping_id: int
    is_final: bool
    headers: dict[str, str]


class FrameDecoder:
    """An incremental decoder for one direction of a connection."""

    def __init__(self) -> None:
        self._inflater = zlib.decompressobj(zdict=HEADER_DICTIONARY)
        self._buffer = b""
        self._stream_id = 0  # of the incomplete data frame
        self._is_final = False
        self._remaining_bytes = 0

    def decode_frames(self, data: bytes) -> Iterator[DataChunk | ControlFrame]:
        """Yield the control frames and data chunks that `data` completes. Raise ProtocolError."""
        view = memoryview(self._buffer + data)
        while True:
            if self._remaining_bytes and view:
                chunk = view[: self._remaining_bytes]
                view = view[self._remaining_bytes :]
                self._remaining_bytes -= len(chunk)
                yield DataChunk(
                    self._stream_id, chunk, self._is_final and not self._remaining_bytes
                )
            if len(view) < _FRAME_HEADER.size:
                break
            first_word, second_word = _FRAME_HEADER.unpack_from(view)
            is_final = bool(second_word >> 24 & _FLAG_FIN)
            length = second_word & 0xFFFFFF
            if first_word <= _ID_MASK:
                self._stream_id = first_word
                self._is_final = is_final
                self._remaining_bytes = length
                view = view[_FRAME_HEADER.size :]
                if not length:
                    yield DataChunk(first_word, view[:0], is_final)
                continue
            end = _FRAME_HEADER.size + _validate_control_length(first_word >> 16, length)
            if len(view) < end:
                break
            body = view[_FRAME_HEADER.size : end]
            view = view[end:]
            # Kubernetes uses neither settings nor flow control, and other types must be skipped.
            if first_word & 0xFFFF in _FRAME_TYPES:
                yield self._decode_control_frame(FrameType(first_word & 0xFFFF), is_final, body)
        self._buffer = bytes(view)

    def _decode_control_frame(
        self, frame_type: FrameType, is_final: bool, body: memoryview
    ) -> ControlFrame:
        try:
            (frame_id,) = _WORD.unpack_from(body)
            headers = (
                self._decode_headers(body[_HEADERS_OFFSET[frame_type] :])
                if frame_type in _HEADERS_OFFSET
                else {}
            )
        except (struct.error, zlib.error) as error:
            raise ProtocolError(f"malformed SPDY {frame_type.name} frame: {error}") from error
        return ControlFrame(
            frame_type,
            frame_id if frame_type is FrameType.PING else frame_id & _ID_MASK,
            is_final,
            headers,
        )

    def _decode_headers(self, compressed: memoryview) -> dict[str, str]:
        block = self._inflater.decompress(compressed, MAX_HEADER_BYTES + 1)
        if len(block) > MAX_HEADER_BYTES:
            raise ProtocolError(f"SPDY headers are longer than {MAX_HEADER_BYTES} bytes")
        if self._inflater.eof:
            raise ProtocolError("SPDY header compression has ended")
        (header_count,) = _WORD.unpack_from(block)
        strings = []
        offset = _WORD.size
        for _ in range(2 * header_count):
            (length,) = _WORD.unpack_from(block, offset)
            (text,) = struct.unpack_from(f"{length}s", block, offset + _WORD.size)
            strings.append(text.decode("latin-1"))
            offset += _WORD.size + length
        return dict(zip(map(str.lower, strings[::2]), strings[1::2], strict=True))


class FrameEncoder:
    """Encodes frames with headers. They share a compressor, so they must be sent in order."""

    def __init__(self) -> None:
        # The smallest window that holds the dictionary: the defaults take 256 KiB a connection.
        self._deflater = zlib.compressobj(wbits=11, memLevel=1, zdict=HEADER_DICTIONARY)

    def encode_frame(
        self, frame_type: FrameType, stream_id: int, headers: Mapping[str, str]
    ) -> bytes:
        """Return a frame of `frame_type` for `stream_id` with `headers`."""
        strings = (_encode_string(text) for pair in headers.items() for text in pair)
        block = self._deflater.compress(_WORD.pack(len(headers)) + b"".join(strings))
        block += self._deflater.flush(zlib.Z_SYNC_FLUSH)
        return _pack_control_frame(
            frame_type, _WORD.pack(stream_id).ljust(_HEADERS_OFFSET[frame_type], b"\0") + block
        )


def encode_data_header(stream_id: int, length: int, *, is_final: bool = False) -> bytes:
    """Return the header of a data frame of `length` bytes for `stream_id`."""
    return _FRAME_HEADER.pack(stream_id, is_final << 24 | length)


def encode_control_frame(frame_type: FrameType, *words: int) -> bytes:
    """Return a frame of `frame_type` without headers, whose body is the 32-bit `words`."""
    return _pack_control_frame(frame_type, b"".join(map(_WORD.pack, words)))


def _pack_control_frame(frame_type: FrameType, body: bytes) -> bytes:
    return _FRAME_HEADER.pack(_CONTROL_VERSION << 16 | frame_type, len(body)) + body


def _validate_control_length(version: int, length: int) -> int:
    if version != _CONTROL_VERSION:
        raise ProtocolError(f"a frame has SPDY version {version & 0x7FFF}, not 3")
    if length > MAX_HEADER_BYTES:
        raise ProtocolError(f"a SPDY control frame is longer than {MAX_HEADER_BYTES} bytes")
    return length
