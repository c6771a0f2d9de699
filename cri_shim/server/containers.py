"""The RuntimeService's container RPCs."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from cri_shim.admission.controller import get_container_target, get_pod_target
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.log import AuditLog
from cri_shim.errors import Unsupported
from cri_shim.pods.checkpoint import checkpoint_container
from cri_shim.pods.container_lifecycle import ContainerLifecycle
from cri_shim.pods.events import EventPublisher
from cri_shim.pods.state import RuntimeState
from cri_shim.server import verbose_status
from cri_shim.server.rpc import batch_items
from cri_shim.snapshots.layer_store import LayerStore
from cri_shim.util.tasks import run_shielded, run_single_flight


class ContainerService:
    """Handlers that resolve the container of a request and call `lifecycle`."""

    def __init__(
        self,
        state: RuntimeState,
        lifecycle: ContainerLifecycle,
        events: EventPublisher,
        audit_log: AuditLog,
        layer_store: LayerStore,
    ) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self._events = events
        self._audit_log = audit_log
        self._layer_store = layer_store

    async def CreateContainer(
        self, request: cri.CreateContainerRequest
    ) -> cri.CreateContainerResponse:
        """Create the container `request.config` in the requested pod."""
        pod = self._state.pods.get_by_id(request.pod_sandbox_id)
        target = get_pod_target(pod)
        async with self._audit_log.record_container_creation(target, request.config) as result:
            container = await self._lifecycle.create_container(pod, request.config)
            result.container_id = container.id
        return cri.CreateContainerResponse(container_id=container.id)

    async def StartContainer(self, request: cri.StartContainerRequest) -> bytes:
        """Start the main process of `request.container_id`."""
        container = self._state.containers.get_by_id(request.container_id)
        await run_shielded(self._lifecycle.start_container(container))
        return b""

    async def StopContainer(self, request: cri.StopContainerRequest) -> bytes:
        """Stop `request.container_id`, if it exists, with `request.timeout` as grace period."""
        if container := self._state.containers.find_by_id(request.container_id):
            container.bind_log_context()
            await run_single_flight(self._lifecycle.stop_container, container, request.timeout)
        return b""

    async def RemoveContainer(self, request: cri.RemoveContainerRequest) -> bytes:
        """Remove `request.container_id`, if it exists."""
        if container := self._state.containers.find_by_id(request.container_id):
            container.bind_log_context()
            await run_single_flight(self._lifecycle.remove_container, container)
        return b""

    async def UpdateContainerResources(self, request: cri.UpdateContainerResourcesRequest) -> bytes:
        """Apply the values that are set in `request.linux`."""
        container = self._state.containers.get_by_id(request.container_id)
        if request.windows.ByteSize() and not request.HasField("linux"):
            raise Unsupported("Windows resources cannot be applied on a Linux node")
        await run_shielded(self._lifecycle.update_resources(container, request.linux))
        return b""

    async def CheckpointContainer(self, request: cri.CheckpointContainerRequest) -> bytes:
        """Write a checkpoint of `request.container_id` to `request.location`."""
        container = self._state.containers.get_by_id(request.container_id)
        target = get_container_target(container)

        async def run_audited_checkpoint() -> None:
            location = request.location
            async with self._audit_log.record_session("checkpoint", target, location=location):
                await checkpoint_container(container, location, request.timeout, self._lifecycle)

        await run_shielded(run_audited_checkpoint())
        return b""

    async def ReopenContainerLog(self, request: cri.ReopenContainerLogRequest) -> bytes:
        """Reopen the log file of `request.container_id`, after kubelet has rotated it."""
        container = self._state.containers.get_by_id(request.container_id)
        container.bind_log_context()
        await self._lifecycle.reopen_log(container)
        return b""

    async def ContainerStatus(self, request: cri.ContainerStatusRequest) -> bytes:
        """Return the cached status, with the config and spec if `request.verbose`."""
        container = self._state.containers.get_by_id(request.container_id)
        if not request.verbose:
            return container.status_response
        info = await verbose_status.build_container_info(container, self._layer_store)
        return (
            container.status_response + cri.ContainerStatusResponse(info=info).SerializeToString()
        )

    async def ListContainers(self, request: cri.ListContainersRequest) -> bytes:
        """Return the containers that match `request.filter`."""
        if not request.filter.ByteSize():
            return self._state.containers.list_cache.get_response()
        return b"".join(self._list_items(request.filter))

    async def StreamContainers(self, request: cri.StreamContainersRequest) -> AsyncIterator[bytes]:
        """Yield the containers that match `request.filter`, in batches."""
        for batch in batch_items(self._list_items(request.filter)):
            yield batch

    async def GetContainerEvents(self, request: cri.GetEventsRequest) -> AsyncIterator[bytes]:
        """Yield each later event of a pod or container."""
        async with aclosing(self._events.subscribe()) as events:
            async for event in events:
                yield event

    def _list_items(self, list_filter: cri.ContainerFilter) -> list[bytes]:
        containers = self._state.filter_containers(
            list_filter.id, list_filter.pod_sandbox_id, list_filter.label_selector
        )
        if not list_filter.HasField("state"):
            return [container.list_item for container in containers]
        state = list_filter.state.state
        return [container.list_item for container in containers if container.state == state]
