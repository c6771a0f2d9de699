"""Checks of the executables that cri-shim runs, and of the files that configure them."""

import asyncio
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cli.doctor.result import CheckResult, CheckResults
from cri_shim.config import xdg
from cri_shim.config.settings import Config
from cri_shim.errors import NetworkNotReady, Unsupported
from cri_shim.linux.process import get_search_path
from cri_shim.network.cni import config_list
from cri_shim.network.cni.plugins import PluginRunner
from cri_shim.oci import apparmor
from cri_shim.oci.builder import SpecBuilder
from cri_shim.pods.pause_container import find_catatonit
from cri_shim.registry import errors, hosts_config
from cri_shim.registry import types as registry_types
from cri_shim.runtime.handlers import HandlerRegistry

# `config convert` lists these defaults of containerd and CRI-O, which most nodes never create.
_PEER_HOSTS_DIRECTORIES = (
    "/etc/containerd/certs.d",
    "/etc/containers/certs.d",
    "/etc/docker/certs.d",
)


def check_runtimes(config: Config) -> CheckResults:
    """Check the OCI runtime of each handler in `config`."""
    with TemporaryDirectory(prefix="cri-shim-") as state_directory:
        yield from _check_handlers(config, HandlerRegistry(config, Path(state_directory)))


def _check_handlers(config: Config, handlers: HandlerRegistry) -> CheckResults:
    cgroups = CgroupManager.detect(config.cgroup_driver)
    for name in config.handlers if config.default_handler else ("", *config.handlers):
        label, key = (f"handler {name}: ", f"handlers.{name}.runtime") if name else ("", "runtime")
        suggested_fix = f"install the runtime (apt install runc), or correct `{key}`"
        try:
            runtime_path, features, _ = asyncio.run(handlers.get_handler(name))
        except Unsupported as error:
            yield CheckResult("failed", f"{label}{error}", suggested_fix)
            continue
        description = f"{label}{features.version} at {runtime_path}"
        if cgroups.is_systemd and not features.has_systemd_cgroups:
            yield CheckResult(
                "failed", f"{description} lacks systemd support", "install a build that has it"
            )
        elif not features.version.startswith(("runc", "crun", "runsc")):
            message = f"{description} is not runc, crun or gVisor"
            yield CheckResult("warning", message, f"check that `{key}` names an OCI runtime")
        else:
            yield CheckResult("ok", description)


def check_helper_executables(config: Config) -> CheckResults:
    """Check for catatonit, apparmor_parser, unshare and nsenter."""
    try:
        yield CheckResult("ok", f"catatonit at {find_catatonit()}")
    except Unsupported:
        yield CheckResult(
            "failed",
            "catatonit is missing, which pods with a shared PID namespace need",
            "install it: apt install catatonit",
        )
    if apparmor.is_enabled() and not _is_installed("apparmor_parser"):
        yield CheckResult(
            "failed", "AppArmor is on, but its parser is missing", "apt install apparmor"
        )
    if not (_is_installed("unshare") and _is_installed("nsenter")):
        yield CheckResult(
            "warning",
            "unshare or nsenter is missing, which pods with hostUsers: false need",
            "apt install util-linux",
        )


def check_network(config: Config) -> CheckResults:
    """Check the CNI configuration and plugins of `config`, or nft for the built-in bridge."""
    if config.network == "cni":
        yield _check_cni(config)
    elif _is_installed("nft"):
        yield CheckResult("ok", f"the built-in bridge {config.bridge.name}")
    else:
        yield CheckResult("failed", "the built-in bridge needs nft", "apt install nftables")


def check_registries(config: Config) -> CheckResults:
    """Check the hosts.toml files, certificates and signature keys of `config`."""
    default_directory = (
        xdg.get_rootless_defaults()["hosts_dir"] if xdg.is_rootless() else str(Config().hosts_dir)
    )
    for directory in hosts_config.split_hosts_dir(str(config.hosts_dir)):
        is_optional = directory in (default_directory, *_PEER_HOSTS_DIRECTORIES)
        if not is_optional and not os.path.isdir(directory):
            message = f"hosts_dir {directory} is not a directory"
            yield CheckResult("warning", message, "create it, or remove it from `hosts_dir`")
        for file in sorted(Path(directory).glob(f"*/{hosts_config.HOSTS_FILE}")):
            yield from _check_hosts_file(file)
    for prefix, keys in config.pull.signature_keys.items():
        yield _check_files_exist(keys, f"pull.signature_keys for {prefix}")


def check_admission_plugins(config: Config) -> CheckResults:
    """Check that the command or socket of each plugin in `config` exists."""
    for number, plugin in enumerate(config.admission.plugins, 1):
        description = f"plugin {plugin.name or number} at {plugin.socket or plugin.command[0]}"
        if plugin.socket.is_socket() if plugin.socket else _is_installed(plugin.command[0]):
            yield CheckResult("ok", description)
        else:
            yield CheckResult(
                "failed",
                f"{description} is missing, so it denies every request",
                "install or start it, or remove it from `admission.plugins`",
            )


def check_cdi_and_hooks(config: Config) -> CheckResults:
    """Check the CDI specs and OCI hook files of `config`."""
    spec_builder = SpecBuilder(config, CgroupManager.detect(config.cgroup_driver))
    for error_message in spec_builder.list_config_errors():
        yield CheckResult("failed", error_message, "correct or remove the file")


def _check_hosts_file(file: Path) -> CheckResults:
    try:
        # The directory may be named _default or HOST_PORT_, which is not a registry's name.
        hosts = hosts_config.read_hosts_config(
            str(file.parent), "registry.invalid", registry_types.Credentials()
        )
    except errors.FetchError as error:
        yield CheckResult("failed", str(error), "correct the file")
        return
    if hosts.unknown_keys:
        message = f"{file} has unknown keys: {', '.join(hosts.unknown_keys)}"
        yield CheckResult("warning", message, "correct or remove them")
    tls_files = [
        path
        for endpoint in hosts.endpoints
        for files in (endpoint.tls.ca_files, *endpoint.tls.client_certificates)
        for path in files
    ]
    yield _check_files_exist(filter(None, tls_files), str(file))


def _check_cni(config: Config) -> CheckResult:
    try:
        network = config_list.load_config_list(config.cni_conf_dir)
    except NetworkNotReady as error:
        return CheckResult("failed", error.summary, error.suggested_fix or "correct the file")
    try:
        for plugin in network.plugins:
            PluginRunner(config.cni_bin_dir, config.cni_timeout).find_plugin(plugin)
    except NetworkNotReady as error:
        suggested_fix = (
            "install it (apt install containernetworking-plugins), or correct --cni-bin-dir"
        )
        return CheckResult("failed", str(error), suggested_fix)
    types = ", ".join(plugin["type"] for plugin in network.plugins)
    return CheckResult("ok", f"CNI network {network.name} ({types})")


def _check_files_exist(paths: Iterable[str | Path], source: str) -> CheckResult:
    if missing := next((path for path in paths if not os.path.isfile(path)), None):
        return CheckResult(
            "failed", f"{source} names {missing}, which is missing", "create the file"
        )
    return CheckResult("ok", source)


def _is_installed(executable: str) -> bool:
    return bool(shutil.which(executable, path=get_search_path()))
