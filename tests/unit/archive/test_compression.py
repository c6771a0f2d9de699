"""Decompression gives the same result wherever its input is split into chunks."""

import gzip
import itertools
import struct
import zlib

import pytest

from cri_shim.archive.compression import decompress_chunks
from cri_shim.registry.errors import FetchError

DATA = b"layer" * 20
FHCRC = 2
FNAME = 8
OPTIONAL_FIELDS = {4: b"\x06\0BC\x02\0ab", FNAME: b"layer.tar\0", 16: b"comment\0"}


def build_gzip_header(flags):
    header = b"\x1f\x8b\x08" + bytes([flags]) + bytes(6)
    header += b"".join(field for flag, field in OPTIONAL_FIELDS.items() if flags & flag)
    return header + (struct.pack("<H", zlib.crc32(header) & 0xFFFF) if flags & FHCRC else b"")


@pytest.mark.parametrize("flags", range(0, 32, 2))
def test_gzip_members_may_be_split_at_any_offset(flags):
    blob = (build_gzip_header(flags) + gzip.compress(DATA)[10:]) * 2
    assert gzip.decompress(blob) == DATA * 2
    splits = [[blob[:offset], blob[offset:]] for offset in range(len(blob))]
    for chunks in (*splits, [bytes([byte]) for byte in blob]):
        assert b"".join(decompress_chunks(iter(chunks), 64)) == DATA * 2


def test_endless_gzip_header_is_rejected():
    chunks = itertools.chain([build_gzip_header(FNAME)[:-1]], itertools.repeat(b"x" * 4096))
    with pytest.raises(FetchError, match="a header exceeds 131072 bytes"):
        list(decompress_chunks(chunks, 64))


def test_truncated_gzip_header_is_rejected():
    chunks = iter([gzip.compress(DATA), build_gzip_header(FNAME)[:-1]])
    with pytest.raises(FetchError, match="truncated"):
        list(decompress_chunks(chunks, 64))
