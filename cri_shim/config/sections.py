"""The base class of all sections, and [pods], [stats], [streaming], [metrics], [tracing]."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta


class ConfigSection(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of the TOML file. A key's documentation is the docstring below its field."""


class PodsConfig(ConfigSection, frozen=True):
    """The `[pods]` section."""

    always_pause: bool = False
    """Give every pod a pause process, for tools that need one. Otherwise only a pod with a shared
    PID namespace or a gVisor runtime has one."""
    volatile: bool = False
    """Make fsync do nothing in a container's writable layer. After any write error on the
    filesystem of `root`, even another program's, every fsync in a running container then fails."""
    restore_checkpoints: bool = False
    """Allow RestorePod, and let CreateContainer take the path of a checkpoint as its image. A
    checkpoint decides the credentials of its processes, so turn this on only where every
    checkpoint is trusted."""
    runtime_timeout: Annotated[float, Meta(gt=0)] = 100
    """Seconds after which a run of the OCI runtime counts as hung, and is killed."""


class StatsConfig(ConfigSection, frozen=True):
    """The `[stats]` section."""

    cadvisor: bool = True
    """Answer kubelet's cAdvisor and node agents as containerd would, also at
    /run/containerd/containerd.sock if that is free. Otherwise kubelet's metrics lack pod labels."""
    disk_interval: Annotated[float, Meta(gt=0)] = 5
    """Seconds for which a writable layer's measured size is cached."""
    disk_budget: Annotated[float, Meta(gt=0, le=1)] = 0.05
    """The fraction of one CPU that measuring writable layers may use."""


class StreamingConfig(ConfigSection, frozen=True):
    """The `[streaming]` section."""

    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    """The loopback port for exec, attach and port-forward. 0 picks a free one."""
    idle_timeout: Annotated[float, Meta(gt=0)] = 4 * 3600.0
    """Seconds after which a connection without any traffic, pings included, is closed."""


class MetricsConfig(ConfigSection, frozen=True):
    """The `[metrics]` section."""

    address: str = ""
    """The address that serves /metrics, such as 127.0.0.1:9797. Empty disables metrics."""

    def __post_init__(self) -> None:
        if self.address:
            split_host_port(self.address)


class TracingConfig(ConfigSection, frozen=True):
    """The `[tracing]` section."""

    endpoint: str = ""
    """An OTLP gRPC collector, such as http://127.0.0.1:4317. Empty means no traces."""
    sample_rate: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """The sampled fraction of RPCs without a trace context. Others follow their caller."""

    def __post_init__(self) -> None:
        if self.endpoint and not re.match(r"https?://[^/]", self.endpoint):
            raise ValueError("`endpoint` must begin with http://, or with https:// for TLS")
        if "@" in self.endpoint:  # the exporter would parse them as the host name, and log it
            raise ValueError("`endpoint` cannot hold credentials: use OTEL_EXPORTER_OTLP_HEADERS")


def split_host_port(address: str) -> tuple[str, int]:
    """Return the host and the port of `address`. Raises `ValueError` unless it is HOST:PORT."""
    match = re.fullmatch(r"(\[[^]]+]|[^:/\s]*):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError(f"`address` must be HOST:PORT, such as 127.0.0.1:9797, not {address!r}")
    return match[1].strip("[]"), int(match[2])
