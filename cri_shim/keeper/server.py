"""The keeper: request handlers, recovery and restart. Paths are relative to its directory."""

import os
import sys
import time
lazy from collections.abc import Callable, Iterator
lazy from typing import Any

from cri_shim import layout
from cri_shim.keeper import exec_process, monitored_container, protocol, runtime_process
from cri_shim.keeper.event_loop import EventLoop, call_and_log_errors
from cri_shim.keeper.io_threads import IoThreadPool
from cri_shim.keeper.minimal_stdlib import partial, signal
from cri_shim.keeper.monitored_container import MonitoredContainer
from cri_shim.keeper.protocol import ContainerProcessState
from cri_shim.keeper.reaper_client import RETAIN_ALL_EXITS, ReaperClient
from cri_shim.keeper.request import KeeperRequest
from cri_shim.keeper.transport import MessageChannel, accept_connection, close_fds
lazy from cri_shim.keeper.bootstrap import become_reaper

_RESTART_EXIT_STATUS = 75
_FIRST_CONNECTION_TIMEOUT_SECONDS = 10
_START_TIMEOUT_SECONDS = 1
_FLUSH_TIMEOUT_SECONDS = 2
_NO_TIMEOUT = float("inf")
_DROP_REPORT_INTERVAL_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.01
_SLOW_POLL_INTERVAL_SECONDS = 0.5
_RESERVED_FD_COUNT = 16


class Keeper:
    """Serves daemons' requests, and monitors the node's containers."""

    def __init__(self, build_hash: str) -> None:
        self._build_hash = build_hash
        self._loop = EventLoop()
        self._thread_pool = IoThreadPool(self._loop)
        self._reaper = ReaperClient(self._loop, self._recover_state, self._on_reaper_closed)
        self._containers: dict[str, MonitoredContainer] = {}
        self._daemon_channels: set[MessageChannel] = set()
        self._is_restarting = False
        self._is_detaching = False
        self._flushing_containers: list[MonitoredContainer] = []
        """Containers that are no longer in `_containers`, and whose log is on a stalled disk."""
        self._dropped_bytes: dict[str, int] = {}
        """By container id, the dropped output that has not been reported to a daemon."""
        self._is_drop_report_scheduled = False
        # If a keeper dies before it replies, the daemon repeats any of these but EXEC and ATTACH.
        self._handlers: dict[str, Callable[..., None]] = {
            protocol.HANDSHAKE: self._handle_handshake,
            protocol.RESTART: lambda request: self._begin_restart(),
            protocol.PING: lambda request: self._reaper.sync_exits(request.send_result),
            protocol.START_CONTAINER: self._handle_start_container,
            protocol.SIGNAL_CONTAINER: self._handle_signal_container,
            protocol.DELETE_CONTAINER: self._handle_delete_container,
            protocol.REOPEN_LOG: self._handle_reopen_log,
            protocol.CLOSE_STDIN: self._handle_close_stdin,
            protocol.EXEC: self._handle_exec,
            protocol.ATTACH: self._handle_attach,
            protocol.START_NETNS_THREAD: self._handle_start_netns_thread,
            protocol.STOP_NETNS_THREAD: self._handle_stop_netns_thread,
            protocol.STORE_NODE_FDS: self._handle_store_node_fds,
            protocol.LOAD_NODE_FDS: self._handle_load_node_fds,
            protocol.REMOVE_NODE_FDS: self._handle_remove_node_fds,
        }

    def run_forever(self) -> None:
        """Serve until the keeper is idle or restarts. SIGTERM requests a restart."""
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # see `runtime_process._create_leased_file`
        self._loop.set_signal_handlers({signal.SIGTERM: self._begin_restart})
        self._loop.run_forever()

    # Request handlers

    def _handle_handshake(self, request: KeeperRequest, build: str = "") -> None:
        """If `build` is this keeper's, send each container and netns thread before the reply."""

        def generate_notifications() -> Iterator[tuple[Any, list[int]]]:
            if build == self._build_hash:
                for container_id in list(self._containers):
                    if container := self._containers.get(container_id):
                        yield _build_notification(container.process_state), container.output_pipes
                for name in self._reaper.netns_thread_names:
                    yield (protocol.NOTIFICATION_ID, protocol.NOTIFY_NETNS_THREAD, name), []
            request.send_result(
                {
                    protocol.BUILD_KEY: self._build_hash,
                    protocol.PID_KEY: os.getpid(),
                    protocol.VERSION_KEY: protocol.VERSION,
                }
            )

        request.channel.send_lazily(generate_notifications())

    def _handle_start_container(
        self,
        request: KeeperRequest,
        command: list[str],
        fields: dict[str, Any],
        owner: tuple[int, int],
    ) -> None:
        """Spawn `command` for the state `fields`. A notification reports the pid or the error.

        The descriptor of `request`, if it has one, is the mount namespace for `command`.
        """
        state = ContainerProcessState(fields)
        if state.id not in self._containers:
            _check_free_fds()
            self._add_container(state).start_process(command, owner, *request.fds)
        request.send_result()

    def _handle_signal_container(
        self, request: KeeperRequest, container_id: str, signal_number: int
    ) -> None:
        if container := self._containers.get(container_id):
            container.send_signal(signal_number)
        request.send_result()

    def _handle_delete_container(self, request: KeeperRequest, container_id: str) -> None:
        container = self._containers.get(container_id)
        # The previous keeper may have reported the exit, and died before saving it.
        if container and container.is_draining:
            retry = partial(self._handle_delete_container, request, container_id)
            self._loop.call_later(_POLL_INTERVAL_SECONDS, retry)
            return
        if container and container.process_state.finished_at:
            container.delete_state()
            self._remove_container(container_id)
        request.send_result()

    def _handle_reopen_log(self, request: KeeperRequest, container_id: str) -> None:
        if log_file := self._get_running_container(container_id).output.log_file:
            log_file.reopen(
                lambda error: request.send_error(str(error)) if error else request.send_result()
            )
        else:
            request.send_result()

    def _handle_close_stdin(self, request: KeeperRequest, container_id: str) -> None:
        if container := self._containers.get(container_id):
            container.close_stdin()
        request.send_result()

    def _handle_exec(
        self,
        request: KeeperRequest,
        command: list[str],
        streams: list[int],
        oom_score_adj: int,
        kill_command: list[str],
    ) -> None:
        _check_free_fds()
        exec_process.ExecProcess(
            self._loop, self._reaper, request, command, streams, oom_score_adj, kill_command
        )

    def _handle_attach(self, request: KeeperRequest, container_id: str) -> None:
        """Reply with the container's stdin, and finally with whether all output was delivered."""
        _check_free_fds()
        container = self._get_running_container(container_id)
        pipes = dict(zip(("stdout", "stderr"), request.fds, strict=True))
        request.fds = []
        request.on_cancel = container.output.add_attach_client(pipes, request.send_result).close
        request.send_progress(None, [] if container.stdin_fd is None else [container.stdin_fd])

    def _handle_start_netns_thread(self, request: KeeperRequest, name: str) -> None:
        _check_free_fds()
        self._reaper.start_netns_thread(name, request.fds[0], request.send_result)

    def _handle_stop_netns_thread(self, request: KeeperRequest, name: str) -> None:
        self._reaper.stop_netns_thread(name)
        request.send_result()

    def _handle_store_node_fds(self, request: KeeperRequest, names: list[str]) -> None:
        """Reply once the reaper has the request's descriptors under `names`."""
        fds = dict(zip(names, request.fds, strict=True))
        request.fds = []
        for name, fd in fds.items():
            self._reaper.store_fd(protocol.NODE_OWNER, name, fd)
        self._reaper.sync_exits(request.send_result)

    def _handle_load_node_fds(self, request: KeeperRequest) -> None:
        fds = self._reaper.get_fds(protocol.NODE_OWNER)
        request.send_progress(list(fds), list(fds.values()))
        request.send_result()

    def _handle_remove_node_fds(self, request: KeeperRequest) -> None:
        self._reaper.close_fds(protocol.NODE_OWNER)
        self._reaper.sync_exits(request.send_result)

    # Containers

    def _get_running_container(self, container_id: str) -> MonitoredContainer:
        container = self._containers.get(container_id)
        if not container or container.is_exiting:
            raise OSError(f"container {container_id} is not running")
        return container

    def _add_container(self, state: ContainerProcessState) -> MonitoredContainer:
        on_dropped = partial(self._count_dropped_bytes, state.id)
        container = MonitoredContainer(
            self._loop, self._thread_pool, self._reaper, state, self._publish_state, on_dropped
        )
        self._containers[state.id] = container
        return container

    def _remove_container(self, container_id: str) -> None:
        candidates = [*self._flushing_containers, self._containers.pop(container_id)]
        self._flushing_containers = [container for container in candidates if container.is_flushing]

    def _are_logs_flushed(self) -> bool:
        containers = (*self._flushing_containers, *self._containers.values())
        return not any(container.is_flushing for container in containers)

    # Connections

    def _accept_daemon(self, listener_fd: int) -> None:
        requests: dict[int, KeeperRequest] = {}

        def on_message(message: tuple[int, str, dict[str, Any]], fds: list[int]) -> None:
            request_id, operation, arguments = message
            if operation != protocol.CANCEL:
                request = KeeperRequest(channel, request_id, fds, requests)
                self._dispatch_request(request, operation, arguments)
            elif request_id in requests:
                requests[request_id].cancel()

        def on_close() -> None:
            self._daemon_channels.discard(channel)
            for request in list(requests.values()):
                call_and_log_errors(request.cancel)
            self._exit_if_idle()

        channel = MessageChannel(self._loop, accept_connection(listener_fd), on_message, on_close)
        self._daemon_channels.add(channel)

    def _dispatch_request(
        self, request: KeeperRequest, operation: str, arguments: dict[str, Any]
    ) -> None:
        try:
            if operation not in self._handlers:
                raise ValueError(
                    f"operation {operation!r} is not in keeper protocol version {protocol.VERSION}"
                )
            if not self._is_restarting:  # otherwise the daemon repeats it to the next keeper
                self._handlers[operation](request, **arguments)
        except Exception as error:
            request.send_error(str(error))
        finally:
            close_fds(request.fds)

    def _disconnect_daemons(self) -> None:
        for channel in list(self._daemon_channels):
            channel.close()

    def _publish_state(self, state: ContainerProcessState) -> None:
        pipes = self._containers[state.id].output_pipes
        for channel in self._daemon_channels:
            # A queued message would duplicate the pipes, which can exceed RLIMIT_NOFILE.
            channel.send_message(_build_notification(state), () if channel.has_backlog else pipes)

    def _count_dropped_bytes(self, container_id: str, byte_count: int) -> None:
        self._dropped_bytes[container_id] = self._dropped_bytes.get(container_id, 0) + byte_count
        if not self._is_drop_report_scheduled:
            self._report_drops_periodically()

    def _report_drops_periodically(self) -> None:
        self._is_drop_report_scheduled = bool(self._dropped_bytes)
        if self._dropped_bytes:
            self._loop.call_later(_DROP_REPORT_INTERVAL_SECONDS, self._report_drops_periodically)
            self._report_drops()

    def _report_drops(self) -> None:
        """Counts accumulate in `_dropped_bytes` while no daemon reads."""
        for channel in self._daemon_channels:
            while self._dropped_bytes and not channel.has_backlog:
                report = self._dropped_bytes.popitem()
                channel.send_message(
                    (protocol.NOTIFICATION_ID, protocol.NOTIFY_LOG_DROPPED, report)
                )

    # Recovery

    def _recover_state(self) -> None:
        for directory in (layout.CONTAINERS_DIRECTORY, layout.EXECS_DIRECTORY):
            os.makedirs(directory, exist_ok=True)
        for name in os.listdir(layout.EXECS_DIRECTORY):
            call_and_log_errors(
                partial(exec_process.kill_orphaned_exec, self._loop, self._reaper, name)
            )
        for container_id in os.listdir(layout.CONTAINERS_DIRECTORY):
            call_and_log_errors(partial(self._recover_container, container_id))
        for owner in self._reaper.list_owners():
            is_container = owner not in (protocol.KEEPER_OWNER, protocol.NODE_OWNER)
            if is_container and owner not in self._containers:
                self._reaper.close_fds(owner)
        self._reaper.end_spawn(RETAIN_ALL_EXITS)
        self._reaper.preload_reaper_imports()
        listener_fd = self._reaper.get_fds(protocol.KEEPER_OWNER)[protocol.LISTENER_FD]
        self._loop.add_reader(listener_fd, lambda: self._accept_daemon(listener_fd))
        self._loop.call_later(_FIRST_CONNECTION_TIMEOUT_SECONDS, self._exit_if_idle)

    def _recover_container(self, container_id: str) -> None:
        try:
            state = monitored_container.load_process_state(container_id)
        except FileNotFoundError, EOFError, ValueError:  # never saved, or truncated by a power loss
            runtime_process.remove_directory(f"{layout.CONTAINERS_DIRECTORY}/{container_id}")
        else:
            self._add_container(state).recover_process()

    # Exit and restart

    def _exit_if_idle(self) -> None:
        is_in_use = self._daemon_channels or self._containers or self._reaper.netns_thread_names
        if is_in_use or self._reaper.get_fds(protocol.NODE_OWNER) or self._is_restarting:
            return
        if self._are_logs_flushed():
            os._exit(protocol.IDLE_EXIT_STATUS)
        else:
            self._loop.call_later(_FLUSH_TIMEOUT_SECONDS, self._exit_if_idle)

    def _on_reaper_closed(self) -> None:
        if self._is_detaching:
            self._exit_when_flushed()
            return
        self._begin_restart()
        self._disconnect_daemons()  # which cancels and kills the execs

    def _begin_restart(self) -> None:
        """Stop reading output, write what was read to the logs, and then `_finish_restart`."""
        if self._is_restarting:
            return
        self._is_restarting = True

        def release_containers() -> None:
            self._reaper.begin_spawn(RETAIN_ALL_EXITS)  # the next keeper claims them
            for container in self._containers.values():
                call_and_log_errors(container.release_for_restart)
            self._wait_until(self._are_logs_flushed, _FLUSH_TIMEOUT_SECONDS, flush_reaper_channel)

        def flush_reaper_channel() -> None:
            for container in self._containers.values():
                call_and_log_errors(container.flush_in_background)
            self._report_drops()
            self._wait_until(
                lambda: not self._reaper.has_backlog, _NO_TIMEOUT, self._finish_restart
            )

        # The next keeper adopts a start that outlasts the timeout.
        self._wait_until(
            lambda: not any(container.is_starting for container in self._containers.values()),
            _START_TIMEOUT_SECONDS,
            release_containers,
        )

    def _finish_restart(self) -> None:
        """With a thread blocked on a frozen filesystem, neither exit nor exec would complete."""
        if self._reaper.is_closed:
            self._replace_reaper()
        elif self._are_logs_flushed():
            _exit_for_restart()
        else:
            self._is_detaching = True
            self._reaper.detach(on_unsupported=self._postpone_restart)

    def _replace_reaper(self) -> None:
        """Become the reaper, so that every terminal and stdin stays open.

        If the import or the exec fails, as in the middle of an upgrade, exit. That releases the
        lock and the socket, and the daemon starts a new reaper.
        """
        if not self._are_logs_flushed() and os.fork():
            self._exit_when_flushed()
            return
        try:
            become_reaper(self._reaper.export_entries())
        finally:
            _exit_for_restart()

    def _exit_when_flushed(self) -> None:
        """Release everything to the next keeper, except the records that a stalled disk blocks."""
        keeper_fds = self._reaper.get_fds(protocol.KEEPER_OWNER)
        self._loop.remove_reader(keeper_fds.get(protocol.LISTENER_FD, -1))
        self._disconnect_daemons()
        for owner in self._reaper.list_owners():
            self._reaper.close_fds(owner)
        self._wait_until(self._are_logs_flushed, _NO_TIMEOUT, _exit_for_restart)

    def _postpone_restart(self) -> None:
        """The reaper does not support DETACH, so resume serving until the disk responds."""
        self._is_restarting = False
        self._is_detaching = False
        for container_id, container in list(self._containers.items()):
            if not container.is_exiting:
                self._remove_container(container_id)
                call_and_log_errors(self._add_container(container.process_state).recover_process)
        self._reaper.end_spawn(RETAIN_ALL_EXITS)
        self._disconnect_daemons()  # so that they repeat the requests that were ignored
        self._wait_until(self._are_logs_flushed, _NO_TIMEOUT, self._begin_restart)

    def _wait_until(
        self, condition: Callable[[], bool], timeout: float, callback: Callable[[], None]
    ) -> None:
        """Run `callback` when `condition` holds, or after `timeout` seconds."""
        start_time = time.monotonic()

        def poll_condition() -> None:
            elapsed_seconds = time.monotonic() - start_time
            if condition() or elapsed_seconds >= timeout:
                callback()
            elif elapsed_seconds < _FLUSH_TIMEOUT_SECONDS:
                self._loop.call_later(_POLL_INTERVAL_SECONDS, poll_condition)
            else:
                self._loop.call_later(_SLOW_POLL_INTERVAL_SECONDS, poll_condition)

        self._loop.call_later(0, poll_condition)


def main() -> None:
    """Run the keeper. The first argument is its build hash."""
    Keeper(build_hash=sys.argv[1]).run_forever()


def _build_notification(state: ContainerProcessState) -> tuple[int, str, dict[str, Any]]:
    return protocol.NOTIFICATION_ID, protocol.NOTIFY_PROCESS_STATE, state.to_fields()


def _check_free_fds() -> None:
    """Reject new work while _RESERVED_FD_COUNT descriptors remain for running containers."""
    probe_fds: list[int] = []
    try:
        probe_fds.extend(os.dup(2) for _ in range(_RESERVED_FD_COUNT))
    except OSError as error:
        raise OSError(f"the keeper is out of file descriptors: {error.strerror}") from error
    finally:
        close_fds(probe_fds)


def _exit_for_restart() -> None:
    os._exit(_RESTART_EXIT_STATUS)
