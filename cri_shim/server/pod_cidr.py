"""UpdateRuntimeConfig, with which kubelet reports the node's pod CIDRs."""

import asyncio

import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.network.port_mappings import is_kubelet_pod
from cri_shim.network.provider import NetworkProvider
from cri_shim.pods.pod import Pod
from cri_shim.pods.pod_lifecycle import PodLifecycle
from cri_shim.pods.state import RuntimeState
from cri_shim.util.tasks import run_shielded, start_monitored_task

log = structlog.get_logger()

_POLL_INTERVAL_SECONDS = 0.1


class PodCidrService:
    """Passes the pod CIDRs to `network`, and has kubelet replace the pods outside them."""

    def __init__(
        self, state: RuntimeState, lifecycle: PodLifecycle, network: NetworkProvider
    ) -> None:
        self._pods = state.pods
        self._lifecycle = lifecycle
        self._network = network

    async def UpdateRuntimeConfig(self, request: cri.UpdateRuntimeConfigRequest) -> bytes:
        """Apply the comma-separated `pod_cidr` of `request`."""
        await run_shielded(self._apply_cidrs(request.runtime_config.network_config.pod_cidr))
        return b""

    async def _apply_cidrs(self, pod_cidr: str) -> None:
        for pod_id in await self._network.set_pod_cidrs(pod_cidr.split(",")):
            if (pod := self._pods.entries.get(pod_id)) and is_kubelet_pod(pod.config):
                if pod.is_complete:
                    await self._mark_not_ready(pod)
                else:
                    start_monitored_task(self._mark_after_creation(pod))

    async def _mark_after_creation(self, pod: Pod) -> None:
        while pod.id in self._pods.entries and not pod.is_complete:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        await self._mark_not_ready(pod)

    async def _mark_not_ready(self, pod: Pod) -> None:
        if pod.record.phase == "ready":
            log.warning(
                "the pod's address is outside the pod CIDR, so kubelet will replace its sandbox",
                pod=pod.id,
                addresses=pod.record.addresses,
            )
            await self._lifecycle.mark_not_ready(pod)
