"""The daemon's client for the keeper. It reconnects whenever the keeper restarts."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import structlog

from cri_shim import layout
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.errors import ResourceExhausted, RuntimeFailed, Unavailable
from cri_shim.keeper import protocol
from cri_shim.keeper.protocol import ContainerProcessState
from cri_shim.keeper.transport import MessageChannel, close_fds, connect_to_path
from cri_shim.linux.filesystem import closing_fd
from cri_shim.runtime import keeper_launcher
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()
_HANDSHAKE_TIMEOUT_SECONDS = 3
_STARTUP_TIMEOUT_SECONDS = 60
_RECONNECT_TIMEOUT_SECONDS = 60
_RESTART_TIMEOUT_SECONDS = 15
_PING_INTERVAL_SECONDS = 4
_MAX_MISSED_PINGS = 4
_MAX_CONNECT_ATTEMPTS = 5
# Reply types that the client generates itself.
_REPLY_DISCONNECTED = "disconnected"
_REPLY_FDS_LOST = "fds_lost"


class KeeperDisconnected(Unavailable):
    """The connection to the keeper closed before a request's final reply."""


class PendingRequest:
    """A request in progress. Exiting its context before the final reply cancels it."""

    def __init__(
        self, channel: MessageChannel, request_id: int, pending_requests: dict[int, PendingRequest]
    ) -> None:
        self._channel = channel
        self._request_id = request_id
        self._pending_requests = pending_requests
        self._replies: asyncio.Queue[tuple[str, Any, list[int]]] = asyncio.Queue()
        pending_requests[request_id] = self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._pending_requests.pop(self._request_id, None):
            self._channel.send_message((self._request_id, protocol.CANCEL, {}))
        while not self._replies.empty():
            _, _, fds = self._replies.get_nowait()
            close_fds(fds)

    def deliver_reply(self, message_type: str, value: Any, fds: list[int]) -> None:
        """Queue a reply of `message_type` with `value` and `fds` for `receive_reply`."""
        if message_type not in (protocol.REPLY_PROGRESS, _REPLY_FDS_LOST):
            del self._pending_requests[self._request_id]
        self._replies.put_nowait((message_type, value, fds))

    async def receive_reply(self) -> tuple[Any, list[int]]:
        """Return the next reply's value, and its descriptors, which the caller must close.

        Raise RuntimeFailed for an error reply, KeeperDisconnected if the connection closed, and
        ResourceExhausted if descriptors were lost.
        """
        message_type, value, fds = await self._replies.get()
        if message_type == _REPLY_DISCONNECTED:
            raise KeeperDisconnected("the keeper was replaced during the call")
        if message_type == _REPLY_FDS_LOST:
            close_fds(fds)
            raise ResourceExhausted("the daemon is out of file descriptors")
        if message_type == protocol.REPLY_ERROR:
            raise RuntimeFailed(value)
        return value, fds


class KeeperClient:
    """Sends requests to the keeper in `directory`, which it starts and restarts as needed."""

    def __init__(self, directory: Path, cgroups: CgroupManager) -> None:
        self._directory = directory
        self._cgroups = cgroups
        self._error_log_path = directory / layout.KEEPER_ERROR_LOG_FILE
        self._request_ids = itertools.count(1)
        self._pending_requests: dict[int, PendingRequest] = {}
        self._channel: MessageChannel | None = None
        self._connected = asyncio.Event()
        self._disconnected = asyncio.Event()
        self._on_state: Callable[[ContainerProcessState], None] = lambda _: None
        self._connection_task: asyncio.Task[None] | None = None
        self._container_ids: set[str] = set()
        self._unconfirmed_ids: set[str] = set()
        self._netns_thread_names: set[str] = set()
        self._output_pipes: dict[str, list[int]] = {}
        """Read ends that prevent SIGPIPE in containers if the keeper and the reaper both die."""
        self._orphaned_pipe_fds: list[int] = []
        """The same for a keeper without a reaper that was killed, until the next handshake."""
        self._handshake_timeout: asyncio.Timeout | None = None
        self.dropped_log_bytes = 0
        self.pid = 0
        self.reconnect_count = 0
        self.is_healthy = True
        """False only after a failed restart of the keeper. Requests wait for a normal one."""

    @property
    def is_connected(self) -> bool:
        return self._connected.is_set()

    @property
    def directory(self) -> Path:
        return self._directory

    @property
    def container_count(self) -> int:
        return len(self._container_ids)

    def has_container(self, container_id: str) -> bool:
        """Return whether the keeper has state for `container_id`."""
        return container_id in self._container_ids

    def list_container_ids(self) -> set[str]:
        """Return the ids of the containers for which the keeper has state."""
        return set(self._container_ids)

    def list_netns_thread_names(self) -> set[str]:
        """Return the names of the reaper's netns threads."""
        return set(self._netns_thread_names)

    async def start(self, on_state: Callable[[ContainerProcessState], None]) -> None:
        """Connect. `on_state` gets every state now and at each change, possibly more than once."""
        self._on_state = on_state
        await self._connect()
        self._connection_task = tasks.start_monitored_task(self._maintain_connection())

    async def close(self) -> None:
        """Disconnect. If they have no containers, wait for the keeper and the reaper to exit."""
        if self._connection_task:
            self._connection_task.cancel()
        is_idle = self.is_connected and not self._container_ids
        if self._channel:
            self._channel.close()
        if is_idle:
            await keeper_launcher.wait_for_keeper_exit(self._directory, self._cgroups)

    async def start_container(
        self,
        command: Sequence[str],
        owner: tuple[int, int],
        mount_namespace_fd: int | None = None,
        **fields: Any,
    ) -> None:
        """Have the keeper run the OCI runtime's `command`. `on_state` gets the pid or the error.

        `owner` is the uid and gid for the container's pipes, and `fields` its initial
        `ContainerProcessState`. With `mount_namespace_fd`, `command` runs in that namespace.
        """
        fds = [] if mount_namespace_fd is None else [mount_namespace_fd]
        await self._call_with_retry(
            protocol.START_CONTAINER, fds, command=list(command), fields=fields, owner=owner
        )
        self._container_ids.add(fields["id"])

    async def signal_container(self, container_id: str, signal_number: int) -> None:
        """Send `signal_number` to the process of `container_id`, if it is running."""
        await self._call_with_retry(
            protocol.SIGNAL_CONTAINER, container_id=container_id, signal_number=int(signal_number)
        )

    async def reopen_log(self, container_id: str) -> None:
        """Reopen the log file of `container_id`. Raise RuntimeFailed if that fails."""
        await self._call_with_retry(protocol.REOPEN_LOG, container_id=container_id)

    async def close_stdin(self, container_id: str) -> None:
        """Close the stdin of `container_id`."""
        await self._call_with_retry(protocol.CLOSE_STDIN, container_id=container_id)

    async def delete_container(self, container_id: str) -> None:
        """Delete the keeper's state for the exited `container_id`."""
        if container_id in self._container_ids:
            await self._call_with_retry(protocol.DELETE_CONTAINER, container_id=container_id)
            self._container_ids.discard(container_id)

    async def start_netns_thread(self, name: str, netns_path: Path) -> int:
        """Return the id of the thread `name`, which waits in the namespace at `netns_path`."""
        self._netns_thread_names.add(name)
        with closing_fd(os.open(netns_path, os.O_RDONLY)) as fd:
            thread_id: int = await self._call_with_retry(
                protocol.START_NETNS_THREAD, [fd], name=name
            )
        return thread_id

    async def stop_netns_thread(self, name: str) -> None:
        """End the thread `name`, if it exists."""
        if name in self._netns_thread_names:
            await self._call_with_retry(protocol.STOP_NETNS_THREAD, name=name)
            self._netns_thread_names.discard(name)

    async def store_node_fds(self, fds: dict[str, int]) -> None:
        """Have the reaper hold copies of `fds` by name. It does not exit while it holds any."""
        await self._call_with_retry(protocol.STORE_NODE_FDS, list(fds.values()), names=list(fds))

    async def load_node_fds(self) -> dict[str, int]:
        """Return copies of the descriptors from `store_node_fds`, which the caller must close."""
        while True:
            with (
                suppress(KeeperDisconnected),
                await self.start_request(protocol.LOAD_NODE_FDS) as request,
            ):
                return dict(zip(*await request.receive_reply(), strict=True))

    async def remove_node_fds(self) -> None:
        """Have the reaper close the descriptors from `store_node_fds`."""
        await self._call_with_retry(protocol.REMOVE_NODE_FDS)

    async def start_request(
        self, operation: str, fds: Sequence[int] = (), **arguments: Any
    ) -> PendingRequest:
        """Send `operation` with `fds` and `arguments`, once. Raise Unavailable without a keeper."""
        if not self.is_connected:
            try:
                await asyncio.wait_for(self._connected.wait(), _RECONNECT_TIMEOUT_SECONDS)
            except TimeoutError:
                raise Unavailable(f"the keeper is down: see {self._error_log_path}") from None
        return self._send_request(operation, fds, arguments)

    def _send_request(
        self, operation: str, fds: Sequence[int], arguments: dict[str, Any]
    ) -> PendingRequest:
        if not self._channel or self._channel.is_closed:
            raise KeeperDisconnected("the keeper is being replaced")
        request_id = next(self._request_ids)
        self._channel.send_message((request_id, operation, arguments), fds)
        return PendingRequest(self._channel, request_id, self._pending_requests)

    async def _call_with_retry(
        self, operation: str, fds: Sequence[int] = (), **arguments: Any
    ) -> Any:
        while True:
            try:
                with await self.start_request(operation, fds, **arguments) as request:
                    value, _ = await request.receive_reply()
                    return value
            except KeeperDisconnected:
                continue

    async def _maintain_connection(self) -> None:
        while True:
            try:
                await self._wait_for_disconnect()
                log.warning("lost the connection to the keeper; reconnecting")
                self.reconnect_count += 1
                await self._connect()
            except Exception as error:  # nothing else would ever reconnect
                log.error("cannot reach a keeper", error=repr(error))
                self.is_healthy = False
                self._disconnected.set()
                await asyncio.sleep(1)

    async def _wait_for_disconnect(self) -> None:
        """Restart a hung keeper. Missed pings are counted, since the daemon may stall too."""
        ping_task = None
        missed_count = 0
        try:
            while not self._disconnected.is_set():
                if ping_task and not ping_task.done():
                    missed_count += 1
                else:
                    ping_task = tasks.start_monitored_task(self._call_with_retry(protocol.PING))
                    missed_count = 0
                if missed_count and missed_count % _MAX_MISSED_PINGS == 0:
                    await self._restart_unresponsive_keeper()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._disconnected.wait(), _PING_INTERVAL_SECONDS)
        finally:
            if ping_task:
                ping_task.cancel()

    async def _restart_unresponsive_keeper(self) -> None:
        log.warning("the keeper does not answer; replacing it")
        self._orphaned_pipe_fds += await keeper_launcher.restart_unresponsive_keeper(
            self._directory
        )
        if self._channel:  # its end stays open while a thread is blocked on a frozen filesystem
            self._channel.close()

    async def _connect(self) -> None:
        build_hash = await thread_pool.run_in_thread(
            keeper_launcher.write_keeper_command, self._directory
        )
        for attempt in range(_MAX_CONNECT_ATTEMPTS):
            try:
                # On an overloaded node, a short timeout would kill each keeper during its start.
                is_starting = await self._open_channel() or attempt or self.reconnect_count
                timeout_seconds = (
                    _STARTUP_TIMEOUT_SECONDS if is_starting else _HANDSHAKE_TIMEOUT_SECONDS
                )
                async with asyncio.timeout(timeout_seconds) as self._handshake_timeout:
                    try:
                        await self._perform_handshake(build_hash)
                    finally:
                        self._handshake_timeout = None
            except TimeoutError:
                self.is_healthy = False
                await self._restart_unresponsive_keeper()
            except KeeperDisconnected:
                continue
            else:
                self.is_healthy = True
                close_fds(self._orphaned_pipe_fds)
                self._orphaned_pipe_fds.clear()
                self._disconnected.clear()
                self._connected.set()
                return
        raise Unavailable(f"no keeper answers: see {self._error_log_path}")

    async def _open_channel(self) -> bool:
        """Connect unless connected, and return whether a new keeper had to be started."""
        if self._channel and not self._channel.is_closed:
            return False
        path = str(self._directory / layout.KEEPER_SOCKET_FILE)
        is_new_keeper = False
        try:
            connection = connect_to_path(path)
        except FileNotFoundError, ConnectionRefusedError:
            await keeper_launcher.start_keeper(self._directory, self._cgroups)
            connection = connect_to_path(path)
            is_new_keeper = True
        loop = asyncio.get_running_loop()
        self._channel = MessageChannel(loop, connection, self._on_message, self._on_close)
        return is_new_keeper

    async def _perform_handshake(self, build_hash: str) -> None:
        self._unconfirmed_ids = set(self._container_ids)
        with self._send_request(
            protocol.HANDSHAKE, (), {protocol.BUILD_KEY: build_hash}
        ) as handshake_request:
            try:
                value, _ = await handshake_request.receive_reply()
            except RuntimeFailed:  # in version 1, the handshake takes no argument
                value = {}
        version = value.get(protocol.VERSION_KEY, 1)
        if version != protocol.VERSION or value[protocol.BUILD_KEY] != build_hash:
            log.info("replacing the keeper with this release's", protocol_version=version)
            self._extend_handshake_timeout(_RESTART_TIMEOUT_SECONDS)
            with self._send_request(protocol.RESTART, (), {}) as restart_request:
                await restart_request.receive_reply()  # raises KeeperDisconnected at its exit
        if not self._channel or self._channel.is_closed:
            raise KeeperDisconnected("the keeper exited during the handshake")
        self.pid = value[protocol.PID_KEY]
        keeper_launcher.copy_process_limits(self._directory, self.pid)
        # The keeper has lost the state of these containers, and will report no exit.
        for container_id in self._unconfirmed_ids:
            close_fds(self._output_pipes.pop(container_id, ()))
            self._on_state(
                ContainerProcessState({"id": container_id, "finished_at": time.time_ns()})
            )

    def _extend_handshake_timeout(self, timeout_seconds: float) -> None:
        timeout = self._handshake_timeout
        if timeout and not timeout.expired():
            deadline = asyncio.get_running_loop().time() + timeout_seconds
            timeout.reschedule(max(deadline, timeout.when() or 0))

    def _on_message(self, message: tuple[int, str, Any], fds: list[int]) -> None:
        request_id, message_type, value = message
        # A handshake lasts longer with more containers.
        self._extend_handshake_timeout(_HANDSHAKE_TIMEOUT_SECONDS)
        if message_type == protocol.NOTIFY_PROCESS_STATE:
            state = ContainerProcessState(value)
            close_fds(self._output_pipes.pop(state.id, ()))
            if fds:
                self._output_pipes[state.id] = fds
            self._container_ids.add(state.id)
            self._unconfirmed_ids.discard(state.id)
            self._on_state(state)
        elif message_type == protocol.NOTIFY_NETNS_THREAD:
            self._netns_thread_names.add(value)
        elif message_type == protocol.NOTIFY_LOG_DROPPED:
            container_id, byte_count = value
            self.dropped_log_bytes += byte_count
            log.warning("container output was dropped", id=container_id, bytes=byte_count)
        elif request_id in self._pending_requests:
            has_lost_fds = self._channel and self._channel.has_lost_fds
            self._pending_requests[request_id].deliver_reply(
                _REPLY_FDS_LOST if has_lost_fds else message_type, value, fds
            )
        else:
            close_fds(fds)

    def _on_close(self) -> None:
        self._connected.clear()
        self._disconnected.set()
        for request in list(self._pending_requests.values()):
            request.deliver_reply(_REPLY_DISCONNECTED, None, [])
