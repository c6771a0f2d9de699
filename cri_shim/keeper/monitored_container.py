"""One container in the keeper, from its start until the daemon has stored its exit."""

import marshal
import os
import time
lazy from collections.abc import Callable

from cri_shim import layout
from cri_shim.cgroups.oom_counter import read_oom_kill_count
from cri_shim.keeper import oom, procfs, protocol, runtime_process
from cri_shim.keeper.container_io import ContainerOutput
from cri_shim.keeper.event_loop import EventLoop, Timer, call_and_log_errors
from cri_shim.keeper.io_threads import DeferredThreadPool, IoThreadPool
from cri_shim.keeper.minimal_stdlib import partial, signal
from cri_shim.keeper.protocol import ContainerProcessState, ProcessExit
from cri_shim.keeper.reaper_client import ReaperClient
from cri_shim.keeper.runtime_process import AdoptedRuntimeProcess, RuntimeProcess
from cri_shim.keeper.transport import close_fds
from cri_shim.linux import syscalls

_LOG_FLUSH_TIMEOUT_SECONDS = 10
_PIDFD_RETRY_SECONDS = 0.2
_OOM_POLL_INTERVAL_SECONDS = 0.02
_OOM_POLL_COUNT = 50
_SIGKILL_EXIT_CODE = 137
_STREAM_BY_FD_NAME = {
    protocol.STDOUT_FD: "stdout",
    protocol.STDERR_FD: "stderr",
    protocol.TERMINAL_FD: "stdout",
}


class MonitoredContainer:
    """Starts or recovers a container's process, and reports its pid and its exit."""

    def __init__(
        self,
        loop: EventLoop,
        thread_pool: IoThreadPool,
        reaper: ReaperClient,
        state: ContainerProcessState,
        on_change: Callable[[ContainerProcessState], None],
        on_dropped: Callable[[int], None],
    ) -> None:
        """`on_change` gets `state` after each change, and `on_dropped` counts of lost output."""
        self._loop = loop
        self._reaper = reaper
        self._on_change = on_change
        self.process_state = state
        log_pool: IoThreadPool | DeferredThreadPool = thread_pool
        if (barrier_fd := self._fds.get(protocol.LOG_BARRIER_FD)) is not None:
            log_pool = DeferredThreadPool(loop, thread_pool, barrier_fd)
        self.output = ContainerOutput(
            loop, log_pool, state.log_path, on_dropped, state.log_bytes_per_second
        )
        self.is_exiting = bool(state.finished_at)
        self.is_flushing = False
        """Whether reading has stopped, and some of what was read is not yet in the log."""
        self._barrier_write_fd: int | None = None
        self._report_exit: Callable[[], None] | None = None
        self._directory = f"{layout.CONTAINERS_DIRECTORY}/{state.id}"
        self._runtime: RuntimeProcess | AdoptedRuntimeProcess | None = None
        self._pidfd: int | None = None
        self._unsaved_exit: ProcessExit | None = None
        self._is_released = False

    @property
    def is_starting(self) -> bool:
        return self._runtime is not None

    @property
    def is_draining(self) -> bool:
        """Whether the process has exited, and the report waits for the last log record."""
        return self.is_exiting and not self.process_state.finished_at

    @property
    def stdin_fd(self) -> int | None:
        return self._fds.get(protocol.TERMINAL_FD, self._fds.get(protocol.STDIN_FD))

    @property
    def output_pipes(self) -> list[int]:
        fds = {} if self.is_exiting else self._fds
        return [fds[name] for name in (protocol.STDOUT_FD, protocol.STDERR_FD) if name in fds]

    @property
    def _fds(self) -> dict[str, int]:
        return self._reaper.get_fds(self.process_state.id)

    def start_process(
        self, command: list[str], owner: tuple[int, int], mount_namespace_fd: int | None = None
    ) -> None:
        """Spawn the OCI runtime's `command`, in `mount_namespace_fd` if there is one.

        The (uid, gid) `owner` owns the container's pipes.
        """
        state = self.process_state
        state.launched_at = time.time_ns()
        state.launched_monotonic = time.monotonic_ns()
        state.initial_pod_oom_kill_count = read_oom_kill_count(state.pod_oom_counter) or 0
        self._reaper.begin_spawn(state.launched_monotonic)
        stdio: dict[int, int] = {}
        try:
            os.mkdir(self._directory)
            self.output.open_log()
            self._create_stdio(stdio, owner)
            self._save_state()
            self._watch_oom_events(create_scope=True)
            self._runtime = RuntimeProcess(
                self._loop,
                self._directory,
                command,
                stdio,
                self._on_runtime_exit,
                mount_namespace_fd=mount_namespace_fd,
            )
        except (OSError, ValueError) as error:
            self._on_runtime_exit(0, str(error))
        finally:
            close_fds(stdio.values())

    def recover_process(self) -> None:
        """Resume monitoring from the state that an earlier keeper saved."""
        state = self.process_state
        if self.is_exiting:
            self._reaper.close_fds(state.id)
            return
        if state.unrecorded_dropped_bytes:
            self.output.record_dropped(state.unrecorded_dropped_bytes)
            state.unrecorded_dropped_bytes = 0
            call_and_log_errors(self._save_state)
        for name, inode in state.pipe_inodes.items():  # a new reaper does not have the pipes
            if name not in self._fds and (fd := procfs.reopen_pipe(inode, state.pid)) is not None:
                self._reaper.store_fd(state.id, name, fd)
        for name, fd in self._fds.items():
            if name in _STREAM_BY_FD_NAME:
                self.output.add_source(_STREAM_BY_FD_NAME[name], fd)
        if state.pid:
            self._watch_process()
        else:
            self._reaper.begin_spawn(state.launched_monotonic)
            self._runtime = AdoptedRuntimeProcess(
                self._loop, self._directory, state.launched_monotonic, self._on_adopted_runtime_exit
            )

    def release_for_restart(self) -> None:
        """Stop monitoring, and leave unread output and the exit to the next keeper."""
        if self.is_exiting:
            return
        self._is_released = True
        self.is_flushing = True
        self._reaper.unwatch_exit(self.process_state.pid)
        self._unwatch_pidfd()
        self.output.stop_reading(self._on_flushed)

    def flush_in_background(self) -> None:
        """After `release_for_restart`, let the next keeper start while the log is being written."""
        if self._report_exit:
            self._report_exit()
        elif self.is_flushing:
            barrier_fd, self._barrier_write_fd = os.pipe()
            self._reaper.store_fd(self.process_state.id, protocol.LOG_BARRIER_FD, barrier_fd)

    def send_signal(self, signal_number: int) -> None:
        """Send `signal_number` to the container's process. During the start, SIGKILL aborts it."""
        if self._runtime and signal_number == signal.SIGKILL:
            self._runtime.abort()
        elif self._pidfd is not None and not self.is_exiting:
            try:
                syscalls.pidfd_send_signal(self._pidfd, signal_number)
            except ProcessLookupError:
                return
            self.process_state.was_sent_sigkill |= signal_number == signal.SIGKILL

    def close_stdin(self) -> None:
        """Close the keeper's and the reaper's write ends of the container's stdin."""
        self._reaper.close_fds(self.process_state.id, protocol.STDIN_FD)

    def delete_state(self) -> None:
        """Delete the container's directory, and any exit entry that the reaper still has."""
        if os.path.isdir(self._directory):
            runtime_process.remove_directory(self._directory)
        self._remove_exit_entry()

    def _create_stdio(self, stdio: dict[int, int], owner: tuple[int, int]) -> None:
        """Add the container's pipe ends to `stdio`, or open the console socket for a terminal."""
        state = self.process_state
        if state.tty:
            console_fd = runtime_process.open_console_socket(self._directory)
            self._reaper.store_fd(state.id, protocol.CONSOLE_SOCKET_FD, console_fd)
            return
        for fd_number, name in ((1, protocol.STDOUT_FD), (2, protocol.STDERR_FD)):
            read_fd, stdio[fd_number] = _create_pipe(owner)
            self._reaper.store_fd(state.id, name, read_fd)
            self.output.add_source(_STREAM_BY_FD_NAME[name], read_fd)
            state.pipe_inodes = {**state.pipe_inodes, name: os.fstat(read_fd).st_ino}
        if state.stdin:
            stdio[0], write_fd = _create_pipe(owner)
            self._reaper.store_fd(state.id, protocol.STDIN_FD, write_fd)

    def _on_adopted_runtime_exit(self, pid: int, error_message: str) -> None:
        """`pid` may have been reused while no keeper ran, so check its cgroup.

        The proxy of a sandboxed process is in the keeper's cgroup, and is known by its start time.
        """
        is_in_cgroup = self.process_state.id in procfs.read_text(f"/proc/{pid}/cgroup")
        is_pid_valid = is_in_cgroup or runtime_process.matches_pid_file(pid, self._directory)
        self._on_runtime_exit(pid, error_message, is_pid_valid=is_pid_valid)

    def _on_runtime_exit(self, pid: int, error_message: str, *, is_pid_valid: bool = True) -> None:
        self._runtime = None
        state = self.process_state
        try:
            if self._is_released:
                return
            if error_message:
                raise OSError(error_message)
            if state.tty and protocol.TERMINAL_FD not in self._fds:
                self._receive_terminal()
        except OSError as error:
            state.launch_error = str(error)
            self._finalize_exit(None, time.time_ns())
        else:
            state.pid = pid
            state.start_id = procfs.read_start_id(pid) if is_pid_valid else ""
            call_and_log_errors(partial(self._on_change, state))
            call_and_log_errors(self._save_state)
            call_and_log_errors(partial(self._watch_oom_events, create_scope=False))
            self._watch_process()
        finally:
            self._reaper.end_spawn(state.launched_monotonic)

    def _receive_terminal(self) -> None:
        master_fd = runtime_process.receive_terminal(self._fds.get(protocol.CONSOLE_SOCKET_FD, -1))
        self._reaper.store_fd(self.process_state.id, protocol.TERMINAL_FD, master_fd)
        self._reaper.close_fds(self.process_state.id, protocol.CONSOLE_SOCKET_FD)
        self.output.add_source("stdout", master_fd)

    def _watch_oom_events(self, *, create_scope: bool) -> None:
        eventfd = oom.subscribe_to_events(self.process_state.oom_counter, create_scope=create_scope)
        if eventfd is not None:
            self._reaper.store_fd(self.process_state.id, protocol.OOM_EVENTS_FD, eventfd)

    def _watch_process(self) -> None:
        state = self.process_state
        self._reaper.watch_exit(state.pid, state.launched_monotonic, self._on_reaped)
        self._watch_pidfd()

    def _watch_pidfd(self) -> None:
        state = self.process_state
        if self.is_exiting or self._is_released:
            return
        if protocol.PROCESS_FD not in self._fds:
            try:
                pidfd = syscalls.pidfd_open(state.pid)
            except OSError as error:
                if error.errno in procfs.NO_SUCH_PROCESS_ERRNOS:
                    self._on_process_exit()
                else:
                    self._loop.call_later(_PIDFD_RETRY_SECONDS, self._watch_pidfd)
                return
            if not state.start_id or procfs.read_start_id(state.pid) != state.start_id:
                os.close(pidfd)
                self._on_process_exit()
                return
            # The kernel retains an orphan's exit status only while a pidfd is open.
            self._reaper.store_fd(state.id, protocol.PROCESS_FD, pidfd)
        self._pidfd = self._fds[protocol.PROCESS_FD]
        self._loop.add_reader(self._pidfd, self._on_process_exit)

    def _unwatch_pidfd(self) -> None:
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            self._pidfd = None

    def _on_reaped(self, exited: ProcessExit) -> None:
        self._finalize_exit(exited.wait_status, exited.time_ns, exited)

    def _on_process_exit(self) -> None:
        """The reaper reports the status, unless the process was an earlier reaper's child."""
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
        self._reaper.sync_exits(self._read_exit_status)

    def _read_exit_status(self) -> None:
        state = self.process_state
        if not (self.is_exiting or self._is_released):
            self._reaper.unwatch_exit(state.pid)
            wait_status = procfs.read_wait_status(state.pid, state.start_id, self._pidfd)
            self._finalize_exit(wait_status, time.time_ns())

    def _finalize_exit(
        self, wait_status: int | None, finished_at: int, exited: ProcessExit | None = None
    ) -> None:
        """Check for an OOM kill, drain the output to the log, and then report and save the exit."""
        if self._is_released:  # the next keeper reads the remaining output
            return
        self.is_exiting = True
        self._unwatch_pidfd()
        state = self.process_state
        if wait_status is not None:
            state.exit_code = runtime_process.decode_exit_code(wait_status)
        poll_timer: Timer | None = None

        def report_exit() -> None:
            if poll_timer:
                classify_exit(0)
            flush_timer.cancel()
            self._report_exit = None
            if state.finished_at:
                return
            state.finished_at = finished_at
            self._on_change(state)
            self._reaper.close_fds(state.id)
            self._unsaved_exit = exited  # on a full disk, the reaper's entry is the only copy
            self._save_state()
            self._remove_exit_entry()

        def classify_exit(remaining_polls: int) -> None:
            nonlocal poll_timer
            if poll_timer:
                poll_timer.cancel()
                poll_timer = None
            if state.exit_code == _SIGKILL_EXIT_CODE and not state.was_sent_sigkill:
                is_oom = oom.detect_kill(state, self._fds.get(protocol.OOM_EVENTS_FD))
                if is_oom is None and remaining_polls:
                    retry = partial(classify_exit, remaining_polls - 1)
                    poll_timer = self._loop.call_later(_OOM_POLL_INTERVAL_SECONDS, retry)
                    return
                state.oom_killed = bool(is_oom)
            self.output.drain_and_close(self._on_flushed)

        # Log followers stop once the exit is reported, so the report waits for the last record.
        flush_timer = self._loop.call_later(_LOG_FLUSH_TIMEOUT_SECONDS, report_exit)
        self.is_flushing = True
        self._report_exit = report_exit
        classify_exit(_OOM_POLL_COUNT)

    def _on_flushed(self) -> None:
        self.is_flushing = False
        if self._barrier_write_fd is not None:
            os.close(self._barrier_write_fd)
        elif self._is_released and self.output.unrecorded_dropped_bytes:
            self.process_state.unrecorded_dropped_bytes = self.output.unrecorded_dropped_bytes
            call_and_log_errors(self._save_state)
        if self._report_exit:
            call_and_log_errors(self._report_exit)

    def _remove_exit_entry(self) -> None:
        if self._unsaved_exit:
            self._reaper.remove_exit(self._unsaved_exit)
            self._unsaved_exit = None

    def _save_state(self) -> None:
        path = f"{self._directory}/{layout.PROCESS_RECORD_FILE}"
        with open(f"{path}.new", "wb") as file:
            marshal.dump(self.process_state.to_fields(), file, protocol.MARSHAL_VERSION)
        os.rename(f"{path}.new", path)


def load_process_state(container_id: str) -> ContainerProcessState:
    """Read the state that a keeper saved for `container_id`."""
    path = f"{layout.CONTAINERS_DIRECTORY}/{container_id}/{layout.PROCESS_RECORD_FILE}"
    with open(path, "rb") as file:
        return ContainerProcessState(marshal.load(file))


def _create_pipe(owner: tuple[int, int]) -> tuple[int, int]:
    read_fd, write_fd = os.pipe()
    os.fchown(read_fd, *owner)
    os.fchmod(read_fd, 0o666)  # any user in the container may open /dev/stdout
    return read_fd, write_fd
