"""Layers that are derived from other layers: fix-up layers and squashed layers.

Each layer is extracted once, independently of the layers below it. That leaves three cases for a
small fix-up layer directly above it:

- An implicit directory keeps the owner, mode, mtime and extended attributes of the lower directory.
- An implicit directory over a lower symlink keeps the symlink, and its contents go to the target.
  If the target cannot be a directory, the symlink is replaced instead, as overlayfs replaces it.
- A hard link may have its target in a lower layer.
"""

import errno
import os
import stat
from contextlib import closing
from itertools import batched

from cri_shim.archive import layer_metadata, tar
from cri_shim.archive.directory_cursor import (
    PathComponents,
    format_path,
    is_whiteout,
    join_path,
    split_path,
)
from cri_shim.archive.extract import (
    NODE_TYPES,
    OPAQUE_MARKER,
    WHITEOUT_PREFIX,
    LayerExtractor,
)
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.archive.path_table import PathTable
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots.merged_view import FileEntry, LowerLayer, MergedDirectory

_MAX_READ_BYTES = 1 << 20
_ENTRY_TYPES = {
    stat.S_IFREG: tar.FILE,
    stat.S_IFDIR: tar.DIRECTORY,
    stat.S_IFLNK: tar.SYMLINK,
    **{file_type: entry_type for entry_type, file_type in NODE_TYPES.items()},
}


def build_fixup_layer(layer_directories: list[str], output_directory: str) -> LayerInfo:
    """Create in `output_directory` the fix-up layer for the first of `layer_directories`.

    The others are its lower layers, topmost first. A result with an `inode_count` of 1 has only
    its root, and is not needed.
    """
    with (
        LayerExtractor(output_directory) as extractor,
        closing(_LayerWriter(extractor)) as writer,
        closing(_FixupLayerBuilder(layer_directories, output_directory, writer)) as builder,
    ):
        builder.build_layer()
        return extractor.finish_layer()._replace(needs_fixup=False)


def build_squashed_layer(layer_directories: list[str], output_directory: str) -> LayerInfo:
    """Copy the merged contents of `layer_directories`, topmost first, to `output_directory`.

    The result has no whiteouts, so it can replace only the lowest layers of an image.
    """
    with (
        LayerExtractor(output_directory) as extractor,
        closing(_LayerWriter(extractor)) as writer,
        closing(PathTable()) as opaque_directories,
    ):
        layers = [LowerLayer.open(directory, opaque_directories) for directory in layer_directories]
        writer.copy_tree(MergedDirectory((), layers))
        return extractor.finish_layer()._replace(needs_fixup=False)


class _FileDataReader:
    """Reads the file at `host_path` on demand, since most entries have no data."""

    def __init__(self, host_path: bytes = b"") -> None:
        self._host_path = host_path
        self._offset = 0

    def read_chunk(self, max_bytes: int) -> memoryview:
        with open(self._host_path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), min(max_bytes, _MAX_READ_BYTES), self._offset)
        self._offset += len(data)
        return memoryview(data)


class _LayerWriter:
    """Copies files of existing layers into a new one, and preserves their hard links."""

    def __init__(self, extractor: LayerExtractor) -> None:
        self._extractor = extractor
        self._paths_by_inode = PathTable()

    def close(self) -> None:
        self._paths_by_inode.close()

    def copy_tree(self, directory: MergedDirectory) -> None:
        for entry, child in directory.list_children():
            self.copy_entry(entry, child.path)
            if entry.is_directory:
                self.copy_tree(child)

    def copy_entry(self, source: FileEntry, path: PathComponents) -> None:
        if not source.is_directory and source.stat_result.st_nlink > 1:
            inode = b"%d %d" % (source.stat_result.st_dev, source.stat_result.st_ino)
            first_path = self._paths_by_inode.get(inode)
            if first_path and first_path != join_path(path):
                self.create_hard_link(path, split_path(first_path))
                return
            self._paths_by_inode.put(inode, join_path(path))
        entry = build_tar_entry(source, path)
        self._extractor.extract_entry(entry, _FileDataReader(source.host_path))

    def create_hard_link(self, path: PathComponents, target: PathComponents) -> None:
        entry = tar.TarEntry(join_path(path), tar.HARD_LINK)
        entry.link_target = join_path(target)
        entry.has_attributes = False
        self._extractor.extract_entry(entry, _FileDataReader())

    def create_whiteout(self, marker_path: PathComponents) -> None:
        entry = tar.TarEntry(join_path(marker_path), tar.FILE)
        self._extractor.extract_entry(entry, _FileDataReader())


class _FixupLayerBuilder:
    """Compares the top layer with the lower layers, and writes the corrections."""

    def __init__(
        self, layer_directories: list[str], output_directory: str, writer: _LayerWriter
    ) -> None:
        self._writer = writer
        self._opaque_directories = PathTable()
        self._copied_directories = PathTable()
        self._moved_directories = PathTable()
        self._top_layer, *lower_layers, output_layer = (
            LowerLayer.open(directory, self._opaque_directories)
            for directory in (*layer_directories, output_directory)
        )
        self._top_root = MergedDirectory((), [self._top_layer])
        self._lower_root = MergedDirectory((), lower_layers)
        self._output_root = MergedDirectory((), [output_layer])
        self._link_paths = map(split_path, layer_metadata.read_paths(layer_directories[0], "links"))

    def build_layer(self) -> None:
        self._reconcile_directory(self._lower_root)
        for path, target in batched(self._link_paths, 2, strict=True):
            if self._top_root.find_entry(path):
                self._link_to_lower_file(path, target)

    def close(self) -> None:
        for table in (self._opaque_directories, self._copied_directories, self._moved_directories):
            table.close()

    def _reconcile_directory(self, lower_directory: MergedDirectory) -> None:
        """Visit the directories that the top layer has in common with `lower_directory`."""
        for name, top_entry in self._top_layer.list_children(lower_directory.path):
            if not top_entry.is_directory:
                continue
            lower_entry, lower_child = lower_directory.look_up_child(name)
            path = lower_child.path
            if lower_entry and lower_entry.is_symlink and top_entry.is_implicit:
                if (destination := self._resolve_directory(path)) is not None:
                    self._moved_directories.put(join_path(path))
                    self._copy_with_parents(lower_entry, path)
                    self._move_contents(path, destination)
            elif lower_entry and lower_entry.is_directory:
                if top_entry.is_implicit:
                    self._ensure_directory(path)
                if not self._top_layer.is_opaque(path):
                    self._reconcile_directory(lower_child)

    def _resolve_directory(self, path: PathComponents) -> PathComponents | None:
        """Follow the lower symlinks in `path`. Return None if no directory can be at the result."""
        directory = MergedDirectory((), [self._top_layer, *self._lower_root.layers])
        try:
            target = self._lower_root.resolve_path(path)
            for name in target:
                entry, directory = directory.look_up_child(name)
                if entry and not entry.is_directory:
                    return None
        except FetchError:  # a symlink loop, or too many levels
            return None
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            return None
        return target

    def _move_contents(self, source: PathComponents, destination: PathComponents) -> None:
        """Copy the contents of the top layer's directory `source` to `destination`."""
        self._ensure_directory(destination)
        if self._top_layer.is_opaque(source):
            self._writer.create_whiteout((*destination, OPAQUE_MARKER))
        for name, entry in self._top_layer.list_children(source):
            path = (*destination, name)
            if is_whiteout(entry.stat_result):
                self._writer.create_whiteout((*destination, WHITEOUT_PREFIX + name))
            elif entry.is_implicit:
                target = self._resolve_directory(path)
                self._move_contents((*source, name), path if target is None else target)
            else:
                self._copy_with_parents(entry, path)
                if entry.is_directory:
                    self._move_contents((*source, name), path)

    def _link_to_lower_file(self, link_path: PathComponents, link_target: PathComponents) -> None:
        """Give both names one copy, since a link to the original would modify a shared layer."""
        path = self._get_final_path(link_path)
        target = self._resolve_parent(link_target)
        self._ensure_directory(path[:-1])
        if self._output_root.find_entry(target) and target != path:
            self._writer.create_hard_link(path, target)
            return
        lower_entry = self._lower_root.find_entry(target)
        if not lower_entry or lower_entry.is_directory:
            raise FetchError(
                "refused",
                f"hard link {format_path(join_path(path))}: "
                f"no layer has a file {format_path(join_path(link_target))}",
            )
        merged_root = MergedDirectory((), [self._top_layer, *self._lower_root.layers])
        visible_entry = merged_root.find_entry(target)
        if visible_entry and visible_entry.host_path == lower_entry.host_path:
            self._copy_with_parents(lower_entry, target)
            self._writer.create_hard_link(path, target)
        else:  # a later entry of the top layer replaces or deletes the target
            self._copy_with_parents(lower_entry, path)

    def _resolve_parent(self, path: PathComponents) -> PathComponents:
        return (*self._lower_root.resolve_path(path[:-1]), path[-1])

    def _get_final_path(self, path: PathComponents) -> PathComponents:
        """Return where the top layer's `path` is after `_move_contents`."""
        ancestors = (join_path(path[:length]) for length in range(len(path)))
        is_moved = any(ancestor in self._moved_directories for ancestor in ancestors)
        return self._resolve_parent(path) if is_moved else path

    def _ensure_directory(self, path: PathComponents) -> None:
        """Copy the attributes of the directory `path`: overlayfs shows the topmost layer's."""
        if not path or join_path(path) in self._copied_directories:
            return
        for root in (self._top_root, self._lower_root):
            entry = root.find_entry(path)
            if entry and entry.is_directory and not entry.is_implicit:
                self._copy_with_parents(entry, path)
                return
        self._ensure_directory(path[:-1])

    def _copy_with_parents(self, source: FileEntry, path: PathComponents) -> None:
        self._ensure_directory(path[:-1])
        if source.is_directory:
            self._copied_directories.put(join_path(path))
        self._writer.copy_entry(source, path)


def build_tar_entry(source: FileEntry, path: PathComponents) -> tar.TarEntry:
    """Return the header that recreates the file `source` at `path`."""
    host_path, stat_result = source
    entry = tar.TarEntry(
        join_path(path),
        _ENTRY_TYPES[stat.S_IFMT(stat_result.st_mode)],
        mode=stat.S_IMODE(stat_result.st_mode),
        uid=stat_result.st_uid,
        gid=stat_result.st_gid,
        size=stat_result.st_size,
        mtime_ns=stat_result.st_mtime_ns,
    )
    entry.link_target = os.readlink(host_path) if source.is_symlink else b""
    entry.device = os.major(stat_result.st_rdev), os.minor(stat_result.st_rdev)
    entry.xattrs = source.read_xattrs()
    return entry
