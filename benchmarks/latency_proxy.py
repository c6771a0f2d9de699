"""A TCP proxy that adds latency, since not every kernel has netem."""

import queue
import socket
import threading
import time
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Self

_CHUNK_BYTES = 1 << 18
_MAX_CHUNKS_IN_FLIGHT = 256


class LatencyProxy(ThreadingTCPServer):
    """Forwards connections to `target_port` on loopback, with `round_trip_seconds` of latency."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target_port: int, round_trip_seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), _ConnectionHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.target_port = target_port
        self.round_trip_seconds = round_trip_seconds

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _ConnectionHandler(BaseRequestHandler):
    server: LatencyProxy

    def handle(self) -> None:
        time.sleep(self.server.round_trip_seconds)  # the TCP handshake
        delay = self.server.round_trip_seconds / 2
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            upload = threading.Thread(
                target=_forward_stream, args=(self.request, target, delay), daemon=True
            )
            upload.start()
            _forward_stream(target, self.request, delay)
            upload.join()


def _forward_stream(source: socket.socket, destination: socket.socket, delay: float) -> None:
    """Send each chunk of `source` to `destination`, `delay` seconds after it was received."""
    chunks: queue.Queue[tuple[float, bytes]] = queue.Queue(_MAX_CHUNKS_IN_FLIGHT)

    def receive_chunks() -> None:
        with suppress(OSError):
            while data := source.recv(_CHUNK_BYTES):
                chunks.put((time.monotonic() + delay, data))
        chunks.put((0, b""))

    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=receive_chunks, daemon=True).start()
    for send_time, data in iter(chunks.get, (0, b"")):
        time.sleep(max(send_time - time.monotonic(), 0))
        with suppress(OSError):  # after `destination` has closed, `source` is only drained
            destination.sendall(data)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_WR)
