"""The lifecycle of layers in any `LayerFormat`: ingestion, activation, usage and deletion."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cri_shim import layout
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.snapshots.layer_format import DIRECTORY_FORMAT, LAYER_FORMATS
from cri_shim.snapshots.layer_store import LayerRecord, LayerStore


class Snapshotter:
    """Turns stored layers into lower directories for `overlay.OverlayMounter`.

    A reader calls `acquire_layers`, `activate_layers` and `release_layers`, in that order. A layer
    is deactivated when its last reader releases it, and deleted when no image refers to it either.
    """

    def __init__(self, layer_store: LayerStore) -> None:
        self.layer_store = layer_store
        self._reader_counts: Counter[str] = Counter()
        self._active_layers: dict[str, LayerRecord] = {}

    @contextmanager
    def reserve_directory(self, key: str = "") -> Iterator[Path]:
        """Yield a path for the new layer `key`. It is deleted on exit unless it was ingested."""
        directory_name = os.urandom(12).hex()
        try:
            yield self.layer_store.get_layer_path(directory_name)
        finally:
            layer = self.layer_store.get_layer(key)
            if not layer or layer.directory_name != directory_name:
                self.layer_store.discard_directory(directory_name)

    async def ingest_layer(
        self, key: str, directory: Path, info: LayerInfo, format_name: str = DIRECTORY_FORMAT
    ) -> None:
        """Register `directory`, from `reserve_directory`, as the layer `key` unless it exists."""
        await LAYER_FORMATS[format_name].ingest_layer(directory)
        layer = LayerRecord(key, directory.name, info, format_name=format_name)
        self.layer_store.register_layer(layer)

    def acquire_layers(self, keys: Sequence[str]) -> None:
        """Add a reader to each layer in `keys`. This does no I/O."""
        self.layer_store.acquire_layers(keys)
        self._reader_counts.update(keys)

    def has_readers(self, key: str) -> bool:
        """Whether the layer `key` is acquired."""
        return self._reader_counts[key] > 0

    async def activate_layers(self, keys: Sequence[str]) -> list[Path]:
        """Return the lower directory of each acquired layer in `keys`, or one empty directory.

        Raise ImageNotFound if a layer was deleted.
        """
        directories = []
        for key in keys:
            layer = self.layer_store[key]
            layer_directory = self.layer_store.get_layer_path(layer.directory_name)
            if self._active_layers.get(key) is not layer:
                await layer.format.activate_layer(layer_directory)
                self._active_layers[key] = layer
            directories.append(layer_directory / layout.LAYER_FILES_DIRECTORY)
        return directories or [self.layer_store.empty_directory]

    def release_layers(self, keys: Sequence[str]) -> None:
        """Remove a reader from each layer in `keys`, and deactivate those that have none left."""
        self._reader_counts.subtract(keys)
        for key in keys:
            if self._reader_counts[key] <= 0:
                del self._reader_counts[key]
                self._deactivate_layer(key)
        self.layer_store.release_layers(keys)

    def get_usage(self) -> tuple[int, int]:
        """Return the bytes and inodes of all layers."""
        usages = [
            layer.format.get_usage(
                self.layer_store.get_layer_path(layer.directory_name), layer.info
            )
            for layer in self.layer_store
        ]
        return sum(size for size, _ in usages), sum(inode_count for _, inode_count in usages)

    def _deactivate_layer(self, key: str) -> None:
        self._active_layers.pop(key, None)
        # The previous daemon may have activated a layer that is not in `_active_layers`.
        if layer := self.layer_store.get_layer(key):
            layer.format.deactivate_layer(self.layer_store.get_layer_path(layer.directory_name))
