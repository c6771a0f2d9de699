import struct
import zlib
from itertools import pairwise

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from cri_shim.streaming import spdy_frames as frames
from cri_shim.streaming.remote_command import TerminalSizeDecoder
from cri_shim.streaming.spdy_frames import (
    ControlFrame,
    DataChunk,
    FrameDecoder,
    FrameEncoder,
    FrameType,
)
from cri_shim.streaming.tcp_connection import ProtocolError

no_deadline = settings(deadline=None, database=None)
ids = st.integers(1, 2**31 - 1)
headers = st.dictionaries(
    st.text("abc-", min_size=1, max_size=9), st.text(st.characters(max_codepoint=255), max_size=9)
)
any_frame = st.one_of(
    st.tuples(ids, st.binary(max_size=300), st.booleans()),
    st.builds(
        ControlFrame,
        st.sampled_from([FrameType.SYN_STREAM, FrameType.HEADERS]),
        ids,
        st.just(False),
        headers,
    ),
    st.builds(
        ControlFrame,
        st.just(FrameType.PING),
        st.integers(0, 2**32 - 1),
        st.just(False),
        st.just({}),
    ),
)
split_positions = st.lists(st.integers(0, 2000), max_size=40)


def split_data(data, positions):
    offsets = sorted({0, len(data), *(position % (len(data) + 1) for position in positions)})
    return [data[start:end] for start, end in pairwise(offsets)]


def encode_frames(sent):
    encoder = FrameEncoder()
    for frame in sent:
        if not isinstance(frame, ControlFrame):
            stream_id, data, is_final = frame
            yield frames.encode_data_header(stream_id, len(data), is_final=is_final) + data
        elif frame.frame_type is FrameType.PING:
            yield frames.encode_control_frame(FrameType.PING, frame.stream_or_ping_id)
        else:
            yield encoder.encode_frame(frame.frame_type, frame.stream_or_ping_id, frame.headers)


def normalize_frames(received):
    """Yield data byte by byte, so that the result does not depend on chunk boundaries."""
    for frame in received:
        if isinstance(frame, ControlFrame):
            yield frame
        else:
            stream_id, data, is_final = frame
            yield from ((stream_id, byte) for byte in data)
            yield from [(stream_id, "fin")] * is_final


def decode_chunks(chunks):
    decoder = FrameDecoder()
    return [frame for chunk in chunks for frame in decoder.decode_frames(chunk)]


def build_syn_stream(block):
    deflater = zlib.compressobj(zdict=frames.HEADER_DICTIONARY)
    body = (
        struct.pack("!IIH", 1, 0, 0) + deflater.compress(block) + deflater.flush(zlib.Z_SYNC_FLUSH)
    )
    return struct.pack("!HHI", 0x8003, 1, len(body)) + body


def test_the_header_dictionary_has_the_specified_checksum():
    assert (len(frames.HEADER_DICTIONARY), zlib.adler32(frames.HEADER_DICTIONARY)) == (
        1423,
        0xE3C6A7C2,
    )


@seed(1)
@no_deadline
@given(st.lists(any_frame, max_size=12), split_positions)
def test_frames_round_trip_under_any_split(sent, positions):
    data = b"".join(encode_frames(sent))
    assert list(normalize_frames(decode_chunks(split_data(data, positions)))) == list(
        normalize_frames(sent)
    )
    assert list(normalize_frames(decode_chunks(split_data(data, range(len(data)))))) == list(
        normalize_frames(sent)
    )


@seed(2)
@no_deadline
@given(
    st.lists(any_frame, min_size=1, max_size=6),
    st.integers(0),
    st.binary(min_size=1),
    split_positions,
)
def test_corrupt_input_has_the_same_result_under_any_split(sent, offset, invalid_data, positions):
    def get_result(chunks):
        try:
            return list(normalize_frames(decode_chunks(chunks)))
        except ProtocolError as error:
            return str(error)

    data = bytearray(b"".join(encode_frames(sent)))
    data[offset % len(data) : offset % len(data) + len(invalid_data)] = invalid_data
    assert get_result(split_data(bytes(data), positions)) == get_result([bytes(data)])


def test_a_large_data_frame_is_decoded_incrementally():
    (chunk,) = decode_chunks([frames.encode_data_header(5, 0xFFFFFF, is_final=True) + b"abc"])
    assert chunk == DataChunk(5, b"abc", False)


def test_settings_and_window_updates_are_skipped():
    skipped = b"".join(
        struct.pack("!HHI", 0x8003, frame_type, 8) + bytes(8) for frame_type in (4, 9, 99)
    )
    assert decode_chunks([skipped + frames.encode_control_frame(FrameType.PING, 7)]) == [
        ControlFrame(FrameType.PING, 7, False, {})
    ]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (struct.pack("!HHI", 0x8002, 6, 4), "version 2"),
        (struct.pack("!HHI", 0x8003, 1, 0xFFFFFF), "control frame is longer"),
        (struct.pack("!HHI", 0x8003, 6, 0), "malformed SPDY PING"),
        (struct.pack("!HHI", 0x8003, 1, 14) + b"\x01" * 14, "malformed SPDY SYN_STREAM"),
        (build_syn_stream(bytes(10_000_000)), "headers are longer"),
        (build_syn_stream(b"\xff\xff\xff\xff"), "malformed"),
        (build_syn_stream(b"\0\0\0\1\xff\xff\xff\xffa"), "malformed"),
    ],
    ids=["version", "length", "empty", "not zlib", "bomb", "count", "name length"],
)
def test_invalid_frames_raise_a_specific_error(data, expected_message):
    with pytest.raises(ProtocolError, match=expected_message):
        decode_chunks([data])


@seed(3)
@no_deadline
@given(
    st.lists(st.tuples(st.integers(1, 65535), st.integers(1, 65535)), min_size=1), split_positions
)
def test_the_last_terminal_size_is_decoded_under_any_split(sizes, positions):
    data = b"".join(b'{"Width":%d,"Height":%d}\n' % size for size in sizes)
    decoded_sizes = list(
        filter(None, map(TerminalSizeDecoder().decode_latest_size, split_data(data, positions)))
    )
    assert decoded_sizes[-1] == sizes[-1]
    assert set(decoded_sizes) <= set(sizes)


def test_unusable_terminal_sizes_are_skipped():
    sizes = TerminalSizeDecoder()
    for invalid_data in (b'{"Width":null}', b'{"Width":70000,"Height":1}', b"{}", b"\xff}"):
        assert sizes.decode_latest_size(invalid_data) is None
    assert sizes.decode_latest_size(b'{"height": 2, "width": 3}') == (3, 2)
    with pytest.raises(ProtocolError):
        sizes.decode_latest_size(b"{" * 2000)
