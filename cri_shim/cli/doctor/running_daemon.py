"""Checks of the socket, and of the daemon that serves it."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import click

from cri_shim import __version__
from cri_shim.api import cri_pb2 as cri
from cri_shim.api.cri_pb2_grpc import RuntimeServiceStub
from cri_shim.cli.connection import RPC_TIMEOUT_SECONDS, connect_to_daemon, run_temporary_daemon
from cri_shim.cli.demo import run_demo_pod
from cri_shim.cli.doctor.result import (
    SKIPPED_WITHOUT_ROOT,
    CheckResult,
    CheckResults,
)
from cri_shim.config.settings import Config
from cri_shim.daemon import containerd_socket, instance_lock
from cri_shim.errors import StartupError

_NETWORK_NOT_READY_REASON = "NetworkPluginNotReady"


def check_socket(config: Config) -> CheckResults:
    """Check the daemon at `config.socket`, or that a daemon could start there."""
    if os.geteuid() != 0:
        yield SKIPPED_WITHOUT_ROOT
    elif config.socket.is_socket() and instance_lock.is_socket_listening(config.socket):
        yield from _check_running_daemon(config)
    else:
        try:
            instance_lock.check_locks_available(config)
            instance_lock.check_ownership(config)
        except StartupError as error:
            yield CheckResult.from_error("failed", error)
        else:
            yield CheckResult("ok", f"{config.socket} is free: no daemon is running")


def check_demo_pod(config: Config, flags: dict[str, Any]) -> CheckResults:
    """Run the demo pod on the daemon of `config`, or on a temporary one with `flags`."""
    is_running = instance_lock.is_socket_listening(config.socket)
    try:
        with (
            connect_to_daemon(config.socket)
            if is_running
            else run_temporary_daemon(config, flags) as channel
        ):
            result = run_demo_pod(channel)
    except click.ClickException as error:
        yield CheckResult("failed", error.message, "fix that cause; the daemon's log may say more")
    else:
        addresses = " and ".join(result.addresses)
        yield CheckResult("ok", f"started in {result.startup_seconds * 1000:.0f} ms at {addresses}")


def check_nri_plugins(config: Config) -> CheckResults:
    """Report the NRI plugins of the daemon at `config.socket`, and those that are missing."""
    _, reply = _query_daemon(config.socket)
    info = json.loads(reply.info.get("nri", "{}"))
    if not info.get("enabled"):
        return
    names = [plugin["name"] for plugin in info["plugins"]]
    if error_message := info["socketError"]:
        suggested_fix = (
            "turn off NRI in the other runtime or set `nri.socket`, and restart cri-shim"
        )
        yield CheckResult("warning", error_message, suggested_fix)
    else:
        yield CheckResult("ok", f"plugins at {info['socket']}: {', '.join(names) or 'none'}")
    for name in info["installedPlugins"]:
        if name not in names:
            suggested_fix = "find the cause in the daemon's log, and restart the daemon"
            yield CheckResult("warning", f"the plugin {name} is not running", suggested_fix)
    for name in config.nri.validator.required_plugins:
        if not any(name in (full_name, full_name.partition("-")[2]) for full_name in names):
            suggested_fix = "start it, or remove it from `nri.validator.required_plugins`"
            yield CheckResult("failed", f"the required plugin {name} is absent", suggested_fix)


def get_daemon_flags(config: Config) -> dict[str, Any]:
    """Return the flags of the daemon at `config.socket`, or none if no daemon answers."""
    _, reply = _query_daemon(config.socket)
    flags: dict[str, Any] = json.loads(reply.info.get("flags", "{}"))
    return flags | {"socket": str(config.socket)} if flags else {}


@cache
def _query_daemon(socket: Path) -> tuple[cri.VersionResponse, cri.StatusResponse]:
    try:
        with connect_to_daemon(socket) as channel:
            runtime = RuntimeServiceStub(channel)  # type: ignore[no-untyped-call]
            version = runtime.Version(cri.VersionRequest(), timeout=RPC_TIMEOUT_SECONDS)
            return version, runtime.Status(
                cri.StatusRequest(verbose=True), timeout=RPC_TIMEOUT_SECONDS
            )
    except click.ClickException:
        return cri.VersionResponse(), cri.StatusResponse()


def _check_running_daemon(config: Config) -> CheckResults:
    version, reply = _query_daemon(config.socket)
    if conflict := _describe_conflict(config, version, reply):
        cause = f"the socket {config.socket} is in use by {conflict}"
        yield CheckResult("failed", cause, "stop it, or give another --socket")
        return
    description = f"cri-shim {version.runtime_version} serves {config.socket}"
    if version.runtime_version == __version__:
        yield CheckResult("ok", description)
    else:
        yield CheckResult(
            "warning", f"{description}, but {__version__} is installed", "restart the daemon"
        )
    daemon_config = json.loads(reply.info["config"])
    is_awaiting_pod_cidr = daemon_config.get("awaitingPodCIDR", False)
    if (network := daemon_config["network"]) != config.network:
        message = f"the daemon still runs with the network {network}, not {config.network}"
        yield CheckResult("warning", message, "restart the daemon, once the node has no pods")
    yield from (
        _report_condition(condition, is_awaiting_pod_cidr)
        for condition in reply.status.conditions
        if not condition.status
    )
    if warning := containerd_socket.check_socket(config):
        yield CheckResult.from_error("warning", warning)


def _report_condition(condition: cri.RuntimeCondition, is_awaiting_pod_cidr: bool) -> CheckResult:
    error_message = f"the daemon reports {condition.type}=false: {condition.message}"
    if condition.reason == _NETWORK_NOT_READY_REASON and is_awaiting_pod_cidr:
        # This is expected until the node has joined a cluster.
        suggested_fix = "start kubelet, and let the controller manager allocate pod CIDRs"
        return CheckResult("warning", error_message, suggested_fix)
    return CheckResult("failed", error_message, "fix that cause, then run doctor again")


def _describe_conflict(
    config: Config, version: cri.VersionResponse, reply: cri.StatusResponse
) -> str:
    """Describe the owner of the socket, or return "" if it is the daemon of `config`."""
    if "flags" not in reply.info:  # `runtime_name` may make cri-shim report any name.
        return version.runtime_name or "a program that does not answer"
    root = json.loads(reply.info["config"])["rootDir"]
    return f"another cri-shim, whose root is {root}" if root != str(config.root) else ""
