"""Fuzz targets: for each parser, an invariant that holds for any input, and seed inputs."""

import tarfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from cri_shim.archive import tar
from cri_shim.errors import InvalidRequest
from cri_shim.keeper import container_log
from cri_shim.registry.auth import parse_challenges
from cri_shim.registry.errors import FetchError
from cri_shim.registry.reference import Reference
from cri_shim.server.containerd.filters import FilterSet
from cri_shim.streaming import spdy_frames as spdy
from cri_shim.streaming.remote_command import TerminalSizeDecoder
from cri_shim.streaming.tcp_connection import ProtocolError
from tests.fuzz import lazy_targets, nri_targets
from tests.unit.registry.raw_server import open_raw_response


class FuzzTarget(NamedTuple):
    """`check` raises if the parser violates its invariant. `seeds` are valid inputs."""

    check: Callable[[bytes], None]
    seeds: list[bytes]


def split_chunks(data: bytes, size: int) -> Iterator[bytes]:
    """Yield `data` in chunks of `size` bytes."""
    return (data[offset : offset + size] for offset in range(0, len(data), size))


def check_containerd_filter(data: bytes) -> None:
    """A filter is accepted or raises InvalidRequest."""
    with suppress(InvalidRequest), warnings.catch_warnings(action="ignore"):
        FilterSet([data.decode(errors="replace")])


def check_spdy_frames(data: bytes) -> None:
    """The control frames and payload decoded from `data` do not depend on the chunk size."""

    def decode_in_chunks(size: int) -> tuple[list[spdy.ControlFrame], bytes]:
        decoder = spdy.FrameDecoder()
        control_frames = []
        payload = b""
        with suppress(ProtocolError):
            for frame in (
                decoded
                for chunk in split_chunks(data, size)
                for decoded in decoder.decode_frames(chunk)
            ):
                if isinstance(frame, spdy.ControlFrame):
                    control_frames.append(frame)
                else:
                    payload += frame[1]
        return control_frames, payload

    assert decode_in_chunks(7) == decode_in_chunks(len(data) + 1)


def check_terminal_sizes(data: bytes) -> None:
    """Each dimension decoded from `data` is a positive 16-bit integer."""
    decoder = TerminalSizeDecoder()
    with suppress(ProtocolError):
        for chunk in split_chunks(data, 50):
            assert all(
                0 < dimension < 1 << 16 for dimension in decoder.decode_latest_size(chunk) or ()
            )


def check_reference(data: bytes) -> None:
    """A reference that is accepted is safe in a URL, and its full form names the same image."""
    try:
        parsed = Reference.parse(data.decode(errors="replace"))
    except InvalidRequest:
        return
    assert Reference.parse(str(parsed)) == parsed
    assert str(parsed).isascii()
    assert not set(str(parsed)) & set("?#%\\ \t\r\n\0")
    assert ".." not in str(parsed).split("/")


def check_auth_challenge(data: bytes) -> None:
    """Parsing the header `data` raises nothing, and returns lower-case schemes."""
    for scheme in parse_challenges(data.decode("latin-1")):
        assert scheme == scheme.lower()


def check_http_response(data: bytes) -> None:
    """The response `data` is rejected, or has a final status and respects Content-Length."""
    with suppress(FetchError), open_raw_response(data) as response:
        assert response.status >= 200
        body = b"".join(response.read_chunks(7))
        assert response.content_length is None or len(body) <= response.content_length


def check_tar_archive(data: bytes) -> None:
    """The archive `data` is rejected, or each entry's extents are within its size."""
    with suppress(FetchError):
        for entry in tar.TarReader(split_chunks(_fix_header_checksums(data), 700)):
            assert entry.size >= 0
            assert all(
                0 <= offset <= offset + length <= entry.size
                for offset, length in entry.extents or ()
            )


def check_log_format(data: bytes) -> None:
    """The log records of `data` are bounded and lossless. Each `~` expands to a long string."""
    written = data.replace(b"~", b"x" * (container_log.MAX_RECORD_BYTES // 4), 20)
    formatter = container_log.CriLogFormatter("stdout")
    size = 1000 + 97 * len(data)
    log = b"".join(
        formatter.format_chunk(chunk, b"T") for chunk in split_chunks(written, size)
    ) + formatter.flush_partial_line(b"T")
    records = [line.split(b" ", 3)[2:] for line in log.split(b"\n")[:-1]]
    assert all(len(text) <= container_log.MAX_RECORD_BYTES for _, text in records)
    assert b"".join(text + b"\n" * (tag == b"F") for tag, text in records) == written


def _fix_header_checksums(data: bytes) -> bytes:
    """Recompute the checksums in `data`, so that mutated headers pass the checksum test."""
    blocks = []
    for block in split_chunks(data, 512):
        if block[257:262] == b"ustar":
            checksum = sum(block[:148] + b" " * 8 + block[156:])
            block = block[:148] + b"%06o\0 " % checksum + block[156:]
        blocks.append(block)
    return b"".join(blocks)


def _build_archive(tar_format: int, entry_type: bytes = tarfile.REGTYPE, **pax: str) -> bytes:
    data = b"1\n0\n4\n".ljust(516, b"\0")
    info = tarfile.TarInfo("long/" * 22)
    info.size = len(data)
    info.type = entry_type
    info.pax_headers = pax
    return info.tobuf(tar_format) + data.ljust(1024, b"\0")


def _build_sparse_archive(**fields: str) -> bytes:
    return _build_archive(
        tarfile.PAX_FORMAT, **{f"GNU.sparse.{key}": value for key, value in fields.items()}
    )


_SYN_STREAM_FRAME = spdy.FrameEncoder().encode_frame(
    spdy.FrameType.SYN_STREAM, 1, {"streamtype": "stdin"}
)
TARGETS = {
    "spdy": FuzzTarget(
        check_spdy_frames,
        [
            _SYN_STREAM_FRAME
            + spdy.encode_data_header(1, 2)
            + b"hi"
            + spdy.encode_control_frame(spdy.FrameType.PING, 1)
        ],
    ),
    "filter": FuzzTarget(check_containerd_filter, [rb'labels."a\u00e9"==b,id,name~=/^a\/+/']),
    "sizes": FuzzTarget(check_terminal_sizes, [b'{"Width":80,"Height":24}\n']),
    "reference": FuzzTarget(
        check_reference, [b"busybox", b"[::1]:5000/a/b-c:1.0@sha256:" + b"a" * 64]
    ),
    "challenge": FuzzTarget(
        check_auth_challenge, [b'Basic realm="a \\"b", Bearer realm="https://t",scope=s']
    ),
    "http": FuzzTarget(
        check_http_response,
        [
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi",
            b"HTTP/1.1 206 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nA: b\r\n\r\n",
        ],
    ),
    "tar": FuzzTarget(
        check_tar_archive,
        [
            _build_archive(tarfile.GNU_FORMAT),
            _build_archive(tarfile.GNU_FORMAT, tarfile.GNUTYPE_SPARSE),
            _build_archive(
                tarfile.PAX_FORMAT, mtime="1.5", uid="7", **{"SCHILY.xattr.user.a": "b"}
            ),
            _build_sparse_archive(major="1", minor="0", realsize="9", name="a"),
            _build_sparse_archive(map="0,516", size="600"),
        ],
    ),
    "nri-frames": FuzzTarget(nri_targets.check_nri_frames, nri_targets.FRAME_SEEDS),
    "nri-response": FuzzTarget(nri_targets.check_nri_response, nri_targets.RESPONSE_SEEDS),
    "toc": FuzzTarget(lazy_targets.check_toc, lazy_targets.TOC_SEEDS),
    "erofs": FuzzTarget(lazy_targets.check_erofs_image, lazy_targets.EROFS_SEEDS),
    "prefetch": FuzzTarget(lazy_targets.check_prefetch_list, lazy_targets.PREFETCH_LIST_SEEDS),
    "log": FuzzTarget(check_log_format, [b"a\n\n~~~~\n~~~~~b"]),
}
