"""Statistics from cgroup v1. The readers block, and raise `OSError` for a removed cgroup."""

from collections import defaultdict

from cri_shim.cgroups.hierarchy import CGROUP_ROOT
from cri_shim.cgroups.oom_counter import parse_oom_kill_count
from cri_shim.cgroups.stats import (
    BlockIoStats,
    CgroupDetails,
    CgroupUsage,
    FlatKeyedFile,
    read_file,
    read_integer,
    read_limit,
    read_optional_file,
)


def read_usage(path: str) -> CgroupUsage:
    """Return the CPU, memory and task usage of the cgroup at `path`."""
    memory = f"{CGROUP_ROOT}/memory{path}/memory"
    stat = FlatKeyedFile(read_file(f"{memory}.stat"))
    memory_limit = read_limit(f"{memory}.limit_in_bytes")
    swap_limit = None
    if memory_limit and (memory_and_swap := read_limit(f"{memory}.memsw.limit_in_bytes")):
        swap_limit = max(memory_and_swap - memory_limit, 0)
    return CgroupUsage(
        task_count=read_integer(f"{CGROUP_ROOT}/pids{path}/pids.current"),
        memory_bytes=int(read_file(f"{memory}.usage_in_bytes")),
        cpu_nanoseconds=int(read_file(f"{CGROUP_ROOT}/cpuacct{path}/cpuacct.usage")),
        inactive_file=stat[b"total_inactive_file"],
        rss=stat[b"total_rss"],
        page_faults=stat[b"total_pgfault"],
        major_page_faults=stat[b"total_pgmajfault"],
        swap_bytes=stat[b"total_swap"],
        memory_limit=memory_limit,
        swap_limit=swap_limit,
    )


def read_details(path: str) -> CgroupDetails:
    """Return the detailed counters and the limits of the cgroup at `path`."""
    memory = f"{CGROUP_ROOT}/memory{path}/memory"
    cpu = f"{CGROUP_ROOT}/cpu{path}/cpu"
    throttling = FlatKeyedFile(read_optional_file(f"{cpu}.stat"))
    stat = FlatKeyedFile(read_file(f"{memory}.stat"))
    return CgroupDetails(
        cpu_user=read_integer(f"{CGROUP_ROOT}/cpuacct{path}/cpuacct.usage_user"),
        cpu_system=read_integer(f"{CGROUP_ROOT}/cpuacct{path}/cpuacct.usage_sys"),
        periods=throttling[b"nr_periods"],
        throttled_periods=throttling[b"nr_throttled"],
        throttled_nanoseconds=throttling[b"throttled_time"],
        cpu_period=read_integer(f"{cpu}.cfs_period_us"),
        cpu_quota=read_limit(f"{cpu}.cfs_quota_us") or 0,
        cpu_shares=read_integer(f"{cpu}.shares"),
        cache=stat[b"total_cache"],
        mapped_file=stat[b"total_mapped_file"],
        active_file=stat[b"total_active_file"],
        kernel_memory=read_integer(f"{memory}.kmem.usage_in_bytes"),
        peak_memory=read_integer(f"{memory}.max_usage_in_bytes"),
        memory_fail_count=read_integer(f"{memory}.failcnt"),
        oom_kill_count=parse_oom_kill_count(read_optional_file(f"{memory}.oom_control")) or 0,
        memory_reservation=read_limit(f"{memory}.soft_limit_in_bytes") or 0,
        swap_limit=read_limit(f"{memory}.memsw.limit_in_bytes") or 0,
        task_limit=read_limit(f"{CGROUP_ROOT}/pids{path}/pids.max") or 0,
        devices=parse_devices(
            read_optional_file(
                f"{CGROUP_ROOT}/blkio{path}/blkio.throttle.io_service_bytes_recursive"
            ),
            read_optional_file(f"{CGROUP_ROOT}/blkio{path}/blkio.throttle.io_serviced_recursive"),
        ),
    )


def parse_devices(sizes: bytes, counts: bytes) -> dict[str, BlockIoStats]:
    """Return the counters by device. `sizes` and `counts` have lines such as `8:0 Read 4096`."""
    counters: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    for offset, text in ((0, sizes), (2, counts)):
        for line in text.decode().splitlines():
            match line.split():
                case device, ("Read" | "Write") as operation, value:
                    counters[device][offset + (operation == "Write")] = int(value)
    return {device: BlockIoStats(*values) for device, values in counters.items()}
