"""Checks of settings that are valid in a file, but may not work on this machine."""

import os
import socket
from importlib import import_module

from cri_shim import layout
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cli.doctor.host import find_existing_ancestor
from cri_shim.cli.doctor.result import SKIPPED_WITHOUT_ROOT, CheckResult, CheckResults
from cri_shim.config.sections import split_host_port
from cri_shim.config.settings import Config
from cri_shim.daemon import instance_lock
from cri_shim.errors import InvalidRequest
lazy from cri_shim.snapshots.erofs_mount import probe_kernel
lazy from cri_shim.streaming.server import LISTEN_ADDRESS


def check_pull_cgroup(config: Config) -> CheckResults:
    """Check that `config.pull.cgroup` has the form that the cgroup driver expects."""
    if config.pull.cgroup in ("", "pod"):
        return
    cgroups = CgroupManager.detect(config.cgroup_driver)
    try:
        cgroups.resolve_parent_path(config.pull.cgroup)
    except InvalidRequest as error:
        example = "pulls.slice" if cgroups.is_systemd else "/pulls"
        suggested_fix = f'set `pull.cgroup` to "pod", or to a cgroup such as "{example}"'
        yield CheckResult("failed", f"every pull would fail: {error}", suggested_fix)


def check_lazy_pulls(config: Config) -> CheckResults:
    """Check that images under `config.pull.lazy_registries` can be pulled lazily."""
    if not config.pull.lazy_registries:
        return
    if os.geteuid() != 0:
        yield SKIPPED_WITHOUT_ROOT
        return
    directory = find_existing_ancestor(config.root)
    if config.pull.keep_blobs:
        cause = "no image is lazy, because `pull.keep_blobs` needs the whole blobs"
        yield CheckResult("warning", cause, "turn one of the two settings off")
    elif cause := probe_kernel(directory / f"{layout.PROBE_PREFIX}{os.urandom(6).hex()}"):
        suggested_fix = "run as real root on Linux 7.0 or later with EROFS, with `root` on ext4"
        yield CheckResult("warning", f"no image is lazy: {cause}", suggested_fix)
    else:
        yield CheckResult("ok", "the kernel can start images before their download ends")


def check_tracing(config: Config) -> CheckResults:
    """Check that the tracing libraries are installed if `config` enables tracing."""
    if not config.tracing.endpoint:
        return
    try:
        import_module("opentelemetry.exporter.otlp.proto.grpc.trace_exporter")
    except ImportError as error:
        cause = f"`tracing.endpoint` is set, but: {error}"
        yield CheckResult("failed", cause, "install cri-shim with its extra, [tracing]")


def check_listen_ports(config: Config) -> CheckResults:
    """Check that the ports of `config` can be bound, unless a running daemon holds them."""
    if os.geteuid() != 0 or instance_lock.is_socket_listening(config.socket):
        return
    addresses = {}
    if config.streaming.port:
        addresses["streaming.port"] = LISTEN_ADDRESS, config.streaming.port
    if config.metrics.address:
        addresses["metrics.address"] = split_host_port(config.metrics.address)
    for key, (host, port) in addresses.items():
        try:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
        except OSError as error:
            cause = f"cannot listen on port {port} of {host or 'this node'}: {error.strerror}"
            yield CheckResult("failed", cause, f"make that address available, or change `{key}`")
