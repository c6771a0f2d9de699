"""Fuzz targets for the table of contents and the EROFS writer."""

import json
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress

from cri_shim.archive import tar
from cri_shim.archive.directory_cursor import join_path, split_path
from cri_shim.archive.toc import parse_toc
from cri_shim.errors import PullFailed
from cri_shim.images.prefetch_list import parse_prefetch_list
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots import erofs, span_index

_DATA_END = 1 << 20
_DIGEST = "sha256:" + "0" * 64
_SPAN_BYTES = 1 << 14
_FILE_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFCHR, stat.S_IFIFO)

TOC_SEEDS = [
    json.dumps({"version": 1, "entries": entries}).encode()
    for entries in (
        [
            {"type": "dir", "name": "./a/", "mode": 493, "modtime": "2024-01-02T03:04:05.5+01:00"},
            {"type": "reg", "name": "a/b", "size": 9, "offset": 10, "digest": _DIGEST},
            {"type": "hardlink", "name": "a/../c", "linkName": "a/b", "xattrs": {"user.a": "Yg=="}},
        ],
        [
            {"type": "reg", "name": "a", "size": 3 << 20, "offset": 5}
            | {"chunkSize": 1_500_000, "chunkDigest": _DIGEST},
            {"type": "chunk", "offset": 5, "innerOffset": 1_500_000}
            | {"chunkOffset": 1_500_000, "chunkDigest": _DIGEST},
            {"type": "char", "name": "/dev/null", "devMajor": 1, "devMinor": 3},
        ],
    )
]
EROFS_SEEDS = [b"a\x01\x00/b\x00\xff/c\x02\x20/d\x05\x00", b"/".join([b"name\x00\x01"] * 40)]
PREFETCH_LIST_SEEDS = [b'{"files": {"/usr/bin/a": [[0, 4096], [8192, 1]], "b": []}}']


def check_toc(data: bytes) -> None:
    """The TOC `data` is rejected, or has confined paths, and files that do not overlap in spans."""
    with suppress(FetchError):
        toc = parse_toc(data, _DATA_END)
        assert all(entry.path == join_path(split_path(entry.path)) for entry in toc.entries)
        assert sum(entry.size for entry in toc.entries) == sum(chunk[2] for chunk in toc.chunks)
        assert all(0 <= chunk[0] < _DATA_END and chunk[2] > 0 for chunk in toc.chunks)
        spans, addresses, _ = span_index.assign_addresses(toc, _DATA_END)
        assert spans.span_offsets == sorted(spans.span_offsets)
        previous_end = 0
        for entry, address in zip(toc.entries, addresses, strict=True):
            if entry.size:
                assert entry.entry_type == tar.FILE
                assert address >= previous_end
                assert address % erofs.BLOCK_BYTES == 0
                previous_end = address + entry.size
                last_span, last_offset = divmod(previous_end - 1, spans.span_bytes)
                assert last_offset < spans.span_lengths[last_span] <= spans.span_bytes
                assert address % spans.span_bytes == 0 or address // spans.span_bytes == last_span


def check_prefetch_list(data: bytes) -> None:
    """The prefetch list `data` is rejected, or has normalized paths."""
    with suppress(PullFailed):
        assert all(path == join_path(split_path(path)) for path in parse_prefetch_list(data))


def check_erofs_image(data: bytes) -> None:
    """The tree that `data` describes reads back from its image, with a reader of its own."""
    root = _build_tree(data)
    expected = sorted(_list_tree(root, b""))
    image = bytes(erofs.build_image(root, _SPAN_BYTES, [_SPAN_BYTES] * 8))
    (root_nid,) = struct.unpack_from("<H", image, 1024 + 14)
    assert sorted(_read_inode(image, root_nid, b"")) == expected


def _build_tree(data: bytes) -> erofs.Inode:
    """Each part of `data` between slashes is a name, a type and a size."""
    directories = [erofs.Inode(stat.S_IFDIR, 0, 0, 0)]
    for index, part in enumerate(data.split(b"/")[:200]):
        *_, selector, size = b"\0\0" + part
        inode = erofs.Inode(_FILE_TYPES[selector % len(_FILE_TYPES)] | size, index, size, index)
        if stat.S_ISREG(inode.mode):
            inode.size = size * 300
        elif stat.S_ISLNK(inode.mode):
            inode.link_target = b"t" * (size * 16 + 1)
        if selector % 4 == 1:
            inode.xattrs = ((b"user." + b"k" * (size % 7 + 1), b"v" * size * 17),)
        name = (b"%d" % index + part[:-2].replace(b"\0", b"") * selector)[:255]
        children = directories[selector // 8 % len(directories)].children
        assert children is not None
        if children.setdefault(name, inode) is inode and inode.children is not None:
            directories.append(inode)
    return directories[0]


def _list_tree(inode: erofs.Inode, path: bytes) -> Iterator[tuple[bytes, int, int, int, bytes]]:
    content = inode.link_target or b"%d" % -(-inode.size // _SPAN_BYTES)
    value_bytes = sum(len(value) for _, value in inode.xattrs)
    yield path, inode.mode, inode.uid, value_bytes, content
    for name, child in (inode.children or {}).items():
        yield from _list_tree(child, path + b"/" + name)


def _read_inode(
    image: bytes, nid: int, path: bytes
) -> Iterator[tuple[bytes, int, int, int, bytes]]:
    offset = struct.unpack_from("<I", image, 1024 + 40)[0] * 4096 + nid * 32
    flags, xattr_count, mode, size, block, uid = struct.unpack_from("<HHH2xQI4xI", image, offset)
    value_bytes = struct.unpack_from("<H", image, offset + 64 + 14)[0] if xattr_count else 0
    trailer = offset + 64 + (xattr_count and 8 + 4 * xattr_count)
    start = trailer if flags >> 1 == 2 else block * 4096
    content = b"" if stat.S_ISREG(mode) else image[start : start + size]
    if flags >> 1 == 2:
        assert start % 4096 + size <= 4096
    chunk_count = -(-size // _SPAN_BYTES) if stat.S_ISREG(mode) else 0
    for index in range(chunk_count):
        chunk = struct.unpack_from("<2xHI", image, erofs.align_up(trailer, 8) + 8 * index)
        assert chunk == (index + 1, 0)
    yield path, mode, uid, value_bytes, content if stat.S_ISLNK(mode) else b"%d" % chunk_count
    if stat.S_ISDIR(mode):
        entries = list(_read_directory(content))
        assert entries == sorted(entries)
        for name, child_nid in entries:
            if name not in (b".", b".."):
                yield from _read_inode(image, child_nid, path + b"/" + name)


def _read_directory(content: bytes) -> Iterator[tuple[bytes, int]]:
    for start in range(0, len(content), 4096):
        block = content[start : start + 4096]
        entries = list(struct.iter_unpack("<QH2x", block[: int.from_bytes(block[8:10], "little")]))
        ends = [*(name_offset for _, name_offset in entries[1:]), len(block)]
        for (nid, name_offset), end in zip(entries, ends, strict=True):
            yield block[name_offset:end].rstrip(b"\0"), nid
