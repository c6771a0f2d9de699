"""Registry credentials from Docker's config.json, the format of an imagePullSecret too."""

import base64
from pathlib import Path

import click
import msgspec

from cri_shim.registry.hostnames import normalize_registry
from cri_shim.registry.types import Credentials


class _AuthEntry(msgspec.Struct):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""
    registrytoken: str = ""


class _AuthFile(msgspec.Struct):
    auths: dict[str, _AuthEntry]


def read_auth_file(path: Path) -> dict[str, Credentials]:
    """Return the credentials in the file at `path` by registry, or by REGISTRY/PATH if so scoped.

    Raise `ClickException`, whose message has no credential.
    """
    try:
        entries = msgspec.json.decode(path.read_text("utf-8-sig"), type=_AuthFile).auths
        return {
            _normalize_scope(scope): decode_credentials(**msgspec.structs.asdict(entry))
            for scope, entry in entries.items()
        }
    except (msgspec.DecodeError, ValueError) as error:
        raise click.ClickException(f"{path} is not a valid Docker config.json: {error}") from None


def decode_credentials(
    *, auth: str, username: str, password: str, identitytoken: str, registrytoken: str = ""
) -> Credentials:
    """Return the fields as credentials. Raise ValueError if `auth` is needed and malformed."""
    if auth and not password:
        try:
            username, password = base64.b64decode(auth).decode().split(":", 1)
        except ValueError:
            raise ValueError("`auth` is not USERNAME:PASSWORD in base64") from None
    return Credentials(username, password, identitytoken, registrytoken)


def _normalize_scope(scope: str) -> str:
    """The path of a URL, as in https://index.docker.io/v1/, is not a repository's."""
    _, is_url, rest = scope.rpartition("://")
    host, _, path = rest.partition("/")
    return f"{normalize_registry(host)}/{'' if is_url else path}".rstrip("/")
