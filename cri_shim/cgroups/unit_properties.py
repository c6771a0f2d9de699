"""Conversion of cgroup file values to the properties of a systemd unit."""

from collections.abc import Mapping

from cri_shim.cgroups import resources

_INFINITY = 2**64 - 1
_INTEGER_PROPERTIES = {
    "cpu.shares": "CPUShares",
    "cpu.weight": "CPUWeight",
    "memory.limit_in_bytes": "MemoryLimit",
    "memory.min": "MemoryMin",
    "memory.low": "MemoryLow",
    "memory.high": "MemoryHigh",
    "memory.max": "MemoryMax",
    "memory.swap.max": "MemorySwapMax",
    "pids.max": "TasksMax",
}
_CPUSET_PROPERTIES = {"cpuset.cpus": "AllowedCPUs", "cpuset.mems": "AllowedMemoryNodes"}


def has_property(file_name: str) -> bool:
    """Return whether a unit property corresponds to the cgroup file `file_name`."""
    return (
        file_name in _INTEGER_PROPERTIES
        or file_name in _CPUSET_PROPERTIES
        or file_name == "cpu.max"
    )


def build_unit_properties(files: Mapping[str, str]) -> dict[str, tuple[str, object]]:
    """Return the properties for `files`, whose values the kernel has already accepted."""
    properties: dict[str, tuple[str, object]] = {}
    for name, text in files.items():
        if name in _INTEGER_PROPERTIES:
            amount = resources.parse_bytes(text)
            properties[_INTEGER_PROPERTIES[name]] = (
                "t",
                _INFINITY if amount is None else min(amount, _INFINITY),
            )
        elif name in _CPUSET_PROPERTIES:
            mask = resources.parse_cpuset(text.strip())
            properties[_CPUSET_PROPERTIES[name]] = (
                "ay",
                mask.to_bytes((mask.bit_length() + 7) // 8, "little"),
            )
    if bandwidth := files.get("cpu.max", files.get("cpu.cfs_quota_us")):
        default_period = files.get("cpu.cfs_period_us", resources.DEFAULT_CPU_PERIOD)
        quota, period, *_ = [*bandwidth.split(), str(default_period)]
        properties["CPUQuotaPeriodUSec"] = "t", int(period)
        properties["CPUQuotaPerSecUSec"] = (
            "t",
            _convert_quota_to_usec_per_second(quota, int(period)),
        )
    return properties


def _convert_quota_to_usec_per_second(quota: str, period: int) -> int:
    """Round up to a whole percent, which is the precision that systemd keeps across a reload."""
    return -(-int(quota) * 100 // period) * 10_000 if quota.isdecimal() else _INFINITY
