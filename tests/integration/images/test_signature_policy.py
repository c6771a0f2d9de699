"""`pull.signature_keys` applied to images that are already stored."""

import asyncio
import json
import os

import msgspec
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from cri_shim.api import cri_pb2 as api
from cri_shim.errors import ImageNotFound
from cri_shim.images import manager
from cri_shim.images.importer import import_archive
from cri_shim.store import RecordChange
from testing.node import DEFAULT_TIMEOUT
from tests.integration.images.fakes import build_archive, build_entry
from tests.integration.images.helpers import (
    block_downloads,
    build_docker_archive,
    build_random_layer,
    create_key,
    format_policy,
    list_stages,
    sign_image,
)

LAYER = build_archive(build_entry("file"))


async def assert_absent(harness, *names):
    for name in names:
        assert await harness.get_image_status(name) is None
        assert await harness.list_images(image=name) == []
        with pytest.raises(ImageNotFound, match="signature_keys"):
            harness.images.acquire_lease(name, "")


async def write_old_records(harness):
    """Rewrite the image records with only the fields that the first release stored."""
    for key, record in (await harness.store.read_records("image", msgspec.msgpack.decode)).items():
        for references in record["namings"].values():
            del references["imported"], references["signing_keys"]
        await harness.store.commit(RecordChange("image", key, msgspec.msgpack.encode(record)))
    await harness.restart()


async def test_unverified_image_is_absent_until_it_is_pulled_again(
    harness, fake_registry, tmp_path
):
    key = create_key(tmp_path / "key")
    image_id = await harness.pull_image(name := fake_registry.push_image("x", LAYER))
    [digest_name] = (await harness.get_image_status(name)).repo_digests
    assert len(await harness.list_images()) == 1
    harness.apply_config(f'handlers.same.runtime = "runc"\n{format_policy(tmp_path / "key")}')
    await assert_absent(harness, name, digest_name, image_id, image_id[7:19])
    assert await harness.list_images() == await harness.list_images(runtime_handler="same") == []
    assert await harness.get_image_status(image_id, "same") is None
    assert "no signature" in str(await harness.assert_pull_fails(name))
    await assert_absent(harness, name)

    sign_image(fake_registry, "x", key)
    await harness.pull_image(name)
    assert len(fake_registry.list_downloads(fake_registry.layers[0])) == 1
    await harness.restart()
    assert [image.id for image in await harness.list_images()] == [image_id]
    assert os.listdir(await harness.mount_image(digest_name)) == ["file"]


async def test_image_is_present_while_its_signing_key_is_trusted(harness, fake_registry, tmp_path):
    signer, other, copy = (tmp_path / name for name in ("signer", "other", "copy"))
    name = fake_registry.push_image("x", LAYER)
    sign_image(fake_registry, "x", create_key(signer))
    create_key(other)
    copy.write_bytes(b"\xef\xbb\xbf" + signer.read_bytes().replace(b"\n", b"\r\n"))
    harness.apply_config(format_policy(other, signer))
    await harness.pull_image(name)
    for key_paths in ([signer], [other, copy], []):
        harness.apply_config(format_policy(*key_paths))
        assert await harness.get_image_status(name)
    for key_paths in ([other], [tmp_path / "missing"]):
        harness.apply_config(format_policy(*key_paths))
        await assert_absent(harness, name)
    harness.apply_config(format_policy(signer))
    assert await harness.get_image_status(name)
    create_key(signer)
    harness.apply_config(format_policy(signer))
    await assert_absent(harness, name)


async def test_name_outside_the_policy_does_not_exempt_a_covered_name(
    harness, fake_registry, tmp_path
):
    create_key(tmp_path / "key")
    image_id = await harness.pull_image(covered := fake_registry.push_image("covered", LAYER))
    await harness.pull_image(exempt := fake_registry.push_image("exempt", LAYER))
    harness.apply_config(format_policy(tmp_path / "key", prefix=f"{fake_registry.address}/covered"))
    await assert_absent(harness, covered)
    assert [image.repo_tags for image in await harness.list_images()] == [[exempt]]
    assert all("/exempt" in name for name in harness.images.get_image_names(image_id, "", ""))
    assert harness.images.acquire_lease(image_id, "", user_specified_name=exempt).name == exempt
    with pytest.raises(ImageNotFound, match="signature_keys"):
        harness.images.acquire_lease(image_id, "", user_specified_name=covered)


async def test_verification_applies_to_one_repository_and_one_image(
    harness, fake_registry, tmp_path
):
    key = create_key(tmp_path / "key")
    await harness.pull_image(unsigned := fake_registry.push_image("unsigned", LAYER))
    signed = fake_registry.push_image("signed", LAYER)
    sign_image(fake_registry, "signed", key)
    harness.apply_config(format_policy(tmp_path / "key"))
    verified_id = await harness.pull_image(signed)
    await assert_absent(harness, unsigned)
    harness.apply_config("")
    await harness.pull_image(fake_registry.push_image("signed", LAYER, User="1"))
    harness.apply_config(format_policy(tmp_path / "key"))
    await assert_absent(harness, signed)
    assert await harness.get_image_status(verified_id)


async def test_imported_image_is_exempt_only_with_a_record_of_the_import(harness, tmp_path):
    create_key(tmp_path / "key")
    (tmp_path / "saved").write_bytes(build_docker_archive("l", build_entry("l")))
    [imported] = await import_archive(harness.images.puller, tmp_path / "saved")
    harness.apply_config(format_policy(tmp_path / "key"))
    await harness.restart()
    assert (await harness.get_image_status("a:1")).id == harness.images.acquire_lease(
        "a:1", ""
    ).image_id
    await write_old_records(harness)
    await assert_absent(harness, "a:1", imported.id)
    await import_archive(harness.images.puller, tmp_path / "saved")
    assert await harness.get_image_status("a:1")


async def test_pinned_import_in_an_old_record_is_exempt(harness, tmp_path):
    create_key(tmp_path / "key")
    (tmp_path / "saved").write_bytes(build_docker_archive("l", build_entry("l")))
    await import_archive(harness.images.puller, tmp_path / "saved", is_pinned=True)
    harness.apply_config(format_policy(tmp_path / "key"))
    await write_old_records(harness)
    assert await harness.get_image_status("a:1")


async def test_old_record_keeps_its_layers_and_is_prepulled_again(harness, fake_registry, tmp_path):
    name = fake_registry.push_image("x", LAYER)
    sign_image(fake_registry, "x", create_key(tmp_path / "key"))
    harness.apply_config(policy := format_policy(tmp_path / "key"))
    await harness.pull_image(name)
    await write_old_records(harness)
    await assert_absent(harness, name)
    await harness.images.layer_store.wait_for_garbage_collection(DEFAULT_TIMEOUT)
    assert len(harness.list_layer_directories()) == 1
    harness.apply_config(f'pull.prepull = ["{name}"]\n{policy}')
    await harness.restart()
    await harness.wait_until(
        lambda: any(references.signing_keys for references in list_references(harness, name))
    )
    assert await harness.get_image_status(name)


def list_references(harness, name):
    return harness.images.find_image(name, "")[0].references.values()


async def test_absent_image_can_be_removed(harness, fake_registry, tmp_path):
    create_key(tmp_path / "key")
    await harness.pull_image(name := fake_registry.push_image("x", LAYER))
    harness.apply_config(format_policy(tmp_path / "key"))
    stream = harness.service.StreamImages(api.StreamImagesRequest())
    assert b"".join([batch async for batch in stream]) == b""
    await harness.remove_image(name)
    assert harness.list_layer_directories() == []


async def test_absent_image_is_deleted_but_its_leased_layers_stay(
    harness, fake_registry, tmp_path, monkeypatch
):
    create_key(tmp_path / "key")
    denied, leased, exempt = (
        fake_registry.push_image(
            repository, build_archive(build_entry("file", repository.encode()))
        )
        for repository in ("covered/denied", "covered/leased", "exempt")
    )
    for name in (denied, leased, exempt):
        await harness.pull_image(name)
    lease = harness.images.acquire_lease(leased, "")
    harness.apply_config(format_policy(tmp_path / "key", prefix=f"{fake_registry.address}/covered"))
    monkeypatch.setattr(manager, "ABSENT_IMAGE_TIMEOUT_SECONDS", 0.01)
    await harness.restart(lease)
    await harness.wait_until(lambda: len(harness.list_layer_directories()) == 2)
    assert len(list(harness.images.image_store)) == 1
    assert await harness.get_image_status(exempt)
    [directory] = await harness.images.activate_lease(lease)
    assert (directory / "file").read_text() == "covered/leased"


async def test_signed_stored_image_is_verified_while_all_slots_are_taken(
    harness, fake_registry, tmp_path
):
    signed = fake_registry.push_image("signed", LAYER)
    sign_image(fake_registry, "signed", create_key(tmp_path / "key"))
    policy = format_policy(tmp_path / "key", prefix=f"{fake_registry.address}/signed")
    harness.apply_config(f"pull.max_concurrent = 1\n{policy}")
    image_id = await harness.pull_image(signed)
    blocked = fake_registry.push_image("blocked", build_random_layer())
    unblock = block_downloads(fake_registry, *fake_registry.layers)
    pull = asyncio.create_task(harness.pull_image(blocked))
    await harness.wait_until(lambda: list_stages(harness) == ["downloading"])
    assert await harness.pull_image(signed) == image_id
    assert list_stages(harness) == ["downloading"]
    unblock.set()
    await pull


def push_bundle(registry, key):
    """Push a cosign 3 signature for the latest image of x, and return its descriptor."""
    statement = {
        "predicateType": "https://sigstore.dev/cosign/sign/v1",
        "subject": [{"digest": dict([registry.descriptor["digest"].split(":")])}],
    }
    payload = json.dumps(statement).encode()
    signature = key.sign(b"DSSEv1 1 t %d %s" % (len(payload), payload), ec.ECDSA(hashes.SHA256()))
    envelope = {"payload": payload, "payloadType": "t", "signatures": [{"sig": signature}]}
    bundle = msgspec.json.encode({"dsseEnvelope": envelope})
    layer = registry.add_blob("x", bundle, "application/vnd.dev.sigstore.bundle.v0.3+json")
    return registry.add_manifest(
        "x", {"config": registry.add_blob("x", b"{}"), "layers": [layer]}, ""
    )


@pytest.mark.parametrize("location", ["second page", "behind an empty mirror"])
async def test_signature_is_found_in_any_referrers_list(
    harness, fake_registry, start_fake_registry, tmp_path, location
):
    name = fake_registry.push_image("x", LAYER)
    bundle = push_bundle(fake_registry, create_key(tmp_path / "key"))
    mirror = start_fake_registry()
    mirror.content = fake_registry.content

    def send_referrers(request):
        if "/referrers/" not in request.route:
            return
        headers = {}
        entries = [] if request.server is mirror else [bundle]
        if location == "second page" and "page=2" not in request.path:
            entries = [fake_registry.descriptor]
            headers["Link"] = f'<{request.route}?page=2>; rel="next"'
        request.send_reply(
            200, json.dumps({"schemaVersion": 2, "manifests": entries}).encode(), headers
        )

    fake_registry.fault_hook = send_referrers
    mirror.fault_hook = send_referrers
    if location != "second page":
        harness.write_hosts_toml(fake_registry.address, f'[host."{mirror.url}"]')
    harness.apply_config(format_policy(tmp_path / "key"))
    assert await harness.pull_image(name) == (await harness.get_image_status(name)).id
