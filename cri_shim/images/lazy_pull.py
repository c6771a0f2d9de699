"""Decides which layers of one pull are lazy, and creates them from their tables of contents."""

import asyncio
import re
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace

import msgspec
import structlog

from cri_shim.errors import CriError, PullFailed
from cri_shim.images import prefetch_list
from cri_shim.images.fetcher import Fetcher, get_layer_info
from cri_shim.images.lazy_layers import LayerSource, LazyLayers
from cri_shim.images.puller import Puller, PullRequest
from cri_shim.images.resolver import LayerDescriptor, ResolvedImage
from cri_shim.images.worker.span_protocol import FileRanges
from cri_shim.images.worker_protocol import TocJob, TocLocation
from cri_shim.registry import manifests
from cri_shim.registry.types import RegistryLocation
from cri_shim.util import tasks

log = structlog.get_logger()
MIN_LAZY_BLOB_BYTES = 4 << 20
"""A smaller blob downloads in about the time that its requests on demand would take."""
MAX_REASONS = 16
_PREFETCH_LIST_TIMEOUT_SECONDS = 30
_ZSTD_DIGEST_ANNOTATION = "io.github.containers.zstd-chunked.manifest-checksum"
_ZSTD_POSITION_ANNOTATION = "io.github.containers.zstd-chunked.manifest-position"
_ESTARGZ_DIGEST_ANNOTATION = "containerd.io/snapshot/stargz/toc.digest"
_ZSTD_POSITION_PATTERN = r"([0-9]{1,18}):([1-9][0-9]{0,17}):[0-9]{1,18}:1"
_TOC_DIGEST_PATTERN = "sha256:[0-9a-f]{64}"


class LazyPull:
    """The lazy part of the pull `request`, which reads from `fetcher`."""

    def __init__(
        self, puller: Puller, lazy_layers: LazyLayers, fetcher: Fetcher, request: PullRequest
    ) -> None:
        assert isinstance(fetcher.location, RegistryLocation)
        self._puller = puller
        self._lazy_layers = lazy_layers
        self._fetcher = fetcher
        self._location = fetcher.location
        self._source = LayerSource(str(request.reference), request.credentials)
        self._tocs: dict[str, TocLocation] = {}  # by the key of each lazy layer
        self._replaced_keys: set[str] = set()
        self._prefetch_files: FileRanges = {}

    async def select_layers(self, image: ResolvedImage, stack: AsyncExitStack) -> ResolvedImage:
        """Return `image` with the keys of its lazy layers. Closing `stack` ends the pull."""
        manifest = manifests.parse_manifest(image.manifest_files[-1].data, "the manifest")
        if self._puller.config.pull.keep_blobs:
            return self._reject_image(image, "pull.keep_blobs needs the whole blobs")
        if not all(layer.diff_id for layer in image.layers):
            return self._reject_image(image, "it is an artifact, which has no diff IDs")
        if cause := await self._lazy_layers.probe_kernel():
            return self._reject_image(image, cause)
        layers = list(map(self._select_layer, image.layers, manifest.layers or (), strict=True))
        if self._tocs:
            await stack.enter_async_context(self._lazy_layers.serve_pull())
            digests = [file.digest for file in reversed(image.manifest_files)]
            tasks.start_monitored_task(self._load_prefetch_list(digests))
        return image._replace(layers=layers)

    def is_lazy(self, layer: LayerDescriptor) -> bool:
        """Whether `select_layers` made `layer` a lazy one."""
        return layer.key in self._tocs

    async def create_layer(self, layer: LayerDescriptor) -> None:
        """Create and mount the lazy `layer`. Raise PullFailed if it must be extracted instead."""
        snapshotter = self._puller.snapshotter
        with snapshotter.reserve_directory(layer.key) as directory:
            job = TocJob(
                self._location,
                layer.blob,
                self._tocs[layer.key],
                layer.diff_id,
                self._source.image,
                str(directory),
                self._puller.config.pull.max_layer_bytes,
            )
            result = await self._fetcher.run_job(job)
            info = get_layer_info(result, f"layer {layer.blob.digest}")
            try:
                await self._lazy_layers.ingest_layer(
                    layer.key, directory, info, self._source, self._location
                )
            except OSError as error:
                raise PullFailed(f"layer {layer.blob.digest}: cannot mount it: {error}") from error
        if self._prefetch_files:
            self._lazy_layers.prefetch_files([layer.key], self._prefetch_files)

    def replace_layer(self, layer: LayerDescriptor, error: CriError) -> LayerDescriptor:
        """Return the ordinary form of `layer`, for which `create_layer` raised `error`."""
        self._add_reason(str(error))
        self._replaced_keys.add(layer.key)
        return layer._replace(key=layer.diff_id)

    def complete_image(self, image: ResolvedImage) -> ResolvedImage:
        """Return `image` with the keys that its layers were stored under, and the id for them.

        A config's digest does not cover a TOC, so another manifest could take that id.
        """
        layers = [
            layer._replace(key=layer.diff_id) if layer.key in self._replaced_keys else layer
            for layer in image.layers
        ]
        tocs = [self._tocs.get(layer.key) for layer in layers]
        if not any(tocs):
            return image._replace(layers=layers)
        identity = [
            toc and (layer.blob.digest, toc.digest) for layer, toc in zip(layers, tocs, strict=True)
        ]
        image_id = manifests.compute_digest(msgspec.json.encode(["lazy", image.id, identity]))
        return image._replace(id=image_id, layers=layers)

    async def start_background_download(self) -> None:
        """Give the credentials to the reaper, and download the rest. Call before the commit."""
        await self._lazy_layers.set_source(self._tocs, self._source, self._location)
        self._lazy_layers.start_background_download(self._tocs, self._fetcher.progress)

    def _select_layer(
        self, layer: LayerDescriptor, descriptor: manifests.Descriptor
    ) -> LayerDescriptor:
        layer_store = self._puller.layer_store
        toc = find_toc(descriptor)
        # With the registry, because knowing a TOC's digest is no proof of access to another's blob.
        key = f"lazy {self._location.registry} {layer.blob.digest} {toc and toc.digest} {layer.key}"
        if not layer_store.get_layer(key) and (
            layer_store.get_layer(layer.key)
            or self._lazy_layers.find_verified_key(layer.diff_id)
            or layer.blob.size < MIN_LAZY_BLOB_BYTES
        ):
            return layer
        if not toc:
            self._add_reason(f"layer {layer.blob.digest}: it has no table of contents")
        elif cause := self._lazy_layers.rejection_causes.get(key):
            self._add_reason(f"layer {layer.blob.digest}: {cause}")
        else:
            self._tocs[key] = toc
            return layer._replace(key=key)
        return layer

    def _reject_image(self, image: ResolvedImage, reason: str) -> ResolvedImage:
        self._add_reason(reason)
        return image

    def _add_reason(self, reason: str) -> None:
        progress = self._fetcher.progress
        if len(progress.not_lazy_reasons) < MAX_REASONS:
            progress.not_lazy_reasons.append(reason)
            log.info("not pulled lazily", image=progress.image, reason=reason)

    async def _load_prefetch_list(self, digests: list[str]) -> None:
        """A list is a hint, so the pull neither waits for it nor fails with it."""
        progress = replace(self._fetcher.progress, fallbacks=[])
        with (
            closing(self._puller.create_fetcher(self._location, progress)) as fetcher,
            suppress(CriError, TimeoutError),
        ):
            async with asyncio.timeout(_PREFETCH_LIST_TIMEOUT_SECONDS):
                self._prefetch_files = await prefetch_list.fetch_prefetch_list(fetcher, digests)
        if self._prefetch_files:
            log.info("prefetch list found", image=progress.image, files=len(self._prefetch_files))
            self._lazy_layers.prefetch_files(self._tocs, self._prefetch_files)


def find_toc(descriptor: manifests.Descriptor) -> TocLocation | None:
    """Return the table of contents that the annotations of the layer `descriptor` name."""
    digest = descriptor.get_annotation(_ZSTD_DIGEST_ANNOTATION)
    position = re.fullmatch(
        _ZSTD_POSITION_PATTERN, descriptor.get_annotation(_ZSTD_POSITION_ANNOTATION)
    )
    if position and re.fullmatch(_TOC_DIGEST_PATTERN, digest):
        return TocLocation(digest, int(position[1]), int(position[2]))
    digest = descriptor.get_annotation(_ESTARGZ_DIGEST_ANNOTATION)
    return TocLocation(digest) if re.fullmatch(_TOC_DIGEST_PATTERN, digest) else None
