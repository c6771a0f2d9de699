"""containerd's Tasks service."""

import asyncio
import os
import signal
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from cri_shim.admission.controller import get_container_target, get_pod_target
from cri_shim.api import containerd_tasks_pb2 as tasks_api
from cri_shim.audit.log import AuditLog
from cri_shim.cgroups.hierarchy import list_subtree, read_member_pids
from cri_shim.errors import InvalidRequest, InvalidState, NotFound
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.pods.pod_lifecycle import PodLifecycle
from cri_shim.pods.state import RuntimeState
from cri_shim.server.containerd import NAMESPACE, entries
from cri_shim.server.containerd.entries import PodOrContainer
from cri_shim.server.containerd.filters import FilterSet, get_field_value
from cri_shim.util import thread_pool
lazy from cri_shim.server.containerd.task_metrics import collect_metrics

_START_TIMEOUT_SECONDS = 5  # cAdvisor blocks during the call, and makes five attempts.
_LIST_TIMEOUT_SECONDS = 1
_PAUSE_EXIT_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


class ContainerdTaskService:
    """Handlers for the RPCs of containerd_tasks.proto. A ready pod is a running task."""

    def __init__(
        self, state: RuntimeState, pod_lifecycle: PodLifecycle, audit_log: AuditLog
    ) -> None:
        self._state = state
        self._pod_lifecycle = pod_lifecycle
        self._audit_log = audit_log
        self._pod_pids: WeakKeyDictionary[Pod, int] = WeakKeyDictionary()

    async def Get(self, request: tasks_api.GetRequest) -> tasks_api.GetResponse:
        """Return the PID and status of `request.container_id`, once it has started."""
        entry = entries.get_entry(self._state, request.container_id)
        _reject_exec_id(request.exec_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                query = (
                    self._get_pod_process(entry)
                    if isinstance(entry, Pod)
                    else _get_container_process(entry)
                )
                if process := await query:
                    process.id = entry.id
                    return tasks_api.GetResponse(process=process)
        raise NotFound(f"{entry.id} has not started")  # cAdvisor retries only this code.

    async def List(self, request: tasks_api.ListTasksRequest) -> tasks_api.ListTasksResponse:
        """Return the running tasks. Under containerd too, a task is deleted when it exits."""
        pods = self._state.pods.published.values()
        if unknown_pods := [pod for pod in pods if pod.is_ready and not self._has_valid_pid(pod)]:
            with suppress(TimeoutError):  # A pod that is being stopped holds its lock.
                async with asyncio.timeout(_LIST_TIMEOUT_SECONDS):
                    await asyncio.gather(*map(self._get_pod_process, unknown_pods))
        response = tasks_api.ListTasksResponse()
        for entry in filter(_is_running, entries.list_entries(self._state)):
            if pid := self._pod_pids.get(entry) if isinstance(entry, Pod) else entry.task.pid:
                response.tasks.add(id=entry.id, pid=pid, status=tasks_api.RUNNING)
        return response

    async def ListPids(self, request: tasks_api.ListPidsRequest) -> tasks_api.ListPidsResponse:
        """Return the host PIDs in the cgroup of `request.container_id`."""
        entry = self._get_running_entry(request.container_id)
        pids = await thread_pool.run_in_thread(_list_pids, entry)
        return tasks_api.ListPidsResponse(processes=[{"pid": pid} for pid in pids])

    async def Metrics(self, request: tasks_api.MetricsRequest) -> tasks_api.MetricsResponse:
        """Return the cgroup statistics of the running tasks that match `request.filters`."""
        filters = FilterSet(request.filters)
        matching = [
            entry
            for entry in filter(_is_running, entries.list_entries(self._state, filters))
            if filters.matches_object(partial(get_field_value, _get_fields(entry)))
        ]
        return tasks_api.MetricsResponse(metrics=await collect_metrics(matching))

    async def Kill(self, request: tasks_api.KillRequest) -> tasks_api.KillResponse:
        """Audit and send `request.signal` to a task, or with `request.all` to all its processes."""
        if not 0 < request.signal <= signal.SIGRTMAX:
            raise InvalidRequest(f"signal is {request.signal}; expected 1 to {signal.SIGRTMAX:d}")
        entry = self._get_running_entry(request.container_id)
        _reject_exec_id(request.exec_id)
        entry.bind_log_context()
        target = get_pod_target(entry) if isinstance(entry, Pod) else get_container_target(entry)
        async with self._audit_log.record_session(
            "kill", target, signal=request.signal, all=request.all
        ):
            if task := entry.pause_task if isinstance(entry, Pod) else entry.task:
                if request.all:
                    await thread_pool.run_in_thread(_signal_others, entry, task.pid, request.signal)
                await entry.backend.signal_task(task, request.signal)
            elif isinstance(entry, Pod) and request.signal in _PAUSE_EXIT_SIGNALS:
                # The pod's PID is the reaper's thread or the host's init, which must not get it.
                await self._pod_lifecycle.mark_not_ready(entry)
        return tasks_api.KillResponse()

    def _get_running_entry(self, full_id: str) -> PodOrContainer:
        entry = entries.get_entry(self._state, full_id)
        if not _is_running(entry):
            raise NotFound(f"task {entry.id} not found: the container is not running")
        return entry

    def _has_valid_pid(self, pod: Pod) -> bool:
        """A netns thread ends if the reaper is killed."""
        return pod in self._pod_pids and os.path.exists(f"/proc/{self._pod_pids[pod]}")

    async def _get_pod_process(self, pod: Pod) -> tasks_api.Process:
        if pod.pending_creation:
            await asyncio.wait([pod.pending_creation.task])
        try:
            self._pod_pids[pod] = await self._pod_lifecycle.get_netns_task_id(pod)
        except InvalidState:
            return tasks_api.Process(status=tasks_api.STOPPED)
        return tasks_api.Process(pid=self._pod_pids[pod], status=tasks_api.RUNNING)


async def _get_container_process(container: Container) -> tasks_api.Process | None:
    if container.is_unused:
        async with container.lock:  # Wait for the start that created the cgroup.
            pass
    if exit_status := container.record.exit_status:
        return tasks_api.Process(
            status=tasks_api.STOPPED,
            exit_status=exit_status.code,
            exited_at=entries.convert_timestamp(exit_status.finished_at),
        )
    if container.is_running:
        return tasks_api.Process(pid=container.task.pid, status=tasks_api.RUNNING)
    return None


def _is_running(entry: PodOrContainer) -> bool:
    return entry.is_ready if isinstance(entry, Pod) else entry.is_running


def _get_fields(entry: PodOrContainer) -> dict[str, object]:
    return {"id": entry.id, "namespace": NAMESPACE, "runtime": entries.get_runtime_name(entry)}


def _reject_exec_id(exec_id: str) -> None:
    if exec_id:
        raise NotFound(f"exec_id {exec_id[:64]!r} not found: only main processes have tasks")


def _list_pids(entry: PodOrContainer) -> list[int]:
    """Blocking. The kernel lists a process outside our PID namespace as 0."""
    pids: set[int] = set()
    for directory in list_subtree(entry.backend.cgroups.get_directory("pids", entry.cgroup.path)):
        with suppress(OSError):  # removed concurrently
            pids |= read_member_pids(directory)
    return sorted(pids - {0})


def _signal_others(entry: PodOrContainer, main_pid: int, signal_number: int) -> None:
    """Blocking. The host processes of a gVisor pod are its kernel, so they get no signal."""
    if entry.backend.capabilities.has_container_cgroups:
        for pid in set(_list_pids(entry)) - {main_pid}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)
