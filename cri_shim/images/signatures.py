"""Sigstore public-key signatures, as cosign and skopeo attach them to an image."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from cri_shim.errors import ImageNotFound, InvalidRequest, PullFailed
from cri_shim.images.fetcher import Fetcher, RegistryUnavailable
from cri_shim.images.resolver import select_manifest
from cri_shim.images.worker_protocol import VerifyJob
from cri_shim.registry import manifests
from cri_shim.registry.hostnames import normalize_registry
from cri_shim.registry.platforms import Platform
from cri_shim.registry.reference import Reference

MAX_SIGNATURES = 64
_BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle"
_SIGNATURE_PREDICATE_TYPE = "https://sigstore.dev/cosign/sign/v1"
_SIGNATURE_ANNOTATION = "dev.cosignproject.cosign/signature"


class SignatureRejected(PullFailed):
    """The image has no valid signature by a trusted key."""

    reason = "SIGNATURE_REFUSED"


class _Signature(NamedTuple):
    message: bytes
    signature: str
    matches_image: bool
    """Whether `message` identifies the image that is being pulled."""


class _Critical(msgspec.Struct):
    type: str
    identity: dict[str, str]
    image: dict[str, str]


class _Claim(msgspec.Struct):
    critical: _Critical


class _Envelope(msgspec.Struct, rename="camel"):
    payload: bytes
    payload_type: str
    signatures: list[dict[str, str]]


class _Bundle(msgspec.Struct, rename="camel"):
    dsse_envelope: _Envelope


class _Subject(msgspec.Struct):
    digest: dict[str, str]


class _Statement(msgspec.Struct, rename="camel"):
    predicate_type: str
    subject: list[_Subject]


class SignatureVerifier:
    """Searches the repository of `reference` for a signature by one of `key_paths`."""

    def __init__(self, fetcher: Fetcher, reference: Reference, key_paths: tuple[Path, ...]) -> None:
        self._fetcher = fetcher
        self._reference = reference
        self._key_paths = list(map(str, key_paths))
        self._has_signature = False
        self._has_trusted_signature = False
        self._read_errors: list[str] = []
        self._unavailable_message = ""

    async def verify_image(self, digest: str, platform: Platform) -> tuple[str, str]:
        """Require a signature on `digest` or, if that is an index, on its manifest for `platform`.

        Return the signed digest and the key's fingerprint, or raise SignatureRejected.
        """
        if fingerprint := await self._verify_digest(digest):
            return digest, fingerprint
        manifest_digest, _ = await select_manifest(self._fetcher, digest, platform)
        if manifest_digest != digest and (
            fingerprint := await self._verify_digest(manifest_digest)
        ):
            return manifest_digest, fingerprint
        if self._has_trusted_signature:
            message = "the trusted signature is for another image"
        elif self._has_signature:
            message = "no signature is by a trusted key"
        elif self._unavailable_message:
            raise RegistryUnavailable(f"no signature was found: {self._unavailable_message}")
        else:
            message = "the image has no signature"
        if self._read_errors:
            message += f"; skipped {self._read_errors[0]}"
        raise SignatureRejected(message)

    async def _verify_digest(self, digest: str) -> str:
        """Return the fingerprint of a trusted key that signed `digest`, or ""."""
        for signatures in (self._read_tag_signatures(digest), self._read_bundles(digest)):
            async for signature in signatures:
                job = VerifyJob(self._key_paths, signature.message, signature.signature)
                result = await self._fetcher.run_job(job)
                if result.error_cause:
                    raise SignatureRejected(result.error_message)
                if result.signing_key and signature.matches_image:
                    return compute_fingerprint(result.signing_key)
                self._has_signature = True
                self._has_trusted_signature |= bool(result.signing_key)
        return ""

    async def _read_tag_signatures(self, digest: str) -> AsyncIterator[_Signature]:
        """Yield the signatures under the tag sha256-HEX.sig: skopeo's, podman's and cosign 2's."""
        with self._skip_unreadable(), suppress(ImageNotFound):
            _, manifest = await self._fetcher.fetch_manifest(digest.replace(":", "-") + ".sig")
            for layer in (manifest.layers or [])[-MAX_SIGNATURES:]:
                with self._skip_unreadable():
                    payload = await self._fetcher.read_blob(layer.blob, "signature")
                    yield _Signature(
                        message=payload,
                        signature=layer.get_annotation(_SIGNATURE_ANNOTATION),
                        matches_image=_matches_claim(payload, self._reference, digest),
                    )

    async def _read_bundles(self, digest: str) -> AsyncIterator[_Signature]:
        """Yield the signatures in the bundles that refer to `digest`: cosign 3's."""
        async for entry in self._list_referrers(digest):
            with self._skip_unreadable():
                _, manifest = await self._fetcher.fetch_manifest(entry.digest, entry.size)
                if manifest.layers and manifest.layers[0].media_type.startswith(_BUNDLE_TYPE):
                    data = await self._fetcher.read_blob(manifest.layers[0].blob, "signature")
                    yield _parse_bundle(data, digest)

    async def _list_referrers(self, digest: str) -> AsyncIterator[manifests.Descriptor]:
        seen_digests: set[str] = set()
        with self._skip_unreadable():
            try:
                async for page in self._fetcher.fetch_referrer_pages(digest):
                    for entry in page[-MAX_SIGNATURES:]:
                        if entry.digest not in seen_digests:
                            seen_digests.add(entry.digest)
                            yield entry
            except RegistryUnavailable as error:  # The platform's manifest may still be signed.
                self._unavailable_message = str(error)

    @contextmanager
    def _skip_unreadable(self) -> Iterator[None]:
        """A missing, oversized or malformed attachment must not hide a valid signature."""
        try:
            yield
        except RegistryUnavailable:
            raise
        except (PullFailed, ImageNotFound) as error:
            self._read_errors.append(str(error))


def get_trusted_keys(
    reference: Reference, policy: Mapping[str, tuple[Path, ...]]
) -> tuple[Path, ...]:
    """Return the keys of the longest prefix in `policy` that matches `reference`, else of "*"."""
    prefixes = [prefix for prefix in policy if has_prefix(reference, prefix)]
    longest = max(prefixes, key=lambda prefix: len(_normalize_prefix(prefix)), default="*")
    return policy.get(longest, ())


def has_prefix(reference: Reference, prefix: str) -> bool:
    """Return whether `reference` is under `prefix`, which is REGISTRY or REGISTRY/PATH."""
    return _normalize_prefix(reference.name).startswith(_normalize_prefix(prefix))


def compute_fingerprint(pem: str) -> str:
    """Return the digest of the public key `pem`, ignoring whitespace."""
    return manifests.compute_digest("".join(pem.split()).encode())


def _normalize_prefix(prefix: str) -> str:
    """An alias of a registry must not bypass its policy. The final "/" matches whole segments."""
    registry, _, path = prefix.lower().partition("/")
    return f"{normalize_registry(registry)}/{path}".rstrip("/") + "/"


def _decode_signed_json[T](data: bytes, schema: type[T]) -> T:
    return manifests.decode_json(data, schema, "a signature", reject_ambiguous_keys=True)


def _matches_claim(payload: bytes, reference: Reference, digest: str) -> bool:
    try:
        claim = _decode_signed_json(payload, _Claim).critical
        signed_reference = Reference.parse(claim.identity.get("docker-reference", ""))
    except PullFailed, InvalidRequest:
        return False
    return (
        claim.type == "cosign container image signature"
        and claim.image.get("docker-manifest-digest") == digest
        and signed_reference.name == reference.name
    )


def _parse_bundle(data: bytes, digest: str) -> _Signature:
    envelope = _decode_signed_json(data, _Bundle).dsse_envelope
    payload = envelope.payload
    payload_type = envelope.payload_type.encode()
    statement = _decode_signed_json(payload, _Statement)
    algorithm, _, value = digest.partition(":")
    has_subject = any(subject.digest.get(algorithm) == value for subject in statement.subject)
    return _Signature(
        message=b"DSSEv1 %d %s %d %s" % (len(payload_type), payload_type, len(payload), payload),
        signature=next((signature.get("sig", "") for signature in envelope.signatures), ""),
        matches_image=has_subject and statement.predicate_type == _SIGNATURE_PREDICATE_TYPE,
    )
