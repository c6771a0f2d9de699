"""The RuntimeService's pod sandbox RPCs."""

from collections.abc import AsyncIterator

from cri_shim.api import cri_pb2 as cri
from cri_shim.pods.events import EventPublisher
from cri_shim.pods.pod_lifecycle import PodLifecycle
from cri_shim.pods.state import RuntimeState
from cri_shim.server import verbose_status
from cri_shim.server.rpc import batch_items
from cri_shim.util.tasks import run_shielded, run_single_flight


class PodService:
    """Handlers that resolve the pod of a request and call `lifecycle`."""

    def __init__(
        self, state: RuntimeState, lifecycle: PodLifecycle, events: EventPublisher
    ) -> None:
        self._pods = state.pods
        self._lifecycle = lifecycle
        self._events = events

    async def RunPodSandbox(self, request: cri.RunPodSandboxRequest) -> cri.RunPodSandboxResponse:
        """Create the pod `request.config` on `request.runtime_handler`."""
        pod = await self._lifecycle.run_pod(request.config, request.runtime_handler)
        return cri.RunPodSandboxResponse(pod_sandbox_id=pod.id)

    async def StopPodSandbox(self, request: cri.StopPodSandboxRequest) -> bytes:
        """Stop `request.pod_sandbox_id`, if it exists."""
        if pod := self._pods.find_by_id(request.pod_sandbox_id):
            pod.bind_log_context()
            await run_single_flight(self._lifecycle.stop_pod, pod)
        return b""

    async def RemovePodSandbox(self, request: cri.RemovePodSandboxRequest) -> bytes:
        """Remove `request.pod_sandbox_id` and its containers, if it exists."""
        if pod := self._pods.find_by_id(request.pod_sandbox_id):
            pod.bind_log_context()
            await run_single_flight(self._lifecycle.remove_pod, pod)
        return b""

    async def UpdatePodSandboxResources(
        self, request: cri.UpdatePodSandboxResourcesRequest
    ) -> bytes:
        """Store `request.resources` and `request.overhead` in the pod's config."""
        pod = self._pods.get_by_id(request.pod_sandbox_id)
        pod.bind_log_context()
        await run_shielded(self._lifecycle.update_resources(pod, request))
        return b""

    async def PodSandboxStatus(
        self, request: cri.PodSandboxStatusRequest
    ) -> cri.PodSandboxStatusResponse:
        """Return the status of `request.pod_sandbox_id` and of its containers."""
        pod = self._pods.get_by_id(request.pod_sandbox_id)
        return cri.PodSandboxStatusResponse(
            info=await verbose_status.build_pod_info(pod) if request.verbose else None,
            status=pod.build_status(),
            containers_statuses=pod.list_container_statuses(),
            timestamp=self._events.generate_timestamp(),
        )

    async def ListPodSandbox(self, request: cri.ListPodSandboxRequest) -> bytes:
        """Return the pods that match `request.filter`."""
        if not request.filter.ByteSize():
            return self._pods.list_cache.get_response()
        return b"".join(self._list_items(request.filter))

    async def StreamPodSandboxes(
        self, request: cri.StreamPodSandboxesRequest
    ) -> AsyncIterator[bytes]:
        """Yield the pods that match `request.filter`, in batches."""
        for batch in batch_items(self._list_items(request.filter)):
            yield batch

    def _list_items(self, list_filter: cri.PodSandboxFilter) -> list[bytes]:
        pods = self._pods.filter_entries(list_filter.id, list_filter.label_selector)
        state = list_filter.state.state if list_filter.HasField("state") else None
        return [pod.list_item for pod in pods if state is None or pod.state == state]
