"""Cached disk usage of writable layers, from disk quotas or incremental directory walks."""

import asyncio
import time
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import structlog

from cri_shim import layout
from cri_shim.config.sections import StatsConfig
from cri_shim.pods.container import Container
from cri_shim.snapshots import overlay, writable_quota
from cri_shim.stats.directory_walk import DiskUsageTotals, measure_directory
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()

_TIME_SLICE_SECONDS = 0.002  # for one layer
_BATCH_SECONDS = 0.01  # between quota checks
_BURST_SECONDS = 0.2  # CPU time that accumulates while idle
_WAIT_TIMEOUT_SECONDS = 0.05
_OUTDATED_SECONDS = 30


class DiskUsage(NamedTuple):
    """The allocated bytes and inodes of a writable layer at `timestamp`, in Unix nanoseconds."""

    timestamp: int
    size: int
    inode_count: int


@dataclass
class _LayerUsage:
    bundle_directory: Path
    usage: DiskUsage
    measured_at: float = -float("inf")
    is_queued: bool = False

    def measure_usage(self) -> Generator[None]:
        totals = DiskUsageTotals()
        try:
            if quota_usage := writable_quota.read_usage(self.bundle_directory):
                self.usage = DiskUsage(time.time_ns(), *quota_usage)
                return
            yield from measure_directory(
                overlay.get_writable_directory(self.bundle_directory), totals
            )
            yield from measure_directory(self.bundle_directory / layout.VOLUMES_DIRECTORY, totals)
            self.usage = DiskUsage(time.time_ns(), round(totals.size), round(totals.inode_count))
        except OSError as error:
            log.warning(
                "cannot measure a writable layer",
                container=self.bundle_directory.name,
                path=str(self.bundle_directory),
                error=str(error),
            )
        finally:
            self.measured_at = time.monotonic()
            self.is_queued = False


class DiskUsageCache:
    """Disk usage by container. Walks run round-robin, so a huge layer delays no other."""

    def __init__(self, settings: StatsConfig) -> None:
        self.settings = settings
        self._layers: WeakKeyDictionary[Container, _LayerUsage] = WeakKeyDictionary()
        self._walks: deque[Generator[None]] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._throttled_until = 0.0

    def get_usage(self, container: Container) -> DiskUsage:
        """Return the last measurement of `container`, which `refresh_usage` must have seen."""
        return self._layers[container].usage

    async def refresh_usage(self, containers: Iterable[Container]) -> None:
        """Queue walks for stale `containers`. Wait briefly if a value is missing or outdated."""
        now = time.monotonic()
        is_outdated = False
        for container in containers:
            if not (layer := self._layers.get(container)):
                empty = DiskUsage(container.record.created_at, 0, 0)
                layer = _LayerUsage(container.bundle_directory, empty)
                self._layers[container] = layer
            if not layer.is_queued and now - layer.measured_at > self.settings.disk_interval:
                is_outdated |= now - layer.measured_at > _OUTDATED_SECONDS
                layer.is_queued = True
                self._walks.append(layer.measure_usage())
        if self._walks and (not self._worker or self._worker.done()):
            self._worker = tasks.start_background_task(self._run_walks())
        if is_outdated and self._worker:
            await asyncio.wait([self._worker], timeout=_WAIT_TIMEOUT_SECONDS)

    async def close(self) -> None:
        """Stop the queued walks."""
        await tasks.cancel_and_wait(self._worker)

    async def _run_walks(self) -> None:
        while self._walks:
            cpu_quota = self.settings.disk_budget
            await asyncio.sleep(self._throttled_until - time.monotonic())
            burst_start = time.monotonic() - _BURST_SECONDS / cpu_quota
            cpu_seconds = await thread_pool.run_in_thread(self._run_batch)
            self._throttled_until = (
                max(self._throttled_until, burst_start) + cpu_seconds / cpu_quota
            )

    def _run_batch(self) -> float:
        """Run the queued walks for one batch, and return the CPU seconds used."""
        start_cpu_time = time.thread_time()
        deadline = time.monotonic() + _BATCH_SECONDS
        while self._walks and (now := time.monotonic()) < deadline:
            steps = self._walks.popleft()
            if any(time.monotonic() > now + _TIME_SLICE_SECONDS for _ in steps):
                self._walks.append(steps)
        return time.thread_time() - start_cpu_time
