"""The OCI runtime behind each RuntimeClass handler."""

import asyncio
import os
from pathlib import Path
from typing import NamedTuple

import structlog

from cri_shim.config.settings import Config, HandlerConfig
from cri_shim.errors import Unsupported
from cri_shim.linux.process import find_executable
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.runtime.features import check_arguments, probe_features

log = structlog.get_logger()


class RuntimeHandler(NamedTuple):
    """A handler whose runtime was found and probed."""

    runtime_path: str
    features: RuntimeFeatures
    settings: HandlerConfig


class HandlerRegistry:
    """Resolves the handlers of `config`. Probes create their files in `temporary_directory`."""

    def __init__(self, config: Config, temporary_directory: Path) -> None:
        self._config = config
        self._temporary_directory = temporary_directory
        self._probe_lock = asyncio.Lock()  # Two probes of one runtime would share a directory.
        self._features_by_path: dict[str, RuntimeFeatures] = {}
        self.available: dict[str, RuntimeHandler] = {}
        """The working handlers by name. The default handler's name is empty."""

    async def load_handlers(self) -> None:
        """Probe all handlers. Raise Unsupported if the default one fails; log any other failure."""
        await self.get_handler("")
        for name in self._config.handlers:
            try:
                await self.get_handler(name)
            except Unsupported as error:
                log.warning("a runtime handler does not work", handler=name, error=str(error))

    async def get_handler(self, name: str) -> RuntimeHandler:
        """Return the handler `name`, resolving it again if it failed or its runtime is gone."""
        if name not in self.available or not os.access(self.available[name].runtime_path, os.X_OK):
            settings = self._config.get_handler(name)
            path = find_runtime_path(settings.runtime)
            features = await self.get_features(path)
            if settings.arguments:
                await check_arguments(path, settings.arguments)
            self.available[name] = RuntimeHandler(path, features, settings)
        return self.available[name]

    async def get_features(self, runtime_path: str) -> RuntimeFeatures:
        """Return the features of `runtime_path`, which is probed on first use."""
        if runtime_path not in self._features_by_path:
            async with self._probe_lock:
                features = await probe_features(runtime_path, self._temporary_directory)
                self._features_by_path[runtime_path] = features
        return self._features_by_path[runtime_path]


def find_runtime_path(runtime: str) -> str:
    """Return the absolute path of the executable `runtime`, or raise Unsupported."""
    if path := find_executable(runtime):
        return os.path.abspath(path)
    raise Unsupported(
        f"the OCI runtime {runtime!r} is not installed: install runc or crun, or give its path as "
        "`runtime`"
    )
