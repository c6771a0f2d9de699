"""Loading CNI network configuration files."""

import codecs
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import msgspec

from cri_shim.errors import NetworkNotReady
from cri_shim.util.go_json import decode_json

SUPPORTED_VERSIONS = ("0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")
type JsonObject = dict[str, Any]


class NetworkConfigList(msgspec.Struct, frozen=True):
    """A CNI network: the plugins that run in order for each pod."""

    name: str = msgspec.field(name="name")
    version: str = msgspec.field(name="version")
    plugins: list[JsonObject] = msgspec.field(name="plugins")
    is_gc_enabled: bool = msgspec.field(name="collects_garbage")

    def supports_version(self, version: str) -> bool:
        """Return whether the list's CNI version is `version` or later."""
        return SUPPORTED_VERSIONS.index(self.version) >= SUPPORTED_VERSIONS.index(version)


class _PluginConfig(msgspec.Struct):
    type: Annotated[str, msgspec.Meta(pattern="^[^/\0]+$")]
    capabilities: dict[str, bool] | None = None


class _ConfigFile(msgspec.Struct, rename="camel"):
    name: str
    type: str = ""
    """Set in a file that configures a single plugin."""
    cni_version: str = ""
    cni_versions: list[str] = []
    plugins: list[JsonObject] = []
    load_only_inlined_plugins: bool | str = False
    disable_gc: bool | str = msgspec.field(default=False, name="disableGC")


def load_config_list(directory: Path) -> NetworkConfigList:
    """Load the first file by name in `directory`. Blocking.

    Raise `NetworkNotReady` if it is invalid: the next file would be a different network.
    """
    try:
        paths = _list_files(directory, (".conf", ".conflist", ".json"))
        if not paths:
            raise NetworkNotReady(
                f"no CNI configuration in {directory}",
                suggested_fix="install a network add-on, or use --network bridge",
            )
        return _parse_config_list(paths[0])
    except OSError as error:
        raise NetworkNotReady(f"cannot read the CNI configuration: {error}") from error
    except ValueError as error:
        raise NetworkNotReady(f"invalid CNI configuration {paths[0]}: {error}") from error


def _parse_config_list(path: Path) -> NetworkConfigList:
    content = _read_content(path)
    file = decode_json(content, _ConfigFile)
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]*", file.name):
        raise ValueError(f"{file.name!r} is not a valid network name")
    documents = [msgspec.json.encode(plugin) for plugin in file.plugins]
    if file.type and not documents:
        documents.append(content)
    if path.suffix == ".conflist" and not _parse_bool(file.load_only_inlined_plugins):
        documents += map(_read_content, _list_files(path.parent / file.name, [".conf"]))
    if not documents:
        raise ValueError("it names no plugin")
    plugins = [_parse_plugin(document) for document in documents]
    is_gc_enabled = not _parse_bool(file.disable_gc)
    return NetworkConfigList(file.name, _select_version(file), plugins, is_gc_enabled)


def _parse_plugin(document: bytes) -> JsonObject:
    """Decode `document`, and add the keys that the runtime reads in their canonical spelling."""
    config = decode_json(document, _PluginConfig)
    plugin = decode_json(document, dict[str, Any]) | {"type": config.type}
    if config.capabilities:
        plugin["capabilities"] = config.capabilities
    return plugin


def _parse_bool(value: bool | str) -> bool:
    """CNI's library also accepts "true" and "false" as strings."""
    return msgspec.convert(value, bool, strict=False)


def _select_version(file: _ConfigFile) -> str:
    offered = [file.cni_version or SUPPORTED_VERSIONS[0], *file.cni_versions]
    if known := [version for version in SUPPORTED_VERSIONS if version in offered]:
        return known[-1]
    raise ValueError(f"cniVersion {file.cni_version} is not one of {', '.join(SUPPORTED_VERSIONS)}")


def _read_content(path: Path) -> bytes:
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)


def _list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    if not directory.is_dir():
        return []
    return sorted(
        path for path in directory.iterdir() if path.suffix in suffixes and path.is_file()
    )
