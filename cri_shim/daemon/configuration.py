"""Loading the configuration, with the validation that needs packages above `config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cri_shim.config import loader
from cri_shim.config.settings import Config
from cri_shim.errors import InvalidRequest, StartupError, UnknownHandler
from cri_shim.oci import capabilities
from cri_shim.registry import platforms


def load_daemon_config(flags: Mapping[str, Any]) -> Config:
    """Return the configuration for the `flags` of `cri-shim serve`. Raises `StartupError`."""
    overrides = dict(flags)
    file = overrides.pop("config", None)
    config = loader.load_config(Path(file) if file else None, overrides, _validate_config)
    try:  # after all files, since a drop-in may define the handler
        config.get_handler("")
    except UnknownHandler as error:
        raise StartupError(f"`default_handler`: {error}") from error
    return config


def _validate_config(config: Config) -> None:
    capabilities.parse_capabilities(config.containers.capabilities, "`containers.capabilities`")
    for name, handler in config.handlers.items():
        try:
            platforms.get_handler_platform(handler.platform)
        except InvalidRequest as error:
            raise InvalidRequest(f"`handlers.{name}.platform`: {error}") from error
