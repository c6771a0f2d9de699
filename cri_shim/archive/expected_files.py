"""Reading a layer's file list into the tree of files that `cri-shim verify` expects."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

lazy from isal.isal_zlib import crc32

from cri_shim import layout
from cri_shim.archive.file_list import (
    CRC_BYTES,
    HARD_LINK_RECORD,
    PARENT_RECORD,
    RECORD_HEADER,
    SPARSE_FILE_RECORD,
)
from cri_shim.linux.symlinks import walk_path


@dataclass(slots=True, eq=False)
class ExpectedFile:
    """An inode as it was extracted. The paths of its hard links share one instance."""

    mode: int
    owner: tuple[int, int] | None = None
    """None for a directory whose owner and permissions are not recorded."""
    size_or_device: int = 0
    checksum: int | None = None
    symlink_target: bytes = b""
    capabilities: bytes = b""
    children: dict[bytes, ExpectedFile] = field(default_factory=dict)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)


def read_file_list(layer_directory: str) -> ExpectedFile:
    """Return the root directory that the file list of `layer_directory` describes.

    Raise FileNotFoundError if there is no list, and ValueError if it is corrupt.
    """
    with open(os.path.join(layer_directory, layout.LAYER_FILE_LIST), "rb") as file:
        data = file.read()
    records = memoryview(data)[:-CRC_BYTES]
    if data[-CRC_BYTES:] != crc32(records).to_bytes(CRC_BYTES):
        raise ValueError("the file list is corrupt")
    root = ExpectedFile(stat.S_IFDIR)
    parent = root
    for (record_type, mode, uid, gid, size, checksum), fields in _split_records(records):
        if record_type == PARENT_RECORD:
            parent = _ensure_directory(root, fields, mode)
            continue
        name, target, capabilities = (*fields.split(b"\0", 2), b"", b"")[:3]
        previous = parent.children.get(name)
        if record_type == HARD_LINK_RECORD:
            expected = _find_link_target(root, target)
        elif previous and previous.is_directory and stat.S_ISDIR(mode):
            expected = previous  # a repeated directory keeps its contents
        else:
            content_checksum = None if record_type == SPARSE_FILE_RECORD else checksum
            expected = ExpectedFile(mode, None, size, content_checksum, target)
        expected.mode = mode
        expected.owner = uid, gid
        expected.capabilities = capabilities
        parent.children[name] = expected
    return root


def _split_records(records: memoryview) -> Iterator[tuple[list[int], bytes]]:
    offset = 0
    while offset < len(records):
        *header, length = RECORD_HEADER.unpack_from(records, offset)
        offset += RECORD_HEADER.size + length
        yield header, bytes(records[offset - length : offset])


def _ensure_directory(root: ExpectedFile, path: bytes, implicit_mode: int) -> ExpectedFile:
    directory = root
    for name in filter(None, path.split(b"/")):
        if not ((child := directory.children.get(name)) and child.is_directory):
            owner = (0, 0) if implicit_mode else None
            directory.children[name] = ExpectedFile(implicit_mode or stat.S_IFDIR, owner)
        directory = directory.children[name]
    return directory


def _find_link_target(root: ExpectedFile, path: bytes) -> ExpectedFile:
    """Follow symlinks in all but the last component of `path`, as the extraction did."""
    *parent_names, target_name = path.split(b"/")
    stack = [root]

    def enter_child(name: bytes) -> bytes | None:
        child = stack[-1].children.setdefault(name, ExpectedFile(stat.S_IFDIR))
        if not child.symlink_target:
            stack.append(child)
        return child.symlink_target

    def enter_root() -> None:
        del stack[1:]

    walk_path(
        parent_names,
        enter_child=enter_child,
        enter_parent=lambda: len(stack) > 1 and stack.pop(),
        enter_root=enter_root,
    )
    return stack[-1].children[target_name]
