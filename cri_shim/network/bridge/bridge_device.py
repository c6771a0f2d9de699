"""The bridge device, its gateway addresses, and the node's routes. All functions block."""

import os
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_interface
from pathlib import Path

from cri_shim.errors import NetworkNotReady
from cri_shim.linux import netdev
from cri_shim.network.bridge import netlink, veth
from cri_shim.network.bridge.ipam import GATEWAY_OFFSET, InterfaceAddress, PodSubnets
from cri_shim.network.bridge.veth import BridgeDevice
from cri_shim.network.provider import IpNetwork

_ETHERNET_MTU = 1500


def ensure_bridge(name: str, mtu: int, requested: PodSubnets) -> BridgeDevice:
    """Create the bridge `name` if it is missing, and select the usable subnets of `requested`.

    An `mtu` of 0 means the uplink's. Raise `NetworkNotReady` if the node cannot use the subnets.
    """
    mtu = mtu or _find_uplink_mtu()
    link_index = _ensure_bridge_link(name, mtu)
    with suppress(FileNotFoundError):
        # With accept_ra, a pod could become the node's router.
        netdev.write_net_sysctl(f"ipv6/conf/{name}/accept_ra", 0)
        netdev.write_net_sysctl(f"ipv6/conf/{name}/accept_dad", 0)
    subnets = _select_usable_subnets(requested, name)
    _reject_overlapping_subnets(subnets, link_index)
    return BridgeDevice(link_index, mtu, subnets)


def configure_gateways(
    bridge: BridgeDevice, subnet_sets: Iterable[PodSubnets], port_indexes: Iterable[int]
) -> None:
    """Set `bridge` up as the gateway of `subnet_sets`, and enable IP forwarding.

    The links in `port_indexes` are attached again, since an earlier bridge may have been deleted.
    """
    ip_versions = {network.version for network in bridge.subnets.networks}
    with netlink.open_iproute() as iproute:
        iproute.link("set", index=bridge.link_index, state="up")
        for gateway in _list_gateways(subnet_sets):
            try:
                veth.add_address(bridge.link_index, gateway)
            except OSError:
                if gateway.version in ip_versions:  # IPv6 may have been disabled under older pods
                    raise
        for port_index in port_indexes:
            with suppress(OSError), netlink.translate_errors():  # its pod is being removed
                iproute.link("set", index=port_index, master=bridge.link_index)
                veth.enable_port(port_index)
    if 4 in ip_versions:
        _enable_ipv4_forwarding()
    if 6 in ip_versions:
        _enable_ipv6_forwarding()


def remove_gateways(bridge_index: int, unused: PodSubnets, retained: Sequence[PodSubnets]) -> bool:
    """Remove the gateway addresses of `unused` that `retained` does not need.

    Return False, and change nothing, if another daemon's links are still in `unused`.
    """
    if all(unused.link_prefix != subnets.link_prefix for subnets in retained) and any(
        name.startswith(unused.link_prefix) for _, name in socket.if_nameindex()
    ):
        return False
    retained_gateways = _list_gateways(retained)
    for gateway in _list_gateways([unused]) - retained_gateways:
        # The address may be gone already, possibly with IPv6 as a whole.
        with suppress(OSError), netlink.open_iproute() as iproute:
            iproute.addr(
                "delete",
                index=bridge_index,
                address=str(gateway.ip),
                prefixlen=gateway.network.prefixlen,
            )
            # A link holds an IPv6 address under one prefix length only.
            for replacement in retained_gateways:
                if replacement.ip == gateway.ip:
                    veth.add_address(bridge_index, replacement)
    return True


def list_host_addresses(excluded_link_index: int = 0) -> list[InterfaceAddress]:
    """List the IP addresses of all links except `excluded_link_index`."""
    with netlink.open_iproute() as iproute:
        return [
            ip_interface((message.get("local") or message.get("address"), message["prefixlen"]))
            for message in iproute.get_addr()
            if message["index"] != excluded_link_index
            and message["family"] in netlink.ADDRESS_FAMILIES.values()
        ]


def list_gateway_routes() -> list[tuple[IpNetwork, str]]:
    """List the destination and an opaque gateway key of each route that has a gateway."""
    routes: list[tuple[IpNetwork, str]] = []
    for _, destination, gateway, _, _, _, _, mask, *_ in _read_route_table("route"):
        if gateway != "Gateway" and int(gateway, 16):
            address = int(destination, 16).to_bytes(4, sys.byteorder)
            routes.append((IPv4Network((address, int(mask, 16).bit_count())), gateway))
    for destination, length, _, _, gateway, *_ in _read_route_table("ipv6_route"):
        if int(gateway, 16):
            routes.append((IPv6Network((int(destination, 16), int(length, 16))), gateway))
    return routes


def _ensure_bridge_link(name: str, mtu: int) -> int:
    # Without its own MAC address, a bridge takes the lowest of its ports' as they change.
    mac_address = (b"\x02" + os.urandom(5)).hex(":")
    with netlink.open_iproute() as iproute:
        with suppress(FileExistsError), netlink.translate_errors():
            iproute.link(
                "add", ifname=name, kind="bridge", address=mac_address, br_mcast_snooping=0
            )
        (link,) = iproute.link("get", ifname=name)
        if link.get(("linkinfo", "kind")) != "bridge":
            raise NetworkNotReady(f"the link {name} is not a bridge: choose another bridge.name")
        iproute.link("set", index=link["index"], mtu=mtu)
    return int(link["index"])


def _list_gateways(subnet_sets: Iterable[PodSubnets]) -> set[InterfaceAddress]:
    return {gateway for subnets in subnet_sets for gateway in subnets.get_addresses(GATEWAY_OFFSET)}


def _select_usable_subnets(subnets: PodSubnets, bridge_name: str) -> PodSubnets:
    with suppress(FileNotFoundError):  # the kernel has no IPv6, or the MTU is too small for it
        if not netdev.read_net_sysctl(f"ipv6/conf/{bridge_name}/disable_ipv6"):
            return subnets
    if ipv4_networks := tuple(network for network in subnets.networks if network.version == 4):
        return PodSubnets(ipv4_networks)
    raise NetworkNotReady(f"the pod range is {subnets}, but IPv6 is off on this node")


def _reject_overlapping_subnets(subnets: PodSubnets, bridge_index: int) -> None:
    """A tunnel between nodes may hold a subnet's network address, which no pod gets."""
    for address in list_host_addresses(excluded_link_index=bridge_index):
        for network in subnets.networks:
            if address.ip in network and address.ip != network.network_address:
                raise NetworkNotReady(
                    f"the pod range {network} overlaps this node's address {address}: "
                    "choose other bridge.ranges, or another pod CIDR for the node"
                )


def _find_uplink_mtu() -> int:
    """Return the smallest MTU among the links that have a default route."""
    names = {row[0] for row in _read_route_table("route") if row[7] == "00000000"}
    names |= {row[9] for row in _read_route_table("ipv6_route") if row[1] == "00"}
    return min(map(netdev.get_mtu, names - {"lo", "*"}), default=_ETHERNET_MTU)


def _read_route_table(filename: str) -> Iterator[list[str]]:
    """Read procfs, since decoding a route for each node over netlink is too slow to poll."""
    with suppress(FileNotFoundError), Path("/proc/thread-self/net", filename).open() as rows:
        yield from map(str.split, rows)


def _enable_ipv4_forwarding() -> None:
    if not netdev.read_net_sysctl("ipv4/ip_forward"):
        netdev.write_net_sysctl("ipv4/ip_forward", 1)


def _enable_ipv6_forwarding() -> None:
    if netdev.read_net_sysctl("ipv6/conf/all/forwarding"):
        return
    # A router drops the routes that it learned from advertisements, except where accept_ra is 2.
    for link_name in os.listdir("/proc/sys/net/ipv6/conf"):
        prefix = f"ipv6/conf/{link_name}"
        with suppress(FileNotFoundError):
            is_forwarding = netdev.read_net_sysctl(f"{prefix}/forwarding")
            if netdev.read_net_sysctl(f"{prefix}/accept_ra") and not is_forwarding:
                netdev.write_net_sysctl(f"{prefix}/accept_ra", 2)
    netdev.write_net_sysctl("ipv6/conf/all/forwarding", 1)
