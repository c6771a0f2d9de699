"""The whole configuration. The flags of `cri-shim serve` are top-level keys."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from cri_shim.config.admission import AdmissionConfig
from cri_shim.config.bridge import BridgeConfig
from cri_shim.config.containers import ContainersConfig
from cri_shim.config.nri import NriConfig
from cri_shim.config.pull import PullConfig
from cri_shim.config.sections import (
    ConfigSection,
    MetricsConfig,
    PodsConfig,
    StatsConfig,
    StreamingConfig,
    TracingConfig,
)
from cri_shim.errors import UnknownHandler

Executable = Annotated[str, Meta(min_length=1)]

# Global options of an OCI runtime that the daemon sets, or that contradict its cgroup driver.
_RESERVED_OPTIONS = frozenset({"root", "log", "log-format", "systemd-cgroup", "cgroup-manager"})


class HandlerConfig(ConfigSection, frozen=True):
    """One `[handlers.NAME]` table."""

    runtime: Executable
    """The OCI runtime's name on PATH, or its path."""
    platform: str = ""
    """The platform that this handler pulls, such as linux/386. Empty means the node's."""
    arguments: tuple[str, ...] = ()
    """Global options that the runtime gets before each command, such as `--platform=kvm`."""
    privileged_without_host_devices: bool = False
    """Give a privileged container only the devices that it requests, and not all of the node's."""

    def __post_init__(self) -> None:
        for argument in self.arguments:
            if "\0" in argument:
                raise ValueError(f"`arguments` has {argument!r}, which contains a NUL character")
            name = argument.lstrip("-").partition("=")[0]
            if argument.startswith("-") and name in _RESERVED_OPTIONS:
                raise ValueError(f"`arguments` has {argument!r}, an option that cri-shim controls")


class Config(ConfigSection, frozen=True):
    """The top-level keys and all sections."""

    socket: Path = Path("/run/cri-shim/cri-shim.sock")
    """The Unix socket that serves the CRI."""
    root: Path = Path("/var/lib/cri-shim")
    """The directory of images, writable layers and the database."""
    state: Path = Path("/run/cri-shim")
    """The directory of state that ends at a reboot: namespaces and the keeper's socket."""
    runtime: Executable = "runc"
    """The default handler's OCI runtime: a name on PATH, or a path."""
    default_handler: str = ""
    """The name in `handlers` for pods without a RuntimeClass. If set, `runtime` is not used."""
    runtime_name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*\Z")] = "cri-shim"
    """The name that Version and NRI report, for tools that accept only containerd. kubelet prefixes
    container IDs with it, so change it on a drained node."""
    cgroup_driver: Literal["auto", "systemd", "cgroupfs"] = "auto"
    """The cgroup driver. auto means systemd if it is running, and otherwise cgroupfs."""
    network: Literal["cni", "bridge"] = "cni"
    """Standard CNI plugins, or the built-in bridge."""
    cni_conf_dir: Path = Path("/etc/cni/net.d")
    """The directory of CNI configurations. The first by name is used."""
    cni_bin_dir: tuple[Path, ...] = (Path("/opt/cni/bin"), Path("/usr/lib/cni"))
    """The directories that are searched for CNI plugins, in order."""
    cni_timeout: Annotated[float, Meta(gt=0)] = 90
    """Seconds after which a CNI plugin that has not finished is killed."""
    hosts_dir: Path = Path("/etc/cri-shim/certs.d")
    """Directories of registry mirrors and certificates, as HOST/hosts.toml, separated by colons."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level that is logged."""

    pull: PullConfig = PullConfig()
    pods: PodsConfig = PodsConfig()
    bridge: BridgeConfig = BridgeConfig()
    containers: ContainersConfig = ContainersConfig()
    stats: StatsConfig = StatsConfig()
    streaming: StreamingConfig = StreamingConfig()
    admission: AdmissionConfig = AdmissionConfig()
    nri: NriConfig = NriConfig()
    metrics: MetricsConfig = MetricsConfig()
    tracing: TracingConfig = TracingConfig()
    handlers: dict[str, HandlerConfig] = field(default_factory=dict)
    """One table for each handler that a RuntimeClass may name."""

    def get_handler(self, name: str) -> HandlerConfig:
        """Return the handler `name`, or the default one for "". Raises `UnknownHandler`."""
        name = name or self.default_handler
        if not name:
            return HandlerConfig(runtime=self.runtime)
        if name not in self.handlers:
            known = ", ".join(self.handlers) or "none"
            raise UnknownHandler(f"unknown runtime handler {name!r} (configured: {known})")
        return self.handlers[name]
