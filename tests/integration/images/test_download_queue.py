"""Download slots, their fairness between registries, and the resumption of failed pulls."""

import asyncio
import os
import signal
import threading

import pytest

from cri_shim.errors import PullFailed
from cri_shim.images import download_queue, retained_layers, worker_pool
from testing.node import DEFAULT_TIMEOUT
from tests.integration.images.helpers import (
    block_downloads,
    build_random_layer,
    cancel_tasks,
    list_stages,
)


@pytest.fixture(autouse=True)
def short_preemption_interval(monkeypatch):
    monkeypatch.setattr(download_queue, "PREEMPTION_INTERVAL_SECONDS", 0.05)


async def start_blocked_pulls(harness, registry, count):
    """Start `count` pulls whose layers `registry` withholds until the returned event is set."""
    names = []
    blobs = []
    for index in range(count):
        names.append(registry.push_image(f"blocked{index}", build_random_layer()))
        blobs += registry.layers
    unblock = block_downloads(registry, *blobs)
    pulls = []
    pull_count = len(list_stages(harness))
    for name in names:
        pulls.append(asyncio.create_task(harness.pull_image(name)))
        pull_count += 1
        await harness.wait_until(
            lambda expected=pull_count: (
                sum(
                    pull.stage == "downloading" or (pull.stage == "queued" and bool(pull.endpoint))
                    for pull in harness.images.list_pulls()
                )
                == expected
            )
        )
    return pulls, unblock


async def test_downloads_of_one_registry_use_all_slots_in_order(harness, fake_registry):
    harness.apply_config("pull.max_concurrent = 2")
    pulls, unblock = await start_blocked_pulls(harness, fake_registry, 6)
    assert list_stages(harness) == ["downloading"] * 2 + ["queued"] * 4
    await cancel_tasks(pulls.pop(2))
    await cancel_tasks(pulls.pop(0))
    await harness.wait_until(lambda: list_stages(harness) == ["downloading"] * 2 + ["queued"] * 2)
    assert len(harness.list_worker_pids()) <= 2
    unblock.set()
    assert len(set(await asyncio.gather(*pulls))) == 4


async def test_stored_content_needs_no_slot_but_needs_access(harness, fake_registry):
    harness.apply_config("pull.max_concurrent = 1")
    layer = build_random_layer()
    image_id = await harness.pull_image(name := fake_registry.push_image("x", layer))
    same_layers = fake_registry.push_image("y", layer, User="1")
    pulls, unblock = await start_blocked_pulls(harness, fake_registry, 2)
    assert await harness.pull_image(name) == image_id
    assert await harness.pull_image(same_layers) != image_id
    fake_registry.fault_hook = lambda request: request.send_reply(403)
    with pytest.raises(PullFailed, match="403"):
        await harness.pull_image(name)
    assert list_stages(harness) == ["downloading", "queued"]
    await cancel_tasks(*pulls)
    unblock.set()


async def test_silent_manifest_lookups_take_no_slot(harness, fake_registry, start_fake_registry):
    silent_registry = start_fake_registry()
    silent_registry.fault_hook = lambda _: silent_registry.closing.wait(DEFAULT_TIMEOUT)
    name = silent_registry.push_image("x", build_random_layer())
    pulls = [asyncio.create_task(harness.pull_image(name)) for _ in range(40)]
    await harness.wait_until(lambda: len(silent_registry.requests) == 32)
    await harness.pull_image(fake_registry.push_image("x", build_random_layer()))
    assert list_stages(harness) == ["resolving"] * 32 + ["queued"] * 8
    await cancel_tasks(*pulls)


@pytest.mark.parametrize(
    "settings", ["max_concurrent = 2", "max_concurrent = 1\nstall_seconds = 1"]
)
async def test_blocked_registry_is_preempted_for_another(
    harness, fake_registry, start_fake_registry, settings
):
    harness.apply_config(f"[pull]\n{settings}")
    pulls, unblock = await start_blocked_pulls(harness, start_fake_registry(), 3)
    await harness.pull_image(fake_registry.push_image("x", build_random_layer()))
    assert not any(pull.done() for pull in pulls)
    unblock.set()
    assert len(set(await asyncio.gather(*pulls))) == 3


async def interrupt_pull(harness, registry, name, cause="error"):
    """Let the pull of `name` complete all layers but its last and smallest, and then end it."""
    harness.apply_config("pull.max_layers = 1")
    unblock = threading.Event()

    def fail_last_layer(request):
        if request.is_download_of(registry.layers[-1]):
            if cause == "cancellation":
                unblock.wait(DEFAULT_TIMEOUT)
            request.send_reply(403)

    registry.fault_hook = fail_last_layer
    pull = asyncio.create_task(harness.pull_image(name))
    if cause == "cancellation":
        await harness.wait_until(lambda: registry.list_downloads(registry.layers[-1]))
        await cancel_tasks(pull)
        unblock.set()
    else:
        with pytest.raises(PullFailed, match="403"):
            await pull
    registry.fault_hook = lambda _: None
    await harness.images.layer_store.wait_for_garbage_collection(DEFAULT_TIMEOUT)


@pytest.mark.parametrize("cause", ["error", "cancellation"])
async def test_retry_reuses_completed_layers(harness, fake_registry, cause):
    name = fake_registry.push_image("x", build_random_layer(9999), build_random_layer())
    await interrupt_pull(harness, fake_registry, name, cause)
    assert await harness.list_images() == []
    assert len(os.listdir(await harness.pull_and_mount(name))) == 2
    assert len(fake_registry.list_downloads(fake_registry.layers[0])) == 1
    await harness.restart()
    assert await harness.get_image_status(name)


async def test_successful_retry_ends_the_retention(harness, fake_registry):
    name = fake_registry.push_image("x", build_random_layer(9999), build_random_layer())
    await interrupt_pull(harness, fake_registry, name)
    await harness.remove_image(await harness.pull_image(name))
    assert harness.list_layer_directories() == []


async def test_retained_layers_expire(harness, fake_registry, monkeypatch):
    monkeypatch.setattr(retained_layers, "RETENTION_SECONDS", 0.05)
    name = fake_registry.push_image("x", build_random_layer(9999), build_random_layer())
    await interrupt_pull(harness, fake_registry, name)
    await harness.wait_until(lambda: not harness.list_layer_directories())


async def test_oldest_retained_layers_are_evicted_at_the_size_limit(harness, fake_registry):
    harness.images.puller.retained_layers.max_bytes = 150_000
    for repository in ("old", "new"):
        name = fake_registry.push_image(
            repository, build_random_layer(99_999), build_random_layer()
        )
        await interrupt_pull(harness, fake_registry, name)
    assert len(harness.list_layer_directories()) == 1
    await harness.pull_image(name)
    assert len(fake_registry.list_downloads(fake_registry.layers[0])) == 1


@pytest.mark.slow
async def test_slow_worker_start_is_not_a_missed_heartbeat(harness, fake_registry, monkeypatch):
    build_command = worker_pool.build_python_command
    delay_prefix = ["sh", "-c", 'sleep 3.5; exec "$@"', "-"]
    monkeypatch.setattr(worker_pool, "HEARTBEAT_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(worker_pool, "MAX_JOB_ATTEMPTS", 1)
    monkeypatch.setattr(
        worker_pool, "build_python_command", lambda *names: delay_prefix + build_command(*names)
    )
    name = fake_registry.push_image("x", build_random_layer())
    assert len(os.listdir(await harness.pull_and_mount(name))) == 1


@pytest.mark.parametrize("state", ["idle", "downloading"])
@pytest.mark.slow
async def test_stopped_worker_is_replaced(harness, fake_registry, monkeypatch, state):
    harness.apply_config("pull.idle_seconds = 600")
    await harness.pull_image(fake_registry.push_image("first", build_random_layer()))
    [pid] = harness.list_worker_pids()
    monkeypatch.setattr(worker_pool, "HEARTBEAT_TIMEOUT_SECONDS", 3)
    name = fake_registry.push_image("x", build_random_layer())
    unblock = block_downloads(fake_registry, *fake_registry.layers)
    pull = asyncio.create_task(harness.pull_and_mount(name))
    if state == "downloading":
        await harness.wait_until(lambda: fake_registry.list_downloads(fake_registry.layers[0]))
    os.kill(pid, signal.SIGSTOP)
    unblock.set()
    assert len(os.listdir(await pull)) == 1
    assert pid not in harness.list_worker_pids()


@pytest.mark.slow
async def test_worker_that_is_stopped_while_it_starts_is_replaced(
    harness, fake_registry, monkeypatch
):
    harness.apply_config("pull.idle_seconds = 600")
    stopped_workers = []

    class StoppedWorker(worker_pool.WorkerProcess):
        async def run_job(self, *arguments):
            if not stopped_workers:
                stopped_workers.append(self)
                self.process.send_signal(signal.SIGSTOP)
            return await super().run_job(*arguments)

    monkeypatch.setattr(worker_pool, "WorkerProcess", StoppedWorker)
    monkeypatch.setattr(worker_pool, "HEARTBEAT_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(worker_pool, "START_TIMEOUT_SECONDS", 10 * DEFAULT_TIMEOUT)
    name = fake_registry.push_image("x", build_random_layer())
    await asyncio.wait_for(harness.pull_image(name), DEFAULT_TIMEOUT)
    assert stopped_workers[0].process.returncode == -signal.SIGKILL
