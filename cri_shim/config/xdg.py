"""The default paths of a rootless node, by the XDG base directory specification."""

import os
from pathlib import Path
from typing import Any


def is_rootless() -> bool:
    """Return whether the process runs under RootlessKit.

    A user namespace is not enough: a system container has its own /run and /var.
    """
    return "ROOTLESSKIT_STATE_DIR" in os.environ


def get_config_directory() -> Path:
    """Return cri-shim's directory in XDG_CONFIG_HOME."""
    return _get_xdg_directory("XDG_CONFIG_HOME", "~/.config") / "cri-shim"


def get_runtime_directory() -> Path:
    """Return cri-shim's directory in XDG_RUNTIME_DIR."""
    uid = os.environ.get("ROOTLESSKIT_PARENT_EUID", os.geteuid())
    return _get_xdg_directory("XDG_RUNTIME_DIR", f"/run/user/{uid}") / "cri-shim"


def get_rootless_defaults() -> dict[str, Any]:
    """Return the keys whose defaults differ on a rootless node, as TOML values."""
    data_directory = _get_xdg_directory("XDG_DATA_HOME", "~/.local/share")
    return {
        "socket": str(get_runtime_directory() / "cri-shim.sock"),
        "state": str(get_runtime_directory()),
        "root": str(data_directory / "cri-shim"),
        "hosts_dir": str(get_config_directory() / "certs.d"),
        "cni_conf_dir": str(get_config_directory().with_name("cni") / "net.d"),
        "containers": {"hooks_dirs": [str(get_config_directory() / "hooks.d")]},
        "nri": {
            "plugin_dir": str(data_directory / "nri/plugins"),
            "plugin_config_dir": str(get_config_directory().with_name("nri") / "conf.d"),
        },
        "pull": {"preload_dir": str(data_directory / "cri-shim-preload")},
    }


def _get_xdg_directory(variable: str, fallback: str) -> Path:
    path = Path(os.environ.get(variable, ""))
    return path if path.is_absolute() else Path(fallback).expanduser()
