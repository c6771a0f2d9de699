"""The RuntimeService's stats and metrics RPCs."""

from collections.abc import AsyncIterator
from pathlib import Path

from cri_shim.api import cri_pb2 as cri
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.pods.state import RuntimeState
from cri_shim.server.rpc import batch_items
from cri_shim.stats import cri_stats
from cri_shim.stats.collector import ContainerSample, PodSample, StatsCollector

# kubelet requests metrics only behind a feature gate.
lazy from cri_shim.stats import cri_metrics, metric_descriptors


class StatsService:
    """Handlers that serialize the samples of `collector`.

    A response with one item has the same encoding in the single, list and stream RPCs.
    """

    def __init__(
        self,
        state: RuntimeState,
        active_config: ActiveConfig,
        collector: StatsCollector,
        images_directory: Path,
    ) -> None:
        self._state = state
        self._active_config = active_config
        self._collector = collector
        self._mountpoint = str(images_directory)

    async def ContainerStats(self, request: cri.ContainerStatsRequest) -> bytes:
        """Return the stats of `request.container_id`."""
        container = self._state.containers.get_by_id(request.container_id)
        return b"".join(
            await self._collector.collect_container_stats([container], self._serialize_container)
        )

    async def ListContainerStats(self, request: cri.ListContainerStatsRequest) -> bytes:
        """Return the stats of the running containers that match `request.filter`."""
        return b"".join(await self._collect_container_items(request.filter))

    async def StreamContainerStats(
        self, request: cri.StreamContainerStatsRequest
    ) -> AsyncIterator[bytes]:
        """Yield the result of ListContainerStats in batches."""
        for batch in batch_items(await self._collect_container_items(request.filter)):
            yield batch

    async def PodSandboxStats(self, request: cri.PodSandboxStatsRequest) -> bytes:
        """Return the stats of `request.pod_sandbox_id`, which must be ready."""
        pod = self._state.get_ready_pod(request.pod_sandbox_id)
        return b"".join(await self._collector.collect_pod_stats([pod], self._serialize_pod))

    async def ListPodSandboxStats(self, request: cri.ListPodSandboxStatsRequest) -> bytes:
        """Return the stats of the ready pods that match `request.filter`."""
        return b"".join(await self._collect_pod_items(request.filter))

    async def StreamPodSandboxStats(
        self, request: cri.StreamPodSandboxStatsRequest
    ) -> AsyncIterator[bytes]:
        """Yield the result of ListPodSandboxStats in batches."""
        for batch in batch_items(await self._collect_pod_items(request.filter)):
            yield batch

    async def ListMetricDescriptors(
        self, request: cri.ListMetricDescriptorsRequest
    ) -> cri.ListMetricDescriptorsResponse:
        """Return the name, help text and label keys of each metric."""
        return metric_descriptors.list_descriptors()

    async def ListPodSandboxMetrics(self, request: cri.ListPodSandboxMetricsRequest) -> bytes:
        """Return the metrics of all ready pods."""
        return b"".join(await self._collect_metric_items())

    async def StreamPodSandboxMetrics(
        self, request: cri.StreamPodSandboxMetricsRequest
    ) -> AsyncIterator[bytes]:
        """Yield the result of ListPodSandboxMetrics in batches."""
        for batch in batch_items(await self._collect_metric_items()):
            yield batch

    async def _collect_container_items(self, stats_filter: cri.ContainerStatsFilter) -> list[bytes]:
        containers = self._state.filter_containers(
            stats_filter.id, stats_filter.pod_sandbox_id, stats_filter.label_selector
        )
        items = await self._collector.collect_container_stats(
            (container for container in containers if container.is_running),
            lambda sample: sample.cgroup_sample and self._serialize_container(sample),
        )
        return [item for item in items if item]

    async def _collect_pod_items(self, stats_filter: cri.PodSandboxStatsFilter) -> list[bytes]:
        pods = self._state.pods.filter_entries(stats_filter.id, stats_filter.label_selector)
        return await self._collector.collect_pod_stats(pods, self._serialize_pod)

    async def _collect_metric_items(self) -> list[bytes]:
        renderer = cri_metrics.MetricsRenderer(
            self._active_config.cgroups, self._active_config.config.root, self._collector
        )
        pods = self._state.pods.published.values()
        return await self._collector.collect_pod_stats(pods, renderer.render_pod)

    def _serialize_container(self, sample: ContainerSample) -> bytes:
        response = cri.ContainerStatsResponse()
        cri_stats.fill_container_stats(response.stats, sample, self._mountpoint)
        return response.SerializeToString()

    def _serialize_pod(self, sample: PodSample) -> bytes:
        response = cri.PodSandboxStatsResponse()
        cri_stats.fill_pod_stats(response.stats, sample, self._mountpoint)
        return response.SerializeToString()
