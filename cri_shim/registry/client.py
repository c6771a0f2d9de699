"""The OCI distribution client for one repository, across the registry and its mirrors."""

import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from urllib.parse import quote
lazy import hashlib

from cri_shim.registry.content import join_chunks, verify_chunks
from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import Origin, is_loopback
from cri_shim.registry.range_download import RangedDownload
from cri_shim.registry.redirects import validate_redirect_url
from cri_shim.registry.retry import EndpointRetrier, is_other_scheme
from cri_shim.registry.session import HttpStatusError, RegistrySession, Request
from cri_shim.registry.stall_timeout import MIN_BYTES_PER_SECOND, ResponseStalled
from cri_shim.registry.tls import TlsRejected
from cri_shim.registry.transport import HttpResponse, HttpTransport, InvalidResponse
from cri_shim.registry.types import Blob, Credentials, Endpoint, EndpointObserver, RegistryLocation
lazy from cri_shim.registry.rate_limiter import consume_tokens
lazy from cri_shim.registry.reference import DIGEST_PATTERN

MAX_REFERRER_PAGES = 16
MAX_FOREIGN_URLS = 8

_MANIFEST_HEADERS = {
    "Accept": "application/vnd.oci.image.index.v1+json, "
    "application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json, */*"
}
_MANIFEST_PATTERN = rb'(?is)\s*\{.*?"(?:schemaVersion|config|manifests)"'
_NON_EMPTY_INDEX_PATTERN = rb'(?i)"manifests"\s*:\s*\[\s*\{'
_CONTENT_RANGE_PATTERN = r"(?i)(?:bytes[ =]*)?([0-9]{1,20})-"
_NEXT_LINK_PATTERN = r'(?i)<([^<>]*)>[^<]*?\brel\s*=\s*"?next\b'
# After these, a GET would get the same status as the HEAD did.
_FINAL_HEAD_STATUSES = (408, 429, 503, 504)
_MAX_HOSTNAME_LENGTH = 253
_SMALL_CHUNK_BYTES = 1 << 16


class RegistryClient:
    """The ContentSource for a registry. It reuses the connections of `previous` within a pull."""

    def __init__(
        self,
        location: RegistryLocation,
        previous: RegistryClient | None,
        observer: EndpointObserver | None = None,
    ) -> None:
        self.endpoint_state = location.endpoint_state
        self._location = location
        self._observer = observer
        self._blob_source_urls: set[str] = set()
        self._resolved_tags: dict[str, str] = {}
        self._resolved_manifests: dict[str, bytes] = {}
        self._transport: HttpTransport
        if previous and previous._location.pull_id == location.pull_id:
            self._transport = previous._transport
        else:
            if previous:  # its certificate files may have been replaced since
                previous.close()
            self._transport = HttpTransport(location.proxy_environment, location.stall_timeout)
        self._session = RegistrySession(self._transport, location)

    def close(self) -> None:
        self._transport.close()

    def preconnect(self) -> None:
        """Start to connect to the first endpoint that serves blobs and has served a manifest."""
        for endpoint in self._list_endpoints("pull"):
            if endpoint.url in self.endpoint_state.manifest_source_urls:
                self._transport.preconnect(endpoint)
                return

    def resolve_digest(self, name: str, limit: int) -> str:
        get_only_endpoints: set[Endpoint] = set()

        def request_digest(retrier: EndpointRetrier, endpoint: Endpoint) -> str:
            try:
                if endpoint not in get_only_endpoints and (
                    digest := self._head_manifest(retrier, endpoint, name)
                ):
                    return digest
            except InvalidResponse, ResponseStalled:
                get_only_endpoints.add(endpoint)  # some proxies drop HEAD, which CRI-O never sends
                raise
            data = self._get_manifest(retrier, endpoint, f"manifests/{name}", limit)
            digest = name if ":" in name else f"sha256:{hashlib.sha256(data).hexdigest()}"
            self._resolved_manifests[digest] = data
            return digest

        digest = self._try_endpoints("pull" if ":" in name else "resolve", request_digest)
        if digest != name:
            self._resolved_tags[digest] = name
        return digest

    def read_manifest(self, path: str, limit: int) -> bytes:
        digest = _get_manifest_digest(path)
        if (data := self._resolved_manifests.pop(digest, None)) is not None:
            return data
        try:
            get_manifest = partial(self._get_manifest, path=path, limit=limit)
            return self._try_endpoints("pull" if digest else "resolve", get_manifest)
        except FetchError as error:
            if error.cause == "unavailable" or digest not in self._resolved_tags:
                raise
            # Some registries serve a tagged manifest only by its tag.
            with suppress(FetchError):
                data = self.read_manifest(f"manifests/{self._resolved_tags[digest]}", limit)
                return join_chunks(verify_chunks([data], digest), limit)
            raise

    def iterate_referrers(self, digest: str, limit: int) -> Iterator[bytes]:
        failure = None
        failing_urls = self.endpoint_state.failing_endpoints
        servers = self._group_by_server(self._location.endpoints)
        servers.sort(key=lambda endpoints: all(item.url in failing_urls for item in endpoints))
        for endpoints in servers:
            try:
                yield from self._iterate_server_referrers(endpoints, digest, limit)
            except FetchError as error:
                if error.cause != "not_found":
                    failure = error.copy()
        # Most hosts.toml files predate the `referrers` capability. A caller that has found its
        # signature stops before this.
        for endpoints in servers:
            capabilities = endpoints[0].capabilities
            if "resolve" in capabilities and "referrers" not in capabilities:
                with suppress(FetchError):
                    yield from self._iterate_referrer_pages(endpoints, digest, limit)
        if failure:
            raise failure

    def read_blob(self, blob: Blob, limit: int) -> bytes:
        if blob.size > limit:
            raise FetchError(
                "refused", f"too large: {blob.size} bytes, and the size limit is {limit}"
            )

        def request_blob(retrier: EndpointRetrier, endpoint: Endpoint) -> bytes:
            with self._send_request(
                retrier, endpoint, self._build_blob_request(endpoint, blob)
            ) as response:
                chunks = response.read_chunks(decode=response.content_length != blob.size)
                return join_chunks(verify_chunks(chunks, blob.digest, blob.size), limit)

        return self._try_endpoints("pull", request_blob)

    def has_blob(self, blob: Blob) -> bool:
        def request_blob_size(retrier: EndpointRetrier, endpoint: Endpoint) -> bool:
            request = self._build_blob_request(endpoint, blob)._replace(method="HEAD")
            with self._send_request(retrier, endpoint, request) as response:
                return response.is_encoded or response.content_length in (None, 0, blob.size)

        try:
            return self._try_endpoints("pull", request_blob_size)
        except FetchError:
            return False  # the download reports the cause, or succeeds if only HEAD is rejected

    def stream_blob(self, blob: Blob, chunk_size: int, spool_directory: str) -> Iterator[bytes]:
        location = self._location
        if location.max_bytes_per_second:
            chunk_size = min(chunk_size, _SMALL_CHUNK_BYTES)
            return self._limit_rate(self._download_range(blob, chunk_size, 0))
        if location.max_connections == 1 or not spool_directory:
            return self._download_range(blob, chunk_size, 0)

        def fetch_range(offset: int, end: int | None = None) -> Generator[bytes]:
            return self._download_range(blob, chunk_size, offset, end, is_optional=bool(end))

        return iter(
            RangedDownload(
                fetch_range, blob.size, location.max_connections, spool_directory, chunk_size
            )
        )

    def stream_range(self, blob: Blob, offset: int, end: int) -> Iterator[bytes]:
        """Yield the bytes of `blob` from `offset` to `end`, unverified."""
        chunks = self._download_range(blob, _SMALL_CHUNK_BYTES, offset, end)
        return self._limit_rate(chunks) if self._location.max_bytes_per_second else chunks

    def has_fallback_endpoint(self, blob: Blob) -> bool:
        return len(self._group_by_server(self._list_layer_endpoints(blob))) > 1

    def report_corrupt_blob(self, blob: Blob, error_message: str) -> tuple[str, bool]:
        endpoints = self._list_layer_endpoints(blob)
        # Of several endpoints that served parts, the first is most likely a broken mirror.
        source = next((item for item in endpoints if item.url in self._blob_source_urls), None)
        if not source:
            return error_message, False
        excluded = self.endpoint_state.excluded_endpoints
        for endpoint in endpoints:
            if is_other_scheme(endpoint, source):
                excluded[f"{blob.digest} {endpoint.url}"] = ""
        excluded[f"{blob.digest} {source.url}"] = error_message
        return self._describe_exclusions(blob), bool(self._list_layer_endpoints(blob))

    def _head_manifest(self, retrier: EndpointRetrier, endpoint: Endpoint, name: str) -> str:
        """Return the digest of the manifest `name`, or "" if only a GET can tell."""
        request = Request("HEAD", self._build_url(endpoint, f"manifests/{name}"), _MANIFEST_HEADERS)
        try:
            with self._send_request(retrier, endpoint, request) as response:
                digest = response.get_header("docker-content-digest")
                is_html = "html" in response.get_header("content-type")  # a captive portal
        except HttpStatusError as error:
            is_rejected_login = error.status == 401 and error.was_authenticated
            if is_rejected_login or error.status in _FINAL_HEAD_STATUSES:
                raise
            return ""  # HEAD may be unsupported, and only a GET has an error body
        self._record_manifest_source(endpoint)
        if ":" in name:
            return name if digest == name or not (digest or is_html) else ""
        return digest if re.fullmatch(DIGEST_PATTERN, digest) else ""

    def _get_manifest(
        self, retrier: EndpointRetrier, endpoint: Endpoint, path: str, limit: int
    ) -> bytes:
        request = Request("GET", self._build_url(endpoint, path), _MANIFEST_HEADERS)
        with self._send_request(retrier, endpoint, request) as response:
            data = _read_manifest_body(response, _get_manifest_digest(path), limit)
        self._record_manifest_source(endpoint)
        return data

    def _record_manifest_source(self, endpoint: Endpoint) -> None:
        if endpoint.url not in self.endpoint_state.manifest_source_urls:
            self.endpoint_state.manifest_source_urls.append(endpoint.url)

    def _iterate_server_referrers(
        self, endpoints: list[Endpoint], digest: str, limit: int
    ) -> Iterator[bytes]:
        """Yield the referrer indexes of one server, whose schemes are `endpoints`."""
        capabilities = endpoints[0].capabilities
        if "referrers" in capabilities:
            has_entries = False
            try:
                for page in self._iterate_referrer_pages(endpoints, digest, limit):
                    has_entries = has_entries or bool(re.search(_NON_EMPTY_INDEX_PATTERN, page))
                    yield page
            except FetchError:
                if has_entries:
                    raise
                # Registries without the API answer with many statuses besides 404.
            if has_entries:
                return
        if "referrers" in capabilities or "resolve" in capabilities:
            path = f"manifests/{digest.replace(':', '-')}"
            yield self._retry_request(
                endpoints, partial(self._get_manifest, path=path, limit=limit)
            )

    def _iterate_referrer_pages(
        self, endpoints: list[Endpoint], digest: str, limit: int
    ) -> Iterator[bytes]:
        def read_page(retrier: EndpointRetrier, endpoint: Endpoint, url: str) -> tuple[bytes, str]:
            url = url or self._build_url(endpoint, f"referrers/{digest}")
            with self._send_request(
                retrier, endpoint, Request("GET", url, _MANIFEST_HEADERS)
            ) as response:
                page = _read_json_body(response, limit)
            link = re.search(_NEXT_LINK_PATTERN, response.headers.get("link", "")[:8192])
            return page, validate_redirect_url(link[1], endpoint, response.url) if link else ""

        next_url = ""
        for _ in range(MAX_REFERRER_PAGES):
            page, next_url = self._retry_request(endpoints, partial(read_page, url=next_url))
            yield page
            if not next_url:
                return
        raise FetchError("refused", f"the referrers exceed the limit of {MAX_REFERRER_PAGES} pages")

    def _download_range(
        self,
        blob: Blob,
        chunk_size: int,
        offset: int,
        end: int | None = None,
        *,
        is_optional: bool = False,
    ) -> Generator[bytes]:
        """Yield the bytes of `blob` from `offset` to `end`, resuming while attempts progress.

        `is_optional` marks a parallel range, for which the main connection waits and which it can
        replace. It goes to the same endpoint, and fails at the first attempt without progress.
        """
        endpoints = self._list_layer_endpoints(blob)
        if is_optional:
            endpoints = [item for item in endpoints if item.url in self._blob_source_urls]
        retrier = self._create_retrier(endpoints, self._describe_exclusions(blob))
        if not (offset or end) and (exclusions := self._list_exclusions(blob)):
            retrier.record_exclusion(*exclusions[-1])
        chunk_size = _SMALL_CHUNK_BYTES if end else chunk_size
        for endpoint in retrier:
            start_offset = offset
            start_time = time.monotonic()
            request = self._build_blob_request(endpoint, blob)
            if offset or end:
                byte_range = f"bytes={offset}-{end - 1 if end else ''}"
                request = request._replace(headers={"Range": byte_range})
            try:
                with self._send_request(retrier, endpoint, request) as response:
                    for chunk in _read_blob_body(response, blob, chunk_size, offset, end):
                        self._blob_source_urls.add(endpoint.url)
                        offset += len(chunk)
                        yield chunk
                return
            except FetchError as failure:
                if offset == (end or blob.size) > 0:  # no bytes remain to be requested
                    if failure.cause == "unavailable":
                        return
                    raise
                min_bytes = (time.monotonic() - start_time) * MIN_BYTES_PER_SECOND
                has_progressed = offset - start_offset > min_bytes
                if is_optional and not has_progressed:
                    raise
                retrier.record_failure(endpoint, failure, has_progressed=has_progressed)

    def _limit_rate(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        location = self._location
        for chunk in chunks:
            consume_tokens(len(chunk), location.max_bytes_per_second, location.rate_limiter_fd)
            yield chunk

    def _describe_exclusions(self, blob: Blob) -> str:
        return "; ".join(f"{url}: {message}" for url, message in self._list_exclusions(blob))

    def _list_exclusions(self, blob: Blob) -> list[tuple[str, str]]:
        """Return the URL and error of each endpoint that served a corrupt copy of `blob`."""
        excluded = self.endpoint_state.excluded_endpoints
        return [
            (endpoint.url, message)
            for endpoint in (*self._location.endpoints, *self._list_foreign_endpoints(blob))
            if (message := excluded.get(f"{blob.digest} {endpoint.url}"))
        ]

    def _list_endpoints(self, capability: str) -> list[Endpoint]:
        return [item for item in self._location.endpoints if capability in item.capabilities]

    def _list_layer_endpoints(self, blob: Blob) -> list[Endpoint]:
        """Return the endpoints that may have `blob` and have not served a corrupt copy."""
        return [
            endpoint
            for endpoint in (*self._list_endpoints("pull"), *self._list_foreign_endpoints(blob))
            if f"{blob.digest} {endpoint.url}" not in self.endpoint_state.excluded_endpoints
        ]

    def _list_foreign_endpoints(self, blob: Blob) -> list[Endpoint]:
        """Return an endpoint for each HTTP URL of `blob`, with the registry's CAs and proxy."""
        registry = self._location.endpoints[-1]
        origins = {}
        for url in blob.urls[:MAX_FOREIGN_URLS]:
            with suppress(ValueError):
                origins[url] = Origin.from_url(url)
        return [
            registry._replace(
                url=str(origin),
                foreign_url=url,
                tls=registry.tls._replace(client_certificates=()),
                headers=(),
                credentials=Credentials(),
                withheld_reason="",
                is_scheme_inferred=False,
                blocks_local_addresses=not is_loopback(Origin.from_url(registry.url).host),
            )
            for url, origin in origins.items()
            if 0 < len(origin.host) <= _MAX_HOSTNAME_LENGTH and origin.scheme in ("http", "https")
        ]

    @staticmethod
    def _group_by_server(endpoints: list[Endpoint]) -> list[list[Endpoint]]:
        """Group the HTTP and HTTPS entries of each server whose scheme is inferred."""
        groups: list[list[Endpoint]] = []
        for endpoint in endpoints:
            if groups and endpoint.is_scheme_inferred and is_other_scheme(groups[-1][0], endpoint):
                groups[-1].append(endpoint)
            else:
                groups.append([endpoint])
        return groups

    def _create_retrier(
        self, endpoints: list[Endpoint], earlier_errors: str = ""
    ) -> EndpointRetrier:
        cancellation = self._transport.cancellation
        return EndpointRetrier(
            endpoints, self._location, cancellation, self._observer, earlier_errors
        )

    def _try_endpoints[T](
        self, capability: str, attempt: Callable[[EndpointRetrier, Endpoint], T]
    ) -> T:
        return self._retry_request(self._list_endpoints(capability), attempt)

    def _retry_request[T](
        self, endpoints: list[Endpoint], attempt: Callable[[EndpointRetrier, Endpoint], T]
    ) -> T:
        """Call `attempt` on `endpoints` until it succeeds, or the retrier raises FetchError."""
        retrier = self._create_retrier(endpoints)
        attempts = iter(retrier)
        while True:
            endpoint = next(attempts)
            try:
                return attempt(retrier, endpoint)
            except FetchError as failure:
                retrier.record_failure(endpoint, failure)

    def _build_url(self, endpoint: Endpoint, path: str) -> str:
        query = f"?ns={quote(self._location.registry, safe='')}" if endpoint.is_mirror else ""
        return f"{endpoint.url}/{self._location.repository}/{path}{query}"

    def _build_blob_request(self, endpoint: Endpoint, blob: Blob) -> Request:
        """A cache that served the manifest is alive, but may download all of `blob` first."""
        may_be_cache_miss = (
            endpoint.url in self.endpoint_state.manifest_source_urls
            and endpoint.url not in self._blob_source_urls
        )
        timeout = self._location.first_byte_timeout if may_be_cache_miss else None
        url = endpoint.foreign_url or self._build_url(endpoint, f"blobs/{blob.digest}")
        return Request("GET", url, {}, timeout, allows_http=True)

    def _send_request(
        self, retrier: EndpointRetrier, endpoint: Endpoint, request: Request
    ) -> HttpResponse:
        """Return a 2xx response to `request`, and tell `retrier` which scheme the server uses."""

        def on_response(status: int) -> None:
            if status != 400:  # a TLS server's response to plain HTTP
                retrier.select_scheme(endpoint)

        try:
            response = self._session.send_request(endpoint, request, on_response)
        except TlsRejected:
            if endpoint.url.startswith("https:"):
                retrier.select_scheme(endpoint)
            raise
        self.endpoint_state.failing_endpoints.pop(endpoint.url, None)
        return response


def _get_manifest_digest(path: str) -> str:
    """Return the digest in a `path` of the form manifests/DIGEST, or "" for any other."""
    collection, _, name = path.partition("/")
    return name if collection == "manifests" and ":" in name else ""


def _read_json_body(response: HttpResponse, limit: int) -> bytes:
    """Read a manifest or index of at most `limit` bytes, whose digest is unknown."""
    data = _read_limited_body(response, limit)
    if not re.match(_MANIFEST_PATTERN, data):  # a captive portal's page, or an error
        raise FetchError("corrupt", "the response is not a JSON manifest")
    return data


def _read_limited_body(response: HttpResponse, limit: int) -> bytes:
    if (response.content_length or 0) > limit:
        raise FetchError("refused", f"too large: the size limit is {limit} bytes")
    return join_chunks(response.read_chunks(), limit)


def _read_manifest_body(response: HttpResponse, digest: str, limit: int) -> bytes:
    """Read at most `limit` bytes, and verify them against `digest` or the digest header."""
    data = _read_limited_body(response, limit) if digest else _read_json_body(response, limit)
    header = response.get_header("docker-content-digest")
    # The digest of a signed schema 1 manifest excludes its signatures.
    if not digest and header.startswith("sha256:") and b'"fsLayers"' not in data:
        digest = header
    return join_chunks(verify_chunks([data], digest), limit)


def _read_blob_body(
    response: HttpResponse, blob: Blob, chunk_size: int, offset: int, end: int | None
) -> Iterator[bytes]:
    """Yield the bytes from `offset` to `end`. A server may ignore Range and start from 0."""
    position = 0
    content_range = response.get_header("content-range")
    match = re.match(_CONTENT_RANGE_PATTERN, content_range)
    range_start = int(match[1]) if match else None
    if response.status == 206 or (offset and range_start == offset):
        # containerd does not require Content-Range. A cache may round the start down.
        position = offset if range_start is None else range_start
        if position > offset:
            raise FetchError(
                "corrupt", f"Content-Range is {content_range[:80]!r}; expected offset {offset}"
            )
    elif end:
        raise FetchError("refused", "the server does not support range requests")
    elif not response.is_encoded and response.content_length not in (None, blob.size):
        raise FetchError(
            "corrupt", f"wrong size: {response.content_length} bytes instead of {blob.size}"
        )
    end = end or blob.size
    # Object stores also put Content-Encoding on blobs that are themselves gzip files.
    decode = response.content_length != end - position
    for chunk in response.read_chunks(chunk_size, decode=decode):
        if position + len(chunk) > end:
            raise FetchError("corrupt", f"wrong size: longer than the stated {blob.size} bytes")
        if new_bytes := chunk[max(offset - position, 0) :]:
            yield new_bytes
        position += len(chunk)
    if position < end:
        raise FetchError(
            "unavailable", f"truncated: the body ends at {position} of {blob.size} bytes"
        )
