"""Recognizing the configuration files of containerd and CRI-O."""

from collections.abc import Mapping
from typing import Any, Literal

type PeerFormat = Literal["containerd", "CRI-O", "registries.conf"]

_TOP_LEVEL_KEYS: dict[PeerFormat, dict[str, type]] = {
    "CRI-O": {"crio": dict},
    "containerd": {
        "version": int,
        "imports": list,
        "plugins": dict,
        "disabled_plugins": list,
        "required_plugins": list,
        "proxy_plugins": dict,
        "oom_score": int,
        "grpc": dict,
        "debug": dict,
    },
    "registries.conf": {
        "registry": list,
        "registries": dict,
        "aliases": dict,
        "unqualified-search-registries": list,
        "short-name-mode": str,
    },
}


def identify_peer_format(values: Mapping[str, Any]) -> PeerFormat | None:
    """Return the format that the top-level keys of the TOML document `values` belong to."""
    for peer_format, types in _TOP_LEVEL_KEYS.items():
        if any(isinstance(values.get(key), value_type) for key, value_type in types.items()):
            return peer_format
    return None
