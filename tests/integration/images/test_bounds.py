"""Queues and pools of the image service, with a blocked consumer and with 1,100 pods."""

import asyncio
import gzip
import itertools
import os
import threading
from functools import partial
from unittest.mock import Mock

import pytest

from cri_shim.images import manager, unpacker
from cri_shim.linux import syscalls
from cri_shim.snapshots import layer_format, layer_store
from cri_shim.util import tasks
from testing.node import DEFAULT_TIMEOUT
from tests.integration.images.fakes import build_archive, build_entry
from tests.integration.images.helpers import (
    block_downloads,
    build_random_layer,
    cancel_tasks,
    list_stages,
)

POD_COUNT = 1100
BATCH_SIZE = 100
BLOCK_SECONDS = 300  # until all pulls are queued, also on a loaded machine


def count_threads():
    return sum(thread.name == "dedicated" for thread in threading.enumerate())


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.slow
async def test_queued_pulls_use_no_worker_thread_or_descriptor(harness, fake_registry):
    harness.apply_config(
        "[pull]\nmax_concurrent = 2\nmax_layers = 2\nidle_seconds = 0\n"
        f"stall_seconds = {BLOCK_SECONDS}"
    )
    # Otherwise each pull first tries HTTPS.
    harness.write_hosts_toml(fake_registry.address, f'server = "{fake_registry.url}"')
    names = []
    blobs = []
    for index in range(4):
        names.append(
            fake_registry.push_image(
                f"image{index}", build_random_layer(), build_random_layer(), build_random_layer()
            )
        )
        blobs += fake_registry.layers
    unblock = block_downloads(fake_registry, *blobs, timeout=BLOCK_SECONDS)
    descriptor_count = count_descriptors()
    # Otherwise two pulls of one image could take both slots, and share two downloads.
    pulls = [asyncio.create_task(harness.pull_image(name)) for name in names[:2]]
    await harness.wait_until(
        lambda: sum(len(fake_registry.list_downloads(blob)) for blob in blobs) >= 4
    )
    # Each pull first resolves its name, so one timeout for all would assert a speed.
    for indexes in itertools.batched(range(2, POD_COUNT), BATCH_SIZE, strict=False):
        pulls.extend(asyncio.create_task(harness.pull_image(names[index % 4])) for index in indexes)
        await harness.wait_until(lambda: list_stages(harness).count("queued") == len(pulls) - 2)
    assert list_stages(harness).count("downloading") == 2
    assert len(harness.list_worker_pids()) == 4
    await harness.wait_until(lambda: count_threads() <= 4)
    # The fake registry closes its ends of the connections in its own threads.
    await harness.wait_until(lambda: count_descriptors() - descriptor_count < 30)
    await cancel_tasks(*pulls[8:])
    assert len(harness.images.list_pulls()) == 8
    unblock.set()
    assert len(set(await asyncio.gather(*pulls[:8]))) == 4
    assert [len(fake_registry.list_downloads(blob)) for blob in blobs] == [1] * 12
    await harness.wait_until(lambda: not harness.list_worker_pids())


async def test_cancelled_pulls_do_not_accumulate_blocked_syncs(harness, fake_registry, monkeypatch):
    unblock = threading.Event()
    sync_calls = []

    def block_sync(fd):
        sync_calls.append(fd)
        unblock.wait(DEFAULT_TIMEOUT)

    monkeypatch.setattr(syscalls, "syncfs", block_sync)
    name = fake_registry.push_image("x", build_random_layer())
    try:
        for _ in range(2 * layer_store.MAX_SYNC_THREADS):
            pull = asyncio.create_task(harness.pull_image(name))
            await harness.wait_until(lambda: list_stages(harness) == ["syncing"])
            await asyncio.sleep(0.01)
            await cancel_tasks(pull)
        await harness.wait_until(lambda: len(sync_calls) >= layer_store.MAX_SYNC_THREADS)
        assert len(sync_calls) == layer_store.MAX_SYNC_THREADS
    finally:
        unblock.set()
    await harness.pull_image(name)


@pytest.mark.slow
async def test_blocked_deletion_uses_one_thread_and_loses_no_directory(
    harness, fake_registry, monkeypatch
):
    unblock = threading.Event()
    remove_tree = layer_format.remove_tree
    paths = []

    def block_removal(path):
        paths.append(path)
        unblock.wait(DEFAULT_TIMEOUT)
        remove_tree(path)

    monkeypatch.setattr(layer_format, "remove_tree", block_removal)
    for _ in range(POD_COUNT):
        with harness.images.snapshotter.reserve_directory() as directory:
            directory.mkdir()
    try:
        await harness.pull_image(fake_registry.push_image("x", build_random_layer()))
        assert len(paths) == 1
    finally:
        unblock.set()
    await harness.collect_garbage()
    assert len(harness.list_layer_directories()) == 1


async def test_layer_deletion_continues_after_an_unexpected_error(
    harness, fake_registry, monkeypatch
):
    remove_tree = layer_format.remove_tree
    errors = [RuntimeError("can't start new thread")]

    def fail_once(path):
        if errors:
            raise errors.pop()
        remove_tree(path)

    monkeypatch.setattr(layer_format, "remove_tree", fail_once)
    monkeypatch.setattr(layer_store, "_RETRY_SECONDS", 0.01)
    await harness.remove_image(
        await harness.pull_image(fake_registry.push_image("x", build_random_layer()))
    )
    await harness.wait_until(lambda: not harness.list_layer_directories())


@pytest.mark.parametrize(
    ("owner", "name"),
    [(layer_store.LayerStore, "_collect_garbage"), (manager, "preload_images")],
    ids=["garbage collection", "preload"],
)
async def test_failure_of_a_long_lived_task_is_logged(harness, monkeypatch, owner, name):
    async def raise_error(*_):
        raise RuntimeError("injected")

    monkeypatch.setattr(owner, name, raise_error)
    monkeypatch.setattr(tasks, "log", log := Mock())
    await harness.restart()
    await harness.wait_until(lambda: "injected" in str(log.error.call_args))


async def test_layer_origins_are_bounded(harness, fake_registry, monkeypatch):
    monkeypatch.setattr(unpacker, "MAX_ORIGINS", 2)
    layer = build_archive(build_entry("file"))
    for mtime in range(4):
        compress = partial(gzip.compress, mtime=mtime)
        await harness.pull_image(name := fake_registry.push_image("x", layer, compress=compress))
    origins = harness.images.layer_store[
        harness.images.acquire_lease(name, "").lower_layers[0]
    ].origins
    assert (len(origins), origins[0]) == (
        2,
        f"{fake_registry.address}@{fake_registry.layers[0]['digest']}",
    )


async def test_leases_and_cached_list_items_are_released(harness, fake_registry):
    await harness.pull_image(name := fake_registry.push_image("x", build_random_layer()))
    leases = [harness.images.acquire_lease(name, "") for _ in range(POD_COUNT)]
    assert len(await harness.list_images()) == 1
    await harness.remove_image(name)
    for lease in leases:
        assert (await harness.images.activate_lease(lease))[0].exists()
        harness.images.release_lease(lease)
    await harness.wait_until(lambda: not harness.list_layer_directories())
    assert await harness.list_images() == []
    assert not harness.service._cached_items
    assert not harness.images.layer_store._reference_counts
