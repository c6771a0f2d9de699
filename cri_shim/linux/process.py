"""Child processes, started with vfork.

asyncio's own subprocesses fork, which is slow for a large process and unsafe with gRPC's threads.
`subprocess.Popen` uses vfork, and a pidfd notifies the event loop when the child exits.
"""

import asyncio
import errno
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd

MAX_OUTPUT_BYTES = 4 << 20
_OUTPUT_CHECK_SECONDS = 0.05
_STDERR_FD = 2
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_INHERITED_VARIABLES = ("HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "LD_LIBRARY_PATH")


class ProcessResult(NamedTuple):
    """The exit code and the output of a process."""

    exit_code: int
    stdout: bytes
    stderr: bytes

    @property
    def error_message(self) -> str:
        """The end of stderr, else of stdout, else the exit status."""
        output = (self.stderr.strip() or self.stdout.strip())[-2000:].decode(errors="replace")
        return output or f"exit status {self.exit_code}"


def get_search_path() -> str:
    """Return PATH followed by the standard system directories."""
    return ":".join(filter(None, [os.environ.get("PATH"), _SYSTEM_PATH]))


def find_executable(name: str, path: str | None = None) -> str | None:
    """Return the executable `name` in the search `path`, or None.

    `shutil.which` is avoided because `shutil` imports three compression libraries.
    """
    directories = [""] if "/" in name else filter(None, (path or get_search_path()).split(":"))
    candidates = (os.path.join(directory, name) for directory in directories)
    return next(
        (file for file in candidates if os.path.isfile(file) and os.access(file, os.X_OK)), None
    )


def build_child_environment() -> dict[str, str]:
    """Return an environment without proxies, credentials or NOTIFY_SOCKET, which hangs runc."""
    inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    return inherited | {"PATH": get_search_path()}


def set_close_on_exec() -> None:
    """Keep inherited descriptors from the children of `run_process`. New ones have the flag."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > _STDERR_FD:
            with suppress(OSError):  # the listing's own descriptor
                os.set_inheritable(fd, False)


async def wait_readable(fd: int) -> None:
    """Wait until `fd` is readable."""
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


async def wait_writable(fd: int) -> None:
    """Wait until `fd` is writable."""
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_writer(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_writer(fd)


async def wait_for_exit(child: subprocess.Popen[bytes]) -> int:
    """Wait for `child` to exit, reap it and return its exit code."""
    if child.returncode is None:
        with closing_fd(syscalls.pidfd_open(child.pid)) as pidfd:
            await wait_readable(pidfd)
    return child.wait()


async def run_process(
    command: Sequence[str | os.PathLike[str]],
    *,
    executable: str | None = None,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    timeout: float = 60,
) -> ProcessResult:
    """Run `command` with `stdin` as its input and `env` added to its environment.

    After `timeout` seconds, or on cancellation, its process group is killed. Raise `TimeoutError`,
    or `OSError` if it cannot start or its output exceeds `MAX_OUTPUT_BYTES`.
    """
    with ExitStack() as stack:
        # Unlike pipes, memfds need no reader, and a grandchild cannot hold them open.
        stdio_fds = [
            stack.enter_context(closing_fd(syscalls.memfd_create("stdio"))) for _ in range(3)
        ]
        os.pwrite(stdio_fds[0], stdin, 0)
        child = subprocess.Popen(  # noqa: ASYNC220
            command,
            executable=executable,
            stdin=stdio_fds[0],
            stdout=stdio_fds[1],
            stderr=stdio_fds[2],
            env={**build_child_environment(), **(env or {})},
            close_fds=False,  # It would block the event loop while it lists every descriptor.
            start_new_session=True,
        )
        try:
            async with asyncio.timeout(timeout):
                status = await _wait_with_output_limit(child, stdio_fds[1:])
        except BaseException as error:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            # Not in a pool: a child that waits on a hung mount can outlive SIGKILL.
            threading.Thread(target=child.wait, name="wait", daemon=True).start()
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"{command[0]} did not finish in {timeout:g} s") from None
            raise
        return ProcessResult(status, _read_output(stdio_fds[1]), _read_output(stdio_fds[2]))


def run_process_sync(
    command: Sequence[str | os.PathLike[str]],
    *,
    stdin: bytes = b"",
    pass_fds: Sequence[int] = (),
    timeout: float | None = None,
) -> ProcessResult:
    """Run `command` with `stdin` as its input and `pass_fds` inherited. Blocking.

    Raise `TimeoutError` after `timeout` seconds, or `OSError` if it cannot start.
    """
    try:
        completed = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            env=build_child_environment(),
            pass_fds=pass_fds,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{command[0]} did not finish in {timeout:g} s") from None
    return ProcessResult(completed.returncode, completed.stdout, completed.stderr)


async def _wait_with_output_limit(child: subprocess.Popen[bytes], output_fds: Sequence[int]) -> int:
    """A process that prints in a loop would exhaust memory long before its timeout."""
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_OUTPUT_CHECK_SECONDS):
                return await wait_for_exit(child)
        if any(os.fstat(fd).st_size > MAX_OUTPUT_BYTES for fd in output_fds):
            raise OSError(
                errno.EFBIG, f"the process printed more than {MAX_OUTPUT_BYTES >> 20} MiB"
            )


def _read_output(fd: int) -> bytes:
    return os.pread(fd, min(os.fstat(fd).st_size, MAX_OUTPUT_BYTES), 0)
