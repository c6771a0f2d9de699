"""The steps of a pull: resolve the name, verify signatures, unpack the layers, record the image."""

import asyncio
import base64
import importlib
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import structlog
from msgspec.structs import replace

from cri_shim import layout
from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.temporary import TemporaryCgroup
from cri_shim.config.settings import Config
from cri_shim.errors import CriError, InvalidRequest, ResourceExhausted, StoreFailed
from cri_shim.images import signatures
from cri_shim.images.download_queue import DownloadQueue
from cri_shim.images.fetcher import Fetcher, RegistryUnavailable, run_request
from cri_shim.images.image_store import ImageRecord, ImageReferences, ImageStore, NewImage
from cri_shim.images.manifest_cache import ManifestCache
from cri_shim.images.progress import EndpointStats, LayerTransfer, PullProgress
from cri_shim.images.resolver import ResolvedImage, resolve_platform_image
from cri_shim.images.retained_layers import MAX_FILESYSTEM_FRACTION, RetainedLayers
from cri_shim.images.signature_policy import SignaturePolicy
from cri_shim.images.unpacker import ImageUnpacker
from cri_shim.images.worker_pool import WorkerPool
from cri_shim.registry import types
from cri_shim.registry.platforms import Platform, get_handler_platform
from cri_shim.registry.reference import Reference
from cri_shim.snapshots.layer_format import EROFS_FORMAT
from cri_shim.snapshots.snapshotter import Snapshotter
from cri_shim.util import tasks, thread_pool
from cri_shim.util.concurrency import SingleFlight
from cri_shim.util.spans import record_span
lazy from cri_shim.images.lazy_layers import LayerSource, LazyLayers
lazy from cri_shim.images.lazy_pull import LazyPull
lazy from cri_shim.registry.hosts_config import load_endpoints
lazy from cri_shim.runtime.keeper_client import KeeperClient

log = structlog.get_logger()
MAX_LOOKUPS_PER_REGISTRY = 32
_CLEANUP_TIMEOUT_SECONDS = 5
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
# kubelet recognizes these only at the start of a message.
_ERROR_PREFIXES: dict[type[CriError], str] = {
    RegistryUnavailable: "RegistryUnavailable: ",
    signatures.SignatureRejected: "SignatureValidationFailed: ",
}


@dataclass(frozen=True)
class PullRequest:
    """The arguments of a pull. `deadline` is on the monotonic clock."""

    reference: Reference
    handler: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    credentials: types.Credentials = field(default_factory=types.Credentials)
    pod_config: cri.PodSandboxConfig = field(default_factory=cri.PodSandboxConfig)
    deadline: float = math.inf


class ContainerControl(NamedTuple):
    """What lazy layers need from the rest of the daemon."""

    keeper: KeeperClient
    stop_readers: Callable[[str], Awaitable[None]]
    """Stops the containers that mount the layer with the given key."""


class Puller:
    """Pulls images into `image_store`, and their layers into `snapshotter`."""

    def __init__(self, config: Config, image_store: ImageStore, snapshotter: Snapshotter) -> None:
        self.image_store = image_store
        self.snapshotter = snapshotter
        self.layer_store = snapshotter.layer_store
        self.active_pulls: dict[PullProgress, asyncio.Task[object] | None] = {}
        self.signature_policy = SignaturePolicy()
        self.download_queue = DownloadQueue()
        self.retained_layers = RetainedLayers(self.layer_store, image_store.blob_store)
        self.endpoint_stats = EndpointStats()
        self.containers: ContainerControl | None = None
        self.lazy_layers: LazyLayers | None = None
        """Created at the first use, so that other nodes never import it."""
        self._manifest_cache = ManifestCache()
        self._lookup_semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._shared_downloads: SingleFlight[LayerTransfer] = SingleFlight()
        self._cgroups = CgroupManager.detect(config.cgroup_driver)
        self.worker_pool = WorkerPool(
            self.layer_store.layers_directory,
            self._cgroups,
            config.state / layout.PULL_CGROUPS_DIRECTORY,
        )
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        """Apply the `[pull]` section of `config`."""
        self.config = config
        self.signature_policy.reconfigure(config.pull.signature_keys)
        self.download_queue.set_limits(config.pull.max_concurrent, config.pull.stall_seconds)
        self.worker_pool.idle_timeout = config.pull.idle_seconds
        self.worker_pool.prestart_limit = config.pull.max_concurrent * config.pull.max_layers

    async def start(self) -> None:
        """Remove the previous daemon's worker cgroups, and size the retention of layers."""
        await self.worker_pool.remove_stale_cgroups()
        if self.config.pull.keep_blobs:  # Spegel's pod mounts the directory before any pull.
            with suppress(OSError):  # The daemon must start on a full disk.
                await thread_pool.run_in_thread(self.image_store.blob_store.create_directories)
        disk = await thread_pool.run_in_thread(os.statvfs, self.layer_store.layers_directory)
        total_bytes = disk.f_blocks * disk.f_frsize
        self.retained_layers.max_bytes = int(total_bytes * MAX_FILESYSTEM_FRACTION)

    async def recover_lazy_layers(self) -> None:
        """Adopt the lazy layers and the span fetcher of the previous daemon, if it had any."""
        has_lazy_layers = any(layer.format_name == EROFS_FORMAT for layer in self.layer_store)
        has_fetcher = os.path.exists(self.config.state / layout.SPAN_FETCHER_DIRECTORY)  # noqa: ASYNC240
        if self.containers and (has_lazy_layers or has_fetcher):
            await self._get_lazy_layers().start()

    async def close(self) -> None:
        """Cancel all pulls and imports, and terminate the workers."""
        pull_tasks = list(filter(None, self.active_pulls.values()))
        for task in pull_tasks:
            task.cancel()
        await asyncio.gather(*pull_tasks, return_exceptions=True)
        self.retained_layers.release_all_layers()
        await self.worker_pool.close()
        if self.lazy_layers:
            await self.lazy_layers.close()

    def get_platform(self, handler: str) -> Platform:
        """Return the platform of the runtime handler `handler`."""
        return get_handler_platform(self.config.get_handler(handler).platform)

    async def pull_image(self, request: PullRequest) -> str:
        """Pull `request.reference`, and return the image's id.

        Even for a stored image, the registry must confirm that `request.credentials` give access.
        """
        reference = request.reference
        platform = self.get_platform(request.handler)
        progress = self.create_progress(request)
        async with self.track_pull(progress, f"cannot pull {reference}"), AsyncExitStack() as stack:
            async with self._get_lookup_semaphore(reference.registry):
                fetcher = await self._open_registry(request, progress)
                stack.callback(fetcher.close)
                if not self.lazy_layers and self._is_lazy(reference):
                    tasks.start_background_task(self._prepare_lazy_layers())
                result = await self._resolve_request(fetcher, request, platform)
            if isinstance(result, ImageRecord):
                await self._renew_lazy_source(result, request, fetcher)
                return result.id
            image, references = result
            lazy_pull = None
            if self._is_lazy(reference):
                lazy_pull = LazyPull(self, self._get_lazy_layers(), fetcher, request)
                image = await lazy_pull.select_layers(image, stack)
            if self.lazy_layers:
                image = self.lazy_layers.use_verified_layers(image)
            await self.store_images(fetcher, [(image, references)], platform, lazy_pull)
            log.info(
                "image pulled",
                image=progress.image,
                endpoint=progress.endpoint,
                bytes=progress.received_bytes,
                retries=progress.retry_count,
            )
            return lazy_pull.complete_image(image).id if lazy_pull else image.id

    @asynccontextmanager
    async def open_artifact(self, request: PullRequest) -> AsyncIterator[tuple[Fetcher, str]]:
        """Confirm access to the digest in `request.reference`, and apply the signature policy.

        Yield a fetcher for its repository, and the signing key's fingerprint, or "" if the policy
        requires none. If the digest is an index, the signature may cover only one of its manifests.
        """
        reference = request.reference
        platform = self.get_platform(request.handler)
        progress = self.create_progress(request)
        async with (
            self.track_pull(progress, f"cannot pull {reference}"),
            self._get_lookup_semaphore(reference.registry),
        ):
            with closing(await self._open_registry(request, progress)) as fetcher:
                digest = await fetcher.resolve_digest(reference.digest)
                _, fingerprint = await self._verify_signature(fetcher, reference, digest, platform)
                yield fetcher, fingerprint

    @asynccontextmanager
    async def track_pull(self, progress: PullProgress, error_prefix: str) -> AsyncIterator[None]:
        """List `progress` in `active_pulls`, and start each error message with `error_prefix`."""
        self.active_pulls[progress] = asyncio.current_task()
        reporter = tasks.start_monitored_task(progress.report_periodically())
        try:
            yield
        except (CriError, OSError) as error:
            error_type = type(error) if isinstance(error, CriError) else StoreFailed
            if issubclass(error_type, ResourceExhausted | StoreFailed):
                # The disk may be full, or may have lost the data of layers that are not synced.
                self.retained_layers.release_all_layers()
            progress.record_failure()
            await self.layer_store.wait_for_garbage_collection(_CLEANUP_TIMEOUT_SECONDS)
            kubelet_prefix = _ERROR_PREFIXES.get(error_type, "")
            raise error_type(f"{kubelet_prefix}{error_prefix}: {error}") from error
        finally:
            reporter.cancel()
            del self.active_pulls[progress]

    def create_fetcher(
        self, location: types.SourceLocation, progress: PullProgress, pod_cgroup: str = ""
    ) -> Fetcher:
        """Return a fetcher for `location`. `pod_cgroup` applies if `pull.cgroup` is "pod"."""
        parent = pod_cgroup if self.config.pull.cgroup == "pod" else self.config.pull.cgroup
        cgroup = parent and self._cgroups.resolve_parent_path(parent)
        return Fetcher(location, progress, self.worker_pool, cgroup, self._manifest_cache)

    def create_node_cgroup(self, record_file: Path) -> TemporaryCgroup | None:
        """Return a cgroup below `pull.cgroup`, named after `record_file`. None for a pod's."""
        if (parent := self.config.pull.cgroup) in ("", "pod"):
            return None
        return TemporaryCgroup(
            self._cgroups, self._cgroups.resolve_parent_path(parent), record_file
        )

    async def store_images(
        self,
        fetcher: Fetcher,
        images: list[tuple[ResolvedImage, ImageReferences]],
        platform: Platform,
        lazy_pull: LazyPull | None = None,
    ) -> None:
        """Unpack and record all of `images` for `platform`, or none of them.

        `lazy_pull` creates the layers that it has selected.
        """
        unique_images = {image.id: image for image, _ in images}.values()
        with closing(
            ImageUnpacker(
                fetcher,
                self.snapshotter,
                self.image_store.blob_store,
                self._shared_downloads,
                self.config.pull,
            )
        ) as unpacker:
            unpacker.lazy_pull = lazy_pull
            try:
                await unpacker.acquire_layers(unique_images)
                records = await self._unpack_images(fetcher, unpacker, list(unique_images))
                new_images = [
                    NewImage(
                        records[image.id],
                        references,
                        image.config_file,
                        image.manifest_files,
                        await unpacker.keep_blobs(image),
                    )
                    for image, references in images
                ]
                if lazy_pull:
                    await lazy_pull.start_background_download()
                await self.image_store.add_images(new_images, str(platform))
            except CriError, asyncio.CancelledError:
                if fetcher.progress.registry:  # An import reads every blob again anyway.
                    self.retained_layers.retain_layers(unpacker.acquired_keys, unpacker.blob_keys)
                raise
            self.retained_layers.release_layers(unpacker.acquired_keys)

    def create_progress(self, request: PullRequest) -> PullProgress:
        """Return the initial progress of `request`."""
        pod = request.pod_config.metadata
        return PullProgress(
            image=str(request.reference),
            handler=request.handler,
            pod=pod.name and f"{pod.namespace}/{pod.name}",
            registry=request.reference.registry,
            endpoint_stats=self.endpoint_stats,
        )

    def _is_lazy(self, reference: Reference) -> bool:
        return self.containers is not None and any(
            prefix == "*" or signatures.has_prefix(reference, prefix)
            for prefix in self.config.pull.lazy_registries
        )

    def _get_lazy_layers(self) -> LazyLayers:
        assert self.containers
        self.lazy_layers = self.lazy_layers or LazyLayers(self, self.containers)
        return self.lazy_layers

    async def _prepare_lazy_layers(self) -> None:
        """Import the feature and probe the kernel while the first pull waits for its registry."""
        with suppress(OSError):  # The pull reports this error itself.
            await self._get_lazy_layers().probe_kernel()

    async def _renew_lazy_source(
        self, image: ImageRecord, request: PullRequest, fetcher: Fetcher
    ) -> None:
        """The credentials with which `image` is still downloading may expire before it ends."""
        if self.lazy_layers and isinstance(fetcher.location, types.RegistryLocation):
            source = LayerSource(str(request.reference), request.credentials)
            await self.lazy_layers.set_source(image.layer_keys, source, fetcher.location)

    async def _open_registry(self, request: PullRequest, progress: PullProgress) -> Fetcher:
        progress.stage = "resolving"
        location = await run_request(
            "registry configuration", partial(self.load_registry_location, request)
        )
        return self.create_fetcher(location, progress, request.pod_config.linux.cgroup_parent)

    async def _verify_signature(
        self, fetcher: Fetcher, reference: Reference, digest: str, platform: Platform
    ) -> tuple[str, str]:
        """Return the signed digest and the key's fingerprint, or `digest` and "" with no policy."""
        key_paths = signatures.get_trusted_keys(reference, self.config.pull.signature_keys)
        if not key_paths:
            return digest, ""
        fetcher.progress.stage = "verifying"
        await self.signature_policy.load_keys()
        verifier = signatures.SignatureVerifier(fetcher, reference, key_paths)
        return await verifier.verify_image(digest, platform)

    async def _resolve_request(
        self, fetcher: Fetcher, request: PullRequest, platform: Platform
    ) -> ImageRecord | tuple[ResolvedImage, ImageReferences]:
        """Return the stored image that `request` names, or else the image to download."""
        reference = request.reference
        if not self.image_store.find_by_name(str(reference), str(platform)):
            fetcher.prestart_worker()
        with record_span("resolve image"):
            digest = await fetcher.resolve_digest(reference.digest or reference.tag)
        digest_name = f"{reference.name}@{digest}"
        names = tuple(dict.fromkeys((str(reference), digest_name)))
        references = ImageReferences(names, request.handler, request.annotations)
        signed_digest, fingerprint = await self._verify_signature(
            fetcher, reference, digest, platform
        )
        if fingerprint:
            references = replace(references, signing_keys={reference.name: fingerprint})
        # A signature on one manifest of an index does not prove that the stored image has it.
        if signed_digest == digest and (
            stored_image := await self.image_store.add_names(
                digest_name, str(platform), references, requires_blobs=self.config.pull.keep_blobs
            )
        ):
            return stored_image
        fetcher.prestart_worker()
        # Digests are verified, so this selects the same manifest as the signature check did.
        return await resolve_platform_image(fetcher, digest, platform), references

    async def _unpack_images(
        self, fetcher: Fetcher, unpacker: ImageUnpacker, images: list[ResolvedImage]
    ) -> dict[str, ImageRecord]:
        """Return the records of `images` by id. Wait for a slot only to download a layer."""

        async def unpack_all() -> dict[str, ImageRecord]:
            return {image.id: await unpacker.unpack_image(image) for image in images}

        progress = fetcher.progress
        if progress.has_download_slot:
            return await unpack_all()
        if unpacker.has_stored_layers():
            async with self._get_lookup_semaphore(progress.registry):
                is_confirmed = await unpacker.confirm_stored_layers()
            if is_confirmed:
                return await unpack_all()
        if self.download_queue.is_full:
            fetcher.close()  # A queued pull must not hold a file descriptor.
        return await self.download_queue.run_download(progress, unpack_all)

    def _get_lookup_semaphore(self, registry: str) -> asyncio.Semaphore:
        """Bound the threads that wait for `registry`, without delaying any other registry."""
        semaphore = asyncio.Semaphore(MAX_LOOKUPS_PER_REGISTRY)
        return self._lookup_semaphores.setdefault(registry, semaphore)

    def load_registry_location(self, request: PullRequest) -> types.RegistryLocation:
        """Return the endpoints and limits for `request`. Blocking: it reads hosts.toml."""
        importlib.import_module("cri_shim.registry.client")  # Too slow for the event loop.
        settings = self.config.pull
        reference = request.reference
        return types.RegistryLocation(
            pull_id=os.urandom(8).hex(),
            registry=reference.registry,
            repository=reference.repository,
            endpoints=load_endpoints(
                str(self.config.hosts_dir), reference.registry, request.credentials
            ),
            proxy_environment={
                name: os.environ.get(name.upper()) or os.environ.get(name, "")
                for name in _PROXY_VARIABLES
            },
            stall_timeout=settings.stall_seconds,
            first_byte_timeout=settings.first_byte_seconds,
            max_connections=settings.max_connections,
            max_bytes_per_second=settings.max_bytes_per_second,
            rate_limiter_fd=self.worker_pool.rate_limiter_fd,
            deadline=request.deadline,
            endpoint_state=types.EndpointState.create_empty(),
        )


def parse_credentials(auth: cri.AuthConfig) -> types.Credentials:
    """Convert `auth`. Raise InvalidRequest if `auth.auth` is needed and malformed."""
    username = auth.username
    password = auth.password
    if auth.auth and not password:
        try:
            login = base64.b64decode(auth.auth).decode(errors="surrogateescape")
            username, password = login.split(":", 1)
        except ValueError:
            raise InvalidRequest("auth.auth is not USERNAME:PASSWORD in base64") from None
    return types.Credentials(
        username,
        password.rstrip("\0"),
        auth.identity_token,
        auth.registry_token,
        auth.server_address,
    )
