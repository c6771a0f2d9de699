"""A slow or faulty link in front of a test registry."""

import base64
import json
import os
import re
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple, Self

import urllib3

from testing.registry import Registry

_WRITE_BYTES = 1 << 18
_FORWARDED_HEADERS = ("Content-Type", "Content-Length", "Docker-Content-Digest")


class BlobRequest(NamedTuple):
    """A GET of the bytes from `start` to `end` of the blob `digest`."""

    digest: str
    start: int
    end: int


class RegistryProxy(ThreadingHTTPServer):
    """Serves the content of `registry` on `port`, or a free port. Use it as a context manager.

    Each response waits `delay` seconds, and all connections share `bytes_per_second`, unless 0.
    The attributes may change at any time.
    """

    request_queue_size = 128

    def __init__(
        self, registry: Registry, delay: float = 0, bytes_per_second: float = 0, port: int = 0
    ) -> None:
        super().__init__(("127.0.0.1", port), _ProxyHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.registry = registry
        self.delay = delay
        self.bytes_per_second = bytes_per_second
        self.supports_ranges = True
        self.withheld_ranges: dict[str, range] = {}
        """By digest, the bytes at which a response ends early."""
        self.corrupt_ranges: dict[str, range] = {}
        """By digest, the bytes that are inverted."""
        self.password = ""
        """If set, requests need one of `tokens`, which /token issues for this password."""
        self.tokens: set[str] = set()
        self.blob_requests: list[BlobRequest] = []
        self.sent_bytes = 0
        self.upstream = urllib3.PoolManager(maxsize=8)
        self._link_lock = threading.Lock()
        self._link_free_time = 0.0

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def wait_for_link(self, byte_count: int) -> None:
        """Sleep until the link has carried `byte_count` more bytes."""
        with self._link_lock:
            self.sent_bytes += byte_count
            if not self.bytes_per_second:
                return
            # Up to 2 ms of credit makes up for late wake-ups.
            start_time = max(self._link_free_time, time.monotonic() - 0.002)
            end_time = start_time + byte_count / self.bytes_per_second
            self._link_free_time = end_time
        time.sleep(max(end_time - time.monotonic(), 0))


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: RegistryProxy

    def do_GET(self) -> None:
        proxy = self.server
        time.sleep(proxy.delay)
        path = self.path.partition("?")[0]
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path == "/token":
            self._issue_token()
        elif proxy.password and token not in proxy.tokens:
            challenge = f'Bearer realm="http://{proxy.address}/token"'
            self._send_body(401, b"", {"WWW-Authenticate": challenge})
        elif match := re.search("/blobs/sha256:([0-9a-f]{64})$", path):
            self._send_blob(match[1])
        else:
            headers = {"Accept": ", ".join(self.headers.get_all("Accept", ["*/*"]))}
            reply = proxy.upstream.request("GET", proxy.registry.url + path, headers=headers)
            forwarded = {x: reply.headers[x] for x in _FORWARDED_HEADERS if x in reply.headers}
            self._send_body(reply.status, reply.data, forwarded)

    do_HEAD = do_GET  # noqa: N815

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: object) -> None:
        """Discard the access log."""

    def _issue_token(self) -> None:
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        if login.decode().partition(":")[2] != self.server.password:
            self._send_body(401, b"", {})
            return
        self.server.tokens.add(token := os.urandom(8).hex())
        self._send_body(200, json.dumps({"token": token}).encode(), {})

    def _send_headers(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_body(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self._send_headers(status, headers | {"Content-Length": str(len(body))})
        if self.command == "GET":
            self.wfile.write(body)

    def _send_blob(self, hex_digest: str) -> None:
        proxy = self.server
        blobs_directory = proxy.registry.storage_directory / "docker/registry/v2/blobs/sha256"
        if not (path := blobs_directory / hex_digest[:2] / hex_digest / "data").exists():
            self._send_body(404, b"", {})
            return
        size = path.stat().st_size
        request = BlobRequest(f"sha256:{hex_digest}", 0, size)
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        headers = {}
        if match and proxy.supports_ranges:
            request = request._replace(
                start=int(match[1]), end=min(int(match[2] or size) + 1, size)
            )
            headers["Content-Range"] = f"bytes {request.start}-{request.end - 1}/{size}"
        length = {"Content-Length": str(request.end - request.start)}
        self._send_headers(206 if headers else 200, headers | length)
        if self.command == "GET":
            proxy.blob_requests.append(request)
            with path.open("rb") as file:
                self._send_range(file.fileno(), request)

    def _send_range(self, fd: int, request: BlobRequest) -> None:
        proxy = self.server
        digest, offset, end = request
        withheld = proxy.withheld_ranges.get(digest, range(0))
        if offset < withheld.stop and withheld.start < end:
            end = withheld.start
            self.close_connection = True
        while offset < end:
            count = min(end - offset, _WRITE_BYTES)
            proxy.wait_for_link(count)
            if corrupt := proxy.corrupt_ranges.get(digest):
                data = bytearray(os.pread(fd, count, offset))
                for position in range(
                    max(corrupt.start, offset), min(corrupt.stop, offset + count)
                ):
                    data[position - offset] ^= 0xFF
                self.wfile.write(data)
                offset += count
            else:
                offset += os.sendfile(self.connection.fileno(), fd, offset, count)
