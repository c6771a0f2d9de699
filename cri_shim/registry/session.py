"""Authenticated requests: redirects, challenges, and which origin receives which credentials."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cri_shim.registry.auth import Authorization, Challenges, build_authorization, parse_challenges
from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import Origin, is_loopback
from cri_shim.registry.http_errors import create_http_error
from cri_shim.registry.redirects import get_redirect_url
from cri_shim.registry.transport import HttpResponse, HttpTransport
from cri_shim.registry.types import Credentials, Endpoint, RegistryLocation

# One more than a challenge needs, for a token that expires in flight.
_MAX_AUTH_ATTEMPTS = 2
# Registries also use 403 and 404 to hide a repository from anonymous clients.
_AUTH_STATUSES = (401, 403, 404)


class Request(NamedTuple):
    """A request to a registry. `headers` are sent to every origin that it is redirected to."""

    method: str
    url: str
    headers: Mapping[str, str]
    first_byte_timeout: float | None = None
    allows_http: bool = False
    """Whether a redirect may downgrade to plain HTTP, since a digest verifies the body."""


class HttpStatusError(FetchError):
    """An error response that authentication did not resolve."""

    def __init__(self, error: FetchError, status: int, *, was_authenticated: bool = False) -> None:
        super().__init__(
            error.cause,
            str(error),
            retry_after=error.retry_after,
            is_rate_limited=error.is_rate_limited,
        )
        self.status = status
        self.was_authenticated = was_authenticated


class RegistrySession:
    """Sends the requests of one pull, and keeps their Authorization headers by origin."""

    def __init__(self, transport: HttpTransport, location: RegistryLocation) -> None:
        self._transport = transport
        self._location = location
        self._authorizations = location.endpoint_state.authorizations
        self._token_expiry_times = location.endpoint_state.token_expiry_times
        self._api_root_challenges: dict[Endpoint, Challenges] = {}

    def send_request(
        self, endpoint: Endpoint, request: Request, on_response: Callable[[int], None]
    ) -> HttpResponse:
        """Send `request` to `endpoint`, follow redirects and answer challenges.

        Call `on_response` with the status of each response. Return a 2xx response, or raise
        FetchError.
        """
        redirect_count = 0
        while True:
            response = self._send_authenticated(endpoint, request, on_response)
            if response.is_success:
                return response
            url = get_redirect_url(
                response, endpoint, redirect_count, allows_http=request.allows_http
            )
            if not url:
                raise HttpStatusError(create_http_error(response, endpoint), response.status)
            request = request._replace(url=url)
            redirect_count += 1

    def _send_authenticated(
        self, endpoint: Endpoint, request: Request, on_response: Callable[[int], None]
    ) -> HttpResponse:
        """Return a response below 400 from the origin of `request.url`."""
        origin = Origin.from_url(request.url)
        settings = self._select_settings(endpoint, origin)
        key = f"{endpoint.url} {origin}"
        attempt_count = 0
        challenges: Challenges = {}
        authorization = self._authorizations.get(key, "")
        expiry_time = self._token_expiry_times.get(key, math.inf)
        while True:
            headers = {**dict(settings.headers), **request.headers}
            if authorization:
                headers["Authorization"] = authorization
            response = self._transport.send_request(
                settings, request.method, request.url, headers, None, request.first_byte_timeout
            )
            on_response(response.status)
            if response.status < 400:
                return response
            error = create_http_error(response, endpoint, authorization, self._location.endpoints)
            # A registry may answer an expired token with any error, and with no challenge.
            is_expired = (
                not attempt_count and time.monotonic() >= expiry_time and response.status != 429
            )
            replacement = Authorization()
            if is_expired or _should_authenticate(settings, response, authorization, attempt_count):
                challenges = self._find_challenges(settings, response) or challenges
                replacement = self._answer_challenges(settings, response, challenges, attempt_count)
            if is_expired and not replacement.header:  # request a challenge
                authorization = ""
                expiry_time = math.inf
                continue
            # A token server may renew a token by issuing it again. A password stays wrong.
            is_repeated = replacement.header == authorization
            if not replacement.header or (is_repeated and authorization.startswith("Basic ")):
                suffix = _describe_credentials(settings, response.status)
                raise HttpStatusError(
                    error.copy(f"{error}{suffix}"),
                    response.status,
                    was_authenticated=bool(authorization),
                )
            authorization = replacement.header
            self._authorizations[key] = authorization
            if replacement.expiry_time:
                self._token_expiry_times[key] = replacement.expiry_time
            attempt_count += 1

    def _select_settings(self, endpoint: Endpoint, origin: Origin) -> Endpoint:
        """Return the settings for `origin`, to which a request for `endpoint` may be redirected.

        An origin that hosts.toml does not list receives no credentials and no configured headers.
        """
        for candidate in (endpoint, *self._location.endpoints):
            if Origin.from_url(candidate.url).includes(origin):
                return candidate
        reason = "they do not follow a redirect to another origin"
        has_credentials = not endpoint.credentials.is_empty or endpoint.withheld_reason
        source = Origin.from_url(endpoint.url)
        is_downgrade = (source.scheme, origin.scheme) == ("https", "http")
        return endpoint._replace(
            credentials=Credentials(),
            headers=(),
            withheld_reason=reason if has_credentials else "",
            blocks_local_addresses=endpoint.blocks_local_addresses
            or (is_downgrade and not is_loopback(source.host)),
        )

    def _find_challenges(self, settings: Endpoint, response: HttpResponse) -> Challenges:
        """Return the challenges of `response`, or else those of its registry's API root."""
        challenges = _get_challenges(response)
        is_registry = Origin.from_url(settings.url).includes(response.origin)
        if "basic" in challenges or "realm" in challenges.get("bearer", ()):
            return challenges
        if is_registry and not settings.foreign_url:
            return self._fetch_api_root_challenges(settings) or challenges
        return challenges

    def _answer_challenges(
        self, settings: Endpoint, response: HttpResponse, challenges: Challenges, attempt_count: int
    ) -> Authorization:
        """Return a new authorization for a request that got `response`."""
        if not challenges and response.status != 401:
            return Authorization()
        try:
            return build_authorization(
                self._transport,
                settings,
                challenges,
                self._location.repository,
                is_second_attempt=attempt_count > 0,
            )
        except FetchError as error:
            if response.status != 401 and settings.credentials.is_empty:
                return Authorization()  # the registry's own status is the better explanation
            suffix = _describe_credentials(settings, 401) if error.cause == "denied" else ""
            raise error.copy(f"{error}{suffix}") from None

    def _fetch_api_root_challenges(self, endpoint: Endpoint) -> Challenges:
        """Return the challenges of GET /v2/, which is where Docker and CRI-O look for them."""
        if endpoint not in self._api_root_challenges:
            try:
                challenges = _get_challenges(self._get_api_root(endpoint))
            except FetchError:
                return {}
            challenges.get("bearer", {}).pop("scope", None)  # a placeholder, if there is one
            self._api_root_challenges[endpoint] = challenges
        return self._api_root_challenges[endpoint]

    def _get_api_root(self, endpoint: Endpoint) -> HttpResponse:
        """Return the closed response to GET /v2/, after redirects within its origin."""
        url = f"{endpoint.url}/"
        redirect_count = 0
        while True:
            response = self._transport.send_request(endpoint, "GET", url, dict(endpoint.headers))
            with response:
                response.read_body_prefix()
                url = get_redirect_url(response, endpoint, redirect_count)
            if not url or not Origin.from_url(endpoint.url).includes(Origin.from_url(url)):
                return response
            redirect_count += 1


def _should_authenticate(
    settings: Endpoint, response: HttpResponse, authorization: str, attempt_count: int
) -> bool:
    """Return whether a new authorization could change `response`, the answer to `authorization`."""
    if response.status not in _AUTH_STATUSES or attempt_count >= _MAX_AUTH_ATTEMPTS:
        return False
    if response.status == 401 or not authorization:
        return True
    # A 403 may mean that the token was revoked, or that its server ignored the credentials.
    may_get_other_token = not attempt_count or not settings.credentials.is_empty
    return response.status == 403 and authorization.startswith("Bearer ") and may_get_other_token


def _get_challenges(response: HttpResponse) -> Challenges:
    return parse_challenges(*response.headers.getlist("www-authenticate"))


def _describe_credentials(settings: Endpoint, status: int) -> str:
    """Return a suffix for an error with `status` that tells missing credentials from wrong ones."""
    if status not in (401, 403):
        return ""
    has_header = any(name.lower() == "authorization" for name, _ in settings.headers)
    if has_header or not settings.credentials.is_empty:
        return " (the credentials were rejected)" if status == 401 else ""
    if settings.withheld_reason:
        return f" (the pull's credentials were withheld: {settings.withheld_reason})"
    return " (no credentials were provided)" if status == 401 else ""
