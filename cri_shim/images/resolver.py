"""Resolves a manifest or index to an image config and a list of layers."""

from typing import NamedTuple

from msgspec.structs import replace

from cri_shim.errors import PlatformMismatch, PullFailed
from cri_shim.images.fetcher import Fetcher
from cri_shim.oci.image_config import ImageConfig
from cri_shim.registry import manifests
from cri_shim.registry.manifests import (
    Descriptor,
    ImageConfigFile,
    Manifest,
    ManifestFile,
    compute_digest,
)
from cri_shim.registry.platforms import Platform
from cri_shim.registry.types import Blob

MAX_MANIFESTS = 32
MAX_KEPT_INDEXES = 3
MAX_CONFIG_ENTRIES = 16384
_TITLE_ANNOTATION = "org.opencontainers.image.title"
_ORAS_UNPACK_ANNOTATION = "io.deis.oras.content.unpack"


class LayerDescriptor(NamedTuple):
    """A blob, and the `key` under which the layer store has its contents."""

    key: str
    blob: Blob
    diff_id: str = ""
    file_name: str = ""
    """Set if the blob is a single file and not an archive."""


class ResolvedImage(NamedTuple):
    """An image whose manifest and config have been fetched."""

    id: str
    config: ImageConfig
    config_file: bytes
    layers: list[LayerDescriptor]
    """The lowest layer first."""
    manifest_files: tuple[ManifestFile, ...] = ()
    """The indexes that lead to its manifest, outermost first, and then that manifest."""


async def select_manifest(
    fetcher: Fetcher, digest: str, platform: Platform, size: int | None = None
) -> tuple[str, Manifest]:
    """Return the digest and image manifest for `platform`. `digest` may name an index."""
    files, manifest = await _select_manifest_files(fetcher, digest, platform, size)
    return files[-1].digest, manifest


async def resolve_platform_image(
    fetcher: Fetcher, digest: str, platform: Platform, size: int | None = None
) -> ResolvedImage:
    """Return the image for `platform` in the manifest or index `digest`, of `size` if given."""
    files, manifest = await _select_manifest_files(fetcher, digest, platform, size)
    image = await resolve_image(fetcher, files[-1].digest, manifest)
    return image._replace(manifest_files=files)


async def _select_manifest_files(
    fetcher: Fetcher, digest: str, platform: Platform, size: int | None
) -> tuple[tuple[ManifestFile, ...], Manifest]:
    """The result omits indexes below the depth MAX_KEPT_INDEXES, which bounds the memory."""
    pending: list[tuple[str, int | None, tuple[ManifestFile, ...]]] = [(digest, size, ())]
    for _ in range(MAX_MANIFESTS + 1):
        digest, size, parents = pending.pop(0)
        file, manifest = await fetcher.fetch_manifest_file(digest, size)
        if manifest.manifests is None:
            return (*parents, file), manifest
        parents = (*parents, file)[:MAX_KEPT_INDEXES]
        try:
            candidates = _list_candidates(manifest.manifests, platform)
            pending[:0] = [(*candidate, parents) for candidate in candidates]
        except PlatformMismatch:
            if not pending:
                raise
    raise PullFailed(f"indexes are nested past the limit of {MAX_MANIFESTS}")


def _list_candidates(entries: list[Descriptor], platform: Platform) -> list[tuple[str, int]]:
    """Return only digests and sizes, so that nested indexes do not all stay in memory."""
    matching = manifests.match_platform(entries, platform)
    return [(entry.digest, entry.size) for entry in matching[:MAX_MANIFESTS]]


async def resolve_image(fetcher: Fetcher, digest: str, manifest: Manifest) -> ResolvedImage:
    """Fetch the config of `manifest`, which has `digest`, and describe the image or artifact."""
    layers = manifest.layers or []
    if encrypted := [layer for layer in layers if layer.media_type.endswith("+encrypted")]:
        raise PullFailed(f"layer {encrypted[0].digest} is encrypted, which is not supported")
    if manifest.config and not manifest.is_artifact:
        data = await fetcher.read_blob(manifest.config.blob, "config")
        if manifests.decode_json(data, ImageConfigFile, f"config {manifest.config.digest}").rootfs:
            return resolve_image_from_config(data, [layer.blob for layer in layers])
    # Artifacts share one empty config, so the manifest digest is their id.
    return ResolvedImage(
        digest, ImageConfig(), b"{}", [_describe_artifact_layer(layer) for layer in layers]
    )


def resolve_image_from_config(config_file: bytes, blobs: list[Blob]) -> ResolvedImage:
    """Pair the diff IDs in `config_file` with `blobs`. Raise PullFailed if the counts differ."""
    image_id = compute_digest(config_file)
    parsed = manifests.decode_json(config_file, ImageConfigFile, f"config {image_id}")
    if parsed.os == "windows":
        raise PlatformMismatch("the image is for the platform windows")
    diff_ids = (parsed.rootfs and parsed.rootfs.diff_ids) or []
    if len(diff_ids) != len(blobs):
        raise PullFailed(
            f"there are {len(blobs)} layers, but config {image_id} has {len(diff_ids)} diff IDs"
        )
    layers = [
        LayerDescriptor(diff_id, blob, diff_id)
        for diff_id, blob in zip(diff_ids, blobs, strict=True)
    ]
    return ResolvedImage(
        image_id, _limit_config(parsed.config or ImageConfig(), image_id), config_file, layers
    )


def parse_image_config(config_file: bytes, image_id: str) -> ImageConfig:
    """Return the container settings in `config_file`, the config of `image_id`."""
    parsed = manifests.decode_json(config_file, ImageConfigFile, f"config {image_id}")
    return _limit_config(parsed.config or ImageConfig(), image_id)


def _limit_config(config: ImageConfig, image_id: str) -> ImageConfig:
    """Bound `config`, which stays in memory, where an entry takes many times its JSON size."""
    lists = config.env, config.entrypoint, config.cmd, config.volumes
    if (count := sum(len(entries or ()) for entries in lists)) > MAX_CONFIG_ENTRIES:
        raise PullFailed(
            f"config {image_id} has {count} variables, arguments and volumes, "
            f"and the limit is {MAX_CONFIG_ENTRIES}"
        )
    return replace(config, volumes=config.volumes and {path: {} for path in config.volumes})


def _describe_artifact_layer(layer: Descriptor) -> LayerDescriptor:
    """A blob with a title becomes a file of that name. Other tar blobs are extracted."""
    name = layer.get_annotation(_TITLE_ANNOTATION)
    if layer.get_annotation(_ORAS_UNPACK_ANNOTATION) == "true" or (
        not name and ".tar" in layer.media_type
    ):
        return LayerDescriptor(f"archive {layer.digest}", layer.blob)
    name = name or layer.digest.partition(":")[2]
    return LayerDescriptor(f"file {layer.digest} {name}", layer.blob, file_name=name)
