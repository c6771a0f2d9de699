"""Statistics from cgroup v2. The readers block, and raise `OSError` for a removed cgroup."""

import re

from cri_shim.cgroups.hierarchy import CGROUP_ROOT
from cri_shim.cgroups.oom_counter import parse_oom_kill_count
from cri_shim.cgroups.stats import (
    BlockIoStats,
    CgroupDetails,
    CgroupUsage,
    FlatKeyedFile,
    PsiData,
    PsiStats,
    read_file,
    read_integer,
    read_limit,
    read_optional_file,
)

_PRESSURE_LINE = re.compile(r"(\w+) avg10=(\S+) avg60=(\S+) avg300=(\S+) total=(\d+)")
_IO_STAT_LINE = re.compile(r"(\d+:\d+) rbytes=(\d+) wbytes=(\d+) rios=(\d+) wios=(\d+)")


def read_usage(path: str) -> CgroupUsage:
    """Return the CPU, memory and task usage and the pressure of the cgroup at `path`."""
    directory = f"{CGROUP_ROOT}{path}"
    stat = FlatKeyedFile(read_optional_file(f"{directory}/memory.stat"))
    return CgroupUsage(
        memory_bytes=read_integer(f"{directory}/memory.current"),
        inactive_file=stat[b"inactive_file"],
        rss=stat[b"anon"],
        page_faults=stat[b"pgfault"],
        major_page_faults=stat[b"pgmajfault"],
        swap_bytes=read_integer(f"{directory}/memory.swap.current"),
        task_count=read_integer(f"{directory}/pids.current"),
        memory_limit=read_limit(f"{directory}/memory.max"),
        swap_limit=read_limit(f"{directory}/memory.swap.max"),
        cpu_pressure=parse_pressure(read_optional_file(f"{directory}/cpu.pressure")),
        memory_pressure=parse_pressure(read_optional_file(f"{directory}/memory.pressure")),
        io_pressure=parse_pressure(read_optional_file(f"{directory}/io.pressure")),
        # Every cgroup has this file. Reading it last detects a removal during the other reads.
        cpu_nanoseconds=FlatKeyedFile(read_file(f"{directory}/cpu.stat"))[b"usage_usec"] * 1000,
    )


def read_details(path: str) -> CgroupDetails:
    """Return the detailed counters and the limits of the cgroup at `path`."""
    directory = f"{CGROUP_ROOT}{path}"
    stat = FlatKeyedFile(read_optional_file(f"{directory}/memory.stat"))
    events = read_optional_file(f"{directory}/memory.events")
    quota, period = (read_optional_file(f"{directory}/cpu.max") or b"max 0").split()
    weight = read_integer(f"{directory}/cpu.weight")
    cpu = FlatKeyedFile(read_file(f"{directory}/cpu.stat"))
    return CgroupDetails(
        cpu_user=cpu[b"user_usec"] * 1000,
        cpu_system=cpu[b"system_usec"] * 1000,
        periods=cpu[b"nr_periods"],
        throttled_periods=cpu[b"nr_throttled"],
        throttled_nanoseconds=cpu[b"throttled_usec"] * 1000,
        cpu_period=int(period),
        cpu_quota=int(quota) if quota.isdigit() else 0,
        cpu_shares=weight and 2 + (weight - 1) * 262142 // 9999,  # kubelet's linear formula
        cache=stat[b"file"],
        mapped_file=stat[b"file_mapped"],
        active_file=stat[b"active_file"],
        kernel_memory=stat[b"kernel"],
        peak_memory=read_integer(f"{directory}/memory.peak"),
        memory_fail_count=FlatKeyedFile(events)[b"max"],
        oom_kill_count=parse_oom_kill_count(events) or 0,
        memory_reservation=read_limit(f"{directory}/memory.min") or 0,
        swap_limit=read_limit(f"{directory}/memory.swap.max") or 0,
        task_limit=read_limit(f"{directory}/pids.max") or 0,
        devices=parse_devices(read_optional_file(f"{directory}/io.stat")),
    )


def parse_pressure(text: bytes) -> PsiStats:
    """Parse `text`, the content of a file such as cpu.pressure."""
    return {
        stall_type: PsiData(float(avg10), float(avg60), float(avg300), int(microseconds) * 1000)
        for stall_type, avg10, avg60, avg300, microseconds in _PRESSURE_LINE.findall(text.decode())
    }


def parse_devices(text: bytes) -> dict[str, BlockIoStats]:
    """Return the counters by device from `text`, the content of io.stat."""
    return {
        device: BlockIoStats(*map(int, values))
        for device, *values in _IO_STAT_LINE.findall(text.decode())
    }
