"""Concurrent pulls: limits, shared layers, cancellation, bandwidth and cgroups."""

import asyncio
import gc
import os
import resource
import subprocess
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import Mock

import pytest

from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.temporary import TemporaryCgroup
from cri_shim.errors import ResourceExhausted
from cri_shim.images import progress
from testing.node import DEFAULT_TIMEOUT
from tests.integration.images.helpers import block_downloads, build_random_layer, list_stages


async def test_max_layers_bounds_concurrent_downloads(harness, fake_registry):
    harness.apply_config("pull.max_layers = 2")
    name = fake_registry.push_image("x", *(build_random_layer() for _ in range(5)))
    unblock = block_downloads(fake_registry, *fake_registry.layers)
    pull = asyncio.create_task(harness.pull_image(name))
    await harness.wait_until(
        lambda: sum(len(fake_registry.list_downloads(blob)) for blob in fake_registry.layers) == 2
    )
    assert len(harness.list_worker_pids()) == 2
    assert harness.images.list_pulls()[0].total_bytes == sum(
        blob["size"] for blob in fake_registry.layers
    )
    unblock.set()
    await pull


async def test_raising_max_concurrent_starts_queued_pulls(harness, fake_registry):
    harness.apply_config("pull.max_concurrent = 1")
    blocked = fake_registry.push_image("blocked", build_random_layer())
    unblock = block_downloads(fake_registry, *fake_registry.layers)
    queued = fake_registry.push_image("x", build_random_layer())
    first = asyncio.create_task(harness.pull_image(blocked))
    await harness.wait_until(lambda: list_stages(harness) == ["downloading"])
    second = asyncio.create_task(harness.pull_image(queued))
    await harness.wait_until(lambda: list_stages(harness) == ["downloading", "queued"])
    harness.apply_config("pull.max_concurrent = 2")
    await second
    unblock.set()
    await first


async def test_shared_base_is_fetched_once_though_its_first_pull_is_cancelled(
    harness, fake_registry
):
    base = build_random_layer(999)
    one = fake_registry.push_image("one", base, build_random_layer())
    two = fake_registry.push_image("two", base, build_random_layer())
    unblock = block_downloads(fake_registry, blob := fake_registry.layers[0])
    first = asyncio.create_task(harness.pull_image(one))
    await harness.wait_until(lambda: fake_registry.list_downloads(blob))
    second = asyncio.create_task(harness.pull_image(two))
    await harness.wait_until(
        lambda: [pull.completed_layer_count for pull in harness.images.list_pulls()] == [1, 1]
    )
    first.cancel()
    retry = asyncio.create_task(harness.pull_image(one))
    await asyncio.wait([first])
    unblock.set()
    await asyncio.gather(second, retry)
    assert len(fake_registry.list_downloads(blob)) == 1
    assert ("HEAD", f"/v2/two/blobs/{blob['digest']}") in [
        request[:2] for request in fake_registry.requests
    ]
    assert [len(os.listdir(await harness.mount_image(name))) for name in (one, two)] == [2, 2]
    await harness.images.layer_store.wait_for_garbage_collection(DEFAULT_TIMEOUT)
    assert len(harness.list_layer_directories()) == 3


async def test_shared_download_shares_neither_failure_nor_access(harness, fake_registry):
    base = build_random_layer()
    authorized = fake_registry.push_image("authorized", base)
    unauthorized = fake_registry.push_image("unauthorized", base, User="x")
    del fake_registry.content[f"unauthorized/blobs/{(blob := fake_registry.layers[0])['digest']}"]
    for order in ([authorized, unauthorized], [unauthorized, authorized]):
        fake_registry.requests.clear()
        unblock = block_downloads(fake_registry, blob)
        pulls = {}
        for count, name in enumerate(order, 1):
            pulls[name] = asyncio.create_task(harness.pull_image(name))
            await harness.wait_until(
                lambda count=count: list_stages(harness) == ["downloading"] * count
            )
        unblock.set()
        await asyncio.wait(pulls.values())
        assert "404" in str(pulls[unauthorized].exception())
        await harness.remove_image(pulls[authorized].result())


async def test_cancelled_pull_deletes_its_partial_layer(harness, fake_registry):
    harness.apply_config("pull.idle_seconds = 60")
    name = fake_registry.push_image("x", build_random_layer(1 << 20))
    closed = threading.Event()

    def send_first_half(request):
        def send(body):
            try:
                request.wfile.write(body[: len(body) // 2])
                request.rfile.read(1)
            finally:
                closed.set()

        if request.is_download_of(fake_registry.layers[0]):
            request.serve_content(send)

    fake_registry.fault_hook = send_first_half
    pull = asyncio.create_task(harness.pull_image(name))
    await harness.wait_until(
        lambda: (
            fake_registry.list_downloads(fake_registry.layers[0])
            and harness.list_layer_directories()
        )
    )
    pull.cancel()
    await harness.wait_until(closed.is_set)
    await harness.wait_until(
        lambda: not harness.list_layer_directories() and not harness.list_worker_pids()
    )
    assert (list_stages(harness), await harness.list_images()) == ([], [])


async def test_image_that_is_present_needs_no_worker(harness, fake_registry):
    await harness.pull_image(name := fake_registry.push_image("x", build_random_layer()))
    await harness.restart()
    harness.apply_config("pull.idle_seconds = 600")
    fake_registry.requests.clear()
    await harness.pull_image(name)
    assert [method for method, _, _ in fake_registry.requests] == ["HEAD"]
    assert harness.list_worker_pids() == []


@pytest.mark.parametrize("status", [None, 429])
async def test_cancelled_pull_stops_waiting_for_its_manifest(harness, fake_registry, status):
    harness.apply_config("pull.stall_seconds = 999")
    closed = threading.Event()
    initial_threads = set(threading.enumerate())

    def wait_for_close(request):
        with suppress(ConnectionError):  # closing a socket with unread data resets the connection
            if status:
                request.send_reply(status, headers={"Retry-After": 119})
            request.rfile.read(1)
        closed.set()

    fake_registry.fault_hook = wait_for_close
    pull = asyncio.create_task(
        harness.pull_image(fake_registry.push_image("x", build_random_layer()))
    )
    await harness.wait_until(lambda: fake_registry.requests)
    [request_thread] = [
        thread
        for thread in set(threading.enumerate()) - initial_threads
        if thread.name == "dedicated"
    ]
    pull.cancel()
    await harness.wait_until(lambda: closed.is_set() and not request_thread.is_alive())
    assert len(fake_registry.requests) == 1


@pytest.mark.parametrize("proxied", [False, True])
async def test_cancelled_pull_aborts_a_slow_tls_handshake(
    harness, start_fake_registry, server_tls, proxied
):
    harness.apply_config("pull.stall_seconds = 999")
    handshake_started = threading.Event()
    initial_threads = set(threading.enumerate())

    def send_slowly(connection):
        connection.recv(1 << 16)
        handshake_started.set()
        connection.sendall(b"\x16\x03\x03\x40\x00")  # the header of a long record
        while not server.closing.wait(0.05):
            connection.sendall(b"\0")

    if proxied:
        server = start_fake_registry(tls=server_tls[0])
        server.fault_hook = lambda request: request.send_reply(
            200, send=lambda _: send_slowly(request.request)
        )
        harness.write_hosts_toml("registry.test", f'proxy = "{server.url}"\nca = "{server_tls[1]}"')
    else:
        server = start_fake_registry()
        server.finish_request = lambda connection, _: send_slowly(connection)
        server.handle_error = lambda *_: None
        harness.write_hosts_toml("registry.test", f'server = "https://{server.address}"')
    pull = asyncio.create_task(harness.pull_image("registry.test/x"))
    await harness.wait_until(handshake_started.is_set)
    [request_thread] = [
        thread
        for thread in set(threading.enumerate()) - initial_threads
        if thread.name == "dedicated"
    ]
    pull.cancel()
    await harness.wait_until(lambda: not request_thread.is_alive())


@pytest.mark.parametrize("document", ["manifests", "blobs"])
async def test_rejected_document_is_freed_without_garbage_collection(
    harness, fake_registry, document
):
    """An idle daemon collects no garbage, and kubelet retries for ever."""
    name = fake_registry.push_image("x", build_random_layer(), Cmd=["x" * (3 << 20)])
    invalid_body = bytes(3 << 20)
    fake_registry.fault_hook = lambda request: (
        document in request.route
        and request.send_reply(200, invalid_body, {"Content-Length": None}, request.wfile.write)
    )
    await harness.assert_pull_fails(name)  # for the imports
    with ExitStack() as exit_stack:
        gc.disable()
        exit_stack.callback(gc.enable)
        tracemalloc.start()
        exit_stack.callback(tracemalloc.stop)
        await harness.assert_pull_fails(name)
        await harness.wait_until(lambda: tracemalloc.get_traced_memory()[0] < 1 << 20)


async def test_long_pull_logs_its_progress(harness, fake_registry, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "log", log := Mock())
    name = fake_registry.push_image("x", build_random_layer())
    unblock = block_downloads(fake_registry, *fake_registry.layers)
    pull = asyncio.create_task(harness.pull_image(name))
    await harness.wait_until(lambda: log.info.called and log.info.call_args.kwargs["total_bytes"])
    assert log.info.call_args.kwargs.items() >= {"image": name, "stage": "downloading"}.items()
    unblock.set()
    await pull


async def test_bandwidth_cap_is_shared(harness, fake_registry):
    harness.apply_config("pull.max_bytes_per_second = 4_000_000")
    names = [
        fake_registry.push_image(
            f"i{index}", build_random_layer(1_000_000), build_random_layer(1_000_000)
        )
        for index in range(2)
    ]
    start_time = time.monotonic()
    await asyncio.gather(*map(harness.pull_image, names))
    assert time.monotonic() - start_time > 0.9
    assert harness.images.received_bytes == pytest.approx(4_000_000, rel=0.01)


@pytest.fixture
def pod_cgroup(node):
    cgroups = CgroupManager.detect("cgroupfs")
    (directory := cgroups.get_directory("memory", "/pulling-pod")).mkdir()
    yield directory / ("memory.max" if cgroups.is_unified else "memory.limit_in_bytes")
    directory.rmdir()


@pytest.mark.parametrize("setting", ["pod", "/pulling-pod"])
async def test_worker_runs_in_the_configured_cgroup(pod_cgroup, harness, fake_registry, setting):
    harness.apply_config(f'cgroup_driver = "cgroupfs"\npull.cgroup = "{setting}"')
    name = fake_registry.push_image("x", build_random_layer())
    unblock = block_downloads(fake_registry, *fake_registry.layers)
    parent = "/pulling-pod" if setting == "pod" else "/unused"
    pull = asyncio.create_task(
        harness.pull_image(name, sandbox_config={"linux": {"cgroup_parent": parent}})
    )
    await harness.wait_until(lambda: fake_registry.list_downloads(fake_registry.layers[0]))
    assert ":/pulling-pod/" in Path(f"/proc/{harness.list_worker_pids()[0]}/cgroup").read_text()  # noqa: ASYNC240
    unblock.set()
    await pull


async def test_worker_oom_kill_names_the_cgroup(pod_cgroup, harness, fake_registry):
    harness.apply_config('cgroup_driver = "cgroupfs"\npull.cgroup = "pod"')
    pod_cgroup.write_text(str(2 << 20))
    pod = {"linux": {"cgroup_parent": "/pulling-pod"}}
    error = await harness.assert_pull_fails(
        fake_registry.push_image("x", build_random_layer(9 << 20)), sandbox_config=pod
    )
    assert isinstance(error, ResourceExhausted)
    assert "memory limit of the cgroup /pulling-pod" in str(error)


def test_removed_worker_cgroup_is_not_created_again(pod_cgroup, tmp_path):
    cgroups = CgroupManager.detect("cgroupfs")
    cgroup = TemporaryCgroup(cgroups, "/pulling-pod", tmp_path / "cri-shim-pull-test")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        cgroup.remove_cgroup()
        cgroup.add_process(child.pid)
    assert not list(pod_cgroup.parent.glob("cri-shim-pull-*"))


async def test_worker_does_not_inherit_the_daemons_oom_score(harness, fake_registry):
    def get_score_path(pid):
        return Path(f"/proc/{pid}/oom_score_adj")

    original_score = get_score_path("self").read_text()
    get_score_path("self").write_text("500")  # lowering it takes a capability that may be missing
    try:
        name = fake_registry.push_image("x", build_random_layer())
        unblock = block_downloads(fake_registry, *fake_registry.layers)
        pull = asyncio.create_task(harness.pull_image(name))
        await harness.wait_until(lambda: fake_registry.list_downloads(fake_registry.layers[0]))
        assert [int(get_score_path(pid).read_text()) for pid in harness.list_worker_pids()] == [0]
        unblock.set()
        await pull
    finally:
        get_score_path("self").write_text(original_score)


async def test_worker_is_reaped_without_a_free_descriptor(harness, fake_registry):
    harness.apply_config("pull.idle_seconds = 600")
    await harness.pull_image(fake_registry.push_image("x", build_random_layer()))
    [pid] = harness.list_worker_pids()
    fake_registry.shutdown()  # its thread needs descriptors
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        await harness.images.puller.worker_pool.close()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
