"""Block I/O and RDT classes, which the configuration defines and annotations select."""

import glob
import os
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from cri_shim.api import cri_pb2 as cri
from cri_shim.config.containers import BlockIOClass, BlockIOThrottle, ContainersConfig
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci.context import ContainerContext, RuntimeFeatures
from cri_shim.oci.spec import BlockIo, IntelRdt, Linux, ThrottleDevice

ResourceClassType = Literal["blockio", "rdt"]


def validate_pod_classes(
    config: cri.PodSandboxConfig, settings: ContainersConfig, features: RuntimeFeatures
) -> None:
    """Reject a pod `config` that selects a class which `settings` or `features` lacks."""
    for key, name in config.annotations.items():
        if name and _is_pod_class_key("blockio", key):
            _get_class("blockio", key, name, settings.blockio_classes)
        if name and _is_pod_class_key("rdt", key):
            _get_class("rdt", key, name, settings.rdt_classes)
            features.require_rdt()


def apply_resource_classes(
    linux: Linux, context: ContainerContext, settings: ContainersConfig
) -> None:
    """Set in `linux` the classes of `settings` that the annotations in `context` select."""
    linux.resources.block_io = resolve_blockio_class(*_select_class("blockio", context), settings)
    key, name = _select_class("rdt", context)
    linux.intel_rdt = resolve_rdt_class(key, name, settings, context.pod.features)


def resolve_blockio_class(key: str, name: str, settings: ContainersConfig) -> BlockIo | None:
    """Return the limits of the class `name` in `settings`, or None for "". Errors name `key`."""
    if not name:
        return None
    return _build_block_io(name, _get_class("blockio", key, name, settings.blockio_classes))


def resolve_rdt_class(
    key: str, name: str, settings: ContainersConfig, features: RuntimeFeatures
) -> IntelRdt | None:
    """Return the class `name` in `settings`, or None for "". It needs RDT in `features`."""
    if not name:
        return None
    rdt = _get_class("rdt", key, name, settings.rdt_classes)
    features.require_rdt()
    return IntelRdt(clos_id=name, l3_cache_schema=rdt.l3_cache, mem_bw_schema=rdt.memory_bandwidth)


def _get_pod_key_prefix(class_type: ResourceClassType) -> str:
    return f"{class_type}.resources.beta.kubernetes.io/"


def _is_pod_class_key(class_type: ResourceClassType, key: str) -> bool:
    return key == _get_pod_key_prefix(class_type) + "pod" or key.startswith(
        _get_pod_key_prefix(class_type) + "container."
    )


def _select_class(class_type: ResourceClassType, context: ContainerContext) -> tuple[str, str]:
    """Return the key of the most specific annotation, and the class name that it holds."""
    pod_annotations = context.pod.config.annotations
    for annotations, key in (
        (context.config.annotations, f"io.kubernetes.cri.{class_type}-class"),
        (
            pod_annotations,
            f"{_get_pod_key_prefix(class_type)}container.{context.config.metadata.name}",
        ),
        (pod_annotations, f"{_get_pod_key_prefix(class_type)}pod"),
    ):
        if key in annotations:
            return key, annotations[key]
    return "", ""


def _get_class[T](
    class_type: ResourceClassType, key: str, name: str, classes: Mapping[str, T]
) -> T:
    if name not in classes:
        configured = ", ".join(classes) or "none"
        raise InvalidRequest(
            f"{key}: unknown {class_type} class {name!r} (configured: {configured})"
        )
    return classes[name]


def _build_block_io(class_name: str, blockio: BlockIOClass) -> BlockIo:
    throttles = [(throttle, _find_disks(class_name, throttle)) for throttle in blockio.throttles]

    def build_limits(get_rate: Callable[[BlockIOThrottle], int | None]) -> list[ThrottleDevice]:
        rates = {
            disk: rate
            for throttle, disks in throttles
            if (rate := get_rate(throttle))
            for disk in disks
        }
        return [ThrottleDevice(major, minor, rate) for (major, minor), rate in rates.items()]

    return BlockIo(
        weight=blockio.weight or 0,
        read_bps=build_limits(lambda throttle: throttle.read_bps),
        write_bps=build_limits(lambda throttle: throttle.write_bps),
        read_iops=build_limits(lambda throttle: throttle.read_iops),
        write_iops=build_limits(lambda throttle: throttle.write_iops),
    )


def _find_disks(name: str, throttle: BlockIOThrottle) -> list[tuple[int, int]]:
    """Return the (major, minor) of each matching disk. Not cached: disks can be hot-plugged."""
    paths = [path for pattern in throttle.devices for path in glob.glob(pattern)]
    statuses = [os.stat(path) for path in paths if os.path.exists(path)]
    disks = {
        _get_disk_numbers(status.st_rdev) for status in statuses if stat.S_ISBLK(status.st_mode)
    }
    if not disks:
        patterns = ", ".join(throttle.devices)
        raise Unsupported(f"the blockio class {name!r}: no block device matches {patterns}")
    return sorted(disks)


def _get_disk_numbers(device: int) -> tuple[int, int]:
    """Return the (major, minor) of the disk that contains `device`: partitions have no throttle."""
    directory = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    if not (directory / "partition").exists():
        return os.major(device), os.minor(device)
    major, minor = (directory / "../dev").read_text().split(":")
    return int(major), int(minor)
