"""The reaper: the keeper's parent, which stores the state that must survive the keeper.

It stores entries (see `protocol`), and replays them to each new keeper. It keeps running through
upgrades, so keepers of later releases must be able to work with this code.
"""

import _thread
import marshal
import os
import sys
import time
lazy from collections.abc import Iterator
lazy from typing import Any

from cri_shim import layout
from cri_shim.keeper import protocol
from cri_shim.keeper.event_loop import EventLoop, Timer
from cri_shim.keeper.minimal_stdlib import signal, socket
from cri_shim.keeper.transport import MessageChannel, close_fds

MAX_UNREAD_EXITS = 4096
STALL_TIMEOUT_SECONDS = 10
"""A keeper with over MAX_UNREAD_EXITS messages queued is restarted if it reads none this long."""
_MIN_RESTART_INTERVAL_SECONDS = 0.1
_SPAWN_RETRY_SECONDS = 1
_NETNS_THREAD_STACK_BYTES = 1 << 18


class Reaper:
    """Reaps orphans, stores descriptors and exit statuses, and restarts the keeper."""

    def __init__(self, entries: dict[protocol.ReaperEntry, list[int]]) -> None:
        self._entries = entries
        self._loop = EventLoop()
        self._keeper_pid = 0
        self._keeper_start_time = 0.0
        self._channel: MessageChannel | None = None
        self._stall_timer: Timer | None = None
        self._netns_thread_locks: dict[protocol.ReaperEntry, _thread.LockType] = {}

    def run_forever(self) -> None:
        """Start a keeper, and serve until one exits with IDLE_EXIT_STATUS."""
        for fds in self._entries.values():
            for fd in fds:
                os.set_inheritable(fd, False)
        self._loop.set_signal_handlers(
            {signal.SIGCHLD: self._reap_children, protocol.RESTART_KEEPER_SIGNAL: self._kill_keeper}
        )
        self._start_keeper()
        self._loop.run_forever()

    def _start_keeper(self) -> None:
        self._keeper_start_time = time.monotonic()
        try:
            # The daemon rewrites this file, which is how an upgrade takes effect.
            with open(layout.KEEPER_COMMAND_FILE, "rb") as file:
                command = marshal.load(file)
            parent_end, child_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            try:
                actions = [(os.POSIX_SPAWN_DUP2, child_end.fileno(), protocol.REAPER_CHANNEL_FD)]
                self._keeper_pid = os.posix_spawn(
                    command[0], command, os.environ, file_actions=actions
                )
            finally:
                child_end.close()
        except Exception:  # an upgrade may be replacing the keeper's files
            self._loop.call_later(_SPAWN_RETRY_SECONDS, self._start_keeper)
            raise
        self._channel = MessageChannel(self._loop, parent_end, self._on_message, lambda: None)
        self._channel.send_lazily(self._replay_entries(list(self._entries)))

    def _replay_entries(
        self, entries: list[protocol.ReaperEntry]
    ) -> Iterator[tuple[Any, list[int]]]:
        for entry in entries:
            if entry in self._entries:
                yield (protocol.ENTRY, entry), self._entries[entry]
        yield (protocol.SYNCED, None), []

    def _kill_keeper(self) -> None:
        """Restart it without waiting: a thread blocked on a frozen filesystem delays its exit."""
        if self._keeper_pid:
            os.kill(self._keeper_pid, signal.SIGKILL)
            self._restart_keeper()

    def _reap_children(self) -> None:
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if pid != self._keeper_pid:
                exited = protocol.ProcessExit(pid, wait_status, time.time_ns(), time.monotonic_ns())
                self._add_entry(exited.to_entry())
                self._start_stall_timer()
            elif wait_status == protocol.IDLE_EXIT_STATUS:
                sys.exit()
            else:
                self._restart_keeper()

    def _start_stall_timer(self) -> None:
        """Bound the exit entries while the keeper is frozen and no daemon notices.

        Only a keeper knows which entries are containers', so none may be discarded here. The next
        keeper claims those, and removes the rest.
        """
        channel = self._channel
        if self._stall_timer or not channel or channel.backlog_count <= MAX_UNREAD_EXITS:
            return
        sent_count = channel.sent_count

        def kill_if_stalled() -> None:
            self._stall_timer = None
            if channel is self._channel and channel.sent_count == sent_count:
                self._kill_keeper()

        self._stall_timer = self._loop.call_later(STALL_TIMEOUT_SECONDS, kill_if_stalled)

    def _restart_keeper(self) -> None:
        channel = self._channel
        self._channel = None
        self._keeper_pid = 0
        if channel:
            # Drain the socket: unread STORE_ENTRY messages carry descriptors.
            while not channel.is_closed and channel.receive_message():
                pass
            channel.close()
        delay = self._keeper_start_time + _MIN_RESTART_INTERVAL_SECONDS - time.monotonic()
        self._loop.call_later(delay, self._start_keeper)

    def _on_message(self, message: tuple[str, Any], fds: list[int]) -> None:
        match message:
            case protocol.STORE_ENTRY, entry:
                close_fds(self._entries.get(entry, ()))
                self._entries[entry] = fds
                if not fds:
                    print(f"the reaper has no free descriptor for {entry}", file=sys.stderr)
            case protocol.REMOVE_ENTRY, entry:
                close_fds(self._entries.pop(entry, ()))
                if entry in self._netns_thread_locks:
                    self._netns_thread_locks.pop(entry).release()
            case protocol.SYNC, token:
                self._reap_children()
                self._send_message((protocol.SYNCED, token))
            case protocol.ENTER_NETNS, name:
                self._start_netns_thread(name, fds[0])
            case protocol.DETACH, _ if self._keeper_pid:
                self._restart_keeper()

    def _start_netns_thread(self, name: str, netns_fd: int) -> None:
        """cAdvisor reads a pod's network stats through a task, and a pod may have no process."""
        entered_lock = _thread.allocate_lock()
        exit_lock = _thread.allocate_lock()
        entered_lock.acquire()
        exit_lock.acquire()
        thread_id = 0

        def wait_in_namespace() -> None:
            nonlocal thread_id
            try:
                os.setns(netns_fd)
                thread_id = _thread.get_native_id()
            except OSError:
                pass  # thread id 0 reports the failure
            finally:
                entered_lock.release()
            exit_lock.acquire()

        try:
            _thread.stack_size(_NETNS_THREAD_STACK_BYTES)
            _thread.start_new_thread(wait_in_namespace, ())
            entered_lock.acquire()
        finally:
            os.close(netns_fd)
            entry = protocol.NETNS_THREAD_ENTRY, name, thread_id
            self._netns_thread_locks[entry] = exit_lock
            self._add_entry(entry)

    def _add_entry(self, entry: protocol.ReaperEntry) -> None:
        self._entries[entry] = []
        self._send_message((protocol.ENTRY, entry))

    def _send_message(self, message: tuple[str, Any]) -> None:
        if self._channel:
            self._channel.send_message(message)


def main() -> None:
    """Run the reaper. `bootstrap` has set the working directory and written entries to stdin."""
    with open(0, "rb", closefd=False) as stdin:
        entries = marshal.load(stdin)
    Reaper(entries).run_forever()
