"""Normalization and comparison of host names and URL origins."""

import ipaddress
from typing import NamedTuple, Self
from urllib.parse import urlsplit

DOCKER_HUB = "docker.io"
DOCKER_HUB_SERVER = "registry-1.docker.io"

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    """The scheme, host and port of a URL."""

    scheme: str
    host: str
    port: int

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Parse `url`. Raise ValueError if its host or port is malformed."""
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme, 0)
        return cls(parts.scheme, parts.hostname or "", port)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def root_url(self) -> str:
        return str(self).removesuffix(f":{_DEFAULT_PORTS.get(self.scheme)}") + "/"

    def includes(self, other: Origin) -> bool:
        """Return whether `other` is this origin, or its upgrade from HTTP to HTTPS."""
        upgraded = Origin("https", self.host, 443 if self.port == 80 else self.port)
        return other == self or (self.scheme == "http" and other == upgraded)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}"


def normalize_registry(name: str) -> str:
    """Return the registry `name` in lowercase, without :443 and without Docker Hub's aliases."""
    name = name.lower().removesuffix(":443")
    return DOCKER_HUB if name in (DOCKER_HUB_SERVER, "index.docker.io") else name


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def encode_hostname(host: str) -> bytes:
    """Encode `host` for getaddrinfo, which loads the IDNA tables for any str argument."""
    return host.encode("ascii" if host.isascii() else "idna")
