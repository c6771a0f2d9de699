"""Tracking the current CNI configuration and its readiness."""

import time
from pathlib import Path

import structlog

from cri_shim.errors import NetworkFailed, NetworkNotReady
from cri_shim.network.cni import config_list
from cri_shim.network.cni.config_list import NetworkConfigList
from cri_shim.network.cni.plugins import PluginRunner
from cri_shim.util import thread_pool

log = structlog.get_logger()
_STATUS_INTERVAL_SECONDS = 5.0


class CniStatusMonitor:
    """Holds the configuration in `conf_dir`, and the reason why it cannot attach pods."""

    def __init__(self, conf_dir: Path, plugins: PluginRunner) -> None:
        self._conf_dir = conf_dir
        self._plugins = plugins
        self._next_status_time = 0.0
        self.config_list: NetworkConfigList | None = None  # as of the last `reload_config`
        self.not_ready_reason: str | None = "the CNI configuration has not been read yet"

    def load_config(self) -> NetworkConfigList:
        """Load the configuration and check that its plugins are installed. Blocking."""
        network_config = config_list.load_config_list(self._conf_dir)
        for plugin in network_config.plugins:
            self._plugins.find_plugin(plugin)
        return network_config

    async def reload_config(self) -> None:
        """Update `config_list` and `not_ready_reason` from the configuration directory."""
        try:
            network_config = await thread_pool.run_in_thread(self.load_config)
        except NetworkNotReady as error:
            self.config_list = None
            self._set_not_ready_reason(str(error))
            return
        if network_config != self.config_list:
            self.config_list = network_config
            self._next_status_time = 0
            log.info("CNI configuration loaded", network=network_config.name)
            if not network_config.supports_version("1.1.0"):
                self._set_not_ready_reason(None)
            elif self.not_ready_reason:
                self.not_ready_reason = (
                    f"the plugins of CNI network {network_config.name} have yet to answer STATUS"
                )

    async def poll_status(self, network_config: NetworkConfigList) -> None:
        """Run STATUS for `network_config`, unless it succeeded recently."""
        if time.monotonic() < self._next_status_time:
            return
        try:
            await self._plugins.check_status(network_config)
        except NetworkFailed as error:
            self._set_not_ready_reason(str(error))
        else:
            self._set_not_ready_reason(None)
            self._next_status_time = time.monotonic() + _STATUS_INTERVAL_SECONDS

    def _set_not_ready_reason(self, reason: str | None) -> None:
        if reason and reason != self.not_ready_reason:
            log.warning("the network is not ready", cause=reason)
        self.not_ready_reason = reason
