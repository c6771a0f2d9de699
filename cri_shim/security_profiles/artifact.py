"""The reference and the manifest of a seccomp profile in a registry."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from cri_shim.errors import InvalidProfile, InvalidRequest, PlatformMismatch
from cri_shim.registry.manifests import InvalidDocument, Manifest
from cri_shim.registry.reference import DIGEST_PATTERN, Reference
from cri_shim.registry.types import Blob

MAX_PROFILE_BYTES = 1 << 20
SECCOMP_MEDIA_TYPE = "application/vnd.cncf.seccomp-profile.config.v1+json"
_EMPTY_MEDIA_TYPE = "application/vnd.oci.empty.v1+json"
_REJECTION_PREFIX = "SecurityProfileInvalid: "


def parse_pinned_reference(text: str) -> Reference:
    """Parse the reference `text`. Raise `InvalidRequest` unless it is valid and has a digest."""
    reference = Reference.parse(text)
    if not reference.digest:
        raise InvalidProfile(f"the profile reference {text!r} has no digest; expected NAME@DIGEST")
    return reference


def validate_digest(digest: str) -> None:
    """Raise `InvalidRequest` unless `digest` has the form of a stored profile's digest."""
    if not re.fullmatch(DIGEST_PATTERN, digest):
        raise InvalidRequest(f"digest is {digest[:200]!r}; expected a digest such as sha256:HEX")


def get_profile_blob(manifest: Manifest) -> Blob:
    """Return the profile's blob. Raise `InvalidProfile` if `manifest` is not a seccomp artifact."""
    if manifest.config is None:
        raise InvalidProfile("the digest names an index; expected the manifest of one profile")
    media_type = manifest.config.media_type
    if media_type == _EMPTY_MEDIA_TYPE:
        media_type = manifest.artifact_type
    if media_type != SECCOMP_MEDIA_TYPE:
        raise InvalidProfile(
            f"the artifact's type is {media_type[:200]!r}; expected {SECCOMP_MEDIA_TYPE}"
        )
    layers = manifest.layers or []
    if len(layers) != 1:
        raise InvalidProfile(f"the artifact has {len(layers)} layers; expected 1")
    # The layer's media type is not checked: ORAS labels a plain file as a tar archive.
    blob = layers[0].blob
    if blob.size > MAX_PROFILE_BYTES:
        raise InvalidProfile(f"the profile has {blob.size} bytes; the limit is {MAX_PROFILE_BYTES}")
    return blob


@contextmanager
def mark_permanent_rejections() -> Iterator[None]:
    """Give errors that no retry can fix the message prefix at which kubelet stops retrying."""
    try:
        yield
    except InvalidRequest as error:
        raise type(error)(f"{_REJECTION_PREFIX}{error}") from error
    except (InvalidDocument, PlatformMismatch) as error:
        raise InvalidProfile(f"{_REJECTION_PREFIX}{error}") from error
