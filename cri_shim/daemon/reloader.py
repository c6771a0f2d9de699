"""Applying a changed configuration to the running daemon, on SIGHUP."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

import structlog

from cri_shim.config import reload
from cri_shim.config.settings import Config
from cri_shim.daemon import configuration, log_output
from cri_shim.daemon.sd_notify import SystemdNotifier
from cri_shim.errors import CriError, StartupError
from cri_shim.oci.builder import SpecBuilder
from cri_shim.pods import pod_limits
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.runtime.handlers import HandlerRegistry
from cri_shim.util import thread_pool

log = structlog.get_logger()


class ConfigReloader:
    """Reloads the configuration for `flags` into `active_config`.

    `reconfigure` passes it to the daemon's other components, and must not raise.
    """

    def __init__(
        self,
        active_config: ActiveConfig,
        flags: Mapping[str, Any],
        reconfigure: Callable[[Config], None],
    ) -> None:
        self._active_config = active_config
        self._flags = flags
        self._reconfigure = reconfigure
        self.is_last_reload_successful = True

    async def handle_reload_requests(
        self, reload_requested: asyncio.Event, notifier: SystemdNotifier
    ) -> None:
        """Reload each time that `reload_requested` is set, and report the result to `notifier`."""
        while await reload_requested.wait():
            reload_requested.clear()
            notifier.send_state("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                await self._apply_config(
                    await thread_pool.run_in_thread(configuration.load_daemon_config, self._flags)
                )
            except Exception as error:
                self.is_last_reload_successful = False
                log.error(
                    "reload failed; the old configuration stays",
                    error=str(error),
                    exc_info=not isinstance(error, StartupError | CriError),
                )
                notifier.send_state(
                    "READY=1", f"STATUS=Serving with the old configuration: {error}"
                )
            else:
                self.is_last_reload_successful = True
                notifier.send_state("READY=1", "STATUS=Serving")

    async def _apply_config(self, requested_config: Config) -> None:
        active_config = self._active_config
        config = reload.apply_reloadable_keys(active_config.config, requested_config)
        changed_keys = reload.list_changed_keys(config, active_config.config)
        pending_keys = reload.list_changed_keys(config, requested_config)
        handlers = HandlerRegistry(config, config.state)
        spec_builder = SpecBuilder(config, active_config.cgroups, active_config.read_pulled_profile)
        await handlers.load_handlers()
        await pod_limits.check_node_support(config)
        # Nothing below fails or waits, so a request sees all of the change or none of it.
        active_config.config = config
        active_config.handlers = handlers
        active_config.spec_builder = spec_builder
        self._reconfigure(config)
        log_output.configure_logging(config.log_level)
        if pending_keys:
            log.warning("these keys change only at a restart", keys=pending_keys)
        log.info("configuration reloaded", changed=changed_keys)
