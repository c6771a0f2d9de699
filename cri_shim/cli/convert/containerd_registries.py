"""Converting containerd's inline mirrors, credentials and TLS settings to hosts.toml files."""

import re
from typing import Any

import click

from cri_shim.cli.auth_file import decode_credentials
from cri_shim.cli.convert.hosts import DEFAULT_NAME, HostTable, get_address_host, is_registry_name
from cri_shim.cli.convert.settings import Conversion, KeyPath, format_key
from cri_shim.registry.hostnames import is_loopback
from cri_shim.registry.hosts_config import split_hosts_dir

_REGISTRY = ("cri", "registry")
_DEFAULT_CONFIG_PATH = "/etc/containerd/certs.d:/etc/docker/certs.d"
_AUTH_KEYS = ("auth", "username", "password", "identitytoken")


def convert_registries(conversion: Conversion) -> None:
    """Fill `conversion.hosts` from the CRI plugin's `registry` table."""
    mirrored_names = conversion.list_names((*_REGISTRY, "mirrors"))
    config_path = conversion.take_value((*_REGISTRY, "config_path"), str) or conversion.take_value(
        ("plugins", "io.containerd.transfer.v1.local", "config_path"), str
    )
    default_path = "" if mirrored_names else _DEFAULT_CONFIG_PATH
    conversion.hosts.peer_directories = split_hosts_dir(config_path or default_path)
    for name in mirrored_names:
        if name == "*" or is_registry_name(name):
            endpoints = conversion.take_value((*_REGISTRY, "mirrors", name, "endpoint"), list[str])
            _add_mirrors(conversion, DEFAULT_NAME if name == "*" else name, endpoints or [])
    for table_name, auth_suffix in (("configs", ("auth",)), ("auths", ())):
        for address in conversion.list_names((*_REGISTRY, table_name)):
            if is_registry_name(get_address_host(address)):
                table = (*_REGISTRY, table_name, address)
                _add_tls_settings(conversion, (*table, "tls"), address)
                _add_credentials(conversion, (*table, *auth_suffix), address)


def _add_mirrors(conversion: Conversion, registry: str, endpoints: list[str]) -> None:
    mirrors = dict(map(_parse_endpoint, filter(None, endpoints)))
    table: HostTable = {}
    # An endpoint on the registry's own host replaces the fallback to it.
    if url := next((url for url in mirrors if get_address_host(url) == registry), None):
        table = {"server": url} | (mirrors.pop(url) if url == list(mirrors)[-1] else mirrors[url])
    elif not mirrors and registry != DEFAULT_NAME:  # Such an entry exempts it from "*".
        table = {"server": _parse_endpoint(registry)[0]}
    conversion.hosts.tables[registry] = table | ({"host": mirrors} if mirrors else {})


def _parse_endpoint(endpoint: str) -> tuple[str, dict[str, Any]]:
    """An endpoint's path, if it has one, replaces /v2."""
    scheme, _, address = endpoint.rpartition("://")
    host, _, path = address.rstrip("/").partition("/")
    is_local = is_loopback(re.sub(r":[0-9]+$", "", host).strip("[]"))
    url = f"{scheme or ('http' if is_local else 'https')}://{address.rstrip('/')}"
    return url, {"override_path": True} if path else {}


def _add_tls_settings(conversion: Conversion, table: KeyPath, host: str) -> None:
    ca_file, certificate, key = (
        conversion.take_value((*table, name), str) for name in ("ca_file", "cert_file", "key_file")
    )
    settings = {
        "ca": ca_file,
        "client": certificate and [[certificate, key or ""]],
        "skip_verify": conversion.take_value((*table, "insecure_skip_verify"), bool),
    }
    if settings := {name: value for name, value in settings.items() if value}:
        conversion.hosts.add_host_settings(host, settings)


def _add_credentials(conversion: Conversion, table: KeyPath, host: str) -> None:
    fields = {name: conversion.take_value((*table, name), str) or "" for name in _AUTH_KEYS}
    try:
        conversion.hosts.add_credentials(host, decode_credentials(**fields))
    except ValueError as error:
        raise click.ClickException(f"`{format_key(table[1:])}`: {error}") from None
