"""Resolving the target of a request, and passing both to the admission controller."""

from typing import Any

from cri_shim.admission.controller import (
    AdmissionController,
    get_container_target,
    get_pod_target,
)
from cri_shim.audit.fields import RequestTarget
from cri_shim.pods.state import RuntimeState
from cri_shim.server.rpc_table import AdmissionCheck


class RequestAdmission:
    """Runs the admission checks that `RPC_TABLE` lists."""

    def __init__(self, state: RuntimeState, controller: AdmissionController) -> None:
        self._state = state
        self._controller = controller

    async def admit_request(self, rpc_name: str, check: AdmissionCheck, request: Any) -> None:
        """Raise PermissionDenied unless `check` allows `request`.

        An ID prefix in `request` is replaced by the full ID, so that the handler cannot resolve it
        to a different object than the one that was admitted.
        """
        match check:
            case AdmissionCheck.NODE:
                target = RequestTarget()
            case AdmissionCheck.POD | AdmissionCheck.READY_POD:
                pod = self._state.pods.get_by_id(request.pod_sandbox_id)
                pod.bind_log_context()
                request.pod_sandbox_id = pod.id
                if check is AdmissionCheck.READY_POD:
                    pod.require_ready()
                target = get_pod_target(pod)
            case _:
                container = self._state.containers.get_by_id(request.container_id)
                container.bind_log_context()
                request.container_id = container.id
                if check is AdmissionCheck.RUNNING_CONTAINER:
                    container.require_running()
                target = get_container_target(container)
                if check is AdmissionCheck.CONTAINER_MOUNTS:
                    await self._controller.admit_container_start(container.config, target)
                    return
        await self._controller.admit_request(rpc_name, request, target)
