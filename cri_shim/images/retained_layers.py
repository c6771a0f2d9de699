"""Keeps the layers that failed or cancelled pulls completed, so that their retries resume."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cri_shim.images.blob_store import BlobStore
from cri_shim.snapshots.layer_format import DIRECTORY_FORMAT
from cri_shim.snapshots.layer_store import LayerStore

RETENTION_SECONDS = 15 * 60  # kubelet's back-off between pulls is at most 5 minutes.
MAX_FILESYSTEM_FRACTION = 0.1


class _Entry(NamedTuple):
    size: int
    blob_digests: list[str]
    expiry_timer: asyncio.TimerHandle


class RetainedLayers:
    """References to layers of no image, for RETENTION_SECONDS and up to `max_bytes` in total.

    These layers have no record, so a restart deletes them.
    """

    def __init__(self, layer_store: LayerStore, blob_store: BlobStore) -> None:
        self._blob_store = blob_store
        self.max_bytes = 0
        self._layer_store = layer_store
        self._entries: dict[str, _Entry] = {}  # by key, oldest first

    def retain_layers(self, keys: Iterable[str], blob_keys: Mapping[str, str]) -> None:
        """Keep the complete, unrecorded layers among `keys`, and evict the oldest if necessary.

        `blob_keys` has the layer key of each kept blob. A blob is retained with its layer.
        """
        loop = asyncio.get_running_loop()
        for key in keys:
            layer = self._layer_store.get_layer(key)
            if not layer or self._layer_store.has_recorded_layers([key]):
                continue
            if layer.format_name != DIRECTORY_FORMAT:
                continue  # A lazy layer is quick to create, and would go on downloading.
            digests = [digest for digest, layer_key in blob_keys.items() if layer_key == key]
            size = layer.info.size + self._blob_store.get_usage(digests)[0]
            if size <= self.max_bytes:
                self._layer_store.acquire_layers([key])
                self._blob_store.acquire_blobs(digests)
                self.release_layers([key])  # the entry of an earlier attempt
                timer = loop.call_later(RETENTION_SECONDS, self.release_layers, [key])
                self._entries[key] = _Entry(size, digests, timer)
        total_bytes = sum(entry.size for entry in self._entries.values())
        while total_bytes > self.max_bytes:
            key, entry = next(iter(self._entries.items()))
            total_bytes -= entry.size
            self.release_layers([key])

    def release_layers(self, keys: Iterable[str]) -> None:
        """Stop keeping the layers in `keys`."""
        for key in keys:
            if entry := self._entries.pop(key, None):
                entry.expiry_timer.cancel()
                self._layer_store.release_layers([key])
                self._blob_store.release_blobs(entry.blob_digests)

    def release_all_layers(self) -> None:
        """Stop keeping any layer."""
        self.release_layers(list(self._entries))
