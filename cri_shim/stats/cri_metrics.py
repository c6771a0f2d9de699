"""Conversion of samples to CRI metrics."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.stats import BlockIoStats, CgroupDetails, CgroupUsage
from cri_shim.stats.collector import CgroupSample, ContainerSample, PodSample, StatsCollector
from cri_shim.stats.metric_descriptors import METRIC_PREFIX, METRICS
from cri_shim.stats.network_stats import InterfaceStats
from cri_shim.stats.process_stats import count_processes, read_open_files_limit

type MetricValue = tuple[str, float, *tuple[str, ...]]
"""A metric's name, its value, and the values of its extra labels."""

_NANOSECONDS_PER_SECOND = 1_000_000_000


class MetricsRenderer:
    """Renders the samples of one request. `root` holds the writable layers. Blocking."""

    def __init__(self, cgroups: CgroupManager, root: Path, collector: StatsCollector) -> None:
        self._cgroups = cgroups
        self._root = root
        self._collector = collector
        self._device_paths: dict[str, str] = {}

    def render_pod(self, sample: PodSample) -> bytes:
        """Serialize `sample` as a list response with one pod."""
        pod = sample.pod
        cgroup_sample = sample.cgroup_sample
        reply = cri.ListPodSandboxMetricsResponse()
        pod_metrics = reply.pod_metrics.add(pod_sandbox_id=pod.id)
        metadata = pod.config.metadata
        pod_labels = metadata.namespace, metadata.name
        values = self._list_cgroup_metrics(cgroup_sample, pod.record.created_at)
        pod_metrics.metrics.extend(
            _build_metrics(values, (cgroup_sample.cgroup_path or pod.id, "", "", *pod_labels, ""))
        )
        values = _list_network_metrics(sample.interfaces)
        pod_metrics.metrics.extend(
            _build_metrics(values, (pod.cgroup.path, pod.id, "", *pod_labels, ""))
        )
        for container_sample in sample.containers:
            container = container_sample.container
            image = container.record.image_lease.name
            name = container.config.metadata.name
            labels = container.cgroup.path, container.id, image, *pod_labels, name
            metrics = _build_metrics(self._list_container_metrics(container_sample), labels)
            pod_metrics.container_metrics.add(container_id=container.id, metrics=metrics)
        return reply.SerializeToString()

    def _list_container_metrics(self, sample: ContainerSample) -> Iterator[MetricValue]:
        container, cgroup_sample, disk = sample
        assert cgroup_sample
        shares = container.resources.cpu_shares  # a weight does not convert back exactly
        yield from self._list_cgroup_metrics(cgroup_sample, container.record.started_at, shares)
        yield from self._list_disk_metrics(disk.size)
        if cgroup_sample.cgroup_path:
            counts = count_processes(
                self._cgroups.get_directory("memory", cgroup_sample.cgroup_path)
            )
            yield "processes", counts.process_count
            yield "file_descriptors", counts.fd_count
            yield "sockets", counts.socket_count
            if limit := read_open_files_limit(container.task.pid):
                yield "ulimits_soft", limit, "max_open_files"

    def _list_cgroup_metrics(
        self, cgroup_sample: CgroupSample, started_at: int, shares: int = 0
    ) -> Iterator[MetricValue]:
        yield "last_seen", cgroup_sample.timestamp // _NANOSECONDS_PER_SECOND
        yield "start_time_seconds", started_at // _NANOSECONDS_PER_SECOND
        yield from chain(
            _list_usage_metrics(cgroup_sample.usage), _list_pressure_metrics(cgroup_sample.usage)
        )
        if details := self._collector.read_details(cgroup_sample):
            yield "spec_cpu_shares", shares or details.cpu_shares
            yield from _list_detail_metrics(details)
            for device_id, counters in details.devices.items():
                yield from _list_device_metrics(
                    self._get_device_path(device_id), device_id, counters
                )

    def _list_disk_metrics(self, size: int) -> Iterator[MetricValue]:
        filesystem = os.statvfs(self._root)
        number = self._root.stat().st_dev
        device = self._get_device_path(f"{os.major(number)}:{os.minor(number)}")
        yield "fs_usage_bytes", size, device
        yield "fs_limit_bytes", filesystem.f_blocks * filesystem.f_frsize, device
        yield "fs_inodes_total", filesystem.f_files, device
        yield "fs_inodes_free", filesystem.f_ffree, device

    def _get_device_path(self, device_id: str) -> str:
        """Return the block device path for `device_id` (MAJOR:MINOR), or else `device_id`."""
        if device_id not in self._device_paths:
            self._device_paths[device_id] = device_id
            with suppress(FileNotFoundError):
                name = os.path.basename(os.readlink(f"/sys/dev/block/{device_id}"))
                self._device_paths[device_id] = f"/dev/{name}"
        return self._device_paths[device_id]


def _build_metrics(values: Iterable[MetricValue], labels: tuple[str, ...]) -> Iterator[cri.Metric]:
    """Build metrics without a timestamp, which tells kubelet that they are live."""
    for name, value, *extra in values:
        metric = cri.Metric(
            name=METRIC_PREFIX + name,
            metric_type=METRICS[name].metric_type,
            label_values=(*labels, *extra),
        )
        metric.value.value = int(value)
        if isinstance(value, float):
            metric.double_value.value = value
        yield metric


def _list_usage_metrics(usage: CgroupUsage) -> Iterator[MetricValue]:
    yield "cpu_usage_seconds_total", usage.cpu_nanoseconds / _NANOSECONDS_PER_SECOND
    yield "memory_usage_bytes", usage.memory_bytes
    yield "memory_working_set_bytes", usage.working_set
    yield "memory_rss", usage.rss
    yield "memory_swap", usage.swap_bytes
    yield "memory_total_inactive_file_bytes", usage.inactive_file
    for scope in ("container", "hierarchy"):
        yield "memory_failures_total", usage.page_faults, "pgfault", scope
        yield "memory_failures_total", usage.major_page_faults, "pgmajfault", scope
    yield "threads", usage.task_count
    yield "spec_memory_limit_bytes", usage.memory_limit or 0


def _list_pressure_metrics(usage: CgroupUsage) -> Iterator[MetricValue]:
    resources = {
        "cpu": usage.cpu_pressure,
        "memory": usage.memory_pressure,
        "io": usage.io_pressure,
    }
    for resource, pressure in resources.items():
        for stall_type, stall in pressure.items():
            state = "stalled" if stall_type == "full" else "waiting"
            yield (
                f"pressure_{resource}_{state}_seconds_total",
                stall.total / _NANOSECONDS_PER_SECOND,
            )


def _list_detail_metrics(details: CgroupDetails) -> Iterator[MetricValue]:
    yield "cpu_user_seconds_total", details.cpu_user / _NANOSECONDS_PER_SECOND
    yield "cpu_system_seconds_total", details.cpu_system / _NANOSECONDS_PER_SECOND
    yield "spec_cpu_period", details.cpu_period
    if details.cpu_quota:
        yield "spec_cpu_quota", details.cpu_quota
        yield "cpu_cfs_periods_total", details.periods
        yield "cpu_cfs_throttled_periods_total", details.throttled_periods
        yield (
            "cpu_cfs_throttled_seconds_total",
            details.throttled_nanoseconds / _NANOSECONDS_PER_SECOND,
        )
    yield "memory_cache", details.cache
    yield "memory_mapped_file", details.mapped_file
    yield "memory_total_active_file_bytes", details.active_file
    yield "memory_kernel_usage", details.kernel_memory
    yield "memory_max_usage_bytes", details.peak_memory
    yield "memory_failcnt", details.memory_fail_count
    yield "oom_events_total", details.oom_kill_count
    yield "spec_memory_reservation_limit_bytes", details.memory_reservation
    yield "spec_memory_swap_limit_bytes", details.swap_limit
    yield "threads_max", details.task_limit


def _list_device_metrics(
    device: str, device_id: str, counters: BlockIoStats
) -> Iterator[MetricValue]:
    yield "fs_reads_bytes_total", counters.read_bytes, device
    yield "fs_writes_bytes_total", counters.written_bytes, device
    yield "fs_reads_total", counters.read_count, device
    yield "fs_writes_total", counters.write_count, device
    major, minor = device_id.split(":")
    yield "blkio_device_usage_total", counters.read_bytes, device, major, minor, "Read"
    yield "blkio_device_usage_total", counters.written_bytes, device, major, minor, "Write"


def _list_network_metrics(interfaces: Iterable[InterfaceStats]) -> Iterator[MetricValue]:
    for name, received, sent in interfaces:
        for direction, counters in (("receive", received), ("transmit", sent)):
            yield f"network_{direction}_bytes_total", counters.byte_count, name
            yield f"network_{direction}_packets_total", counters.packet_count, name
            yield f"network_{direction}_errors_total", counters.error_count, name
            yield f"network_{direction}_packets_dropped_total", counters.drop_count, name
