"""The cgroup statistics of tasks, as containerd's Metrics messages."""

import time
from collections.abc import Sequence

from google.protobuf.message import Message

from cri_shim.api import containerd_tasks_pb2 as tasks_api
from cri_shim.cgroups import stats, stats_v1, stats_v2
from cri_shim.cgroups.stats import CgroupDetails, CgroupUsage, FlatKeyedFile
from cri_shim.pods.container import Container
from cri_shim.server.containerd.entries import PodOrContainer, convert_timestamp
from cri_shim.stats.runtime_usage import collect_runtime_usage
from cri_shim.util import thread_pool
lazy from cri_shim.api import containerd_cgroup_v1_pb2 as cgroup_v1_api
lazy from cri_shim.api import containerd_cgroup_v2_pb2 as cgroup_v2_api

_V1_UNLIMITED = 2**63 - 4096
_V2_UNLIMITED = 2**64 - 1
_FIRST_COMPUTED_FIELD = 32  # In both Memory messages, lower field numbers are from memory.stat.


async def collect_metrics(entries: Sequence[PodOrContainer]) -> list[tasks_api.Metric]:
    """Return the metrics of `entries`, without those whose cgroup is gone."""
    containers = [entry for entry in entries if isinstance(entry, Container)]
    runtime_usage = await collect_runtime_usage(containers)

    def read_all_metrics() -> list[tasks_api.Metric]:
        metrics = []
        for entry in entries:
            usage = runtime_usage.get(entry) if isinstance(entry, Container) else None
            try:
                metrics.append(_read_metric(entry, usage))
            except OSError as error:
                if error.errno not in stats.CGROUP_REMOVED_ERRNOS:
                    raise
        return metrics

    return await thread_pool.run_in_thread(read_all_metrics)


def _read_metric(entry: PodOrContainer, runtime_usage: CgroupUsage | None) -> tasks_api.Metric:
    cgroups = entry.backend.cgroups
    path = entry.cgroup.path
    reader = stats_v2 if cgroups.is_unified else stats_v1
    usage = runtime_usage or reader.read_usage(path)
    details = CgroupDetails() if runtime_usage else reader.read_details(path)
    stat_path = f"{cgroups.get_directory('memory', path)}/memory.stat"
    memory_stat = FlatKeyedFile(stats.read_optional_file(stat_path))
    build_metrics = build_v2_metrics if cgroups.is_unified else build_v1_metrics
    data = build_metrics(usage, details, memory_stat)
    return tasks_api.Metric(
        timestamp=convert_timestamp(time.time_ns()),
        id=entry.id,
        data={"type_url": data.DESCRIPTOR.full_name, "value": data.SerializeToString()},
    )


def build_v1_metrics(
    usage: CgroupUsage, details: CgroupDetails, memory_stat: FlatKeyedFile
) -> Message:
    """Return `usage`, `details` and `memory_stat` as the Metrics of cgroup v1."""
    metrics = cgroup_v1_api.Metrics(
        pids={"current": usage.task_count, "limit": details.task_limit},
        cpu={
            "usage": {
                "total": usage.cpu_nanoseconds,
                "kernel": details.cpu_system,
                "user": details.cpu_user,
            },
            "throttling": {
                "periods": details.periods,
                "throttled_periods": details.throttled_periods,
                "throttled_time": details.throttled_nanoseconds,
            },
        },
        memory={
            "usage": {
                "limit": usage.memory_limit or _V1_UNLIMITED,
                "usage": usage.memory_bytes,
                "max": details.peak_memory,
                "failcnt": details.memory_fail_count,
            },
            "swap": {
                "limit": details.swap_limit or _V1_UNLIMITED,
                "usage": usage.memory_bytes + usage.swap_bytes,
            },
            "kernel": {"limit": _V1_UNLIMITED, "usage": details.kernel_memory},
            "kernel_tcp": {"limit": _V1_UNLIMITED},
        },
        memory_oom_control={"oom_kill": details.oom_kill_count},
        blkio={},
    )
    _copy_memory_stat(memory_stat, metrics.memory)
    for device, io in details.devices.items():
        major, minor = map(int, device.split(":"))
        for counters, operation, value in (
            (metrics.blkio.io_service_bytes_recursive, "Read", io.read_bytes),
            (metrics.blkio.io_service_bytes_recursive, "Write", io.written_bytes),
            (metrics.blkio.io_serviced_recursive, "Read", io.read_count),
            (metrics.blkio.io_serviced_recursive, "Write", io.write_count),
        ):
            counters.add(op=operation, major=major, minor=minor, value=value)
    return metrics


def build_v2_metrics(
    usage: CgroupUsage, details: CgroupDetails, memory_stat: FlatKeyedFile
) -> Message:
    """Return `usage`, `details` and `memory_stat` as the Metrics of cgroup v2."""
    metrics = cgroup_v2_api.Metrics(
        pids={"current": usage.task_count, "limit": details.task_limit or _V2_UNLIMITED},
        cpu={
            "usage_usec": usage.cpu_nanoseconds // 1000,
            "user_usec": details.cpu_user // 1000,
            "system_usec": details.cpu_system // 1000,
            "nr_periods": details.periods,
            "nr_throttled": details.throttled_periods,
            "throttled_usec": details.throttled_nanoseconds // 1000,
        },
        memory={
            "usage": usage.memory_bytes,
            "usage_limit": usage.memory_limit or _V2_UNLIMITED,
            "swap_usage": usage.swap_bytes,
            "swap_limit": _V2_UNLIMITED if usage.swap_limit is None else usage.swap_limit,
            "max_usage": details.peak_memory,
        },
        memory_events={"max": details.memory_fail_count, "oom_kill": details.oom_kill_count},
        io={},
    )
    _copy_memory_stat(memory_stat, metrics.memory)
    for device, io in details.devices.items():
        major, minor = map(int, device.split(":"))
        metrics.io.usage.add(
            major=major,
            minor=minor,
            rbytes=io.read_bytes,
            wbytes=io.written_bytes,
            rios=io.read_count,
            wios=io.write_count,
        )
    return metrics


def _copy_memory_stat(memory_stat: FlatKeyedFile, memory: Message) -> None:
    for field in memory.DESCRIPTOR.fields:
        if field.number < _FIRST_COMPUTED_FIELD:
            setattr(memory, field.name, memory_stat[field.name.encode()])
