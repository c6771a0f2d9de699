"""The access of one pull or import to its content source.

Manifests and configs are small and are read in a thread, so a stored image needs no worker.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.errors import CriError, ImageNotFound, PullFailed, ResourceExhausted
from cri_shim.images.manifest_cache import ManifestCache
from cri_shim.images.progress import LayerTransfer, PullProgress
from cri_shim.images.worker_pool import WorkerPool
from cri_shim.images.worker_protocol import Job, JobResult
from cri_shim.registry import manifests, types
from cri_shim.registry.content import ContentSource, open_source
from cri_shim.registry.errors import FetchError, FetchErrorCause
from cri_shim.registry.manifests import (
    MAX_CONFIG_BYTES,
    MAX_MANIFEST_BYTES,
    Descriptor,
    Manifest,
    ManifestFile,
)
from cri_shim.util import thread_pool


class RegistryUnavailable(PullFailed):
    """No endpoint of the registry answered."""

    reason = "REGISTRY_UNAVAILABLE"


_ERROR_TYPES: dict[FetchErrorCause, type[CriError]] = {
    "unavailable": RegistryUnavailable,
    "not_found": ImageNotFound,
    "full": ResourceExhausted,
}


class Fetcher:
    """Reads from `location`, and runs jobs in workers below `cgroup` ("" for the daemon's)."""

    def __init__(
        self,
        location: types.SourceLocation,
        progress: PullProgress,
        worker_pool: WorkerPool,
        cgroup: str,
        manifest_cache: ManifestCache,
    ) -> None:
        self.location = location
        self.progress = progress
        self._worker_pool = worker_pool
        self._cgroup = cgroup
        self._manifest_cache = manifest_cache
        self._loop = asyncio.get_running_loop()
        self._source: ContentSource | None = None

    async def resolve_digest(self, tag_or_digest: str) -> str:
        """Return the digest of the manifest `tag_or_digest`, if the caller may access it."""
        return await self._call_source(
            f"manifest {tag_or_digest}",
            lambda source: source.resolve_digest(tag_or_digest, MAX_MANIFEST_BYTES),
        )

    async def fetch_manifest(
        self, tag_or_digest: str, size: int | None = None
    ) -> tuple[str, Manifest]:
        """Return the digest and contents of the manifest `tag_or_digest`, of `size` if given."""
        file, manifest = await self.fetch_manifest_file(tag_or_digest, size)
        return file.digest, manifest

    async def fetch_manifest_file(
        self, tag_or_digest: str, size: int | None = None
    ) -> tuple[ManifestFile, Manifest]:
        """Like `fetch_manifest`, but return the manifest's bytes with its digest."""
        description = f"manifest {tag_or_digest}"
        fetch = partial(
            self._call_source,
            description,
            lambda source: source.read_manifest(f"manifests/{tag_or_digest}", MAX_MANIFEST_BYTES),
        )
        is_digest = ":" in tag_or_digest
        if is_digest and isinstance(self.location, types.RegistryLocation):
            name = f"{self.location.registry}/{self.location.repository}@{tag_or_digest}"
            data = await self._manifest_cache.read_manifest(name, fetch)
        else:
            data = await fetch()
        if size not in (None, len(data)):
            raise PullFailed(f"{description}: wrong size: {len(data)} bytes instead of {size}")
        digest = tag_or_digest if is_digest else manifests.compute_digest(data)
        manifest = manifests.parse_manifest(data, description)
        return ManifestFile(digest, manifest.get_media_type(), data), manifest

    async def fetch_referrer_pages(self, digest: str) -> AsyncIterator[list[Descriptor]]:
        """Yield each endpoint's pages of the manifests that refer to `digest`."""
        description = f"referrers of {digest}"
        pages = await self._call_source(
            description, lambda source: source.iterate_referrers(digest, MAX_MANIFEST_BYTES)
        )
        while (data := await run_request(description, lambda: next(pages, None))) is not None:
            with suppress(PullFailed):  # A malformed page must not hide another endpoint's.
                yield manifests.parse_manifest(data, description).manifests or []

    async def read_blob(self, blob: types.Blob, blob_type: str) -> bytes:
        """Return the verified contents of the small `blob`. Errors call it `blob_type`."""
        return await self._call_source(
            f"{blob_type} {blob.path or blob.digest}",
            lambda source: source.read_blob(blob, MAX_CONFIG_BYTES),
        )

    async def has_blob(self, blob: types.Blob) -> bool:
        """Whether the source confirms that the caller may download `blob`."""
        return await self._call_source(f"layer {blob.digest}", lambda source: source.has_blob(blob))

    def prestart_worker(self) -> None:
        """Start a worker while the manifests are fetched, unless it needs its own cgroup."""
        if not self._cgroup:
            self._worker_pool.prestart_worker(self.location)

    async def run_job(self, job: Job, transfer: LayerTransfer | None = None) -> JobResult:
        """Run `job` in a worker, and report the received bytes to `transfer`."""

        def record_update(update: JobResult) -> None:
            if update.endpoint_event:
                self.progress.record_event(update.endpoint_event)
            elif transfer:
                transfer.set_received_bytes(update.received_bytes)

        # A download always has a slot: its own pull's, or that of a pull which shares it.
        has_slot = transfer is not None or self.progress.has_download_slot
        result = await self._worker_pool.run_job(
            job, self._cgroup, record_update, has_slot=has_slot
        )
        if isinstance(self.location, types.RegistryLocation) and result.endpoint_state:
            self.location.endpoint_state.merge(result.endpoint_state)
        return result

    def close(self) -> None:
        """Close the connections, which fails requests in progress. Later requests reconnect."""
        if self._source:
            self._source.close()
            self._source = None

    async def _call_source[T](self, description: str, request: Callable[[ContentSource], T]) -> T:
        if not self._source:
            self._source = open_source(self.location, observer=self._record_event_threadsafe)
        return await run_request(description, partial(request, self._source))

    def _record_event_threadsafe(self, event: types.EndpointEvent) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self.progress.record_event, event)


def get_layer_info(result: JobResult, description: str) -> LayerInfo:
    """Return the layer info of `result`, or raise its error, prefixed with `description`."""
    if result.error_cause:
        raise _create_error(result.error_cause, description, result.error_message)
    return result.layer_info


async def run_request[T](description: str, request: Callable[[], T]) -> T:
    """Call `request`, and raise its error as a CriError that is prefixed with `description`.

    It runs in a dedicated thread, since a slow server must not occupy the pool that pods use.
    """
    try:
        return await thread_pool.run_in_dedicated_thread(request)
    except Exception as error:
        fetch_error = FetchError.from_exception(error)
        raise _create_error(fetch_error.cause, description, str(fetch_error)) from None


def _create_error(cause: FetchErrorCause, description: str, message: str) -> CriError:
    return _ERROR_TYPES.get(cause, PullFailed)(f"{description}: {message}")
