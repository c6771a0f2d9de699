"""Imports OCI archives, OCI layout directories and the output of `docker save`."""

import hashlib
import stat
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cri_shim import layout
from cri_shim.archive.compression import detect_compression
from cri_shim.errors import ImageNotFound, InvalidRequest, PlatformMismatch
from cri_shim.images import worker_protocol
from cri_shim.images.fetcher import Fetcher, get_layer_info, run_request
from cri_shim.images.image_store import ImageReferences
from cri_shim.images.oci_documents import encode_manifest
from cri_shim.images.progress import PullProgress
from cri_shim.images.puller import Puller
from cri_shim.images.resolver import (
    ResolvedImage,
    resolve_image_from_config,
    resolve_platform_image,
)
from cri_shim.registry import manifests, types
from cri_shim.registry.content import open_source
from cri_shim.registry.manifests import Descriptor
from cri_shim.registry.platforms import Platform
from cri_shim.registry.reference import Reference
from cri_shim.util import thread_pool

_HASH_CHUNK_BYTES = 1 << 20


class ImportedImage(NamedTuple):
    """The id of an imported image, and the names that the import gave it."""

    id: str
    names: tuple[str, ...]


class _ArchiveImage(NamedTuple):
    image: ResolvedImage
    name: str
    digest: str = ""


class _DockerManifestEntry(msgspec.Struct, rename="pascal"):
    """An entry of `docker save`'s manifest.json."""

    config: str = ""
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


async def import_archive(
    puller: Puller, path: Path, *, name: str = "", handler: str = "", is_pinned: bool = False
) -> list[ImportedImage]:
    """Import all images at `path` for the platform of `handler`, or none of them.

    `name` applies to images that have no name in the archive, or only a tag.
    """
    platform = puller.get_platform(handler)
    progress = PullProgress(str(path), handler)
    async with (
        puller.track_pull(progress, f"cannot import {path}"),
        puller.download_queue.acquire_slot(progress),
    ):
        with ExitStack() as exit_stack:
            directory = await _extract_archive(puller, path, progress, exit_stack)
            fetcher = puller.create_fetcher(types.LayoutLocation(str(directory)), progress)
            exit_stack.callback(fetcher.close)
            references = ImageReferences(handler=handler, is_pinned=is_pinned, is_imported=True)
            entries = await _read_images(fetcher, platform, puller.config.pull.keep_blobs)
            images = [
                (entry.image, replace(references, names=_build_names(entry, name)))
                for entry in entries
            ]
            await puller.store_images(fetcher, images, platform)
    names_by_id: dict[str, dict[str, None]] = {}  # `ctr export` writes one entry for each name
    for image, references in images:
        names_by_id.setdefault(image.id, {}).update(dict.fromkeys(references.names))
    return [ImportedImage(image_id, tuple(names)) for image_id, names in names_by_id.items()]


async def _extract_archive(
    puller: Puller, path: Path, progress: PullProgress, exit_stack: ExitStack
) -> Path:
    """Return `path` if it is a directory, or else extract it until `exit_stack` closes.

    It is extracted like a layer, so that its entries cannot escape the directory.
    """
    try:
        path = await thread_pool.run_isolated(path, path.resolve, strict=True)
        stat_result = await thread_pool.run_isolated(path, path.stat)
    except OSError as error:
        raise InvalidRequest(error.strerror) from error
    if stat.S_ISDIR(stat_result.st_mode):
        return path
    await puller.layer_store.unregister_missing_layers(())  # recreates the store's directories
    directory = exit_stack.enter_context(puller.snapshotter.reserve_directory())
    job = worker_protocol.UnpackJob(
        location=types.LayoutLocation(str(path.parent)),
        blob=types.Blob("", stat_result.st_size, path.name),
        diff_id="",
        file_name="",
        output_directory=str(directory),
        buffer_size=puller.config.pull.buffer_kib << 10,
        max_layer_bytes=puller.config.pull.max_layer_bytes,
    )
    with closing(puller.create_fetcher(job.location, progress)) as fetcher:
        get_layer_info(await fetcher.run_job(job), "the archive")
    return directory / layout.LAYER_FILES_DIRECTORY


async def _read_images(
    fetcher: Fetcher, platform: Platform, keeps_blobs: bool
) -> list[_ArchiveImage]:
    index = await _read_optional_file(fetcher, "index.json")
    images = await _read_oci_images(fetcher, index, platform) if index else []
    # `docker save` writes both files, and the index may be empty.
    if not images and (docker_manifest := await _read_optional_file(fetcher, "manifest.json")):
        images = await _read_docker_images(fetcher, docker_manifest, keeps_blobs)
    elif not index:
        raise InvalidRequest("not an image archive: it has neither index.json nor manifest.json")
    if not images:
        raise InvalidRequest("the archive contains no image")
    return images


async def _read_optional_file(fetcher: Fetcher, path: str) -> bytes:
    with suppress(ImageNotFound):
        return await fetcher.read_blob(types.Blob("", -1, path), "file")
    return b""


async def _read_oci_images(
    fetcher: Fetcher, index: bytes, platform: Platform
) -> list[_ArchiveImage]:
    entries_by_name: dict[str, list[Descriptor]] = {}
    for entry in manifests.decode_json(index, manifests.Manifest, "index.json").manifests or []:
        full_name = entry.get_annotation("io.containerd.image.name")
        name = full_name or entry.get_annotation("org.opencontainers.image.ref.name")
        # Entries of one name, or with a platform and no name, are variants of one image.
        entries_by_name.setdefault(
            name or ("@" if entry.platform else f"@{entry.digest}"), []
        ).append(entry)
    images = []
    for name, entries in entries_by_name.items():
        try:
            entry = manifests.match_platform(entries, platform)[0]
            image = await resolve_platform_image(fetcher, entry.digest, platform, entry.size)
        except PlatformMismatch:
            if len(entries_by_name) == 1:
                raise
        else:
            images.append(_ArchiveImage(image, "" if name.startswith("@") else name, entry.digest))
    return images


async def _read_docker_images(
    fetcher: Fetcher, data: bytes, keeps_blobs: bool
) -> list[_ArchiveImage]:
    images = []
    for docker_manifest in manifests.decode_json(data, list[_DockerManifestEntry], "manifest.json"):
        config = await fetcher.read_blob(types.Blob("", -1, docker_manifest.config), "config")
        blobs = [types.Blob("", -1, path) for path in docker_manifest.layers or []]
        image = resolve_image_from_config(config, blobs)
        digest = ""
        if keeps_blobs:
            image = await _generate_manifest(fetcher.location, config, blobs)
            digest = image.manifest_files[0].digest
        images += [_ArchiveImage(image, tag, digest) for tag in docker_manifest.repo_tags or [""]]
    return images


async def _generate_manifest(
    location: types.SourceLocation, config_file: bytes, blobs: list[types.Blob]
) -> ResolvedImage:
    """Return the image with a manifest. Kept blobs need digests, which `docker save` omits."""
    layers = [
        await run_request(f"layer {blob.path}", partial(_describe_layer, location, blob))
        for blob in blobs
    ]
    hashed_blobs = [
        types.Blob(layer.digest, layer.size, blob.path)
        for blob, layer in zip(blobs, layers, strict=True)
    ]
    image = resolve_image_from_config(config_file, hashed_blobs)
    return image._replace(manifest_files=(encode_manifest(config_file, layers),))


def _describe_layer(location: types.SourceLocation, blob: types.Blob) -> Descriptor:
    """Blocking: hashes the file."""
    hasher = hashlib.sha256()
    size = 0
    media_type = manifests.LAYER_MEDIA_TYPE
    for chunk in open_source(location).stream_blob(blob, _HASH_CHUNK_BYTES, ""):
        if not size and (compression := detect_compression(chunk)):
            media_type += f"+{compression}"
        hasher.update(chunk)
        size += len(chunk)
    return Descriptor(f"sha256:{hasher.hexdigest()}", size, media_type)


def _build_names(entry: _ArchiveImage, default_name: str) -> tuple[str, ...]:
    if any(separator in entry.name for separator in "/:"):
        reference = Reference.parse(entry.name)
    elif not default_name:
        return ()
    else:  # an OCI layout often has just a tag
        reference = Reference.parse(default_name)
        if entry.name and not default_name.endswith(f":{reference.tag}") and not reference.digest:
            reference = Reference.parse(f"{reference.name}:{entry.name}")
    if reference.digest not in ("", entry.digest):
        raise InvalidRequest(f"the image named {reference} has the digest {entry.digest!r}")
    digest_names = [f"{reference.name}@{entry.digest}"] if entry.digest else []
    return tuple(dict.fromkeys([str(reference), *digest_names]))
