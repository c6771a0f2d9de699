"""Image lookups and leases: the interface of this package to the rest of the daemon."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Self

import structlog
from msgspec.structs import replace

from cri_shim import layout
from cri_shim.api import cri_pb2 as cri
from cri_shim.config.settings import Config
from cri_shim.errors import ImageNotFound, InvalidRequest, PlatformMismatch
from cri_shim.images.image_store import ImageLease, ImageRecord, ImageReferences, ImageStore
from cri_shim.images.preload import preload_images
from cri_shim.images.progress import PullProgress
from cri_shim.images.puller import Puller
from cri_shim.images.resolver import parse_image_config
from cri_shim.registry.reference import Reference, get_repository
from cri_shim.snapshots.layer_format import EROFS_FORMAT
from cri_shim.snapshots.layer_store import LayerStore
from cri_shim.snapshots.snapshotter import Snapshotter
from cri_shim.store import Store
from cri_shim.util import tasks, thread_pool
lazy from cri_shim.images.prefetch_list import record_prefetch_list

log = structlog.get_logger()
ABSENT_IMAGE_TIMEOUT_SECONDS = 3600


class ImageManager:
    """Owns the image store, the snapshotter and the puller.

    A stored image counts as absent if it lacks a layer, or if the signature policy denies it.
    """

    def __init__(self, config: Config, image_store: ImageStore, layer_store: LayerStore) -> None:
        self.images_directory = config.root / layout.IMAGES_DIRECTORY
        self.image_store = image_store
        self.layer_store = layer_store
        self.snapshotter = Snapshotter(layer_store)
        self.puller = Puller(config, image_store, self.snapshotter)
        self._policy = self.puller.signature_policy
        self._background_tasks: list[asyncio.Task[None]] = []
        self.reconfigure(config)

    @classmethod
    async def open(cls, config: Config, store: Store) -> Self:
        """Load the image and layer records in `store`. No layer is deleted before `start`."""
        layer_store = await LayerStore.open(config.root / layout.IMAGES_DIRECTORY, store)
        image_store = await ImageStore.open(store, layer_store)
        await image_store.upgrade_configs(parse_image_config)
        return cls(config, image_store, layer_store)

    def restore_lease(self, lease: ImageLease) -> None:
        """Acquire the `lease` of a stored container again. Call before `start`."""
        self.snapshotter.acquire_layers(lease.lower_layers)

    async def start(self) -> None:
        """Start garbage collection and preloading."""
        await self.puller.start()
        self.layer_store.start_garbage_collection()
        await self.puller.recover_lazy_layers()
        await self._policy.wait_for_keys()
        self._background_tasks = [
            tasks.start_monitored_task(preload_images(self.puller, self._is_present)),
            tasks.start_monitored_task(self._collect_absent_images()),
        ]

    async def close(self) -> None:
        """Cancel pulls and background tasks, and terminate the workers."""
        for task in self._background_tasks:
            task.cancel()
        await self.puller.close()
        self.layer_store.close()

    def reconfigure(self, config: Config) -> None:
        """Apply the reloadable settings of `config`."""
        self.puller.reconfigure(config)
        self.pinned_patterns = tuple(map(_normalize_name, config.pull.pinned))

    def list_pulls(self) -> list[PullProgress]:
        """Return the running and queued pulls, in their order of arrival, and background ones."""
        lazy_layers = self.puller.lazy_layers
        return [*self.puller.active_pulls, *(lazy_layers.list_pulls() if lazy_layers else ())]

    @property
    def received_bytes(self) -> int:
        """The layer bytes that all pulls have downloaded since the daemon started."""
        return self.puller.worker_pool.received_bytes

    def get_platform(self, handler: str) -> str:
        """Return the platform of the runtime handler `handler`."""
        return str(self.puller.get_platform(handler))

    async def find_present_image(
        self, name: str, handler: str
    ) -> tuple[ImageRecord, str | None] | None:
        """Like `find_image`, but without the images and names that count as absent."""
        if not (match := self.find_image(name, handler)):
            return None
        stored, platform = match
        await self._refresh_presence(stored)
        if not (image := self._filter_image(stored)):
            return None
        if platform is None:
            return image, None
        references = image.references.get(platform)
        if references and not _is_denied(name, stored.references[platform], references):
            return image, platform
        return None

    async def list_present_images(self) -> list[ImageRecord]:
        """Return the images that do not count as absent, each with only its allowed names."""
        await self.layer_store.unregister_missing_layers()
        await self._policy.wait_for_keys()
        return list(filter(None, map(self._filter_image, self.image_store)))

    async def refresh_container_images(self, config: cri.ContainerConfig, handler: str) -> None:
        """Detect deleted layers and new keys for the images of `config`.

        Call before `acquire_lease`, which does no I/O.
        """
        for spec in (config.image, *(mount.image for mount in config.mounts if mount.image.image)):
            with suppress(ImageNotFound, PlatformMismatch):  # `acquire_lease` raises these
                image, _ = self._resolve_image(spec.image, handler, spec.user_specified_image)
                await self._refresh_presence(image)

    def find_image(self, name: str, handler: str) -> tuple[ImageRecord, str | None] | None:
        """Return the stored image with the name or id `name`, and its platform (None for all)."""
        platform = self.get_platform(handler)
        if image := self.image_store.find_by_name(name, platform):
            return image, platform
        image = self.image_store.find_by_id(name)
        # An id is unambiguous without a handler, and kubelet's garbage collector sends none.
        if image and not handler:
            return image, None
        return (image, platform) if image and platform in image.references else None

    def get_image_names(self, name: str, handler: str, user_specified_name: str) -> list[str]:
        """Return the tags and digests of the image `name` for `handler`.

        `user_specified_name` selects the image as it does in `acquire_lease`.
        """
        return list(self._resolve_present_image(name, handler, user_specified_name)[1].names)

    def acquire_lease(
        self, name: str, handler: str, *, user_specified_name: str = ""
    ) -> ImageLease:
        """Keep the layers of the image `name` for a container or volume, until `release_lease`.

        Raise ImageNotFound, or PlatformMismatch if it was not pulled for the platform of `handler`.
        """
        image, references = self._resolve_present_image(name, handler, user_specified_name)
        requested_names = list(map(_normalize_name, filter(None, (name, user_specified_name))))
        image_ref = _select_name(references.repo_digests, requested_names) or image.id
        tag = _select_name(references.repo_tags, requested_names)
        self.snapshotter.acquire_layers(image.lower_layers)
        return ImageLease(image.id, image_ref, tag or image_ref, image.config, image.lower_layers)

    async def activate_lease(self, lease: ImageLease) -> list[Path]:
        """Return the lower directories of `lease`, topmost first. There is at least one."""
        return await self.snapshotter.activate_layers(lease.lower_layers)

    def release_lease(self, lease: ImageLease) -> None:
        """Release the layers of `lease`."""
        self.snapshotter.release_layers(lease.lower_layers)

    async def wait_for_layers(self, leases: Iterable[ImageLease]) -> None:
        """Return when the layers of `leases` are complete.

        A process that is frozen while it waits for a lazy layer blocks other readers of that page.
        """
        if lazy_layers := self.puller.lazy_layers:
            await lazy_layers.wait_for_layers(key for x in leases for key in x.lower_layers)

    async def record_prefetch_list(self, name: str) -> bytes:
        """Return the prefetch list of what has been read from the lazy image `name`."""
        if not (match := await self.find_present_image(name, "")):
            raise ImageNotFound(f"image {name!r} not found: it has not been pulled")
        layers = map(self.layer_store.__getitem__, match[0].lower_layers)
        if not (keys := [layer.key for layer in layers if layer.format_name == EROFS_FORMAT]):
            raise InvalidRequest(f"image {name!r} has no lazy layer")
        self.snapshotter.acquire_layers(keys)
        try:
            directories = [path.parent for path in await self.snapshotter.activate_layers(keys)]
            return await thread_pool.run_in_dedicated_thread(record_prefetch_list, directories)
        finally:
            self.snapshotter.release_layers(keys)

    def is_pinned(self, references: ImageReferences) -> bool:
        """Whether `references` was imported as pinned, or has a name that matches `pull.pinned`."""
        return references.is_pinned or any(
            fnmatchcase(name, pattern)
            for pattern in self.pinned_patterns
            for name in references.names
        )

    async def _is_present(self, name: str) -> bool:
        return await self.find_present_image(name, "") is not None

    async def _refresh_presence(self, image: ImageRecord) -> None:
        await self.layer_store.unregister_missing_layers(image.layer_keys)
        await self._policy.wait_for_keys()

    async def _collect_absent_images(self) -> None:
        """Delete the images that stay absent, since kubelet collects only listed ones."""
        while True:
            await self._policy.wait_for_keys()
            image_ids = [image.id for image in self.image_store if self._is_absent(image)]
            for image_id in image_ids:
                log.warning(
                    "absent image will be deleted unless it is pulled or imported again",
                    image=image_id,
                    timeout_seconds=ABSENT_IMAGE_TIMEOUT_SECONDS,
                )
            await asyncio.sleep(ABSENT_IMAGE_TIMEOUT_SECONDS)
            await self._policy.wait_for_keys()
            await tasks.retry_with_backoff(
                partial(self.image_store.delete_images, image_ids, self._is_absent)
            )

    def _is_absent(self, image: ImageRecord) -> bool:
        return self._filter_image(image) is None

    def _filter_image(self, image: ImageRecord) -> ImageRecord | None:
        """Return `image` with only its allowed names, or None if it counts as absent."""
        if not self.image_store.has_all_layers(image):
            return None
        if not self._policy.is_enabled:
            return image
        allowed_references = {
            platform: allowed
            for platform, references in image.references.items()
            if (allowed := self._policy.filter_names(references))
        }
        if allowed_references == image.references:
            return image
        return replace(image, references=allowed_references) if allowed_references else None

    def _resolve_present_image(
        self, name: str, handler: str, user_specified_name: str
    ) -> tuple[ImageRecord, ImageReferences]:
        image, stored = self._resolve_image(name, handler, user_specified_name)
        allowed = self._policy.filter_names(stored)
        if not self.image_store.has_all_layers(image):
            cause = f"one of its layers was deleted from {self.layer_store.layers_directory}"
        elif not allowed or any(
            _is_denied(requested, stored, allowed) for requested in (name, user_specified_name)
        ):
            cause = "it was neither imported nor verified with a key of pull.signature_keys"
        else:
            return image, allowed
        raise ImageNotFound(f"image {user_specified_name or name!r} must be pulled again: {cause}")

    def _resolve_image(
        self, name: str, handler: str, user_specified_name: str
    ) -> tuple[ImageRecord, ImageReferences]:
        platform = self.get_platform(handler)
        image = self.image_store.find_by_name(name, platform) or self.image_store.find_by_id(name)
        if image and platform in image.references:
            return image, image.references[platform]
        # kubelet may have looked the name up without the handler, and found another platform's.
        if image and (
            platform_image := self.image_store.find_by_name(user_specified_name, platform)
        ):
            return platform_image, platform_image.references[platform]
        if (
            other_platforms := list(image.references)
            if image
            else self.image_store.list_platforms(name)
        ):
            raise PlatformMismatch(
                f"image {user_specified_name or name!r} was pulled for "
                f"{', '.join(other_platforms)}, "
                f"and not for the platform {platform}, which the runtime handler {handler!r} needs"
            )
        raise ImageNotFound(f"image {name!r} not found: it has not been pulled")


def _normalize_name(name: str) -> str:
    with suppress(InvalidRequest):
        return str(Reference.parse(name))
    return name


def _is_denied(name: str, stored: ImageReferences, allowed: ImageReferences) -> bool:
    """Whether `name` is in a repository whose names the signature policy removed from `stored`."""
    if allowed is stored:
        return False
    denied_names = set(stored.names).difference(allowed.names)
    return get_repository(_normalize_name(name)) in map(get_repository, denied_names)


def _select_name(names: list[str], requested_names: list[str]) -> str:
    """Return a requested name, else the latest in a requested repository, else the latest."""
    repositories = set(map(get_repository, requested_names))
    return max(
        reversed(names),
        key=lambda name: (name in requested_names, get_repository(name) in repositories),
        default="",
    )
