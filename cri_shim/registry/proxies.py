"""Proxy selection by the rules of Go's net/http, and validation of proxy URLs."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import Origin, is_loopback

_SOCKS_SCHEMES = ("socks5", "socks5h")
_DEFAULT_SOCKS_PORT = 1080


class Proxy(NamedTuple):
    """An HTTP, HTTPS or SOCKS5 proxy."""

    origin: Origin
    username: str
    password: str

    @property
    def is_socks(self) -> bool:
        return self.origin.scheme in _SOCKS_SCHEMES

    def __repr__(self) -> str:
        return f"Proxy({self.origin})"


def select_proxy(origin: Origin, environment: Mapping[str, str]) -> str:
    """Return the URL of the proxy that `environment` sets for `origin`, or "" for none."""
    rules = environment.get("no_proxy", "").lower().replace(",", " ").split()
    if is_loopback(origin.host) or any(_matches_no_proxy_rule(origin, rule) for rule in rules):
        return ""
    return environment.get(f"{origin.scheme}_proxy", "")


def parse_proxy(url: str) -> Proxy:
    """Parse a proxy's `url`. Raise FetchError without quoting it: it may hold a password."""
    with suppress(ValueError):
        url = url if "://" in url else f"http://{url}"
        parts = urlsplit(url)
        origin = Origin.from_url(url)
        # After an unescaped / ? or # in a password, its start would be parsed as host and port.
        has_whole_userinfo = parts.netloc.count("@") == url.count("@")
        if (
            has_whole_userinfo
            and origin.host
            and origin.scheme in ("http", "https", *_SOCKS_SCHEMES)
        ):
            origin = origin._replace(port=origin.port or _DEFAULT_SOCKS_PORT)
            return Proxy(origin, unquote(parts.username or ""), unquote(parts.password or ""))
    raise FetchError(
        "refused", "the proxy is not an http, https or socks5 URL (percent-encode its password)"
    )


def _matches_no_proxy_rule(origin: Origin, rule: str) -> bool:
    if rule.count(":") == 1 or "]:" in rule:
        rule, _, port = rule.rpartition(":")
        if port != str(origin.port):
            return False
    try:
        address = ipaddress.ip_address(origin.host)
        return address in ipaddress.ip_network(rule.strip("[]"), strict=False)
    except ValueError:
        return rule in ("*", origin.host) or origin.host.endswith("." + rule.lstrip("*."))
