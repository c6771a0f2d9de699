"""The single-use tokens that are the streaming server's only authentication."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget
from cri_shim.errors import InvalidRequest, ResourceExhausted

TOKEN_TTL_SECONDS = 60
MAX_PENDING_REQUESTS = 1000

StreamingRequest = cri.ExecRequest | cri.AttachRequest | cri.PortForwardRequest
_PATH_PREFIXES = {
    cri.ExecRequest: "exec",
    cri.AttachRequest: "attach",
    cri.PortForwardRequest: "portforward",
}


class CachedRequest(NamedTuple):
    """A request that waits for its client, until `expires_at` on the cache's clock."""

    request: StreamingRequest
    target: RequestTarget
    expires_at: float


class RequestCache:
    """Pending streaming requests, by the URL path that contains their token."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._requests_by_path: dict[str, CachedRequest] = {}  # oldest first

    def insert_request(self, request: StreamingRequest, target: RequestTarget) -> str:
        """Store `request` and its audit `target`, and return a URL path that serves it once.

        Raise InvalidRequest, or ResourceExhausted if MAX_PENDING_REQUESTS are pending.
        """
        _validate_request(request)
        self._remove_expired()
        if len(self._requests_by_path) >= MAX_PENDING_REQUESTS:
            raise ResourceExhausted(f"{MAX_PENDING_REQUESTS} streaming URLs are waiting to be used")
        path = f"/{_PATH_PREFIXES[type(request)]}/{os.urandom(16).hex()}"
        self._requests_by_path[path] = CachedRequest(
            request, target, self._clock() + TOKEN_TTL_SECONDS
        )
        return path

    def consume_token(self, path: str) -> CachedRequest | None:
        """Remove and return the request for `path`, or None if it is unknown or expired."""
        self._remove_expired()
        return self._requests_by_path.pop(path, None)

    def _remove_expired(self) -> None:
        while self._requests_by_path:
            path, oldest = next(iter(self._requests_by_path.items()))
            if oldest.expires_at > self._clock():
                return
            del self._requests_by_path[path]


def _validate_request(request: StreamingRequest) -> None:
    if isinstance(request, cri.PortForwardRequest):
        for port in request.port:
            if not 0 < port < 1 << 16:
                raise InvalidRequest(f"port {port} is not between 1 and 65535")
    elif request.tty and request.stderr:
        raise InvalidRequest("tty and stderr cannot both be true: a terminal has one output")
    elif not (request.stdin or request.stdout or request.stderr):
        raise InvalidRequest("one of stdin, stdout and stderr must be true")
    elif isinstance(request, cri.ExecRequest) and not request.cmd:
        raise InvalidRequest("cmd is empty")
