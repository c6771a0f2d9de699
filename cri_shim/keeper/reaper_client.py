"""The keeper's client for the reaper: stored descriptors, process exits and netns threads."""

import os
lazy from collections.abc import Callable
lazy from typing import Any

from cri_shim.keeper import protocol
from cri_shim.keeper.event_loop import EventLoop
from cri_shim.keeper.minimal_stdlib import deque, socket
from cri_shim.keeper.protocol import ProcessExit
from cri_shim.keeper.transport import MessageChannel

MAX_UNCLAIMED_EXITS = 4096
"""A spawn claims its exit as soon as its runtime exits, so only orphans' exits get this old."""
RETAIN_ALL_EXITS = 0
"""The `start_ns` of a spawn that may claim any exit. One is active until recovery has finished."""
_PRELOAD_THREAD_NAME = "preload"


class ReaperClient:
    """A local copy of the reaper's entries. Times named `start_ns` are CLOCK_MONOTONIC values."""

    def __init__(
        self, loop: EventLoop, on_ready: Callable[[], None], on_close: Callable[[], None]
    ) -> None:
        """Call `on_ready` once all entries have arrived, and `on_close` when the channel closes."""
        os.set_inheritable(protocol.REAPER_CHANNEL_FD, False)
        connection = socket.socket(fileno=protocol.REAPER_CHANNEL_FD)
        self._channel = MessageChannel(loop, connection, self._on_message, on_close)
        self._fds_by_owner: dict[str, dict[str, int]] = {}
        self._unclaimed_exits: deque[ProcessExit] = deque()
        self._exit_callbacks: dict[int, Callable[[ProcessExit], None]] = {}
        self._sync_callbacks: dict[int | None, Callable[[], None]] = {None: on_ready}
        self._last_sync_token = 0
        self._netns_thread_ids: dict[str, int] = {}
        self._netns_callbacks: dict[str, list[Callable[[int], None]]] = {}
        self._spawn_start_times = [RETAIN_ALL_EXITS]

    @property
    def is_closed(self) -> bool:
        return self._channel.is_closed

    @property
    def has_backlog(self) -> bool:
        return self._channel.has_backlog

    @property
    def netns_thread_names(self) -> list[str]:
        return [*self._netns_thread_ids, *self._netns_callbacks]

    def get_fds(self, owner: str) -> dict[str, int]:
        """Return the stored descriptors of `owner` by name."""
        return self._fds_by_owner.get(owner, {})

    def store_fd(self, owner: str, name: str, fd: int) -> None:
        """Take ownership of `fd`, and have the reaper keep it open under `owner` and `name`."""
        fds = self._fds_by_owner.setdefault(owner, {})
        if name in fds:
            os.close(fds[name])
        fds[name] = fd
        self._channel.send_message((protocol.STORE_ENTRY, (protocol.FD_ENTRY, owner, name)), [fd])

    def close_fds(self, owner: str, *names: str) -> None:
        """Close the descriptors of `owner` with these `names`, or all of them if none is given."""
        fds = self.get_fds(owner)
        for name in names or list(fds):
            if name in fds:
                os.close(fds.pop(name))
                self._remove_entry((protocol.FD_ENTRY, owner, name))
        if not fds:
            self._fds_by_owner.pop(owner, None)

    def list_owners(self) -> list[str]:
        """Return the owners that have stored descriptors."""
        return list(self._fds_by_owner)

    def export_entries(self) -> dict[protocol.ReaperEntry, list[int]]:
        """Return the entries that a replacement reaper must store."""
        return {exited.to_entry(): list[int]() for exited in self._unclaimed_exits} | {
            (protocol.FD_ENTRY, owner, name): [fd]
            for owner, fds in self._fds_by_owner.items()
            for name, fd in fds.items()
        }

    def begin_spawn(self, start_ns: int) -> None:
        """Retain exits from `start_ns` on, because a process can exit before its pid is known."""
        self._spawn_start_times.append(start_ns)

    def end_spawn(self, start_ns: int) -> None:
        """Undo `begin_spawn(start_ns)`."""
        self._spawn_start_times.remove(start_ns)
        self._discard_unclaimed_exits()

    def watch_exit(self, pid: int, start_ns: int, callback: Callable[[ProcessExit], None]) -> None:
        """Pass the first exit of `pid` after `start_ns` to `callback`, which must `remove_exit`."""
        if exited := self.find_unclaimed_exit(pid, start_ns):
            self._unclaimed_exits.remove(exited)
            callback(exited)
        else:
            self._exit_callbacks[pid] = callback

    def unwatch_exit(self, pid: int) -> None:
        """Undo `watch_exit` for `pid`."""
        self._exit_callbacks.pop(pid, None)

    def find_unclaimed_exit(self, pid: int, start_ns: int) -> ProcessExit | None:
        """Return the first retained exit of `pid` after `start_ns`."""
        for exited in self._unclaimed_exits:
            if exited.pid == pid and exited.monotonic_ns >= start_ns:
                return exited
        return None

    def remove_exit(self, exited: ProcessExit) -> None:
        """Have the reaper delete `exited`, once it is stored elsewhere or not needed."""
        self._remove_entry(exited.to_entry())

    def sync_exits(self, callback: Callable[[], None]) -> None:
        """Call `callback` when the reaper has reported every child that has exited by now."""
        if self.is_closed:
            callback()
            return
        self._last_sync_token += 1
        self._sync_callbacks[self._last_sync_token] = callback
        self._channel.send_message((protocol.SYNC, self._last_sync_token))

    def detach(self, on_unsupported: Callable[[], None]) -> None:
        """Have the reaper close the channel and start the next keeper, or call `on_unsupported`."""
        self._channel.send_message((protocol.DETACH, None))
        self.sync_exits(on_unsupported)

    def start_netns_thread(self, name: str, netns_fd: int, callback: Callable[[int], None]) -> None:
        """Start the thread `name` in `netns_fd` unless it exists, and pass its id to `callback`."""
        if name in self._netns_thread_ids:
            callback(self._netns_thread_ids[name])
            return
        if name not in self._netns_callbacks:
            self._channel.send_message((protocol.ENTER_NETNS, name), [netns_fd])
        self._netns_callbacks.setdefault(name, []).append(callback)

    def stop_netns_thread(self, name: str) -> None:
        """End the thread `name`, if it exists or is starting."""
        if name in self._netns_callbacks:
            self._netns_callbacks[name].append(lambda _: self.stop_netns_thread(name))
        elif name in self._netns_thread_ids:
            thread_id = self._netns_thread_ids.pop(name)
            self._remove_entry((protocol.NETNS_THREAD_ENTRY, name, thread_id))

    def preload_reaper_imports(self) -> None:
        """Make a reaper of release 0.1.0 import ctypes before its Python can be uninstalled.

        It imports ctypes at its first ENTER_NETNS. Descriptor 2 is not a namespace, so this request
        fails after the import.
        """
        self._channel.send_message((protocol.ENTER_NETNS, _PRELOAD_THREAD_NAME), [2])

    def _remove_entry(self, entry: protocol.ReaperEntry) -> None:
        self._channel.send_message((protocol.REMOVE_ENTRY, entry))

    def _on_message(self, message: tuple[str, Any], fds: list[int]) -> None:
        match message:
            case protocol.SYNCED, token:
                self._sync_callbacks.pop(token)()
            case protocol.ENTRY, (protocol.FD_ENTRY, owner, name) if fds:
                self._fds_by_owner.setdefault(owner, {})[name] = fds[0]
            case protocol.ENTRY, (protocol.EXIT_ENTRY, *fields):
                self._on_exit(ProcessExit(*fields))
            case protocol.ENTRY, (protocol.NETNS_THREAD_ENTRY, name, thread_id):
                self._on_netns_thread(name, thread_id)

    def _on_exit(self, exited: ProcessExit) -> None:
        if callback := self._exit_callbacks.pop(exited.pid, None):
            callback(exited)
        else:
            self._unclaimed_exits.append(exited)
            self._discard_unclaimed_exits()

    def _on_netns_thread(self, name: str, thread_id: int) -> None:
        self._netns_thread_ids[name] = thread_id
        for callback in self._netns_callbacks.pop(name, ()):
            callback(thread_id)
        if name == _PRELOAD_THREAD_NAME:
            self.stop_netns_thread(name)

    def _discard_unclaimed_exits(self) -> None:
        oldest_start_ns = min(self._spawn_start_times, default=float("inf"))
        exits = self._unclaimed_exits
        while exits and oldest_start_ns != RETAIN_ALL_EXITS:
            if exits[0].monotonic_ns >= oldest_start_ns and len(exits) <= MAX_UNCLAIMED_EXITS:
                return
            self.remove_exit(exits.popleft())
