"""The types of the OCI runtime spec (`config.json`), limited to the fields that cri-shim writes.

A field that has its default value is omitted from the JSON. Decoding rejects unknown fields, so
that a stored spec never loses one when it is encoded again.
"""

import posixpath
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import field

# Old builds of crun accept no other version, and every runtime reads newer fields regardless.
OCI_VERSION = "1.0.2"

HookStage = Literal[
    "prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"
]


class SpecStruct(msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The JSON encoding options of the mutable spec types."""


class FrozenSpecStruct(
    msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True, frozen=True
):
    """The same options, for the types whose instances are shared between specs."""


class User(SpecStruct):
    """`process.user`. The ids are those inside the container's user namespace."""

    uid: int
    gid: int
    additional_gids: list[int]


class Capabilities(SpecStruct):
    """`process.capabilities`: the five capability sets."""

    bounding: list[str]
    effective: list[str]
    permitted: list[str]
    inheritable: list[str] = []
    ambient: list[str] = []


class Rlimit(SpecStruct):
    """An entry of `process.rlimits`."""

    type: str
    soft: int
    hard: int


class ConsoleSize(SpecStruct):
    """`process.consoleSize`, in characters."""

    width: int
    height: int


class IoPriority(SpecStruct):
    """`process.ioPriority`."""

    priority_class: str = field(name="class")
    priority: int


class Scheduler(SpecStruct):
    """`process.scheduler`. The times are in nanoseconds."""

    policy: str
    nice: int = 0
    priority: int = 0
    flags: list[str] = []
    runtime: int = 0
    deadline: int = 0
    period: int = 0


class Process(SpecStruct, kw_only=True):
    """`process`, which is also the format of an exec's process file."""

    args: list[str]
    env: list[str]
    cwd: str
    terminal: bool | None = None
    user: User
    capabilities: Capabilities
    no_new_privileges: bool
    rlimits: list[Rlimit] = []
    oom_score_adj: int
    apparmor_profile: str = ""
    selinux_label: str = ""
    console_size: ConsoleSize | None = None
    io_priority: IoPriority | None = None
    scheduler: Scheduler | None = None


class Root(SpecStruct):
    """`root`: the root filesystem."""

    path: str
    readonly: bool


class IdMapping(SpecStruct):
    """An entry of `uidMappings` or `gidMappings`."""

    container_id: int = field(name="containerID")
    host_id: int = field(name="hostID")
    size: int


class Mount(SpecStruct):
    """An entry of `mounts`."""

    destination: str
    type: str
    source: str
    options: list[str] = []
    uid_mappings: list[IdMapping] = []
    gid_mappings: list[IdMapping] = []


class Hook(SpecStruct):
    """An entry of one stage's list in `hooks`. `timeout` is in seconds."""

    path: str
    args: list[str] = []
    env: list[str] = []
    timeout: int | None = None


class Namespace(SpecStruct):
    """An entry of `linux.namespaces`. Without `path`, the runtime creates a namespace."""

    type: str
    path: str = ""


class Device(SpecStruct):
    """An entry of `linux.devices`."""

    path: str
    type: str
    major: int
    minor: int
    file_mode: int
    uid: int
    gid: int


class DeviceRule(FrozenSpecStruct, frozen=True):
    """An entry of `linux.resources.devices`. A missing type or number matches every device."""

    allow: bool
    access: str
    type: str = ""
    major: int | None = None
    minor: int | None = None


class NetDevice(SpecStruct):
    """A value of `linux.netDevices`: the interface's name in the container."""

    name: str


class CpuLimits(SpecStruct):
    """`linux.resources.cpu`. `quota` and `period` are in microseconds."""

    shares: int = 0
    quota: int = 0
    period: int = 0
    cpus: str = ""
    mems: str = ""
    realtime_runtime: int | None = None
    realtime_period: int | None = None


class MemoryLimits(SpecStruct):
    """`linux.resources.memory`, in bytes. `swap` is memory plus swap."""

    limit: int = 0
    swap: int = 0
    reservation: int | None = None
    kernel: int | None = None
    kernel_tcp: int | None = field(default=None, name="kernelTCP")
    swappiness: int | None = None
    disable_oom_killer: bool | None = field(default=None, name="disableOOMKiller")
    use_hierarchy: bool | None = None


class PidsLimit(SpecStruct):
    """`linux.resources.pids`. -1 means no limit."""

    limit: int


class HugepageLimit(SpecStruct):
    """An entry of `linux.resources.hugepageLimits`."""

    page_size: str
    limit: int


class ThrottleDevice(SpecStruct):
    """The rate limit of one block device, in bytes or operations per second."""

    major: int
    minor: int
    rate: int


class BlockIo(SpecStruct):
    """`linux.resources.blockIO`."""

    weight: int = 0
    read_bps: list[ThrottleDevice] = field(default=[], name="throttleReadBpsDevice")
    write_bps: list[ThrottleDevice] = field(default=[], name="throttleWriteBpsDevice")
    read_iops: list[ThrottleDevice] = field(default=[], name="throttleReadIOPSDevice")
    write_iops: list[ThrottleDevice] = field(default=[], name="throttleWriteIOPSDevice")


class LinuxResources(SpecStruct):
    """`linux.resources`: the cgroup settings."""

    devices: list[DeviceRule] = []
    cpu: CpuLimits | None = None
    memory: MemoryLimits | None = None
    hugepage_limits: list[HugepageLimit] = []
    unified: dict[str, str] = {}
    block_io: BlockIo | None = field(default=None, name="blockIO")
    pids: PidsLimit | None = None


class IntelRdt(SpecStruct):
    """`linux.intelRdt`: the resctrl group and its schemata."""

    clos_id: str = field(default="", name="closID")
    l3_cache_schema: str = ""
    mem_bw_schema: str = ""
    schemata: list[str] = []
    enable_monitoring: bool = False
    enable_cmt: bool = field(default=False, name="enableCMT")
    enable_mbm: bool = field(default=False, name="enableMBM")


class SeccompArgument(FrozenSpecStruct, frozen=True):
    """A comparison of the system call argument at `index`."""

    index: int
    op: str
    value: int
    value_two: int | None = None


class SeccompRule(FrozenSpecStruct, frozen=True):
    """An entry of `linux.seccomp.syscalls`."""

    names: Sequence[str]
    action: str
    args: Sequence[SeccompArgument] | None = None
    errno_ret: int | None = None


class Seccomp(FrozenSpecStruct, frozen=True):
    """`linux.seccomp`."""

    default_action: str
    architectures: Sequence[str] | None = None
    listener_path: str = ""
    listener_metadata: str = ""
    syscalls: Sequence[SeccompRule] | None = None
    default_errno_ret: int | None = None
    flags: Sequence[str] | None = None  # runc adds default flags only if this is absent


class MemoryPolicy(SpecStruct):
    """`linux.memoryPolicy`: the NUMA policy."""

    mode: str
    nodes: str = ""
    flags: list[str] = []


class Linux(SpecStruct):
    """`linux`: the platform-specific settings."""

    cgroups_path: str
    resources: LinuxResources
    namespaces: list[Namespace]
    uid_mappings: list[IdMapping] = []
    gid_mappings: list[IdMapping] = []
    seccomp: Seccomp | None = None
    masked_paths: list[str] | None = None
    readonly_paths: list[str] | None = None
    mount_label: str = ""
    devices: list[Device] | None = None
    net_devices: dict[str, NetDevice] = {}
    intel_rdt: IntelRdt | None = None
    rootfs_propagation: str = ""
    sysctl: dict[str, str] = {}
    memory_policy: MemoryPolicy | None = None


class Spec(SpecStruct):
    """The top level of `config.json`."""

    oci_version: str
    root: Root
    process: Process
    mounts: list[Mount]
    annotations: dict[str, str]
    linux: Linux
    hostname: str | None = None
    hooks: dict[HookStage, list[Hook]] = {}


def decode_spec(data: bytes) -> Spec:
    """Decode `data`, the content of a `config.json`."""
    return msgspec.json.decode(data, type=Spec)


def decode_process(data: bytes) -> Process:
    """Decode `data`, the JSON of a spec's `process`."""
    return msgspec.json.decode(data, type=Process)


def normalize_container_path(path: str) -> str:
    """Return the canonical form of `path` in a container. A relative path starts at the root."""
    return posixpath.normpath("/" + path.lstrip("/"))


def get_path_depth(path: str) -> int:
    """Return the number of components in the normalized `path`, which orders mounts."""
    return path.rstrip("/").count("/")
