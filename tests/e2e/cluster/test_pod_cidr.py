"""A pod that starts before the node has a pod CIDR."""

import json

import pytest

from testing.cluster import Cluster
from tests.e2e.cluster.kube import LONG_TIMEOUT

pytestmark = [pytest.mark.slow, LONG_TIMEOUT]


def test_kubelet_moves_a_pod_that_started_before_the_pod_cidr_arrived(daemon):
    daemon = daemon()
    manifest_directory = daemon.directory / "manifests"
    manifest_directory.mkdir()
    container = {"name": "main", "image": daemon.cri.image, "command": ["sleep", "1000"]}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "early"}, "spec": spec}
    (manifest_directory / "early.json").write_text(json.dumps(manifest))

    def has_cluster_address():
        statuses = [pod["status"] for pod in cluster.get_object("pods")["items"]]
        return any(status.get("podIP", "").startswith("10.244.") for status in statuses)

    with Cluster(daemon, kubelet_config={"staticPodPath": str(manifest_directory)}) as cluster:
        cluster.wait_until(has_cluster_address, "an address in the pod CIDR")
        cluster.run_kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod/early-node")
