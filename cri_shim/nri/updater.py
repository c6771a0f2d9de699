"""Applying the updates that plugins request for existing containers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

import structlog

from cri_shim.api import nri_pb2 as nri
from cri_shim.errors import CriError
from cri_shim.nri.resources import build_resource_change
from cri_shim.nri.tracking import AnnouncedObjects
from cri_shim.nri.view_cache import ViewCache
from cri_shim.oci.spec_resources import ResourceChange
from cri_shim.pods.container import Container
from cri_shim.util import tasks

log = structlog.get_logger()

type ChangeApplier = Callable[[Container, ResourceChange], Awaitable[None]]


class ContainerUpdater:
    """Updates `announced` containers with `apply_change`, and waits at most `timeout_seconds`."""

    def __init__(
        self,
        announced: AnnouncedObjects,
        view_cache: ViewCache,
        apply_change: ChangeApplier,
        timeout_seconds: float,
    ) -> None:
        self._announced = announced
        self._view_cache = view_cache
        self._apply_change = apply_change
        self._timeout_seconds = timeout_seconds

    async def apply_updates(
        self, updates: Iterable[nri.ContainerUpdate]
    ) -> list[nri.ContainerUpdate]:
        """Apply `updates`, and return those that failed. Unknown and stopped ids are skipped.

        An update that waits behind a hung start counts as failed, and is applied when that ends.
        """
        pending = [
            (update, tasks.start_background_task(self._apply_update(container, update)))
            for update in updates
            if (container := self._announced.get_live_container(update.container_id))
        ]
        if pending:
            await asyncio.wait([task for _, task in pending], timeout=self._timeout_seconds)
        return [
            update
            for update, task in pending
            if not (update.ignore_failure or (task.done() and task.result()))
        ]

    async def _apply_update(self, container: Container, update: nri.ContainerUpdate) -> bool:
        container.bind_log_context()
        try:
            change = build_resource_change(update.linux.resources)
            await self._apply_change(container, change)
        except (CriError, OSError) as error:
            log.warning("an NRI plugin's update failed", error=str(error))
            return False
        if change.extended:
            self._view_cache.discard_view(container.id)
        return True
