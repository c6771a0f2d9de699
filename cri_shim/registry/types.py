"""Endpoints, credentials and blob locations. The daemon pickles these for its workers."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self


class Credentials(NamedTuple):
    """The fields of the CRI's AuthConfig. `server` is its `server_address`."""

    username: str = ""
    password: str = ""
    identity_token: str = ""
    registry_token: str = ""
    server: str = ""

    @property
    def is_empty(self) -> bool:
        return not (self.username or self.password or self.identity_token or self.registry_token)

    def __repr__(self) -> str:
        return "Credentials(...)"


class TlsSettings(NamedTuple):
    """The `ca`, `client` and `skip_verify` keys of a host in hosts.toml."""

    ca_files: tuple[str, ...] = ()
    client_certificates: tuple[tuple[str, str], ...] = ()
    """Pairs of certificate and key paths. The key path is empty if one file holds both."""
    skip_verify: bool = False


class Endpoint(NamedTuple):
    """A registry or mirror, with its settings from hosts.toml."""

    url: str
    """The API root, which normally ends in /v2."""
    is_mirror: bool
    capabilities: tuple[str, ...]
    tls: TlsSettings
    headers: tuple[tuple[str, str], ...]
    credentials: Credentials
    proxy: str | None
    """A proxy URL, "" for a direct connection, or None to use the environment's proxy."""
    dial_timeout: float
    is_scheme_inferred: bool = False
    """Whether the same host is also listed with the other scheme, since it may use either."""
    config_path: str = "hosts.toml"
    """The hosts.toml that configures this endpoint, or would if it existed."""
    withheld_reason: str = ""
    """Why the pull request's credentials are not sent to this endpoint, if it had any."""
    foreign_url: str = ""
    """One of a layer's own URLs. If it is set, `url` is only its origin."""
    blocks_local_addresses: bool = False
    """Whether to reject loopback and link-local addresses, since an image chose the host."""

    def __repr__(self) -> str:
        return f"Endpoint({self.url})"  # `headers` and `proxy` may hold credentials


class EndpointState(NamedTuple):
    """The state of one pull's endpoints, which the daemon and its workers exchange."""

    authorizations: dict[str, str]
    """Authorization header values, by endpoint URL and origin."""
    token_expiry_times: dict[str, float]
    """When each of `authorizations` expires, on the monotonic clock. Passwords have no entry."""
    failing_endpoints: dict[str, str]
    """The last error of the endpoints to try last, by URL."""
    excluded_endpoints: dict[str, str]
    """The error of the endpoints that served a corrupt blob, by digest and URL."""
    manifest_source_urls: list[str]
    """The endpoints that answered a manifest request. Only the daemon adds to these."""

    @classmethod
    def create_empty(cls) -> Self:
        """Return the state of a pull that has sent no request."""
        return cls({}, {}, {}, {}, [])

    def merge(self, update: EndpointState) -> None:
        """Apply `update`, the state that a worker returned with its result."""
        self.authorizations.update(update.authorizations)
        self.token_expiry_times.update(update.token_expiry_times)
        self.excluded_endpoints.update(update.excluded_endpoints)
        self.failing_endpoints.clear()
        self.failing_endpoints.update(update.failing_endpoints)

    def __repr__(self) -> str:
        return "EndpointState(...)"


class EndpointEvent(NamedTuple):
    """Reported before each attempt at a request."""

    event_type: Literal["request", "fallback", "retry"]
    """A first attempt, an attempt at the next endpoint, or a repeated attempt at an endpoint."""
    url: str
    """The endpoint of this attempt."""
    failed_url: str = ""
    """The endpoint of the previous attempt. Empty for a first attempt."""
    error_message: str = ""
    """The error of the previous attempt."""


type EndpointObserver = Callable[[EndpointEvent], None]


class RegistryLocation(NamedTuple):
    """A repository of a registry, with the endpoints and limits of one pull."""

    pull_id: str
    registry: str
    repository: str
    endpoints: list[Endpoint]
    proxy_environment: dict[str, str]
    """The daemon's proxy variables, with lowercase names."""
    stall_timeout: float
    max_connections: int
    max_bytes_per_second: int
    rate_limiter_fd: int
    """The file through which all workers share `max_bytes_per_second`."""
    deadline: float
    """The deadline of the RPC, on the monotonic clock."""
    endpoint_state: EndpointState
    first_byte_timeout: float = 300

    def __repr__(self) -> str:
        return f"RegistryLocation({self.registry}/{self.repository})"  # a proxy may have a password


class LayoutLocation(NamedTuple):
    """A directory with the contents of an image archive."""

    directory: str


SourceLocation = RegistryLocation | LayoutLocation


class Blob(NamedTuple):
    """A layer, config or other blob of a content source."""

    digest: str
    """Empty for a file that is identified by `path` alone."""
    size: int
    path: str = ""
    """Its path in a layout directory, if that is not under blobs/."""
    urls: tuple[str, ...] = ()
    """The descriptor's `urls`, where a layer that its registry lacks may be found."""
