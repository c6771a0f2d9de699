"""Conversion between CRI resource limits and `linux.resources` of an OCI spec."""

from dataclasses import dataclass, field

import msgspec

from cri_shim.cgroups import resources
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.resources import Resources
from cri_shim.errors import Unsupported
from cri_shim.oci.context import SpecDraft
from cri_shim.oci.spec import (
    CpuLimits,
    HugepageLimit,
    Linux,
    LinuxResources,
    MemoryLimits,
    PidsLimit,
    decode_spec,
)

type ExtendedLimits = dict[tuple[str, str], int]
"""Limits that CRI has no field for, by section and attribute of `LinuxResources`."""

# The file of each extended limit on cgroup v1, and on cgroup v2.
EXTENDED_LIMIT_FILES = {
    ("pids", "limit"): ("pids.max", "pids.max"),
    ("cpu", "realtime_period"): ("cpu.rt_period_us", ""),
    ("cpu", "realtime_runtime"): ("cpu.rt_runtime_us", ""),
    ("memory", "reservation"): ("memory.soft_limit_in_bytes", "memory.low"),
    ("memory", "kernel"): ("memory.kmem.limit_in_bytes", ""),
    ("memory", "kernel_tcp"): ("memory.kmem.tcp.limit_in_bytes", ""),
    ("memory", "swappiness"): ("memory.swappiness", ""),
    ("memory", "disable_oom_killer"): ("memory.oom_control", ""),
    ("memory", "use_hierarchy"): ("memory.use_hierarchy", ""),
}


@dataclass
class ResourceChange:
    """The values to change in a container's resources. Those that are not set stay."""

    limits: Resources
    extended: ExtendedLimits = field(default_factory=dict)


def build_linux_resources(limits: Resources, cgroups: CgroupManager) -> LinuxResources:
    """Convert `limits` to `linux.resources`, omitting those that `cgroups` cannot enforce."""
    quota = max(limits.cpu_quota, 0)  # a new cgroup has no quota, and crun 1.8 cannot write -1
    cpu = CpuLimits(
        shares=limits.cpu_shares,
        quota=quota,
        period=limits.cpu_period or (quota and resources.DEFAULT_CPU_PERIOD),
        cpus=limits.cpuset_cpus,
        mems=limits.cpuset_mems,
    )
    memory = MemoryLimits(limits.memory_limit_in_bytes, resources.get_swap_limit(limits, cgroups))
    hugepage_limits = resources.get_hugepage_limits(limits, cgroups)
    unified = dict(limits.unified)
    if cgroups.is_unified and limits.cpu_shares:
        # Older runtimes convert shares by another formula, and a resize must agree with the start.
        unified.setdefault("cpu.weight", str(resources.convert_shares_to_weight(limits.cpu_shares)))
    return LinuxResources(
        cpu=None if cpu == CpuLimits() else cpu,
        memory=None if memory == MemoryLimits() else memory,
        hugepage_limits=[HugepageLimit(size, limit) for size, limit in hugepage_limits.items()],
        unified=unified,
    )


def convert_to_cri(linux_resources: LinuxResources) -> Resources:
    """Return the limits of `linux_resources` that CRI has a field for."""
    cpu = linux_resources.cpu or CpuLimits()
    memory = linux_resources.memory or MemoryLimits()
    limits = Resources(
        cpu_shares=cpu.shares,
        cpu_quota=cpu.quota,
        cpu_period=cpu.period,
        cpuset_cpus=cpu.cpus,
        cpuset_mems=cpu.mems,
        memory_limit_in_bytes=memory.limit,
        memory_swap_limit_in_bytes=memory.swap,
        unified=linux_resources.unified,
    )
    for entry in linux_resources.hugepage_limits:
        limits.hugepage_limits.add(page_size=entry.page_size, limit=entry.limit)
    return limits


def get_final_resources(draft: SpecDraft, requested: Resources) -> Resources:
    """Return `requested` with each limit that an adjustment changed in `draft`.

    The other fields keep their requested values, without the spec's defaults, because kubelet
    compares the container's status with its request.
    """
    final = convert_to_cri(draft.spec.linux.resources)
    if final == draft.initial_limits:
        return requested
    values = {}
    for name in Resources.DESCRIPTOR.fields_by_name:
        is_adjusted = getattr(final, name) != getattr(draft.initial_limits, name)
        values[name] = getattr(final if is_adjusted else requested, name)
    return Resources(**values)


def update_spec_resources(
    cgroups: CgroupManager, spec: bytes, limits: Resources, extended: ExtendedLimits
) -> bytes:
    """Return the config.json `spec` with `limits` for `cgroups`, and with `extended` added."""
    decoded = decode_spec(spec)
    replace_limits(decoded.linux, limits, extended, cgroups)
    return msgspec.json.encode(decoded)


def replace_limits(
    linux: Linux, limits: Resources, extended: ExtendedLimits, cgroups: CgroupManager
) -> None:
    """Replace the CRI's limits in `linux` by `limits` for `cgroups`, and add `extended`."""
    previous = linux.resources
    linux.resources = build_linux_resources(limits, cgroups)
    linux.resources.devices = previous.devices
    linux.resources.block_io = previous.block_io
    for (section, name), value in (get_extended_limits(previous) | extended).items():
        if section == "pids":
            linux.resources.pids = PidsLimit(value)
            continue
        if getattr(linux.resources, section) is None:
            setattr(linux.resources, section, CpuLimits() if section == "cpu" else MemoryLimits())
        setattr(getattr(linux.resources, section), name, value)


def get_extended_limits(linux_resources: LinuxResources) -> ExtendedLimits:
    """Return the limits of `linux_resources` that CRI has no field for."""
    return {
        (section, name): value
        for section, name in EXTENDED_LIMIT_FILES
        if (value := getattr(getattr(linux_resources, section), name, None)) is not None
    }


def build_extended_files(extended: ExtendedLimits, cgroups: CgroupManager) -> dict[str, str]:
    """Return the value of each file in `cgroups` that `extended` sets, by file name."""
    files = {}
    for key, value in extended.items():
        if not (name := EXTENDED_LIMIT_FILES[key][cgroups.is_unified]):
            raise Unsupported(f"{'.'.join(key)} needs cgroup v1, and this node has cgroup v2")
        files[name] = "max" if value < 0 and name in ("pids.max", "memory.low") else f"{value:d}"
    return files
