"""containerd's Content service: manifests and configs from the database, and kept blobs."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterable
from functools import partial
from pathlib import Path

from cri_shim.api import containerd_content_pb2 as content_api
from cri_shim.errors import InvalidRequest, NotFound, OutOfRange
from cri_shim.images.image_store import ImageChange, ImageRecord, ImageStore
from cri_shim.registry.manifests import compute_digest
from cri_shim.registry.reference import DIGEST_PATTERN, get_repository
from cri_shim.server.containerd.entries import convert_timestamp
from cri_shim.server.containerd.filters import FilterSet, get_field_value
from cri_shim.server.rpc import batch_items
from cri_shim.util import thread_pool

_CHUNK_BYTES = 1 << 20
_YIELD_INTERVAL = 100
_SOURCE_LABEL_PREFIX = "containerd.io/distribution.source."


class ContainerdContentService:
    """Handlers for the RPCs of containerd_content.proto."""

    def __init__(self, image_store: ImageStore) -> None:
        self._image_store = image_store
        self._blob_store = image_store.blob_store
        self._image_ids: dict[str, tuple[str, ...]] = {}  # by the digest of their content
        self._config_sizes: dict[str, int | None] = {}  # None for an artifact
        self._update_index([(None, image) for image in image_store])
        image_store.observers.append(self._update_index)

    async def Info(self, request: content_api.InfoRequest) -> content_api.InfoResponse:
        """Return the size and source repositories of `request.digest`."""
        await self._blob_store.unregister_missing_blobs([request.digest])
        return content_api.InfoResponse(info=await self._require_info(request.digest))

    async def List(self, request: content_api.ListContentRequest) -> AsyncIterator[bytes]:
        """Yield the content that matches `request.filters`, in batches."""
        filters = FilterSet(request.filters)
        await self._blob_store.unregister_missing_blobs(self._image_ids)
        items = []
        for index, digest in enumerate(list(self._image_ids)):
            if not index % _YIELD_INTERVAL:
                await asyncio.sleep(0)
            if info := await self._find_info(digest):
                fields = {"digest": digest, "labels": info.labels}
                if filters.matches_object(partial(get_field_value, fields)):
                    items.append(content_api.ListContentResponse(info=[info]).SerializeToString())
        for batch in batch_items(items):
            yield batch

    async def Read(
        self, request: content_api.ReadContentRequest
    ) -> AsyncIterator[content_api.ReadContentResponse]:
        """Yield `request.size` bytes of `request.digest`, or the rest, from `request.offset`."""
        digest = request.digest
        size = (await self._require_info(digest)).size
        start = max(request.offset, 0)
        if start > size:
            raise OutOfRange(f"offset is {start}, but content {digest} has only {size} bytes")
        end = min(start + request.size, size) if request.size > 0 else size
        document = await self._read_document(digest)
        path = self._blob_store.get_path(digest)
        for offset in range(start, end, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, end - offset)
            if document is None:
                data = await thread_pool.run_in_thread(_read_range, path, offset, length)
            else:
                data = document[offset : offset + length]
            yield content_api.ReadContentResponse(offset=offset, data=data)

    def _update_index(self, changes: list[ImageChange]) -> None:
        for old_image, new_image in changes:
            if old_image:
                self._config_sizes.pop(old_image.config_digest, None)
                for digest in list_content_digests(old_image):
                    ids = self._image_ids.pop(digest, ())
                    if remaining_ids := tuple(key for key in ids if key != old_image.id):
                        self._image_ids[digest] = remaining_ids
            if new_image:
                for digest in list_content_digests(new_image):
                    self._image_ids[digest] = (*self._image_ids.get(digest, ()), new_image.id)

    def _list_images(self, digest: str) -> list[ImageRecord]:
        return list(filter(None, map(self._image_store.get_image, self._image_ids.get(digest, ()))))

    async def _require_info(self, digest: str) -> content_api.ContentInfo:
        if not re.fullmatch(DIGEST_PATTERN, digest):
            raise InvalidRequest(f"digest is {digest[:200]!r}; expected sha256: and 64 hex digits")
        if info := await self._find_info(digest):
            return info
        raise NotFound(f"content {digest} not found. Layers are kept only with pull.keep_blobs")

    async def _find_info(self, digest: str) -> content_api.ContentInfo | None:
        images = self._list_images(digest)
        if not images or (size := await self._find_size(digest, images[0])) is None:
            return None
        times = [target.created_at for image in images for target in image.targets.values()]
        created_at = convert_timestamp(min(times, default=0))
        return content_api.ContentInfo(
            digest=digest,
            size=size,
            created_at=created_at,
            updated_at=created_at,
            labels=_build_source_labels(images),
        )

    async def _find_size(self, digest: str, image: ImageRecord) -> int | None:
        if size := image.manifest_sizes.get(digest):
            return size
        if digest != image.config_digest:
            return self._blob_store.get_size(digest)
        if digest not in self._config_sizes:
            config_file = await self._image_store.read_config_file(image.id)
            is_config = compute_digest(config_file) == digest
            self._config_sizes[digest] = len(config_file) if is_config else None
        return self._config_sizes[digest]

    async def _read_document(self, digest: str) -> bytes | None:
        """Return the manifest or config `digest`, or None if it is a layer."""
        for image in self._list_images(digest)[:1]:
            if digest in image.manifest_sizes:
                return (await self._image_store.read_manifest_files(image.id)).get(digest)
            if digest == image.config_digest:
                config_file = await self._image_store.read_config_file(image.id)
                return config_file if compute_digest(config_file) == digest else None
        return None


def list_content_digests(image: ImageRecord) -> set[str]:
    """Return the digests of the config, the manifests and the kept blobs of `image`."""
    return {image.config_digest, *image.manifest_sizes, *image.blob_digests}


def _build_source_labels(images: Iterable[ImageRecord]) -> dict[str, str]:
    repositories: dict[str, set[str]] = {}
    for image in images:
        for references in image.references.values():
            for name in references.names:
                registry, _, repository = get_repository(name).partition("/")
                repositories.setdefault(_SOURCE_LABEL_PREFIX + registry, set()).add(repository)
    return {label: ",".join(sorted(values)) for label, values in repositories.items()}


def _read_range(path: Path, offset: int, length: int) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)
    except FileNotFoundError:
        raise NotFound(f"content {path.parent.name}:{path.name} has been deleted") from None
