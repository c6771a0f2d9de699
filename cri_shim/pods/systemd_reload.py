"""Restoring the `unified` cgroup settings that `systemctl daemon-reload` resets."""

import asyncio
from collections.abc import Mapping

from cri_shim.pods.container import Container
from cri_shim.util import tasks
lazy from cri_shim.cgroups import systemd


class UnifiedSettingsRestorer:
    """Watches for systemd reloads, and restores the settings of `containers` after each."""

    def __init__(self, containers: Mapping[str, Container]) -> None:
        self._containers = containers
        self._watcher: asyncio.Task[None] | None = None
        self._queued_ids: set[str] = set()

    def track_container(self, container: Container) -> None:
        """Restore the settings of `container` now, in case of a missed reload, and after each."""
        if not (container.pod.cgroups.is_systemd and container.resources.unified):
            return
        self._watcher = self._watcher or tasks.start_monitored_task(
            tasks.retry_with_backoff(self._watch_reloads)
        )
        if container.is_running and container.id not in self._queued_ids:
            self._queued_ids.add(container.id)
            tasks.start_background_task(self._restore_settings(container))

    async def _watch_reloads(self) -> None:
        async for _ in systemd.watch_reloads():
            for container in self._containers.values():
                self.track_container(container)

    async def _restore_settings(self, container: Container) -> None:
        container.bind_log_context()
        async with container.lock:
            self._queued_ids.remove(container.id)
            backend = container.backend
            if container.is_running and backend.capabilities.has_container_cgroups:
                await backend.restore_unified_resources(container.task, container.resources)
