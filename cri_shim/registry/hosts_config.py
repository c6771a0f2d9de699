"""The endpoints of a registry, from containerd's hosts.toml or Docker's certificate files."""

import base64
import os
import posixpath
import re
import tomllib
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
import structlog

from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import (
    DOCKER_HUB,
    DOCKER_HUB_SERVER,
    Origin,
    is_loopback,
    normalize_registry,
)
from cri_shim.registry.proxies import parse_proxy
from cri_shim.registry.types import Credentials, Endpoint, TlsSettings

HOSTS_FILE = "hosts.toml"

_DEFAULT_DIRECTORY = "_default"
_CAPABILITIES = ("pull", "resolve", "push", "referrers")
_DEFAULT_DIAL_TIMEOUT = 10.0
_UNLIMITED_DIAL_TIMEOUT = 3600.0  # the kernel abandons a connection attempt long before
_SECONDS_BY_UNIT = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}

log = structlog.get_logger()


class HostsConfig(NamedTuple):
    """The result of reading one registry's directory."""

    endpoints: list[Endpoint]
    unknown_keys: tuple[str, ...]


class _HostTable(msgspec.Struct):
    """The keys of a [host."URL"] table. At the top level they configure `server`."""

    capabilities: list[str] = []
    ca: str | list[str] | None = None
    client: str | list[str | list[str]] | None = None
    skip_verify: bool | None = None
    header: dict[str, str | list[str]] = {}
    override_path: bool = False
    dial_timeout: str = ""
    proxy: str | None = None
    username: str = ""
    password: str = ""
    identity_token: str = ""
    registry_token: str = ""
    forward_credentials: bool = False

    @property
    def has_tls_keys(self) -> bool:
        return (self.ca, self.client, self.skip_verify) != (None, None, None)


class _HostsFile(_HostTable):
    server: str = ""
    host: dict[str, Any] = {}


def split_hosts_dir(hosts_dir: str) -> list[str]:
    """Return the directories of the colon-separated setting `hosts_dir`."""
    return list(filter(None, hosts_dir.split(":")))


def load_endpoints(hosts_dir: str, registry: str, credentials: Credentials) -> list[Endpoint]:
    """Return the mirrors of `registry` in order, then the registry itself. Blocking.

    `credentials` are those of the pull request. Log unknown keys once. Raise FetchError if the
    registry's hosts.toml under `hosts_dir` is invalid.
    """
    roots = split_hosts_dir(hosts_dir)
    host, colon, port = registry.rpartition(":")
    names = (*([f"{host}_{port}_"] if colon else []), registry, _DEFAULT_DIRECTORY)
    candidates = (os.path.join(root, name) for root in roots for name in names)
    suggested_directory = os.path.join(roots[0] if roots else "HOSTS_DIR", registry)
    directory = next(filter(os.path.isdir, candidates), suggested_directory)
    config = read_hosts_config(directory, registry, credentials)
    if config.unknown_keys:
        _log_unknown_keys(os.path.join(directory, HOSTS_FILE), config.unknown_keys)
    return config.endpoints


def read_hosts_config(directory: str, registry: str, credentials: Credentials) -> HostsConfig:
    """Read the settings of `registry` from `directory`, which need not exist. Blocking.

    `credentials` are those of the pull request. Raise FetchError if the file is invalid.
    """
    path = os.path.join(directory, HOSTS_FILE)
    unknown_keys: list[str] = []
    try:
        table = _read_toml(path) or _scan_certificate_files(directory)
        hosts_file = _convert_table(table, _HostsFile, "", unknown_keys)
        hosts = {
            address: _convert_table(
                host, _HostTable, f'host."{_remove_userinfo(address)}".', unknown_keys
            )
            for address, host in hosts_file.host.items()
        }
        endpoints = _EndpointBuilder(path, registry, credentials, hosts_file).build_endpoints(hosts)
    except (ValueError, OSError, FetchError) as error:
        # A TOML error quotes the name of a table, which may be a URL with a password.
        message = re.sub(r"""(?<=['"])(\w+://)?[^'"]*@""", r"\1", str(error))
        raise FetchError("refused", f"{path}: {message}") from None
    return HostsConfig(endpoints, tuple(unknown_keys))


class _EndpointBuilder:
    """Builds the endpoints of one hosts.toml, and decides which credentials each receives."""

    def __init__(
        self, path: str, registry: str, credentials: Credentials, hosts_file: _HostsFile
    ) -> None:
        self._path = path
        self._directory = os.path.dirname(path)
        self._registry = registry
        self._credentials = credentials
        self._hosts_file = hosts_file
        self._server = hosts_file.server or registry

    def build_endpoints(self, hosts: dict[str, _HostTable]) -> list[Endpoint]:
        """Return the endpoints of `hosts`, which are keyed by address, then those of `server`."""
        mirrors = [
            endpoint
            for address, table in hosts.items()
            for endpoint in self._add_other_scheme(self._build_endpoint(address, table), table)
        ]
        table = self._hosts_file
        if not table.server:  # containerd then ignores `override_path` and `capabilities`
            table = msgspec.structs.replace(table, override_path=False)
        server = self._build_endpoint(self._server, table)
        if not table.server and not hosts:  # beside mirrors, they can forbid the fallback
            server = server._replace(capabilities=_CAPABILITIES)
        # A [host] with the URL of `server` is the same server, so they share TLS settings.
        duplicate = next((mirror for mirror in mirrors if mirror.url == server.url), None)
        if duplicate and not self._hosts_file.has_tls_keys:
            server = server._replace(tls=duplicate.tls)
        if self._hosts_file.server or not is_loopback(Origin.from_url(server.url).host):
            servers = self._add_other_scheme(server, self._hosts_file)
        else:
            schemes = ("http", "https") if server.tls == TlsSettings() else ("https", "http")
            servers = _infer_scheme(server, schemes)
        return list(dict.fromkeys([*mirrors, *servers]))

    def _build_endpoint(self, address: str, table: _HostTable) -> Endpoint:
        url = build_api_url(address, override_path=table.override_path)
        top_level = self._hosts_file
        # `_default` names one server for all registries, so their credentials are not for it.
        is_server = _is_same_host(url, self._server)
        is_default = os.path.basename(self._directory) == _DEFAULT_DIRECTORY
        is_mirror = not _is_same_host(url, self._registry)
        is_registry = not is_mirror or (is_server and not is_default)
        credentials = _read_credentials(address, table)
        if credentials.is_empty and is_server:
            credentials = _read_credentials(self._server, top_level)
        withheld_reason = self._get_withheld_reason(url, is_registry or table.forward_credentials)
        if not self._credentials.is_empty and not withheld_reason:
            credentials = self._credentials
        proxy = top_level.proxy if table.proxy is None else table.proxy
        if proxy:
            parse_proxy(proxy)
        return Endpoint(
            url=url,
            is_mirror=is_mirror,
            capabilities=_parse_capabilities(table.capabilities),
            tls=self._build_tls_settings(
                top_level if is_server and not table.has_tls_keys else table
            ),
            headers=tuple(
                (name.title(), ", ".join(_to_list(value))) for name, value in table.header.items()
            ),
            credentials=credentials,
            proxy=proxy,
            dial_timeout=_parse_dial_timeout(table.dial_timeout),
            config_path=self._path,
            withheld_reason=withheld_reason,
        )

    def _get_withheld_reason(self, url: str, acts_as_registry: bool) -> str:
        """Return why `url` must not receive the pull's credentials, or "" if it may."""
        server_address = self._credentials.server
        if self._credentials.is_empty or _is_same_host(url, server_address):
            return ""
        if not _is_same_host(server_address or self._registry, self._registry):
            return f"their server_address is {_remove_userinfo(server_address)!r}"
        if acts_as_registry:
            return ""
        return f"set `forward_credentials = true` for this host in {self._path} to send them"

    def _build_tls_settings(self, table: _HostTable) -> TlsSettings:
        def resolve_path(name: str) -> str:
            return name and os.path.join(self._directory, name)

        pairs = [_to_list(client) for client in _to_list(table.client or [])]
        if invalid := [pair for pair in pairs if len(pair) not in (1, 2) or not pair[0]]:
            raise ValueError(f"client has the entry {invalid[0]}; expected [CERTIFICATE, KEY]")
        return TlsSettings(
            ca_files=tuple(map(resolve_path, _to_list(table.ca or []))),
            client_certificates=tuple(
                (resolve_path(pair[0]), resolve_path("".join(pair[1:]))) for pair in pairs
            ),
            skip_verify=bool(table.skip_verify),
        )

    @staticmethod
    def _add_other_scheme(endpoint: Endpoint, table: _HostTable) -> list[Endpoint]:
        """As containerd does, try HTTPS first on an http:// URL that has TLS settings."""
        url = urlsplit(endpoint.url)
        if url.scheme == "http" and url.port != 80 and table.has_tls_keys:
            return _infer_scheme(endpoint, ("https", "http"))
        return [endpoint]


@lru_cache(maxsize=256)
def _log_unknown_keys(path: str, keys: tuple[str, ...]) -> None:
    log.warning("hosts.toml has unknown keys", path=path, keys=list(keys))


def _read_toml(path: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, NotADirectoryError), open(path, encoding="utf-8-sig") as file:
        return tomllib.loads(file.read())
    return {}


def _scan_certificate_files(directory: str) -> dict[str, Any]:
    """Return a table for Docker's layout: NAME.crt is a CA, NAME.cert and NAME.key a client."""
    entries = sorted(os.listdir(directory)) if os.path.isdir(directory) else []
    names = [name for name in entries if os.path.isfile(os.path.join(directory, name))]
    stems = [name.removesuffix(".cert") for name in names if name.endswith(".cert")]
    return {
        "ca": [name for name in names if name.endswith(".crt")],
        "client": [
            [f"{stem}.cert", f"{stem}.key" if f"{stem}.key" in names else ""] for stem in stems
        ],
    }


def _convert_table[T: _HostTable](
    table: object, schema: type[T], prefix: str, unknown_keys: list[str]
) -> T:
    """Validate `table`, whose keys match in any case, and append the others to `unknown_keys`."""
    if not isinstance(table, dict):
        raise ValueError(f'{prefix[:-1]} is not a table; expected [host."https://mirror.example"]')
    unknown_keys += (prefix + key for key in table if key.lower() not in schema.__struct_fields__)
    try:
        return msgspec.convert({key.lower(): value for key, value in table.items()}, schema)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("$.", prefix)) from None


def build_api_url(address: str, *, override_path: bool = False) -> str:
    """Return the URL of the API at `address`. Raise ValueError if `address` is invalid."""
    try:  # urlsplit's errors quote parts of the userinfo
        parts = urlsplit(address if "://" in address else f"https://{address}")
        netloc = parts.netloc.rpartition("@")[2]
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.path + parts.query + parts.fragment or " " in netloc:
        raise ValueError(f"{_remove_userinfo(address)!r} is not an http or https URL")
    path = posixpath.normpath("/" + parts.path.lstrip("/")).rstrip("/")
    if not override_path and not path.endswith("/v2"):
        path += "/v2"
    return f"{parts.scheme}://{DOCKER_HUB_SERVER if netloc == DOCKER_HUB else netloc}{path}"


def _read_credentials(address: str, table: _HostTable) -> Credentials:
    """Return a host's own credentials: its keys, a Basic header, or the userinfo of `address`."""
    credentials = Credentials(
        table.username, table.password, table.identity_token, table.registry_token
    )
    if not credentials.is_empty:
        return credentials
    for name, value in table.header.items():
        scheme, _, encoded = "".join(_to_list(value)).strip().partition(" ")
        if name.lower() == "authorization" and scheme.lower() == "basic":
            with suppress(ValueError):  # the header is still sent as it is
                login = base64.b64decode(encoded).decode(errors="surrogateescape")
                username, password = login.split(":", 1)
                return Credentials(username, password)
    parts = urlsplit(address if "://" in address else f"//{address}")
    return Credentials(unquote(parts.username or ""), unquote(parts.password or ""))


def _infer_scheme(endpoint: Endpoint, schemes: tuple[str, str]) -> list[Endpoint]:
    address = endpoint.url.partition("://")[2]
    return [
        endpoint._replace(url=f"{scheme}://{address}", is_scheme_inferred=True)
        for scheme in schemes
    ]


def _is_same_host(first: str, second: str) -> bool:
    """Return whether two URLs or registry names have the same host and port."""
    hosts = (
        address.split("://")[-1].partition("/")[0].rpartition("@")[2] for address in (first, second)
    )
    return len(set(map(normalize_registry, hosts))) == 1


def _parse_capabilities(names: list[str]) -> tuple[str, ...]:
    for name in names:
        if name.lower() not in _CAPABILITIES:
            raise ValueError(f"unknown capability {name!r}; expected {', '.join(_CAPABILITIES)}")
    return tuple(name.lower() for name in names) or _CAPABILITIES


def _parse_dial_timeout(duration: str) -> float:
    """Return the seconds of a Go `duration`, such as 1m30s. Zero means no timeout."""
    if not duration:
        return _DEFAULT_DIAL_TIMEOUT
    return parse_go_duration(duration, "dial_timeout") or _UNLIMITED_DIAL_TIMEOUT


def parse_go_duration(duration: str, key: str) -> float:
    """Return the seconds of `duration`, such as 1m30s. Raise ValueError that names `key`."""
    term = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS_BY_UNIT)})"
    if not re.fullmatch(rf"\+?(?:0|(?:{term})+)", duration):
        raise ValueError(f"{key} {duration!r} is not a duration such as 3s or 500ms")
    terms = re.findall(term, duration)
    return sum(float(count) * _SECONDS_BY_UNIT[unit] for count, unit in terms)


def _remove_userinfo(address: str) -> str:
    return re.sub(r"^(\w+://)?.*@", r"\1", address)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
