"""Sampling pod and container statistics in threads, and computing CPU usage rates."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cri_shim.cgroups import stats, stats_v1, stats_v2
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.stats import CGROUP_REMOVED_ERRNOS, CgroupDetails, CgroupUsage
from cri_shim.config.sections import StatsConfig
from cri_shim.pods.container import Container
from cri_shim.pods.object_index import IndexedObject
from cri_shim.pods.pod import Pod
from cri_shim.pods.state import RuntimeState
from cri_shim.stats import network_stats
from cri_shim.stats.disk_usage import DiskUsage, DiskUsageCache
from cri_shim.stats.runtime_usage import collect_runtime_usage
from cri_shim.util import thread_pool
from cri_shim.util.spans import record_span

type RuntimeReportedUsage = Mapping[Container, CgroupUsage]
"""Usage of containers that have no cgroup of their own, as their runtime reports it."""

_RATE_WINDOW_NANOSECONDS = 1_000_000_000
_MIN_RATE_WINDOW_NANOSECONDS = 100_000_000  # CPU time advances in ticks


class CpuRate:
    """A CPU usage rate over a second or more, even if two clients sample close together."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        self._older = (0, 0)
        self._newer = (0, 0)

    def compute_nano_cores(self, now: int, usage: int) -> int | None:
        """Record `usage` at `now`, both in nanoseconds. Return None until a window has passed."""
        with self._lock:
            if not self._newer[0] or usage < self._older[1]:
                self._newer = now, usage
                self._older = self._newer
            elif now - self._newer[0] >= _RATE_WINDOW_NANOSECONDS:
                self._older = self._newer
                self._newer = now, usage
            start_time, start_usage = self._older
        if now - start_time < _MIN_RATE_WINDOW_NANOSECONDS or usage < start_usage:
            return None
        return (usage - start_usage) * 1_000_000_000 // (now - start_time)


class CgroupSample(NamedTuple):
    """The usage of one pod or container at `timestamp`, in Unix nanoseconds."""

    timestamp: int
    usage: CgroupUsage
    nano_cores: int | None
    cgroup_path: str | None
    """The cgroup that was read, or None for a sum or for runtime-reported usage."""


class ContainerSample(NamedTuple):
    """A container's statistics. `cgroup_sample` is None unless it is running."""

    container: Container
    cgroup_sample: CgroupSample | None
    disk_usage: DiskUsage


class PodSample(NamedTuple):
    """A pod's statistics, with those of its running containers."""

    pod: Pod
    cgroup_sample: CgroupSample
    interfaces: list[network_stats.InterfaceStats]
    containers: list[ContainerSample]


class StatsCollector:
    """Samples pods and containers, and renders each sample in the thread that took it."""

    def __init__(self, state: RuntimeState, cgroups: CgroupManager, config: StatsConfig) -> None:
        self._state = state
        self._cgroup_reader = stats_v2 if cgroups.is_unified else stats_v1
        self._cpu_rates: WeakKeyDictionary[IndexedObject, CpuRate] = WeakKeyDictionary()
        self.disk_usage_cache = DiskUsageCache(config)

    async def collect_container_stats[T](
        self, requested: Iterable[Container], render: Callable[[ContainerSample], T]
    ) -> list[T]:
        """Apply `render` to a sample of each of `requested`. Only running ones have usage."""
        containers = list(requested)
        runtime_usage = await self._collect_async_usage(containers)
        with record_span("read the cgroups"):
            return await thread_pool.run_in_thread(
                lambda: [
                    render(self._sample_container(container, runtime_usage))
                    for container in containers
                ]
            )

    async def collect_pod_stats[T](
        self, requested: Iterable[Pod], render: Callable[[PodSample], T]
    ) -> list[T]:
        """Apply `render` to a sample of each ready pod in `requested`, with its containers."""
        containers_by_pod = {
            pod: [container for container in pod.containers.values() if container.is_running]
            for pod in requested
            if pod.is_ready
        }
        pod_counts_by_parent = Counter(
            pod.cgroup_parent for pod in self._state.pods.published.values() if pod.is_ready
        )
        runtime_usage = await self._collect_async_usage(
            [container for containers in containers_by_pod.values() for container in containers]
        )
        # The thread enters each pod's network namespace, so it must exit afterwards.
        with record_span("read the cgroups"):
            return await thread_pool.run_in_dedicated_thread(
                lambda: [
                    render(
                        self._sample_pod(
                            pod,
                            containers,
                            runtime_usage,
                            owns_parent_cgroup=pod_counts_by_parent[pod.cgroup_parent] == 1,
                        )
                    )
                    for pod, containers in containers_by_pod.items()
                ]
            )

    def read_details(self, cgroup_sample: CgroupSample) -> CgroupDetails | None:
        """Read the detailed counters of `cgroup_sample`'s cgroup, if it exists. Blocking."""
        return (
            _read_unless_removed(self._cgroup_reader.read_details, cgroup_sample.cgroup_path)
            if cgroup_sample.cgroup_path
            else None
        )

    async def _collect_async_usage(self, containers: list[Container]) -> RuntimeReportedUsage:
        await self.disk_usage_cache.refresh_usage(containers)
        return await collect_runtime_usage(containers)

    def _sample_container(
        self, container: Container, runtime_usage: RuntimeReportedUsage
    ) -> ContainerSample:
        cgroup_sample = None
        if container in runtime_usage:
            cgroup_sample = self._build_cgroup_sample(container, runtime_usage[container], None)
        elif container.is_running and container.backend.capabilities.has_container_cgroups:
            cgroup_sample = self._read_cgroup(container, container.cgroup.path)
        return ContainerSample(
            container,
            cgroup_sample if container.is_running else None,
            self.disk_usage_cache.get_usage(container),
        )

    def _sample_pod(
        self,
        pod: Pod,
        containers: list[Container],
        runtime_usage: RuntimeReportedUsage,
        *,
        owns_parent_cgroup: bool,
    ) -> PodSample:
        samples = [
            sample
            for container in containers
            if (sample := self._sample_container(container, runtime_usage)).cgroup_sample
        ]
        cgroup_sample = None
        if owns_parent_cgroup and pod.cgroup_parent:
            cgroup_sample = self._read_cgroup(pod, pod.cgroup.path.rpartition("/")[0])
        if not cgroup_sample:
            usage = stats.sum_usage(
                [sample.cgroup_sample.usage for sample in samples if sample.cgroup_sample]
            )
            cgroup_sample = self._build_cgroup_sample(pod, usage, None)
        netns = pod.netns_path_text
        return PodSample(
            pod, cgroup_sample, network_stats.read_interface_stats(netns) if netns else [], samples
        )

    def _read_cgroup(self, owner: IndexedObject, cgroup: str) -> CgroupSample | None:
        usage = _read_unless_removed(self._cgroup_reader.read_usage, cgroup)
        return self._build_cgroup_sample(owner, usage, cgroup) if usage else None

    def _build_cgroup_sample(
        self, owner: IndexedObject, usage: CgroupUsage, cgroup: str | None
    ) -> CgroupSample:
        rate = self._cpu_rates.get(owner) or self._cpu_rates.setdefault(owner, CpuRate())
        nano_cores = rate.compute_nano_cores(time.monotonic_ns(), usage.cpu_nanoseconds)
        return CgroupSample(time.time_ns(), usage, nano_cores, cgroup)


def _read_unless_removed[T](read: Callable[[str], T], cgroup: str) -> T | None:
    try:
        return read(cgroup)
    except OSError as error:
        if error.errno not in CGROUP_REMOVED_ERRNOS:
            raise
        return None
