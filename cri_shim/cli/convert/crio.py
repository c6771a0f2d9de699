"""Converting CRI-O's crio.conf and its drop-ins."""

import re
from pathlib import Path

import click

from cri_shim.cli.auth_file import read_auth_file
from cri_shim.cli.convert.hosts import is_registry_name
from cri_shim.cli.convert.nri import convert_nri_timeouts, convert_nri_validator
from cri_shim.cli.convert.registries_conf import convert_registries_conf
from cri_shim.cli.convert.settings import (
    NEVER_SHARED,
    Conversion,
    Omission,
    Setting,
    convert_log_level,
    convert_timeout,
    flatten_table,
)

_RUNTIME = ("crio", "runtime")
_RUNTIMES = (*_RUNTIME, "runtimes")
_IMAGE = ("crio", "image")
# These defaults differ from cri-shim's, so they are written out.
_DEFAULT_CAPABILITIES = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "SETGID",
    "SETPCAP",
    "SETUID",
]
_DEFAULT_HOOKS_DIRECTORY = "/usr/share/containers/oci/hooks.d"
_NRI_KEYS = {
    "nri_listen": "socket",
    "nri_plugin_dir": "plugin_dir",
    "nri_plugin_config_dir": "plugin_config_dir",
}
_REASONS: dict[str, tuple[object, str]] = {
    "storage_driver": ("overlay", "cri-shim uses overlayfs"),
    "storage_option": ([], "for overlay.size, set containers.max_writable_bytes"),
    "stream_address": ("127.0.0.1", "streams are served on loopback, where kubelet connects"),
    "selinux": (False, "labels are applied on any node that has SELinux"),
    "default_sysctls": ([], "set them in each pod's securityContext"),
    "default_env": ([], "set them in each container"),
    "additional_devices": ([], "use a device plugin or CDI"),
    "default_mounts_file": ("", "use volumes, or an OCI hook"),
    "pids_limit": (-1, "use kubelet's podPidsLimit"),
    "log_size_max": (-1, "use kubelet's containerLogMaxSize"),
    "read_only": (False, "set readOnlyRootFilesystem in each container"),
    "seccomp_profile": ("", "RuntimeDefault is the built-in profile; use a Localhost profile"),
    "apparmor_profile": ("crio-default", "RuntimeDefault is cri-shim-default"),
    "uid_mappings": ("", "set hostUsers: false in each pod"),
    "gid_mappings": ("", "set hostUsers: false in each pod"),
    "cni_default_network": ("", "the first file in cni_conf_dir is used"),
    "blockio_config_file": ("", "write its classes as containers.blockio_classes"),
    "rdt_config_file": ("", "write its classes as containers.rdt_classes"),
    "nri_disable_connections": (False, "NRI plugins can connect to nri.socket, which is root's"),
}


def list_crio_files(path: Path) -> list[Path]:
    """Return the file `path`, if it exists, and its drop-ins, in CRI-O's order."""
    drop_ins = sorted(Path(f"{path}.d").rglob("*"))
    return [file for file in (path, *drop_ins) if file.exists() and not file.is_dir()]


def convert_crio(conversion: Conversion, path: Path) -> None:
    """Fill `conversion` from the file at `path`, its drop-ins, and the registries.conf near it."""
    for file in list_crio_files(path):
        for key, value in flatten_table(conversion.read_file(file)):
            conversion.add_setting(key, Setting(key, value, file))
    for key in (("crio", "root"), ("crio", "runroot"), ("crio", "api", "listen")):
        conversion.omit_setting(key, NEVER_SHARED)
    _convert_handlers(conversion)
    _convert_container_settings(conversion)
    _convert_daemon_settings(conversion)
    _convert_monitoring(conversion)
    _convert_nri(conversion)
    crio_directory = next((parent for parent in path.parents if parent.name == "crio"), None)
    directory = crio_directory.with_name("containers") if crio_directory else path.parent
    convert_registries_conf(conversion, directory / "registries.conf")
    _convert_auth_file(conversion)
    _check_signature_policy(conversion, directory / "policy.json")
    conversion.omit_remaining(_REASONS)


def _convert_handlers(conversion: Conversion) -> None:
    names = conversion.list_names(_RUNTIMES)
    # The default has been crun since CRI-O 1.31.
    implied_name = "runc" if "runc" in names and "crun" not in names else "crun"
    if not (default_name := conversion.take_value((*_RUNTIME, "default_runtime"), str)):
        default_name = implied_name
        reason = f"unset, and its default depends on CRI-O's version: {implied_name} is assumed"
        conversion.omissions.append(Omission("crio.runtime.default_runtime", reason))
    if default_name not in (choices := dict.fromkeys(["crun", "runc", *names])):
        raise click.ClickException(
            f"`default_runtime` is {default_name!r}; expected one of {', '.join(choices)}"
        )
    for name in dict.fromkeys([default_name, *names]):
        table = (*_RUNTIMES, name)
        inherits = conversion.take_value((*table, "inherit_default_runtime"), bool)
        source_name = default_name if inherits else name
        source = (*_RUNTIMES, source_name)
        executable = conversion.take_value((*source, "runtime_path"), str) or source_name
        if conversion.take_value((*source, "runtime_type"), str) == "vm":
            default_executable = executable if name == default_name else ""
            conversion.omit_shim_handler((*source, "runtime_type"), default_executable)
            continue
        conversion.set_value(("handlers", name), {"runtime": executable})
        conversion.copy_value(
            (*table, "privileged_without_host_devices"),
            bool,
            ("handlers", name, "privileged_without_host_devices"),
            lambda is_set: is_set or None,
        )
        annotations_key = (*table, "allowed_annotations")
        annotations = conversion.take_value(annotations_key, list[str])
        conversion.extend_list("containers.pass_annotations", annotations)
        conversion.omit_setting(
            annotations_key,
            "cri-shim passes them to the runtime and hooks, but does not act on them",
        )
    conversion.select_default_handler(default_name)


def _convert_container_settings(conversion: Conversion) -> None:
    copy_value = conversion.copy_value
    conversion.set_value("containers.capabilities", _DEFAULT_CAPABILITIES)
    conversion.set_value("containers.hooks_dirs", [_DEFAULT_HOOKS_DIRECTORY])
    copy_value((*_RUNTIME, "default_capabilities"), list[str], "containers.capabilities")
    copy_value((*_RUNTIME, "hooks_dir"), list[str], "containers.hooks_dirs")
    copy_value((*_RUNTIME, "default_ulimits"), list[str], "containers.ulimits", _parse_ulimits)
    copy_value((*_RUNTIME, "cdi_spec_dirs"), list[str], "containers.cdi_dirs")
    ownership_key = (*_RUNTIME, "device_ownership_from_security_context")
    copy_value(ownership_key, bool, "containers.devices_owned_by_user")
    copy_value((*_RUNTIME, "drop_infra_ctr"), bool, "pods.always_pause", lambda drops: not drops)
    level = conversion.take_value(("crio", "checkpoint_restore", "container_level_enabled"), str)
    if conversion.take_value((*_RUNTIME, "enable_criu_support"), bool) is False or level == "none":
        conversion.extend_list("admission.deny", ["checkpoint"])
    elif level == "checkpoint_restore":
        conversion.set_value("pods.restore_checkpoints", True)


def _parse_ulimits(entries: list[str]) -> dict[str, dict[str, int]] | None:
    limits = {}
    for entry in entries:
        if not (match := re.fullmatch(r"(\w+)=(-?[0-9]+)(?::(-?[0-9]+))?", entry)):
            raise ValueError(f"{entry!r} is not NAME=SOFT[:HARD]")
        limits[match[1].lower()] = {"soft": int(match[2]), "hard": int(match[3] or match[2])}
    return limits or None


def _convert_daemon_settings(conversion: Conversion) -> None:
    copy_value = conversion.copy_value
    copy_value((*_RUNTIME, "cgroup_manager"), str, "cgroup_driver")
    copy_value(("crio", "network", "network_dir"), str, "cni_conf_dir")
    copy_value(
        ("crio", "network", "plugin_dirs"), list[str], "cni_bin_dir", lambda paths: paths or None
    )
    copy_value(
        ("crio", "api", "stream_port"), str, "streaming.port", lambda port: int(port) or None
    )
    copy_value(
        ("crio", "api", "stream_idle_timeout"), str, "streaming.idle_timeout", convert_timeout
    )
    copy_value((*_RUNTIME, "separate_pull_cgroup"), str, "pull.cgroup")
    copy_value((*_IMAGE, "pinned_images"), list[str], "pull.pinned", lambda names: names or None)
    copy_value((*_IMAGE, "pull_progress_timeout"), str, "pull.stall_seconds", convert_timeout)
    conversion.omit_setting((*_IMAGE, "pause_image"), "no pause image is needed")


def _convert_monitoring(conversion: Conversion) -> None:
    conversion.copy_value((*_RUNTIME, "log_level"), str, "log_level", convert_log_level)
    metrics = ("crio", "metrics")
    if conversion.peek_value((*metrics, "metrics_cert"), str):
        conversion.omit_setting((*metrics, "enable_metrics"), "metrics.address has no TLS")
    elif conversion.take_value((*metrics, "enable_metrics"), bool):
        host = conversion.take_value((*metrics, "metrics_host"), str) or "127.0.0.1"
        port = conversion.take_value((*metrics, "metrics_port"), int) or 9090
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        conversion.copy_value(
            (*metrics, "enable_metrics"), bool, "metrics.address", lambda _: address
        )
    tracing = ("crio", "tracing")
    if conversion.take_value((*tracing, "enable_tracing"), bool):
        conversion.set_value("tracing.endpoint", "http://127.0.0.1:4317")
        conversion.copy_value(
            (*tracing, "tracing_endpoint"), str, "tracing.endpoint", "http://{}".format
        )
        rate_key = (*tracing, "tracing_sampling_rate_per_million")
        conversion.copy_value(rate_key, int, "tracing.sample_rate", lambda rate: rate / 1e6)


def _convert_nri(conversion: Conversion) -> None:
    table = ("crio", "nri")
    conversion.copy_value((*table, "enable_nri"), bool, "nri.enabled")
    for name, target in _NRI_KEYS.items():
        conversion.copy_value((*table, name), str, ("nri", target))
    convert_nri_timeouts(conversion, table, key_prefix="nri_")
    enable_key = (*table, "default_validator", "nri_enable_default_validator")
    convert_nri_validator(conversion, enable_key, key_prefix="nri_validator_")


def _convert_auth_file(conversion: Conversion) -> None:
    key = (*_IMAGE, "global_auth_file")
    if not (path := conversion.take_value(key, str)):
        return
    try:
        logins = read_auth_file(Path(path))
    except OSError as error:
        conversion.omit_setting(key, f"cannot read it: {error.strerror}")
        return
    except click.ClickException as error:
        conversion.omit_setting(key, error.message)
        return
    conversion.files.append(Path(path))
    for scope, credentials in logins.items():
        if is_registry_name(scope):
            conversion.hosts.add_credentials(scope, credentials)
        else:
            conversion.omit_setting(key, f"its login for {scope} is not for a whole registry")


def _check_signature_policy(conversion: Conversion, default_path: Path) -> None:
    configured_path = conversion.take_value((*_IMAGE, "signature_policy"), str)
    path = Path(configured_path or default_path)
    try:
        is_enforced = bool(re.search(rb'"(reject|signedBy|sigstoreSigned)"', path.read_bytes()))
    except OSError:
        is_enforced = bool(configured_path)
    if is_enforced:
        reason = "it is NOT enforced: set pull.signature_keys and admission.allowed_registries"
        conversion.omissions.insert(0, Omission(f"signature policy {path}", reason))
