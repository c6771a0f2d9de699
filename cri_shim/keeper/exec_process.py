"""A command that runs in a container, and is killed if its request is cancelled."""

import marshal
import os
import time

from cri_shim import layout
from cri_shim.keeper import procfs, protocol, runtime_process
from cri_shim.keeper.event_loop import EventLoop, call_and_log_errors
from cri_shim.keeper.minimal_stdlib import partial
from cri_shim.keeper.protocol import ProcessExit
from cri_shim.keeper.reaper_client import ReaperClient
from cri_shim.keeper.request import KeeperRequest
from cri_shim.keeper.transport import close_fds
from cri_shim.linux import syscalls

_RUNTIME_ABORT_TIMEOUT_SECONDS = 5
_KILL_COMMAND_TIMEOUT_SECONDS = 60
INTERNAL_PID_PLACEHOLDER = "{internal-pid}"
"""An argument of a `kill_command`, which is replaced with the content of the internal pid file."""


class ExecProcess:
    """Sends the pid and any terminal as progress, and the exit code as the result."""

    def __init__(
        self,
        loop: EventLoop,
        reaper: ReaperClient,
        request: KeeperRequest,
        command: list[str],
        streams: list[int],
        oom_score_adj: int,
        kill_command: list[str],
    ) -> None:
        """Spawn the OCI runtime's `command`.

        The first descriptor of `request` has the process spec, and `streams` numbers the others.
        `kill_command` is empty, unless the runtime's process is a proxy for one in a sandbox.
        """
        self._loop = loop
        self._reaper = reaper
        self._request = request
        self._oom_score_adj = oom_score_adj
        self._start_ns = time.monotonic_ns()
        self._directory = f"{layout.EXECS_DIRECTORY}/{self._start_ns}-{request.request_id}"
        self._pid = 0
        self._pidfd: int | None = None
        self._console_fd: int | None = None
        self._runtime: runtime_process.RuntimeProcess | None = None
        os.mkdir(self._directory)
        try:
            # The runtime may read the spec after a cancellation has closed the daemon's descriptor.
            spec = os.pread(request.fds[0], os.fstat(request.fds[0]).st_size, 0)
            _write_file(f"{self._directory}/{layout.EXEC_SPEC_FILE}", spec)
            if kill_command:
                _write_file(
                    f"{self._directory}/{layout.EXEC_KILL_COMMAND_FILE}",
                    marshal.dumps(kill_command, protocol.MARSHAL_VERSION),
                )
            if 0 not in streams:  # read-only, as under containerd and CRI-O
                streams = [*streams, 0]
                request.fds.append(os.open(os.devnull, os.O_RDONLY))
            if runtime_process.CONSOLE_SOCKET_PLACEHOLDER in command:
                self._console_fd = runtime_process.open_console_socket(self._directory)
            stdio = dict(zip(streams, request.fds[1:], strict=True))
            # crun ignores the score in the process file, and would pass on the keeper's.
            self._runtime = runtime_process.RuntimeProcess(
                loop, self._directory, command, stdio, self._on_runtime_exit, oom_score_adj
            )
        except BaseException:
            self._close_console_socket()
            runtime_process.remove_directory(self._directory)
            raise
        reaper.begin_spawn(self._start_ns)
        request.on_cancel = self._on_cancel

    def _on_runtime_exit(self, pid: int, error_message: str) -> None:
        self._runtime = None
        self._pid = pid
        try:
            if error_message:
                raise OSError(error_message)
            self._open_pidfd()
            self._correct_oom_score()
            terminal_fds = []
            if self._console_fd is not None:
                terminal_fds.append(runtime_process.receive_terminal(self._console_fd))
            self._request.send_progress(pid, terminal_fds)
            close_fds(terminal_fds)
            self._reaper.watch_exit(pid, self._start_ns, self._on_process_exit)
            if self._request.is_finished:
                self._on_cancel()
        except OSError as error:
            if pid and not self._reaper.find_unclaimed_exit(pid, self._start_ns):
                runtime_process.kill_process_and_group(pid, self._pidfd)
            call_and_log_errors(partial(_run_kill_command, self._loop, self._directory))
            self._close_pidfd()
            self._request.send_error(str(error))
            runtime_process.remove_directory(self._directory)
        finally:
            self._reaper.end_spawn(self._start_ns)
            self._close_console_socket()

    def _on_process_exit(self, exited: ProcessExit) -> None:
        self._close_pidfd()
        self._request.send_result(runtime_process.decode_exit_code(exited.wait_status))
        runtime_process.remove_directory(self._directory)
        self._reaper.remove_exit(exited)

    def _on_cancel(self) -> None:
        if self._runtime:
            # Killing the runtime now could leave a process whose pid is never written.
            self._loop.call_later(_RUNTIME_ABORT_TIMEOUT_SECONDS, self._abort_runtime)
        elif self._pidfd is not None:
            # If the pid was reused even before `_open_pidfd`, the exit arrives first.
            self._reaper.sync_exits(self._kill_process)

    def _kill_process(self) -> None:
        if self._pidfd is not None:
            runtime_process.kill_process_and_group(self._pid, self._pidfd)
            _run_kill_command(self._loop, self._directory)

    def _correct_oom_score(self) -> None:
        """A wrapper script can fork the runtime before `RuntimeProcess` has set its score."""
        score = procfs.read_text(f"/proc/{self._pid}/oom_score_adj")
        if score == procfs.read_text("/proc/self/oom_score_adj"):
            procfs.set_oom_score_adj(self._pid, self._oom_score_adj)

    def _open_pidfd(self) -> None:
        try:
            self._pidfd = syscalls.pidfd_open(self._pid)
        except OSError as error:
            if error.errno not in procfs.NO_SUCH_PROCESS_ERRNOS:
                raise

    def _close_pidfd(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None

    def _abort_runtime(self) -> None:
        if self._runtime:
            self._runtime.abort()

    def _close_console_socket(self) -> None:
        if self._console_fd is not None:
            os.close(self._console_fd)


def kill_orphaned_exec(loop: EventLoop, reaper: ReaperClient, directory_name: str) -> None:
    """Kill the exec that an earlier keeper started in `directory_name`, and remove that."""
    directory = f"{layout.EXECS_DIRECTORY}/{directory_name}"
    start_ns = int(directory_name.partition("-")[0])

    def kill_unless_exited(pid: int) -> None:
        # A child of the reaper keeps its pid until it is reaped. An earlier reaper's child has
        # another parent by now, and its exit is not reported.
        if (
            pid
            and not reaper.find_unclaimed_exit(pid, start_ns)
            and (
                procfs.read_parent_pid(pid) == os.getppid()
                or runtime_process.matches_pid_file(pid, directory)
            )
        ):
            runtime_process.kill_process_and_group(pid)
            call_and_log_errors(partial(_run_kill_command, loop, directory))
        reaper.end_spawn(start_ns)
        abort_timer.cancel()
        runtime_process.remove_directory(directory)

    def on_runtime_exit(pid: int, error_message: str) -> None:
        reaper.sync_exits(lambda: kill_unless_exited(pid))

    reaper.begin_spawn(start_ns)
    runtime = runtime_process.AdoptedRuntimeProcess(loop, directory, start_ns, on_runtime_exit)
    abort_timer = loop.call_later(_RUNTIME_ABORT_TIMEOUT_SECONDS, runtime.abort)


def _write_file(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)


def _run_kill_command(loop: EventLoop, directory: str) -> None:
    """Spawn the `kill_command` of the exec in `directory`, if its process has an internal pid."""
    internal_pid = procfs.read_text(f"{directory}/{layout.EXEC_INTERNAL_PID_FILE}")
    if not internal_pid:
        return
    with open(f"{directory}/{layout.EXEC_KILL_COMMAND_FILE}", "rb") as file:
        command = marshal.load(file)
    command[command.index(INTERNAL_PID_PLACEHOLDER)] = internal_pid
    pid = syscalls.posix_spawn(command[0], command, os.environ, {})
    pidfd = syscalls.pidfd_open(pid)
    abort_timer = loop.call_later(
        _KILL_COMMAND_TIMEOUT_SECONDS, partial(runtime_process.kill_process_and_group, pid)
    )

    def reap_process() -> None:
        abort_timer.cancel()
        loop.remove_reader(pidfd)
        os.close(pidfd)
        os.waitpid(pid, 0)

    loop.add_reader(pidfd, reap_process)
