"""The hosts.toml files that replace a peer's registry settings."""

import os
import re
import tomllib
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import click
import tomli_w

from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import normalize_registry
from cri_shim.registry.hosts_config import HOSTS_FILE, build_api_url, read_hosts_config
from cri_shim.registry.types import Credentials

type HostTable = dict[str, Any]

DEFAULT_NAME = "_default"
_REGISTRY_PATTERN = re.compile(r"(\w[\w.-]*|\[[\w:]+\])(:[0-9]+)?")
_PUBLIC_KEYS = ("capabilities", "ca", "client", "skip_verify", "override_path", "dial_timeout")


def get_address_host(address: str) -> str:
    """Return the normalized HOST[:PORT] of `address`, a URL or a registry's name."""
    return normalize_registry(address.split("://")[-1].partition("/")[0].rpartition("@")[2])


def is_registry_name(name: str) -> bool:
    """Return whether `name` is HOST[:PORT], and so is safe as the name of a directory."""
    return bool(_REGISTRY_PATTERN.fullmatch(name))


class HostsFiles:
    """New files by registry. Each hides a directory of the peer, so it starts as a copy of that."""

    def __init__(self) -> None:
        self.peer_directories: list[str] = []
        """The peer's certs.d directories, which `hosts_dir` lists after the new one."""
        self.tables: dict[str, HostTable] = {}

    def add_host_settings(self, host: str, settings: HostTable) -> None:
        """Add `settings` wherever `host` is contacted: as a registry, a server or a mirror."""
        host = get_address_host(host)
        registries = dict.fromkeys([*self.tables, *self._list_peer_directories(), host])
        tables = {name: self._read_effective_table(name) for name in registries}
        for registry, table in tables.items():
            endpoints = [(table.get("server") or registry, table), *table.get("host", {}).items()]
            for address, endpoint in endpoints:
                if get_address_host(address) == host:
                    endpoint.update(settings)
                    self.tables[registry] = table

    def add_credentials(self, host: str, credentials: Credentials) -> None:
        """Make `credentials` the node's login for `host`."""
        if not credentials.is_empty:
            fields = credentials._asdict().items()
            self.add_host_settings(host, {name: value for name, value in fields if value})

    def read_peer_table(self, registry: str) -> HostTable:
        """Return the peer's own directory for `registry` as a table with absolute paths."""
        if not (directory := self._list_peer_directories().get(registry)):
            return {}
        try:  # This also validates the file.
            endpoints = read_hosts_config(str(directory), registry, Credentials()).endpoints
        except FetchError as error:
            raise click.ClickException(str(error)) from None
        path = directory / HOSTS_FILE
        if path.exists() and (table := tomllib.loads(path.read_text("utf-8-sig"))):
            return _resolve_paths(table, directory)
        tls = endpoints[-1].tls
        files = {"ca": list(tls.ca_files), "client": list(map(list, tls.client_certificates))}
        return {key: paths for key, paths in files.items() if paths}

    def copy_hidden_tables(self) -> None:
        """Copy the peer's directories if there is a new `_default`, which hides them all."""
        for registry in self._list_peer_directories() if DEFAULT_NAME in self.tables else ():
            if registry not in self.tables:
                self.tables[registry] = self.read_peer_table(registry) or {"host": {}}

    def validate_addresses(self) -> None:
        """Raise ClickException for an invalid address, which would fail its registry's pulls."""
        for registry, table in self.tables.items():
            for address in (table.get("server") or registry, *table.get("host", {})):
                try:
                    build_api_url(address)
                except ValueError as error:
                    raise click.ClickException(f"an endpoint of {registry}: {error}") from None

    def format_files(self, *, hide_secrets: bool) -> dict[str, str]:
        """Return the text of each file by its relative path. `hide_secrets` omits credentials."""
        return {
            f"{registry}/{HOSTS_FILE}": "\n".join(_format_table(table, hide_secrets)).strip() + "\n"
            for registry, table in self.tables.items()
            if table
        }

    def write_files(self, directory: Path) -> None:
        """Write the files below `directory`, for their owner only, or none if one would be lost."""
        files = self.format_files(hide_secrets=False)
        for name, text in files.items():
            path = directory / name
            if os.path.lexists(path) and path.read_bytes() != text.encode():
                raise click.ClickException(
                    f"{path} exists with other contents; nothing was written"
                )
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).touch(0o600)
            (directory / name).write_text(text, "utf-8")

    def _read_effective_table(self, registry: str) -> HostTable:
        for name in (registry, DEFAULT_NAME):
            if name in self.tables:
                return deepcopy(self.tables[name])
            if name in self._list_peer_directories():
                return self.read_peer_table(name)
        return {}

    def _list_peer_directories(self) -> dict[str, Path]:
        directories: dict[str, Path] = {}
        for root in self.peer_directories:
            for directory in sorted(Path(root).absolute().glob("*/")):
                directories.setdefault(re.sub(r"_([0-9]+)_$", r":\1", directory.name), directory)
        return directories


def _resolve_paths(table: HostTable, directory: Path) -> HostTable:
    def resolve_value(value: str | list[Any]) -> object:
        if isinstance(value, list):
            return list(map(resolve_value, value))
        return value and str(directory / value)

    resolved = {key.lower(): value for key, value in table.items()}
    for key in resolved.keys() & {"ca", "client"}:
        resolved[key] = resolve_value(resolved[key])
    for address, mirror in resolved.get("host", {}).items():
        resolved["host"][address] = _resolve_paths(mirror, directory)
    return resolved


def _format_table(table: HostTable, hide_secrets: bool) -> Iterator[str]:
    def format_address(address: str) -> str:
        return re.sub(r"^(\w+://)?.*@", r"\1HIDDEN@", address) if hide_secrets else address

    def hide_value(key: str, value: Any) -> object:
        if not hide_secrets or key in _PUBLIC_KEYS or isinstance(value, bool):
            return value
        return format_address(value) if key == "server" else "HIDDEN"

    def hide_values(endpoint: HostTable) -> HostTable:
        return {key: hide_value(key, value) for key, value in endpoint.items() if key != "host"}

    yield tomli_w.dumps(hide_values(table))
    for address, mirror in table.get("host", {}).items():
        yield tomli_w.dumps({"host": {format_address(address): hide_values(mirror)}})
