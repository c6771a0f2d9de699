"""`cri-shim doctor`."""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click
import structlog

from cri_shim.cli.config import list_loaded_files, load_effective_config
from cri_shim.cli.doctor import dependencies, host, options, running_daemon
from cri_shim.cli.doctor.result import CheckResult, CheckResults
from cri_shim.cli.flags import add_config_options, omit_unset_flags
from cri_shim.config.settings import Config
from cri_shim.errors import StartupError

_CHECKS: dict[str, Callable[[Config], CheckResults]] = {
    "privileges": host.check_privileges,
    "kernel": host.check_kernel,
    "cgroups": host.check_cgroups,
    "overlayfs": host.check_overlayfs,
    "disk": host.check_disk_space,
    "quota": host.check_project_quotas,
    "mounts": host.check_mount_propagation,
    "runtime": dependencies.check_runtimes,
    "programs": dependencies.check_helper_executables,
    "network": dependencies.check_network,
    "registries": dependencies.check_registries,
    "admission": dependencies.check_admission_plugins,
    "devices": dependencies.check_cdi_and_hooks,
    "pulls": options.check_pull_cgroup,
    "lazy pulls": options.check_lazy_pulls,
    "tracing": options.check_tracing,
    "ports": options.check_listen_ports,
    "nri": running_daemon.check_nri_plugins,
    "socket": running_daemon.check_socket,
}
_STATUS_COLORS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@add_config_options
@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--pod", is_flag=True, help="Also run one real pod, from this machine's busybox.")
def command(as_json: bool, pod: bool, **flags: Any) -> None:
    """Check that this machine can run pods, and suggest fixes.

    It takes the flags of `serve`, and reads them from a daemon that is running. The exit
    status is 1 if a check failed, and 0 otherwise.
    """
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    results = []
    for name, result in _run_checks(flags, pod):
        results.append({"name": name, **result.to_json_fields()})
        if not as_json:
            _print_result(name, result)
    failure_count = sum(result["status"] == "failed" for result in results)
    if as_json:
        click.echo(json.dumps({"ok": not failure_count, "checks": results}, indent=2))
    else:
        click.echo(
            f"\nChecks that failed: {failure_count}." if failure_count else "\nNo check failed."
        )
    sys.exit(1 if failure_count else 0)


def _run_checks(flags: dict[str, Any], pod: bool) -> Iterator[tuple[str, CheckResult]]:
    try:
        daemon_flags = running_daemon.get_daemon_flags(load_effective_config(flags))
        flags |= daemon_flags | omit_unset_flags(flags)
        config = load_effective_config(flags)
    except StartupError as error:
        # Every other check would check settings that the daemon would not run with.
        suggested_fix = (
            "correct it, then run doctor again; `cri-shim config defaults` lists the keys"
        )
        yield "config", CheckResult("failed", str(error), suggested_fix)
        return
    files = ", ".join(map(str, list_loaded_files(flags)))
    yield "config", CheckResult("ok", files or "no file, so the defaults apply")
    is_healthy = True
    for name, check in _CHECKS.items():
        for result in _catch_os_error(check(config)):
            is_healthy &= result.status != "failed"
            yield name, result
    if pod and is_healthy:
        yield from (
            ("pod", result)
            for result in _catch_os_error(running_daemon.check_demo_pod(config, flags))
        )
    elif pod:
        yield "pod", CheckResult("skipped", "fix the failures first")


def _catch_os_error(results: CheckResults) -> CheckResults:
    try:
        yield from results
    except OSError as error:
        yield CheckResult("failed", str(error), "make that path usable, and run doctor as root")


def _print_result(name: str, result: CheckResult) -> None:
    status = click.style(f"{result.status:8}", fg=_STATUS_COLORS[result.status])
    click.echo(f"{status} {name:11} {result.message}")
    if result.suggested_fix:
        click.echo(f"{'':20} {click.style('to fix:', bold=True)} {result.suggested_fix}")
