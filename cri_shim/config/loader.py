"""Reading the configuration: the file, then its drop-ins by name, then the flags."""

import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import msgspec

from cri_shim.config import xdg
from cri_shim.config.admission import AdmissionPluginConfig
from cri_shim.config.containers import BlockIOThrottle
from cri_shim.config.settings import Config, HandlerConfig
from cri_shim.errors import CriError, InvalidRequest, StartupError
lazy from cri_shim.config.validation_errors import format_validation_error

DEFAULT_CONFIG_PATH = Path("/etc/cri-shim/config.toml")


def list_config_files(file: Path | None) -> list[Path]:
    """Return `file` and its drop-ins. If `file` is None, use the default file if it exists."""
    main_file = file or (
        xdg.get_config_directory() / "config.toml" if xdg.is_rootless() else DEFAULT_CONFIG_PATH
    )
    drop_ins = sorted(main_file.parent.glob("config.d/[!.]*.toml"))
    return [main_file, *drop_ins] if file or main_file.exists() else drop_ins


def load_config(
    file: Path | None, flags: Mapping[str, Any], validate: Callable[[Config], None] = lambda _: None
) -> Config:
    """Merge `file`, its drop-ins and `flags`. Raises `StartupError`.

    `validate` raises `CriError` for values that only the caller can check.
    """
    merged: dict[str, Any] = xdg.get_rootless_defaults() if xdg.is_rootless() else {}
    layers = [(str(path), _read_toml(path)) for path in list_config_files(file)]
    for origin, values in (*layers, ("the command line", flags)):
        merged = _merge_tables(merged, values)
        try:  # at each layer, so that an error names the file that caused it
            validate(config := _build_config(merged))
        except CriError as error:
            raise StartupError(f"{origin}: {error}") from error
    return config


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8, as TOML must be: {error}") from error
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from error


def _merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge tables key by key. Any other value in `overrides`, lists too, replaces the base."""
    merged = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge_tables(merged[key], value) if both_tables else value
    return merged


def _build_config(values: dict[str, Any]) -> Config:
    if isinstance(values.get("cni_bin_dir"), str):
        values = values | {"cni_bin_dir": [values["cni_bin_dir"]]}
    try:
        config = _convert_to_config(values)
    except msgspec.ValidationError as error:
        raise InvalidRequest(format_validation_error(error, values, _convert_to_config)) from error
    hosts_directories = filter(None, str(config.hosts_dir).split(":"))  # a list, as in containerd
    hosts_dir = ":".join(str(_decode_path(Path, part).absolute()) for part in hosts_directories)
    config = msgspec.structs.replace(config, hosts_dir=Path(hosts_dir))
    config = cast(Config, _make_absolute(config))
    return msgspec.structs.replace(config, root=config.root.resolve(), state=config.state.resolve())


def _make_absolute(value: Any) -> Any:
    """Resolve every path in `value` against the working directory, which children do not share."""
    match value:
        case Path():
            return value.absolute()
        case tuple():
            return tuple(map(_make_absolute, value))
        case dict():
            return {key: _make_absolute(item) for key, item in value.items()}
        case msgspec.Struct():
            fields = _make_absolute(msgspec.structs.asdict(value))
            match value:  # paths that are typed as `str`
                case Config() | HandlerConfig():
                    fields["runtime"] = _resolve_executable(value.runtime)
                case AdmissionPluginConfig(command=(executable, *arguments)):
                    fields["command"] = (_resolve_executable(executable), *arguments)
                case BlockIOThrottle():
                    fields["devices"] = tuple(str(Path(path).absolute()) for path in value.devices)
            return msgspec.structs.replace(value, **fields)
    return value


def _resolve_executable(name: str) -> str:
    """Return `name` as an absolute path, unless it has no slash and is looked up on PATH."""
    return str(Path(os.path.expanduser(name)).absolute()) if "/" in name else name


def _convert_to_config(values: Mapping[str, Any]) -> Config:
    return msgspec.convert(values, Config, dec_hook=_decode_path)


def _decode_path(value_type: type, value: object) -> Path:
    if not isinstance(value, str) or not value or "\0" in value:
        raise TypeError(f"Expected a path in quotes, got {value!r}")
    return Path(os.path.expanduser(value.removeprefix("unix://")))
