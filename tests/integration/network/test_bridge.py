"""The built-in bridge, on the real kernel."""

import asyncio
import ipaddress
import os
import socket
import struct
import subprocess
import sys

import pytest
from pyroute2.netlink import NETLINK_NETFILTER

from cri_shim.api import cri_pb2 as cri
from cri_shim.config.bridge import BridgeConfig
from cri_shim.errors import InvalidRequest, NetworkFailed, NetworkNotReady, ResourceExhausted
from cri_shim.linux import namespaces, netdev
from cri_shim.network.bridge import netlink, veth
from cri_shim.network.bridge import network as bridge_network
from cri_shim.network.bridge.network import AWAITING_POD_CIDR, BridgeNetwork
from testing.node import DEFAULT_TIMEOUT, run_command

FIVE_ADDRESSES = ("10.9.0.0/29",)


@pytest.fixture(autouse=True)
def short_check_interval(monkeypatch):
    monkeypatch.setattr(bridge_network, "_CHECK_INTERVAL_SECONDS", 0.05)


def build_bridge_factory(**settings):
    return lambda root, store: BridgeNetwork(BridgeConfig(**settings), root, store)


def build_port_mapping(host=8080, container=80, protocol=cri.TCP, ip=""):
    return {"host_port": host, "container_port": container, "protocol": protocol, "host_ip": ip}


def list_gateways(harness):
    listed = harness.node.query_ip("address show cri0")[0]["addr_info"]
    return {f"{item['local']}/{item['prefixlen']}" for item in listed if item["scope"] == "global"}


def read_ruleset():
    return run_command("nft", "--handle", "list", "ruleset")


def assert_connection_refused(client, address, number=8080):
    with client.open_socket(address) as attempt, pytest.raises(ConnectionRefusedError):
        attempt.connect((address, number))


@pytest.mark.parametrize("spares", [0, 4])
async def test_pods_and_node_reach_each_other_in_both_families(harness, spares):
    network = await harness.start_network(build_bridge_factory(spares=spares))
    first = await harness.attach_pod(network)
    second = await harness.attach_pod(network)
    assert network.get_not_ready_reason() is None
    assert first.addresses == ["10.87.0.2", "fd87:c215:41b0::2"]
    for family, gateway in enumerate(["10.87.0.1", "fd87:c215:41b0::1"]):
        assert (
            first.get_observed_source(second, second.addresses[family]) == first.addresses[family]
        )
        assert harness.node.get_observed_source(second, second.addresses[family]) == gateway
    assert first.get_observed_source(first, "127.0.0.1") == "127.0.0.1"
    assert first.query_ip("link show eth0")[0]["address"] == "0a:27:0a:00:00:02"
    assert "tentative" not in first.run_ip_commands("address")


async def test_traffic_to_the_outside_is_masqueraded(harness):
    outside = harness.create_lan_peer()
    pod = await harness.attach_pod(await harness.start_network(build_bridge_factory()))
    assert pod.get_observed_source(outside, "192.0.2.2") == "192.0.2.1"
    assert pod.get_observed_source(outside, "2001:db8::2") == "2001:db8::1"


@pytest.mark.parametrize(
    ("settings", "remote_addresses", "masqueraded"),
    [
        ({}, ["10.244.2.5", "fd00:10:244:2::5"], False),
        ({}, ["10.245.2.5", "fd00:10:245:2::5"], True),
        ({"cluster_ranges": ("10.0.0.0/8", "fd00::/8")}, ["10.245.2.5", "fd00:1::5"], False),
        ({"masquerade": False}, ["10.245.2.5", "fd00:1::5"], False),
    ],
)
async def test_other_nodes_pods_see_a_pods_own_address(
    harness, settings, remote_addresses, masqueraded
):
    other = harness.create_lan_peer()
    other.run_ip_commands(*(f"address add {address} dev lo" for address in remote_addresses))
    other.run_ip_commands("route add default via 192.0.2.1", "route add default via 2001:db8::1")
    harness.node.run_ip_commands(
        "route add default via 192.0.2.2", "route add default via 2001:db8::2"
    )
    network = await harness.start_network(build_bridge_factory(**settings))
    await network.set_pod_cidrs(["10.244.1.0/24", "fd00:10:244:1::/64"])
    pod = await harness.attach_pod(network)
    expected = ["192.0.2.1", "2001:db8::1"] if masqueraded else pod.addresses
    assert [pod.get_observed_source(other, address) for address in remote_addresses] == expected


@pytest.mark.parametrize("bridge_netfilter", [0, 1])
async def test_a_host_port_is_reachable_from_all_sources(harness, bridge_netfilter):
    if os.path.exists("/proc/sys/net/bridge"):  # noqa: ASYNC240
        netdev.write_net_sysctl("bridge/bridge-nf-call-iptables", bridge_netfilter)
        netdev.write_net_sysctl("bridge/bridge-nf-call-ip6tables", bridge_netfilter)
    outside = harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory())
    pod = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    other = await harness.attach_pod(network)
    for address, source in ("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2"):
        assert outside.get_observed_source(pod, address, 8080) == source
        for client in harness.node, other, pod:
            assert client.get_observed_source(pod, address, 8080)
    assert harness.node.get_observed_source(pod, "127.0.0.1", 8080) == "10.87.0.1"
    assert_connection_refused(harness.node, "::1")
    assert other.get_observed_source(outside, "192.0.2.2", 8080, 8080)  # other hosts are not mapped

    await network.detach_pod(pod.id)
    assert_connection_refused(outside, "192.0.2.1")
    assert "8080" not in read_ruleset()
    assert netdev.read_net_sysctl("ipv4/conf/cri0/route_localnet") == 0


async def test_a_host_ip_limits_a_port_to_that_address(harness):
    outside = harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory())
    local = await harness.attach_pod(network, port_mappings=[build_port_mapping(ip="127.0.0.1")])
    assert_connection_refused(outside, "192.0.2.1")
    public = await harness.attach_pod(network, port_mappings=[build_port_mapping(ip="192.0.2.1")])
    assert harness.node.get_observed_source(local, "127.0.0.1", 8080)
    assert outside.get_observed_source(public, "192.0.2.1", 8080)
    assert_connection_refused(outside, "2001:db8::1")


async def test_the_nodes_loopback_is_unreachable_from_other_hosts(harness):
    outside = harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory())
    pod = await harness.attach_pod(
        network, port_mappings=[build_port_mapping(protocol=cri.UDP, ip="127.0.0.1")]
    )
    cases = [
        (pod, "eth0", "10.87.0.1", harness.node, 53, 53),
        (outside, "lan", "192.0.2.1", pod, 8080, 80),
    ]
    for client, link, gateway, server, number, server_port in cases:
        with client.enter_namespace():
            netdev.write_net_sysctl(f"ipv4/conf/{link}/route_localnet", 1)
        client.run_ip_commands("address flush dev lo", f"route add 127.0.0.1 via {gateway}")
        with (
            server.listen(server_port, socket.SOCK_DGRAM) as listener,
            client.open_socket(gateway, socket.SOCK_DGRAM) as sender,
            harness.node.open_socket(gateway, socket.SOCK_DGRAM) as local_sender,
        ):
            sender.sendto(b"foreign", ("127.0.0.1", number))
            assert client.get_observed_source(
                harness.node, gateway
            )  # the datagram has been handled by now
            local_sender.sendto(b"own", ("127.0.0.1", number))
            assert listener.recv(16) == b"own"


@pytest.mark.parametrize("address", ["192.0.2.1", "2001:db8::1"])
async def test_a_udp_flow_follows_the_port_from_pod_to_pod(harness, address):
    outside = harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory())
    await harness.attach_pod(
        network, port_mappings=[build_port_mapping(9)]
    )  # NAT is active from the first datagram
    with outside.open_socket(address, socket.SOCK_DGRAM) as client:
        for _ in range(2):
            with harness.node.listen(8080, socket.SOCK_DGRAM) as unmapped:
                client.sendto(b"before", (address, 8080))
                assert unmapped.recv(16) == b"before"
            pod = await harness.attach_pod(
                network, port_mappings=[build_port_mapping(protocol=cri.UDP)]
            )
            with pod.listen(80, socket.SOCK_DGRAM) as server:
                client.sendto(b"question", (address, 8080))
                server.sendto(b"answer", server.recvfrom(16)[1])
                assert client.recv(16) == b"answer"
            await harness.remove_pod(network, pod)


async def test_an_sctp_host_port_is_forwarded_to_the_pod(harness):
    """Raw sockets replace SCTP's, which many kernels lack."""
    outside = harness.create_lan_peer()
    pod = await harness.attach_pod(
        await harness.start_network(build_bridge_factory()),
        port_mappings=[build_port_mapping(protocol=cri.SCTP)],
    )
    init = struct.pack("!HHII BBH IIHHI", 5000, 8080, 0, 0, 1, 0, 20, 7, 65535, 1, 1, 7)
    crc = 0xFFFFFFFF
    for byte in init:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    raw = "0.0.0.0", socket.SOCK_RAW, socket.IPPROTO_SCTP
    with pod.open_socket(*raw) as server, outside.open_socket(*raw) as client:
        client.sendto(init[:8] + struct.pack("<I", crc ^ 0xFFFFFFFF) + init[12:], ("192.0.2.1", 0))
        assert struct.unpack_from("!HH", server.recv(100), 20) == (5000, 80)


async def test_a_host_port_conflict_fails_only_the_new_pod(harness):
    network = await harness.start_network(build_bridge_factory(spares=0))
    owner = await harness.attach_pod(
        network, port_mappings=[build_port_mapping(), build_port_mapping()]
    )
    for ip in "", "0.0.0.0", "127.0.0.1", "::":
        with pytest.raises(NetworkFailed, match=f"8080/tcp.* in use by pod {owner.id}"):
            await harness.attach_pod(
                network, port_mappings=[build_port_mapping(8081), build_port_mapping(ip=ip)]
            )
    with harness.node.listen(22), pytest.raises(NetworkFailed, match=r"22/tcp .* by a program"):
        await harness.attach_pod(network, port_mappings=[build_port_mapping(22)])
    with pytest.raises(InvalidRequest, match="two container ports"):
        await harness.attach_pod(
            network, port_mappings=[build_port_mapping(1, 2), build_port_mapping(1, 3)]
        )
    with pytest.raises(InvalidRequest, match="::1"):
        await harness.attach_pod(network, port_mappings=[build_port_mapping(1, ip="::1")])
    await harness.attach_pod(
        network, port_mappings=[build_port_mapping(protocol=cri.UDP), build_port_mapping(8081)]
    )
    assert harness.node.get_observed_source(owner, "127.0.0.1", 8080)
    await harness.wait_until(lambda: len(harness.list_veths()) == 2)


async def test_one_of_several_concurrent_pods_gets_a_host_port(harness):
    network = await harness.start_network(build_bridge_factory())
    attempts = [harness.attach_pod(network, port_mappings=[build_port_mapping()]) for _ in range(6)]
    results = await asyncio.gather(*attempts, return_exceptions=True)
    (winner,) = (item for item in results if not isinstance(item, NetworkFailed))
    assert harness.node.get_observed_source(winner, "127.0.0.1", 8080)


async def test_a_pod_without_host_ports_changes_no_rule(harness):
    network = await harness.start_network(build_bridge_factory())
    before = read_ruleset()
    await harness.remove_pod(
        network, await harness.attach_pod(network, port_mappings=[build_port_mapping(host=0)])
    )
    assert read_ruleset() == before


async def test_connections_survive_rule_changes(harness):
    network = await harness.start_network(build_bridge_factory())
    pod = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    with pod.listen(80) as listener, socket.create_connection(("127.0.0.1", 8080)) as client:
        await harness.remove_pod(
            network, await harness.attach_pod(network, port_mappings=[build_port_mapping(8081)])
        )
        client.sendall(b"still")
        with listener.accept()[0] as accepted:
            assert accepted.recv(5) == b"still"


async def test_addresses_and_rules_survive_a_restart(harness):
    network = await harness.start_network(build_bridge_factory())
    retained = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    unlisted = await harness.attach_pod(network, port_mappings=[build_port_mapping(8081)])
    removed = await harness.attach_pod(network)
    await harness.remove_pod(network, removed)
    await harness.stop_networks(network)
    assert harness.node.get_observed_source(retained, "127.0.0.1", 8080)
    run_command("nft", "flush", "ruleset")

    network = await harness.start_network(build_bridge_factory(), [retained])
    assert harness.node.get_observed_source(retained, "127.0.0.1", 8080)
    assert_connection_refused(harness.node, "127.0.0.1", 8081)
    await harness.wait_until(lambda: "eth0" not in unlisted.run_ip_commands("link"))
    assert (await harness.attach_pod(network)).addresses[0] == "10.87.0.5"
    with pytest.raises(NetworkFailed, match=retained.id):
        await harness.attach_pod(network, port_mappings=[build_port_mapping()])


async def test_a_reboot_frees_addresses_and_ports(harness):
    network = await harness.start_network(build_bridge_factory(ranges=("10.9.0.0/30",)))
    old = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    await harness.stop_networks(network)
    namespaces.unpin_namespace(old.netns)
    harness.node.run_ip_commands("link delete cri0")
    await harness.wait_until(lambda: not harness.list_veths())

    network = await harness.start_network(build_bridge_factory(ranges=("10.9.0.0/30",)), [old])
    new = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    await network.detach_pod(old.id)
    assert new.addresses == old.addresses
    assert harness.node.get_observed_source(new, "127.0.0.1", 8080)


async def test_flushed_rules_and_a_deleted_bridge_are_restored(harness):
    network = await harness.start_network(build_bridge_factory())
    old = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    run_command("nft", "flush", "ruleset")
    await harness.wait_until(lambda: "8080" in read_ruleset())
    harness.node.run_ip_commands("link delete cri0")
    new = await harness.attach_pod(network)
    assert new.get_observed_source(old, "10.87.0.1", 8080)


async def test_a_small_range_is_used_to_its_last_address(harness):
    network = await harness.start_network(build_bridge_factory(ranges=FIVE_ADDRESSES))
    pods = await asyncio.gather(*(harness.attach_pod(network) for _ in range(4)))
    pods.append(
        await harness.attach_pod(network, harness.create_namespace().netns)
    )  # this needs a spare released
    assert sorted(pod.addresses[0] for pod in pods) == [f"10.9.0.{n}" for n in range(2, 7)]
    with pytest.raises(
        ResourceExhausted, match=r"no address is free in the pod range 10\.9\.0\.0/29"
    ):
        await harness.attach_pod(network)
    await network.detach_pod(pods[2].id)  # its namespace lingers, and its link must still go first
    successor = await harness.attach_pod(network)
    assert successor.addresses == pods[2].addresses
    assert "eth0" not in pods[2].run_ip_commands("link")
    assert pods[0].get_observed_source(successor, successor.addresses[0])


async def test_addresses_are_allocated_round_robin(harness):
    network = await harness.start_network(build_bridge_factory(ranges=FIVE_ADDRESSES, spares=0))
    allocated = []
    for _ in range(6):
        pod = await harness.attach_pod(network)
        allocated.append(int(pod.addresses[0][-1]))
        await harness.remove_pod(network, pod)
        await network.detach_pod(pod.id)
    assert allocated == [2, 3, 4, 5, 6, 2]


async def test_two_daemons_share_a_bridge(harness):
    networks = [await harness.start_network(build_bridge_factory(), root=root) for root in "ab"]
    pods = await asyncio.gather(*(harness.attach_pod(network) for network in networks * 12))
    assert len({pod.addresses[0] for pod in pods}) == len({pod.addresses[1] for pod in pods}) == 24
    servers = [
        await harness.attach_pod(networks[n], port_mappings=[build_port_mapping(8080 + n)])
        for n in range(2)
    ]
    await networks[1].set_pod_cidrs(["10.244.0.0/24"])
    for n, server in enumerate(servers):
        assert pods[0].get_observed_source(server, "10.87.0.1", 8080 + n)


async def test_kubelets_cidrs_override_the_ranges_and_persist(harness):
    outside = harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory())
    old = await harness.attach_pod(network)
    await network.set_pod_cidrs(["fd00:10:244:1::/64", " 10.244.1.0/24"])
    await network.set_pod_cidrs([""])
    await harness.stop_networks(network)
    network = await harness.start_network(build_bridge_factory(), [old])
    new = await harness.attach_pod(network)
    assert new.addresses == ["fd00:10:244:1::2", "10.244.1.2"]
    assert [
        old.get_observed_source(new, address) for address in reversed(new.addresses)
    ] == old.addresses
    assert (
        old.get_observed_source(outside, "192.0.2.2")
        == new.get_observed_source(outside, "192.0.2.2")
        == "192.0.2.1"
    )

    await harness.remove_pod(network, old)
    await harness.wait_until(
        lambda: list_gateways(harness) == {"10.244.1.1/24", "fd00:10:244:1::1/64"}
    )
    await harness.wait_until(lambda: "10.87." not in read_ruleset())


async def test_without_ranges_pods_wait_for_kubelets(harness):
    network = await harness.start_network(build_bridge_factory(ranges=()))
    assert network.get_not_ready_reason() == AWAITING_POD_CIDR
    with pytest.raises(NetworkNotReady, match="pod CIDR"):
        await harness.attach_pod(network)
    await network.set_pod_cidrs(["10.244.1.0/24"])
    assert network.get_not_ready_reason() is None
    await harness.stop_networks(network)
    pod = await harness.attach_pod(await harness.start_network(build_bridge_factory(ranges=())))
    assert harness.node.get_observed_source(pod, "10.244.1.2") == "10.244.1.1"


@pytest.mark.parametrize(("cidr", "is_outside"), [("10.244.1.0/24", True), ("10.87.0.0/24", False)])
async def test_pods_outside_kubelets_range_are_reported(harness, cidr, is_outside):
    network = await harness.start_network(build_bridge_factory())
    pod = await harness.attach_pod(network)
    for _ in range(2):  # kubelet repeats a call that failed
        assert await network.set_pod_cidrs([cidr]) == [pod.id] * is_outside


async def test_a_route_to_another_nodes_pods_ends_masquerading(harness):
    peer = harness.create_lan_peer()
    remote_addresses = ["10.245.2.5", "fd00:10:245:2::5"]
    peer.run_ip_commands(*(f"address add {address} dev lo" for address in remote_addresses))
    peer.run_ip_commands("route add default via 192.0.2.1", "route add default via 2001:db8::1")
    network = await harness.start_network(build_bridge_factory())
    await network.set_pod_cidrs(["10.244.1.0/24", "fd00:10:244:1::/64"])
    pod = await harness.attach_pod(network)
    routes = ["10.245.2.0/24 via 192.0.2.2", "fd00:10:245:2::/64 via 2001:db8::2"]
    harness.node.run_ip_commands(*(f"route add {route}" for route in routes))
    await harness.wait_until(lambda: "fd00:10:245" in read_ruleset())
    assert [pod.get_observed_source(peer, address) for address in remote_addresses] == pod.addresses
    harness.node.run_ip_commands(*(f"route delete {route}" for route in routes))
    await harness.wait_until(lambda: "10.245." not in read_ruleset())


async def test_many_udp_ports_take_one_conntrack_dump_for_each_family(harness, monkeypatch):
    outside = harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory())
    await harness.attach_pod(
        network, port_mappings=[build_port_mapping(9)]
    )  # enables connection tracking
    dumps = []
    send_requests = netlink.send_requests

    def count_dumps(*requests, **options):
        if options.get("protocol") == NETLINK_NETFILTER:
            dumps.extend(data for data in requests if struct.unpack_from("H", data, 4) == (0x101,))
        return send_requests(*requests, **options)

    monkeypatch.setattr(netlink, "send_requests", count_dumps)
    with outside.open_socket("192.0.2.1", socket.SOCK_DGRAM) as client:
        with harness.node.listen(8100, socket.SOCK_DGRAM) as unmapped:
            client.sendto(b"before", ("192.0.2.1", 8100))
            assert unmapped.recv(16) == b"before"
        mappings = [build_port_mapping(number, number, cri.UDP) for number in range(8000, 8200)]
        pod = await harness.attach_pod(network, port_mappings=mappings)
        assert len(dumps) == 2
        with pod.listen(8100, socket.SOCK_DGRAM) as server:
            client.sendto(b"after", ("192.0.2.1", 8100))
            assert server.recv(16) == b"after"


async def test_a_full_bridge_is_an_error_until_a_pod_is_removed(harness):
    network = await harness.start_network(build_bridge_factory())
    await harness.wait_until(lambda: len(harness.list_veths()) == 4)
    pair = "link add a{0} master cri0 type veth peer name b{0}\nlink set b{0} master cri0"
    harness.node.run_ip_commands(*map(pair.format, range((1023 - 5) // 2)))
    pods = [await harness.attach_pod(network) for _ in range(4)]
    pods.append(
        await harness.attach_pod(network, harness.create_namespace().netns)
    )  # this needs a spare released
    with pytest.raises(ResourceExhausted, match="1,023 ports"):
        await harness.attach_pod(network)
    await harness.remove_pod(network, pods.pop())
    successor = await harness.attach_pod(network)
    assert pods[0].get_observed_source(successor, successor.addresses[0])


async def test_a_detached_pods_record_is_deleted_in_the_background(harness):
    stores = []
    network = await harness.start_network(
        lambda root, store: stores.append(store) or build_bridge_factory()(root, store)
    )
    plain = await harness.attach_pod(network)
    published = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    await network.detach_pod(published.id)
    assert list(await stores[0].read_records("bridge", bytes)) == [plain.id]
    await network.detach_pod(plain.id)
    async with asyncio.timeout(DEFAULT_TIMEOUT):
        while await stores[0].read_records("bridge", bytes):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_a_range_can_grow_in_place(harness):
    network = await harness.start_network(
        build_bridge_factory(ranges=("10.9.0.0/24", "fd09::/120"))
    )
    await network.set_pod_cidrs(["10.9.0.0/16", "fd09::/64"])
    assert list_gateways(harness) == {"10.9.0.1/16", "fd09::1/64"}


@pytest.mark.parametrize(
    "cidrs", ["junk", "10.0.0.0/33", "10.0.0.0/31", "0.0.0.0/0", "10.1.0.0/24,10.2.0.0/24"]
)
async def test_a_bad_range_changes_nothing(harness, cidrs):
    network = await harness.start_network(build_bridge_factory())
    with pytest.raises(InvalidRequest, match="pod_cidr"):
        await network.set_pod_cidrs(cidrs.split(","))
    assert (await harness.attach_pod(network)).addresses[0] == "10.87.0.2"


@pytest.mark.parametrize("subnet", ["192.0.0.0/16", "192.0.2.0/28"])
async def test_a_range_that_overlaps_a_node_address_is_rejected(harness, subnet):
    harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory(ranges=(subnet,)))
    assert "overlaps this node's address 192.0.2.1/24" in network.get_not_ready_reason()
    with pytest.raises(NetworkNotReady, match="overlaps"):
        await harness.attach_pod(network)
    harness.node.run_ip_commands("link delete lan")
    await harness.wait_until(lambda: network.get_not_ready_reason() is None)


async def test_a_link_of_another_type_is_not_modified(harness):
    harness.create_lan_peer(mtu=1400)
    network = await harness.start_network(build_bridge_factory(name="lan"))
    assert "lan is not a bridge" in network.get_not_ready_reason()
    assert netdev.get_mtu("lan") == 1400


async def test_a_node_without_ipv6_gives_ipv4_alone(harness):
    netdev.write_net_sysctl("ipv6/conf/all/disable_ipv6", 1)
    network = await harness.start_network(build_bridge_factory())
    pod = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    assert pod.addresses == ["10.87.0.2"]
    assert harness.node.get_observed_source(pod, "127.0.0.1", 8080)
    assert netdev.read_net_sysctl("ipv6/conf/all/forwarding") == 0
    with pytest.raises(NetworkNotReady, match="IPv6 is off"):
        await network.set_pod_cidrs(["fd00::/64"])


async def test_ipv6_only_range_gives_no_ipv4_address(harness):
    outside = harness.create_lan_peer()
    network = await harness.start_network(build_bridge_factory(ranges=("fd00:1::/64",)))
    pod = await harness.attach_pod(network, port_mappings=[build_port_mapping()])
    assert pod.addresses == ["fd00:1::2"]
    assert outside.get_observed_source(pod, "2001:db8::1", 8080) == "2001:db8::2"


async def test_the_node_keeps_a_route_from_a_router_advertisement(harness):
    router = harness.create_lan_peer()
    await harness.wait_until(lambda: "fe80" in router.run_ip_commands("address show lan"))
    with (
        router.enter_namespace(),
        router.open_socket("::", socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as sender,
    ):
        sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        advertisement = struct.pack("!BBHBBHII", 134, 0, 0, 64, 0, 1800, 0, 0)
        sender.sendto(advertisement, ("ff02::1", 0, 0, socket.if_nametoindex("lan")))
    await harness.wait_until(lambda: harness.node.query_ip("-6 route show default"))
    await harness.start_network(build_bridge_factory())
    assert netdev.read_net_sysctl("ipv6/conf/all/forwarding") == 1
    assert harness.node.query_ip("-6 route show default")[0]["protocol"] == "ra"
    assert netdev.read_net_sysctl("ipv6/conf/cri0/accept_ra") == 0


@pytest.mark.parametrize(("setting", "uplink", "expected"), [(0, 1400, 1400), (9000, 1400, 9000)])
async def test_pod_interface_has_the_expected_mtu(harness, setting, uplink, expected):
    harness.create_lan_peer(mtu=uplink)
    harness.node.run_ip_commands("route add default via 192.0.2.2")
    pod = await harness.attach_pod(await harness.start_network(build_bridge_factory(mtu=setting)))
    assert pod.query_ip("link show eth0")[0]["mtu"] == netdev.get_mtu("cri0") == expected


async def test_netns_owned_by_a_user_namespace_is_attached(harness):
    command = ["unshare", "--user", "--net", "sh", "-c", "echo; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:  # noqa: ASYNC220
        owner.stdout.readline()
        namespaces.pin_namespace(
            f"/proc/{owner.pid}/ns/net", netns := harness.allocate_netns_path()
        )
    pod = await harness.attach_pod(await harness.start_network(build_bridge_factory()), netns)
    assert all(harness.node.get_observed_source(pod, address) for address in pod.addresses)
    assert pod.get_observed_source(pod, "127.0.0.1")


async def test_nothing_but_the_bridge_stays_after_a_clean_stop(harness):
    network = await harness.start_network(build_bridge_factory())
    descriptors = len(os.listdir("/proc/self/fd"))
    pods = await asyncio.gather(*(harness.attach_pod(network) for _ in range(40)))
    assert len({ipaddress.ip_address(pod.addresses[0]) for pod in pods}) == 40
    await asyncio.gather(*(harness.remove_pod(network, pod) for pod in pods))
    await harness.stop_networks(network)
    assert not harness.list_veths()
    assert not read_ruleset()
    assert len(os.listdir("/proc/self/fd")) <= descriptors


SCRIPT_TEMPLATE = """
import asyncio, os, pathlib, sys
from cri_shim.api import cri_pb2 as cri
from cri_shim.config.settings import Config
from cri_shim.linux import namespaces
from cri_shim.network.provider import create_network_provider
from cri_shim.store import Store

async def main(root):
    network = create_network_provider(Config(network="bridge", root=root), Store(root))
    await network.start([])
    {}
    os._exit(0)

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


async def test_spare_veths_are_freed_when_the_daemon_dies(harness):
    wait = "while len(__import__('socket').if_nameindex()) < 6: await asyncio.sleep(0.01)"
    run_command(sys.executable, "-c", SCRIPT_TEMPLATE.format(wait), harness.directory)
    await harness.wait_until(lambda: not harness.list_veths())


def test_the_cni_provider_does_not_import_pyroute2():
    script = "import sys, cri_shim.network.cni.network; assert 'pyroute2' not in sys.modules"
    run_command(sys.executable, "-c", script)


async def test_a_rejected_netlink_request_has_the_kernels_message(harness):
    with pytest.raises(OSError, match="Device not found"):
        veth.add_address(12345, ipaddress.ip_interface("10.9.0.1/24"))


async def test_bridge_works_inside_a_user_namespace(harness):
    steps = """
    ports = [dict(host_port=8080, container_port=80, protocol=p) for p in (cri.TCP, cri.UDP)]
    config = cri.PodSandboxConfig(port_mappings=ports)
    print(*(await network.attach_pod("a", config, root / "a")).addresses, flush=True)
    import socket
    with await namespaces.run_in_namespace(root / "a", lambda: socket.create_server(("", 80))):
        socket.create_connection(("10.87.0.1", 8080), 30)
    await network.detach_pod("a")"""
    unshare = "unshare", "--map-root-user", "--net", "--mount"
    shell = "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    output = run_command(
        *unshare, *shell, sys.executable, "-c", SCRIPT_TEMPLATE.format(steps), harness.directory
    )
    assert "10.87.0.2 fd87:c215:41b0::2" in output
    assert "warning" not in output
