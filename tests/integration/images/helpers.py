"""Layers, archives, keys and faults that several modules of image tests use."""

import asyncio
import base64
import json
import os
import threading

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from testing.images import compute_digest
from testing.node import DEFAULT_TIMEOUT
from tests.integration.images.fakes import build_archive, build_entry


def build_random_layer(size=10):
    """Return a tar archive with one file of `size` random bytes."""
    return build_archive(build_entry(os.urandom(4).hex(), os.urandom(size)))


def block_downloads(registry, *blobs, timeout=DEFAULT_TIMEOUT):
    """Make `registry` delay each GET of `blobs` until the returned event is set, or `timeout`."""
    unblock = threading.Event()
    registry.fault_hook = lambda request: (
        any(map(request.is_download_of, blobs)) and unblock.wait(timeout)
    )
    return unblock


def list_stages(harness):
    return [pull.stage for pull in harness.images.list_pulls()]


async def cancel_tasks(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def build_docker_archive(layer_path, *entries):
    """Return `docker save` output for the image a:1, whose one empty layer is at `layer_path`."""
    config = json.dumps({"rootfs": {"diff_ids": [compute_digest(b"")]}}).encode()
    manifest = json.dumps([{"Config": "c", "Layers": [layer_path], "RepoTags": ["a:1"]}]).encode()
    return build_archive(build_entry("manifest.json", manifest), build_entry("c", config), *entries)


def create_key(path):
    """Write a public key to `path`, and return its private key."""
    key = ec.generate_private_key(ec.SECP256R1())
    encoding = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    path.write_bytes(key.public_key().public_bytes(*encoding))
    return key


def sign_image(fake_registry, repository, key):
    """Attach a signature to the image that was pushed last."""
    digest = fake_registry.descriptor["digest"]
    claim = {
        "type": "cosign container image signature",
        "identity": {"docker-reference": f"{fake_registry.address}/{repository}"},
        "image": {"docker-manifest-digest": digest},
    }
    payload = json.dumps({"critical": claim}).encode()
    signature = base64.b64encode(key.sign(payload, ec.ECDSA(hashes.SHA256()))).decode()
    annotations = {"dev.cosignproject.cosign/signature": signature}
    body = {
        "config": fake_registry.add_blob(repository, b"{}"),
        "layers": [fake_registry.add_blob(repository, payload, annotations=annotations)],
    }
    fake_registry.add_manifest(repository, body, digest.replace(":", "-") + ".sig")


def format_policy(*key_paths, prefix="*"):
    return f'pull.signature_keys."{prefix}" = {json.dumps(list(map(str, key_paths)))}'
