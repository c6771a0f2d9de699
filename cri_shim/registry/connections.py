"""urllib3's pools and connections, extended with our dialer, stall detection and cancellation."""

import http.client
import io
import re
import socket
import ssl
from contextvars import ContextVar
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from cri_shim.registry.dialer import connect_socks, connect_tcp
from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import Origin
from cri_shim.registry.proxies import Proxy
from cri_shim.registry.stall_timeout import Cancellation, RequestTimedOut, StallDetectingReader
from cri_shim.registry.tls import convert_tls_error
from cri_shim.registry.types import Endpoint

_MAX_HEADER_COUNT = 10_000  # MAX_HEADER_BYTES is the effective limit
_HEADER_NAME_PATTERN = rb"[\w!#$%&'*+.^`|~-][\w!#$%&'*+.^`|~ -]*:"


class RequestContext:
    """The settings that a connection needs for one request, and the state that it reports back.

    `target` is the path and query, exactly as they are to be sent. This is not a dataclass, whose
    import would add a tenth to a worker's start time.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        origin: Origin,
        target: str,
        proxy: Proxy | None,
        cancellation: Cancellation,
        stall_timeout: float,
        first_byte_timeout: float | None,
    ) -> None:
        self.endpoint = endpoint
        self.origin = origin
        self.target = target
        self.proxy = proxy
        self.cancellation = cancellation
        self.stall_timeout = stall_timeout
        self.first_byte_timeout = first_byte_timeout
        self.is_new_connection = False
        self.is_tunnel_pending = False
        self.tunnel_status = 0
        """The status of the proxy's response to CONNECT."""
        self.reader: StallDetectingReader | None = None


current_request: ContextVar[RequestContext] = ContextVar("current_request")
"""Set around `urlopen`, which passes no per-request arguments to a connection."""


def create_pool_manager(
    proxy: Proxy | None, proxy_headers: dict[str, str], tls_context: ssl.SSLContext | None
) -> urllib3.PoolManager:
    """Create pools that connect with `tls_context`, through `proxy` if there is one."""
    options: dict[str, Any] = {"maxsize": 16, "ssl_context": tls_context}
    if proxy and not proxy.is_socks:
        manager: urllib3.PoolManager = urllib3.ProxyManager(
            str(proxy.origin), proxy_headers=proxy_headers, proxy_ssl_context=tls_context, **options
        )
    else:
        manager = urllib3.PoolManager(**options)
    manager.pool_classes_by_scheme = {"http": _HttpPool, "https": _HttpsPool}
    return manager


class _ResponseReader(io.BufferedReader):
    """Replaces the spaces in header names, so that such a header is only unknown, as in Go.

    http.client would discard it and all later headers, including Content-Length.
    """

    def readline(self, size: int | None = -1, /) -> bytes:
        line = super().readline(size)
        if match := re.match(_HEADER_NAME_PATTERN, line):
            return match[0].replace(b" ", b"_") + line[match.end() :]
        return line


class _RawResponse(http.client.HTTPResponse):
    """Reads through a StallDetectingReader, and skips every interim response."""

    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        request = current_request.get()
        self._is_tunnel = request.is_tunnel_pending
        request.reader = StallDetectingReader(
            sock,
            request.cancellation,
            request.stall_timeout,
            None if self._is_tunnel else request.first_byte_timeout,
        )
        self.fp.close()
        self.fp = _ResponseReader(request.reader, 16 << 10)

    def _read_status(self) -> tuple[str, int, str]:
        version, status, reason = super()._read_status()  # type: ignore[misc]
        if self._is_tunnel:
            current_request.get().tunnel_status = status
        # http.client skips 100, but would take 102 and 103 for the final response.
        return version, 100 if status < 200 else status, reason


class _HttpConnection(HTTPConnection):
    response_class = _RawResponse
    _handshake_socket: socket.socket | None = None

    def connect(self) -> None:
        request = current_request.get()
        request.is_new_connection = True
        self.max_response_headers = _MAX_HEADER_COUNT
        try:
            super().connect()
        except OSError as error:
            request.cancellation.raise_if_cancelled()
            raise _convert_connect_error(error, request) from None
        finally:
            if self._handshake_socket:
                request.cancellation.unregister_socket(self._handshake_socket)
                self._handshake_socket.close()

    def request(self, method: str, url: str, *arguments: Any, **options: Any) -> None:
        # urllib3 normalizes percent-escapes and dot segments, which invalidates a signed URL.
        prefix = "" if url.startswith("/") else "/".join(url.split("/", 3)[:3])
        super().request(method, prefix + current_request.get().target, *arguments, **options)

    def _new_conn(self) -> socket.socket:
        request = current_request.get()
        timeout = request.endpoint.dial_timeout
        if request.proxy and request.proxy.is_socks:
            sock = connect_socks(self.host, self.port, timeout, request.proxy)
        else:
            sock = connect_tcp(
                self._dns_host,
                self.port,
                timeout,
                request.cancellation,
                blocks_local_addresses=request.endpoint.blocks_local_addresses
                and not request.proxy,
            )
        self.sock = sock  # closed with the connection, if a later step fails
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(request.stall_timeout)
        self._handshake_socket = sock.dup()  # TLS wrapping detaches `sock` from its descriptor
        request.cancellation.register_socket(self._handshake_socket)
        return sock

    def _tunnel(self) -> None:
        request = current_request.get()
        request.is_tunnel_pending = True
        try:
            super()._tunnel()
        finally:
            request.is_tunnel_pending = False


class _HttpsConnection(_HttpConnection, HTTPSConnection):
    is_unused = False
    """Whether it was opened in advance, and has had no request."""

    @property
    def is_connected(self) -> bool:
        # urllib3 takes a readable socket for a closed one, but TLS 1.3 sends session tickets.
        return self.is_unused or super().is_connected

    def request(self, method: str, url: str, *arguments: Any, **options: Any) -> None:
        self.is_unused = False
        super().request(method, url, *arguments, **options)


class _HttpPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _HttpConnection


class _HttpsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _HttpsConnection

    def add_connection(self) -> None:
        """Connect with `current_request`, and keep the connection for the next request."""
        connection = self._get_conn()
        assert isinstance(connection, _HttpsConnection)
        try:
            if connection.is_closed:
                connection.connect()
                connection.is_unused = True
        except BaseException:
            connection.close()
            raise
        finally:
            self._put_conn(connection)


def open_pooled_connection(manager: urllib3.PoolManager, request: RequestContext) -> None:
    """Add to `manager` a direct connection to the HTTPS origin of `request`, and send nothing."""
    pool = manager.connection_from_url(request.origin.root_url)
    assert isinstance(pool, _HttpsPool)
    with current_request.set(request):
        pool.add_connection()


def _convert_connect_error(error: OSError, request: RequestContext) -> FetchError:
    """Name the peer, which is often the registry's storage, its token server or a proxy."""
    peer = request.origin.address
    if proxy := request.proxy:
        status = request.tunnel_status
        if status > 200:
            return FetchError(
                "unavailable" if status >= 500 else "denied",
                f"the proxy {proxy.origin.host} answered {status} "
                f"{http.client.responses.get(status, '')} for {peer}",
            )
        has_route = status == 200 or proxy.is_socks
        peer = f"{f'{peer} through ' if has_route else ''}the proxy {proxy.origin.address}"
    prefix = f"cannot connect to {peer}: "
    if isinstance(error, ssl.SSLError):
        return convert_tls_error(error, prefix, request.endpoint.config_path)
    if isinstance(error, TimeoutError):
        return RequestTimedOut("unavailable", f"{prefix}timed out")
    return FetchError("unavailable", prefix + (error.strerror or str(error))[:200])
