"""Sending events to the connected plugins, one event at a time for the whole node."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress

import structlog
from google.protobuf.message import Message

from cri_shim.api import cri_pb2 as cri
from cri_shim.api import nri_pb2 as nri
from cri_shim.errors import CriError, InvalidRequest, Unsupported
from cri_shim.nri import bundle_edits, resources, validator, views
from cri_shim.nri.connection import ConnectionClosed, StatusError
from cri_shim.nri.creation import ContainerCreation
from cri_shim.nri.errors import NriPluginFailed, NriRejected
from cri_shim.nri.merge import UpdateMerger
from cri_shim.nri.plugin import NriPlugin
from cri_shim.nri.tracking import AnnouncedObjects
from cri_shim.nri.updater import ChangeApplier, ContainerUpdater
from cri_shim.nri.view_cache import ViewCache
from cri_shim.oci.spec_resources import ResourceChange
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.pods.bundle import BundleSpec
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.util import tasks, thread_pool
from cri_shim.util.spans import record_span

log = structlog.get_logger()

type AdjustmentAdmitter = Callable[[Container, cri.ContainerConfig], Awaitable[None]]

_VALIDATE_METHOD = "ValidateContainerAdjustment"
_MAX_FAILURE_LABELS = 192


class EventDispatcher:
    """Sends events about the `announced` objects, and applies what the plugins return.

    Each method selects its recipients and queues for the lock without suspending in between, so a
    plugin's events are exactly those that follow its synchronization.
    """

    def __init__(
        self,
        active_config: ActiveConfig,
        announced: AnnouncedObjects,
        apply_change: ChangeApplier,
        admit_adjustment: AdjustmentAdmitter,
    ) -> None:
        self._active_config = active_config
        self._settings = active_config.config.nri
        self._announced = announced
        self._admit_adjustment = admit_adjustment
        self._lock = asyncio.Lock()
        self._unstarted_configs: dict[str, cri.ContainerConfig] = {}  # adjusted, by container id
        self.view_cache = ViewCache(announced)
        self.updater = ContainerUpdater(
            announced, self.view_cache, apply_change, self._settings.request_timeout
        )
        self.plugins: list[NriPlugin] = []
        """In the order in which they are called."""
        self.failure_counts: Counter[tuple[str, str]] = Counter()
        """By plugin and cause."""

    def list_subscribers(self, method: str) -> list[NriPlugin]:
        """Return the plugins that subscribe to the event `method`."""
        return [plugin for plugin in self.plugins if method in plugin.methods]

    async def add_plugin(self, plugin: NriPlugin) -> None:
        """Synchronize the configured `plugin`. It raises as `NriPlugin.call_method` does."""
        announced = self._announced
        pods = list(announced.pods.values())
        containers = list(filter(None, map(announced.get_live_container, announced.containers)))
        self.plugins = sorted([*self.plugins, plugin], key=lambda other: other.index)
        async with self._lock:
            await self._wait_for_transitions(containers)
            container_views = await self.view_cache.build_container_views(containers)
            pod_views = [self.view_cache.build_pod_view(pod) for pod in pods]
            await self.updater.apply_updates(
                await plugin.synchronize_state(pod_views, container_views)
            )

    def remove_plugin(self, plugin: NriPlugin) -> None:
        """Stop sending events to `plugin`."""
        self.plugins = [other for other in self.plugins if other is not plugin]
        if not self.plugins:
            self.view_cache.clear_views()

    async def send_check(self, method: str, pod: Pod, container: Container | None = None) -> None:
        """Send the event `method` about `pod` or `container`. The first error is raised."""
        if recipients := self.list_subscribers(method):
            async with self._lock_events():
                request = await self._build_request(pod, container)
                for plugin in recipients:
                    await self._call_plugin(plugin, method, request, nri.Empty)

    async def send_notification(
        self, method: str, pod: Pod, container: Container | None = None
    ) -> None:
        """Send the event `method` about `pod` or `container`. Errors are logged."""
        if not (recipients := self.list_subscribers(method)):
            return
        async with self._lock_events():
            request = await self._build_request(pod, container)
            if method in ("StopContainer", "RemoveContainer"):
                request.container.state = nri.CONTAINER_STOPPED  # even if it never started
            merger = UpdateMerger()
            for plugin in recipients:
                try:
                    response = await self._call_plugin(plugin, method, request, nri.UpdatesResponse)
                    if method == "StopContainer":
                        merger.add_updates(response.update, plugin.full_name)
                except CriError as error:
                    log.warning("an NRI event failed", error=str(error))
            await self.updater.apply_updates(merger.updates.values())

    async def check_pod_update(
        self, pod: Pod, update: cri.UpdatePodSandboxResourcesRequest
    ) -> None:
        """Send UpdatePodSandbox with the values in `update` for `pod`."""
        if recipients := self.list_subscribers("UpdatePodSandbox"):
            async with self._lock_events():
                request = nri.UpdatePodSandboxRequest(
                    pod=self.view_cache.build_pod_view(pod),
                    overhead_linux_resources=resources.convert_limits(update.overhead),
                    linux_resources=resources.convert_limits(update.resources),
                )
                for plugin in recipients:
                    await self._call_plugin(plugin, "UpdatePodSandbox", request, nri.Empty)

    async def adjust_container(self, container: Container, spec: BundleSpec) -> None:
        """Send CreateContainer for `container`, validate the result, and apply it to `spec`."""
        plugins = self.plugins
        recipients = self.list_subscribers("CreateContainer")
        validators = self.list_subscribers(_VALIDATE_METHOD)
        if not (recipients or validators or self._settings.validator.is_active):
            return
        async with self._lock_events():
            pod_view = self.view_cache.build_pod_view(container.pod)
            creation = ContainerCreation(pod_view, container, spec)
            for plugin in recipients:
                response = await self._call_plugin(
                    plugin, "CreateContainer", creation.get_request(), nri.CreateContainerResponse
                )
                creation.add_response(response, plugin.full_name)
            await self._validate_creation(creation, plugins, validators)
            await self.updater.apply_updates(creation.updates.updates.values())
        if creation.adjusting_plugins:
            await self._write_adjustment(container, spec, creation)
        elif self.plugins:
            self.view_cache.store_view(creation.static_view)

    async def check_container_start(self, container: Container) -> None:
        """Admit the adjustment of `container` again, and send StartContainer.

        A symlink may have replaced a mount's source since the creation.
        """
        if config := self._unstarted_configs.pop(container.id, None):
            await self._admit_adjustment(container, config)
        await self.send_check("StartContainer", container.pod, container)

    def discard_container(self, container_id: str) -> None:
        """Discard what is kept for `container_id`, which is being removed."""
        self._unstarted_configs.pop(container_id, None)
        self.view_cache.discard_view(container_id)

    async def adjust_update(self, container: Container, change: ResourceChange) -> None:
        """Send UpdateContainer for `container`, and lay the plugins' values over `change`."""
        if not (recipients := self.list_subscribers("UpdateContainer")):
            return
        async with self._lock_events():
            event = await self._build_request(container.pod, container)
            request = nri.UpdateContainerRequest(
                pod=event.pod,
                container=event.container,
                linux_resources=resources.convert_limits(change.limits),
            )
            merger = UpdateMerger()
            for plugin in recipients:
                response = await self._call_plugin(
                    plugin, "UpdateContainer", request, nri.UpdatesResponse
                )
                merger.add_updates(response.update, plugin.full_name)
                if own_update := merger.updates.get(container.id):
                    resources.overlay_resources(request.linux_resources, own_update.linux.resources)
            if own_update := merger.updates.pop(container.id, None):
                resources.overlay_change(change, own_update.linux.resources)
            await self.updater.apply_updates(merger.updates.values())

    @asynccontextmanager
    async def _lock_events(self) -> AsyncIterator[None]:
        with record_span("call NRI plugins"):
            async with self._lock:
                yield

    async def _wait_for_transitions(self, containers: Collection[Container]) -> None:
        """Let creations and starts whose events a new plugin has missed show in its state."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.request_timeout):
                for container in containers:
                    async with container.resources_lock:
                        pass

    async def _build_request(self, pod: Pod, container: Container | None) -> nri.EventRequest:
        request = nri.EventRequest(pod=self.view_cache.build_pod_view(pod))
        if container:
            (view,) = await self.view_cache.build_container_views([container])
            request.container.CopyFrom(view)
        return request

    async def _call_plugin[R: Message](
        self, plugin: NriPlugin, method: str, request: Message, response_type: type[R]
    ) -> R:
        """Return an empty response if `plugin` fails and its policy lets the request go on."""
        if not plugin.is_synchronized:  # Its synchronization failed while this event was queued.
            return response_type()
        try:
            return await plugin.send_event(method, request, response_type)
        except (StatusError, TimeoutError, ConnectionClosed) as error:
            self._handle_failure(plugin, error)
            message = f"the NRI plugin {plugin.full_name} failed {method}: {error}"
            is_required = plugin.failure_policy.fail_request or method == _VALIDATE_METHOD
            if is_required or isinstance(error, StatusError):
                raise NriPluginFailed(message) from error
            log.warning("continuing without an NRI plugin", error=message)
            return response_type()

    def _handle_failure(self, plugin: NriPlugin, error: Exception) -> None:
        cause = "error" if isinstance(error, StatusError) else "disconnected"
        if isinstance(error, TimeoutError):
            cause = "timeout"
            if not plugin.failure_policy.keep_connected:
                plugin.connection.close(str(error))
        labels = (plugin.full_name, cause)
        if labels not in self.failure_counts and len(self.failure_counts) >= _MAX_FAILURE_LABELS:
            labels = ("other", cause)
        self.failure_counts[labels] += 1

    async def _validate_creation(
        self,
        creation: ContainerCreation,
        plugins: Sequence[NriPlugin],
        validators: Sequence[NriPlugin],
    ) -> None:
        present = [plugin for plugin in plugins if plugin.is_synchronized and plugin.is_connected]
        if self._settings.validator.is_active:
            validator.validate_container(
                self._settings.validator,
                creation.original_request,
                creation.adjustments.claims,
                {name for plugin in present for name in (plugin.name, plugin.full_name)},
            )
        if validators:
            request = creation.build_validation_request()
            for plugin in present:
                request.plugins.add(name=plugin.name, index=plugin.index)
            await tasks.gather_all(self._call_validator(plugin, request) for plugin in validators)

    async def _call_validator(
        self, plugin: NriPlugin, request: nri.ValidateContainerAdjustmentRequest
    ) -> None:
        response = await self._call_plugin(
            plugin, _VALIDATE_METHOD, request, nri.ValidateContainerAdjustmentResponse
        )
        if response.reject:
            raise NriRejected(
                f"the NRI plugin {plugin.full_name} rejected the container:"
                f" {response.reason[:1000]}"
            )

    async def _write_adjustment(
        self, container: Container, spec: BundleSpec, creation: ContainerCreation
    ) -> None:
        try:
            config = await thread_pool.run_in_dedicated_thread(
                bundle_edits.write_adjustment,
                container,
                spec,
                creation.adjustments.adjustment,
                self._active_config.config.containers,
            )
        except (InvalidRequest, Unsupported) as error:
            names = ", ".join(creation.adjusting_plugins)
            raise NriPluginFailed(
                f"cannot apply the adjustment of the NRI plugin {names}: {error}"
            ) from error
        await self._admit_adjustment(container, config)
        self._unstarted_configs[container.id] = config
        self.view_cache.store_view(views.build_static_view(container, spec.draft.spec))
