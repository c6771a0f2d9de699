"""systemd's readiness and watchdog notifications (sd_notify)."""

import asyncio
import os
import socket
from contextlib import suppress


class SystemdNotifier:
    """A client of NOTIFY_SOCKET. It sends nothing if that variable is unset."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6

    def send_state(self, *assignments: str) -> None:
        """Send `assignments`, such as READY=1, in one datagram. Errors are ignored."""
        if self._address:
            socket_type = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            lines = (" ".join(assignment.splitlines()) for assignment in assignments)
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket_type) as sender:
                sender.sendto("\n".join(lines).encode(errors="replace"), self._address)

    def start_watchdog_pings(self) -> None:
        """Ping four times per watchdog interval, so that one lost datagram is harmless."""
        if self._watchdog_seconds:
            self.send_state("WATCHDOG=1")
            asyncio.get_running_loop().call_later(
                self._watchdog_seconds / 4, self.start_watchdog_pings
            )
