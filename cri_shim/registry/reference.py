"""Parsing and normalization of image references, by Docker's rules."""

import re
from typing import NamedTuple, Self

from cri_shim.errors import InvalidRequest
from cri_shim.registry.hostnames import DOCKER_HUB

DIGEST_PATTERN = r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}"
MAX_NAME_LENGTH = 255
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_PORT = r"[1-9][0-9]{0,4}"  # :0443 would reach :443 and bypass its signature policy
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-fA-F:]+\])(?::{_PORT})?")
_PATH_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(rf"{_PATH_COMPONENT}(?:/{_PATH_COMPONENT})*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_IMAGE_ID = re.compile(r"[0-9a-f]{64}")


class Reference(NamedTuple):
    """A normalized image reference. It has either a tag or a digest."""

    registry: str
    repository: str
    tag: str
    digest: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse and normalize `text`. Raise InvalidRequest if it is not a valid reference."""
        rest, at_sign, digest = text.partition("@")
        name, colon, tag = rest.rpartition(":")
        if not colon or "/" in tag:
            name = rest
            colon = ""
            tag = ""
        registry, repository = _split_registry(name)
        if len(name) > MAX_NAME_LENGTH:
            reason = f"the name is longer than {MAX_NAME_LENGTH} characters"
        elif _IMAGE_ID.fullmatch(text):
            reason = "it is an image id"
        elif not _REGISTRY.fullmatch(registry):
            reason = "the registry is not a host name or address"
        elif not _REPOSITORY.fullmatch(repository):
            reason = "a repository is lowercase letters and digits, joined by / . _ or -"
        elif colon and not _TAG.fullmatch(tag):
            reason = "a tag is up to 128 letters, digits and . _ -"
        elif at_sign and not re.fullmatch(DIGEST_PATTERN, digest):
            reason = "the digest is not sha256: and 64 hex digits, nor a sha384 or sha512 one"
        else:
            # A digest identifies the image, so a tag beside it is discarded.
            return cls(registry, repository, "" if digest else tag or "latest", digest)
        raise InvalidRequest(f"invalid image reference {text[:400]!r}: {reason}")

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    def __str__(self) -> str:
        return f"{self.name}@{self.digest}" if self.digest else f"{self.name}:{self.tag}"


def get_repository(name: str) -> str:
    """Strip the tag or digest from the full `name`."""
    return name.partition("@")[0] if "@" in name else name.rpartition(":")[0]


def _split_registry(name: str) -> tuple[str, str]:
    first, slash, rest = name.partition("/")
    is_host = "." in first or ":" in first or first == "localhost" or first != first.lower()
    registry = first if slash and is_host else DOCKER_HUB
    repository = rest if slash and is_host else name
    if registry in (DOCKER_HUB, "index.docker.io"):
        return DOCKER_HUB, repository if "/" in repository else f"library/{repository}"
    return registry, repository
