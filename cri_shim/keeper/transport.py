"""Marshalled messages with file descriptors over Unix sockets.

`marshal` is safe here because only root can reach these sockets, and unlike `json` it is built in
and costs no memory.
"""

import marshal
import os
import sys
lazy from asyncio import AbstractEventLoop
lazy from collections.abc import Callable, Iterable, Iterator, Sequence
lazy from typing import Any

from cri_shim.keeper.minimal_stdlib import deque, socket
from cri_shim.keeper.protocol import MARSHAL_VERSION, MAX_MESSAGE_BYTES
lazy from cri_shim.keeper.event_loop import EventLoop

_MAX_FDS = 8
_FD_BYTES = 4


class MessageChannel:
    """One end of a SOCK_SEQPACKET connection. Sending never blocks, and preserves order."""

    def __init__(
        self,
        loop: EventLoop | AbstractEventLoop,
        connection: socket.socket,
        on_message: Callable[[Any, list[int]], None],
        on_close: Callable[[], None],
    ) -> None:
        """`on_message` gets each message on `connection`, and owns its descriptors."""
        self._loop = loop
        self._socket = connection
        self._on_message = on_message
        self._on_close = on_close
        self._send_queue: deque[tuple[bytes, list[int]]] = deque()
        self._lazy_messages: Iterator[tuple[Any, Sequence[int]]] | None = None
        self.sent_count = 0
        self.is_closed = False
        self.has_lost_fds = False
        """Whether the latest message lost descriptors because this process is at RLIMIT_NOFILE."""
        connection.setblocking(False)
        loop.add_reader(connection.fileno(), self.receive_message)

    @property
    def has_backlog(self) -> bool:
        return bool(self._send_queue)

    @property
    def backlog_count(self) -> int:
        return len(self._send_queue)

    def send_message(self, message: Any, fds: Sequence[int] = ()) -> None:
        """Send or queue `message` with `fds`, which the caller still owns.

        A message to a closed peer is dropped. Raise ValueError above MAX_MESSAGE_BYTES.
        """
        data = marshal.dumps(message, MARSHAL_VERSION)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a keeper message of {len(data)} bytes exceeds {MAX_MESSAGE_BYTES}")
        if not self.is_closed and (self._send_queue or not self._try_send(data, fds)):
            self._send_queue.append((data, [os.dup(fd) for fd in fds]))
            self._loop.add_writer(self._socket.fileno(), self._flush_queue)

    def send_lazily(self, messages: Iterator[tuple[Any, Sequence[int]]]) -> None:
        """Send each (message, fds) of `messages`, queueing at most one at a time.

        Those passed to `send_message` may overtake those that `messages` has not yet produced.
        """
        self._lazy_messages = messages
        self._flush_queue()

    def receive_message(self) -> bool:
        """Pass one message to `on_message`, and return whether there was one."""
        try:
            data, fds, self.has_lost_fds = receive_with_fds(self._socket, MAX_MESSAGE_BYTES)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            # The peer closed with unread messages. Those that it sent must be read now, because
            # libuv stops polling a socket after an error.
            while not self.is_closed and self.receive_message():
                pass
            return False
        if not data:
            self.close()
            return False
        self._on_message(marshal.loads(data), fds)
        return True

    def close(self) -> None:
        """Close the socket, discard queued messages and call `on_close`, once."""
        if self.is_closed:
            return
        self.is_closed = True
        self._lazy_messages = None
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        while self._send_queue:
            _, fds = self._send_queue.pop()
            close_fds(fds)
        self._on_close()

    def _flush_queue(self) -> None:
        while self._send_queue and self._try_send(*self._send_queue[0]):
            _, fds = self._send_queue.popleft()
            close_fds(fds)
        while self._lazy_messages and not self._send_queue:
            if item := next(self._lazy_messages, None):
                self.send_message(*item)
            else:
                self._lazy_messages = None
        if not self._send_queue:
            self._loop.remove_writer(self._socket.fileno())

    def _try_send(self, data: bytes, fds: Sequence[int]) -> bool:
        try:
            send_with_fds(self._socket, data, fds)
        except BlockingIOError:
            return False
        except ConnectionError:
            pass  # `receive_message` reads end of file after the peer's remaining messages
        self.sent_count += 1
        return True


def listen_on_path(path: str, socket_type: int) -> int:
    """Return the descriptor of a non-blocking socket of `socket_type` that listens on `path`."""
    return _open_socket(path, socket_type, _bind_and_listen).detach()


def connect_to_path(path: str) -> socket.socket:
    """Return a non-blocking SOCK_SEQPACKET socket that is connected to `path`."""
    return _open_socket(path, socket.SOCK_SEQPACKET, socket.socket.connect)


def accept_connection(listener_fd: int) -> socket.socket:
    """Accept a non-blocking connection on `listener_fd`, which the caller still owns."""
    listener = socket.socket(fileno=listener_fd)
    try:
        fd, _ = listener._accept()  # type: ignore[attr-defined]
    finally:
        listener.detach()
    os.set_blocking(fd, False)
    return socket.socket(fileno=fd)


def send_with_fds(connection: socket.socket, data: bytes, fds: Sequence[int]) -> None:
    """Send `data` on `connection`, with `fds` as SCM_RIGHTS."""
    packed_fds = b"".join(fd.to_bytes(_FD_BYTES, sys.byteorder) for fd in fds)
    connection.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed_fds)])


def receive_with_fds(connection: socket.socket, max_bytes: int) -> tuple[bytes, list[int], bool]:
    """Return up to `max_bytes` from `connection`, their descriptors, and whether any were lost."""
    control_bytes = socket.CMSG_SPACE(_FD_BYTES * _MAX_FDS)
    data, control, flags, _ = connection.recvmsg(max_bytes, control_bytes, socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, packed_fds in control for fd in memoryview(packed_fds).cast("i")]
    return data, fds, bool(flags & socket.MSG_CTRUNC)


def close_fds(fds: Iterable[int]) -> None:
    """Close each of `fds`."""
    for fd in fds:
        os.close(fd)


def _open_socket(
    path: str, socket_type: int, use_address: Callable[[socket.socket, str], None]
) -> socket.socket:
    """Address `path` through /proc/self/fd, because it may exceed the 107 bytes of sun_path."""
    directory_fd = os.open(os.path.dirname(path), os.O_PATH)
    try:
        new_socket = socket.socket(socket.AF_UNIX, socket_type | socket.SOCK_NONBLOCK)
        try:
            use_address(new_socket, f"/proc/self/fd/{directory_fd}/{os.path.basename(path)}")
        except OSError:
            new_socket.close()
            raise
        return new_socket
    finally:
        os.close(directory_fd)


def _bind_and_listen(listener: socket.socket, address: str) -> None:
    listener.bind(address)
    listener.listen()
