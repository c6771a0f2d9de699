"""Pod networking between two nodes."""

import ipaddress

import pytest

from tests.e2e.cluster.kube import (
    LONG_TIMEOUT,
    PROBE_TIMING,
    WEB_SERVER_SCRIPT,
    build_container,
    build_pod,
    exec_shell,
    wait_until_ready,
)

pytestmark = [pytest.mark.slow, LONG_TIMEOUT]


@pytest.mark.parametrize(
    "cluster", [{"network": "bridge"}, {"network": "cni"}], ids=["bridge", "cni"], indirect=True
)
def test_pods_on_two_nodes_reach_each_other(cluster):
    nodes = {"first": "node", "second": cluster.add_node().name}
    cluster.add_pod_routes()
    web = build_container(
        WEB_SERVER_SCRIPT, readinessProbe={"httpGet": {"port": 8080}, **PROBE_TIMING}
    )
    cluster.apply_objects(*(build_pod(name, web, nodeName=node) for name, node in nodes.items()))
    addresses = {name: wait_until_ready(cluster, name)["podIP"] for name in nodes}
    for name, other in (("first", "second"), ("second", "first")):
        own_range = ipaddress.ip_network(cluster.get_pod_cidr(nodes[name]))
        assert ipaddress.ip_address(addresses[name]) in own_range
        assert exec_shell(cluster, name, f"wget -qO- {addresses[other]}:8080") == f"{other}\n"
