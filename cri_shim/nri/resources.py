"""Conversion between NRI's `LinuxResources` and the limits of the CRI and the OCI spec."""

from typing import Any

import structlog

from cri_shim.api import nri_pb2 as nri
from cri_shim.cgroups.resources import UNLIMITED, Resources
from cri_shim.oci.spec_resources import EXTENDED_LIMIT_FILES, ExtendedLimits, ResourceChange

log = structlog.get_logger()

_MAX_INT64 = 2**63 - 1
# The section and field in NRI of each integer limit of the CRI.
_CRI_FIELDS = {
    "cpu_shares": ("cpu", "shares"),
    "cpu_quota": ("cpu", "quota"),
    "cpu_period": ("cpu", "period"),
    "memory_limit_in_bytes": ("memory", "limit"),
    "memory_swap_limit_in_bytes": ("memory", "swap"),
}


def convert_limits(limits: Resources) -> nri.LinuxResources:
    """Return the CRI's `limits` in NRI's form. `cpu` and `memory` are always present."""
    resources = nri.LinuxResources(
        cpu=nri.LinuxCPU(cpus=limits.cpuset_cpus, mems=limits.cpuset_mems),
        memory=nri.LinuxMemory(),
        unified=limits.unified,
    )
    for cri_name, (section, name) in _CRI_FIELDS.items():
        value = getattr(limits, cri_name)
        if value > 0 or (value and name not in ("shares", "period")):  # Those are unsigned.
            getattr(getattr(resources, section), name).value = value
    for entry in limits.hugepage_limits:
        resources.hugepage_limits.add(page_size=entry.page_size, limit=entry.limit)
    return resources


def convert_extended_limits(extended: ExtendedLimits) -> nri.LinuxResources:
    """Return the `extended` limits in NRI's form."""
    resources = nri.LinuxResources()
    for (section, name), value in extended.items():
        if section == "pids":
            resources.pids.limit = value
        else:
            getattr(getattr(resources, section), name).value = value
    return resources


def overlay_resources(target: nri.LinuxResources, source: nri.LinuxResources) -> None:
    """Replace each value in `target` that `source` sets, even to zero. Append its device rules."""
    for section in ("memory", "cpu"):
        for descriptor, _ in getattr(source, section).ListFields():
            getattr(target, section).ClearField(descriptor.name)
    field_name: Any
    for field_name in ("blockio_class", "rdt_class", "pids"):
        if source.HasField(field_name):
            target.ClearField(field_name)
    page_sizes = {entry.page_size for entry in source.hugepage_limits}
    for index in reversed(range(len(target.hugepage_limits))):
        if target.hugepage_limits[index].page_size in page_sizes:
            del target.hugepage_limits[index]
    target.MergeFrom(source)


def build_resource_change(resources: nri.LinuxResources) -> ResourceChange:
    """Return the change for an update to `resources`. As in the CRI, zero changes nothing.

    As in containerd, a class is ignored: resource policies send it with the CPUs that they assign.
    """
    for field_name in ("blockio_class", "rdt_class"):
        if class_name := getattr(resources, field_name).value:
            log.warning("an NRI update cannot set a class", field=field_name, value=class_name)
    limits = _convert_to_cri(resources)
    if limits.memory_limit_in_bytes < 0:
        limits.memory_limit_in_bytes = _MAX_INT64
        limits.memory_swap_limit_in_bytes = UNLIMITED
    return ResourceChange(limits, get_extended_values(resources))


def overlay_change(change: ResourceChange, resources: nri.LinuxResources) -> None:
    """Lay a plugin's `resources` over kubelet's `change`."""
    overlay = build_resource_change(resources)
    limits = Resources()
    limits.CopyFrom(change.limits)
    if overlay.limits.memory_limit_in_bytes and limits.memory_swap_limit_in_bytes > 0:
        limits.memory_swap_limit_in_bytes = overlay.limits.memory_limit_in_bytes
    limits.MergeFrom(overlay.limits)
    change.limits = limits
    change.extended |= overlay.extended


def adjust_limits(limits: Resources, adjustment: nri.LinuxResources) -> Resources:
    """Return a new container's `limits` with `adjustment`, in which zero removes a limit."""
    resources = convert_limits(limits)
    overlay_resources(resources, adjustment)
    adjusted = _convert_to_cri(resources)
    adjusted.oom_score_adj = limits.oom_score_adj
    adjusted.memory_limit_in_bytes = max(adjusted.memory_limit_in_bytes, 0)
    if adjustment.memory.HasField("limit") and not adjustment.memory.HasField("swap"):
        adjusted.memory_swap_limit_in_bytes = adjusted.memory_limit_in_bytes
    return adjusted


def get_extended_values(resources: nri.LinuxResources) -> ExtendedLimits:
    """Return the limits in `resources` that the CRI has no field for."""
    extended = {
        (section, name): getattr(getattr(resources, section), name).value
        for section, name in EXTENDED_LIMIT_FILES
        if section != "pids" and getattr(resources, section).HasField(name)
    }
    if resources.pids.limit:
        extended["pids", "limit"] = resources.pids.limit
    return extended


def _convert_to_cri(resources: nri.LinuxResources) -> Resources:
    limits = Resources(
        cpuset_cpus=resources.cpu.cpus, cpuset_mems=resources.cpu.mems, unified=resources.unified
    )
    for cri_name, (section, name) in _CRI_FIELDS.items():
        value = getattr(getattr(resources, section), name).value
        setattr(limits, cri_name, min(value, _MAX_INT64))
    for entry in resources.hugepage_limits:
        limits.hugepage_limits.add(page_size=entry.page_size, limit=entry.limit)
    return limits
