"""A peer's settings, which track what has been converted, and the result of a conversion."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec

from cri_shim.cli.convert.hosts import HostsFiles
from cri_shim.config.settings import Config
from cri_shim.errors import CriError
from cri_shim.oci.capabilities import parse_capabilities
from cri_shim.registry.hosts_config import parse_go_duration
from cri_shim.registry.platforms import get_handler_platform

type KeyPath = tuple[str, ...]

NO_EQUIVALENT = "no equivalent"
NEVER_SHARED = "cri-shim must not share it with another runtime"
_LOG_LEVELS = {"trace": "debug", "warn": "warning", "fatal": "error", "panic": "error"}


class Setting(NamedTuple):
    """A value, with its key as `file` spells it."""

    key: KeyPath
    value: Any
    file: Path


class Omission(NamedTuple):
    """A setting that was not carried over, or not exactly."""

    setting: str
    reason: str


def read_toml(path: Path) -> dict[str, Any]:
    """Return the TOML document at `path`. Raise `ClickException` if it is invalid."""
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise click.ClickException(f"{path} is not UTF-8, as TOML must be: {error}") from None
    except tomllib.TOMLDecodeError as error:
        message = remove_userinfo(str(error))  # It may quote a key that is a URL.
        raise click.ClickException(f"{path} is not valid TOML: {message}") from None


def remove_userinfo(text: str) -> str:
    """Return `text` without the USER:PASSWORD@ of any URL or address in it."""
    return re.sub(r"""(\w+://)?[^\s'"]*@(?!sha\d+:)""", r"\1", text)


def format_key(key: KeyPath) -> str:
    """Return `key` as a dotted TOML key."""
    parts = map(remove_userinfo, key)
    return ".".join(p if re.fullmatch(r"[\w-]+", p, re.ASCII) else json.dumps(p) for p in parts)


def flatten_table(table: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value and each empty table of `table`, with its key after `prefix`."""
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from flatten_table(value, (*prefix, name))
        else:
            yield (*prefix, name), value


class Conversion:
    """Moves settings from a peer's files to `config`. What is never taken is an omission.

    A key matches in any case, as it does in Go.
    """

    def __init__(self) -> None:
        self.files: list[Path] = []
        self.config: dict[str, Any] = {}
        self.hosts = HostsFiles()
        self.omissions: list[Omission] = []
        self._settings: dict[KeyPath, Setting] = {}
        self._taken_keys: set[KeyPath] = set()
        self._names: dict[KeyPath, dict[str, None]] = {}  # of each table's entries, in order

    def read_file(self, path: Path) -> dict[str, Any]:
        """Return the TOML document at `path`, and add it to `files`."""
        self.files.append(path)
        return read_toml(path)

    def add_setting(self, key: KeyPath, setting: Setting) -> None:
        """Store `setting` under `key`, in place of an earlier file's."""
        self._settings[_fold_key(key)] = setting
        for index, name in enumerate(key):
            self._names.setdefault(_fold_key(key[:index]), {})[name] = None

    def list_names(self, table: KeyPath) -> list[str]:
        """Return the names of the entries of `table`."""
        return list(self._names.get(_fold_key(table), ()))

    def peek_value[T](self, key: KeyPath, value_type: type[T]) -> T | None:
        """Return the value of `key`. Raise `ClickException` unless it is a `value_type`."""
        if not (setting := self._settings.get(_fold_key(key))):
            return None
        try:
            return msgspec.convert(setting.value, value_type)
        except msgspec.ValidationError as error:
            message = f"{setting.file}: `{format_key(setting.key)}`: {error}"
            raise click.ClickException(message) from None

    def take_value[T](self, key: KeyPath, value_type: type[T]) -> T | None:
        """As `peek_value`, and count `key` as carried over."""
        self._taken_keys.add(_fold_key(key))
        return self.peek_value(key, value_type)

    def omit_setting(self, key: KeyPath, reason: str, *, show_value: bool = True) -> None:
        """List `key` with `reason`, if it is set. Without `show_value`, text is left out."""
        self._taken_keys.add(_fold_key(key))
        setting = self._settings.get(_fold_key(key))
        if setting and setting.value not in ("", [], {}):
            text = format_key(setting.key)
            if show_value or isinstance(setting.value, int | float):
                text += f" = {remove_userinfo(json.dumps(setting.value, default=str))}"
            self.omissions.append(Omission(text, reason))

    def omit_table(self, table: KeyPath) -> None:
        """Do not list the entries of `table`, because an omission covers all of it."""
        prefix = _fold_key(table)
        self._taken_keys.update(key for key in self._settings if key[: len(prefix)] == prefix)

    def omit_remaining(self, reasons: Mapping[str, tuple[object, str]]) -> None:
        """List each setting that was not taken. Unknown text may be a credential, so is hidden.

        `reasons` has, by a key's last part, the value that makes no difference, and the reason
        for any other value.
        """
        for key, setting in self._settings.items():
            if key not in self._taken_keys:
                neutral_value, reason = reasons.get(key[-1], (setting.value, ""))
                reason = NO_EQUIVALENT if setting.value == neutral_value else reason
                is_public = key[-1] in reasons and not key[-1].endswith("_env")
                self.omit_setting(key, reason, show_value=is_public)

    def copy_value[T](
        self,
        key: KeyPath,
        value_type: type[T],
        target: str | KeyPath,
        convert: Callable[[T], object] = lambda value: value,
    ) -> None:
        """Set `target` to `convert` of the value of `key`, unless that is empty or None."""
        value = self.take_value(key, value_type)
        if value is None or value == "":
            return
        try:
            if (converted := convert(value)) is not None:
                self.set_value(target, converted)
        except ValueError as error:
            self.omit_setting(key, remove_userinfo(str(error)))

    def set_value(self, target: str | KeyPath, value: object) -> None:
        """Set the key `target` of `config`. Raise ValueError if the daemon would reject `value`."""
        *tables, name = target.split(".") if isinstance(target, str) else target
        config = deepcopy(self.config)
        table = config
        for table_name in tables:
            table = table.setdefault(table_name, {})
        table[name] = value
        try:
            parsed = msgspec.convert(config, Config, dec_hook=lambda _, text: Path(text))
            parse_capabilities(parsed.containers.capabilities, "`containers.capabilities`")
            for handler in parsed.handlers.values():
                get_handler_platform(handler.platform)
        except (msgspec.ValidationError, CriError) as error:
            raise ValueError(f"cri-shim would reject it: {error}") from None
        self.config = config

    def extend_list(self, target: str, values: list[str] | None) -> None:
        """Append the new ones of `values` to the list TABLE.KEY that `target` names."""
        table, name = target.split(".")
        if values:
            existing = self.config.get(table, {}).get(name, [])
            self.set_value(target, list(dict.fromkeys([*existing, *values])))

    def omit_shim_handler(self, type_key: KeyPath, default_executable: str) -> None:
        """List the handler whose `type_key` needs a shim.

        The default handler is kept with `default_executable`, so that the daemon does not start:
        otherwise all pods would lose that runtime's isolation.
        """
        reason = "cri-shim cannot run a runtime that exists only as a shim"
        if default_executable:
            self.set_value(("handlers", type_key[-2]), {"runtime": default_executable})
            reason += ". As it was the default, the daemon fails until you change `runtime`"
        self.omit_table(type_key[:-1])
        self.omit_setting(type_key, reason)

    def select_default_handler(self, name: str) -> None:
        """Make the handler `name` the default, with the top-level `runtime` if that is enough."""
        handler = self.config["handlers"][name]
        if handler.keys() == {"runtime"}:
            self.set_value("runtime", handler["runtime"])
        else:
            self.set_value("default_handler", name)


def convert_log_level(level: str) -> str:
    """Return cri-shim's name for logrus's `level`."""
    return _LOG_LEVELS.get(level.lower(), level.lower())


def convert_timeout(duration: str) -> float | None:
    """Return the seconds of the Go `duration`, or None for zero, which means the default."""
    return parse_go_duration(duration, "the value") or None


def _fold_key(key: KeyPath) -> KeyPath:
    return tuple(map(str.lower, key))
