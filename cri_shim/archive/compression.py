"""Decompression of layer blobs. The content selects the format, as media types are often wrong."""

import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple, Protocol, cast
lazy import bz2
lazy import lzma
lazy from compression import zstd

lazy from isal import igzip_lib

from cri_shim.registry.errors import FetchError

MAX_WINDOW_LOG = 27
"""The log2 of the largest zstd window or xz dictionary (128 MiB), which bounds memory."""
_MAGIC_BYTES = 10
_GZIP_FIXED_HEADER_BYTES = 10
_MAX_GZIP_HEADER_BYTES = 128 << 10  # Go accepts 64 KiB of extra data, and two 512-byte strings.
_GZIP_FHCRC = 2
_GZIP_FEXTRA = 4
_GZIP_FNAME = 8
_GZIP_FCOMMENT = 16
# The first block's magic is included, because a tar archive's first path may start with "BZh".
_BZIP2_MAGIC = rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"
_ZSTD_MAGIC = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"  # a frame, or a skippable frame


class Decompressor(Protocol):
    """The incremental decompressor of one gzip member, zstd frame, or xz or bzip2 stream."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes:
        """Consume `data`, and return at most `max_length` decompressed bytes."""


class _Codec(NamedTuple):
    name: str
    create_decompressor: Callable[[], Decompressor]
    error_type: type[Exception]
    padding: bytes = b""
    """The byte that may be repeated between streams."""


def decompress_chunks(chunks: Iterator[bytes], max_chunk_bytes: int) -> Iterator[bytes]:
    """Decompress `chunks` into chunks of at most `max_chunk_bytes`.

    Data that is not gzip, zstd, xz or bzip2 passes through. Raises `FetchError` if it is corrupt.
    """
    prefix = b""
    while len(prefix) < _MAGIC_BYTES and (chunk := next(chunks, None)) is not None:
        prefix += chunk
    chunks = chain([prefix], chunks)
    codec = _detect_codec(prefix)
    yield from _decompress_streams(chunks, max_chunk_bytes, codec) if codec else chunks


def detect_compression(prefix: bytes) -> str:
    """Return the compression format of the data that starts with `prefix`, or ""."""
    codec = _detect_codec(prefix)
    return codec.name if codec else ""


def _detect_codec(prefix: bytes) -> _Codec | None:
    if prefix.startswith(b"\x1f\x8b\x08"):
        error_type = cast("type[Exception]", igzip_lib.IsalError)  # its stub declares an instance
        return _Codec(
            "gzip", lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP), error_type
        )
    if re.match(_ZSTD_MAGIC, prefix):
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG}
        return _Codec("zstd", lambda: zstd.ZstdDecompressor(options=options), zstd.ZstdError)
    if prefix.startswith(b"\xfd7zXZ\0"):
        memory_limit = (1 << MAX_WINDOW_LOG) + (1 << 20)
        return _Codec(
            "xz", lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, memory_limit), lzma.LZMAError, b"\0"
        )
    if re.match(_BZIP2_MAGIC, prefix):
        return _Codec("bzip2", bz2.BZ2Decompressor, OSError)
    return None


def _decompress_streams(
    chunks: Iterator[bytes], max_chunk_bytes: int, codec: _Codec
) -> Iterator[bytes]:
    """Decompress every concatenated stream, to the end of `chunks`."""
    decompressor = None
    for data in chunks:
        while data or (decompressor and not decompressor.needs_input):
            if not decompressor:
                if not (data := data.lstrip(codec.padding)):
                    break
                if codec.name == "gzip":
                    data = _complete_gzip_header(data, chunks)
                decompressor = codec.create_decompressor()
            try:
                output = decompressor.decompress(data, max_chunk_bytes)
            except codec.error_type as error:
                raise FetchError("corrupt", f"invalid {codec.name} data: {error}") from None
            data = b""
            if output:
                yield output
            if decompressor.eof:
                data = decompressor.unused_data
                decompressor = None
    if decompressor:
        raise FetchError("corrupt", f"the {codec.name} data is truncated")


def _complete_gzip_header(data: bytes, chunks: Iterator[bytes]) -> bytes:
    """Extend `data` from `chunks` until it has a member's whole header.

    ISA-L loses a header's flags between calls: https://github.com/intel/isa-l/issues/224.
    """
    while not _has_gzip_header(data) and (chunk := next(chunks, None)) is not None:
        if len(data) > _MAX_GZIP_HEADER_BYTES:
            raise FetchError(
                "corrupt", f"invalid gzip data: a header exceeds {_MAX_GZIP_HEADER_BYTES} bytes"
            )
        data += chunk
    return data


def _has_gzip_header(data: bytes) -> bool:
    """Return whether `data` includes every optional field that its flags announce (RFC 1952)."""
    if len(data) < (end := _GZIP_FIXED_HEADER_BYTES):
        return False
    flags = data[3]
    if flags & _GZIP_FEXTRA:
        end += 2 + int.from_bytes(data[end : end + 2], "little")
    for string_flag in (_GZIP_FNAME, _GZIP_FCOMMENT):
        if flags & string_flag and not (end := data.find(0, end) + 1):
            return False
    return len(data) >= end + (2 if flags & _GZIP_FHCRC else 0)
