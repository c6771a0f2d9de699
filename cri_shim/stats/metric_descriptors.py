"""The metrics that pods have, under cAdvisor's names. Each name here lacks `container_`."""

from typing import NamedTuple

from cri_shim.api import cri_pb2 as cri

METRIC_PREFIX = "container_"
COMMON_LABELS = ("id", "name", "image", "namespace", "pod", "container")
_DEVICE_LABELS = ("device",)
_INTERFACE_LABELS = ("interface",)


class MetricDescriptor(NamedTuple):
    """A metric's type, its help text, and its labels beyond COMMON_LABELS."""

    metric_type: cri.MetricType
    help: str
    extra_labels: tuple[str, ...]


def _describe_counter(text: str, extra_labels: tuple[str, ...] = ()) -> MetricDescriptor:
    return MetricDescriptor(cri.COUNTER, text, extra_labels)


def _describe_gauge(text: str, extra_labels: tuple[str, ...] = ()) -> MetricDescriptor:
    return MetricDescriptor(cri.GAUGE, text, extra_labels)


METRICS = {
    "last_seen": _describe_gauge("When these metrics were read, in Unix seconds."),
    "start_time_seconds": _describe_gauge("When it started, in Unix seconds."),
    "cpu_usage_seconds_total": _describe_counter("CPU time used."),
    "cpu_user_seconds_total": _describe_counter("CPU time used in user mode."),
    "cpu_system_seconds_total": _describe_counter("CPU time used in the kernel."),
    "cpu_cfs_periods_total": _describe_counter("Periods of the CPU quota in which it ran."),
    "cpu_cfs_throttled_periods_total": _describe_counter(
        "Periods in which it used up its CPU quota."
    ),
    "cpu_cfs_throttled_seconds_total": _describe_counter(
        "Time for which its CPU quota throttled it."
    ),
    "memory_usage_bytes": _describe_gauge("Memory in use, with all page cache."),
    "memory_working_set_bytes": _describe_gauge("Memory in use, without inactive page cache."),
    "memory_max_usage_bytes": _describe_gauge("The most memory that it has used."),
    "memory_rss": _describe_gauge("Bytes of anonymous memory."),
    "memory_cache": _describe_gauge("Bytes of page cache."),
    "memory_mapped_file": _describe_gauge("Bytes of mapped files."),
    "memory_total_active_file_bytes": _describe_gauge("Page cache that was used recently."),
    "memory_total_inactive_file_bytes": _describe_gauge("Page cache that was not used recently."),
    "memory_kernel_usage": _describe_gauge("Bytes of kernel memory."),
    "memory_swap": _describe_gauge("Bytes of swap."),
    "memory_failcnt": _describe_counter("Times that it reached its memory limit."),
    "memory_failures_total": _describe_counter("Page faults.", ("failure_type", "scope")),
    "oom_events_total": _describe_counter("Processes killed by the OOM killer."),
    "processes": _describe_gauge("Processes."),
    "threads": _describe_gauge("Threads."),
    "threads_max": _describe_gauge("The limit on threads, or 0."),
    "file_descriptors": _describe_gauge("Open file descriptors."),
    "sockets": _describe_gauge("Open sockets."),
    "ulimits_soft": _describe_gauge("Soft limits of the main process.", ("ulimit",)),
    "spec_cpu_period": _describe_gauge("The period of the CPU quota, in microseconds."),
    "spec_cpu_quota": _describe_gauge("The CPU quota, in microseconds a period."),
    "spec_cpu_shares": _describe_gauge("CPU shares."),
    "spec_memory_limit_bytes": _describe_gauge("The memory limit, or 0."),
    "spec_memory_reservation_limit_bytes": _describe_gauge("The memory reservation, or 0."),
    "spec_memory_swap_limit_bytes": _describe_gauge(
        "The swap limit, or 0. With memory on cgroup v1."
    ),
    "fs_usage_bytes": _describe_gauge("The size of the writable layer.", _DEVICE_LABELS),
    "fs_limit_bytes": _describe_gauge(
        "The size of the writable layer's filesystem.", _DEVICE_LABELS
    ),
    "fs_inodes_total": _describe_gauge(
        "Inodes of the writable layer's filesystem.", _DEVICE_LABELS
    ),
    "fs_inodes_free": _describe_gauge(
        "Free inodes of the writable layer's filesystem.", _DEVICE_LABELS
    ),
    "fs_reads_bytes_total": _describe_counter("Bytes read from a block device.", _DEVICE_LABELS),
    "fs_writes_bytes_total": _describe_counter("Bytes written to a block device.", _DEVICE_LABELS),
    "fs_reads_total": _describe_counter("Reads from a block device.", _DEVICE_LABELS),
    "fs_writes_total": _describe_counter("Writes to a block device.", _DEVICE_LABELS),
    "blkio_device_usage_total": _describe_counter(
        "Bytes moved to or from a block device.", ("device", "major", "minor", "operation")
    ),
    **{
        f"network_{direction}_{counter_name}_total": _describe_counter(
            f"{text} {participle}.", _INTERFACE_LABELS
        )
        for direction, participle in (("receive", "on receive"), ("transmit", "on transmit"))
        for counter_name, text in (
            ("bytes", "Bytes"),
            ("packets", "Packets"),
            ("errors", "Errors"),
            ("packets_dropped", "Packets dropped"),
        )
    },
    **{
        f"pressure_{resource}_{state}_seconds_total": _describe_counter(
            f"Time for which {scope} of its tasks waited for {resource}."
        )
        for resource in ("cpu", "memory", "io")
        for state, scope in (("waiting", "some"), ("stalled", "all"))
    },
}


def list_descriptors() -> cri.ListMetricDescriptorsResponse:
    """Describe every metric in `METRICS`."""
    return cri.ListMetricDescriptorsResponse(
        descriptors=[
            cri.MetricDescriptor(
                name=METRIC_PREFIX + name,
                help=metric.help,
                label_keys=COMMON_LABELS + metric.extra_labels,
            )
            for name, metric in METRICS.items()
        ]
    )
