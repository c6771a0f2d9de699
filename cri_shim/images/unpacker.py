"""Downloads the layers of resolved images, and computes the lower layers that each one mounts."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import nullcontext
from functools import partial

import msgspec

from cri_shim.config.pull import PullConfig
from cri_shim.errors import CriError, PullFailed
from cri_shim.images.blob_store import BlobStore
from cri_shim.images.fetcher import Fetcher, RegistryUnavailable, get_layer_info
from cri_shim.images.image_store import CONFIG_VERSION, ImageRecord
from cri_shim.images.progress import LayerTransfer
from cri_shim.images.resolver import LayerDescriptor, ResolvedImage
from cri_shim.images.worker_protocol import FixupJob, SquashJob, UnpackJob
from cri_shim.images.writeback import Writeback
from cri_shim.linux.mounts import MAX_LAYERS
from cri_shim.registry.manifests import compute_digest
from cri_shim.registry.types import Blob
from cri_shim.snapshots.snapshotter import Snapshotter
from cri_shim.util.concurrency import SingleFlight
from cri_shim.util.spans import record_span
lazy from cri_shim.images.lazy_pull import LazyPull

MAX_ORIGINS = 32
_KEY_PREFIXES = {FixupJob: "fix-up ", SquashJob: "squash "}
type _DownloadFunction = Callable[[LayerDescriptor, LayerTransfer], Coroutine[None, None, None]]


class ImageUnpacker:
    """Unpacks the layers of one pull or import, and references them until `close`."""

    def __init__(
        self,
        fetcher: Fetcher,
        snapshotter: Snapshotter,
        blob_store: BlobStore,
        shared_downloads: SingleFlight[LayerTransfer],
        settings: PullConfig,
    ) -> None:
        self.acquired_keys: list[str] = []
        self.blob_keys: dict[str, str] = {}
        """By the digest of each acquired blob, its layer's key, or "" for a manifest or config."""
        self._blob_store = blob_store
        self._fetcher = fetcher
        self._progress = fetcher.progress
        self._snapshotter = snapshotter
        self._layer_store = snapshotter.layer_store
        self._shared_downloads = shared_downloads
        self._settings = settings
        self.lazy_pull: LazyPull | None = None
        """Set if some of the layers are lazy ones."""
        self._layers: list[LayerDescriptor] = []
        self._accessible_layers: set[LayerDescriptor] = set()

    def close(self) -> None:
        """Release all layers."""
        self._layer_store.release_layers(self.acquired_keys)
        self._blob_store.release_blobs(self.blob_keys)

    async def acquire_layers(self, images: Iterable[ResolvedImage]) -> None:
        """Reference the layers of `images`. Call this first."""
        self._layers = list(dict.fromkeys(layer for image in images for layer in image.layers))
        await self._acquire_keys([layer.key for layer in self._layers])
        if self._settings.keep_blobs:
            await self._acquire_blobs({layer.blob.digest: layer.key for layer in self._layers})

    async def keep_blobs(self, image: ResolvedImage) -> tuple[str, ...]:
        """With `pull.keep_blobs`, add the manifests and config of `image` to its kept layers.

        Return the digests of all these blobs.
        """
        if not self._settings.keep_blobs:
            return ()
        documents = {file.digest: file.data for file in image.manifest_files}
        documents[compute_digest(image.config_file)] = image.config_file
        layer_keys = {layer.blob.digest: layer.key for layer in image.layers}
        blob_keys = dict.fromkeys(documents, "") | layer_keys
        await self._acquire_blobs(blob_keys)
        for digest, data in documents.items():
            await self._blob_store.write_blob(digest, data)
        return tuple(blob_keys)

    def has_stored_layers(self) -> bool:
        """Whether every layer is stored, and was once downloaded from this registry."""
        return all(map(self._is_stored, self._layers))

    async def confirm_stored_layers(self) -> bool:
        """Whether the registry confirms that the caller may download every layer."""

        async def confirm_layer(index: int) -> None:
            await self._confirm_access(self._layers[index])

        await self._run_concurrently(confirm_layer, len(self._layers))
        return self._accessible_layers.issuperset(self._layers) and self.has_stored_layers()

    async def unpack_image(self, image: ResolvedImage) -> ImageRecord:
        """Store and sync the layers of `image`. Return its record, which is not yet committed."""
        store = self._layer_store
        resolved_id = image.id
        with Writeback(store.layers_directory, self._progress, store.sync_semaphore) as writeback:
            with record_span("fetch layers"):
                await self._ensure_layers(list(dict.fromkeys(image.layers)))
                if self.lazy_pull:
                    image = self.lazy_pull.complete_image(image)
                keys = [layer.key for layer in image.layers]
                self._progress.stage = "settling"
                lower_layers = await self._compute_lower_layers(keys)
            all_keys = tuple(dict.fromkeys(keys + lower_layers))
            if unsynced_layers := [store[key] for key in all_keys if not store[key].is_durable]:
                self._progress.stage = "syncing"
                with record_span("sync layers"):
                    await writeback.sync_remaining(unsynced_layers)
        for layer in unsynced_layers:
            layer.is_durable = True
        size = len(image.config_file) + sum(store[key].info.size for key in all_keys)
        return ImageRecord(
            image.id,
            image.config,
            size,
            all_keys,
            tuple(lower_layers),
            config_version=CONFIG_VERSION,
            lazy_config_digest="" if image.id == resolved_id else resolved_id,
        )

    async def _acquire_keys(self, keys: list[str]) -> None:
        self._layer_store.acquire_layers(keys)
        self.acquired_keys += keys
        await self._layer_store.unregister_missing_layers(keys)

    async def _acquire_blobs(self, blob_keys: dict[str, str]) -> None:
        self._blob_store.acquire_blobs(blob_keys.keys() - self.blob_keys.keys())
        self.blob_keys |= blob_keys
        await self._blob_store.unregister_missing_blobs(blob_keys)

    async def _ensure_layers(self, layers: list[LayerDescriptor]) -> None:
        # The largest download determines the total time, so it starts first.
        layers = sorted(layers, key=lambda layer: (self._is_stored(layer), -layer.blob.size))
        progress = self._progress
        progress.transfers = [
            LayerTransfer(0 if self._is_stored(layer) else layer.blob.size) for layer in layers
        ]
        progress.stage = "downloading"
        progress.completed_layer_count = 0

        async def ensure_layer(index: int) -> None:
            if self.lazy_pull and self.lazy_pull.is_lazy(layers[index]):
                await self._ensure_lazy_layer(index, layers[index], self.lazy_pull)
            else:
                await self._ensure_layer(index, layers[index], self._download_layer)
            progress.completed_layer_count += 1

        await self._run_concurrently(ensure_layer, len(layers))

    async def _ensure_lazy_layer(
        self, index: int, layer: LayerDescriptor, lazy_pull: LazyPull
    ) -> None:
        """Reuse or create `layer`, or else extract it as an ordinary one."""

        async def create_layer(*_: object) -> None:
            await lazy_pull.create_layer(layer)
            self._layer_store[layer.key].origins = (self._get_origin(layer),)

        try:
            await self._ensure_layer(index, layer, create_layer)
        except RegistryUnavailable:
            raise
        except PullFailed as error:
            ordinary_layer = lazy_pull.replace_layer(layer, error)
            await self._acquire_keys([ordinary_layer.key])
            await self._ensure_layer(index, ordinary_layer, self._download_layer)

    async def _ensure_layer(
        self, index: int, layer: LayerDescriptor, download_layer: _DownloadFunction
    ) -> None:
        """Reuse or download `layer`. Another pull's download proves neither access nor failure."""
        download_key = f"{layer.key} {self._get_origin(layer)}"
        while not await self._confirm_access(layer):
            shared_transfer = self._shared_downloads.get_state(download_key)
            transfer = shared_transfer or LayerTransfer(layer.blob.size)
            self._progress.transfers[index] = transfer
            download = partial(download_layer, layer, transfer)
            try:
                await self._shared_downloads.join_call(download_key, transfer, download)
            except CriError:
                if not shared_transfer:
                    raise
            if not shared_transfer:
                self._accessible_layers.add(layer)
                return

    async def _confirm_access(self, layer: LayerDescriptor) -> bool:
        """Whether `layer` is reusable. The registry that sent it decides who may access it."""
        if not self._is_stored(layer):
            return False
        if layer not in self._accessible_layers and await self._fetcher.has_blob(layer.blob):
            self._accessible_layers.add(layer)
        return layer in self._accessible_layers

    async def _download_layer(self, layer: LayerDescriptor, transfer: LayerTransfer) -> None:
        """Download and verify `layer`, and extract it unless its contents are stored."""
        is_blob_needed = self._is_blob_needed(layer)
        async with self._blob_store.reserve_path() if is_blob_needed else nullcontext() as path:
            await self._run_unpack_job(layer, transfer, str(path or ""))
            if path:
                await self._blob_store.commit_blob(path, layer.blob.digest)

    async def _run_unpack_job(
        self, layer: LayerDescriptor, transfer: LayerTransfer, blob_path: str
    ) -> None:
        while True:
            with self._snapshotter.reserve_directory(layer.key) as directory:
                job = UnpackJob(
                    location=self._fetcher.location,
                    blob=layer.blob,
                    diff_id=layer.diff_id,
                    file_name=layer.file_name,
                    output_directory=(
                        "" if self._layer_store.get_layer(layer.key) else str(directory)
                    ),
                    buffer_size=self._settings.buffer_kib << 10,
                    max_layer_bytes=self._settings.max_layer_bytes,
                    blob_path=blob_path,
                )
                result = await self._fetcher.run_job(job, transfer)
                if result.is_retryable:
                    continue
                info = get_layer_info(result, _describe_blob(layer.blob))
                if job.output_directory:
                    await self._snapshotter.ingest_layer(layer.key, directory, info)
                break
        record = self._layer_store[layer.key]
        origins = dict.fromkeys((self._get_origin(layer), *record.origins))
        record.origins = tuple(origins)[:MAX_ORIGINS]

    def _describe_layer(self, key: str) -> str:
        """Name the layer `key` by its blob, as the manifest does, unless it is a generated one."""
        blob = next((layer.blob for layer in self._layers if layer.key == key), None)
        return _describe_blob(blob) if blob else f"layer {key}"

    def _get_origin(self, layer: LayerDescriptor) -> str:
        return f"{self._progress.registry}@{layer.blob.digest}"

    def _is_blob_needed(self, layer: LayerDescriptor) -> bool:
        return self._settings.keep_blobs and not self._blob_store.has_blobs([layer.blob.digest])

    def _is_stored(self, layer: LayerDescriptor) -> bool:
        if self._is_blob_needed(layer):
            return False
        record = self._layer_store.get_layer(layer.key)
        return record is not None and self._get_origin(layer) in record.origins

    async def _compute_lower_layers(self, keys: list[str]) -> list[str]:
        """Return the keys to mount, topmost first, for the layers `keys`, lowest first."""
        lower_layers: list[str] = []
        for key in keys:
            info = self._layer_store[key].info
            if info.inode_count == 1:
                continue  # an empty layer
            lower_layers = _prepend_layer(key, lower_layers)
            if info.needs_fixup:
                fixup_key = await self._generate_layer(FixupJob, lower_layers)
                lower_layers = (
                    _prepend_layer(fixup_key, lower_layers) if fixup_key else lower_layers
                )
        if (count := len(set(keys).intersection(lower_layers))) > MAX_LAYERS:
            raise PullFailed(f"the image has {count} layers, and overlayfs's limit is {MAX_LAYERS}")
        if len(lower_layers) > MAX_LAYERS:
            # Fix-up layers must not count against the limit, so merge the lowest layers into one.
            squash_key = await self._generate_layer(SquashJob, lower_layers[MAX_LAYERS - 1 :])
            return lower_layers[: MAX_LAYERS - 1] + ([squash_key] if squash_key else [])
        return lower_layers

    async def _generate_layer(
        self, job_type: type[FixupJob | SquashJob], input_keys: Sequence[str]
    ) -> str | None:
        """Return the key of the layer that `job_type` builds from `input_keys`; None if empty."""
        # JSON, because an artifact's key contains a file name, which may contain any separator.
        key = _KEY_PREFIXES[job_type] + compute_digest(msgspec.json.encode(input_keys))
        await self._acquire_keys([key])
        if self._layer_store.get_layer(key):
            return key
        self._snapshotter.acquire_layers(input_keys)
        try:
            lower_directories = await self._snapshotter.activate_layers(input_keys)
            layer_directories = [str(path.parent) for path in lower_directories]
            with self._snapshotter.reserve_directory(key) as directory:
                result = await self._fetcher.run_job(job_type(layer_directories, str(directory)))
                info = get_layer_info(result, self._describe_layer(input_keys[0]))
                if info.inode_count == 1:
                    return None
                await self._snapshotter.ingest_layer(key, directory, info)
        finally:
            self._snapshotter.release_layers(input_keys)
        return key

    async def _run_concurrently(
        self, operation: Callable[[int], Awaitable[None]], count: int
    ) -> None:
        """Call `operation` with each index below `count`, `pull.max_layers` at a time.

        The first error cancels the other calls, and is raised without an ExceptionGroup.
        """
        indexes = iter(range(count))

        async def consume_indexes() -> None:
            for index in indexes:
                await operation(index)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(count, self._settings.max_layers)):
                    group.create_task(consume_indexes())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _describe_blob(blob: Blob) -> str:
    return f"layer {blob.path or blob.digest}"


def _prepend_layer(key: str, lower_layers: list[str]) -> list[str]:
    """Overlayfs rejects a repeated directory, and the upper occurrence hides the lower one."""
    return [key, *(other_key for other_key in lower_layers if other_key != key)]
