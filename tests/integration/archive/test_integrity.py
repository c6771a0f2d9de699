"""The file list of a layer: each type of damage is found and repaired, and nothing else."""

import asyncio
import os
import shutil
import stat
import struct
import tarfile
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cri_shim.archive import tar
from cri_shim.archive.directory_cursor import is_whiteout
from cri_shim.archive.extract import LayerExtractor
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots.integrity import check_layer, repair_layer
from cri_shim.snapshots.layer_format import DirectoryFormat
from testing.node import create_temporary_directory, wait_until
from tests.integration.images.fakes import (
    build_archive,
    build_directory,
    build_entry,
    build_hard_link,
    build_symlink,
)

MAX_CLOCK_TICK_NS = 20_000_000  # of the coarse clock that file timestamps use
NET_RAW = struct.pack("<5I", 0x02000000, 1 << 13, 0, 0, 0)
ARCHIVE = build_archive(
    build_directory("etc", uid=5),
    build_entry("etc/small", b"small"),
    build_entry("implicit/large", b"x" * 100_000 + bytes(100_000)),
    build_hard_link("etc/link", "implicit/large"),
    build_entry("ping", b"elf", mode=0o4755, xattrs={"security.capability": NET_RAW}),
    build_symlink("symlink", "etc"),
    build_entry("fifo", entry_type=tarfile.FIFOTYPE),
    build_entry(".wh.deleted"),
    build_entry("opaque/.wh..wh..opq"),
)


def extract_layer(directory, archive=ARCHIVE):
    reader = tar.TarReader(iter([archive]))
    with LayerExtractor(str(directory)) as extractor:
        for entry in reader:
            extractor.extract_entry(entry, reader)
        info = extractor.finish_layer()
    asyncio.run(DirectoryFormat().ingest_layer(directory))
    return info.inode_count


def describe_tree(root):
    def describe_file(path):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        mtime_ns = 0 if is_whiteout(status) else status.st_mtime_ns
        attributes = status.st_mode, status.st_uid, status.st_nlink, mtime_ns
        return content, attributes, os.listxattr(path, follow_symlinks=False)

    return {path.relative_to(root): describe_file(path) for path in root.rglob("*")}


def replace_directory_with_symlink(root):
    shutil.rmtree(root / "etc")
    (root / "etc").symlink_to("implicit")


def flip_byte(path):
    with path.open("r+b") as file:
        file.seek(150_000)
        file.write(b"\1")


def retarget_symlink(root):
    (root / "symlink").unlink()
    (root / "symlink").symlink_to("implicit")


@pytest.mark.parametrize(
    ("damage", "expected_errors"),
    [
        (lambda root: (root / "etc/small").write_text("SMALL"), {"/etc/small": "content changed"}),
        (
            lambda root: flip_byte(root / "etc/link"),
            {"/etc/link": "content changed", "/implicit/large": "content changed"},
        ),
        (lambda root: shutil.rmtree(root / "implicit"), {"/implicit": "missing"}),
        (lambda root: (root / "deleted").unlink(), {"/deleted": "missing"}),
        (lambda root: (root / "etc/a/b").mkdir(parents=True), {"/etc/a": "added"}),
        (lambda root: os.chown(root / "etc", 0, 0), {"/etc": "owner or mode changed"}),
        (lambda root: (root / "implicit").chmod(0o700), {"/implicit": "owner or mode changed"}),
        (lambda root: (root / "ping").chmod(0o755), {"/ping": "owner or mode changed"}),
        (
            lambda root: os.removexattr(root / "ping", "security.capability"),
            {"/ping": "capabilities changed"},
        ),
        (
            lambda root: os.removexattr(root / "opaque", "trusted.overlay.opaque"),
            {"/opaque": "opaque attribute missing"},
        ),
        (replace_directory_with_symlink, {"/etc": "type changed"}),
        (retarget_symlink, {"/symlink": "target changed"}),
        (lambda root: os.truncate(root.parent / "files", 40), {"/": "the file list is corrupt"}),
    ],
)
def test_damage_is_found_and_repaired(node, damage, expected_errors):
    directory = create_temporary_directory("layers")
    layer = directory / "layer"
    inode_count = extract_layer(layer)
    expected_tree = describe_tree(layer / "fs")
    assert check_layer(str(layer), inode_count).errors == []
    damage(layer / "fs")
    assert dict(check_layer(str(layer), inode_count).errors) == expected_errors
    extract_layer(directory / "source")
    repair_layer(str(layer), str(directory / "source"))
    asyncio.run(DirectoryFormat().ingest_layer(layer))
    assert check_layer(str(layer), inode_count).errors == []
    assert describe_tree(layer / "fs") == expected_tree


@pytest.mark.parametrize("deleted_path", ["etc/small", "ping"])
def test_layer_without_a_file_list_is_checked_by_its_inode_count(node, deleted_path):
    layer = create_temporary_directory("layers") / "layer"
    inode_count = extract_layer(layer)
    (layer / "files").unlink()
    result = check_layer(str(layer), inode_count)
    assert not result.errors
    assert "only the number of files was checked" in result.unchecked_reason
    wait_until(lambda: time.time_ns() > layer.stat().st_mtime_ns + MAX_CLOCK_TICK_NS)
    (layer / "fs" / deleted_path).unlink()
    assert check_layer(str(layer), inode_count).errors == [
        ("/", "has 9 inodes, but its extraction created 10")
    ]


def test_repeated_path_in_a_layer_without_a_file_list_is_not_damage(node):
    layer = create_temporary_directory("layers") / "layer"
    archive = build_archive(build_entry("etc/file", b"first"), build_entry("etc/file", b"second"))
    inode_count = extract_layer(layer, archive)
    (layer / "files").unlink()
    result = check_layer(str(layer), inode_count)
    assert not result.errors
    assert "either the archive repeats a path, or files were lost" in result.unchecked_reason


PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
ENTRIES = st.one_of(
    st.builds(build_entry, PATHS, st.binary(max_size=3), uid=st.sampled_from([0, 7, 2**32 - 1])),
    st.builds(
        build_directory,
        PATHS,
        st.sampled_from([0o700, 0o755, 0o2775]),
        gid=st.sampled_from([0, 1, 2**32 - 1]),
    ),
    st.builds(build_symlink, PATHS, PATHS | st.sampled_from(["/", "..", "/b", "c/../a"])),
    st.builds(build_hard_link, PATHS, PATHS),
    st.builds(build_entry, st.sampled_from([".wh.a", "a/.wh.b", "a/.wh..wh..opq", "b/a/.wh.a"])),
)


@settings(max_examples=300)
@given(st.lists(ENTRIES, max_size=6))
def test_no_new_layer_is_reported_as_damaged(node, entries):
    layer = create_temporary_directory("layers") / "layer"
    try:
        inode_count = extract_layer(layer, build_archive(*entries))
    except FetchError, OSError:
        return
    assert check_layer(str(layer), inode_count).errors == []
