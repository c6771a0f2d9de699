"""The `[containers]` section."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta, field

from cri_shim.config.sections import ConfigSection

MIN_WRITABLE_BYTES = 1 << 20
MIN_LOG_BYTES_PER_SECOND = 1 << 10

ByteLimit = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Rate = Annotated[int, Meta(ge=1)]
DirectoryName = Annotated[str, Meta(pattern=r"\A\w[\w.-]*\Z")]
UlimitValue = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
UlimitName = Literal[
    "cpu",
    "fsize",
    "data",
    "stack",
    "core",
    "rss",
    "nproc",
    "nofile",
    "memlock",
    "as",
    "locks",
    "sigpending",
    "msgqueue",
    "nice",
    "rtprio",
    "rttime",
]

ULIMIT_NAMES: tuple[str, ...] = get_args(UlimitName)
"""Each name's index is its RLIMIT_* number. The `resource` module has no name for `locks`."""


class Ulimit(ConfigSection, frozen=True):
    """The soft and the hard value of one resource limit. -1 is unlimited."""

    soft: UlimitValue
    hard: UlimitValue

    def __post_init__(self) -> None:
        validate_ulimit(self.soft, self.hard)


class BlockIOThrottle(ConfigSection, frozen=True):
    """I/O limits for a set of disks."""

    devices: Annotated[tuple[str, ...], Meta(min_length=1)]
    """Paths of whole disks, with shell wildcards, such as /dev/nvme?n1."""
    read_bps: Rate | None = None
    """Bytes read per second, from each of these disks."""
    write_bps: Rate | None = None
    """Bytes written per second, to each of these disks."""
    read_iops: Rate | None = None
    """Reads per second, from each of these disks."""
    write_iops: Rate | None = None
    """Writes per second, to each of these disks."""


class BlockIOClass(ConfigSection, frozen=True):
    """A block I/O class: a weight and throttles."""

    weight: Annotated[int, Meta(ge=10, le=1000)] | None = None
    """The share of a contended disk, from 10 to 1000. It needs the BFQ scheduler or io.cost."""
    throttles: tuple[BlockIOThrottle, ...] = ()
    """Upper limits. Where two name the same disk, the later one wins."""


class RdtClass(ConfigSection, frozen=True):
    """An Intel RDT class: cache and memory bandwidth allocations."""

    l3_cache: Annotated[str, Meta(pattern=r"\A(L3(CODE|DATA)?:[0-9a-fA-F=;]+\n?)*\Z")] = ""
    """The class's part of the last-level cache, as a resctrl line such as L3:0=ff;1=ff."""
    memory_bandwidth: Annotated[str, Meta(pattern=r"\A(MB:[0-9=;]+)?\Z")] = ""
    """The class's memory bandwidth, as a resctrl line such as MB:0=50;1=50."""


class ContainersConfig(ConfigSection, frozen=True):
    """The defaults and resource classes of containers."""

    open_files: Annotated[int, Meta(ge=64)] = 65536
    """Every container's soft limit on open files."""
    max_open_files: Annotated[int, Meta(ge=64)] = 1048576
    """Every container's hard limit on open files."""
    ulimits: dict[UlimitName, UlimitValue | Ulimit] = field(default_factory=dict)
    """Default resource limits by name, such as `memlock = -1` for unlimited, or
    `core = { soft = 0, hard = -1 }`. `nofile` overrides the two keys above."""
    max_writable_bytes: ByteLimit = 0
    """The disk quota of a container's writable layer and its image's volumes. 0 means no limit."""
    log_bytes_per_second: ByteLimit = 0
    """The rate above which a container's writes to its log are slowed. 0 means no limit."""
    capabilities: tuple[str, ...] = (
        "AUDIT_WRITE",
        "CHOWN",
        "DAC_OVERRIDE",
        "FOWNER",
        "FSETID",
        "KILL",
        "MKNOD",
        "NET_BIND_SERVICE",
        "NET_RAW",
        "SETFCAP",
        "SETGID",
        "SETPCAP",
        "SETUID",
        "SYS_CHROOT",
    )
    """The capabilities of a container before its security context adds or drops any."""
    devices_owned_by_user: bool = False
    """Give a requested device to the container's user and group, instead of the host's owner."""
    pass_annotations: tuple[str, ...] = ()
    """Pod and container annotations to show to the OCI runtime and hooks, with shell wildcards."""
    cdi_dirs: tuple[Path, ...] = (Path("/etc/cdi"), Path("/var/run/cdi"))
    """CDI spec directories. A device in a later directory overrides one of the same name."""
    hooks_dirs: tuple[Path, ...] = (Path("/etc/cri-shim/hooks.d"),)
    """OCI hook directories. A file in a later directory overrides one of the same name."""
    blockio_classes: dict[str, BlockIOClass] = field(default_factory=dict)
    """Block I/O classes by name, for pods to choose with an annotation."""
    rdt_classes: dict[DirectoryName, RdtClass] = field(default_factory=dict)
    """Cache and memory bandwidth classes by name, for pods to choose with an annotation."""

    def __post_init__(self) -> None:
        for key, value, minimum in (
            ("max_writable_bytes", self.max_writable_bytes, MIN_WRITABLE_BYTES),
            ("log_bytes_per_second", self.log_bytes_per_second, MIN_LOG_BYTES_PER_SECOND),
        ):
            if 0 < value < minimum:
                raise ValueError(f"`{key}` is {value}; expected 0, or at least {minimum}")


def validate_ulimit(soft: int, hard: int) -> None:
    """Raise `ValueError` unless `soft` is at most `hard`, where -1 is unlimited."""
    if min(soft, hard) < -1:
        raise ValueError(f"soft is {soft} and hard is {hard}; expected -1 or more for each")
    if hard != -1 and not 0 <= soft <= hard:
        raise ValueError(f"soft {soft} exceeds hard {hard}")
