"""Converting containerd's config.toml, in versions 1 to 4."""

import glob
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec

from cri_shim.cli.convert import containerd_registries
from cri_shim.cli.convert.nri import convert_nri_timeouts, convert_nri_validator
from cri_shim.cli.convert.settings import (
    NEVER_SHARED,
    Conversion,
    KeyPath,
    Omission,
    Setting,
    convert_log_level,
    convert_timeout,
    flatten_table,
    format_key,
)

_MAX_VERSION = 4
_LEGACY_CRI_PLUGIN = "io.containerd.grpc.v1.cri"
_CRI_PLUGINS = (
    "cri",
    _LEGACY_CRI_PLUGIN,
    "io.containerd.cri.v1.runtime",
    "io.containerd.cri.v1.images",
)
# From version 3, the legacy plugin has only these keys, and containerd ignores any other.
_STREAMING_KEY_PREFIXES = ("stream_", "enable_tls_streaming", "x509_", "disable_tcp_service")
_TABLES_BY_PLUGIN = dict.fromkeys(_CRI_PLUGINS, "cri") | {
    "io.containerd.server.v1.grpc": "grpc",
    "io.containerd.server.v1.metrics": "metrics",
    "io.containerd.nri.v1.nri": "nri",
    "io.containerd.tracing.processor.v1.otlp": "otlp",
    "io.containerd.internal.v1.tracing": "tracing",
}
_RUNTIMES = ("cri", "containerd", "runtimes")
_RUNC_TYPES = (
    "",
    "io.containerd.runc.v2",
    "io.containerd.runc.v1",
    "io.containerd.runtime.v1.linux",
)
_DEFAULT_PULL_TIMEOUT_SECONDS = 300
_NRI_KEYS = {
    "socket_path": "socket",
    "plugin_path": "plugin_dir",
    "plugin_config_path": "plugin_config_dir",
}
_REASONS: dict[str, tuple[object, str]] = {
    "snapshotter": ("overlayfs", "cri-shim uses overlayfs"),
    "stream_server_address": (
        "127.0.0.1",
        "streams are served on loopback, where kubelet connects",
    ),
    "enable_unprivileged_ports": (True, "a pod with its own network may bind ports below 1024"),
    "enable_unprivileged_icmp": (True, "a pod with its own network may send ICMP echo requests"),
    "enable_selinux": (False, "labels are applied on any node that has SELinux"),
    "enable_cdi": (True, "CDI is always on"),
    "ignore_image_defined_volumes": (False, "an image's VOLUME is always mounted"),
    "unset_seccomp_profile": ("", "use kubelet's seccompDefault"),
    "cgroup_writable": (False, "a container asks for it with cgroup_mount_mode"),
    "discard_unpacked_layers": (True, "set pull.keep_blobs if an agent such as Spegel reads them"),
    "conf_template": ("", 'write the CNI configuration, or set network = "bridge"'),
    "blockio_config_file": ("", "write its classes as containers.blockio_classes"),
    "rdt_config_file": ("", "write its classes as containers.rdt_classes"),
    "disable_connections": (False, "NRI plugins can connect to nri.socket, which is root's"),
}


class _Rlimit(msgspec.Struct):
    type: str
    soft: int = 0
    hard: int = 0


class _BaseProcess(msgspec.Struct):
    rlimits: list[_Rlimit] | None = None


class _BaseSpec(msgspec.Struct):
    process: _BaseProcess = msgspec.field(default_factory=_BaseProcess)


def convert_containerd(conversion: Conversion, path: Path) -> None:
    """Fill `conversion` from the file at `path` and its imports."""
    _load_files(conversion, path)
    for key in (("root",), ("state",), ("grpc", "address")):
        conversion.omit_setting(key, NEVER_SHARED)
    _convert_handlers(conversion)
    _convert_cri_settings(conversion)
    _convert_pull_settings(conversion)
    containerd_registries.convert_registries(conversion)
    _convert_monitoring(conversion)
    _convert_nri(conversion)
    conversion.omit_remaining(_REASONS)


def _load_files(conversion: Conversion, main_path: Path) -> None:
    """Imports are read breadth first, and each overrides the files before it."""
    pending_paths = deque([main_path])
    while pending_paths:
        path = pending_paths.popleft()
        if any(map(path.samefile, conversion.files)):
            continue
        document = conversion.read_file(path)
        version = document.pop("version", 1)
        if type(version) is not int or not 0 <= version <= _MAX_VERSION:
            raise click.ClickException(f"{path}: `version` is {version!r}; expected 1 to 4")
        patterns = document.pop("imports", ["conf.d/*.toml"] if path is main_path else [])
        if not isinstance(patterns, list) or not all(isinstance(item, str) for item in patterns):
            raise click.ClickException(f"{path}: `imports` is not a list of paths")
        for pattern in patterns:
            if "*" in pattern:
                matches = glob.glob(pattern, root_dir=path.parent, include_hidden=True)
                pending_paths.extend(path.parent / match for match in sorted(matches))
            elif (path.parent / pattern).is_file():
                pending_paths.append(path.parent / pattern)
            else:
                raise click.ClickException(f"{path} imports {pattern!r}, which is not a file")
        for key, value in flatten_table(document):
            _add_setting(conversion, Setting(key, value, path), version)


def _add_setting(conversion: Conversion, setting: Setting, version: int) -> None:
    """Store `setting` under a key that is the same in every `version`."""
    match setting.key:
        case ("plugins", plugin, name, *_) if (
            plugin == _LEGACY_CRI_PLUGIN
            and version >= 3
            and not name.startswith(_STREAMING_KEY_PREFIXES)
        ):
            reason = f"containerd ignores it in a file of version {version}"
            conversion.omissions.append(Omission(format_key(setting.key), reason))
        case ("plugins", plugin, *rest) if plugin in _TABLES_BY_PLUGIN:
            conversion.add_setting((_TABLES_BY_PLUGIN[plugin], *rest), setting)
        case _:
            conversion.add_setting(setting.key, setting)


def _convert_handlers(conversion: Conversion) -> None:
    default_key = ("cri", "containerd", "default_runtime_name")
    default_name = conversion.take_value(default_key, str) or "runc"
    names = dict.fromkeys(["runc", *conversion.list_names(_RUNTIMES)])  # runc is built in
    if default_name not in names:
        raise click.ClickException(
            f"`default_runtime_name` is {default_name!r}; expected one of {', '.join(names)}"
        )
    systemd_keys = [(*_RUNTIMES, name, "options", "SystemdCgroup") for name in names]
    default_systemd_key = (*_RUNTIMES, default_name, "options", "SystemdCgroup")
    choices = (conversion.peek_value(key, bool) for key in (default_systemd_key, *systemd_keys))
    uses_systemd = conversion.take_value(("cri", "systemd_cgroup"), bool) or next(
        (choice for choice in choices if choice is not None), None
    )
    if uses_systemd is not None:
        conversion.set_value("cgroup_driver", "systemd" if uses_systemd else "cgroupfs")
    for key in systemd_keys:
        if conversion.take_value(key, bool) not in (None, uses_systemd):
            conversion.omit_setting(key, "all handlers use cgroup_driver")
    for name in names:
        _convert_handler(conversion, name, is_default=name == default_name)
    _convert_base_spec(conversion, (*_RUNTIMES, default_name, "base_runtime_spec"))
    conversion.select_default_handler(default_name)


def _convert_handler(conversion: Conversion, name: str, *, is_default: bool) -> None:
    table = (*_RUNTIMES, name)
    runtime_type = conversion.take_value((*table, "runtime_type"), str) or ""
    if runtime_type in _RUNC_TYPES:
        keys = (
            (*table, "options", "BinaryName"),
            (*table, "options", "Runtime"),
            (*table, "runtime_engine"),
        )
        executables = [conversion.take_value(key, str) for key in keys]
        conversion.set_value(
            ("handlers", name), {"runtime": next(filter(None, executables), "runc")}
        )
    elif runtime_type == "io.containerd.runsc.v1":
        _convert_gvisor(conversion, name)
    else:
        shim = f"containerd-shim-{'-'.join(runtime_type.split('.')[-2:])}"
        conversion.omit_shim_handler((*table, "runtime_type"), shim if is_default else "")
        return
    conversion.copy_value(
        (*table, "privileged_without_host_devices"),
        bool,
        ("handlers", name, "privileged_without_host_devices"),
        lambda is_set: is_set or None,
    )
    platform_key = ("cri", "runtime_platforms", name, "platform")
    conversion.copy_value(platform_key, str, ("handlers", name, "platform"))
    for list_name in ("pod_annotations", "container_annotations"):
        patterns = conversion.take_value((*table, list_name), list[str])
        conversion.extend_list("containers.pass_annotations", patterns)


def _convert_gvisor(conversion: Conversion, name: str) -> None:
    """The shim's own file has runsc's flags."""
    key = (*_RUNTIMES, name, "options", "ConfigPath")
    shim_config: dict[str, Any] = {}
    if path := conversion.take_value(key, str):
        try:
            shim_config = conversion.read_file(Path(path))
        except OSError as error:
            conversion.omit_setting(key, f"cannot read it: {error.strerror}")
    for shim_key, value in flatten_table(shim_config, (path or "",)):
        conversion.add_setting(shim_key, Setting(shim_key, value, Path(shim_key[0])))
    executable = conversion.take_value((path or "", "binary_name"), str) or "runsc"
    conversion.set_value(("handlers", name), {"runtime": executable})
    flags_table = (path or "", "runsc_config")
    for flag in conversion.list_names(flags_table):
        arguments = conversion.config["handlers"][name].get("arguments", [])
        conversion.copy_value(
            (*flags_table, flag),
            str,
            ("handlers", name, "arguments"),
            partial(_append_flag, arguments, flag),
        )


def _append_flag(arguments: list[str], flag: str, value: str) -> list[str]:
    if "%ID%" in value:
        raise ValueError("only gVisor's shim expands %ID%")
    return [*arguments, f"--{flag}={value}"]


def _convert_base_spec(conversion: Conversion, key: KeyPath) -> None:
    if not (path := conversion.peek_value(key, str)):
        return
    try:
        spec = msgspec.json.decode(Path(path).read_bytes(), type=_BaseSpec)
        for limit in spec.process.rlimits or ():
            soft, hard = (-1 if value >> 63 else value for value in (limit.soft, limit.hard))
            target = ("containers", "ulimits", limit.type.removeprefix("RLIMIT_").lower())
            conversion.set_value(target, {"soft": soft, "hard": hard})
        conversion.omit_setting(key, "only its rlimits are carried over, for all handlers")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        conversion.omit_setting(key, f"cannot read its rlimits: {error}")


def _convert_cri_settings(conversion: Conversion) -> None:
    copy_value = conversion.copy_value
    copy_value(("cri", "cni", "conf_dir"), str, "cni_conf_dir")
    copy_value(("cri", "cni", "bin_dirs"), list[str], "cni_bin_dir", lambda paths: paths or None)
    copy_value(("cri", "cni", "bin_dir"), str, "cni_bin_dir", lambda path: [path])
    copy_value(("cri", "cdi_spec_dirs"), list[str], "containers.cdi_dirs")
    ownership_key = ("cri", "device_ownership_from_security_context")
    copy_value(ownership_key, bool, "containers.devices_owned_by_user")
    copy_value(("cri", "stream_server_port"), str, "streaming.port", lambda port: int(port) or None)
    copy_value(("cri", "stream_idle_timeout"), str, "streaming.idle_timeout", convert_timeout)
    if conversion.take_value(("cri", "enable_criu"), bool) is False:
        conversion.extend_list("admission.deny", ["checkpoint"])


def _convert_pull_settings(conversion: Conversion) -> None:
    def convert_stall_timeout(duration: str) -> float:
        seconds = convert_timeout(duration)
        if not seconds or seconds == _DEFAULT_PULL_TIMEOUT_SECONDS:
            raise ValueError("a stalled download is resumed after pull.stall_seconds")
        return seconds

    for table in (("plugins", "io.containerd.transfer.v1.local"), ("cri",)):
        conversion.copy_value((*table, "max_concurrent_downloads"), int, "pull.max_layers")
    timeout_key = ("cri", "image_pull_progress_timeout")
    conversion.copy_value(timeout_key, str, "pull.stall_seconds", convert_stall_timeout)
    for key in (("cri", "sandbox_image"), ("cri", "pinned_images", "sandbox")):
        conversion.omit_setting(key, "no pause image is needed")
    for name in conversion.list_names(("cri", "pinned_images")):
        if name != "sandbox" and (
            image := conversion.take_value(("cri", "pinned_images", name), str)
        ):
            conversion.extend_list("pull.pinned", [image])


def _convert_monitoring(conversion: Conversion) -> None:
    conversion.copy_value(("debug", "level"), str, "log_level", convert_log_level)
    conversion.copy_value(("metrics", "address"), str, "metrics.address")
    if conversion.peek_value(("otlp", "protocol"), str) == "grpc":
        conversion.take_value(("otlp", "protocol"), str)
        scheme = "http" if conversion.take_value(("otlp", "insecure"), bool) else "https"
        conversion.copy_value(
            ("otlp", "endpoint"),
            str,
            "tracing.endpoint",
            lambda address: address if "://" in address else f"{scheme}://{address}",
        )
        conversion.copy_value(("tracing", "sampling_ratio"), float, "tracing.sample_rate")
    else:
        conversion.omit_setting(("otlp", "endpoint"), "tracing.endpoint must use OTLP over gRPC")


def _convert_nri(conversion: Conversion) -> None:
    conversion.copy_value(("nri", "disable"), bool, "nri.enabled", lambda is_off: not is_off)
    for name, target in _NRI_KEYS.items():
        conversion.copy_value(("nri", name), str, ("nri", target))
    convert_nri_timeouts(conversion, ("nri",), key_prefix="")
    convert_nri_validator(conversion, ("nri", "default_validator", "enable"), key_prefix="")
