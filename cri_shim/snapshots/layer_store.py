"""Layer records and their reference counts. Each layer is stored once.

A layer's directory has a random name and never moves. Its record is written after its data is
synced, and deleted before its data. A directory without a record is garbage at the next start.
"""

import asyncio
import errno
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
import structlog

from cri_shim import layout
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.errors import ImageNotFound
from cri_shim.linux import syscalls
from cri_shim.snapshots.layer_format import DIRECTORY_FORMAT, LAYER_FORMATS, LayerFormat
from cri_shim.store import RecordChange, Store
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()
_RETRY_SECONDS = 10
_RESOLVE_CACHED = 0x20
MAX_SYNC_THREADS = 8


class LayerRecord(msgspec.Struct, array_like=True, gc=False):
    """Stored as an array, so new fields go last and need a default."""

    key: str
    """The diff ID. Artifacts, generated layers and lazy layers have a prefixed digest instead."""
    directory_name: str
    info: LayerInfo
    origins: tuple[str, ...] = ()
    """Each REGISTRY@DIGEST that was downloaded and verified to be this layer."""
    is_durable: bool = False
    """Whether its data is synced to disk, which its record requires."""
    format_name: str = DIRECTORY_FORMAT

    @property
    def format(self) -> LayerFormat:
        return LAYER_FORMATS[self.format_name]


class LayerStore:
    """The layers below `images_directory`. Unreferenced layers are deleted in the background."""

    def __init__(self, images_directory: Path, store: Store) -> None:
        self.layers_directory = images_directory / layout.LAYERS_DIRECTORY
        self.empty_directory = images_directory / layout.EMPTY_DIRECTORY
        self.sync_semaphore = asyncio.Semaphore(MAX_SYNC_THREADS)
        self._store = store
        self._table = store.open_table("layer", LayerRecord)
        self._layers: dict[str, LayerRecord] = {}
        self._recorded_keys: set[str] = set()
        self._reference_counts: Counter[str] = Counter()
        self._garbage: asyncio.Queue[LayerRecord] = asyncio.Queue()
        self._collector_task: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, images_directory: Path, store: Store) -> Self:
        """Load the records in `store`, and queue directories that have none for deletion."""
        self = cls(images_directory, store)
        directory_names = set(await thread_pool.run_in_thread(self._scan_directories))
        for layer in (await self._table.load_records()).values():
            if layer.directory_name in directory_names and layer.key not in self._layers:
                self._layers[layer.key] = layer
            else:
                self._garbage.put_nowait(layer)
            directory_names.discard(layer.directory_name)
        for directory_name in directory_names:
            self.discard_directory(directory_name)
        self.mark_recorded(self._layers)
        await self.unregister_missing_layers()
        return self

    def start_garbage_collection(self) -> None:
        """Start deleting unreferenced layers. Call after all stored references are restored."""
        self._collector_task = tasks.start_monitored_task(self._collect_garbage())
        self._unregister_unreferenced(list(self._layers))

    def close(self) -> None:
        """Stop the garbage collection."""
        if self._collector_task:
            self._collector_task.cancel()

    def __iter__(self) -> Iterator[LayerRecord]:
        return iter(self._layers.values())

    def get_layer(self, key: str) -> LayerRecord | None:
        """Return the layer `key`, or None if it is not registered."""
        return self._layers.get(key)

    def __getitem__(self, key: str) -> LayerRecord:
        if layer := self._layers.get(key):
            return layer
        raise ImageNotFound(
            f"layer {key} was deleted from {self.layers_directory}: pull the image again"
        )

    def has_recorded_layers(self, keys: Iterable[str]) -> bool:
        """Whether all of `keys` are stored with a record. A restart deletes any other layer."""
        return self._recorded_keys.issuperset(keys)

    def mark_recorded(self, keys: Iterable[str]) -> None:
        """Note that the changes from `build_record_changes(keys)` are committed."""
        self._recorded_keys.update(self._layers.keys() & keys)

    def mark_absent(self, key: str) -> None:
        """Make the images of the layer `key` count as absent, until `mark_recorded`."""
        self._recorded_keys.discard(key)

    async def unregister_missing_layers(self, keys: Iterable[str] | None = None) -> None:
        """Unregister the layers in `keys` (default: all) whose files another process deleted.

        Their reference counts stay, so a new copy serves every image that shares the layer.
        Only paths that are not in the kernel's dentry cache are checked in a thread.
        """
        layers = self._layers.values() if keys is None else filter(None, map(self.get_layer, keys))
        uncached = [layer for layer in layers if not _is_cached(self._get_files_path(layer))]
        if (
            not uncached
            and _is_cached(str(self.layers_directory))
            and _is_cached(str(self.empty_directory))
        ):
            return
        for layer in await thread_pool.run_isolated(
            self.layers_directory, self._find_missing_layers, uncached
        ):
            if self.get_layer(layer.key) is layer:
                log.warning(
                    "layer directory is missing; its images are absent until it is pulled again",
                    layer=layer.key,
                    path=self._get_files_path(layer),
                )
                self.unregister_layer(layer.key)

    def get_layer_path(self, directory_name: str) -> Path:
        """Return the path of the layer directory `directory_name`."""
        return self.layers_directory / directory_name

    def list_files_paths(self, keys: Iterable[str]) -> list[str]:
        """Return the directory with the files of each registered layer in `keys`."""
        return list(map(self._get_files_path, filter(None, map(self.get_layer, keys))))

    def acquire_layers(self, keys: Iterable[str]) -> None:
        """Add a reference to each of `keys`, which need not be registered yet."""
        self._reference_counts.update(keys)

    def release_layers(self, keys: Iterable[str]) -> None:
        """Remove a reference from each of `keys`, and delete the layers that have none left."""
        keys = list(keys)
        self._reference_counts.subtract(keys)
        self._unregister_unreferenced(keys)

    def register_layer(self, layer: LayerRecord) -> None:
        """Add `layer`, unless its key is unreferenced or already registered."""
        if self._reference_counts[layer.key] > 0:
            self._layers.setdefault(layer.key, layer)

    def unregister_layer(self, key: str) -> None:
        """Delete the layer `key` even if it is referenced, which makes its images absent."""
        self._recorded_keys.discard(key)
        if layer := self._layers.pop(key, None):
            self._garbage.put_nowait(layer)

    def discard_directory(self, directory_name: str) -> None:
        """Queue `directory_name`, which belongs to no registered layer, for deletion."""
        self._garbage.put_nowait(LayerRecord("", directory_name, LayerInfo()))

    async def wait_for_garbage_collection(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the queued deletions."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._garbage.join(), timeout)

    def build_record_changes(self, keys: Iterable[str]) -> list[RecordChange]:
        """Return the changes that record the layers in `keys`, whose data must be synced."""
        return [self._table.build_change(self[key].directory_name, self[key]) for key in keys]

    def _scan_directories(self) -> list[str]:
        self._create_directories()
        self.empty_directory.chmod(0o755)
        return [entry.name for entry in self.layers_directory.iterdir() if entry.is_dir()]

    def _create_directories(self) -> None:
        # Mode 0700, because layers contain setuid executables and device nodes.
        self.layers_directory.parent.mkdir(0o700, exist_ok=True)
        self.layers_directory.mkdir(0o700, exist_ok=True)
        with suppress(FileExistsError):
            self.empty_directory.mkdir()
            self.empty_directory.chmod(0o755)

    def _get_files_path(self, layer: LayerRecord) -> str:
        return f"{self.layers_directory}/{layer.directory_name}/{layout.LAYER_FILES_DIRECTORY}"

    def _find_missing_layers(self, layers: list[LayerRecord]) -> list[LayerRecord]:
        with suppress(OSError):  # a status must work on a full disk; a pull reports its own error
            self._create_directories()
        return [layer for layer in layers if _is_missing(self._get_files_path(layer))]

    def _unregister_unreferenced(self, keys: list[str]) -> None:
        for key in keys:
            if self._reference_counts[key] <= 0:
                del self._reference_counts[key]
                if self._collector_task:
                    self.unregister_layer(key)

    async def _collect_garbage(self) -> None:
        while True:
            batch = [await self._garbage.get()]
            batch += [self._garbage.get_nowait() for _ in range(self._garbage.qsize())]
            # On a full disk, layers without records free the space needed to delete records.
            await self._delete_layers([layer for layer in batch if not layer.is_durable])
            await self._delete_layers([layer for layer in batch if layer.is_durable])
            for _ in batch:
                self._garbage.task_done()

    async def _delete_layers(self, layers: list[LayerRecord]) -> None:
        """Retry after any error, such as a thread limit: an exception would end the collector."""
        try:
            if changes := [
                self._table.build_change(layer.directory_name, None)
                for layer in layers
                if layer.is_durable
            ]:
                await self._store.commit(*changes, durable=True)
        except Exception as error:
            self._schedule_retry(layers, error)
            return
        for layer in layers:
            try:
                await layer.format.delete_layer(self.get_layer_path(layer.directory_name))
            except Exception as error:
                self._schedule_retry([layer], error)

    def _schedule_retry(self, layers: list[LayerRecord], error: Exception) -> None:
        log.warning("cannot delete unused layers yet", error=str(error))
        for layer in layers:
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._garbage.put_nowait, layer)


def _is_cached(directory: str) -> bool:
    """Whether the dentry cache has `directory`. This does no I/O, so the event loop may call it."""
    flags = os.O_PATH | os.O_DIRECTORY
    try:
        os.close(syscalls.openat2(syscalls.AT_FDCWD, directory, flags, resolve=_RESOLVE_CACHED))
    except OSError:
        return False
    return True


def _is_missing(directory: str) -> bool:
    """An error such as EIO may be transient, so it does not count as a deletion."""
    try:
        return not stat.S_ISDIR(os.stat(directory).st_mode)
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ENOTDIR)
