"""The stored records of pods and containers. Protobuf messages are stored serialized.

Each `name` is a key in the database, and must not change.
"""

from typing import Literal

import msgspec

from cri_shim.images.image_store import ImageLease
from cri_shim.runtime.backend import ExitStatus

_UNRECORDED_SCOPE_PREFIX = "cri-shim"  # of the records that release 0.1.0 wrote


class PodRecord(msgspec.Struct, kw_only=True):
    """A pod sandbox. It is written in phase "creating", before any side effect."""

    id: str = msgspec.field(name="id")
    config: bytes = msgspec.field(name="config")
    created_at: int = msgspec.field(name="created_at")
    boot_id: str = msgspec.field(name="boot_id")
    handler: str = msgspec.field(name="handler")
    runtime_path: str = msgspec.field(name="runtime")
    """The handler's executable when the pod was created. All its containers use it."""
    runtime_arguments: tuple[str, ...] = msgspec.field(name="runtime_arguments", default=())
    privileged_without_host_devices: bool = msgspec.field(
        name="privileged_without_host_devices", default=False
    )
    is_systemd_cgroup: bool = msgspec.field(name="systemd")
    """The cgroup driver when the pod was created."""
    scope_prefix: str = msgspec.field(name="scope_prefix", default=_UNRECORDED_SCOPE_PREFIX)
    is_vm_isolated: bool = msgspec.field(name="sandboxed")
    has_pause: bool = msgspec.field(name="has_pause")
    selinux_level: str = msgspec.field(name="selinux_level")
    phase: Literal["creating", "ready", "stopped"] = msgspec.field(name="phase", default="creating")
    addresses: list[str] = msgspec.field(name="addresses", default_factory=list)
    network_result: bytes = msgspec.field(name="network_result", default=b"")
    checkpoint_path: str = msgspec.field(name="checkpoint", default="")
    """The checkpoint that the pod is restored from, if any."""
    is_restoring: bool = msgspec.field(name="restoring", default=False)
    """Whether RestorePod has yet to create all of the pod's containers."""


class ContainerRecord(msgspec.Struct, kw_only=True):
    """A container. It is written with `is_complete` false, before any side effect."""

    id: str = msgspec.field(name="id")
    pod_id: str = msgspec.field(name="pod_id")
    config: bytes = msgspec.field(name="config")
    created_at: int = msgspec.field(name="created_at")
    image_lease: ImageLease = msgspec.field(name="image")
    volume_leases: dict[str, ImageLease] = msgspec.field(name="volumes")
    """The images of its image volumes, by path in the container."""
    log_path: str = msgspec.field(name="log_path")
    resources: bytes = msgspec.field(name="resources")
    scope_prefix: str = msgspec.field(name="scope_prefix", default=_UNRECORDED_SCOPE_PREFIX)
    max_writable_bytes: int = msgspec.field(name="max_writable_bytes", default=0)
    log_bytes_per_second: int = msgspec.field(name="log_bytes_per_second", default=0)
    checkpoint_path: str = msgspec.field(name="checkpoint", default="")
    """The archive or staged directory that the container is restored from, if any."""
    adjusted_cgroup: tuple[str, str] | None = msgspec.field(name="cgroup", default=None)
    """The path and OCI path of a cgroup that a hook has chosen instead of the default one."""
    is_complete: bool = msgspec.field(name="complete", default=False)
    process_spec: bytes = msgspec.field(name="process", default=b"")
    """The OCI spec's `process`, the template for exec processes."""
    user: bytes = msgspec.field(name="user", default=b"")
    stop_signal: int = msgspec.field(name="stop_signal", default=0)
    started_at: int = msgspec.field(name="started_at", default=0)
    exit_status: ExitStatus | None = msgspec.field(name="exit", default=None)

    @property
    def leases(self) -> list[ImageLease]:
        """The leases on its image and on the images of its volumes."""
        return [self.image_lease, *self.volume_leases.values()]
