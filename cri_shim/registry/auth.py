"""Parsing of WWW-Authenticate challenges, and requests to token servers."""

import re
import time
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlencode

lazy import msgspec

from cri_shim.registry.content import join_chunks
from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import Origin
from cri_shim.registry.http_errors import create_http_error
from cri_shim.registry.redirects import decode_header_value, get_redirect_url, validate_redirect_url
from cri_shim.registry.transport import HttpResponse, HttpTransport, encode_basic_auth
from cri_shim.registry.types import Credentials, Endpoint
lazy from cri_shim.util import go_json

type Challenges = dict[str, dict[str, str]]

_MAX_CHALLENGE_LENGTH = 8192
_MAX_TOKEN_REPLY_BYTES = 1 << 20
_DEFAULT_TOKEN_LIFETIME_SECONDS = 60
_CHALLENGE_ITEM = r'([\w!#$%&\'*+.^`|~-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?'


class Authorization(NamedTuple):
    """The value of an Authorization header, which is empty if no challenge can be answered."""

    header: str = ""
    expiry_time: float | None = None
    """When an issued token expires, on the monotonic clock."""

    def __repr__(self) -> str:
        return "Authorization(...)"


class _TokenRequest(NamedTuple):
    method: str
    parameters: list[tuple[str, str]]
    authorization: str = ""


def parse_challenges(*headers: str) -> Challenges:
    """Return the parameters of each scheme in the WWW-Authenticate `headers`, by lowercase name.

    Of several challenges with one scheme, the first that has a realm is used.
    """
    challenges: Challenges = {}
    for header in headers:  # parsed separately, so that an unclosed quote affects only one
        parameters: dict[str, str] = {}
        for match in re.finditer(_CHALLENGE_ITEM, header[:_MAX_CHALLENGE_LENGTH]):
            name, quoted, bare = match.groups()
            if quoted is not None:
                parameters[name.lower()] = re.sub(r"\\(.)", r"\1", quoted)
            elif bare is not None:
                parameters[name.lower()] = bare
            else:
                parameters = {}
                if "realm" not in challenges.get(name.lower(), ()):
                    challenges[name.lower()] = parameters
    return challenges


def build_authorization(
    transport: HttpTransport,
    endpoint: Endpoint,
    challenges: Challenges,
    repository: str,
    *,
    is_second_attempt: bool,
) -> Authorization:
    """Return the authorization that answers `challenges`.

    Use the credentials of `endpoint`, and request pull access to `repository`. If the registry
    rejected the first answer (`is_second_attempt`), prefer another scheme or token request.
    Raise FetchError if the token server issues no token.
    """
    credentials = endpoint.credentials
    has_login = credentials.password or credentials.identity_token
    if credentials.registry_token and not (has_login and is_second_attempt):
        return Authorization(f"Bearer {credentials.registry_token}")
    basic = ""
    if "basic" in challenges and (credentials.username or credentials.password):
        basic = encode_basic_auth(credentials.username, credentials.password)
    bearer = challenges.get("bearer", {})
    if "realm" not in bearer or (basic and is_second_attempt):
        return Authorization(basic)
    try:
        return _fetch_token(transport, endpoint, bearer, repository, is_second_attempt)
    except FetchError:
        if not basic:
            raise
    return Authorization(basic)


def _fetch_token(
    transport: HttpTransport,
    endpoint: Endpoint,
    challenge: dict[str, str],
    repository: str,
    is_second_attempt: bool,
) -> Authorization:
    """Try each form of token request until one succeeds."""
    realm = validate_redirect_url(challenge["realm"], endpoint, endpoint.url).partition("#")[0]
    server = f"the token server {Origin.from_url(realm).host}"
    challenge = {name: decode_header_value(value) for name, value in challenge.items()}
    failures: list[FetchError] = []
    for scopes in _list_scope_sets(challenge, repository):
        requests = list(_generate_token_requests(endpoint.credentials, challenge, scopes))
        for request in requests[::-1] if is_second_attempt else requests:
            response = _send_token_request(transport, endpoint, realm, request)
            if not response.is_success:
                failure = create_http_error(response, endpoint, request.authorization)
                failures.append(failure.copy(f"{server} answered {failure}"))
                if failure.is_rate_limited:
                    raise failures[-1]
            elif token := _read_token(response, prefers_access_token=is_second_attempt):
                return token
            else:
                failures.append(FetchError("denied", f"{server} returned no token"))
    # A 404 or 405 only says that the server lacks that form of request.
    failure = min(failures, key=lambda item: (not item.is_retryable, item.cause != "denied"))
    raise failure.copy(cause="unavailable" if failure.is_retryable else "denied")


def _list_scope_sets(challenge: dict[str, str], repository: str) -> list[list[str]]:
    """Return the scopes to request: containerd's union first, then each of its parts."""
    pull_scope = f"repository:{repository}:pull"
    scopes = challenge.get("scope", "").split()
    if scopes in ([], [pull_scope]):
        return [[pull_scope]]
    if pull_scope in scopes:
        return [scopes, [pull_scope]]
    return [[*scopes, pull_scope], scopes, [pull_scope]]


def _generate_token_requests(
    credentials: Credentials, challenge: dict[str, str], scopes: list[str]
) -> Iterator[_TokenRequest]:
    """Yield the requests that `credentials` allow. Servers take Docker's GET or OAuth's POST."""
    username = credentials.username
    password = credentials.password
    refresh_token = credentials.identity_token
    service = [("service", challenge["service"])] if challenge.get("service") else []
    query = [*service, *(("scope", scope) for scope in scopes)]
    form = [*service, ("scope", " ".join(scopes)), ("client_id", "cri-shim")]
    refresh_form = [*form, ("grant_type", "refresh_token")]
    if refresh_token:
        yield _TokenRequest("POST", [*refresh_form, ("refresh_token", refresh_token)])
    if secret := password or refresh_token:
        account = [("account", username)] if username else []
        yield _TokenRequest("GET", [*query, *account], encode_basic_auth(username, secret))
        if not username:  # Docker's user name for an identity token
            yield _TokenRequest("GET", query, encode_basic_auth("<token>", secret))
    else:
        yield _TokenRequest("GET", query)
    if password and username:
        grant = [("grant_type", "password"), ("username", username), ("password", password)]
        yield _TokenRequest("POST", [*form, *grant])
    elif password:
        yield _TokenRequest("POST", [*refresh_form, ("refresh_token", password)])


def _send_token_request(
    transport: HttpTransport, endpoint: Endpoint, realm: str, request: _TokenRequest
) -> HttpResponse:
    """Send `request` and follow its redirects. Credentials go only to the origin of `realm`."""
    url = realm
    body = None
    parameters = urlencode(request.parameters, errors="surrogateescape")
    if request.method == "POST":
        body = parameters.encode()
    else:
        url += ("&" if "?" in realm else "?") + parameters
    redirect_count = 0
    while True:
        origin = Origin.from_url(url)
        is_realm = Origin.from_url(realm).includes(origin)
        headers: dict[str, str] = {}
        if Origin.from_url(endpoint.url).includes(origin):
            headers.update(endpoint.headers)
        if is_realm and request.authorization:
            headers["Authorization"] = request.authorization
        if body:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        response = transport.send_request(endpoint, request.method, url, headers, body)
        if not (url := get_redirect_url(response, endpoint, redirect_count)):
            return response
        if body and not Origin.from_url(realm).includes(Origin.from_url(url)):
            return response  # the form holds the credentials
        redirect_count += 1


def _read_token(response: HttpResponse, *, prefers_access_token: bool) -> Authorization | None:
    """If a reply has both keys, CRI-O reads `token` and containerd reads `access_token`."""
    with response:
        data = join_chunks(response.read_chunks(), _MAX_TOKEN_REPLY_BYTES)
    try:
        reply = go_json.decode_json(data, _create_reply_schema(), allow_trailing_data=True)
    except msgspec.DecodeError:
        return None
    if not (token := reply.token or reply.access_token):
        return None
    if prefers_access_token:
        token = reply.access_token or token
    lifetime = reply.expires_in
    if not isinstance(lifetime, float) or lifetime <= 0:
        lifetime = _DEFAULT_TOKEN_LIFETIME_SECONDS
    # A token server may round the time of issue down to a whole second.
    return Authorization(f"Bearer {token}", time.monotonic() + lifetime - 1)


@cache
def _create_reply_schema() -> type[Any]:
    """Defer the import of msgspec: most workers inherit the daemon's token."""
    return msgspec.defstruct(
        "TokenReply",
        [("token", str, ""), ("access_token", str, ""), ("expires_in", float | str, "")],
    )
