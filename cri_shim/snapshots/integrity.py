"""Comparing a layer's files with its file list, and repairing them from a new extraction.

The daemon runs `main` in a process of its own, because a large layer takes much time and memory.
"""

import errno
import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

lazy from isal.isal_zlib import crc32

from cri_shim import layout
from cri_shim.archive import file_list, layer_metadata
from cri_shim.archive.directory_cursor import IMPLICIT_DIRECTORY_MTIME_NS
from cri_shim.archive.expected_files import ExpectedFile, read_file_list
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd, remove_tree
from cri_shim.linux.host_info import is_in_user_namespace
lazy from cri_shim.snapshots import span_index, span_integrity

MAX_REPORTED_FILES = 20
_MAX_REPORTED_PATH_BYTES = 500
_READ_BYTES = 1 << 20
_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_METADATA_FILES = (
    layout.LAYER_OPAQUE_FILE,
    layout.LAYER_WHITEOUTS_FILE,
    layout.LAYER_LINKS_FILE,
    layout.LAYER_FILE_LIST,
)
_CHANGED_ATTRIBUTES = "owner or mode changed"
_NOT_OPAQUE = "opaque attribute missing"
_IN_PLACE_ERRORS = (_CHANGED_ATTRIBUTES, _NOT_OPAQUE)
_NO_FILE_LIST_REASON = (
    "an earlier release stored no file list, so only the number of files was checked, and "
    "not their names, contents, owners or modes. --repair-unchecked pulls such layers again"
)
_FEWER_INODES_REASON = (
    "an earlier release stored no file list, and there are fewer files than were extracted: "
    "either the archive repeats a path, or files were lost. --repair-unchecked pulls such layers "
    "again"
)
_INCOMPLETE_REASON = "its lazy pull has not finished, and verifies each chunk as it arrives"


class LayerJob(NamedTuple):
    """Check the layer in `directory`, after repairing it from `source_directory` if that is set."""

    directory: str
    inode_count: int
    """The number of inodes that its extraction created."""
    source_directory: str = ""
    is_lazy: bool = False


class LayerCheckResult(NamedTuple):
    """What is wrong with a layer."""

    error_count: int
    errors: list[tuple[str, str]]
    """The path in the layer and the error, for at most `MAX_REPORTED_FILES` files."""
    unchecked_reason: str
    """What the check could not cover, or "" if it covered every file."""


class _Difference(NamedTuple):
    path: bytes
    description: str
    expected: ExpectedFile | None = None


def main() -> None:
    """Run the JSON list of jobs on stdin, and print their results. The arguments are `sys.path`."""
    sys.path += [directory for directory in sys.argv[1:] if directory not in sys.path]
    sys.setrecursionlimit(5000)  # several frames for each directory level
    os.nice(10)
    results = []
    for job in (LayerJob(*fields) for fields in json.load(sys.stdin)):
        if job.source_directory:
            repair_layer(job.directory, job.source_directory)
        if job.is_lazy:
            results.append(check_lazy_layer(job.directory))
        else:
            results.append(check_layer(job.directory, job.inode_count))
    json.dump(results, sys.stdout)


def check_layer(directory: str, inode_count: int) -> LayerCheckResult:
    """Compare the layer in `directory` with its file list, or with `inode_count` if it has none."""
    unchecked_reason = ""
    try:
        if os.path.exists(os.path.join(directory, layout.LAYER_FILE_LIST)):
            differences = list(_compare_layer(directory, read_file_list(directory)))
        else:
            differences, unchecked_reason = _compare_inode_count(directory, inode_count)
    except (OSError, ValueError) as error:
        differences = [_Difference(b"", str(error))]
    return _summarize_differences(differences, unchecked_reason)


def check_lazy_layer(directory: str) -> LayerCheckResult:
    """Compare the lazy layer in `directory` with the digests in its table of contents."""
    try:
        if not span_index.read_verdict(directory)[0]:
            return _summarize_differences([], _INCOMPLETE_REASON)
        differences = [_Difference(*damage) for damage in span_integrity.find_damage(directory)]
    except (OSError, ValueError, EOFError, TypeError) as error:
        differences = [_Difference(b"", f"the layer's index is unreadable: {error}")]
    return _summarize_differences(differences, "")


def _summarize_differences(
    differences: list[_Difference], unchecked_reason: str
) -> LayerCheckResult:
    errors = [
        (path[:_MAX_REPORTED_PATH_BYTES].decode(errors="backslashreplace") or "/", description)
        for path, description, _ in differences[:MAX_REPORTED_FILES]
    ]
    return LayerCheckResult(len(differences), errors, unchecked_reason)


def repair_layer(directory: str, source_directory: str) -> None:
    """Move files from `source_directory`, a synced extraction, to the same layer in `directory`.

    Containers may have mounted the layer, so its directories and its intact files keep their
    inodes, and each other file is replaced atomically. Overlayfs's attributes are not set.
    """
    root = read_file_list(source_directory)
    for name in _METADATA_FILES:
        with suppress(FileNotFoundError):
            os.rename(os.path.join(source_directory, name), os.path.join(directory, name))
    damaged_files = {
        descendant
        for _, description, expected in _compare_layer(directory, root)
        if expected and not (expected.is_directory and description in _IN_PLACE_ERRORS)
        for descendant in _iterate_tree(expected)
    }
    with _open_files(directory) as dir_fd, _open_files(source_directory) as source_fd:
        _repair_directory(dir_fd, source_fd, root, damaged_files)
        syscalls.syncfs(dir_fd)


def _open_files(layer_directory: str) -> AbstractContextManager[int]:
    path = os.path.join(layer_directory, layout.LAYER_FILES_DIRECTORY)
    return closing_fd(os.open(path, _DIRECTORY_FLAGS))


def _open_child(dir_fd: int, name: bytes) -> AbstractContextManager[int]:
    return closing_fd(os.open(name, _DIRECTORY_FLAGS, dir_fd=dir_fd))


def _list_names(dir_fd: int) -> set[bytes]:
    return set(map(os.fsencode, os.listdir(dir_fd)))


def _iterate_tree(expected: ExpectedFile) -> Iterator[ExpectedFile]:
    yield expected
    for child in expected.children.values():
        yield from _iterate_tree(child)


def _compare_inode_count(directory: str, expected_count: int) -> tuple[list[_Difference], str]:
    """Return the differences, and what could not be checked.

    `expected_count` includes inodes that a later entry of the same path replaced, so a lower count
    is damage only if a directory was modified. Extraction ends by resetting each one's mtime, and
    adding or removing an entry sets both its mtime and its ctime to the current time.
    """

    def collect_inodes(dir_fd: int) -> None:
        for name in _list_names(dir_fd):
            status = os.lstat(name, dir_fd=dir_fd)
            inodes.add(status.st_ino)
            if stat.S_ISDIR(status.st_mode):
                if status.st_mtime_ns == status.st_ctime_ns:
                    modified_inodes.add(status.st_ino)
                with _open_child(dir_fd, name) as child_fd:
                    collect_inodes(child_fd)

    inodes: set[int] = set()
    modified_inodes: set[int] = set()
    with _open_files(directory) as root_fd:
        collect_inodes(root_fd)
        # The root's mtime is reset to the time of its creation in `directory`.
        is_root_modified = os.stat(root_fd).st_mtime_ns > os.stat(directory).st_mtime_ns
    if (count := len(inodes) + 1) == expected_count:
        return [], _NO_FILE_LIST_REASON
    if count < expected_count and not (modified_inodes or is_root_modified):
        return [], _FEWER_INODES_REASON
    description = f"has {count} inodes, but its extraction created {expected_count}"
    return [_Difference(b"", description)], ""


def _compare_layer(directory: str, root: ExpectedFile) -> Iterator[_Difference]:
    comparer = _TreeComparer(
        {b"/" + path for path in layer_metadata.read_paths(directory, "opaque")}
    )
    with _open_files(directory) as root_fd:
        yield from comparer.compare_directory(root_fd, b"", root)


class _TreeComparer:
    def __init__(self, opaque_paths: set[bytes]) -> None:
        self._opaque_paths = opaque_paths
        self._opaque_xattr = f"{'user' if is_in_user_namespace() else 'trusted'}.overlay.opaque"
        self._linked_checksums: dict[int, int] = {}  # by inode, for files with several links

    def compare_directory(
        self, dir_fd: int, path: bytes, expected: ExpectedFile
    ) -> Iterator[_Difference]:
        if path in self._opaque_paths and self._opaque_xattr not in os.listxattr(dir_fd):
            yield _Difference(path, _NOT_OPAQUE, expected)
        for name in sorted(_list_names(dir_fd).union(expected.children)):
            child = expected.children.get(name)
            try:
                yield from self._compare_entry(dir_fd, name, b"%s/%s" % (path, name), child)
            except OSError as error:
                is_missing = error.errno == errno.ENOENT
                description = "missing" if is_missing else f"unreadable: {error.strerror}"
                yield _Difference(b"%s/%s" % (path, name), description, child)

    def _compare_entry(
        self, dir_fd: int, name: bytes, path: bytes, expected: ExpectedFile | None
    ) -> Iterator[_Difference]:
        status = os.lstat(name, dir_fd=dir_fd)
        # A path such as `a/../b` in a symlink creates a directory that contains no entry.
        if stat.S_ISDIR(status.st_mode) and status.st_mtime_ns == IMPLICIT_DIRECTORY_MTIME_NS:
            expected = expected or ExpectedFile(stat.S_IFDIR)
        if not expected:
            yield _Difference(path, "added")
        elif stat.S_IFMT(status.st_mode) != stat.S_IFMT(expected.mode):
            yield _Difference(path, "type changed", expected)
        elif expected.is_directory:
            if not _has_attributes(status, expected):
                yield _Difference(path, _CHANGED_ATTRIBUTES, expected)
            with _open_child(dir_fd, name) as child_fd:
                yield from self.compare_directory(child_fd, path, expected)
        elif description := self._compare_file(dir_fd, name, status, expected):
            yield _Difference(path, description, expected)

    def _compare_file(
        self, dir_fd: int, name: bytes, status: os.stat_result, expected: ExpectedFile
    ) -> str:
        if file_list.get_size_or_device(status) != expected.size_or_device:
            return "content changed"
        if stat.S_ISLNK(status.st_mode):
            if os.readlink(name, dir_fd=dir_fd) != expected.symlink_target:
                return "target changed"
        elif stat.S_ISREG(status.st_mode):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME
            with closing_fd(os.open(name, flags, dir_fd=dir_fd)) as fd:
                if expected.checksum is not None and (
                    self._compute_checksum(fd, status) != expected.checksum
                ):
                    return "content changed"
                if file_list.read_capabilities(fd) != expected.capabilities:
                    return "capabilities changed"
        return "" if _has_attributes(status, expected) else _CHANGED_ATTRIBUTES

    def _compute_checksum(self, fd: int, status: os.stat_result) -> int:
        if status.st_ino in self._linked_checksums:
            return self._linked_checksums[status.st_ino]
        checksum = 0
        while chunk := os.read(fd, min(status.st_size, _READ_BYTES)):
            checksum = crc32(chunk, checksum)
        if status.st_nlink > 1:
            self._linked_checksums[status.st_ino] = checksum
        return checksum


def _has_attributes(status: os.stat_result, expected: ExpectedFile) -> bool:
    return expected.owner is None or (
        (status.st_uid, status.st_gid) == expected.owner and status.st_mode == expected.mode
    )


def _repair_directory(
    dir_fd: int, source_fd: int, expected: ExpectedFile, damaged_files: set[ExpectedFile]
) -> None:
    """Every hard link of a damaged file is replaced, so that they still share an inode."""
    source_status = os.stat(source_fd)
    for name in _list_names(dir_fd) - _list_names(source_fd):
        _remove_entry(dir_fd, name)
    for name, child in expected.children.items():
        if child in damaged_files:
            if child.is_directory or _is_directory(dir_fd, name):
                _remove_entry(dir_fd, name)
            os.rename(name, name, src_dir_fd=source_fd, dst_dir_fd=dir_fd)
        elif child.is_directory:
            with (
                _open_child(dir_fd, name) as child_fd,
                _open_child(source_fd, name) as child_source,
            ):
                _repair_directory(child_fd, child_source, child, damaged_files)
    if not _has_attributes(os.stat(dir_fd), expected):
        os.chown(dir_fd, source_status.st_uid, source_status.st_gid)
        os.chmod(dir_fd, stat.S_IMODE(source_status.st_mode))
    # The mtime also marks an implicit directory.
    if os.stat(dir_fd).st_mtime_ns != source_status.st_mtime_ns:
        os.utime(dir_fd, ns=(source_status.st_mtime_ns, source_status.st_mtime_ns))


def _is_directory(dir_fd: int, name: bytes) -> bool:
    with suppress(FileNotFoundError):
        return stat.S_ISDIR(os.lstat(name, dir_fd=dir_fd).st_mode)
    return False


def _remove_entry(dir_fd: int, name: bytes) -> None:
    if _is_directory(dir_fd, name):
        remove_tree(Path(f"/proc/self/fd/{dir_fd}", os.fsdecode(name)))
    else:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=dir_fd)
