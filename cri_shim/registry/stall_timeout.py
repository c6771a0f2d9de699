"""Stall detection and cancellation for blocking sockets.

A thread cannot be interrupted, so each wait wakes up every POLL_INTERVAL_SECONDS to check for
cancellation.
"""

import io
import select
import socket
import ssl
import threading
import time
from collections.abc import Buffer
from contextlib import suppress
from typing import override

from cri_shim.registry.errors import FetchError

MIN_BYTES_PER_SECOND = 1024
MAX_HEADER_BYTES = 256 << 10
POLL_INTERVAL_SECONDS = 0.2


class RequestCancelled(Exception):
    """The pull that made the request has ended."""


class RequestTimedOut(FetchError):
    """A connection or a response took too long."""


class ResponseStalled(RequestTimedOut):
    """A response arrived too slowly."""


class Cancellation:
    """Lets any thread cancel the requests of one pull."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()

    def cancel(self) -> None:
        """Make current and future waits raise RequestCancelled."""
        with self._lock:
            self._event.set()
            for sock in self._sockets:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def raise_if_cancelled(self) -> None:
        """Raise RequestCancelled if `cancel` was called."""
        if self._event.is_set():
            raise RequestCancelled

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until cancelled."""
        self._event.wait(seconds)
        self.raise_if_cancelled()

    def register_socket(self, sock: socket.socket) -> None:
        """Have `cancel` shut down `sock`, to interrupt library calls such as a TLS handshake."""
        with self._lock:
            self.raise_if_cancelled()
            self._sockets.add(sock)

    def unregister_socket(self, sock: socket.socket) -> None:
        """Undo `register_socket` for `sock`."""
        with self._lock:
            self._sockets.discard(sock)


class StallDetectingReader(io.RawIOBase):
    """The stream from which one response is parsed. Only time spent waiting counts as a stall."""

    def __init__(
        self,
        sock: socket.socket,
        cancellation: Cancellation,
        stall_timeout: float,
        first_byte_timeout: float | None,
    ) -> None:
        self.first_byte_timeout = first_byte_timeout
        """Replaces `stall_timeout` until it is set to None."""
        self.remaining_bytes = MAX_HEADER_BYTES
        """How much more may be received before the parser must produce body bytes."""
        self._socket = sock
        self._cancellation = cancellation
        self._stall_timeout = stall_timeout
        self._waited_seconds = 0.0
        self._received_bytes = 0
        self._deferred_error: OSError | None = None
        # http.client closes the socket before the body of a "Connection: close" response is read.
        self._socket_reference = sock.makefile("rb", buffering=0)
        self._previous_timeout = sock.gettimeout()
        sock.settimeout(0)

    @override
    def readable(self) -> bool:
        return True

    @override
    def close(self) -> None:
        if not self.closed:
            with suppress(OSError):
                self._socket.settimeout(self._previous_timeout)
            self._socket_reference.close()
        super().close()

    @override
    def readinto(self, buffer: Buffer) -> int:
        self._cancellation.raise_if_cancelled()
        if self.remaining_bytes <= 0:
            raise FetchError("refused", f"the headers exceed the limit of {MAX_HEADER_BYTES} bytes")
        silent_seconds = 0.0
        while (count := self._receive_available(memoryview(buffer))) is None:
            self._raise_if_stalled(silent_seconds)
            silent_seconds += self._wait_readable()
        self._received_bytes += count
        self.remaining_bytes -= count
        return count

    def end_first_byte_wait(self) -> None:
        """Apply `stall_timeout` from now on."""
        if self.first_byte_timeout is not None:
            self.first_byte_timeout = None
            self._waited_seconds = 0

    def _receive_available(self, buffer: memoryview) -> int | None:
        """Fill `buffer` without blocking, or return None. One TLS read returns only 16 KiB."""
        if self._deferred_error:
            raise self._deferred_error
        count = 0
        try:
            while count < len(buffer) and (size := self._socket.recv_into(buffer[count:])):
                count += size
        except BlockingIOError, ssl.SSLWantReadError:
            return count or None
        except OSError as error:
            if not count:
                raise
            self._deferred_error = error.with_traceback(None)
        return count

    def _wait_readable(self) -> float:
        """Wait for at most one poll interval, and return the elapsed seconds."""
        start_time = time.monotonic()
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.poll(min(self._stall_timeout, POLL_INTERVAL_SECONDS) * 1000)
        self._cancellation.raise_if_cancelled()
        elapsed_seconds = time.monotonic() - start_time
        self._waited_seconds += elapsed_seconds
        return elapsed_seconds

    def _raise_if_stalled(self, silent_seconds: float) -> None:
        if self.first_byte_timeout is not None:
            if self._waited_seconds >= self.first_byte_timeout:
                message = (
                    f"timed out: no first byte within {self.first_byte_timeout:g} s "
                    "(pull.first_byte_seconds)"
                )
                raise FetchError("unavailable", message, is_retryable=False)
            return
        is_window_complete = self._waited_seconds >= self._stall_timeout
        is_too_slow = self._received_bytes < self._waited_seconds * MIN_BYTES_PER_SECOND
        if silent_seconds >= self._stall_timeout or (is_window_complete and is_too_slow):
            raise ResponseStalled(
                "unavailable",
                f"stalled: timed out at less than {MIN_BYTES_PER_SECOND} bytes a second "
                f"for {self._stall_timeout:g} s (pull.stall_seconds)",
            )
        if is_window_complete:
            self._waited_seconds = 0
            self._received_bytes = 0
