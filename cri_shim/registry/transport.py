"""Single HTTP requests on urllib3, with an endpoint's proxy and TLS settings."""

import base64
import http.client
import logging
import re
import ssl
import string
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Self
from urllib.parse import quote, unquote, urlsplit

import urllib3
from urllib3.exceptions import DecodeError, HTTPError, InsecureRequestWarning, InvalidHeader

from cri_shim import __version__
from cri_shim.registry.connections import (
    RequestContext,
    create_pool_manager,
    current_request,
    open_pooled_connection,
)
from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import Origin
from cri_shim.registry.proxies import Proxy, parse_proxy, select_proxy
from cri_shim.registry.stall_timeout import MAX_HEADER_BYTES, Cancellation, ResponseStalled
from cri_shim.registry.tls import (
    TlsRejected,
    UntrustedCertificate,
    convert_tls_error,
    create_tls_context,
    load_system_certificates,
)
from cri_shim.registry.types import Endpoint, TlsSettings

_BODY_PREFIX_BYTES = 16 << 10
# With the default stall timeout, this gives containerd's 30 s for the response headers.
_SLOW_ORIGIN_TIMEOUT_FACTOR = 1.5
_PRECONNECT_WAIT_SECONDS = 1
_DEFAULT_HEADERS = {"User-Agent": f"cri-shim/{__version__}", "Accept": "*/*"}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

logging.getLogger("urllib3").propagate = False  # its messages quote signed URLs
urllib3.disable_warnings(InsecureRequestWarning)  # skip_verify is an explicit setting


class InvalidResponse(FetchError):
    """The server accepted the connection, but sent no valid HTTP response."""


class HttpResponse:
    """A response whose body is not read yet. Use it as a context manager."""

    def __init__(self, response: urllib3.BaseHTTPResponse, request: RequestContext) -> None:
        assert request.reader
        self._response = response
        self._reader = request.reader
        self._config_path = request.endpoint.config_path
        self.origin = request.origin
        self.url = f"{request.origin}{request.target}"
        self.status = response.status
        self.headers = response.headers
        self.is_encoded = self.get_header("content-encoding").lower() not in ("", "identity")
        length = self.get_header("content-length").partition(",")[0].strip()
        has_length = length.isdecimal() and len(length) < 20
        is_chunked = "transfer-encoding" in self.headers
        self.content_length = int(length) if has_length and not is_chunked else None
        """The length of the body before its Content-Encoding is decoded."""
        if not self.is_success:
            self._reader.end_first_byte_wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    def close(self) -> None:
        """Return the connection to its pool, after closing it if the body is unread."""
        if self._response.length_remaining == 0:
            self._response.drain_conn()
        self._response.close()
        self._response.release_conn()

    def get_header(self, name: str) -> str:
        """Return the first value of the header `name`, or ""."""
        return next(iter(self.headers.getlist(name)), "").strip()

    def read_chunks(self, chunk_size: int = 1 << 16, *, decode: bool = True) -> Iterator[bytes]:
        """Yield the body as it arrives, in chunks of at most `chunk_size` bytes.

        With `decode=False`, the Content-Encoding is ignored. Raise FetchError if the body is
        truncated, stalls or cannot be decoded.
        """
        decode = decode and self.is_encoded
        try:
            while True:
                self._reader.remaining_bytes = MAX_HEADER_BYTES + chunk_size
                if not (chunk := self._response.read1(chunk_size, decode_content=decode)):
                    return
                self._reader.end_first_byte_wait()
                yield chunk
        except DecodeError:
            encoding = self.get_header("content-encoding")
            raise FetchError("corrupt", f"the body is not valid {encoding!r} data") from None
        except HTTPError as error:
            prefix = "the body is truncated: "
            raise _convert_http_error(error, prefix, self._config_path) from None

    def read_body_prefix(self) -> bytes:
        """Return the start of an error or redirect body, ignoring read errors."""
        prefix = b""
        with suppress(FetchError):
            for chunk in self.read_chunks(_BODY_PREFIX_BYTES):
                if len(prefix := prefix + chunk) >= _BODY_PREFIX_BYTES:
                    break
        return prefix


class HttpTransport:
    """The connection pools of one pull. Thread-safe."""

    def __init__(self, proxy_environment: Mapping[str, str], stall_timeout: float) -> None:
        self.cancellation = Cancellation()
        self._proxy_environment = proxy_environment
        self._stall_timeout = stall_timeout
        self._managers: dict[tuple[Proxy | None, TlsSettings | None], urllib3.PoolManager] = {}
        self._accepted_tls: dict[tuple[Origin, TlsSettings], TlsSettings] = {}
        self._slow_origins: set[Origin] = set()
        self._preconnect_thread: threading.Thread | None = None

    def close(self) -> None:
        """Close idle connections, and make requests in other threads raise RequestCancelled."""
        self.cancellation.cancel()
        for manager in list(self._managers.values()):
            for key in manager.pools.keys():  # noqa: SIM118  # the container forbids iteration
                if pool := manager.pools.get(key):
                    pool.close()

    def send_request(
        self,
        endpoint: Endpoint,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        first_byte_timeout: float | None = None,
    ) -> HttpResponse:
        """Send one request with the TLS and proxy settings of `endpoint`, but not its headers.

        `first_byte_timeout` replaces the stall timeout until the body starts. Redirects are not
        followed. Raise FetchError if no response arrives. After a timeout, later requests to that
        origin wait longer: a pull-through cache may be slow to answer.
        """
        if thread := self._preconnect_thread:
            self._preconnect_thread = None
            thread.join(_PRECONNECT_WAIT_SECONDS)
        request = self._create_request(endpoint, url, first_byte_timeout)
        origin = request.origin
        fields = _merge_headers({**_get_userinfo_headers(url), **headers})
        *candidates, last_candidate = self._list_tls_candidates(origin, endpoint.tls)
        for settings in candidates:
            with suppress(TlsRejected):
                response = self._send_with_tls_settings(request, settings, method, fields, body)
                self._accepted_tls[origin, endpoint.tls] = settings
                return response
        return self._send_with_tls_settings(request, last_candidate, method, fields, body)

    def preconnect(self, endpoint: Endpoint) -> None:
        """Start to connect to `endpoint` in a thread, which saves the next request two round trips.

        It does nothing unless `endpoint` is reached over HTTPS without a proxy.
        """

        def open_connection() -> None:
            with suppress(Exception):  # The request connects again, and reports the error.
                request = self._create_request(endpoint, endpoint.url, None)
                if request.origin.scheme == "https" and not request.proxy:
                    settings = self._list_tls_candidates(request.origin, endpoint.tls)[0]
                    manager = self._get_pool_manager(request, settings)
                    try:
                        open_pooled_connection(manager, request)
                    except UntrustedCertificate:
                        load_system_certificates(manager.connection_pool_kw["ssl_context"])
                        open_pooled_connection(manager, request)

        thread = threading.Thread(target=open_connection, daemon=True)
        thread.start()
        self._preconnect_thread = thread

    def _create_request(
        self, endpoint: Endpoint, url: str, first_byte_timeout: float | None
    ) -> RequestContext:
        origin = Origin.from_url(url)
        proxy_url = endpoint.proxy
        if proxy_url is None:
            proxy_url = select_proxy(origin, self._proxy_environment)
        timeout_factor = _SLOW_ORIGIN_TIMEOUT_FACTOR if origin in self._slow_origins else 1
        return RequestContext(
            endpoint,
            origin,
            _build_target(url),
            parse_proxy(proxy_url) if proxy_url else None,
            self.cancellation,
            self._stall_timeout * timeout_factor,
            first_byte_timeout,
        )

    def _list_tls_candidates(self, origin: Origin, settings: TlsSettings) -> list[TlsSettings]:
        """Return `settings` once for each client certificate: a context can offer only one."""
        if accepted := self._accepted_tls.get((origin, settings)):
            return [accepted]
        pairs = settings.client_certificates
        return [settings._replace(client_certificates=(pair,)) for pair in pairs] or [settings]

    def _send_with_tls_settings(
        self,
        request: RequestContext,
        settings: TlsSettings,
        method: str,
        headers: urllib3.HTTPHeaderDict,
        body: bytes | None,
    ) -> HttpResponse:
        manager = self._get_pool_manager(request, settings)
        has_ca_bundle = False
        while True:
            self.cancellation.raise_if_cancelled()
            request.is_new_connection = False
            try:
                with current_request.set(request):
                    response = manager.urlopen(
                        method,
                        request.origin.root_url,
                        body=body,
                        headers=headers,
                        redirect=False,
                        retries=False,
                        preload_content=False,
                        timeout=self._stall_timeout,
                    )
                return HttpResponse(response, request)
            except ResponseStalled:
                self._slow_origins.add(request.origin)
                raise
            except UntrustedCertificate:
                if has_ca_bundle:
                    raise
                load_system_certificates(manager.connection_pool_kw["ssl_context"])
                has_ca_bundle = True
            except (HTTPError, http.client.HTTPException) as error:
                # The server may have closed a pooled connection while the request was in flight.
                is_stale = isinstance(error, urllib3.exceptions.ProtocolError)
                if request.is_new_connection or not is_stale:
                    raise _convert_http_error(error, "", request.endpoint.config_path) from None

    def _get_pool_manager(
        self, request: RequestContext, settings: TlsSettings
    ) -> urllib3.PoolManager:
        proxy = request.proxy
        uses_tls = "https" in (request.origin.scheme, proxy and proxy.origin.scheme)
        key = (proxy, settings if uses_tls else None)
        if manager := self._managers.get(key):
            return manager
        headers = {}
        if proxy and (proxy.username or proxy.password):
            headers["Proxy-Authorization"] = encode_basic_auth(proxy.username, proxy.password)
        context = create_tls_context(settings) if uses_tls else None
        return self._managers.setdefault(key, create_pool_manager(proxy, headers, context))


def encode_basic_auth(username: str, password: str) -> str:
    """Return the Authorization header value for `username` and `password`."""
    login = f"{username}:{password}".encode(errors="surrogateescape")
    return "Basic " + base64.b64encode(login).decode()


def _get_userinfo_headers(url: str) -> dict[str, str]:
    """Return the Authorization header for the userinfo of `url`, if any, which Go also sends."""
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    username = unquote(parts.username, errors="surrogateescape")
    password = unquote(parts.password or "", errors="surrogateescape")
    return {"Authorization": encode_basic_auth(username, password)}


def _build_target(url: str) -> str:
    """Return the path and query of `url`, escaping only what a request line cannot hold."""
    parts = urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return quote(target, safe=string.punctuation, errors="surrogateescape")


def _merge_headers(headers: Mapping[str, str]) -> urllib3.HTTPHeaderDict:
    """Add `headers` to the defaults. A later name replaces an earlier one in any letter case."""
    merged = urllib3.HTTPHeaderDict(_DEFAULT_HEADERS)
    for name, value in headers.items():
        # http.client's own error would quote the value, which may be a token.
        if not _HEADER_NAME.fullmatch(name) or not value.expandtabs().isprintable():
            raise FetchError("refused", f"the header {name!r} has characters that HTTP forbids")
        merged[name.title()] = value.encode().decode("latin-1")
    return merged


def _convert_http_error(error: Exception, prefix: str, config_path: str) -> FetchError:
    """Convert urllib3's `error` without using its text, which may quote a signed URL."""
    cause = next((item for item in error.args if isinstance(item, Exception)), error)
    if isinstance(cause, ssl.SSLError):
        return convert_tls_error(cause, prefix, config_path)
    if isinstance(cause, http.client.LineTooLong):
        return FetchError("refused", f"a header exceeds the limit: {cause}")
    if isinstance(cause, OSError):
        detail = cause.strerror or "the connection closed without a response"
    elif isinstance(cause, http.client.IncompleteRead):
        detail = "the connection closed early"
    elif isinstance(cause, InvalidHeader):
        detail = "the response has conflicting Content-Length headers"
    elif isinstance(cause, http.client.HTTPException):
        detail = f"the response is not HTTP, or exceeds a header limit ({type(cause).__name__})"
    else:
        detail = f"the request failed with {type(cause).__name__}"
    return InvalidResponse("unavailable", prefix + detail)
