"""The execution parameters in an image's config document."""

from typing import Any

import msgspec


class ImageConfig(msgspec.Struct, frozen=True):
    """The `config` object of an image. None means unset. Image records store these key names."""

    user: str | None = msgspec.field(name="User", default=None)
    env: list[str] | None = msgspec.field(name="Env", default=None)
    entrypoint: list[str] | None = msgspec.field(name="Entrypoint", default=None)
    cmd: list[str] | None = msgspec.field(name="Cmd", default=None)
    working_dir: str | None = msgspec.field(name="WorkingDir", default=None)
    stop_signal: str | None = msgspec.field(name="StopSignal", default=None)
    volumes: dict[str, Any] | None = msgspec.field(name="Volumes", default=None)
