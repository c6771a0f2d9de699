"""The order in which endpoints are tried, and when to stop retrying."""

import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from cri_shim.registry.errors import FetchError
from cri_shim.registry.stall_timeout import Cancellation, RequestTimedOut
from cri_shim.registry.types import Endpoint, EndpointEvent, EndpointObserver, RegistryLocation
from cri_shim.util.backoff import generate_delays

MAX_ROUNDS = 5
MAX_WAIT_SECONDS = 120.0

_INITIAL_BACKOFF_SECONDS = 0.1
_RATE_LIMITED_BACKOFF_FACTOR = 10


class EndpointRetrier:
    """Iterates over the attempts at one request.

    It yields each of `endpoints`, then again those with a transient error, and ends by raising
    FetchError. The caller leaves the loop on success, and otherwise calls `record_failure`.
    `earlier_errors` describes the endpoints that the caller has excluded.
    """

    def __init__(
        self,
        endpoints: list[Endpoint],
        location: RegistryLocation,
        cancellation: Cancellation,
        observer: EndpointObserver | None,
        earlier_errors: str = "",
    ) -> None:
        self._endpoints = endpoints
        self._deadline = location.deadline
        self._failing_endpoints = location.endpoint_state.failing_endpoints
        self._manifest_source_urls = location.endpoint_state.manifest_source_urls
        self._cancellation = cancellation
        self._observer = observer
        self._earlier_errors = earlier_errors
        self._failures: dict[Endpoint, FetchError] = {}
        self._last_failed: Endpoint | None = None
        self._exclusion: tuple[str, str] | None = None
        self._unresponsive_endpoints: set[Endpoint] = set()
        self._has_progressed = False
        self._waited_seconds = 0.0

    def __iter__(self) -> Iterator[Endpoint]:
        remaining = self._sort_endpoints()
        round_count = 0
        delays = generate_delays(_INITIAL_BACKOFF_SECONDS, jitter=0.25)
        while remaining:
            for endpoint in remaining:
                if endpoint in self._endpoints:
                    yield self._report_attempt(endpoint)
                while self._has_progressed:
                    self._has_progressed = False
                    self._waited_seconds = 0
                    round_count = 0
                    delays = generate_delays(_INITIAL_BACKOFF_SECONDS, jitter=0.25)
                    yield self._report_attempt(endpoint)
            remaining = self._select_retryable(remaining)
            failures = [self._failures[endpoint] for endpoint in remaining]
            if retry_after := max((failure.retry_after for failure in failures), default=0):
                # Retry-After counts towards MAX_WAIT_SECONDS instead of MAX_ROUNDS.
                self._waited_seconds += max(retry_after, 1)
                self._cancellation.sleep(retry_after)
            elif remaining and (round_count := round_count + 1) < MAX_ROUNDS:
                is_rate_limited = any(failure.is_rate_limited for failure in failures)
                factor = _RATE_LIMITED_BACKOFF_FACTOR if is_rate_limited else 1
                self._cancellation.sleep(next(delays) * factor)
            else:
                break
        raise self._summarize_failures()

    def record_failure(
        self, endpoint: Endpoint, failure: FetchError, *, has_progressed: bool = False
    ) -> None:
        """Record the `failure` of `endpoint`. `has_progressed` resets the retry limits."""
        # The traceback would keep the rejected body alive until the next garbage collection.
        self._failures[endpoint] = failure.copy()
        self._last_failed = endpoint
        self._has_progressed = has_progressed and failure.is_retryable
        if failure.cause == "unavailable" and not has_progressed:
            if (
                isinstance(failure, RequestTimedOut)
                and endpoint.url in self._failing_endpoints
                and endpoint.url not in self._manifest_source_urls
            ):
                self._unresponsive_endpoints.add(endpoint)
            self._failing_endpoints[endpoint.url] = str(failure)

    def record_exclusion(self, url: str, error_message: str) -> None:
        """Report the first attempt as a fallback from `url`, which failed with `error_message`."""
        self._exclusion = url, error_message

    def select_scheme(self, endpoint: Endpoint) -> None:
        """Drop the entries for the server of `endpoint` that use the other scheme."""
        for other in self._endpoints:
            if is_other_scheme(endpoint, other):
                self._failing_endpoints[other.url] = "the server uses the other scheme"
        self._endpoints = [
            other for other in self._endpoints if not is_other_scheme(endpoint, other)
        ]

    def _sort_endpoints(self) -> list[Endpoint]:
        """Move the endpoints that failed earlier in this pull to the end."""
        return sorted(self._endpoints, key=lambda item: item.url in self._failing_endpoints)

    def _report_attempt(self, endpoint: Endpoint) -> Endpoint:
        failed = self._last_failed
        is_retry = endpoint in self._failures
        if not failed and self._exclusion:
            event = EndpointEvent("fallback", endpoint.url, *self._exclusion)
        elif not failed or (not is_retry and is_other_scheme(endpoint, failed)):
            event = EndpointEvent("request", endpoint.url)
        else:
            message = str(self._failures[failed])
            event = EndpointEvent(
                "retry" if is_retry else "fallback", endpoint.url, failed.url, message
            )
        if self._observer:
            self._observer(event)
        return endpoint

    def _select_retryable(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        """Return those `endpoints` whose error is transient and whose Retry-After can be met."""
        delays = {
            endpoint: self._failures[endpoint].retry_after
            for endpoint in endpoints
            if endpoint in self._endpoints and self._is_retryable(endpoint)
        }
        time_left = self._deadline - time.monotonic()
        max_delay = max(min(MAX_WAIT_SECONDS - self._waited_seconds, time_left), 0)
        if delays and (min_delay := min(delays.values())) > max_delay:
            raise self._summarize_failures(
                f"; the rate limit asks for a wait of {min_delay:.0f} s, "
                f"and at most {max_delay:.0f} s remain"
            )
        return [endpoint for endpoint, delay in delays.items() if delay <= max_delay]

    def _is_retryable(self, endpoint: Endpoint) -> bool:
        """Repeated timeouts of a mirror must not delay a later endpoint's 401, 403 or 404."""
        if endpoint in self._unresponsive_endpoints and any(
            self._failures[other].cause in ("denied", "not_found")
            for other in self._endpoints[self._endpoints.index(endpoint) + 1 :]
        ):
            return False
        return self._failures[endpoint].is_retryable

    def _summarize_failures(self, suffix: str = "") -> FetchError:
        failed = [endpoint for endpoint in self._endpoints if endpoint in self._failures]
        if not failed:
            return FetchError("refused", "no host in hosts.toml has the required `capabilities`")
        messages = dict.fromkeys(f"{item.url}: {self._failures[item]}" for item in failed)
        message = "; ".join(filter(None, (self._earlier_errors, *messages)))
        cause = self._failures[failed[-1]].cause  # the registry's, if it was tried
        return FetchError("refused" if cause == "corrupt" else cause, message + suffix)


def is_other_scheme(first: Endpoint, second: Endpoint) -> bool:
    """Return whether `first` and `second` are the HTTP and HTTPS forms of one server."""
    first_url = urlsplit(first.url)
    second_url = urlsplit(second.url)
    if first_url.scheme == second_url.scheme or first_url.netloc != second_url.netloc:
        return False
    return bool(first_url.port) or (first.is_scheme_inferred and second.is_scheme_inferred)
