"""`pull.keep_blobs`, and the manifests that are always kept."""

import hashlib
import json
import os
import sqlite3
from contextlib import closing

import msgspec
import pytest

from cri_shim.api import containerd_images_pb2 as images_api
from cri_shim.api import cri_pb2 as api
from cri_shim.errors import CriError
from cri_shim.images.importer import import_archive
from cri_shim.server.containerd.images import ContainerdImageService
from cri_shim.util import tasks
from testing.images import build_layer, compute_digest
from testing.node import DEFAULT_TIMEOUT, run_command

KEEP_BLOBS = "[pull]\nkeep_blobs = true"


@pytest.fixture
def push_image(harness, registry):
    """A function that pushes an image with one layer for each text, and returns its name."""
    harness.write_hosts_toml(registry.address, f'server = "http://{registry.address}"')
    return lambda name, *texts: registry.push_image(
        f"blobs/{name}", [build_layer({"file": text}) for text in texts]
    )


async def list_blob_files(harness):
    """Return the sizes of the files in the blob store by digest, once deletions have finished."""
    await tasks.wait_for_tasks(DEFAULT_TIMEOUT)
    sizes = {}
    for path in (harness.root / "images/content").rglob("*"):
        if path.is_file():
            assert path.name == hashlib.sha256(path.read_bytes()).hexdigest()
            sizes[f"sha256:{path.name}"] = path.stat().st_size
    return sizes


async def get_used_bytes(harness):
    response = await harness.service.ImageFsInfo(api.ImageFsInfoRequest())
    return response.image_filesystems[0].used_bytes.value


async def test_blobs_are_counted_and_stay_while_an_image_has_them(harness, push_image):
    base = os.urandom(100_000)
    first = push_image("first", base, "first")
    second = push_image("second", base, "second")
    await harness.pull_image(first)
    assert not await list_blob_files(harness)
    bytes_without_blobs = await get_used_bytes(harness)
    harness.apply_config(KEEP_BLOBS)
    await harness.pull_image(first)
    first_blobs = await list_blob_files(harness)
    assert len(first_blobs) == 4  # the manifest, the config and two layers
    assert await get_used_bytes(harness) >= bytes_without_blobs + sum(first_blobs.values())
    await harness.pull_image(second)
    await harness.restart()
    assert len(await list_blob_files(harness)) == 7
    await harness.remove_image(first)
    remaining = await list_blob_files(harness)
    assert len(remaining) == 4
    assert [size > len(base) for digest, size in remaining.items() if digest in first_blobs] == [
        True
    ]
    await harness.remove_image(second)
    assert not await list_blob_files(harness)
    assert await get_used_bytes(harness) == 0
    await harness.close()
    with closing(sqlite3.connect(harness.root / "state.db")) as database:
        assert not database.execute("SELECT kind FROM records").fetchall()
    await harness.open()


async def test_files_of_an_interrupted_pull_are_deleted_at_start(harness, push_image):
    harness.apply_config(KEEP_BLOBS)
    await harness.pull_image(push_image("complete", "complete"))
    expected = await list_blob_files(harness)
    content = harness.root / "images/content"
    (content / "ingest/partial").write_text("part")
    (content / "blobs" / compute_digest(b"orphan").replace(":", "/")).write_text("orphan")
    await harness.restart()
    assert await list_blob_files(harness) == expected


async def test_deleted_blob_is_restored_by_the_next_pull(harness, push_image):
    harness.apply_config(KEEP_BLOBS)
    name = push_image("restored", "restored")
    await harness.pull_image(name)
    expected = await list_blob_files(harness)
    for path in (harness.root / "images/content/blobs/sha256").iterdir():
        path.unlink()
    await harness.pull_image(name)
    assert await list_blob_files(harness) == expected


async def test_failed_pull_retains_only_its_verified_blobs(harness, push_image, registry):
    harness.apply_config(f"{KEEP_BLOBS}\nmax_layers = 1\nmax_layer_bytes = 1000000")
    name = push_image("oversized", os.urandom(100_000), bytes(2_000_000))
    with pytest.raises(CriError, match="too large"):
        await harness.pull_image(name)
    assert [size > 100_000 for size in (await list_blob_files(harness)).values()] == [True]
    await harness.collect_garbage()
    assert not await list_blob_files(harness)


@pytest.mark.parametrize("transport", ["oci-archive", "docker-archive"])
async def test_import_keeps_blobs(harness, push_image, tmp_path, transport):
    harness.apply_config(KEEP_BLOBS)
    source = f"docker://{push_image('imported', 'imported')}"
    archive = tmp_path / "image.tar"
    destination = f"{transport}:{archive}:example.com/app:1"
    run_command(
        "skopeo", "--insecure-policy", "copy", "--src-tls-verify=false", source, destination
    )
    (image,) = await import_archive(harness.images.puller, archive)
    manifest_digest = image.names[1].partition("@")[2]
    manifest = json.loads(
        harness.images.image_store.blob_store.get_path(manifest_digest).read_bytes()
    )
    blobs = await list_blob_files(harness)
    del blobs[manifest_digest]
    assert blobs == {
        blob["digest"]: blob["size"] for blob in (manifest["config"], *manifest["layers"])
    }


async def test_image_of_the_previous_release_is_listed_with_its_digest(harness, push_image):
    name = push_image("old", "old")
    image_id = await harness.pull_image(name)
    (digest_name,) = (await harness.get_image_status(name)).repo_digests
    await harness.close()
    with closing(sqlite3.connect(harness.root / "state.db")) as database, database:
        (value,) = database.execute("SELECT value FROM records WHERE kind = 'image'").fetchone()
        record = msgspec.msgpack.decode(value)
        del record["targets"]
        for references in record["namings"].values():
            del references["tag_digests"]
        value = msgspec.msgpack.encode(record)
        database.execute("UPDATE records SET value = ? WHERE kind = 'image'", (value,))
        database.execute("DELETE FROM records WHERE kind LIKE 'image manifests %'")
    await harness.open()
    listed = await ContainerdImageService(harness.images).List(images_api.ListImagesRequest())
    assert {image.name: image.target.digest for image in listed.images} == dict.fromkeys(
        (name, digest_name, image_id), digest_name.partition("@")[2]
    )
