"""The command behind `conformance/cluster`."""

import os
import subprocess
import sys

import click

from testing import node
from testing.cluster import Cluster
from testing.registry import Registry
from testing.runtimes import RUNTIMES


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option("--cri", type=click.Choice(list(RUNTIMES)), default="cri-shim")
@click.option("--oci-runtime", default="runc")
@click.option("--network", type=click.Choice(["bridge", "cni"]), default="bridge")
@click.option("--nodes", "node_count", type=click.IntRange(1, 9), default=1)
@click.option("--feature-gate", "feature_gates", multiple=True, help="A kubelet feature to enable.")
@click.argument("command", nargs=-1)
def main(
    cri: str,
    oci_runtime: str,
    network: str,
    node_count: int,
    feature_gates: list[str],
    command: list[str],
) -> None:
    """Run COMMAND, or a shell, with a real Kubernetes cluster in a temporary node.

    kubectl and crictl are configured for it. Its registry has fixture images, such as busybox.
    """
    if not node.is_in_test_node():
        node.enter_test_node()
    with (
        Registry() as registry,
        RUNTIMES[cri](registry.address, runtime=oci_runtime, network=network) as runtime,
        Cluster(runtime, feature_gates=dict.fromkeys(feature_gates, True)) as cluster,
    ):
        for _ in range(node_count - 1):
            cluster.add_node()
        cluster.add_pod_routes()
        endpoint = {"CONTAINER_RUNTIME_ENDPOINT": f"unix://{runtime.socket}"}
        click.echo(f"The cluster is ready. Its logs are in {cluster.directory}.", err=True)
        status = subprocess.call(command or "bash", env=os.environ | cluster.environment | endpoint)
    sys.exit(status)


if __name__ == "__main__":
    main(prog_name="conformance/cluster")
