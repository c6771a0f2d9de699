"""The redirect policy: which URLs a server may send the client to."""

from urllib.parse import urljoin

from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import Origin, is_loopback
from cri_shim.registry.transport import HttpResponse
from cri_shim.registry.types import Endpoint

MAX_REDIRECTS = 10

_REDIRECT_STATUSES = (301, 302, 303, 307, 308)


def get_redirect_url(
    response: HttpResponse, endpoint: Endpoint, redirect_count: int, *, allows_http: bool = False
) -> str:
    """If `response` is a redirect, close it and return its URL. Otherwise return "".

    Raise FetchError if `redirect_count`, the number already followed, has reached the limit, or
    if `validate_redirect_url` rejects the URL for `endpoint` and `allows_http`.
    """
    location = response.get_header("location")
    if response.status not in _REDIRECT_STATUSES or not location:
        return ""
    with response:
        response.read_body_prefix()  # so that the connection can be reused
    if redirect_count >= MAX_REDIRECTS:
        raise FetchError("refused", f"more than {MAX_REDIRECTS} redirects")
    return validate_redirect_url(location, endpoint, response.url, allows_http=allows_http)


def validate_redirect_url(
    location: str, endpoint: Endpoint, base_url: str = "", *, allows_http: bool = False
) -> str:
    """Resolve the header value `location` against `base_url`.

    Raise FetchError if it is malformed. Without `allows_http`, also raise it if the URL is plain
    HTTP while `endpoint` is HTTPS, unless both are on loopback.
    """
    try:
        url = urljoin(base_url, decode_header_value(location))
        scheme, host, _ = Origin.from_url(url)
    except ValueError:
        raise FetchError("refused", "the server refers to a malformed URL") from None
    endpoint_origin = Origin.from_url(endpoint.url)
    if endpoint_origin.scheme == "http" or (
        is_loopback(host) and is_loopback(endpoint_origin.host)
    ):
        allows_http = True
    if not host or not (scheme == "https" or (scheme == "http" and allows_http)):
        raise FetchError("refused", f"the server refers to {scheme}://{host}, which is not HTTPS")
    return url


def decode_header_value(value: str) -> str:
    """Undo http.client's Latin-1 decoding of `value`, so that a URL keeps the server's bytes."""
    return value.encode("latin-1").decode(errors="surrogateescape")
