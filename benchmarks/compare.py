"""The command behind `benchmarks/run`."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec

from benchmarks import chart, table
from benchmarks.comparison import CRI_SHIM
from benchmarks.measure import run_scenarios
from benchmarks.results import BenchmarkResults, BenchmarkRun
from benchmarks.scenarios import GROUPS
from testing import node
from testing.client import Client
from testing.runtimes import RUNTIMES

DEFAULT_GROUPS = ("lifecycle", "full", "logs", "pulls")
CNI_GROUPS = ("lifecycle", "full")  # cri-shim runs these on both networks
PER_OCI_RUNTIME_GROUPS = ("lifecycle", "full", "large")


@click.command(context_settings={"show_default": True})
@click.argument("runtimes", nargs=-1)
@click.option(
    "-g",
    "--group",
    "groups",
    multiple=True,
    type=click.Choice([*GROUPS, "all"]),
    default=DEFAULT_GROUPS,
    help="Scenarios to run; may be repeated.",
)
@click.option(
    "-r",
    "--oci-runtime",
    "oci_runtimes",
    multiple=True,
    default=["crun", "runc"],
    help="May be repeated. lifecycle, full and large run on each, userns on the last, "
    "and the other groups on the first.",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), default="benchmark.json")
@click.option("--append", is_flag=True, help="Add these groups to the output file's results.")
@click.option("--redraw", is_flag=True, help="Measure nothing: report on the output file.")
def main(
    runtimes: Sequence[str],
    groups: Sequence[str],
    oci_runtimes: Sequence[str],
    output: Path,
    append: bool,
    redraw: bool,
) -> None:
    """Time RUNTIMES back to back, print tables, and write JSON with an SVG chart beside it.

    Each is the path of a socket, or one of cri-shim, containerd and crio, which is then launched
    in a temporary node. The default is cri-shim and the peers that are on PATH.
    """
    if not redraw:
        runtimes = runtimes or [
            name for name in RUNTIMES if name == CRI_SHIM or node.find_executable(name)
        ]
        plan = list(_plan_runs(runtimes, oci_runtimes, list(GROUPS) if "all" in groups else groups))
        results = (
            _read_results(output)
            if append
            else BenchmarkResults(_describe_machine(oci_runtimes), [])
        )
        results.runs += [_execute_run(*step) for step in plan]
        output.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    results = _read_results(output)
    output.with_suffix(".svg").write_text(chart.render_svg(results), encoding="utf-8")
    click.echo(table.render_markdown(results))
    sys.exit(any(run.errors for run in results.runs))


def _read_results(path: Path) -> BenchmarkResults:
    return msgspec.json.decode(path.read_bytes(), type=BenchmarkResults)


def _plan_runs(
    runtimes: Sequence[str], oci_runtimes: Sequence[str], groups: Sequence[str]
) -> Iterator[tuple[BenchmarkRun, Sequence[str]]]:
    for oci_runtime in oci_runtimes:
        selected_groups = [
            group for group in groups if oci_runtime in _select_oci_runtimes(group, oci_runtimes)
        ]
        # kubelet gets a new node, or it would watch and delete the cgroups of earlier pods.
        # So does nri, the only group for which the peers have NRI on.
        groups_by_node = (
            [group for group in selected_groups if group not in ("kubelet", "nri")],
            [group for group in selected_groups if group == "nri"],
            [group for group in selected_groups if group == "kubelet"],
        )
        for node_groups in filter(None, groups_by_node):
            for name in filter(RUNTIMES.__contains__, runtimes):
                yield (
                    BenchmarkRun(name, oci_runtime, "bridge" if name == CRI_SHIM else "cni"),
                    node_groups,
                )
                cni_groups = [group for group in node_groups if group in CNI_GROUPS]
                if name == CRI_SHIM and cni_groups:
                    yield BenchmarkRun(name, oci_runtime, "cni"), cni_groups
    for name in runtimes:
        if name not in RUNTIMES:
            if not Client(socket := os.path.abspath(name.removeprefix("unix://"))).is_serving():
                raise click.ClickException(f"no CRI runtime is serving at {socket}")
            yield BenchmarkRun(socket), groups


def _select_oci_runtimes(group: str, oci_runtimes: Sequence[str]) -> Sequence[str]:
    if group == "userns":  # not every build of crun can run such a pod
        return oci_runtimes[-1:]
    return oci_runtimes if group in PER_OCI_RUNTIME_GROUPS else oci_runtimes[:1]


def _execute_run(run: BenchmarkRun, groups: Sequence[str]) -> BenchmarkRun:
    if run.runtime not in RUNTIMES:
        return run_scenarios(run, groups)
    command = [sys.executable, "-m", "benchmarks.measure", msgspec.json.encode(run).decode()]
    result = subprocess.run(
        [node.NODE_COMMAND, *command, *groups], cwd=node.REPOSITORY_ROOT, stdout=subprocess.PIPE
    )
    if result.returncode:
        run.errors["node"] = f"exit status {result.returncode}"
        return run
    return msgspec.json.decode(result.stdout, type=BenchmarkRun)


def _describe_machine(oci_runtimes: Sequence[str]) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    executables = filter(None, map(node.find_executable, oci_runtimes))
    return {
        "cores": f"{len(os.sched_getaffinity(0))} x {model[1] if model else platform.machine()}",
        "kernel": f"{platform.release()}, cgroup v{2 if node.is_cgroup_v2() else 1}",
        "python": platform.python_version(),
        "OCI runtimes": ", ".join(
            node.run_command(executable, "--version").partition("\n")[0]
            for executable in executables
        ),
    }


if __name__ == "__main__":
    main(prog_name="benchmarks/run")
