"""The `[admission]` section."""

import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from cri_shim.config.sections import ConfigSection

DenyRule = Literal[
    "exec",
    "exec-sync",
    "attach",
    "port-forward",
    "checkpoint",
    "privileged",
    "host-network",
    "host-pid",
    "host-ipc",
    "host-cgroup",
    "writable-cgroups",
    "debug-containers",
]
AdmittedRpc = Literal[
    "RunPodSandbox",
    "CreateContainer",
    "UpdateContainerResources",
    "PullImage",
    "PullSecurityProfile",
    "Exec",
    "ExecSync",
    "Attach",
    "PortForward",
    "CheckpointContainer",
    "CheckpointPod",
    "RestorePod",
]

_REGISTRY_PATTERN = r"([A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(:[0-9]+)?(/[a-z0-9._-]+)*"


def _require_absolute(key: str, *paths: Path | None) -> None:
    for path in paths:
        if path and not path.is_absolute():
            raise ValueError(f"`{key}` needs an absolute path, not {str(path)!r}")


class AdmissionPluginConfig(ConfigSection, frozen=True):
    """One `[[admission.plugins]]` table."""

    command: tuple[str, ...] = ()
    """An executable and its arguments, run once for each request."""
    socket: Path | None = None
    """The unix socket of a gRPC service, instead of a command."""
    name: str = ""
    """Its name in errors and the audit log. Empty means its command or socket."""
    rpcs: Annotated[tuple[AdmittedRpc, ...], Meta(min_length=1)] | None = None
    """The RPCs that it is called for. Unset means all of them."""
    timeout: Annotated[float, Meta(gt=0, le=600)] = 5.0
    """Seconds to wait for its response, after which the request is denied."""

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.socket):
            raise ValueError("a plugin needs exactly one of `command` and `socket`")
        _require_absolute("socket", self.socket)

    @property
    def display_name(self) -> str:
        """The name in errors. A pod's owner sees it, so it omits arguments other than paths."""
        arguments = [
            *self.command[:1],
            *(argument for argument in self.command[1:] if argument.startswith("/")),
        ]
        return self.name or " ".join(arguments) or str(self.socket)


class AuditConfig(ConfigSection, frozen=True):
    """The `[admission.audit]` section."""

    enabled: bool = True
    """Whether sessions and denials are recorded."""
    arguments: bool = False
    """Record commands' arguments, which may hold secrets. Otherwise only their count is kept."""
    path: Path | None = None
    """The audit log. Unset means audit.log in the root directory."""
    max_bytes: Annotated[int, Meta(ge=0)] = 16 << 20
    """The size at which the log is rotated. 0 leaves rotation to logrotate."""
    keep: Annotated[int, Meta(ge=1, le=1000)] = 4
    """How many rotated logs are kept."""
    repeat_interval: Annotated[float, Meta(gt=0, le=86400)] = 600.0
    """Seconds between the records that count a probe's repeats."""

    def __post_init__(self) -> None:
        _require_absolute("path", self.path)


class AdmissionConfig(ConfigSection, frozen=True):
    """The rules, the plugins and the audit log."""

    deny: tuple[DenyRule, ...] = ()
    """The operations that are denied on this node."""
    allowed_host_paths: tuple[Path, ...] | None = None
    """The directories, files and devices allowed besides a pod's own volumes. Unset allows all."""
    allowed_registries: tuple[str, ...] | None = None
    """The allowed image registries, such as quay.io or docker.io/library. Unset allows all."""
    exempt_namespaces: tuple[str, ...] = ()
    """Kubernetes namespaces that are exempt from the three keys above, but not from plugins."""
    plugins: tuple[AdmissionPluginConfig, ...] = ()
    """Commands and services that are called, in order, for requests that the rules allow."""
    audit: AuditConfig = AuditConfig()

    def __post_init__(self) -> None:
        _require_absolute("allowed_host_paths", *self.allowed_host_paths or ())
        for entry in self.allowed_registries or ():
            if not re.fullmatch(_REGISTRY_PATTERN, entry):
                raise ValueError(
                    f"`allowed_registries` has {entry!r}: expected HOST[/PATH], "
                    "such as quay.io or docker.io/library, with no scheme, tag or wildcard"
                )
        if "" in self.exempt_namespaces:
            raise ValueError("`exempt_namespaces` has an empty name")
