"""The RuntimeService's exec, attach and port-forward RPCs."""

from cri_shim.admission.controller import get_container_target, get_pod_target
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.log import AuditLog
from cri_shim.pods.exec_attach import PodStreamingBackend
from cri_shim.pods.state import RuntimeState
from cri_shim.streaming.server import StreamingServer


class StreamService:
    """Handlers for ExecSync, and for the RPCs that return a URL of `streaming_server`."""

    def __init__(
        self,
        state: RuntimeState,
        streaming_backend: PodStreamingBackend,
        streaming_server: StreamingServer,
        audit_log: AuditLog,
    ) -> None:
        self._state = state
        self._streaming_backend = streaming_backend
        self._streaming_server = streaming_server
        self._audit_log = audit_log

    async def ExecSync(self, request: cri.ExecSyncRequest) -> cri.ExecSyncResponse:
        """Run `request.cmd` in the container, and return its output and exit code."""
        container = self._state.get_running_container(request.container_id)
        target = get_container_target(container)
        async with self._audit_log.record_exec_sync(target, request.cmd) as result:
            response = await self._streaming_backend.exec_sync(
                container, request.cmd, request.timeout
            )
            result.exit_code = response.exit_code
        return response

    async def Exec(self, request: cri.ExecRequest) -> cri.ExecResponse:
        """Return a single-use URL that runs `request.cmd` in the container."""
        return cri.ExecResponse(url=await self._create_container_url(request))

    async def Attach(self, request: cri.AttachRequest) -> cri.AttachResponse:
        """Return a single-use URL that attaches to `request.container_id`."""
        return cri.AttachResponse(url=await self._create_container_url(request))

    async def PortForward(self, request: cri.PortForwardRequest) -> cri.PortForwardResponse:
        """Return a single-use URL that forwards ports of `request.pod_sandbox_id`."""
        target = get_pod_target(self._state.get_ready_pod(request.pod_sandbox_id))
        return cri.PortForwardResponse(url=await self._streaming_server.create_url(request, target))

    async def _create_container_url(self, request: cri.ExecRequest | cri.AttachRequest) -> str:
        target = get_container_target(self._state.get_running_container(request.container_id))
        return await self._streaming_server.create_url(request, target)
