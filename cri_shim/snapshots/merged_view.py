"""Reading a list of unpacked layers as overlayfs would merge them, without a mount."""

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple, Self

from cri_shim import layout
from cri_shim.archive import layer_metadata
from cri_shim.archive.directory_cursor import (
    MAX_DEPTH,
    PathComponents,
    format_path,
    is_implicit_directory,
    is_whiteout,
    join_path,
    split_path,
    walk_layer_path,
)
from cri_shim.archive.extract import NODE_XATTR_PREFIXES
from cri_shim.archive.path_table import PathTable
from cri_shim.registry.errors import FetchError


class FileEntry(NamedTuple):
    """A file of any type in one layer."""

    host_path: bytes
    stat_result: os.stat_result

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.stat_result.st_mode)

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.stat_result.st_mode)

    @property
    def is_implicit(self) -> bool:
        return is_implicit_directory(self.stat_result)

    def read_xattrs(self) -> tuple[tuple[bytes, bytes], ...]:
        """Return the extended attributes that came from the file's image."""
        return tuple(
            (name, os.getxattr(self.host_path, name, follow_symlinks=False))
            for name in map(os.fsencode, os.listxattr(self.host_path, follow_symlinks=False))
            if not name.startswith(NODE_XATTR_PREFIXES)
        )


class LowerLayer(NamedTuple):
    """The files of one unpacked layer."""

    root: bytes
    opaque_directories: PathTable
    """The host paths of opaque directories. All layers share one table."""

    @classmethod
    def open(cls, layer_directory: str, opaque_directories: PathTable) -> Self:
        """Open the layer in `layer_directory`, and add its entries to `opaque_directories`."""
        root = os.fsencode(os.path.join(layer_directory, layout.LAYER_FILES_DIRECTORY))
        layer = cls(root, opaque_directories)
        for path in layer_metadata.read_paths(layer_directory, "opaque"):
            opaque_directories.put(layer.get_host_path(split_path(path)))
        return layer

    def get_host_path(self, path: PathComponents) -> bytes:
        """Return where the layer's `path` is on the host."""
        return join_path((self.root, *path))

    def is_opaque(self, path: PathComponents) -> bool:
        """Return whether the directory `path` hides the lower layers' contents."""
        return self.get_host_path(path) in self.opaque_directories

    def list_children(self, path: PathComponents) -> Iterator[tuple[bytes, FileEntry]]:
        """Yield the name and entry of each file in the directory `path`, whiteouts included."""
        with os.scandir(self.get_host_path(path)) as entries:
            for entry in entries:
                yield entry.name, FileEntry(entry.path, entry.stat(follow_symlinks=False))


class MergedDirectory(NamedTuple):
    """A directory's path, and the layers that overlayfs merges it from, topmost first."""

    path: PathComponents
    layers: list[LowerLayer]

    def look_up_child(self, name: bytes) -> tuple[FileEntry | None, MergedDirectory]:
        """Return the visible entry for `name`, if any, and `name` as a merged directory."""
        path = (*self.path, name)
        visible_entry = None
        merged_layers = []
        for layer in self.layers:
            host_path = layer.get_host_path(path)
            try:
                entry = FileEntry(host_path, os.lstat(host_path))
            except FileNotFoundError:
                continue
            if not visible_entry and not is_whiteout(entry.stat_result):
                visible_entry = entry
            if not entry.is_directory:
                break
            merged_layers.append(layer)
            if layer.is_opaque(path):
                break
        return visible_entry, MergedDirectory(path, merged_layers)

    def list_children(self) -> Iterator[tuple[FileEntry, MergedDirectory]]:
        """Yield the result of `look_up_child` once for each visible name."""
        for layer in self.layers:
            for name, entry in layer.list_children(self.path):
                visible_entry, child = self.look_up_child(name)
                if visible_entry and visible_entry.host_path == entry.host_path:
                    yield entry, child

    def find_entry(self, path: PathComponents) -> FileEntry | None:
        """Return the visible entry at `path`, without following any symlink."""
        entry = None
        directory = self
        for name in path:
            entry, directory = directory.look_up_child(name)
        return entry

    def resolve_path(self, path: PathComponents) -> PathComponents:
        """Resolve the symlinks in `path`, with this directory as the root. It need not exist."""
        stack: list[MergedDirectory] = []  # the directories below the root

        def enter_child(name: bytes) -> bytes | None:
            entry, child = (stack[-1] if stack else self).look_up_child(name)
            if entry and entry.is_symlink:
                return os.readlink(entry.host_path)
            if len(stack) >= MAX_DEPTH:
                raise FetchError(
                    "refused",
                    f"path {format_path(join_path(path))} resolves to more than {MAX_DEPTH} levels",
                )
            stack.append(child)
            return None

        walk_layer_path(
            path,
            enter_child=enter_child,
            enter_parent=lambda: stack and stack.pop(),
            enter_root=stack.clear,
        )
        return (stack[-1] if stack else self).path
