"""Computes the tree that `LayerExtractor` would create for a table of contents, without the data.

An entry that depends on another entry or on the kernel's rules, such as a whiteout, a hard link or
one with extended attributes, goes through the extractor itself, and is read back from disk. The
rest, which are nearly all, become inodes directly, because a container waits for this.
"""

import copy
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from cri_shim import layout
from cri_shim.archive import extract, layer_metadata, tar
from cri_shim.archive.directory_cursor import IMPLICIT_DIRECTORY_MTIME_NS, MAX_DEPTH
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.archive.toc import normalize_path
from cri_shim.linux.filesystem import remove_tree
from cri_shim.snapshots.erofs import Inode
from cri_shim.snapshots.merged_view import FileEntry

_PLAIN_TYPES = {tar.FILE: stat.S_IFREG, tar.DIRECTORY: stat.S_IFDIR, tar.SYMLINK: stat.S_IFLNK}
_MAX_NAME_BYTES = 255
_MAX_PLAIN_PATH_BYTES = MAX_DEPTH  # too short to reach a limit on depth or length
_MAX_PLAIN_ID = 2**31
_INDEX_BYTES = 8


def build_inode_tree(
    entries: Sequence[tar.TarEntry], addresses: Sequence[int], layer_directory: str
) -> tuple[Inode, LayerInfo]:
    """Return the root for `entries`, whose data is at `addresses`, and the totals without a size.

    This creates `layer_directory` with its path lists, and an empty `fs`.
    """
    dependent_paths = _find_dependent_paths(entries)
    plain_indexes = []
    with extract.LayerExtractor(layer_directory) as extractor:
        for index, entry in enumerate(entries):
            if dependent_paths is None or entry.path in dependent_paths:
                _extract_placeholder(extractor, entry, index)
            else:
                plain_indexes.append(index)
        info = extractor.finish_layer()
    files_directory = Path(layer_directory, layout.LAYER_FILES_DIRECTORY)
    directories = _read_tree(os.fsencode(files_directory), entries, addresses)
    remove_tree(files_directory)
    files_directory.mkdir(0o755)
    Path(layer_directory, layout.LAYER_FILE_LIST).unlink()  # It describes the placeholders.
    for list_name, attribute, value in layer_metadata.OVERLAY_XATTRS:
        for path in set(layer_metadata.read_paths(layer_directory, list_name)) & directories.keys():
            directories[path].xattrs += ((f"trusted.overlay.{attribute}".encode(), value),)
    for index in plain_indexes:
        _add_plain_entry(directories, entries[index], addresses[index])
    return directories[b""], LayerInfo(0, info.inode_count + len(plain_indexes), info.needs_fixup)


def _find_dependent_paths(entries: Sequence[tar.TarEntry]) -> set[bytes] | None:
    """Return the paths that need the extractor, or None if any entry may affect any other."""
    is_directory = {b"": True}  # by the path of each entry so far
    paths = {b""}
    for entry in entries:
        path = entry.path
        parent, _, name = path.rpartition(b"/")
        is_whiteout = name.startswith(extract.WHITEOUT_PREFIX)
        creates_directory = entry.entry_type == tar.DIRECTORY and not is_whiteout
        if path in is_directory:
            if not (creates_directory and is_directory[path]):
                return None
            paths.add(path)
        is_directory[path] = creates_directory
        if is_whiteout:
            paths.add(path.removesuffix(name) + name.removeprefix(extract.WHITEOUT_PREFIX))
        elif entry.entry_type == tar.HARD_LINK:
            paths.add(normalize_path(entry.link_target))
        elif is_directory.get(parent) and _is_plain(entry, name):
            continue
        if extract.DEFAULT_ACL_XATTR in dict(entry.xattrs):  # later entries may inherit it
            return None
        paths.add(path)
    ancestors = {ancestor for path in paths for ancestor in _iterate_ancestors(path)}
    # A path through a symlink can be a second name for any other entry.
    return paths | ancestors if all(is_directory.get(path, True) for path in ancestors) else None


def _iterate_ancestors(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def _is_plain(entry: tar.TarEntry, name: bytes) -> bool:
    """Return whether extraction would succeed, and store the fields of `entry` unchanged."""
    return (
        entry.entry_type in _PLAIN_TYPES
        and not entry.xattrs
        and len(name) <= _MAX_NAME_BYTES
        and len(entry.path) <= _MAX_PLAIN_PATH_BYTES
        and 0 <= entry.uid < _MAX_PLAIN_ID
        and 0 <= entry.gid < _MAX_PLAIN_ID
        and entry.mtime_ns != IMPLICIT_DIRECTORY_MTIME_NS
        and (entry.entry_type != tar.SYMLINK or 0 < len(entry.link_target) <= _MAX_PLAIN_PATH_BYTES)
    )


def _add_plain_entry(directories: dict[bytes, Inode], entry: tar.TarEntry, address: int) -> None:
    mode = _PLAIN_TYPES[entry.entry_type] | (0o777 if entry.link_target else entry.mode)
    inode = Inode(mode, entry.uid, entry.gid, extract.get_mtime_ns(entry), entry.size)
    if entry.size:
        inode.address = address
    elif entry.link_target:
        inode.link_target = entry.link_target
    elif inode.children is not None:
        directories[entry.path] = inode
    parent, _, name = entry.path.rpartition(b"/")
    siblings = directories[parent].children
    assert siblings is not None
    siblings[name] = inode


def _extract_placeholder(
    extractor: extract.LayerExtractor, entry: tar.TarEntry, index: int
) -> None:
    """Extract `entry` with its `index` as the data, by which `_read_inode` identifies it."""
    if entry.size:
        entry = copy.copy(entry)
        entry.size = _INDEX_BYTES
    extractor.extract_entry(entry, tar.TarReader(iter([index.to_bytes(_INDEX_BYTES)])))


def _read_tree(
    root_path: bytes, entries: Sequence[tar.TarEntry], addresses: Sequence[int]
) -> dict[bytes, Inode]:
    """Return the directories below `root_path` by relative path, each with its children."""
    directories = {b"": _read_inode(FileEntry(root_path, os.lstat(root_path)), entries, addresses)}
    inodes: dict[int, Inode] = {}
    pending_paths = [b""]
    for path in pending_paths:
        children = directories[path].children
        assert children is not None
        for name in os.listdir(directory := os.path.join(root_path, path)):
            host_path = os.path.join(directory, name)
            file = FileEntry(host_path, os.lstat(host_path))
            if file.stat_result.st_ino not in inodes:
                inodes[file.stat_result.st_ino] = _read_inode(file, entries, addresses)
            children[name] = inodes[file.stat_result.st_ino]
            if file.is_directory:
                pending_paths.append(os.path.join(path, name))
                directories[pending_paths[-1]] = children[name]
    return directories


def _read_inode(
    file: FileEntry, entries: Sequence[tar.TarEntry], addresses: Sequence[int]
) -> Inode:
    status = file.stat_result
    inode = Inode(status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns)
    inode.device = status.st_rdev
    inode.xattrs = file.read_xattrs()
    if file.is_symlink:
        inode.link_target = os.readlink(file.host_path)
    elif stat.S_ISREG(status.st_mode) and status.st_size:
        with open(file.host_path, "rb", buffering=0) as placeholder:
            index = int.from_bytes(placeholder.read(_INDEX_BYTES))
        inode.size = entries[index].size
        inode.address = addresses[index]
    return inode
