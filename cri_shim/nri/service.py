"""NRI's lifecycle hooks and listener. The rest of the package loads with the first plugin."""

import asyncio
import os
import socket
from collections.abc import Collection, Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, override

import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.linux.process import wait_readable
from cri_shim.nri.tracking import AnnouncedObjects
from cri_shim.oci.spec_resources import ResourceChange
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.pods.bundle import BundleSpec
from cri_shim.pods.container import Container
from cri_shim.pods.hooks import LifecycleHooks
from cri_shim.pods.pod import Pod
from cri_shim.util import tasks
lazy from cri_shim.nri import sessions
lazy from cri_shim.nri.dispatcher import AdjustmentAdmitter, EventDispatcher
lazy from cri_shim.nri.updater import ChangeApplier

log = structlog.get_logger()

_MAX_CONNECTIONS = 128


class NriService(LifecycleHooks):
    """Translates lifecycle transitions to NRI events.

    `apply_change` applies plugins' updates, and `admit_adjustment` checks adjusted containers.
    """

    def __init__(
        self,
        active_config: ActiveConfig,
        apply_change: ChangeApplier,
        admit_adjustment: AdjustmentAdmitter,
    ) -> None:
        self._active_config = active_config
        self._settings = active_config.config.nri
        self._apply_change = apply_change
        self._admit_adjustment = admit_adjustment
        self._announced = AnnouncedObjects()
        self._dispatcher: EventDispatcher | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._executables: list[Path] = []
        self.socket_error = ""
        """Why plugins cannot connect."""

    @property
    def failure_counts(self) -> Mapping[tuple[str, str], int]:
        """The number of failed calls, by plugin and cause."""
        return dict(self._dispatcher.failure_counts) if self._dispatcher else {}

    async def start(self, listener: socket.socket | None) -> None:
        """Launch the installed plugins and wait for them, and accept others on `listener`."""
        if self._settings.validator.is_active:
            self._get_dispatcher()
        if listener:
            self._start_task(tasks.retry_with_backoff(lambda: self._accept_plugins(listener)))
        self._executables = _list_executables(self._settings.plugin_dir)
        joined_events = {path: asyncio.Event() for path in self._executables}
        config = self._active_config.config
        for path, joined in joined_events.items():
            self._start_task(sessions.run_plugin(config, self._get_dispatcher(), path, joined))
        for joined in joined_events.values():
            await joined.wait()

    async def close(self) -> None:
        """Disconnect all plugins, and kill those that were launched."""
        await tasks.cancel_and_wait(*self._tasks)

    def list_plugins(self) -> list[dict[str, Any]]:
        """Return a description of each connected plugin, in the order in which they are called."""
        return [
            {
                "name": plugin.full_name,
                "events": plugin.methods,
                "launched": bool(plugin.launch),
                "failRequest": plugin.failure_policy.fail_request,
                "keepConnected": plugin.failure_policy.keep_connected,
            }
            for plugin in (self._dispatcher.plugins if self._dispatcher else ())
            if plugin.is_synchronized and plugin.is_connected
        ]

    def build_info(self) -> dict[str, Any]:
        """Return the `nri` document of the verbose Status."""
        return {
            "enabled": self._settings.enabled,
            "socket": str(self._settings.socket),
            "socketError": self.socket_error,
            "installedPlugins": [path.name for path in self._executables],
            "plugins": self.list_plugins(),
        }

    @override
    def needs_created_task(self) -> bool:
        return bool(self._dispatcher and self._dispatcher.list_subscribers("StartContainer"))

    @override
    async def on_state_recovered(
        self, pods: Collection[Pod], containers: Collection[Container]
    ) -> None:
        for pod in pods:
            self._announced.add_pod(pod)
        for container in containers:
            self._announced.containers[container.id] = container
            if container.state == cri.CONTAINER_EXITED:
                self._announced.mark_stopped(container.id)

    @override
    async def before_pod_start(self, pod: Pod) -> None:
        self._announced.add_pod(pod)
        if self._dispatcher:
            await self._dispatcher.send_check("RunPodSandbox", pod)

    @override
    async def before_pod_update(
        self, pod: Pod, request: cri.UpdatePodSandboxResourcesRequest
    ) -> None:
        if self._dispatcher:
            await self._dispatcher.check_pod_update(pod, request)

    @override
    async def on_pod_updated(self, pod: Pod) -> None:
        await self._send_notification("PostUpdatePodSandbox", pod)

    @override
    async def on_pod_stopping(self, pod: Pod) -> None:
        if self._announced.mark_stopped(pod.id):
            await self._send_notification("StopPodSandbox", pod)

    @override
    async def on_pod_removed(self, pod: Pod) -> None:
        if self._announced.remove_object(pod.id):
            await self._send_notification("RemovePodSandbox", pod)

    @override
    async def before_container_create(self, container: Container, spec: BundleSpec) -> None:
        self._announced.containers[container.id] = container
        if self._dispatcher:
            await self._dispatcher.adjust_container(container, spec)

    @override
    async def on_container_created(self, container: Container) -> None:
        await self._send_notification("PostCreateContainer", container.pod, container)

    @override
    async def before_container_start(self, container: Container) -> None:
        if self._dispatcher:
            await self._dispatcher.check_container_start(container)

    @override
    async def on_container_started(self, container: Container) -> None:
        await self._send_notification("PostStartContainer", container.pod, container)

    @override
    async def before_container_update(self, container: Container, change: ResourceChange) -> None:
        if self._dispatcher:
            await self._dispatcher.adjust_update(container, change)

    @override
    async def on_container_updated(self, container: Container) -> None:
        if self._dispatcher:
            self._dispatcher.view_cache.discard_view(container.id)
        await self._send_notification("PostUpdateContainer", container.pod, container)

    @override
    async def on_container_exited(self, container: Container) -> None:
        if self._announced.mark_stopped(container.id):
            await self._send_notification("StopContainer", container.pod, container)

    @override
    async def on_container_removing(self, container: Container) -> None:
        await self.on_container_exited(container)
        if self._announced.remove_object(container.id):
            await self._send_notification("RemoveContainer", container.pod, container)
        if self._dispatcher:
            self._dispatcher.discard_container(container.id)

    async def _send_notification(
        self, method: str, pod: Pod, container: Container | None = None
    ) -> None:
        if self._dispatcher:
            await self._dispatcher.send_notification(method, pod, container)

    def _get_dispatcher(self) -> EventDispatcher:
        self._dispatcher = self._dispatcher or EventDispatcher(
            self._active_config, self._announced, self._apply_change, self._admit_adjustment
        )
        return self._dispatcher

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = tasks.start_monitored_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept_plugins(self, listener: socket.socket) -> None:
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            if len(self._tasks) > _MAX_CONNECTIONS:
                log.warning("too many NRI connections", limit=_MAX_CONNECTIONS)
                connection.close()
            else:
                self._start_task(self._serve_connection(connection))

    async def _serve_connection(self, connection: socket.socket) -> None:
        """A probe of the socket sends nothing, so it must not load the package."""
        with connection, suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(self._settings.registration_timeout):
                await wait_readable(connection.fileno())
            if connection.recv(1, socket.MSG_PEEK):
                config = self._active_config.config
                dispatcher = self._get_dispatcher()
                owned_connection = socket.socket(fileno=connection.detach())
                await sessions.serve_plugin(config, dispatcher, owned_connection)


def _list_executables(directory: Path) -> list[Path]:
    try:
        paths = sorted(directory.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        log.warning("cannot list NRI plugins", directory=str(directory), error=error.strerror)
        return []
    return [path for path in paths if path.is_file() and os.access(path, os.X_OK)]
