"""Exec, attach and port-forward connections to running containers and pods."""

import asyncio
import math
import os
import socket
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Self

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.warmup import CgroupMigrationWarmer
from cri_shim.errors import (
    CriError,
    DeadlineExceeded,
    InvalidRequest,
    ResourceExhausted,
    Unavailable,
)
from cri_shim.keeper import protocol
from cri_shim.keeper.terminal import open_slave
from cri_shim.linux import namespaces, syscalls
from cri_shim.oci.process import build_exec_process
from cri_shim.oci.spec import User
from cri_shim.pods.container import Container
from cri_shim.pods.sandbox_files import get_root_owner
from cri_shim.pods.state import RuntimeState
from cri_shim.runtime.keeper_client import KeeperClient, PendingRequest
from cri_shim.runtime.stdio import STDERR, STDIN, STDOUT, PipeSession
from cri_shim.util import tasks
from cri_shim.util.spans import record_span

MAX_EXEC_SYNC_BYTES = (16 << 20) - 4096
"""The limit for stdout and stderr together: clients accept responses of up to 16 MiB."""
_TRUNCATED_NOTICE = b"\ncri-shim: the output was cut at 16 MiB\n"
_ACTIVE_WRITER_NOTICE = (
    b"\ncri-shim: the output was cut while a child of the command was still writing\n"
)
# A probe or hook must return after its exit even if a child keeps its streams open.
_SYNC_IDLE_TIMEOUT_SECONDS = 0.5
_SYNC_DRAIN_TIMEOUT_SECONDS = 10.0
# A background job must not delay the end of an interactive shell.
_TERMINAL_DRAIN_TIMEOUT_SECONDS = 1.0
_LOOPBACK_ADDRESSES = ["127.0.0.1", "::1"]
_MAX_PORT = 65535


class SignalSender:
    """Signals the process group of an exec, as a terminal does. Leave the context to release it."""

    def __init__(self) -> None:
        self._pid = 0
        self._pidfd: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None

    def set_process(self, pid: int) -> None:
        """Send later signals to the group of `pid`, which has just started."""
        self._pid = pid
        with suppress(OSError):  # It has exited already.
            self._pidfd = syscalls.pidfd_open(pid)

    def send_signal(self, signal_number: int) -> None:
        """Send `signal_number`, unless the process has exited."""
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                group_id = os.getpgid(self._pid)
                syscalls.pidfd_send_signal(self._pidfd, 0)  # proves that the pid was not reused
                os.killpg(group_id, signal_number)


class PodStreamingBackend:
    """Implements ExecSync and the streaming server's backend."""

    def __init__(
        self, state: RuntimeState, keeper: KeeperClient, cgroup_warmer: CgroupMigrationWarmer
    ) -> None:
        self._state = state
        self._keeper = keeper
        self._cgroup_warmer = cgroup_warmer

    async def exec_sync(
        self, container: Container, command: Sequence[str], timeout_seconds: int
    ) -> cri.ExecSyncResponse:
        """Run `command` in `container`, and return its output and exit code.

        Raise DeadlineExceeded if `timeout_seconds` is positive and the command runs longer.
        """
        output = {STDOUT: bytearray(), STDERR: bytearray()}
        remaining_bytes = MAX_EXEC_SYNC_BYTES

        def collect_chunk(stream: int, chunk: bytes) -> None:
            nonlocal remaining_bytes
            output[stream] += chunk[: max(remaining_bytes, 0)]
            remaining_bytes -= len(chunk)

        try:
            async with (
                asyncio.timeout(timeout_seconds if timeout_seconds > 0 else None) as timeout,
                self._open_exec_session(
                    container, command, output, tty=False, drain_timeout=0
                ) as session,
            ):
                with record_span("run the command"):
                    async for stream, chunk in session.read_until_exit():
                        collect_chunk(stream, chunk)
                    # The command has exited in time, so the timeout now only limits the drain.
                    seconds_left = (timeout.when() or math.inf) - asyncio.get_running_loop().time()
                    timeout.reschedule(None)
                    drain_timeout = min(seconds_left, _SYNC_DRAIN_TIMEOUT_SECONDS)
                    async for stream, chunk in session.drain_output(
                        _SYNC_IDLE_TIMEOUT_SECONDS, drain_timeout
                    ):
                        collect_chunk(stream, chunk)
                        if remaining_bytes < 0:
                            break
                exit_code = await session.wait_for_exit_code()
        except TimeoutError:
            raise DeadlineExceeded(f"the command timed out after {timeout_seconds} s") from None
        if remaining_bytes < 0:
            output[STDERR] += _TRUNCATED_NOTICE
        elif session.has_active_writer:
            output[STDERR] += _ACTIVE_WRITER_NOTICE
        return cri.ExecSyncResponse(
            stdout=bytes(output[STDOUT]), stderr=bytes(output[STDERR]), exit_code=exit_code
        )

    @asynccontextmanager
    async def start_exec(
        self,
        request: cri.ExecRequest,
        terminal_size: tuple[int, int] | None,
        user: User | None = None,
        signal_sender: SignalSender | None = None,
    ) -> AsyncIterator[PipeSession]:
        """Start the command of `request`, and yield its streams. Leaving the context kills it.

        `user` replaces the container's user, and `signal_sender` is given the process.
        """
        async with self._open_exec_session(
            self._state.get_running_container(request.container_id),
            request.cmd,
            _list_requested_streams(request),
            tty=request.tty,
            drain_timeout=_TERMINAL_DRAIN_TIMEOUT_SECONDS if request.tty else math.inf,
            terminal_size=terminal_size,
            user=user,
            signal_sender=signal_sender,
        ) as session:
            yield session

    @asynccontextmanager
    async def attach_container(self, request: cri.AttachRequest) -> AsyncIterator[PipeSession]:
        """Yield the streams of the main process of the container that `request` names."""
        container = self._state.get_running_container(request.container_id)
        container.bind_log_context()
        config = container.config
        keeper = self._keeper
        closes_stdin = request.stdin and config.stdin_once and not config.tty
        async with AsyncExitStack() as stack:
            with _StreamFds() as parent_fds, _StreamFds() as child_fds:
                _create_pipes((STDOUT, STDERR), parent_fds, child_fds)
                keeper_request = stack.enter_context(
                    await keeper.start_request(
                        protocol.ATTACH, list(child_fds.values()), container_id=container.id
                    )
                )
                child_fds.close()
                _, stdin_fds = await keeper_request.receive_reply()
                parent_fds.update(zip([STDIN], stdin_fds, strict=False))
                exit_code = _create_exit_code_future(keeper_request, _check_attach_complete, stack)
                if closes_stdin:
                    stack.callback(
                        lambda: tasks.start_background_task(keeper.close_stdin(container.id))
                    )

                async def close_stdin() -> None:
                    parent_fds.close(STDIN)
                    if closes_stdin:
                        await keeper.close_stdin(container.id)
                    elif not exit_code.done():
                        exit_code.set_result(0)  # The client detaches.

                session = PipeSession(parent_fds, exit_code, close_stdin, drain_timeout=0)
                if not (request.stdin and config.stdin):
                    session.discard_stdin()
                yield session

    @asynccontextmanager
    async def connect_to_port(self, pod_id: str, port: int) -> AsyncIterator[socket.socket]:
        """Yield a TCP connection to `port` in the pod `pod_id`, or raise Unavailable."""
        if not 0 < port <= _MAX_PORT:
            raise InvalidRequest(f"{port} is not a port; expected 1 to {_MAX_PORT}")
        pod = self._state.get_ready_pod(pod_id)
        netns_path = pod.netns_path
        addresses = _LOOPBACK_ADDRESSES
        if netns_path and not pod.backend.capabilities.has_host_network_stack:
            if pod.is_network_isolated:
                raise pod.create_unsupported_error("port-forward to a pod with an isolated network")
            netns_path = None
            addresses = pod.record.addresses
        errors = []
        for address in addresses:
            try:
                connection = await namespaces.connect_in_netns(netns_path, address, port)
            except OSError as error:
                errors.append(f"{address}: {os.strerror(error.errno or 0)}")
                continue
            with connection:
                yield connection
            return
        raise Unavailable(f"cannot connect to port {port} in pod {pod_id}: {'; '.join(errors)}")

    @asynccontextmanager
    async def _open_exec_session(
        self,
        container: Container,
        command: Sequence[str],
        streams: Collection[int],
        *,
        tty: bool,
        drain_timeout: float,
        terminal_size: tuple[int, int] | None = None,
        user: User | None = None,
        signal_sender: SignalSender | None = None,
    ) -> AsyncIterator[PipeSession]:
        container.bind_log_context()
        self._cgroup_warmer.warm_for_exec()
        process_spec = build_exec_process(
            container.record.process_spec, command, tty=tty, terminal_size=terminal_size, user=user
        )
        async with AsyncExitStack() as stack:
            with _StreamFds() as parent_fds, _StreamFds() as child_fds:
                _create_pipes(() if tty else streams, parent_fds, child_fds)
                if (owner := get_root_owner(container.pod.config)) != (0, 0):
                    for fd in child_fds.values():  # Root in the user namespace must chown them.
                        os.fchown(fd, *owner)
                keeper_request, terminal_fd, pid = await stack.enter_async_context(
                    container.backend.start_exec(container.task, process_spec, child_fds, tty=tty)
                )
                child_fds.close()
                if signal_sender:
                    signal_sender.set_process(pid)
                exit_code = _create_exit_code_future(keeper_request, int, stack)
                if terminal_fd is not None:  # Read it even if the client requested no output.
                    parent_fds[STDOUT] = terminal_fd
                    parent_fds[STDIN] = os.dup(terminal_fd)
                    if (slave_fd := open_slave(terminal_fd)) is not None:
                        slave_fds = stack.enter_context(_StreamFds({STDIN: slave_fd}))
                        exit_code.add_done_callback(lambda _: slave_fds.close())

                async def close_stdin() -> None:
                    parent_fds.close(STDIN)

                yield PipeSession(parent_fds, exit_code, close_stdin, drain_timeout)


class _StreamFds(dict[int, int]):
    """File descriptors by stream number, closed when the context exits."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, *streams: int) -> None:
        """Close the descriptors of `streams`, or all of them if none is given."""
        for stream in streams or list(self):
            if stream in self:
                fd = self.pop(stream)
                # A callback that was never cancelled would fire for the next use of this number.
                asyncio.get_running_loop().remove_reader(fd)
                asyncio.get_running_loop().remove_writer(fd)
                os.close(fd)


def _list_requested_streams(request: cri.ExecRequest) -> list[int]:
    flags = {STDIN: request.stdin, STDOUT: request.stdout, STDERR: request.stderr}
    return [stream for stream, is_requested in flags.items() if is_requested]


def _create_pipes(streams: Collection[int], parent_fds: _StreamFds, child_fds: _StreamFds) -> None:
    for stream in streams:
        read_fd, write_fd = os.pipe()
        child_fds[stream] = read_fd if stream == STDIN else write_fd
        parent_fds[stream] = write_fd if stream == STDIN else read_fd
        os.fchmod(read_fd, 0o666)  # Any user may open /dev/stdout.


def _create_exit_code_future(
    request: PendingRequest, convert_reply: Callable[[int], int], stack: AsyncExitStack
) -> asyncio.Future[int]:
    """Return a future for the last reply to `request`, which is awaited until `stack` closes."""
    exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def resolve_future() -> None:
        with suppress(asyncio.InvalidStateError):  # The client detached first.
            try:
                exit_code.set_result(convert_reply((await request.receive_reply())[0]))
            except CriError as error:
                exit_code.set_exception(error)
                exit_code.exception()  # Mark it as retrieved: the client may have disconnected.

    stack.callback(tasks.start_monitored_task(resolve_future()).cancel)
    return exit_code


def _check_attach_complete(is_complete: int) -> int:
    if not is_complete:
        raise ResourceExhausted("this client read too slowly and was detached; the log is complete")
    return 0
