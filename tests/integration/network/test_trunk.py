"""Pods beyond the bridge's dedicated ports, which share the trunk."""

import os
from unittest.mock import AsyncMock

import pytest

from cri_shim.config.bridge import BridgeConfig
from cri_shim.linux import netdev
from cri_shim.network.bridge import veth_pool
from cri_shim.network.bridge.network import BridgeNetwork
from testing.node import run_command

SERVICE_RULES = """
table ip services {{
    chain prerouting {{
        type nat hook prerouting priority -100;
        ip daddr 10.96.0.1 dnat to {address}
    }}
}}
"""


@pytest.fixture(autouse=True)
def one_dedicated_port(monkeypatch):
    monkeypatch.setattr(veth_pool, "MAX_DEDICATED_PORTS", 1)


def build_bridge_factory(**settings):
    return lambda root, store: BridgeNetwork(BridgeConfig(**settings), root, store)


def get_link_type(pod):
    return pod.query_ip("-details link show eth0")[0]["linkinfo"]["info_kind"]


def assert_connected(client, server):
    for source, destination in zip(client.addresses, server.addresses, strict=True):
        assert client.get_observed_source(server, destination) == source


@pytest.mark.parametrize("spares", [0, 4])
async def test_pods_on_the_trunk_reach_every_pod_the_node_and_the_outside(harness, spares):
    outside = harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory(spares=spares, mtu=9000))
    dedicated = await harness.attach_pod(network)
    first = await harness.attach_pod(network)
    second = await harness.attach_pod(network, harness.create_namespace().netns)
    assert list(map(get_link_type, [dedicated, first, second])) == ["veth", "macvlan", "macvlan"]
    assert len(harness.node.query_ip("link show master cri0")) == 2
    assert first.query_ip("link show eth0")[0]["mtu"] == 9000
    assert harness.node.query_ip("link show cri0")[0]["mtu"] == 9000
    for client, server in (dedicated, first), (second, dedicated), (first, second):
        assert_connected(client, server)
    for address, gateway in zip(first.addresses, ["10.87.0.1", "fd87:c215:41b0::1"], strict=True):
        assert harness.node.get_observed_source(first, address) == gateway
    assert first.get_observed_source(outside, "192.0.2.2") == "192.0.2.1"
    assert first.get_observed_source(outside, "2001:db8::2") == "2001:db8::1"
    gateway_mac = harness.node.query_ip("link show cri0")[0]["address"]
    assert first.query_ip("neighbour show 10.87.0.1")[0]["lladdr"] == gateway_mac


async def test_a_service_and_a_host_port_work_between_pods_on_the_trunk(harness):
    if not os.path.exists("/proc/sys/net/bridge"):  # noqa: ASYNC240
        pytest.skip("br_netfilter is not loaded")
    netdev.write_net_sysctl("bridge/bridge-nf-call-iptables", 1)
    network = await harness.start_network(build_bridge_factory())
    dedicated = await harness.attach_pod(network)
    client = await harness.attach_pod(network)
    mapping = {"host_port": 8080, "container_port": 80}
    server = await harness.attach_pod(network, port_mappings=[mapping])
    run_command("nft", "-f", "-", stdin=SERVICE_RULES.format(address=server.addresses[0]))
    for pod in dedicated, client:
        assert pod.get_observed_source(server, "10.96.0.1") == pod.addresses[0]
    for namespace in client, server:
        assert namespace.get_observed_source(server, "10.87.0.1", 8080) == "10.87.0.1"
    assert harness.node.get_observed_source(server, "127.0.0.1", 8080) == "10.87.0.1"


async def test_the_trunk_survives_a_restart_and_is_deleted_after_its_last_pod(harness):
    factory = build_bridge_factory(spares=0)
    network = await harness.start_network(factory)
    pods = [await harness.attach_pod(network) for _ in range(3)]
    await harness.stop_networks()
    harness.node.run_ip_commands("link delete cri0")
    network = await harness.start_network(factory, pods)
    await harness.remove_pod(network, pods.pop())
    pods.append(await harness.attach_pod(network))
    assert len({pod.addresses[0] for pod in pods}) == 3
    assert_connected(pods[0], pods[1])
    assert_connected(pods[1], pods[2])
    for pod in pods:
        await harness.remove_pod(network, pod)
    await harness.stop_networks()
    assert not harness.list_veths()


async def test_a_daemon_that_fails_before_recovery_keeps_the_trunk(harness):
    create_network = build_bridge_factory(spares=0)
    network = await harness.start_network(create_network)
    pods = [await harness.attach_pod(network) for _ in range(2)]
    await harness.stop_networks()

    def create_failing_network(root, store):
        failing_network = create_network(root, store)
        failing_network.start = AsyncMock()  # The daemon closes it without having started it.
        return failing_network

    await harness.start_network(create_failing_network, pods)
    await harness.stop_networks()
    assert_connected(*pods)


async def test_an_address_is_reused_while_its_previous_namespace_exists(harness):
    network = await harness.start_network(build_bridge_factory(spares=0, ranges=("10.9.0.0/29",)))
    pods = [await harness.attach_pod(network) for _ in range(5)]
    await network.detach_pod(pods[-1].id)
    successor = await harness.attach_pod(network)
    assert successor.addresses == pods[-1].addresses
    assert_connected(pods[0], successor)
