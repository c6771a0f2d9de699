"""Validating and merging a container's limits, and converting them to cgroup file values.

Zero or empty means that a field is not set.
"""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.errors import InvalidRequest, Unsupported

Resources = cri.LinuxContainerResources

UNLIMITED = -1
DEFAULT_CPU_PERIOD = 100_000
_MAX_INT64 = 2**63 - 1
_FIELD_RANGES = {
    "cpu_shares": (2, 262_144),
    "cpu_period": (1000, 1_000_000),
    "cpu_quota": (1000, 2**44 - 1),
    "memory_limit_in_bytes": (1, _MAX_INT64),
    "memory_swap_limit_in_bytes": (1, _MAX_INT64),
    "oom_score_adj": (-1000, 1000),
}
_MAY_BE_UNLIMITED = ("cpu_quota", "memory_swap_limit_in_bytes")
_CPUSET_PATTERN = re.compile(r"\d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*", re.ASCII)
_BYTE_SIZE_PATTERN = re.compile(r"(0x[0-9a-f]{1,16}|0[0-7]{0,22}|[1-9][0-9]{0,19})([kmgtpe]?)")
_HUGEPAGES_DIRECTORY = Path("/sys/kernel/mm/hugepages")
_POSSIBLE_PAGE_SIZES = ["64KB", "2MB", "32MB", "512MB", "1GB", "16GB"]
# The files that hold a setting. The others are statistics, or commands such as cgroup.kill.
_SETTING_FILES = re.compile(
    r"cpu\.(weight|weight\.nice|idle|max|max\.burst|uclamp\.(min|max))"
    r"|cpuset\.(cpus|mems|cpus\.(exclusive|partition))"
    r"|memory\.(min|low|high|max|oom\.group|swap\.(high|max)|zswap\.(max|writeback))"
    r"|io\.(weight|max|latency|bfq\.weight|prio\.class)"
    r"|hugetlb\.(?P<page_size>\w+)\.(rsvd\.)?max"
    r"|dmem\.(min|low|max)"
    r"|(pids|rdma|misc)\.max"
)


def validate_resources(resources: Resources, cgroups: CgroupManager) -> None:
    """Raise `InvalidRequest` or `Unsupported` if `cgroups` cannot enforce `resources`."""
    _validate_ranges(resources)
    memory = resources.memory_limit_in_bytes
    swap = resources.memory_swap_limit_in_bytes
    if swap > 0 and not 0 < memory <= swap:
        raise InvalidRequest(
            f"memory_swap_limit_in_bytes {swap} includes memory,"
            f" so memory_limit_in_bytes must be between 1 and {swap}, not {memory}"
        )
    _validate_cpuset("cpuset_cpus", "cpus", resources.cpuset_cpus, cgroups)
    _validate_cpuset("cpuset_mems", "mems", resources.cpuset_mems, cgroups)
    for limit in resources.hugepage_limits:
        _validate_page_size("hugepage_limits", limit.page_size, cgroups)
    for key, value in resources.unified.items():
        _validate_unified(key, value, cgroups)


def merge_resources(current: Resources, change: Resources, cgroups: CgroupManager) -> Resources:
    """Return `current` updated by `change`, validated. `oom_score_adj` never changes."""
    _validate_ranges(change)
    merged = Resources()
    merged.CopyFrom(current)
    for key in _get_overridden_keys(change):
        merged.unified.pop(key, None)
    merged.MergeFrom(change)
    merged.oom_score_adj = current.oom_score_adj
    had_no_swap = 0 < current.memory_swap_limit_in_bytes == current.memory_limit_in_bytes
    if had_no_swap and not change.memory_swap_limit_in_bytes:
        merged.memory_swap_limit_in_bytes = merged.memory_limit_in_bytes
    limits = {limit.page_size: limit.limit for limit in merged.hugepage_limits}
    del merged.hugepage_limits[:]
    for page_size, limit in limits.items():
        merged.hugepage_limits.add(page_size=page_size, limit=limit)
    validate_resources(merged, cgroups)
    return merged


def build_cgroup_files(resources: Resources, cgroups: CgroupManager) -> dict[str, str]:
    """Return the value of each cgroup file that `resources` sets, by file name."""
    swap = get_swap_limit(resources, cgroups)
    hugepage_limits = get_hugepage_limits(resources, cgroups)
    files = (
        _build_v2_files(resources, swap) if cgroups.is_unified else _build_v1_files(resources, swap)
    )
    cpuset = {"cpuset.cpus": resources.cpuset_cpus, "cpuset.mems": resources.cpuset_mems}
    files |= {name: value for name, value in cpuset.items() if value}
    suffix = "max" if cgroups.is_unified else "limit_in_bytes"
    for size, limit in hugepage_limits.items():
        files[f"hugetlb.{size}.{suffix}"] = str(limit)
        files[f"hugetlb.{size}.rsvd.{suffix}"] = str(limit)
    return files | dict(resources.unified)


def get_swap_limit(resources: Resources, cgroups: CgroupManager) -> int:
    """Return the memory plus swap limit of `resources`, or 0 if `cgroups` cannot enforce it.

    By default it equals the memory limit, which allows no swap.
    """
    swap = resources.memory_swap_limit_in_bytes or resources.memory_limit_in_bytes
    return swap if resources.memory_limit_in_bytes and _has_swap_accounting(cgroups) else 0


def get_hugepage_limits(resources: Resources, cgroups: CgroupManager) -> dict[str, int]:
    """Return the limits in `resources` by page size, or none without the hugetlb controller.

    kubelet sends a limit for every size, even to a node without that controller.
    """
    if "hugetlb" not in cgroups.controllers:
        return {}
    return {limit.page_size: limit.limit for limit in resources.hugepage_limits}


def convert_shares_to_weight(shares: int) -> int:
    """Convert `shares` by the curve through the minimum, default and maximum of both scales."""
    exponent = math.log2(shares)
    weight = 10 ** ((exponent**2 + 125 * exponent) / 612 - 7 / 34)
    return math.ceil(round(weight, 9))


def parse_cpuset(text: str) -> int:
    """Return the list `text`, such as 0-3,8, as a bit mask. Raise `ValueError` if invalid."""
    if not _CPUSET_PATTERN.fullmatch(text):
        raise ValueError("is not a list such as 0-3,8")
    mask = 0
    for part in text.split(","):
        first, _, last = part.partition("-")
        if int(last or first) < int(first):
            raise ValueError("has a range whose end is below its start")
        mask |= (2 << int(last or first)) - (1 << int(first))
    return mask


def parse_bytes(text: str) -> int | None:
    """Parse the size `text`, such as 64M, as the kernel does. Return None for "max" or an error."""
    if not (match := _BYTE_SIZE_PATTERN.fullmatch(text.strip().lower())):
        return None
    digits, unit = match.groups()
    base = 16 if digits.startswith("0x") else 8 if digits.startswith("0") else 10
    return int(digits, base) << 10 * (" kmgtpe".index(unit or " "))


def _build_v1_files(resources: Resources, swap: int) -> dict[str, str]:
    values = {
        "cpu.shares": resources.cpu_shares,
        "cpu.cfs_period_us": resources.cpu_period,
        "cpu.cfs_quota_us": resources.cpu_quota,
        "memory.limit_in_bytes": resources.memory_limit_in_bytes,
        "memory.memsw.limit_in_bytes": swap,
    }
    return {name: str(value) for name, value in values.items() if value}


def _build_v2_files(resources: Resources, swap: int) -> dict[str, str]:
    files = {}
    if resources.cpu_shares:
        files["cpu.weight"] = str(convert_shares_to_weight(resources.cpu_shares))
    if resources.cpu_quota or resources.cpu_period:
        quota = resources.cpu_quota if resources.cpu_quota > 0 else "max"
        files["cpu.max"] = f"{quota} {resources.cpu_period or DEFAULT_CPU_PERIOD}"
    if resources.memory_limit_in_bytes:
        files["memory.max"] = str(resources.memory_limit_in_bytes)
    if swap:
        swap_only = swap - resources.memory_limit_in_bytes
        files["memory.swap.max"] = "max" if swap == UNLIMITED else str(swap_only)
    return files


def _get_overridden_keys(change: Resources) -> set[str]:
    """Return the `unified` keys that would override the typed fields of `change`."""
    typed = Resources()
    typed.CopyFrom(change)
    typed.unified.clear()
    keys = set(_build_v2_files(typed, typed.memory_swap_limit_in_bytes))
    keys |= {
        f"cpuset.{cpuset_type}"
        for cpuset_type in ("cpus", "mems")
        if getattr(typed, f"cpuset_{cpuset_type}")
    }
    return keys | {f"hugetlb.{limit.page_size}.max" for limit in typed.hugepage_limits}


def _has_swap_accounting(cgroups: CgroupManager) -> bool:
    root_directory = cgroups.get_directory("memory", "")
    if not cgroups.is_unified:
        return (root_directory / "memory.memsw.limit_in_bytes").exists()
    # The root cgroup has no limit files, so inspect a child. Without one, assume accounting.
    with suppress(OSError):
        for limit in root_directory.glob("*/memory.max"):
            return limit.with_name("memory.swap.max").exists() or not limit.exists()
    return True


def _validate_ranges(resources: Resources) -> None:
    for field, (low, high) in _FIELD_RANGES.items():
        value = getattr(resources, field)
        if (
            value
            and not low <= value <= high
            and (value != UNLIMITED or field not in _MAY_BE_UNLIMITED)
        ):
            bounds = f"at least {low}" if value < low else f"at most {high}"
            raise InvalidRequest(f"{field} must be {bounds}, not {value}")


def _validate_cpuset(field: str, cpuset_type: str, text: str, cgroups: CgroupManager) -> None:
    if not text:
        return
    try:
        requested = parse_cpuset(text)
    except ValueError as error:
        raise InvalidRequest(f"{field} {text!r} {error}") from None
    if "cpuset" not in cgroups.controllers:
        raise Unsupported(f"{field}: this node has no cpuset controller")
    name = (
        f"cpuset.{cpuset_type}.effective"
        if cgroups.is_unified
        else f"cpuset.effective_{cpuset_type}"
    )
    available = (cgroups.get_directory("cpuset", "") / name).read_text().strip()
    if requested & ~parse_cpuset(available):
        raise InvalidRequest(f"{field} {text!r} is outside this node's {available}")


def _validate_page_size(field: str, size: str, cgroups: CgroupManager) -> None:
    supported = _list_page_sizes() if "hugetlb" in cgroups.controllers else _POSSIBLE_PAGE_SIZES
    if size not in supported:
        raise InvalidRequest(
            f"{field}: the page_size {size!r} is not one of {', '.join(supported)}"
        )


def _list_page_sizes() -> list[str]:
    """Return the sizes as the controller's files name them: 2MB for hugepages-2048kB."""
    sizes = []
    with suppress(FileNotFoundError):
        for name in os.listdir(_HUGEPAGES_DIRECTORY):
            kib = int(name.removeprefix("hugepages-").removesuffix("kB"))
            unit = min((kib.bit_length() - 1) // 10, 2)
            sizes.append(f"{kib >> 10 * unit}{'KMG'[unit]}B")
    return sizes


def _validate_unified(key: str, value: str, cgroups: CgroupManager) -> None:
    field = f"unified[{key!r}]"
    if not cgroups.is_unified:
        raise InvalidRequest(f"{field} needs cgroup v2, and this node has cgroup v1")
    if not (setting := _SETTING_FILES.fullmatch(key)):
        raise InvalidRequest(f"{field} is not a file that holds a controller's setting")
    if (controller := key.partition(".")[0]) not in cgroups.controllers:
        raise InvalidRequest(f"{field}: the {controller} controller is not enabled on this node")
    if setting["page_size"]:
        _validate_page_size(field, setting["page_size"], cgroups)
    if key in ("cpuset.cpus", "cpuset.mems"):
        _validate_cpuset(field, key.removeprefix("cpuset."), value.strip(), cgroups)
    if "\0" in value or not value.strip():
        raise InvalidRequest(f"{field} is empty or contains a NUL character")
