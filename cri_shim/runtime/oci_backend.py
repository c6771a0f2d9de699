"""The backend for runc, crun and other OCI runtimes whose containers are host processes."""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path
from typing import override

import structlog
lazy import aiofiles  # only a failed checkpoint or restore needs it

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups import update
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.stats import CgroupUsage
from cri_shim.errors import DeadlineExceeded, RuntimeFailed
from cri_shim.keeper import protocol
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd, remove_tree
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.oci.process import get_oom_score_adj
from cri_shim.oci.spec_resources import ResourceChange, build_extended_files
from cri_shim.runtime import start_namespace
from cri_shim.runtime.backend import (
    BackendCapabilities,
    RuntimeBackend,
    StartedExec,
    StartOptions,
    Task,
)
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.runtime.oci_cli import OciCli
from cri_shim.runtime.task_monitor import TaskMonitor
from cri_shim.util import thread_pool
from cri_shim.util.spans import record_span

log = structlog.get_logger()

_KILL_TIMEOUT_SECONDS = 60
_CRIU_LOG_FILE = "dump.log"
_MAX_CRIU_ERROR_LINES = 3


class OciBackend(RuntimeBackend):
    """Starts processes through the keeper, and runs the runtime's other commands directly."""

    capabilities = BackendCapabilities(
        requires_pause_container=False,
        has_container_cgroups=True,
        has_host_network_stack=True,
        can_set_sysctls=True,
        can_join_pid_namespace=True,
        can_update_resources=True,
        can_checkpoint=True,
        can_create_task=True,
    )

    def __init__(
        self, cli: OciCli, cgroups: CgroupManager, keeper: KeeperClient, monitor: TaskMonitor
    ) -> None:
        self.cgroups = cgroups
        self._cli = cli
        self._keeper = keeper
        self._monitor = monitor

    @override
    def set_timeout(self, timeout_seconds: float) -> None:
        self._cli.timeout_seconds = timeout_seconds

    @override
    async def create_task(self, task: Task, options: StartOptions) -> None:
        command = self._cli.build_create_command(task.id, options.bundle_directory, tty=options.tty)
        await self._run_start_command(task, command, options, is_create_only=True)

    @override
    async def start_task(self, task: Task, options: StartOptions) -> None:
        if not task.start_finished.is_set():
            await self._run_start_command(task, self._build_start_command(task, options), options)
        if task.is_created:
            await self._start_created_task(task)
        _raise_start_error(task)

    @override
    async def abort_task(self, task: Task, error_message: str) -> None:
        task.start_error = error_message
        await self.kill_task(task)
        self._monitor.mark_start_failed(task)

    @override
    async def recover_task(self, task: Task) -> None:
        if not task.is_created:
            return
        with suppress(RuntimeFailed):  # The task then stays created, and can be killed.
            if await self._cli.get_status(task.id) in ("running", "paused"):
                self._monitor.mark_started(task)

    @override
    async def start_pause_task(
        self, task: Task, bundle_directory: Path, features: RuntimeFeatures, *, has_netns: bool
    ) -> None:
        await self.start_task(task, StartOptions(bundle_directory=bundle_directory))

    @override
    async def stop_task(self, task: Task, stop_signal: int | None, grace_seconds: float) -> None:
        if stop_signal:
            await self.signal_task(task, stop_signal)
        with record_span("wait for the process to stop"):
            await wait_for_event(task.exited, grace_seconds)
        await self.kill_task(task)

    @override
    async def kill_task(self, task: Task) -> None:
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        with record_span("kill the process"):
            # Repeat the signal: a start that an earlier keeper began has no PID to kill yet.
            while self._monitor.is_monitored(task) and not task.exited.is_set():
                if time.monotonic() > deadline:
                    raise DeadlineExceeded(
                        f"process {task.pid} of {task.id} is still running "
                        f"{_KILL_TIMEOUT_SECONDS} s after SIGKILL"
                    )
                await self.signal_task(task, signal.SIGKILL)
                if not await wait_for_event(task.exited, 1):
                    await thread_pool.run_in_thread(self.cgroups.thaw_cgroup, task.cgroup)

    @override
    async def delete_task(self, task: Task) -> None:
        if not task.needs_deletion:
            return
        with record_span("delete the runtime's state"):
            if not await self._delete_with_runtime(task):
                await thread_pool.run_in_dedicated_thread(self._force_delete, task)
        task.needs_deletion = False

    @override
    async def update_resources(
        self, task: Task, current: cri.LinuxContainerResources, change: ResourceChange
    ) -> cri.LinuxContainerResources:
        extra_files = build_extended_files(change.extended, self.cgroups)
        with record_span("change the cgroup"):
            return await thread_pool.run_in_dedicated_thread(
                update.update_cgroup, self.cgroups, task.cgroup, current, change.limits, extra_files
            )

    @override
    async def restore_unified_resources(
        self, task: Task, resources: cri.LinuxContainerResources
    ) -> None:
        await thread_pool.run_in_thread(
            update.restore_unified, self.cgroups, task.cgroup, resources
        )

    @override
    async def pause_task(self, task: Task) -> None:
        await self._cli.pause_container(task.id)

    @override
    async def resume_task(self, task: Task) -> None:
        await self._cli.resume_container(task.id)

    @override
    async def checkpoint_task(
        self,
        task: Task,
        images_directory: Path,
        work_directory: Path,
        timeout_seconds: float,
        *,
        allow_tcp: bool,
    ) -> None:
        try:
            await self._cli.checkpoint_container(
                task.id, images_directory, work_directory, timeout_seconds, allow_tcp=allow_tcp
            )
        except RuntimeFailed as error:
            # The runtime's error only names CRIU's log, which the caller deletes.
            log_path = work_directory / _CRIU_LOG_FILE
            criu_errors = await read_criu_errors(log_path)
            raise RuntimeFailed("; ".join([*criu_errors, str(error)])) from error

    @override
    @asynccontextmanager
    async def start_exec(
        self, task: Task, process_spec: bytes, stdio_fds: Mapping[int, int], *, tty: bool
    ) -> AsyncIterator[StartedExec]:
        with ExitStack() as stack:
            with (
                record_span("start the command"),
                closing_fd(syscalls.memfd_create("process")) as spec_fd,
            ):
                os.write(spec_fd, process_spec)
                request = stack.enter_context(
                    await self._keeper.start_request(
                        protocol.EXEC,
                        [spec_fd, *stdio_fds.values()],
                        command=self._build_exec_command(task, tty=tty),
                        kill_command=self._build_exec_kill_command(task),
                        streams=list(stdio_fds),
                        oom_score_adj=get_oom_score_adj(process_spec),
                    )
                )
                try:
                    pid, terminal_fds = await request.receive_reply()
                except RuntimeFailed as error:
                    raise RuntimeFailed(self.parse_runtime_error(str(error))) from error
            yield StartedExec(request, terminal_fds[0] if terminal_fds else None, pid)

    @override
    async def get_stats(self, task: Task) -> CgroupUsage:
        return await self._cli.get_stats(task.id)

    @override
    def parse_runtime_error(self, log_text: str) -> str:
        return self._cli.parse_runtime_error(log_text)

    def _build_start_command(self, task: Task, options: StartOptions) -> list[str]:
        if options.restore_images_directory:
            return self._cli.build_restore_command(
                task.id, options.bundle_directory, options.restore_images_directory, tty=options.tty
            )
        return self._cli.build_run_command(task.id, options.bundle_directory, tty=options.tty)

    async def _start_created_task(self, task: Task) -> None:
        try:
            with record_span("start the created process"):
                await self._cli.start_container(task.id)
        except RuntimeFailed as error:
            await self.recover_task(task)
            if task.is_created:
                await self.abort_task(task, str(error))
            if task.exited.is_set():
                raise
        self._monitor.mark_started(task)

    def _open_start_namespace(
        self, options: StartOptions
    ) -> AbstractAsyncContextManager[int | None]:
        is_node_small = self._keeper.container_count < start_namespace.MIN_CONTAINER_COUNT
        if is_node_small or options.restore_images_directory:
            return nullcontext()
        state_directories = [self._cli.state_directory, str(self._keeper.directory)]
        return start_namespace.open_start_namespace(
            self._cli.runtime_path, options.bundle_directory, state_directories
        )

    async def _run_start_command(
        self, task: Task, command: list[str], options: StartOptions, *, is_create_only: bool = False
    ) -> None:
        """Have the keeper run `command`, and wait until it reports the start of `task`."""
        task.needs_deletion = True
        pod_cgroup_path = os.path.dirname(task.cgroup.path)
        timeout_seconds = self._cli.timeout_seconds
        with record_span("start the process"):
            async with self._open_start_namespace(options) as namespace_fd:
                await self._keeper.start_container(
                    command,
                    options.root_owner,
                    namespace_fd,
                    id=task.id,
                    log_path=options.log_path,
                    log_bytes_per_second=options.log_bytes_per_second,
                    tty=options.tty,
                    stdin=options.stdin,
                    create_only=is_create_only,
                    oom_counter=str(self.cgroups.get_oom_counter_path(task.cgroup.path)),
                    pod_oom_counter=str(self.cgroups.get_oom_counter_path(pod_cgroup_path)),
                )
                if not await wait_for_event(task.start_finished, timeout_seconds):
                    await self.kill_task(task)
                    raise DeadlineExceeded(
                        f"{self._cli.runtime_path} hung for {timeout_seconds:g} s"
                    )
        _raise_start_error(task)

    def _build_exec_command(self, task: Task, *, tty: bool) -> list[str]:
        return self._cli.build_exec_command(task.id, tty=tty)

    def _build_exec_kill_command(self, task: Task) -> list[str]:
        """Return no command, because the keeper signals an exec's process itself."""
        return []

    @override
    async def signal_task(self, task: Task, signal_number: int) -> None:
        await self._keeper.signal_container(task.id, signal_number)

    async def _delete_with_runtime(self, task: Task) -> bool:
        """Run the runtime's `delete`, and return whether the cgroup of `task` is certainly gone."""
        try:
            await self._cli.delete_container(task.id)
        except RuntimeFailed as error:
            # The runtime may be missing or hung, or may have failed before writing its state.
            log.debug("removing a cgroup without the runtime", id=task.id, error=str(error))
            return False
        if not task.exit_status or task.exit_status.reason in ("StartError", "Unknown"):
            return False
        # crun reports success even if a frozen process keeps the cgroup alive.
        return not self.cgroups.has_v1_freezer(task.cgroup)

    def _force_delete(self, task: Task) -> None:
        self.cgroups.thaw_cgroup(task.cgroup)
        self.cgroups.destroy_cgroup(task.cgroup)
        remove_tree(Path(self._cli.state_directory, task.id))


async def wait_for_event(event: asyncio.Event, timeout_seconds: float) -> bool:
    """Return whether `event` is set within `timeout_seconds`."""
    try:
        async with asyncio.timeout(timeout_seconds):
            return await event.wait()
    except TimeoutError:
        return False


def _raise_start_error(task: Task) -> None:
    if task.exit_status and task.exit_status.reason == "StartError":
        raise RuntimeFailed(task.exit_status.message)


async def read_criu_errors(log_path: Path) -> list[str]:
    """Return the first error lines of CRIU's log at `log_path`, if it exists."""
    with suppress(FileNotFoundError):
        async with aiofiles.open(log_path, errors="replace") as file:
            lines = (await file.read()).splitlines()
        return [line for line in lines if "Error" in line][:_MAX_CRIU_ERROR_LINES]
    return []
