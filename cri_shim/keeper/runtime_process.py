"""One invocation of the OCI runtime that starts a detached process."""

import _thread
import fcntl
import os
import time
from _queue import SimpleQueue
lazy from collections.abc import Callable, Sequence

from cri_shim import layout
from cri_shim.keeper import procfs, transport
from cri_shim.keeper.event_loop import EventLoop
from cri_shim.keeper.minimal_stdlib import partial, signal, socket
from cri_shim.linux import readonly_executable, syscalls

# Arguments that the keeper replaces with paths in the invocation's directory.
PID_FILE_PLACEHOLDER = "{pid-file}"
LOG_FILE_PLACEHOLDER = "{log-file}"
CONSOLE_SOCKET_PLACEHOLDER = "{console-socket}"
SPEC_FILE_PLACEHOLDER = "{spec-file}"
INTERNAL_PID_FILE_PLACEHOLDER = "{internal-pid-file}"

_MAX_LOG_CHARACTERS = 8000
_POLL_INTERVAL_SECONDS = 0.02
_SPAWN_TIMEOUT_SECONDS = 1
# How long before the mtime of its pid file a process can have started. The minimum is negative
# because file times come from a coarse clock.
_MIN_PID_FILE_DELAY_SECONDS = -0.02
_MAX_PID_FILE_DELAY_SECONDS = 120

type ExitCallback = Callable[[int, str], None]
"""Gets the detached process's pid and "", or 0 and an error message."""


class RuntimeProcess:
    """An OCI runtime process that is a child of this keeper."""

    def __init__(
        self,
        loop: EventLoop,
        directory: str,
        command: Sequence[str],
        stdio: dict[int, int],
        on_exit: ExitCallback,
        oom_score_adj: int | None = None,
        mount_namespace_fd: int | None = None,
    ) -> None:
        """Spawn `command` with `stdio`, and with its pid file and log in `directory`.

        The runtime gets `oom_score_adj` before it forks. With None it inherits the keeper's score.
        It runs in `mount_namespace_fd`, or with None in the keeper's mount namespace.
        """
        self._loop = loop
        self._directory = directory
        self._on_exit = on_exit
        self._directory_fd = os.open(directory, os.O_PATH)
        short_directory = f"/proc/{os.getpid()}/fd/{self._directory_fd}"  # fits in sun_path
        paths = {
            PID_FILE_PLACEHOLDER: _get_pid_file_path(directory),
            LOG_FILE_PLACEHOLDER: os.path.abspath(f"{directory}/{layout.PROCESS_LOG_FILE}"),
            SPEC_FILE_PLACEHOLDER: os.path.abspath(f"{directory}/{layout.EXEC_SPEC_FILE}"),
            INTERNAL_PID_FILE_PLACEHOLDER: os.path.abspath(
                f"{directory}/{layout.EXEC_INTERNAL_PID_FILE}"
            ),
            CONSOLE_SOCKET_PLACEHOLDER: f"{short_directory}/{layout.PROCESS_CONSOLE_SOCKET}",
        }
        argv = [paths.get(argument, argument) for argument in command]
        lease_fds: list[int] = []
        try:
            executable, variables = readonly_executable.prepare_executable(command[0])
            if oom_score_adj is not None:
                lease_fds.append(_create_leased_file(paths[LOG_FILE_PLACEHOLDER]))
            spawn = partial(syscalls.posix_spawn, executable, argv, os.environ | variables, stdio)
            self._pid = (
                spawn()
                if mount_namespace_fd is None
                else _spawn_in_mount_namespace(spawn, mount_namespace_fd)
            )
            if oom_score_adj is not None:
                procfs.set_oom_score_adj(self._pid, oom_score_adj)
        except BaseException:
            os.close(self._directory_fd)
            raise
        finally:
            transport.close_fds(lease_fds)
        self._pidfd = syscalls.pidfd_open(self._pid)
        loop.add_reader(self._pidfd, self._on_pidfd_readable)

    def abort(self) -> None:
        """Kill the runtime and its children."""
        _kill_runtime(self._pid, self._directory)

    def _on_pidfd_readable(self) -> None:
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        os.close(self._directory_fd)
        _, wait_status = os.waitpid(self._pid, 0)
        exit_code = decode_exit_code(wait_status)
        if exit_code == 0 and (pid := _read_pid_file(self._directory)):
            self._on_exit(pid, "")
        else:
            log_text = _read_runtime_log(self._directory)
            self._on_exit(0, log_text or f"the OCI runtime exited with status {exit_code}")


class AdoptedRuntimeProcess:
    """An OCI runtime process that an earlier keeper spawned, found by its pid file argument."""

    def __init__(
        self, loop: EventLoop, directory: str, start_ns: int, on_exit: ExitCallback
    ) -> None:
        """Poll for the runtime that was spawned for `directory` at the monotonic `start_ns`."""
        self._loop = loop
        self._directory = directory
        self._on_exit = on_exit
        self._runtime_pids: list[int] = []
        # It cannot be found until its exec. The deadline counts from `start_ns`, so that it also
        # expires under a series of short-lived keepers.
        self._spawn_deadline = min(start_ns / 1e9, time.monotonic()) + _SPAWN_TIMEOUT_SECONDS
        loop.call_later(0, self._poll_runtime)

    def abort(self) -> None:
        """Kill the runtime and its children."""
        for pid in self._find_runtime_pids():
            _kill_runtime(pid, self._directory)

    def _poll_runtime(self) -> None:
        self._runtime_pids = self._find_runtime_pids()
        pid = _read_pid_file(self._directory)
        if self._runtime_pids or (not pid and time.monotonic() < self._spawn_deadline):
            self._loop.call_later(_POLL_INTERVAL_SECONDS, self._poll_runtime)
        elif pid:
            self._on_exit(pid, "")
        else:
            log_text = _read_runtime_log(self._directory)
            self._on_exit(0, log_text or "the keeper died while it started the OCI runtime")

    def _find_runtime_pids(self) -> list[int]:
        """Exclude the detached process: a proxy keeps the runtime's arguments."""
        pid_file_path = _get_pid_file_path(self._directory)
        candidates = self._runtime_pids or procfs.list_pids()
        matching_pids = [pid for pid in candidates if procfs.has_argument(pid, pid_file_path)]
        detached_pid = _read_pid_file(self._directory)
        return [pid for pid in matching_pids if pid != detached_pid]


def kill_process_and_group(pid: int, pidfd: int | None = None) -> None:
    """Kill process `pid` and its process group. With `pidfd`, a reused pid is not killed.

    Under older crun the process does not lead its group. Each spawn has its own session, so the
    group contains only the process and its descendants.
    """
    try:
        group_id = os.getpgid(pid)
        if pidfd is not None:
            syscalls.pidfd_send_signal(pidfd, 0)  # proves that `group_id` is this process's
        os.killpg(group_id, signal.SIGKILL)
        if pidfd is None:
            os.kill(pid, signal.SIGKILL)
        else:
            syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
    except ProcessLookupError:
        return


def matches_pid_file(pid: int, directory: str) -> bool:
    """Return whether process `pid` started shortly before the pid file in `directory` was written.

    A process that reuses the pid started later. Unlike a stored start id, this check adds no work
    to a spawn, and holds even if the keeper died before it learned the pid.
    """
    start_time = procfs.read_start_time(pid)
    if start_time is None:
        return False
    delay = os.stat(_get_pid_file_path(directory)).st_mtime - start_time
    return _MIN_PID_FILE_DELAY_SECONDS <= delay <= _MAX_PID_FILE_DELAY_SECONDS


def decode_exit_code(wait_status: int) -> int:
    """Return the exit code in `wait_status`, or 128 plus the number of the fatal signal."""
    exit_code = os.waitstatus_to_exitcode(wait_status)
    return exit_code if exit_code >= 0 else 128 - exit_code


def open_console_socket(directory: str) -> int:
    """Return a socket in `directory` on which the runtime can send a pseudoterminal master."""
    return transport.listen_on_path(
        f"{directory}/{layout.PROCESS_CONSOLE_SOCKET}", socket.SOCK_STREAM
    )


def receive_terminal(console_fd: int) -> int:
    """Return the pseudoterminal master that an exited runtime has sent to `console_fd`."""
    connection = transport.accept_connection(console_fd)
    try:
        _, fds, _ = transport.receive_with_fds(connection, 4096)
    finally:
        connection.close()
    if not fds:
        raise OSError("the OCI runtime sent no terminal")
    return fds[0]


def remove_directory(directory: str) -> None:
    """Remove `directory`, which has no subdirectories."""
    for name in os.listdir(directory):
        os.unlink(f"{directory}/{name}")
    os.rmdir(directory)


def _spawn_in_mount_namespace(spawn: Callable[[], int], namespace_fd: int) -> int:
    """Call `spawn` in a thread that enters `namespace_fd` and then exits, and return the pid."""
    results: SimpleQueue[int | Exception] = SimpleQueue()

    def enter_and_spawn() -> None:
        try:
            os.unshare(os.CLONE_FS)
            os.setns(namespace_fd)
            results.put(spawn())
        except Exception as error:
            results.put(error)

    try:
        _thread.start_new_thread(enter_and_spawn, ())
    except RuntimeError as error:
        raise OSError(f"cannot spawn the OCI runtime: {error}") from error
    if isinstance(result := results.get(), Exception):
        raise result
    return result


def _create_leased_file(path: str) -> int:
    """Create `path` with a lease that blocks opens for writing until the result is closed.

    A runtime opens its log before it forks. The kernel then sends SIGIO, which the keeper ignores.
    """
    fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:  # fs.leases-enable is 0
        return fd
    return fd


def _get_pid_file_path(directory: str) -> str:
    """Return the path as it appears in the runtime's arguments."""
    return os.path.abspath(f"{directory}/{layout.PROCESS_PID_FILE}")


def _read_pid_file(directory: str) -> int:
    text = procfs.read_text(f"{directory}/{layout.PROCESS_PID_FILE}").strip()
    return int(text) if text.isdecimal() else 0


def _read_runtime_log(directory: str) -> str:
    return procfs.read_text(f"{directory}/{layout.PROCESS_LOG_FILE}")[-_MAX_LOG_CHARACTERS:]


def _kill_runtime(runtime_pid: int, directory: str) -> None:
    """Also kill a child that hangs while entering the container, outside the runtime's group."""
    command_name = procfs.read_command_name(runtime_pid)
    pid_file_path = _get_pid_file_path(directory)
    child_pids = [
        pid
        for pid in procfs.list_pids()
        if procfs.read_parent_pid(pid) == runtime_pid
        # crun's is an orphan. Compare the name first: reading a stuck process's cmdline can block.
        or (
            pid != runtime_pid
            and procfs.read_command_name(pid) == command_name
            and procfs.has_argument(pid, pid_file_path)
        )
    ]
    for pid in (runtime_pid, *child_pids):
        kill_process_and_group(pid)
