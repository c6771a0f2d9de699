"""Applying the keeper's process reports to tasks, for all backends."""

import time
from collections.abc import Callable
from typing import NamedTuple

from cri_shim.keeper.protocol import ContainerProcessState
from cri_shim.runtime.backend import ExitReason, ExitStatus, Task
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.util import tasks

_START_ERROR_EXIT_CODE = 128
_UNKNOWN_EXIT_CODE = 255


class _Watch(NamedTuple):
    task: Task
    on_change: Callable[[], None]


class TaskMonitor:
    """Tracks the start and exit of tasks, including those that an earlier daemon started."""

    def __init__(self, keeper: KeeperClient) -> None:
        self._keeper = keeper
        self._watches: dict[str, _Watch] = {}
        self.untracked_ids: set[str] = set()
        """Running containers that the keeper has reported and that have no watched task."""

    async def recover_tasks(self) -> None:
        """Connect to the keeper, and apply its current reports to the watched tasks."""
        await self._keeper.start(self._on_process_state)
        await tasks.gather_all(
            task.backend.recover_task(task) for task, _ in self._watches.values()
        )

    def watch_task(self, task: Task, on_change: Callable[[], None]) -> None:
        """Call `on_change` once when `task` has started, and once when it has exited."""
        self._watches[task.id] = _Watch(task, on_change)

    async def unwatch_task(self, task: Task) -> None:
        """Delete the keeper's record of `task`, the only copy of an exit that is not stored."""
        await self._keeper.delete_container(task.id)
        self._watches.pop(task.id, None)

    def is_monitored(self, task: Task) -> bool:
        """Return whether the keeper has a record of `task`."""
        return self._keeper.has_container(task.id)

    def mark_started(self, task: Task) -> None:
        """Report the start of `task` if it is created: the keeper does not see `start`."""
        if task.is_created:
            task.is_created = False
            self._watches[task.id].on_change()

    def mark_start_failed(self, task: Task) -> None:
        """Report the exit of a `task` that has no process, with its `start_error`."""
        self._set_exited(task, _build_start_error(time.time_ns(), task.start_error))

    def mark_exit_unknown(self, task: Task) -> None:
        """Report the exit of a `task` that was lost in a reboot or with the state directory."""
        task.needs_deletion = True
        message = "the node lost its running state"
        self._set_exited(task, ExitStatus(time.time_ns(), _UNKNOWN_EXIT_CODE, "Unknown", message))

    def _on_process_state(self, report: ContainerProcessState) -> None:
        if report.id not in self._watches:
            if not report.finished_at:
                self.untracked_ids.add(report.id)
            return
        task, on_change = self._watches[report.id]
        task.needs_deletion |= not task.exited.is_set()
        if report.pid and not task.start_finished.is_set():
            task.pid = report.pid
            task.started_at = report.launched_at
            task.start_finished.set()
            task.is_created = report.is_create_only and not task.is_start_stored
            if not task.is_created:
                on_change()
        if report.finished_at:
            if not (task.start_error or report.was_sent_sigkill):
                self.mark_started(task)  # A short command can exit before `start` does.
            self._set_exited(task, _build_exit_status(task, report))

    def _set_exited(self, task: Task, exit_status: ExitStatus) -> None:
        if not task.exited.is_set():
            task.pid = 0
            task.is_created = False
            task.exit_status = exit_status
            task.start_finished.set()
            task.exited.set()
            self._watches[task.id].on_change()


def _build_start_error(finished_at: int, message: str) -> ExitStatus:
    return ExitStatus(finished_at, _START_ERROR_EXIT_CODE, "StartError", message)


def _build_exit_status(task: Task, report: ContainerProcessState) -> ExitStatus:
    if task.start_error:
        return _build_start_error(report.finished_at, task.start_error)
    if report.launch_error:
        message = task.backend.parse_runtime_error(report.launch_error)
        return _build_start_error(report.finished_at, message)
    if report.exit_code is None:
        message = "the exit code was lost with the process's parent"
        return ExitStatus(report.finished_at, _UNKNOWN_EXIT_CODE, "Unknown", message)
    reason: ExitReason = "Error" if report.exit_code else "Completed"
    return ExitStatus(
        report.finished_at, report.exit_code, "OOMKilled" if report.oom_killed else reason
    )
