"""Scheduling of writable layer measurements, with plain directories as containers."""

import asyncio
import threading
import time
from types import SimpleNamespace

from cri_shim.config.sections import StatsConfig
from cri_shim.stats import disk_usage


class StubContainer:
    record = SimpleNamespace(created_at=1)

    def __init__(self, bundle_directory):
        self.bundle_directory = bundle_directory
        (bundle_directory / "upper").mkdir(parents=True)


async def wait_for_measurement(cache, container, after=1):
    async with asyncio.timeout(60):
        while True:
            await cache.refresh_usage([container])
            if cache.get_usage(container).timestamp > after:
                return cache.get_usage(container)
            await asyncio.sleep(0.01)


async def test_a_fresh_value_is_reused_and_a_stale_one_refreshed(tmp_path):
    container = StubContainer(tmp_path)
    cache = disk_usage.DiskUsageCache(StatsConfig(disk_interval=1000))
    first = await wait_for_measurement(cache, container)
    (tmp_path / "volumes").mkdir()
    (tmp_path / "volumes/data").write_bytes(bytes(1 << 20))
    assert await wait_for_measurement(cache, container) == first
    cache.settings = StatsConfig(disk_interval=0.001)
    second = await wait_for_measurement(cache, container, first.timestamp)
    assert second.size >= first.size + (1 << 20)
    await cache.close()


async def test_endless_layers_respect_the_cpu_quota_and_delay_no_other(tmp_path, monkeypatch):
    huge = [StubContainer(tmp_path / "huge" / str(number)) for number in range(40)]
    small = StubContainer(tmp_path / "small")
    real_walk = disk_usage.measure_directory
    cpu_seconds = 0

    def walk_directory(root, totals):
        nonlocal cpu_seconds
        while root.is_relative_to(tmp_path / "huge"):
            start_time = time.thread_time()
            sum(range(10_000))
            cpu_seconds += time.thread_time() - start_time
            yield
        yield from real_walk(root, totals)

    monkeypatch.setattr(disk_usage, "measure_directory", walk_directory)
    monkeypatch.setattr(disk_usage, "_BURST_SECONDS", 0)
    cache = disk_usage.DiskUsageCache(StatsConfig(disk_budget=0.1))
    start_time = time.monotonic()
    await cache.refresh_usage(huge)
    assert (await wait_for_measurement(cache, small)).inode_count == 1
    await cache.close()
    assert 0 < cpu_seconds < 0.1 * (time.monotonic() - start_time) + 0.03


async def test_a_hung_walk_queues_each_layer_once(tmp_path, monkeypatch):
    containers = [StubContainer(tmp_path / str(index)) for index in range(1100)]
    unblocked = threading.Event()
    walked_paths = []

    def walk_directory(root, totals):
        unblocked.wait()
        walked_paths.append(root)
        yield

    monkeypatch.setattr(disk_usage, "measure_directory", walk_directory)
    cache = disk_usage.DiskUsageCache(StatsConfig(disk_interval=1e-6, disk_budget=1))
    try:
        for _ in range(20):
            await cache.refresh_usage(containers)
    finally:
        unblocked.set()
    await cache._worker
    assert len(walked_paths) == len(set(walked_paths)) == 2 * len(containers)
