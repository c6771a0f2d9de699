"""Removing a request's secrets from text that is logged.

Error messages of OCI runtimes, registries and plugins may quote their input.
"""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar

import msgspec
from google.protobuf.message import Message

from cri_shim.api import cri_pb2 as cri

REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 4  # shorter values, such as "-c" and "1", occur in messages by chance
_MAX_EXECUTABLE_LENGTH = 256
_EXECUTABLE = re.compile(r"[^\s=]*")
# USER:PASSWORD@ before a host name. The lookahead excludes NAME:TAG@DIGEST.
_USERINFO = re.compile(r"""(?<![^\s/'"`])[^\s/:'"`]+:[^\s/'"`]+@(?![^\s/]*sha\d+:)""")

current_secrets: ContextVar[Callable[[], Iterable[str]]] = ContextVar("secrets", default=tuple)
"""Lists the secrets of the current RPC, which the log omits. The RPC's tasks inherit it."""


def get_executable(command: Sequence[str]) -> str:
    """Return `command[0]` up to a space or "=": it may be a shell line or an assignment."""
    match = _EXECUTABLE.match(command[0]) if command else None
    return match[0][:_MAX_EXECUTABLE_LENGTH] if match else ""


def list_command_secrets(command: Sequence[str]) -> Iterator[str]:
    """Yield the arguments of `command`, and the value of each of the form NAME=VALUE."""
    for argument in command[1:] if command and get_executable(command) == command[0] else command:
        yield argument
        yield argument.partition("=")[2]


def list_secrets(message: Message | None) -> Iterator[str]:
    """Yield the arguments, environment values and credentials in `message`."""
    match message:
        case cri.ExecRequest() | cri.ExecSyncRequest():
            yield from list_command_secrets(message.cmd)
        case cri.CreateContainerRequest():
            yield from list_secrets(message.config)
        case cri.RestorePodRequest():
            for config in message.container_configs:
                yield from list_secrets(config)
        case cri.ContainerConfig():
            yield from list_command_secrets(message.command)
            yield from list_command_secrets(["", *message.args])
            for variable in message.envs:
                yield variable.value.decode(errors="replace")
                yield base64.b64encode(variable.value).decode()  # as plugins receive it
        case cri.PullImageRequest() | cri.PullSecurityProfileRequest():
            auth = message.auth
            yield from (auth.password, auth.auth, auth.identity_token, auth.registry_token)
            if auth.password:
                yield base64.b64encode(f"{auth.username}:{auth.password}".encode()).decode()


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Return `text` without `secrets`, plain or escaped, or credentials in URLs and image names."""
    variants = {
        variant
        for secret in secrets
        if _MIN_SECRET_LENGTH <= len(secret) <= len(text)
        for variant in (secret, repr(secret)[1:-1], msgspec.json.encode(secret).decode()[1:-1])
        if variant in text
    }
    if variants:
        longest_first = sorted(variants, key=len, reverse=True)
        text = re.sub("|".join(map(re.escape, longest_first)), REDACTED, text)
    return _USERINFO.sub(f"{REDACTED}@", text) if "@" in text else text
