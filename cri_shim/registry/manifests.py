"""Manifests, indexes and config documents, in their OCI and Docker forms."""

import hashlib
import re
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from cri_shim.errors import PlatformMismatch, PullFailed
from cri_shim.linux.mounts import MAX_LAYERS
from cri_shim.oci.image_config import ImageConfig
from cri_shim.registry.platforms import Platform, rank_platform
from cri_shim.registry.reference import DIGEST_PATTERN
from cri_shim.registry.types import Blob
from cri_shim.util import go_json

MAX_MANIFEST_BYTES = 4 << 20
MAX_CONFIG_BYTES = 8 << 20
_MAX_LISTED_PLATFORMS = 20
INDEX_MEDIA_TYPE = "application/vnd.oci.image.index.v1+json"
MANIFEST_MEDIA_TYPE = "application/vnd.oci.image.manifest.v1+json"
CONFIG_MEDIA_TYPE = "application/vnd.oci.image.config.v1+json"
LAYER_MEDIA_TYPE = "application/vnd.oci.image.layer.v1.tar"
_IMAGE_CONFIG_MEDIA_TYPES = (
    CONFIG_MEDIA_TYPE,
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",  # early Docker
    "",
)

Digest = Annotated[str, Meta(pattern=rf"\A(?:{DIGEST_PATTERN})\Z")]


class InvalidDocument(PullFailed):
    """A manifest or config is malformed or unsupported, so its digest can never be pulled."""


class Descriptor(msgspec.Struct, frozen=True, rename="camel"):
    """A reference to a blob or manifest. The `Manifest` that contains it validates it."""

    digest: str = ""
    size: int = 0
    media_type: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None
    urls: list[str] | None = None
    artifact_type: str = ""

    @property
    def blob(self) -> Blob:
        return Blob(self.digest, self.size, urls=tuple(self.urls or ()))

    @property
    def is_valid(self) -> bool:
        return self.size >= 0 and re.fullmatch(DIGEST_PATTERN, self.digest) is not None

    def get_annotation(self, key: str) -> str:
        """Return the annotation `key`, or an empty string."""
        return (self.annotations or {}).get(key, "")


class Manifest(msgspec.Struct, frozen=True, rename="camel"):
    """An image manifest, or an index if it has `manifests`. All of its descriptors are valid."""

    schema_version: int = 2
    media_type: str = ""
    artifact_type: str = ""
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None

    def __post_init__(self) -> None:
        # One platform's entry with an unknown digest algorithm must not fail the other platforms.
        if valid_entries := [entry for entry in self.manifests or () if entry.is_valid]:
            msgspec.structs.force_setattr(self, "manifests", valid_entries)
        for descriptor in (self.config, *(self.layers or ()), *(self.manifests or ())):
            if descriptor and not descriptor.is_valid:
                raise ValueError(
                    f"a descriptor has digest {descriptor.digest[:200]!r} and size "
                    f"{descriptor.size}; expected a SHA-2 digest and a size of at least 0"
                )

    @property
    def is_artifact(self) -> bool:
        return self.config is None or self.config.media_type not in _IMAGE_CONFIG_MEDIA_TYPES

    def get_media_type(self) -> str:
        """Return `media_type`, or OCI's type for this kind of document if it states none."""
        return self.media_type[:255] or (MANIFEST_MEDIA_TYPE if self.config else INDEX_MEDIA_TYPE)


class ManifestFile(NamedTuple):
    """A manifest or index as it was downloaded."""

    digest: str
    media_type: str
    data: bytes


class RootFs(msgspec.Struct, frozen=True):
    """The digests of an image's uncompressed layers, lowest first."""

    diff_ids: list[Digest] | None = None


class ImageConfigFile(msgspec.Struct, frozen=True):
    """An image's config document."""

    config: ImageConfig = ImageConfig()
    rootfs: RootFs | None = None
    os: str | None = None


def compute_digest(data: bytes) -> str:
    """Return the SHA-256 digest of `data`, as `sha256:HEX`."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def decode_json[T](
    data: bytes, schema: type[T], description: str, *, reject_ambiguous_keys: bool = False
) -> T:
    """Decode `data` into `schema` with `go_json.decode_json`, given `reject_ambiguous_keys`.

    Raises `InvalidDocument` with a message that starts with `description`.
    """
    try:
        return go_json.decode_json(data, schema, reject_ambiguous_keys=reject_ambiguous_keys)
    except msgspec.DecodeError as error:
        raise InvalidDocument(f"{description} is malformed: {error}") from None


def parse_manifest(data: bytes, description: str) -> Manifest:
    """Decode and validate the manifest or index in `data`.

    Raises `InvalidDocument` with a message that starts with `description`.
    """
    manifest = decode_json(data, Manifest, description)
    if manifest.schema_version == 1:  # containerd ignores every other value
        raise InvalidDocument(
            f"{description} has schema version 1, which is not supported: "
            "push the image again with a current tool"
        )
    # A document with both could be one image here and a different one in a scanner.
    if (manifest.manifests is None) == (manifest.config is None):
        raise InvalidDocument(f"{description} must have either a config or a list of manifests")
    if (layer_count := len(manifest.layers or ())) > MAX_LAYERS:
        raise InvalidDocument(
            f"{description} has {layer_count} layers, and the limit is {MAX_LAYERS}"
        )
    return manifest


def match_platform(entries: list[Descriptor], platform: Platform) -> list[Descriptor]:
    """Return the index `entries` that can run on `platform`, the best first.

    Entries of equal rank keep their order. Raises `PlatformMismatch` if there is none.
    """
    images = [entry for entry in entries if not _is_attestation(entry)]
    matches = [entry for entry in images if rank_platform(entry.platform, platform)]
    if not matches:
        offered = sorted({str(entry.platform) for entry in images})[:_MAX_LISTED_PLATFORMS]
        raise PlatformMismatch(
            f"no match for platform {platform} in the index, "
            f"which has {', '.join(offered) or 'none'}"
        )
    return sorted(
        matches, key=lambda entry: rank_platform(entry.platform, platform) or (), reverse=True
    )


def _is_attestation(entry: Descriptor) -> bool:
    return entry.get_annotation("vnd.docker.reference.type") == "attestation-manifest" or (
        entry.platform is not None and entry.platform.os == "unknown"
    )
