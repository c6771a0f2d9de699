"""How one layer is stored on disk, and how it becomes an overlayfs lower directory."""

import errno
import os
from pathlib import Path
from typing import Protocol, override

from cri_shim import layout
from cri_shim.archive import layer_metadata
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.linux import mounts, syscalls
from cri_shim.linux.filesystem import closing_fd, remove_tree
from cri_shim.linux.host_info import is_in_user_namespace
from cri_shim.util import thread_pool
lazy from cri_shim.snapshots.erofs_mount import mount_layer

DIRECTORY_FORMAT = "directory"
EROFS_FORMAT = "erofs"
_EROFS_BYTES_PER_INODE = 1 << 20


class LayerFormat(Protocol):
    """Operations on `layer_directory`, whose subdirectory `fs` exists for as long as the layer."""

    async def ingest_layer(self, layer_directory: Path) -> None:
        """Complete what a pull worker wrote, before the layer is registered."""

    async def activate_layer(self, layer_directory: Path) -> None:
        """Make the layer's files readable in `fs`. It may be active already, after a restart."""

    def deactivate_layer(self, layer_directory: Path) -> None:
        """Undo `activate_layer`, if the layer is active. This runs on the event loop."""

    def get_usage(self, layer_directory: Path, info: LayerInfo) -> tuple[int, int]:
        """Return the bytes and inodes in `layer_directory`, given `info`. Must not block."""

    async def delete_layer(self, layer_directory: Path) -> None:
        """Delete `layer_directory`, which may be incomplete or missing."""


class DirectoryFormat(LayerFormat):
    """A layer that is extracted into `fs`, and therefore needs no activation."""

    @override
    async def ingest_layer(self, layer_directory: Path) -> None:
        await thread_pool.run_in_thread(_set_overlay_xattrs, layer_directory)

    @override
    async def activate_layer(self, layer_directory: Path) -> None:
        pass

    @override
    def deactivate_layer(self, layer_directory: Path) -> None:
        pass

    @override
    def get_usage(self, layer_directory: Path, info: LayerInfo) -> tuple[int, int]:
        return info.size, info.inode_count

    @override
    async def delete_layer(self, layer_directory: Path) -> None:
        await thread_pool.run_isolated(layer_directory, _delete_directory, layer_directory)


class ErofsFormat(LayerFormat):
    """A lazy layer: EROFS metadata over span files, which is mounted at `fs`."""

    @override
    async def ingest_layer(self, layer_directory: Path) -> None:
        await self.activate_layer(layer_directory)

    @override
    async def activate_layer(self, layer_directory: Path) -> None:
        await thread_pool.run_isolated(layer_directory, mount_layer, layer_directory)

    @override
    def deactivate_layer(self, layer_directory: Path) -> None:
        pass  # An unmount would drop the page cache that the next container needs.

    @override
    def get_usage(self, layer_directory: Path, info: LayerInfo) -> tuple[int, int]:
        return info.size, info.size // _EROFS_BYTES_PER_INODE + 1  # about one for each span

    @override
    async def delete_layer(self, layer_directory: Path) -> None:
        await thread_pool.run_isolated(layer_directory, _delete_directory, layer_directory)


LAYER_FORMATS: dict[str, LayerFormat] = {
    DIRECTORY_FORMAT: DirectoryFormat(),
    EROFS_FORMAT: ErofsFormat(),
}
"""By the name that layer records store."""


def _delete_directory(layer_directory: Path) -> None:
    """A directory without a record has no known format, so any may be mounted."""
    if os.path.ismount(files_directory := layer_directory / layout.LAYER_FILES_DIRECTORY):
        mounts.unmount(files_directory)
    remove_tree(layer_directory)


def _set_overlay_xattrs(layer_directory: Path) -> None:
    """Set overlayfs's attributes. This requires CAP_SYS_ADMIN, which pull workers drop."""
    namespace = "user" if is_in_user_namespace() else "trusted"
    resolve = syscalls.RESOLVE_BENEATH | syscalls.RESOLVE_NO_SYMLINKS
    with closing_fd(os.open(layer_directory, os.O_PATH)) as layer_fd:
        for list_name, attribute, value in layer_metadata.OVERLAY_XATTRS:
            for path in layer_metadata.read_paths(str(layer_directory), list_name):
                relative_path = os.path.join(layout.LAYER_FILES_DIRECTORY, os.fsdecode(path))
                try:
                    fd = syscalls.openat2(layer_fd, relative_path, os.O_DIRECTORY, resolve=resolve)
                except OSError as error:
                    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                        continue  # A later tar entry replaced the directory.
                    raise
                with closing_fd(fd):
                    os.setxattr(fd, f"{namespace}.overlay.{attribute}", value)
