"""The ImageService's RPCs about images."""

import re
import time
from collections.abc import AsyncIterator, Mapping
from functools import reduce
from typing import NamedTuple

import msgspec

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest
from cri_shim.images.image_store import ImageRecord, ImageReferences
from cri_shim.images.manager import ImageManager
from cri_shim.images.puller import PullRequest, parse_credentials
from cri_shim.pods.state import RuntimeState
from cri_shim.registry.manifests import ImageConfigFile, compute_digest, decode_json
from cri_shim.registry.reference import Reference
from cri_shim.server.rpc import batch_items
from cri_shim.stats.disk_usage import DiskUsageCache
from cri_shim.util.spans import get_current_trace

_HANDLER_ANNOTATIONS = ("kubernetes.io/runtimehandler", "io.containerd.cri.runtime-handler")


class _ListItem(NamedTuple):
    """An encoded ListImages item, with the inputs whose change invalidates it."""

    image: ImageRecord
    pinned_patterns: tuple[str, ...]
    data: bytes


class ImageService:
    """Handlers for the image RPCs of runtime.v1.ImageService."""

    def __init__(
        self, images: ImageManager, state: RuntimeState, disk_usage_cache: DiskUsageCache
    ) -> None:
        self._state = state
        self._disk_usage_cache = disk_usage_cache
        self._images = images
        self._cached_items: dict[str, _ListItem] = {}  # by image id

    async def PullImage(self, request: cri.PullImageRequest) -> cri.PullImageResponse:
        """Pull `request.image` for the platform of its runtime handler, and return its id."""
        pull_request = build_pull_request(Reference.parse(request.image.image), request)
        return cri.PullImageResponse(image_ref=await self._images.puller.pull_image(pull_request))

    async def ImageStatus(self, request: cri.ImageStatusRequest) -> cri.ImageStatusResponse:
        """Describe `request.image`. The response is empty if the image is absent."""
        if not (match := await self._find_image(request.image)):
            return cri.ImageStatusResponse()
        response = cri.ImageStatusResponse(
            image=self._describe_image(*match, _get_handler(request.image))
        )
        if request.verbose:
            config_file = await self._images.image_store.read_config_file(response.image.id)
            layer_paths = self._images.layer_store.list_files_paths(match[0].lower_layers)
            response.info["info"] = _encode_verbose_info(config_file, layer_paths)
        return response

    async def ListImages(self, request: cri.ListImagesRequest) -> bytes:
        """Return the encoded list of the images that match `request.filter`."""
        return b"".join(await self._encode_images(request.filter.image))

    async def StreamImages(self, request: cri.StreamImagesRequest) -> AsyncIterator[bytes]:
        """Yield the result of ListImages in batches."""
        for batch in batch_items(await self._encode_images(request.filter.image)):
            yield batch

    async def RemoveImage(self, request: cri.RemoveImageRequest) -> cri.RemoveImageResponse:
        """Remove `request.image`, even if it counts as absent: it still uses disk space."""
        if match := self._images.find_image(
            _require_name(request.image), _get_handler(request.image)
        ):
            await self._images.image_store.remove_image(match[0].id, match[1])
        return cri.RemoveImageResponse()

    async def ImageFsInfo(self, request: cri.ImageFsInfoRequest) -> cri.ImageFsInfoResponse:
        """Return the disk usage of the layers and the writable layers, as containerd does."""
        containers = list(self._state.containers.published.values())
        await self._disk_usage_cache.refresh_usage(containers)
        size, inodes = self._images.snapshotter.get_usage()
        for writable in map(self._disk_usage_cache.get_usage, containers):
            size += writable.size
            inodes += writable.inode_count
        blob_bytes, blob_count = self._images.image_store.blob_store.get_usage()
        size += blob_bytes
        inodes += blob_count
        usage = cri.FilesystemUsage(
            timestamp=time.time_ns(),
            fs_id=cri.FilesystemIdentifier(mountpoint=str(self._images.images_directory)),
            used_bytes=cri.UInt64Value(value=size),
            inodes_used=cri.UInt64Value(value=inodes),
        )
        # The same entry twice tells kubelet that writable layers share the images' disk.
        return cri.ImageFsInfoResponse(image_filesystems=[usage], container_filesystems=[usage])

    async def _find_image(self, spec: cri.ImageSpec) -> tuple[ImageRecord, str | None] | None:
        return await self._images.find_present_image(_require_name(spec), _get_handler(spec))

    async def _encode_images(self, image_filter: cri.ImageSpec) -> list[bytes]:
        handler = _get_handler(image_filter)
        if image_filter.image:
            match = await self._find_image(image_filter)
            return [self._encode_image(*match, handler)] if match else []
        images = await self._images.list_present_images()
        if handler:
            platform = self._images.get_platform(handler)
            matching = (image for image in images if platform in image.references)
            return [self._encode_image(image, platform, handler) for image in matching]
        self._cached_items = {image.id: self._get_cached_item(image) for image in images}
        return [item.data for item in self._cached_items.values()]

    def _get_cached_item(self, image: ImageRecord) -> _ListItem:
        item = self._cached_items.get(image.id)
        patterns = self._images.pinned_patterns
        if item and item.image is image and item.pinned_patterns is patterns:
            return item
        return _ListItem(image, patterns, self._encode_image(image, None, ""))

    def _encode_image(self, image: ImageRecord, platform: str | None, handler: str) -> bytes:
        description = self._describe_image(image, platform, handler)
        return cri.ListImagesResponse(images=[description]).SerializeToString()

    def _describe_image(self, image: ImageRecord, platform: str | None, handler: str) -> cri.Image:
        """Handlers of one platform share `image`, so the result names the requesting `handler`."""
        references = (
            image.references[platform]
            if platform
            else reduce(ImageReferences.merge, image.references.values())
        )
        response = cri.Image(
            id=image.id,
            repo_tags=references.repo_tags,
            repo_digests=references.repo_digests,
            size=image.size,
            spec=cri.ImageSpec(
                image=image.id,
                runtime_handler=handler or references.handler,
                annotations=references.annotations,
            ),
            pinned=self._images.is_pinned(references),
        )
        user = (image.config.user or "").partition(":")[0]
        if re.fullmatch(r"[+-]?[0-9]{1,18}", user):
            response.uid.value = int(user)
        else:
            response.username = user
        return response


def build_pull_request(
    reference: Reference, request: cri.PullImageRequest | cri.PullSecurityProfileRequest
) -> PullRequest:
    """Return the puller's arguments for `reference`, from the other fields of `request`."""
    return PullRequest(
        reference=reference,
        handler=_get_handler(request.image)
        or _get_annotated_handler(request.sandbox_config.annotations),
        annotations=dict(request.image.annotations),
        credentials=parse_credentials(request.auth),
        pod_config=request.sandbox_config,
        deadline=get_current_trace().deadline,
    )


def _require_name(spec: cri.ImageSpec) -> str:
    if not spec.image:
        raise InvalidRequest("image.image is empty")
    return spec.image


def _get_handler(spec: cri.ImageSpec) -> str:
    return spec.runtime_handler or _get_annotated_handler(spec.annotations)


def _get_annotated_handler(annotations: Mapping[str, str]) -> str:
    return next(filter(None, map(annotations.get, _HANDLER_ANNOTATIONS)), "")


def _encode_verbose_info(config_file: bytes, layer_paths: list[str]) -> str:
    rootfs = decode_json(config_file, ImageConfigFile, "the config").rootfs
    diff_ids = (rootfs and rootfs.diff_ids) or [""]
    chain_id = reduce(
        lambda parent_id, diff_id: compute_digest(f"{parent_id} {diff_id}".encode()), diff_ids
    )
    info = {"chainID": chain_id, "imageSpec": msgspec.Raw(config_file), "layerPaths": layer_paths}
    return msgspec.json.encode(info).decode(errors="replace")
