"""The inputs of the spec builder, and the draft that its steps share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import Cgroup
from cri_shim.errors import Unsupported
from cri_shim.linux.namespaces import NamespaceType
from cri_shim.oci.image_config import ImageConfig
from cri_shim.oci.spec import Mount, Spec


@dataclass(frozen=True)
class RuntimeFeatures:
    """What an OCI runtime supports on this node."""

    has_user_namespaces: bool = False
    has_recursive_read_only: bool = False
    is_vm_isolated: bool = False
    """Whether containers run on the runtime's own kernel. It only selects the backend."""
    has_builtin_confinement: bool = False
    """Whether the runtime filters all calls to the host, in place of the default profiles."""
    has_seccomp: bool = True
    has_apparmor: bool = True
    """Whether the runtime applies a profile, on a node that has AppArmor."""
    has_selinux: bool = True
    """Whether the runtime applies a label, on a node that has SELinux."""
    has_systemd_cgroups: bool = True
    """Whether the runtime has the systemd cgroup driver."""
    has_host_cgroups: bool = True
    """Whether a container can see the host's cgroups, in a cgroup namespace of its choice."""
    has_devices: bool = True
    has_host_devices: bool = True
    """Whether a privileged container can get all devices of the host."""
    has_ulimits: bool = True
    """Whether a container's ulimits apply to its execs too."""
    has_masked_paths: bool = True
    """Whether the runtime can mask a path outside /proc and /sys, or make it read-only."""
    reads_uts_namespace: bool = True
    """Whether a container gets its hostname from the pod's UTS namespace."""
    clears_capabilities: bool = True
    """Whether execve clears the permitted and effective capabilities of a non-root user."""
    capabilities: frozenset[str] | None = None
    """The capabilities that the runtime can grant. None means those of the host's kernel."""
    has_net_devices: bool = False
    """Whether the runtime can move a network device into a container."""
    has_rdt: bool = False
    """Whether the processor has Intel RDT or AMD PQoS, and the runtime can use it."""
    unsafe_annotations: tuple[str, ...] = ()
    """Prefixes of the annotations that change the runtime's behaviour."""
    version: str = ""
    """The first line of `--version` that names a known runtime, or else its first line."""

    def require_rdt(self) -> None:
        """Raise `Unsupported` unless `has_rdt` is true."""
        if not self.has_rdt:
            raise Unsupported(f"RDT is not supported by this processor or by {self.version}")


@dataclass(frozen=True)
class PodContext:
    """The state of a pod that the specs of its containers depend on."""

    id: str
    config: cri.PodSandboxConfig
    features: RuntimeFeatures
    """The features of the OCI runtime of the pod's handler."""
    hostname: str
    namespaces: Mapping[NamespaceType, Path]
    """The pod's pinned namespaces. For a missing type it shares the node's namespace."""
    shared_mounts: Mapping[str, Path]
    """The sources of default mounts, such as /etc/hosts and /dev/shm, by container path."""
    selinux_level: str
    """The pod's MCS level. Empty on a node without SELinux."""
    privileged_without_host_devices: bool = False
    """Whether a privileged container gets only the devices that it requests."""


@dataclass(frozen=True)
class ContainerContext:
    """The request, image and host paths that a container's spec is built from."""

    id: str
    config: cri.ContainerConfig
    pod: PodContext
    image_config: ImageConfig
    cgroup: Cgroup
    rootfs: Path
    """The mounted root filesystem. In a user namespace it is already idmapped."""
    volumes_directory: Path
    """The parent of the image's VOLUME directories. It is removed with the container."""
    image_mounts: Mapping[str, Path]
    """The mounted image volumes, with their sub-path applied, by container path."""
    pid_namespace: Path | None
    """The PID namespace to join in the modes POD and TARGET."""
    has_disk_quota: bool = False


@dataclass
class SpecDraft:
    """A container's spec between the builder's steps, with what the spec has no field for."""

    spec: Spec
    stop_signal: int
    initial_limits: cri.LinuxContainerResources
    """The spec's limits before any adjustment."""
    default_mounts: dict[str, Mount] = field(default_factory=dict)
    """The kernel filesystems, the pod's shared mounts and the image's VOLUMEs, by destination."""
    host_mounts: list[tuple[Mount, cri.Mount]] = field(default_factory=list)
    """The mounts whose source is still to be created and resolved, each with its request."""
    device_sources: dict[str, str] = field(default_factory=dict)
    """The host path of each device, by container path."""
