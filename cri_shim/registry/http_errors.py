"""Conversion of HTTP error responses to FetchError, with credentials redacted."""

import http.client
import json
from collections.abc import Iterable, Iterator
from urllib.parse import quote_plus

from urllib3.exceptions import InvalidHeader
from urllib3.util.retry import Retry

from cri_shim.registry.errors import FetchError, FetchErrorCause
from cri_shim.registry.hostnames import Origin
from cri_shim.registry.transport import HttpResponse, encode_basic_auth
from cri_shim.registry.types import Endpoint

_MAX_DETAIL_LENGTH = 300
_CAUSE_BY_STATUS: dict[int, FetchErrorCause] = {
    401: "denied",
    403: "denied",
    404: "not_found",
    408: "unavailable",
    416: "corrupt",
    429: "unavailable",
    501: "refused",
}


def create_http_error(
    response: HttpResponse,
    endpoint: Endpoint,
    authorization: str = "",
    other_endpoints: Iterable[Endpoint] = (),
) -> FetchError:
    """Read and close the error `response` to a request for `endpoint`, and describe it.

    The server may echo a credential, so redact the request's `authorization` header and the
    credentials of `endpoint` and `other_endpoints`.
    """
    status = response.status
    message = f"{status} {http.client.responses.get(status, '')}".rstrip()
    if response.origin != Origin.from_url(endpoint.url):
        message += f" from {response.origin.host}"
    if status == 429:
        message += " (rate limit)"
    with response:
        detail = _parse_error_body(response.read_body_prefix())
    if detail:
        secrets = set(_generate_secrets([endpoint, *other_endpoints], authorization))
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            detail = detail.replace(secret, "***")
        message += f": {detail[:_MAX_DETAIL_LENGTH]}"
    return FetchError(
        _CAUSE_BY_STATUS.get(status, "unavailable" if status >= 500 else "refused"),
        message,
        retry_after=_parse_retry_after(response.get_header("retry-after") or "0"),
        is_rate_limited=status == 429,
    )


def _parse_error_body(body: bytes) -> str:
    try:
        errors = json.loads(body)["errors"]
        return "; ".join(str(error.get("message") or error["code"]) for error in errors)
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return ""


def _generate_secrets(endpoints: list[Endpoint], authorization: str) -> Iterator[str]:
    """Yield each credential in each encoding in which it is sent."""
    yield authorization.rpartition(" ")[2]
    for endpoint in endpoints:
        credentials = endpoint.credentials
        yield encode_basic_auth(credentials.username, credentials.password).rpartition(" ")[2]
        yield from (value.rpartition(" ")[2] for _, value in endpoint.headers)
        yield credentials.registry_token
        for secret in (credentials.password, credentials.identity_token):
            yield secret
            yield quote_plus(secret, errors="surrogateescape")


def _parse_retry_after(value: str) -> float:
    """Return the seconds that a Retry-After `value` asks for, or 0 if it is malformed."""
    try:
        return Retry().parse_retry_after(value)
    except InvalidHeader, ValueError:
        return 0
