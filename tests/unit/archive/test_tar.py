"""`TarReader` interprets headers as Go's `archive/tar` does."""

import io
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cri_shim.archive import tar
from cri_shim.registry.errors import FetchError
from tests.integration.archive.tar_builder import (
    GNU_MAGIC,
    build_member,
    build_pax_header,
)

deterministic = settings(deadline=None, derandomize=True, database=None)
tar_formats = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
file_lists = st.lists(
    st.tuples(
        st.text("aé /\n=", max_size=300).map(lambda name: name + "x"),
        st.integers(0, 2**32 - 2),
        st.integers(-(2**34), 2**34),
        st.binary(max_size=1500),
    ),
    max_size=4,
)


def read_archive(data, chunk_bytes=999):
    offsets = range(0, len(data), chunk_bytes)
    reader = tar.TarReader(data[offset : offset + chunk_bytes] for offset in offsets)
    files = []
    for entry in reader:
        contents = b""
        while entry.entry_type == tar.FILE and entry.extents is None and len(contents) < entry.size:
            contents += reader.read_chunk(entry.size - len(contents))
        files.append((entry.path.decode(errors="replace"), entry.uid, entry.mtime_ns, contents))
    return files


def write_archive(files, tar_format):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=tar_format) as archive:
        for name, uid, mtime, contents in files:
            info = tarfile.TarInfo(name)
            info.uid = uid
            info.mtime = mtime
            info.size = len(contents)
            archive.addfile(info, io.BytesIO(contents))
    return data.getvalue()


@deterministic
@given(file_lists, tar_formats, st.integers(1, 2000))
def test_reader_agrees_with_tarfile(files, tar_format, chunk_bytes):
    expected = [(name, uid, mtime * 10**9, data) for name, uid, mtime, data in files]
    assert read_archive(write_archive(files, tar_format), chunk_bytes) == expected


@deterministic
@given(file_lists, tar_formats, st.integers(0, 511), st.integers(1, 255))
def test_corrupt_header_is_rejected(files, tar_format, offset, xor_mask):
    data = bytearray(write_archive([("first", 0, 0, b""), *files], tar_format))
    data[offset + 8 if 148 <= offset < 156 else offset] ^= xor_mask  # not the checksum's padding
    with pytest.raises(FetchError):
        read_archive(bytes(data))


HEADER_CASES = {
    "signed checksum": (build_member("é", is_checksum_signed=True), "é"),
    "octal field with text after a NUL": (build_member("a", uid=b"0\0 junk"), "a"),
    "V7 ignores the prefix": (build_member("a", magic=b"", prefix=b"p"), "a"),
    "star has a shorter prefix": (
        build_member("a", prefix=b"p" * 131 + b"0" * 24, trailer=b"tar\0"),
        "p" * 131 + "/a",
    ),
    "GNU times are no prefix": (build_member("a", magic=GNU_MAGIC, prefix=b"1" * 24), "a"),
    "GNU prefix of old Go": (build_member("a", magic=GNU_MAGIC, prefix=b"usr"), "usr/a"),
    "later PAX header replaces the earlier": (
        build_pax_header({"path": "b"}) + build_pax_header({"uname": "u"}) + build_member("a"),
        "a",
    ),
    "GNU long name overrides PAX": (
        build_member("", b"L", b"long\0") + build_pax_header({"path": "b"}) + build_member("a"),
        "long",
    ),
    "unknown sparse version is a regular file": (
        build_pax_header({"GNU.sparse.major": "2", "GNU.sparse.name": "b"}) + build_member("a"),
        "a",
    ),
    "legacy directory has no data": (build_member("a/", b"\0", size=512), "a/"),
    "symlink ignores a negative size": (build_member("a", b"2", link="b", size=-1), "a"),
}


@pytest.mark.parametrize("case", HEADER_CASES)
def test_header_is_read_as_in_go(case):
    data, expected_path = HEADER_CASES[case]
    files = read_archive(data + build_member("next"))
    assert [path for path, *_ in files] == [expected_path, "next"]
