"""Layers that another process deletes from the store."""

import os

import pytest

from cri_shim.errors import ImageNotFound, PullFailed
from cri_shim.images import manager
from cri_shim.images.importer import import_archive
from cri_shim.linux.filesystem import remove_tree
from testing.node import DEFAULT_TIMEOUT
from tests.integration.images.fakes import (
    build_archive,
    build_directory,
    build_entry,
    build_hard_link,
)
from tests.integration.images.helpers import build_docker_archive

BASE = build_archive(build_directory("d"), build_entry("d/base", b"base"))


def get_layer_directory(harness, name, index=-1):
    """Return the directory of the layer at `index` in the image's lowerdirs, topmost first."""
    image, _ = harness.images.find_image(name, "")
    return harness.images.layer_store.get_layer_path(
        harness.images.layer_store[image.lower_layers[index]].directory_name
    )


async def list_tags(harness):
    return sorted(tag for image in await harness.list_images() for tag in image.repo_tags)


@pytest.mark.parametrize("subdirectory", [".", "fs"])
@pytest.mark.parametrize("first_call", ["status", "list", "pull", "restart"])
async def test_one_pull_repairs_a_layer_for_all_images(
    harness, fake_registry, subdirectory, first_call
):
    first, second = (
        fake_registry.push_image(name, BASE, build_archive(build_entry(name)))
        for name in ("first", "second")
    )
    await harness.pull_image(first)
    second_id = await harness.pull_image(second)
    await harness.pull_image(
        unrelated := fake_registry.push_image("unrelated", build_archive(build_entry("unrelated")))
    )
    remove_tree(get_layer_directory(harness, first) / subdirectory)
    if first_call == "restart":
        await harness.restart()
    if first_call == "status":
        assert await harness.get_image_status(second_id) is None
    if first_call != "pull":
        assert await list_tags(harness) == [unrelated]
        assert await harness.get_image_status(first) is None
        with pytest.raises(ImageNotFound, match="layers was deleted"):
            harness.images.acquire_lease(second, "")
    await harness.pull_image(first)
    assert await list_tags(harness) == [first, second, unrelated]
    await harness.restart()
    assert ((await harness.mount_image(second)) / "d/base").read_text() == "base"
    await harness.images.layer_store.wait_for_garbage_collection(DEFAULT_TIMEOUT)
    assert len(harness.list_layer_directories()) == 4


async def test_pull_of_a_new_image_does_not_reuse_a_deleted_layer(harness, fake_registry):
    await harness.pull_image(old := fake_registry.push_image("old", BASE))
    remove_tree(get_layer_directory(harness, old))
    root = await harness.pull_and_mount(
        fake_registry.push_image("new", BASE, build_archive(build_entry("new")))
    )
    assert (root / "d/base").read_text() == "base"


@pytest.mark.parametrize("user", ["same", "different"])
async def test_pull_rebuilds_a_deleted_fixup_layer(harness, fake_registry, user):
    layers = BASE, build_archive(build_hard_link("link", "d/base"))
    await harness.pull_image(name := fake_registry.push_image("x", *layers, User="same"))
    remove_tree(get_layer_directory(harness, name, 0))
    root = await harness.pull_and_mount(fake_registry.push_image("x", *layers, User=user))
    assert (root / "link").read_text() == "base"


@pytest.mark.parametrize("path", ["images", "images/layers", "images/empty"])
async def test_pull_and_import_recreate_the_store_directories(
    harness, fake_registry, tmp_path, path
):
    (tmp_path / "saved").write_bytes(build_docker_archive("l", build_entry("l")))
    await harness.pull_image(name := fake_registry.push_image("x", BASE))
    remove_tree(harness.root / path)
    assert os.listdir(await harness.pull_and_mount(name)) == ["d"]
    remove_tree(harness.root / path)
    [imported] = await import_archive(harness.images.puller, tmp_path / "saved")
    assert os.listdir(await harness.mount_image(imported.id)) == []
    assert (harness.root / "images").stat().st_mode & 0o777 == 0o700


async def test_layer_from_a_failed_pull_does_not_repair_an_image(harness, fake_registry):
    """That layer has no record, so a restart would delete it under a running container."""
    harness.apply_config("pull.max_layers = 1")
    await harness.pull_image(
        name := fake_registry.push_image(
            "x", base := build_archive(build_entry("f", os.urandom(9999)))
        )
    )
    key = harness.images.find_image(name, "")[0].lower_layers[0]
    remove_tree(get_layer_directory(harness, name))
    with pytest.raises(PullFailed):
        await harness.pull_image(
            fake_registry.push_image("corrupt", base, b"not a tar archive" * 99)
        )
    assert harness.images.layer_store.get_layer(key)
    assert await harness.get_image_status(name) is None
    await harness.pull_image(name)
    await harness.restart()
    assert os.listdir(await harness.mount_image(name)) == ["f"]


async def test_repair_does_not_restore_a_tag_that_moved(harness, fake_registry):
    old_id = await harness.pull_image(name := fake_registry.push_image("x", BASE))
    remove_tree(get_layer_directory(harness, name))
    await harness.restart()
    new_id = await harness.pull_image(fake_registry.push_image("x", BASE, User="1"))
    assert (await harness.get_image_status(name)).id == new_id
    assert (await harness.get_image_status(old_id)).repo_tags == []


@pytest.mark.parametrize("trigger", ["RemoveImage", "timeout"])
async def test_unrepaired_image_releases_its_other_layers(
    harness, fake_registry, monkeypatch, trigger
):
    await harness.pull_image(
        name := fake_registry.push_image("x", BASE, build_archive(build_entry("top")))
    )
    await harness.pull_image(
        intact := fake_registry.push_image("intact", build_archive(build_entry("intact")))
    )
    remove_tree(get_layer_directory(harness, name))
    assert await harness.get_image_status(name) is None
    if trigger == "timeout":
        monkeypatch.setattr(manager, "ABSENT_IMAGE_TIMEOUT_SECONDS", 0.01)
        await harness.restart()
    else:
        await harness.remove_image(name)
    await harness.wait_until(lambda: len(harness.list_layer_directories()) == 1)
    assert await list_tags(harness) == [intact]
