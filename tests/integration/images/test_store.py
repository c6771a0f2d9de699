"""Names, runtime handlers, and the lifetime of layers."""

import asyncio
import json
import os
from contextlib import suppress
from unittest.mock import Mock

import msgspec
import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.errors import ImageNotFound, PlatformMismatch, ResourceExhausted, UnknownHandler
from cri_shim.images import unpacker
from cri_shim.linux import mounts, syscalls
from cri_shim.linux.filesystem import remove_tree
from cri_shim.snapshots.layer_format import DIRECTORY_FORMAT, LAYER_FORMATS, DirectoryFormat
from cri_shim.store import RecordChange
from testing.images import ARCHITECTURE, compute_digest
from testing.node import DEFAULT_TIMEOUT, run_command
from tests.integration.images.fakes import build_archive, build_directory, build_entry

HANDLERS = (
    'handlers.old = {runtime = "runc", platform = "linux/s390x"}\nhandlers.same.runtime = "crun"'
)
BASE = build_archive(build_directory("d"), build_entry("d/base", os.urandom(300_000)))


@pytest.fixture
def two_platforms(harness, fake_registry):
    harness.apply_config(HANDLERS)
    entries = []
    for architecture in ("s390x", ARCHITECTURE):
        fake_registry.push_image("x", build_archive(build_entry(architecture)), tag="")
        entries.append(
            fake_registry.descriptor | {"platform": {"os": "linux", "architecture": architecture}}
        )
    fake_registry.add_manifest("x", {"manifests": entries})
    return f"{fake_registry.address}/x:latest"


async def test_one_tag_is_an_image_for_each_platform(harness, two_platforms):
    name = two_platforms
    old = await harness.pull_image(name, "old", {"note": "system"})
    assert await harness.get_image_status(name) is None
    with pytest.raises(PlatformMismatch, match="linux/s390x"):
        harness.images.acquire_lease(name, "")
    new = await harness.pull_image(name)
    await harness.restart()
    assert [
        (await harness.get_image_status(name, handler)).id for handler in ("", "same", "old")
    ] == [
        new,
        new,
        old,
    ]
    assert await harness.get_image_status(new, "old") is None
    assert os.listdir(await harness.mount_image(name, "old")) == ["s390x"]
    assert harness.images.acquire_lease(new, "old", user_specified_name=name).image_id == old
    assert {image.id for image in await harness.list_images()} == {old, new}
    [listed] = await harness.list_images(runtime_handler="old")
    assert listed.spec == api.ImageSpec(
        image=old, runtime_handler="old", annotations={"note": "system"}
    )
    await harness.remove_image(name, "old")
    assert [image.id for image in await harness.list_images()] == [new]


@pytest.mark.parametrize(
    "key", ["kubernetes.io/runtimehandler", "io.containerd.cri.runtime-handler"]
)
async def test_annotations_select_the_handler(harness, two_platforms, key):
    old = await harness.pull_image(two_platforms, sandbox_config={"annotations": {key: "old"}})
    assert await harness.pull_image(two_platforms, annotations={key: "old"}) == old
    assert (await harness.get_image_status(two_platforms, annotations={key: "old"})).id == old
    await harness.remove_image(old)  # as kubelet's garbage collector does
    assert await harness.list_images() == []


async def test_unknown_handler_is_rejected(harness):
    for call in (harness.pull_image, harness.get_image_status, harness.remove_image):
        with pytest.raises(UnknownHandler):
            await call("x", "nope")
    with pytest.raises(UnknownHandler):
        await harness.list_images(runtime_handler="nope")


async def test_lease_has_the_names_of_the_requested_repository(harness, fake_registry):
    image_id = await harness.pull_image(one := fake_registry.push_image("one", BASE, tag="1"))
    await harness.pull_image(two := fake_registry.push_image("two", BASE, tag="2"))
    for name in (one, two):
        lease = harness.images.acquire_lease(image_id, "", user_specified_name=name)
        assert (lease.name, lease.image_ref) == (
            name,
            f"{name[:-2]}@{fake_registry.descriptor['digest']}",
        )
    assert (await harness.get_image_status(image_id[7:19])).id == image_id
    with pytest.raises(ImageNotFound):
        harness.images.acquire_lease("Not A Name", "")


async def test_moved_tag_leaves_the_old_image_its_digest(harness, fake_registry):
    old = await harness.pull_image(fake_registry.push_image("x", BASE, User="1"))
    new = await harness.pull_image(name := fake_registry.push_image("x", BASE, User="2"))
    assert [image.repo_tags for image in await harness.list_images()] == [[], [name]]
    await harness.restart()
    assert (
        (await harness.get_image_status(name)).id,
        len((await harness.get_image_status(old)).repo_digests),
    ) == (new, 1)
    assert len(harness.list_layer_directories()) == 1


async def test_layers_stay_while_an_image_or_a_lease_needs_them(harness, fake_registry):
    await harness.pull_image(
        one := fake_registry.push_image("one", BASE, build_archive(build_entry("one")))
    )
    await harness.pull_image(
        two := fake_registry.push_image("two", BASE, build_archive(build_entry("two")))
    )
    lease = harness.images.acquire_lease(one, "")
    await harness.remove_image(one)
    assert len(harness.list_layer_directories()) == 3
    await harness.restart(lease)
    await harness.remove_image(two)
    assert [os.listdir(path) for path in await harness.images.activate_lease(lease)] == [
        ["one"],
        ["d"],
    ]
    harness.images.release_lease(lease)
    await harness.wait_until(lambda: not harness.list_layer_directories())


async def test_reported_sizes_match_disk_usage(harness, fake_registry):
    await harness.pull_image(
        name := fake_registry.push_image(
            "x", BASE, build_archive(*(build_entry(f"{index}", b"x") for index in range(99)))
        )
    )
    disk_bytes = int(run_command("du", "-s", "-B1", harness.root / "images/layers").split()[0])
    info = await harness.service.ImageFsInfo(api.ImageFsInfoRequest())
    assert (await harness.get_image_status(name)).size == pytest.approx(disk_bytes, rel=0.05)
    assert info.image_filesystems[0].used_bytes.value == pytest.approx(disk_bytes, rel=0.05)
    assert info.image_filesystems[0].inodes_used.value == 103


async def test_config_entries_are_bounded(harness, fake_registry):
    await harness.pull_image(
        name := fake_registry.push_image("x", BASE, Volumes={"/data": [{}] * 999})
    )
    assert harness.images.acquire_lease(name, "").config.volumes == {"/data": {}}
    entries = [f"{index}=" for index in range(20_000)]
    for key in ("Env", "Cmd", "Entrypoint", "Volumes"):
        value = dict.fromkeys(entries) if key == "Volumes" else entries
        assert "20000 variables" in str(
            await harness.assert_pull_fails(fake_registry.push_image("y", BASE, **{key: value}))
        )


async def test_verbose_status_has_chain_id_and_config(harness, fake_registry):
    await harness.pull_image(name := fake_registry.push_image("x", BASE, Labels={"a": "b"}))
    reply = await harness.service.ImageStatus(
        api.ImageStatusRequest(image={"image": name}, verbose=True)
    )
    info = json.loads(reply.info["info"])
    assert (info["chainID"], info["imageSpec"]["config"]["Labels"]) == (
        compute_digest(BASE),
        {"a": "b"},
    )


async def test_data_is_synced_before_its_record(harness, fake_registry, monkeypatch):
    events = []
    commit = harness.store.commit

    async def record_commit(*changes, durable=False):
        events.append(
            (
                sorted({change.record_type[:5] for change in changes}),
                durable,
                len(harness.list_layer_directories()),
            )
        )
        await commit(*changes, durable=durable)

    monkeypatch.setattr(syscalls, "syncfs", lambda _: events.append("sync"))
    monkeypatch.setattr(harness.store, "commit", record_commit)
    await harness.remove_image(await harness.pull_image(fake_registry.push_image("x", BASE)))
    assert events[-4:] == [
        "sync",
        (["image", "layer"], True, 1),
        (["image"], False, 1),
        (["layer"], True, 1),
    ]


async def test_restart_collects_garbage_and_hides_incomplete_images(harness, fake_registry):
    await harness.pull_image(name := fake_registry.push_image("x", BASE))
    remove_tree(harness.root / "images/layers" / harness.list_layer_directories()[0])
    (harness.root / "images/layers/half/fs").mkdir(parents=True)
    await harness.restart()
    await harness.images.layer_store.wait_for_garbage_collection(DEFAULT_TIMEOUT)
    assert (await harness.list_images(), harness.list_layer_directories()) == ([], [])
    assert os.listdir(await harness.pull_and_mount(name)) == ["d"]


async def test_full_disk_fails_the_pull_and_allows_removal(harness, fake_registry):
    await harness.close()
    syscalls.mount("tmpfs", harness.root, "tmpfs", data="size=24m")
    try:
        await harness.open()
        await harness.pull_image(name := fake_registry.push_image("x", BASE))
        error = await harness.assert_pull_fails(
            fake_registry.push_image("big", build_archive(build_entry("big", os.urandom(24 << 20))))
        )
        assert isinstance(error, ResourceExhausted)
        assert f"layer {fake_registry.layers[0]['digest']}" in str(error)
        assert "No space left" in str(error)
        with suppress(OSError):
            (harness.root / "filler").write_bytes(bytes(24 << 20))
        await harness.restart()
        await asyncio.gather(harness.remove_image(name), harness.remove_image(name))
        assert (await harness.list_images(), harness.list_layer_directories()) == ([], [])
    finally:
        mounts.unmount(harness.root)


async def test_prepulled_images_are_pinned_by_pattern(harness, fake_registry):
    system = fake_registry.push_image("system/system", BASE, User="1")
    other = fake_registry.push_image("other", BASE)
    harness.apply_config(
        f'pull.prepull = ["{system}", "{other}"]\n'
        f'pull.pinned = ["{fake_registry.address}/system/*"]'
    )
    await harness.restart()
    await harness.wait_until(lambda: len(list(harness.images.image_store)) == 2)
    assert {image.repo_tags[0]: image.pinned for image in await harness.list_images()} == {
        system: True,
        other: False,
    }
    harness.apply_config(f'pull.pinned = ["{fake_registry.address}/other"]')
    assert {image.repo_tags[0]: image.pinned for image in await harness.list_images()} == {
        system: False,
        other: True,
    }


async def test_handlers_of_one_platform_each_see_their_own_name(harness, two_platforms):
    await harness.pull_image(two_platforms)
    assert (await harness.get_image_status(two_platforms, "same")).spec.runtime_handler == "same"
    [listed] = await harness.list_images(runtime_handler="same")
    assert listed.spec.runtime_handler == "same"


async def test_pull_during_removal_restores_no_removed_name(harness, fake_registry, monkeypatch):
    old, new = (fake_registry.push_image("x", BASE, tag=tag) for tag in ("old", "new"))
    image_id = await harness.pull_image(old)
    commit = harness.store.commit
    unblock = asyncio.Event()

    async def delay_commit(*changes, **options):
        await unblock.wait()
        await commit(*changes, **options)

    def find_and_unblock(name, platform):
        if "@" in name:  # the pull has found that the image is here
            unblock.set()
        return original_find(name, platform)

    original_find = harness.images.image_store.find_by_name
    monkeypatch.setattr(harness.store, "commit", delay_commit)
    monkeypatch.setattr(harness.images.image_store, "find_by_name", find_and_unblock)
    await asyncio.gather(harness.remove_image(old), harness.pull_image(new))
    assert (await harness.get_image_status(image_id)).repo_tags == [new]
    assert compute_digest(await harness.images.image_store.read_config_file(image_id)) == image_id
    assert os.listdir(await harness.mount_image(new)) == ["d"]


async def write_old_record(harness, image_id, config):
    """Rewrite the record of `image_id` with `config`, as the case-sensitive decoder stored it."""
    record = (await harness.store.read_records("image", msgspec.msgpack.decode))[image_id]
    del record["config_version"]
    record["config"] = config
    await harness.store.commit(RecordChange("image", image_id, msgspec.msgpack.encode(record)))


async def test_config_stored_with_case_sensitive_keys_is_decoded_again(harness, fake_registry):
    name = fake_registry.push_image("x", BASE, user="1000")
    await write_old_record(harness, await harness.pull_image(name), {})
    await harness.restart()
    assert (await harness.get_image_status(name)).uid.value == 1000
    assert harness.images.acquire_lease(name, "").config.user == "1000"


async def test_stored_image_stays_if_its_config_is_now_rejected(harness, fake_registry):
    image_id = await harness.pull_image(name := fake_registry.push_image("x", BASE))
    await write_old_record(harness, image_id, {"User": "7"})
    config_record = msgspec.msgpack.encode({"data": b'{"config": {"User": "7", "cmd": "sh"}}'})
    await harness.store.commit(RecordChange(f"image config {image_id}", "", config_record))
    await harness.restart()
    assert (await harness.get_image_status(name)).uid.value == 7
    assert os.listdir(await harness.mount_image(name)) == ["d"]


async def test_fixup_layers_do_not_count_against_the_layer_limit(
    harness, fake_registry, monkeypatch
):
    monkeypatch.setattr(unpacker, "MAX_LAYERS", 8)
    await assert_implicit_parents_are_merged(harness, fake_registry, 7)
    assert len(harness.images.acquire_lease(f"{fake_registry.address}/x", "").lower_layers) == 8


@pytest.mark.slow
async def test_300_layers_with_implicit_parents_are_mounted(harness, fake_registry):
    await assert_implicit_parents_are_merged(harness, fake_registry, 300)


async def assert_implicit_parents_are_merged(harness, registry, layer_count):
    """Each of `layer_count` layers omits its file's parent, and so needs a fix-up layer."""
    base = build_archive(build_directory("d", 0o1777, uid=7), build_entry("d/deleted"))
    layers = [build_archive(build_entry(f"d/{index}")) for index in range(layer_count - 1)]
    layers.append(build_archive(build_entry("d/.wh.deleted")))
    directory = await harness.pull_and_mount(registry.push_image("x", base, *layers)) / "d"
    assert sorted(map(int, os.listdir(directory))) == list(range(layer_count - 1))
    assert (directory.stat().st_mode & 0o7777, directory.stat().st_uid) == (0o1777, 7)


async def test_layer_is_active_until_its_last_lease_is_released(
    harness, fake_registry, monkeypatch
):
    layer_format = Mock(wraps=DirectoryFormat())
    monkeypatch.setitem(LAYER_FORMATS, DIRECTORY_FORMAT, layer_format)
    await harness.pull_image(name := fake_registry.push_image("x", BASE))
    leases = [harness.images.acquire_lease(name, "") for _ in range(2)]
    for lease in leases:
        await harness.images.activate_lease(lease)
    await harness.remove_image(name)
    harness.images.release_lease(leases[0])
    assert [call[0] for call in layer_format.method_calls] == ["ingest_layer", "activate_layer"]
    harness.images.release_lease(leases[1])
    await harness.collect_garbage()
    assert [call[0] for call in layer_format.method_calls[2:]] == [
        "deactivate_layer",
        "delete_layer",
    ]
