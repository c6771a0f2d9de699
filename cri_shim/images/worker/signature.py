"""Public-key signature verification."""

import base64
from contextlib import suppress

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256, SHA384, SHA512
from cryptography.hazmat.primitives.serialization import load_pem_public_key
lazy from nacl import bindings, exceptions

from cri_shim.images.worker_protocol import VerifyJob
from cri_shim.registry.errors import FetchError

PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey | ed25519.Ed25519PublicKey
_CURVE_HASHES = {384: SHA384(), 521: SHA512()}


def find_signing_key(job: VerifyJob) -> str:
    """Return the PEM text of the key in `job.key_paths` that verifies the signature, or ""."""
    for key, pem in [_load_public_key(path) for path in job.key_paths]:
        with suppress(InvalidSignature, ValueError):
            _verify_signature(key, base64.b64decode(job.signature), job.payload)
            return pem
    return ""


def _load_public_key(path: str) -> tuple[PublicKey, str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            key = load_pem_public_key((pem := file.read()).encode())
    except (OSError, ValueError, UnsupportedAlgorithm) as error:
        raise FetchError("refused", f"cannot read {path} as a PEM public key: {error}") from None
    if not isinstance(key, PublicKey):
        raise FetchError("refused", f"{path} is not an ECDSA, RSA or Ed25519 key")
    return key, pem


def _verify_signature(key: PublicKey, signature: bytes, payload: bytes) -> None:
    if isinstance(key, ec.EllipticCurvePublicKey):
        try:  # cosign 3 selects the hash by curve; older signers always use SHA-256.
            key.verify(signature, payload, ec.ECDSA(_CURVE_HASHES.get(key.key_size, SHA256())))
        except InvalidSignature:
            key.verify(signature, payload, ec.ECDSA(SHA256()))
    elif isinstance(key, rsa.RSAPublicKey):
        key.verify(signature, payload, padding.PKCS1v15(), SHA256())
    else:
        try:
            key.verify(signature, payload)
        except InvalidSignature:
            _verify_prehashed(key, signature, payload)


def _verify_prehashed(key: ed25519.Ed25519PublicKey, signature: bytes, payload: bytes) -> None:
    """cosign 3 signs with Ed25519ph, which `cryptography` lacks."""
    state = bindings.crypto_sign_ed25519ph_state()
    bindings.crypto_sign_ed25519ph_update(state, payload)
    try:
        bindings.crypto_sign_ed25519ph_final_verify(state, signature, key.public_bytes_raw())
    except exceptions.CryptoError:
        raise InvalidSignature from None
