"""Checking stored layers against their file lists, and repairing them by pulling again."""

import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, override

import msgspec
import structlog
from msgspec.structs import replace

from cri_shim.errors import CriError
from cri_shim.images.manager import ImageManager
from cri_shim.images.puller import PullRequest
from cri_shim.images.resolver import resolve_image, select_manifest
from cri_shim.images.unpacker import ImageUnpacker
from cri_shim.linux.interpreter import build_python_command
from cri_shim.linux.process import run_process
from cri_shim.registry.reference import Reference
from cri_shim.snapshots.integrity import LayerCheckResult, LayerJob
from cri_shim.snapshots.layer_format import DIRECTORY_FORMAT, EROFS_FORMAT
from cri_shim.snapshots.layer_store import LayerRecord, LayerStore
from cri_shim.snapshots.snapshotter import Snapshotter
from cri_shim.util import tasks
from cri_shim.util.concurrency import SingleFlight

log = structlog.get_logger()

_MAX_BATCH_LAYERS = 250
_MAX_BATCH_BYTES = 256 << 20
_BATCH_TIMEOUT_SECONDS = 24 * 3600

type LayerStatus = Literal["intact", "unchecked", "damaged", "repaired"]
type PullRequestBuilder = Callable[[Reference, str], Awaitable[PullRequest]]
"""Admits the pull of a reference for a handler, and returns its arguments."""


class LayerUser(NamedTuple):
    """An image, or a container's lease on one, and where it can be pulled again."""

    name: str
    layer_keys: Sequence[str]
    repo_digests: Sequence[str]
    handler: str


@dataclass
class LayerReport:
    """The state of the layer `key`."""

    key: str
    path: str = ""
    status: LayerStatus = "intact"
    unchecked_reason: str = ""
    repair_error: str = ""
    error_count: int = 0
    errors: list[tuple[str, str]] = field(default_factory=list)


class LayerVerifier:
    """Checks and repairs the layers of `users`, and references them until `close`."""

    def __init__(self, images: ImageManager, users: Iterable[LayerUser]) -> None:
        self._images = images
        self._layer_store = images.layer_store
        self.users_by_key: dict[str, list[LayerUser]] = defaultdict(list)
        for user in users:
            for key in user.layer_keys:
                self.users_by_key[key].append(user)
        self.reports = {key: LayerReport(key) for key in self.users_by_key}
        self._layer_store.acquire_layers(self.reports.keys())

    def close(self) -> None:
        """Release the layers."""
        self._layer_store.release_layers(self.reports.keys())

    async def check_layers(self) -> AsyncIterator[tuple[int, int]]:
        """Fill `reports`. Yield the checked and the total bytes as the check advances."""
        await self._layer_store.unregister_missing_layers(self.reports)
        layers = []
        for key, report in self.reports.items():
            if not (layer := self._layer_store.get_layer(key)):
                report.status = "damaged"
                report.error_count = 1
                report.errors = [("/", "the layer's directory is missing")]
                continue
            report.path = str(self._get_path(layer))
            layers.append(layer)
        total_bytes = sum(layer.info.size for layer in layers)
        checked_bytes = 0
        for batch in _batch_layers(layers):
            yield checked_bytes, total_bytes
            jobs = list(map(self._build_job, batch))
            for layer, result in zip(batch, await _run_jobs(jobs), strict=True):
                _apply_result(self.reports[layer.key], result)
                checked_bytes += layer.info.size

    async def repair_layers(
        self, build_request: PullRequestBuilder, *, include_unchecked: bool
    ) -> AsyncIterator[str]:
        """Repair the damaged layers, and with `include_unchecked` those without a list.

        Yield each reference before it is pulled with the result of `build_request`.
        """
        pending_keys = {
            key
            for key, report in self.reports.items()
            if report.status == "damaged"
            or (include_unchecked and report.status == "unchecked" and self._is_extracted(key))
        }
        errors_by_name: dict[str, str] = {}
        for key in sorted(pending_keys):
            error_message = "it was not pulled: remove its images, and import them again"
            for name, user in self._list_sources(key):
                if key in pending_keys and name not in errors_by_name:
                    yield name
                    keys = pending_keys.intersection(user.layer_keys)
                    try:
                        request = await build_request(Reference.parse(name), user.handler)
                        await self._repair_from_registry(request, keys)
                    except (CriError, OSError) as error:
                        errors_by_name[name] = str(error)
                    pending_keys -= {key for key in keys if self.reports[key].status == "repaired"}
                error_message = errors_by_name.get(name, error_message)
            if key in pending_keys:
                self.reports[key].repair_error = error_message

    def _is_extracted(self, key: str) -> bool:
        layer = self._layer_store.get_layer(key)
        return layer is not None and layer.format_name == DIRECTORY_FORMAT

    def _get_path(self, layer: LayerRecord) -> Path:
        return self._layer_store.get_layer_path(layer.directory_name)

    def _build_job(self, layer: LayerRecord) -> LayerJob:
        is_lazy = layer.format_name == EROFS_FORMAT
        return LayerJob(str(self._get_path(layer)), layer.info.inode_count, is_lazy=is_lazy)

    def _list_sources(self, key: str) -> Iterator[tuple[str, LayerUser]]:
        return ((name, user) for user in self.users_by_key[key] for name in user.repo_digests)

    async def _repair_from_registry(self, request: PullRequest, keys: set[str]) -> None:
        if damaged_keys := set(filter(self._is_extracted, keys)):
            with closing(_StagingStore(self._layer_store, damaged_keys)) as staging_store:
                await self._extract_image(request, staging_store)
                await tasks.run_shielded(self._replace_files(damaged_keys, staging_store.detach()))
        if remaining_keys := keys - damaged_keys:
            await self._pull_layers(request, remaining_keys)

    async def _pull_layers(self, request: PullRequest, keys: set[str]) -> None:
        """Pull `keys`, which are missing or lazy, as new layers. Mounts keep the old spans open."""
        puller = self._images.puller
        if lazy_keys := set(filter(self._layer_store.get_layer, keys)):
            async with puller.open_artifact(request):  # Delete nothing that cannot be pulled.
                for key in lazy_keys:
                    self._layer_store.unregister_layer(key)
        image_id = await puller.pull_image(request)
        image = self._images.image_store.get_image(image_id)
        for key in keys:
            # An image that is no longer pulled lazily has an extracted layer, with another key.
            if not image or key in image.layer_keys:
                self.reports[key].path = str(self._get_path(self._layer_store[key]))
            self._mark_repaired(key)

    async def _extract_image(self, request: PullRequest, staging_store: LayerStore) -> None:
        """Unpack the layers of `request` that `staging_store` lacks, without recording an image."""
        puller = self._images.puller
        async with puller.open_artifact(request) as (fetcher, _):
            platform = puller.get_platform(request.handler)
            digest, manifest = await select_manifest(fetcher, request.reference.digest, platform)
            image = await resolve_image(fetcher, digest, manifest)
            settings = replace(puller.config.pull, keep_blobs=False)
            blob_store = puller.image_store.blob_store
            unpacker = ImageUnpacker(
                fetcher, Snapshotter(staging_store), blob_store, SingleFlight(), settings
            )
            await unpacker.acquire_layers([image])
            await puller.download_queue.run_download(
                fetcher.progress, lambda: unpacker.unpack_image(image)
            )

    async def _replace_files(self, keys: set[str], sources: dict[str, LayerRecord]) -> None:
        try:
            for key in keys:
                if key not in sources:
                    raise CriError(f"the image no longer produces the layer {key}")
                layer = self._layer_store[key]
                job = self._build_job(layer)
                await _run_jobs([job._replace(source_directory=str(self._get_path(sources[key])))])
                await layer.format.ingest_layer(self._get_path(layer))
                (result,) = await _run_jobs([job])
                if result.error_count:
                    path, description = result.errors[0]
                    raise CriError(f"after the repair, {path!r} is still wrong: {description}")
                self._mark_repaired(key)
        finally:
            for source in sources.values():
                self._layer_store.discard_directory(source.directory_name)

    def _mark_repaired(self, key: str) -> None:
        report = self.reports[key]
        report.status = "repaired"
        report.unchecked_reason = ""
        log.info("layer repaired", layer=key, path=report.path, files=report.error_count)


class _StagingStore(LayerStore):
    """A copy of `layer_store` without `excluded_keys`, so that an unpacker extracts those again.

    It writes no record. `layer_store` deletes the directories that are created in it.
    """

    def __init__(self, layer_store: LayerStore, excluded_keys: set[str]) -> None:
        super().__init__(layer_store.layers_directory.parent, layer_store._store)
        self._parent = layer_store
        self._shared_keys = {layer.key for layer in layer_store} - excluded_keys
        self._new_layers: dict[str, LayerRecord] = {}
        layer_store.acquire_layers(self._shared_keys)
        self.acquire_layers(self._shared_keys)
        for key in self._shared_keys:
            super().register_layer(msgspec.structs.replace(layer_store[key]))

    @override
    def register_layer(self, layer: LayerRecord) -> None:
        super().register_layer(layer)
        if self.get_layer(layer.key) is layer:
            self._new_layers[layer.key] = layer

    @override
    def discard_directory(self, directory_name: str) -> None:
        self._parent.discard_directory(directory_name)

    def detach(self) -> dict[str, LayerRecord]:
        """Return the new layers by key. The caller must discard their directories."""
        layers = self._new_layers
        self._new_layers = {}
        return layers

    @override
    def close(self) -> None:
        for layer in self.detach().values():
            self.discard_directory(layer.directory_name)
        self._parent.release_layers(self._shared_keys)


def _batch_layers(layers: Iterable[LayerRecord]) -> Iterator[list[LayerRecord]]:
    """Group `layers`, so that small ones share a process and progress is still reported."""
    batch: list[LayerRecord] = []
    batch_bytes = 0
    for layer in layers:
        batch.append(layer)
        batch_bytes += layer.info.size
        if len(batch) >= _MAX_BATCH_LAYERS or batch_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


async def _run_jobs(jobs: list[LayerJob]) -> list[LayerCheckResult]:
    result = await run_process(
        build_python_command("cri_shim.snapshots.integrity", *sys.path),
        stdin=msgspec.json.encode(jobs),
        timeout=_BATCH_TIMEOUT_SECONDS,
    )
    if result.exit_code:
        cause = result.error_message.splitlines()[-1]
        raise CriError(f"cannot check or repair the layer {jobs[0].directory}: {cause}")
    return msgspec.json.decode(result.stdout, type=list[LayerCheckResult])


def _apply_result(report: LayerReport, result: LayerCheckResult) -> None:
    report.error_count = result.error_count
    report.errors = result.errors
    if result.error_count:
        report.status = "damaged"
    elif result.unchecked_reason:
        report.status = "unchecked"
        report.unchecked_reason = result.unchecked_reason
