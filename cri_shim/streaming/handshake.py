"""The HTTP upgrade request, which carries a token and selects a transport and a protocol."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

import h11

from cri_shim.api import cri_pb2 as cri
from cri_shim.streaming.request_cache import CachedRequest, RequestCache
from cri_shim.streaming.tcp_connection import TcpConnection

MAX_HEAD_BYTES = 64 << 10
HANDSHAKE_TIMEOUT_SECONDS = 30
MAX_CHANNEL_PORTS = 64  # each takes two of a WebSocket's one-character channel numbers

TUNNEL_PROTOCOL = "SPDY/3.1+portforward.k8s.io"
_SPDY_PORT_FORWARD_PROTOCOLS = ("portforward.k8s.io",)
_SPDY_COMMAND_PROTOCOLS = (
    "v4.channel.k8s.io",
    "v3.channel.k8s.io",
    "v2.channel.k8s.io",
    "channel.k8s.io",
)
_CHANNEL_PROTOCOLS = tuple(
    f"{version}{encoding}channel.k8s.io"
    for version in ("v5.", "v4.", "v3.", "v2.", "")
    for encoding in ("", "base64.")
)
_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"

Headers = Sequence[tuple[str, str]]


class Upgrade(NamedTuple):
    """A negotiated upgrade. `response` is the HTTP 101 response, which is not yet sent."""

    cached_request: CachedRequest
    is_websocket: bool
    protocol: str
    response: bytes

    @property
    def version(self) -> int:
        return int(self.protocol[1]) if self.protocol.startswith("v") else 1


class HandshakeRejected(Exception):
    """An upgrade request that is answered with the HTTP error `status`."""

    def __init__(self, status: int, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers

    def encode_response(self) -> bytes:
        """Return the HTTP response, with the message as its body."""
        body = f"{self}\n".encode()
        body_headers = [
            ("Content-Type", "text/plain; charset=utf-8"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        return _encode_response_head(self.status, [*self.headers, *body_headers]) + body


async def negotiate_upgrade(
    connection: TcpConnection, request_cache: RequestCache
) -> Upgrade | None:
    """Read a request from `connection` and consume its token in `request_cache`.

    Return None after sending an error response.
    """
    try:
        return _select_upgrade(await _read_request(connection), request_cache)
    except HandshakeRejected as rejection:
        connection.write(rejection.encode_response())
        return None


async def _read_request(connection: TcpConnection) -> h11.Request:
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES - 1)
    remaining_bytes = MAX_HEAD_BYTES
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
            while (event := parser.next_event()) is h11.NEED_DATA:
                data = await connection.read()
                parser.receive_data(data[:remaining_bytes])
                connection.push_back(data[remaining_bytes:])
                remaining_bytes -= len(data)
    except TimeoutError:
        raise HandshakeRejected(408, f"no request in {HANDSHAKE_TIMEOUT_SECONDS} s") from None
    except h11.RemoteProtocolError as error:
        raise HandshakeRejected(error.error_status_hint, f"malformed request: {error}") from error
    if not isinstance(event, h11.Request):
        raise HandshakeRejected(400, "no request")
    connection.push_back(parser.trailing_data[0])
    return event


def _select_upgrade(request: h11.Request, request_cache: RequestCache) -> Upgrade:
    if request.method not in (b"GET", b"POST"):
        raise HandshakeRejected(
            405, f"method {request.method.decode()!r} is not GET or POST", [("Allow", "GET, POST")]
        )
    cached_request = request_cache.consume_token(request.target.decode("latin-1").partition("?")[0])
    if not cached_request:
        raise HandshakeRejected(404, "this URL is unknown, has been used, or has expired")
    if "upgrade" in map(str.lower, _get_header_values(request, b"connection")):
        transports = [name.lower() for name in _get_header_values(request, b"upgrade")]
        if "websocket" in transports:
            return _accept_websocket(request, cached_request)
        if "spdy/3.1" in transports:
            return _accept_spdy(request, cached_request)
    raise HandshakeRejected(400, "the request must ask for an upgrade to SPDY/3.1 or websocket")


def _accept_spdy(request: h11.Request, cached_request: CachedRequest) -> Upgrade:
    offered = _get_header_values(request, b"x-stream-protocol-version")
    if not offered:
        raise HandshakeRejected(400, "the header X-Stream-Protocol-Version is required")
    is_port_forward = isinstance(cached_request.request, cri.PortForwardRequest)
    protocol = _select_protocol(
        offered, _SPDY_PORT_FORWARD_PROTOCOLS if is_port_forward else _SPDY_COMMAND_PROTOCOLS
    )
    headers = [("Upgrade", "SPDY/3.1"), ("X-Stream-Protocol-Version", protocol)]
    return Upgrade(cached_request, False, protocol, _encode_upgrade_response(headers))


def _accept_websocket(request: h11.Request, cached_request: CachedRequest) -> Upgrade:
    if _get_header_values(request, b"sec-websocket-version") != ["13"]:
        raise HandshakeRejected(
            400, "Sec-WebSocket-Version must be 13", [("Sec-WebSocket-Version", "13")]
        )
    key = ",".join(_get_header_values(request, b"sec-websocket-key"))
    if not re.fullmatch(r"[A-Za-z0-9+/=]+", key):
        raise HandshakeRejected(400, "the header Sec-WebSocket-Key is missing or malformed")
    digest = hashlib.sha1((key + _WEBSOCKET_GUID).encode(), usedforsecurity=False).digest()
    headers = [
        ("Upgrade", "websocket"),
        ("Sec-WebSocket-Accept", base64.b64encode(digest).decode()),
    ]
    ports = (
        cached_request.request.port
        if isinstance(cached_request.request, cri.PortForwardRequest)
        else None
    )
    protocol = ""
    if offered := _get_header_values(request, b"sec-websocket-protocol"):
        protocol = _select_protocol(
            offered, _CHANNEL_PROTOCOLS if ports is None else (TUNNEL_PROTOCOL, *_CHANNEL_PROTOCOLS)
        )
        headers.append(("Sec-WebSocket-Protocol", protocol))
    if (
        ports is not None
        and protocol != TUNNEL_PROTOCOL
        and not 0 < len(ports) <= MAX_CHANNEL_PORTS
    ):
        raise HandshakeRejected(
            400, f"the request has {len(ports)} ports; expected 1 to {MAX_CHANNEL_PORTS}"
        )
    return Upgrade(cached_request, True, protocol, _encode_upgrade_response(headers))


def _select_protocol(offered: Sequence[str], supported: Sequence[str]) -> str:
    for protocol in offered:
        if protocol in supported:
            return protocol
    accepted_headers = [("X-Accepted-Stream-Protocol-Versions", protocol) for protocol in supported]
    raise HandshakeRejected(
        403, f"no protocol in common: offer one of {', '.join(supported)}", accepted_headers
    )


def _get_header_values(request: h11.Request, name: bytes) -> list[str]:
    """Return the values of the header `name`, whether repeated or comma-separated."""
    joined_values = b",".join(value for key, value in request.headers if key == name)
    return [value for part in joined_values.decode("latin-1").split(",") if (value := part.strip())]


def _encode_upgrade_response(headers: Headers) -> bytes:
    return _encode_response_head(101, [("Connection", "Upgrade"), *headers])


def _encode_response_head(status: int, headers: Headers) -> bytes:
    """No value in `headers` may come from the client, because none is escaped."""
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *map(": ".join, headers)]
    return "\r\n".join([*lines, "", ""]).encode()
