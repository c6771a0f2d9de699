"""The daemon's log line for an OOM kill that a container's main process survives.

The kernel's node-wide counter is polled, and the containers' counters are read only after it has
changed. So a container's start costs nothing, and no container needs a descriptor.
"""

import asyncio
from collections.abc import Collection, Iterable
from typing import override

import structlog

from cri_shim.cgroups.oom_counter import read_oom_kill_count
from cri_shim.pods.container import Container
from cri_shim.pods.hooks import LifecycleHooks
from cri_shim.pods.pod import Pod
from cri_shim.pods.state import RuntimeState
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()

_NODE_COUNTER_PATH = "/proc/vmstat"
_POLL_INTERVAL_SECONDS = 1


class OomKillLogging(LifecycleHooks):
    """Logs the OOM kills in the containers of `state` that no `OOMKilled` exit reports."""

    def __init__(self, state: RuntimeState) -> None:
        self._state = state
        self._logged_counts: dict[str, int] = {}  # by container ID
        self._poll_task: asyncio.Task[None] | None = None

    async def close(self) -> None:
        """Stop polling."""
        await tasks.cancel_and_wait(self._poll_task)

    @override
    async def on_state_recovered(
        self, pods: Collection[Pod], containers: Collection[Container]
    ) -> None:
        running_containers = [container for container in containers if container.is_running]
        node_count = read_oom_kill_count(_NODE_COUNTER_PATH)
        if node_count and running_containers:  # An earlier daemon has logged these kills.
            counts = await thread_pool.run_in_thread(_read_kill_counts, running_containers)
            self._logged_counts = {container.id: count for container, count in counts}
        self._poll_task = tasks.start_monitored_task(self._poll_counters(node_count))

    @override
    async def on_container_exited(self, container: Container) -> None:
        status = container.record.exit_status
        if self._poll_task and status and status.reason != "OOMKilled":
            for _, count in _read_kill_counts([container]):
                self._log_new_kills(container, count)
        self._logged_counts.pop(container.id, None)

    async def _poll_counters(self, previous_node_count: int | None) -> None:
        counts: list[tuple[Container, int]] = []
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            # One interval after they were read, so that a killed main process has been reported.
            for container, count in counts:
                if container.is_running:
                    self._log_new_kills(container, count)
            counts = []
            if not (containers := self._state.containers.published):
                continue
            if (node_count := read_oom_kill_count(_NODE_COUNTER_PATH)) != previous_node_count:
                previous_node_count = node_count
                running_containers = [item for item in containers.values() if item.is_running]
                counts = await thread_pool.run_in_thread(_read_kill_counts, running_containers)

    def _log_new_kills(self, container: Container, count: int) -> None:
        if (new_count := count - self._logged_counts.get(container.id, 0)) > 0:
            self._logged_counts[container.id] = count
            log.warning(
                "process in container was OOM-killed",
                container=container.id,
                count=new_count,
                memory_limit=container.resources.memory_limit_in_bytes,
            )


def _read_kill_counts(containers: Iterable[Container]) -> list[tuple[Container, int]]:
    """Return those of `containers` whose cgroup has had an OOM kill, with the number of kills."""
    return [
        (container, count)
        for container in containers
        for path in [container.pod.cgroups.get_oom_counter_path(container.cgroup.path)]
        if (count := read_oom_kill_count(str(path)))
    ]
