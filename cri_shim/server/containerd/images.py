"""containerd's Images service, in which each name and each ID is an image of its own."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from cri_shim.api import containerd_images_pb2 as images_api
from cri_shim.errors import ImageNotFound
from cri_shim.images.image_store import ImageRecord, ImageReferences
from cri_shim.images.manager import ImageManager
from cri_shim.registry.manifests import CONFIG_MEDIA_TYPE, MANIFEST_MEDIA_TYPE
from cri_shim.server.containerd.entries import convert_timestamp
from cri_shim.server.containerd.filters import FilterSet, get_field_value

_LABELS = {"io.cri-containerd.image": "managed"}
_PINNED_LABELS = _LABELS | {"io.cri-containerd.pinned": "pinned"}


class NamedImage(NamedTuple):
    """One name of an image, and the manifest or index that it refers to."""

    name: str
    labels: dict[str, str]
    media_type: str
    digest: str
    size: int
    created_at: int


class ContainerdImageService:
    """Handlers for the RPCs of containerd_images.proto."""

    def __init__(self, images: ImageManager) -> None:
        self._images = images

    async def Get(self, request: images_api.GetImageRequest) -> images_api.GetImageResponse:
        """Return the image whose full name or ID is `request.name`."""
        store = self._images.image_store
        name = request.name
        platforms = [self._images.get_platform(""), *store.list_platforms(name)]
        candidates = [store.get_image(name), *(store.find_by_name(name, key) for key in platforms)]
        for candidate in filter(None, candidates):
            match = await self._images.find_present_image(candidate.id, "")
            if match and (image := index_named_images(self._images, [match[0]]).get(name)):
                return images_api.GetImageResponse(image=_convert_image(image))
        raise ImageNotFound(f"image {name[:400]!r} not found")

    async def List(self, request: images_api.ListImagesRequest) -> images_api.ListImagesResponse:
        """Return the images that match `request.filters`."""
        filters = FilterSet(request.filters)
        images = index_named_images(self._images, await self._images.list_present_images())
        return images_api.ListImagesResponse(
            images=[
                _convert_image(image)
                for image in images.values()
                if filters.matches_object(partial(get_field_value, _get_fields(image)))
            ]
        )


def index_named_images(
    images: ImageManager, records: Iterable[ImageRecord]
) -> dict[str, NamedImage]:
    """Return `records` by each name and ID. For a shared name, the default platform wins."""
    default_platform = images.get_platform("")
    by_name: dict[str, NamedImage] = {}
    for record in records:
        for platform, references in record.references.items():
            labels = _PINNED_LABELS if images.is_pinned(references) else _LABELS
            for name in (*references.names, record.id):
                if platform == default_platform or name not in by_name:
                    by_name[name] = _describe_name(record, references, name, labels)
    return by_name


def _describe_name(
    record: ImageRecord, references: ImageReferences, name: str, labels: dict[str, str]
) -> NamedImage:
    """Never invent a manifest: Spegel would serve it to nodes that cannot get its layers."""
    if name == record.id:
        digests = (*record.targets, *map(references.get_digest, references.repo_digests))
        digest = next(iter(digests), "")
    else:
        digest = references.get_digest(name)
    if target := record.targets.get(digest):
        size = target.manifest_sizes[digest]
        return NamedImage(name, labels, target.media_type, digest, size, target.created_at)
    media_type = MANIFEST_MEDIA_TYPE if digest else CONFIG_MEDIA_TYPE
    return NamedImage(name, labels, media_type, digest or record.id, 0, 0)


def _get_fields(image: NamedImage) -> dict[str, object]:
    target = {"digest": image.digest, "mediatype": image.media_type}
    return {"name": image.name, "labels": image.labels, "target": target}


def _convert_image(image: NamedImage) -> images_api.Image:
    created_at = convert_timestamp(image.created_at)
    return images_api.Image(
        name=image.name,
        labels=image.labels,
        target={"media_type": image.media_type, "digest": image.digest, "size": image.size},
        created_at=created_at,
        updated_at=created_at,
    )
