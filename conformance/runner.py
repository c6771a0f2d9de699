"""The command behind `conformance/run`."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from conformance import junit_report
from testing import node
from testing.client import Client
from testing.registry import Registry
from testing.runtimes import NRI_SOCKET, RUNTIMES


@click.command(context_settings={"show_default": True})
@click.argument("runtime", default="cri-shim")
@click.option("--oci-runtime", default="runc", help="For a runtime that is launched.")
@click.option("--network", type=click.Choice(["bridge", "cni"]), default="bridge")
@click.option("--only", type=click.Choice(["suite", "critest"]), help="Run one of the two.")
@click.option("-k", "--focus", default="", help="Run the cases with this text in their names.")
@click.option("--registry-port", default=0, help="For a runtime that must list the registry.")
@click.option(
    "--nri-socket",
    type=click.Path(path_type=Path),
    help="For critest's NRI specs on a runtime that is not launched.",
)
@click.option("--junit", type=click.Path(path_type=Path), default="conformance.xml")
def main(
    runtime: str,
    oci_runtime: str,
    network: str,
    only: str | None,
    focus: str,
    registry_port: int,
    nri_socket: Path | None,
    junit: Path,
) -> None:
    """Test RUNTIME with our black-box suite, and with critest if that is on PATH.

    RUNTIME is the path of a socket, or one of cri-shim, containerd and crio, which is then
    launched in a temporary node.
    """
    runtime = runtime.removeprefix("unix://")
    if runtime in RUNTIMES and not node.is_in_test_node():
        node.enter_test_node()
    if runtime not in RUNTIMES and not Client(runtime := os.path.abspath(runtime)).is_serving():
        raise click.ClickException(f"no CRI runtime is serving at {runtime}")
    if only == "critest" and not node.find_executable("critest"):
        raise click.ClickException("critest is not on PATH")
    with ExitStack() as stack:
        report_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        report_paths = []
        if only != "critest":
            settings = [f"--cri={runtime}", f"--oci-runtime={oci_runtime}", f"--network={network}"]
            settings.append(f"--registry-port={registry_port}")
            report_paths.append(_run_suite(settings, focus, report_directory / "suite.xml"))
        if only != "suite" and node.find_executable("critest"):
            socket = Path(runtime)
            if runtime_class := RUNTIMES.get(runtime):
                registry = stack.enter_context(Registry())
                launched = runtime_class(
                    registry.address, runtime=oci_runtime, network=network, has_nri=True
                )
                nri_socket = NRI_SOCKET
                socket = stack.enter_context(launched).socket
            report_paths.append(
                _run_critest(socket, nri_socket, focus, report_directory / "critest.xml")
            )
        if missing := [report.stem for report in report_paths if not report.exists()]:
            raise click.ClickException(f"{' and '.join(missing)} ended without a report")
        cases = junit_report.merge_reports(report_paths, junit, is_offline=runtime in RUNTIMES)
    junit_report.print_summary(cases)
    click.echo(f"JUnit report: {junit}")
    sys.exit(not junit_report.has_passed(cases))


def _run_suite(settings: list[str], focus: str, report: Path) -> Path:
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-rN", "--no-node", "--slow"]
    suite = str(node.REPOSITORY_ROOT / "conformance/suite")
    subprocess.run([*pytest, suite, *settings, "-k", focus, f"--junit-xml={report}"])
    return report


def _run_critest(socket: Path, nri_socket: Path | None, focus: str, report: Path) -> Path:
    click.echo("Running critest...")
    command = [
        node.require_executable("critest"),
        f"--runtime-endpoint=unix://{socket}",
        f"--ginkgo.focus={focus}",
        f"--ginkgo.junit-report={report}",
        "--ginkgo.timeout=6h",
    ]
    if nri_socket:
        command.append(f"--nri-socket={nri_socket}")
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not report.exists():
        click.echo(result.stdout + result.stderr, err=True)
    return report


if __name__ == "__main__":
    main(prog_name="conformance/run")
