"""The `[nri]` section."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from cri_shim.config.sections import ConfigSection


class NriValidatorConfig(ConfigSection, frozen=True):
    """The `[nri.validator]` section. The built-in validator runs if any key is set."""

    enabled: bool = False
    """Check the pod annotation required-plugins.noderesource.dev even if no other key is set."""
    reject_hooks: bool = False
    """Reject a container to which a plugin adds an OCI hook."""
    reject_namespaces: bool = False
    """Reject a container whose namespaces a plugin changes."""
    reject_sysctls: bool = False
    """Reject a container whose sysctls a plugin changes."""
    reject_default_seccomp: bool = False
    """Reject a container whose RuntimeDefault seccomp profile a plugin replaces."""
    reject_custom_seccomp: bool = False
    """Reject a container whose Localhost or pulled seccomp profile a plugin replaces."""
    reject_unconfined_seccomp: bool = False
    """Reject an unconfined container to which a plugin gives a seccomp profile."""
    required_plugins: tuple[str, ...] = ()
    """Reject every container while one of these plugins is absent. The index is optional."""
    tolerate_missing_annotation: str = ""
    """A pod annotation that, if true, waives the required plugins. Static pods need one."""

    @property
    def is_active(self) -> bool:
        return self != NriValidatorConfig()


class NriConfig(ConfigSection, frozen=True):
    """The `[nri]` section."""

    enabled: bool = True
    """Serve NRI plugins."""
    socket: Path = Path("/var/run/nri/nri.sock")
    """The socket that plugins connect to. If another program listens there, it is left alone."""
    plugin_dir: Path = Path("/opt/nri/plugins")
    """The directory of the plugins that the daemon launches at start, each named NN-NAME."""
    plugin_config_dir: Path = Path("/etc/nri/conf.d")
    """The directory of their configurations, each named NN-NAME.conf or NAME.conf."""
    registration_timeout: Annotated[float, Meta(gt=0, le=600)] = 5.0
    """Seconds in which a plugin must register after it connects."""
    request_timeout: Annotated[float, Meta(gt=0, le=600)] = 2.0
    """Seconds in which a plugin must answer each request."""
    validator: NriValidatorConfig = NriValidatorConfig()

    def __post_init__(self) -> None:
        if self.validator.is_active and not self.enabled:
            raise ValueError("`validator` is set, but `enabled` is false, so it would not run")
