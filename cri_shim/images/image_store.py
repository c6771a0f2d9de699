"""Image records, their references by platform, and the leases that containers hold."""

import asyncio
import re
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import msgspec
import structlog
from msgspec.structs import replace

from cri_shim import layout
from cri_shim.errors import CriError, InvalidRequest, PullFailed
from cri_shim.images.blob_store import BlobStore
from cri_shim.oci.image_config import ImageConfig
from cri_shim.registry.manifests import ManifestFile
from cri_shim.registry.reference import Reference, get_repository
from cri_shim.snapshots.layer_store import LayerStore
from cri_shim.store import RecordChange, RecordTable, Store
from cri_shim.util import tasks

log = structlog.get_logger()
CONFIG_VERSION = 1
_ID_PATTERN = re.compile(r"(?:sha256:)?([0-9a-f]{3,64})")


class ImageReferences(msgspec.Struct, frozen=True):
    """The names and attributes of an image for one platform."""

    names: tuple[str, ...] = msgspec.field(name="names", default=())
    """Tags and repo@digests."""
    handler: str = msgspec.field(name="handler", default="")
    annotations: dict[str, str] = msgspec.field(name="annotations", default_factory=dict)
    is_pinned: bool = msgspec.field(name="pinned", default=False)
    is_imported: bool = msgspec.field(name="imported", default=False)
    """Whether the image was imported, which exempts it from `signature_keys`."""
    signing_keys: dict[str, str] = msgspec.field(name="signing_keys", default_factory=dict)
    """By repository, the fingerprint of the key that verified the image at its latest pull."""
    tag_digests: dict[str, str] = msgspec.field(name="tag_digests", default_factory=dict)
    """By tag, the digest that it resolved to. Records from before this field have no entries."""

    @property
    def repo_tags(self) -> list[str]:
        return [name for name in self.names if "@" not in name]

    @property
    def repo_digests(self) -> list[str]:
        return [name for name in self.names if "@" in name]

    def get_digest(self, name: str) -> str:
        """Return the digest of the manifest or index that `name` refers to, or "" if unknown."""
        if "@" in name:
            return name.partition("@")[2]
        if name in self.tag_digests:
            return self.tag_digests[name]
        prefix = f"{get_repository(name)}@"
        digest_name = next((other for other in self.names[::-1] if other.startswith(prefix)), "")
        return digest_name.removeprefix(prefix)

    def merge(self, newer: ImageReferences) -> ImageReferences:
        """Return the union with `newer`, whose handler and annotations take precedence."""
        return ImageReferences(
            names=tuple(dict.fromkeys(self.names + newer.names)),
            handler=newer.handler,
            annotations=newer.annotations or self.annotations,
            is_pinned=self.is_pinned or newer.is_pinned,
            is_imported=self.is_imported or newer.is_imported,
            signing_keys=self.signing_keys | newer.signing_keys,
            tag_digests=self.tag_digests | newer.tag_digests,
        )

    def remove_names(self, removed_names: tuple[str, ...]) -> ImageReferences:
        """Return a copy without `removed_names`. It is unpinned if no tag remains."""
        names = tuple(name for name in self.names if name not in removed_names)
        has_tag = any("@" not in name for name in names)
        tag_digests = {tag: digest for tag, digest in self.tag_digests.items() if tag in names}
        is_pinned = self.is_pinned and has_tag
        return replace(self, names=names, is_pinned=is_pinned, tag_digests=tag_digests)


class ImageTarget(msgspec.Struct, frozen=True):
    """A manifest or index through which an image was pulled or imported."""

    media_type: str = msgspec.field(name="media_type")
    manifest_sizes: dict[str, int] = msgspec.field(name="manifests")
    """By digest: its own size first, then those of nested indexes and of the image's manifest."""
    created_at: int = msgspec.field(name="created_at")
    blob_digests: tuple[str, ...] = msgspec.field(name="blobs", default=())
    """Its manifests, config and layers in the blob store. Empty without `pull.keep_blobs`."""


class ImageRecord(msgspec.Struct, frozen=True):
    """A stored image. The `name` of each field is its key in the database."""

    id: str = msgspec.field(name="id")
    config: ImageConfig = msgspec.field(name="config")
    size: int = msgspec.field(name="size")
    layer_keys: tuple[str, ...] = msgspec.field(name="layers")
    """Every layer that it references, including empty and squashed ones."""
    lower_layers: tuple[str, ...] = msgspec.field(name="stack")
    """The layers to mount, topmost first."""
    references: dict[str, ImageReferences] = msgspec.field(name="namings", default_factory=dict)
    """By platform."""
    config_version: int = msgspec.field(name="config_version", default=0)
    """0 means that `config` was decoded with case-sensitive keys, and must be decoded again."""
    targets: dict[str, ImageTarget] = msgspec.field(name="targets", default_factory=dict)
    """By digest. Empty for a legacy `docker save` archive, and in records from before the field."""
    lazy_config_digest: str = msgspec.field(name="lazy_config", default="")
    """The config's digest, for a lazy image only, whose `id` is another digest."""

    @property
    def config_digest(self) -> str:
        return self.lazy_config_digest or self.id

    @property
    def blob_digests(self) -> set[str]:
        return {digest for target in self.targets.values() for digest in target.blob_digests}

    @property
    def manifest_sizes(self) -> dict[str, int]:
        return {
            digest: size
            for target in self.targets.values()
            for digest, size in target.manifest_sizes.items()
        }


type ImageChange = tuple[ImageRecord | None, ImageRecord | None]
"""An image's record before and after a commit. None means that it is not stored."""


class NewImage(NamedTuple):
    """An image to record, with the references that it gains."""

    image: ImageRecord
    references: ImageReferences
    config_file: bytes
    manifest_files: tuple[ManifestFile, ...] = ()
    blob_digests: tuple[str, ...] = ()


class ImageLease(msgspec.Struct, frozen=True):
    """A container's copy of its image's attributes. It stays valid after the image is removed."""

    image_id: str = msgspec.field(name="image_id")
    image_ref: str = msgspec.field(name="image_ref")
    """The repo@digest that matches the requested name, or else the id."""
    name: str = msgspec.field(name="name")
    """A tag, or else `image_ref`."""
    config: ImageConfig = msgspec.field(name="config")
    lower_layers: tuple[str, ...] = msgspec.field(name="layers", default=())
    """Keys into the layer store, topmost first."""


class _DocumentRecord(msgspec.Struct, frozen=True):
    data: bytes = msgspec.field(name="data")


class ImageStore:
    """The image records in `store`. They are immutable, so readers need no lock.

    Lookups also return images that count as absent: see `has_all_layers` and `SignaturePolicy`.
    """

    def __init__(self, store: Store, layer_store: LayerStore) -> None:
        self.blob_store = BlobStore(layer_store.layers_directory.parent / layout.CONTENT_DIRECTORY)
        self.observers: list[Callable[[list[ImageChange]], None]] = []
        """Each is called with the changes of every commit."""
        self._store = store
        self._layer_store = layer_store
        self._table = store.open_table("image", ImageRecord)
        self._images: dict[str, ImageRecord] = {}
        self._ids_by_name: dict[str, dict[str, str]] = {}  # by platform, then by name
        self._write_lock = asyncio.Lock()

    @classmethod
    async def open(cls, store: Store, layer_store: LayerStore) -> Self:
        """Load the records in `store`, and acquire their layers in `layer_store`."""
        self = cls(store, layer_store)
        for image in (await self._table.load_records()).values():
            self._update_index(image.id, image)
        await self.blob_store.load_blobs()
        return self

    def __iter__(self) -> Iterator[ImageRecord]:
        return iter(self._images.values())

    def get_image(self, image_id: str) -> ImageRecord | None:
        """Return the image with the full id `image_id`."""
        return self._images.get(image_id)

    def has_all_layers(self, image: ImageRecord) -> bool:
        """Whether every layer of `image` is stored and recorded."""
        return self._layer_store.has_recorded_layers(image.layer_keys)

    def find_by_name(self, name: str, platform: str) -> ImageRecord | None:
        """Return the image that has the tag or repo@digest `name` for `platform`."""
        if name in self._images:  # An id would parse as a tag of docker.io/library/sha256.
            return None
        try:
            full_name = str(Reference.parse(name))
        except InvalidRequest:
            return None
        return self.get_image(self._ids_by_name.get(platform, {}).get(full_name, ""))

    def list_platforms(self, name: str) -> list[str]:
        """Return the platforms for which an image has `name`."""
        return [platform for platform in self._ids_by_name if self.find_by_name(name, platform)]

    def find_by_id(self, id_prefix: str) -> ImageRecord | None:
        """Return the only image whose id starts with `id_prefix`. "sha256:" is optional."""
        if id_prefix in self._images or not (match := _ID_PATTERN.fullmatch(id_prefix)):
            return self.get_image(id_prefix)
        images = [image for image in self if image.id.startswith(match[1], len("sha256:"))]
        return images[0] if len(images) == 1 else None

    async def read_config_file(self, image_id: str) -> bytes:
        """Return the config of `image_id` as it was downloaded."""
        records = await self._open_config_table(image_id).load_records()
        return records[""].data if records else b"{}"

    async def read_manifest_files(self, image_id: str) -> dict[str, bytes]:
        """Return the stored manifests and indexes of `image_id`, by digest."""
        records = await self._open_manifest_table(image_id).load_records()
        return {digest: record.data for digest, record in records.items()}

    async def has_kept_blobs(self, target: ImageTarget | None) -> bool:
        """Whether the blob store has the manifests, the config and every layer of `target`."""
        if not target or not target.blob_digests:
            return False
        await self.blob_store.unregister_missing_blobs(target.blob_digests)
        return self.blob_store.has_blobs(target.blob_digests)

    async def upgrade_configs(self, parse_config: Callable[[bytes, str], ImageConfig]) -> None:
        """Decode outdated configs again with `parse_config`. Call before any other write.

        A config that `parse_config` rejects keeps its stored values, so its image stays usable.
        """
        images = []
        for image in [image for image in self if image.config_version < CONFIG_VERSION]:
            try:
                config = parse_config(await self.read_config_file(image.id), image.id)
            except PullFailed as error:
                log.warning("cannot decode a stored config again", image=image.id, error=str(error))
                config = image.config
            images.append(replace(image, config=config, config_version=CONFIG_VERSION))
        with suppress(CriError):  # The daemon must start on a full disk. The next start retries.
            await self._write_images(images)
        for image in images:
            self._update_index(image.id, image)

    async def add_images(self, new_images: list[NewImage], platform: str) -> None:
        """Record `new_images` for `platform` atomically. Other images lose the same names.

        The caller must hold references to the layers, which must be synced.
        """
        keys = {key for new_image in new_images for key in new_image.image.layer_keys}
        self._layer_store.acquire_layers(keys)  # A cancelled caller releases its own references.
        blob_digests = [digest for new_image in new_images for digest in new_image.blob_digests]
        self.blob_store.acquire_blobs(blob_digests)

        async def commit_images() -> None:
            try:
                changes = self._layer_store.build_record_changes(keys)
                async with self._write_lock:
                    for new_image in new_images:
                        changes += self._build_document_changes(new_image)
                    assignments = [(self._add_target(new), new.references) for new in new_images]
                    await self._write_images(self._assign_names(assignments, platform), changes)
                    self._layer_store.mark_recorded(keys)
            finally:
                self._layer_store.release_layers(keys)
                self.blob_store.release_blobs(blob_digests)

        await tasks.run_shielded(commit_images())

    async def add_names(
        self,
        existing_name: str,
        platform: str,
        references: ImageReferences,
        *,
        requires_blobs: bool = False,
    ) -> ImageRecord | None:
        """Add `references` to the image `existing_name`, and return it.

        Return None if it is incomplete or not stored once pending removals have been written.
        With `requires_blobs`, it is also incomplete without the blobs of that repo@digest.
        """

        async def commit_names() -> ImageRecord | None:
            async with self._write_lock:
                image = self.find_by_name(existing_name, platform)
                if not image or not self.has_all_layers(image):
                    return None
                await self._write_images(self._assign_names([(image, references)], platform))
                return image

        if not (stored_image := self.find_by_name(existing_name, platform)):
            return None
        target = stored_image.targets.get(existing_name.partition("@")[2])
        if requires_blobs and not await self.has_kept_blobs(target):
            return None
        await self._layer_store.unregister_missing_layers(stored_image.layer_keys)
        return await tasks.run_shielded(commit_names())

    async def remove_image(self, image_id: str, platform: str | None) -> None:
        """Remove the image `image_id` for `platform`, or for all platforms if that is None."""

        async def commit_removal() -> None:
            async with self._write_lock:
                if image := self.get_image(image_id):
                    remaining = {
                        other_platform: references
                        for other_platform, references in image.references.items()
                        if platform not in (other_platform, None)
                    }
                    await self._write_images([replace(image, references=remaining)])

        await tasks.run_shielded(commit_removal())

    async def delete_images(
        self, image_ids: Iterable[str], predicate: Callable[[ImageRecord], bool]
    ) -> None:
        """Delete those of `image_ids` that satisfy `predicate` once pending writes are done."""
        async with self._write_lock:
            images = filter(predicate, filter(None, map(self.get_image, image_ids)))
            await self._write_images([replace(image, references={}) for image in images])

    def _build_document_changes(self, new_image: NewImage) -> Iterator[RecordChange]:
        """Yield the changes that store the config and manifests of `new_image`, if they are new."""
        image_id = new_image.image.id
        stored_image = self.get_image(image_id)
        if not stored_image:
            config_record = _DocumentRecord(new_image.config_file)
            yield self._open_config_table(image_id).build_change("", config_record)
        table = self._open_manifest_table(image_id)
        for file in new_image.manifest_files:
            if not stored_image or file.digest not in stored_image.manifest_sizes:
                yield table.build_change(file.digest, _DocumentRecord(file.data))

    def _add_target(self, new_image: NewImage) -> ImageRecord:
        """Return the record of `new_image` with its target, and its blobs added to its size."""
        image = new_image.image
        if not (files := new_image.manifest_files):
            return image
        sizes = {file.digest: len(file.data) for file in files}
        target = ImageTarget(files[0].media_type, sizes, time.time_ns(), new_image.blob_digests)
        blob_bytes, _ = self.blob_store.get_usage(new_image.blob_digests)
        return replace(image, targets={files[0].digest: target}, size=image.size + blob_bytes)

    def _assign_names(
        self, assignments: Iterable[tuple[ImageRecord, ImageReferences]], platform: str
    ) -> list[ImageRecord]:
        """Return the records that change when `assignments` are applied in order."""
        changed: dict[str, ImageRecord] = {}
        images = ChainMap(changed, self._images)
        owner_ids = ChainMap({}, self._ids_by_name.get(platform, {}))
        for image, references in assignments:
            names = references.names
            for owner_id in {owner_ids.get(name, image.id) for name in names} - {image.id}:
                remaining = images[owner_id].references[platform].remove_names(names)
                images[owner_id] = _replace_references(images[owner_id], platform, remaining)
            stored = images.get(image.id, image)
            targets = stored.targets | {
                digest: target
                for digest, target in image.targets.items()
                if target.blob_digests or digest not in stored.targets
            }
            current = replace(image, references=stored.references, targets=targets)
            digest = next(map(references.get_digest, references.repo_digests), "")
            tag_digests = dict.fromkeys(references.repo_tags, digest)
            references = replace(references, tag_digests=tag_digests)
            merged = current.references.get(platform, ImageReferences()).merge(references)
            images[image.id] = _replace_references(current, platform, merged)
            owner_ids.update(dict.fromkeys(names, image.id))
        return [image for image in changed.values() if image != self.get_image(image.id)]

    async def _write_images(
        self, images: list[ImageRecord], content_changes: Sequence[RecordChange] = ()
    ) -> None:
        """Commit `images`, and delete those without references.

        The commit is synced only with `content_changes`, which record layers and configs.
        """
        changes = list(content_changes)
        for image in images:
            changes.append(self._table.build_change(image.id, image if image.references else None))
            if not image.references:
                changes.append(self._open_config_table(image.id).build_change("", None))
                table = self._open_manifest_table(image.id)
                changes += [table.build_change(digest, None) for digest in image.manifest_sizes]
        if changes:
            await self._store.commit(*changes, durable=bool(content_changes))
        image_changes = [
            (self.get_image(image.id), image if image.references else None) for image in images
        ]
        for image in images:
            self._update_index(image.id, image if image.references else None)
        for observer in self.observers if images else ():
            observer(image_changes)

    def _update_index(self, image_id: str, image: ImageRecord | None) -> None:
        old_image = self._images.pop(image_id, None)
        for platform, references in old_image.references.items() if old_image else ():
            ids_by_name = self._ids_by_name[platform]
            for name in references.names:
                if ids_by_name.get(name) == image_id:  # The same commit may have reassigned it.
                    del ids_by_name[name]
        if image:
            self._images[image_id] = image
            self._layer_store.acquire_layers(image.layer_keys)
            self.blob_store.acquire_blobs(image.blob_digests)
            for platform, references in image.references.items():
                ids_by_name = self._ids_by_name.setdefault(platform, {})
                ids_by_name.update(dict.fromkeys(references.names, image_id))
        if old_image:
            self._layer_store.release_layers(old_image.layer_keys)
            self.blob_store.release_blobs(old_image.blob_digests)

    def _open_config_table(self, image_id: str) -> RecordTable[_DocumentRecord]:
        """Each config has its own table, so that it is loaded only on request."""
        return self._store.open_table(f"image config {image_id}", _DocumentRecord)

    def _open_manifest_table(self, image_id: str) -> RecordTable[_DocumentRecord]:
        return self._store.open_table(f"image manifests {image_id}", _DocumentRecord)


def _replace_references(
    image: ImageRecord, platform: str, references: ImageReferences
) -> ImageRecord:
    return replace(image, references=image.references | {platform: references})
