"""Connecting one network namespace to the bridge, with pre-encoded netlink requests."""

import errno
import os
import socket
import sys
from contextlib import ExitStack, suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from pyroute2.netlink import NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE
from pyroute2.netlink.rtnl import (
    RTM_DELLINK,
    RTM_NEWADDR,
    RTM_NEWLINK,
    RTM_NEWROUTE,
    rt_proto,
    rt_type,
)
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from cri_shim.linux import namespaces, netdev
from cri_shim.network.bridge import netlink
from cri_shim.network.bridge.ipam import GATEWAY_OFFSET, InterfaceAddress, PodSubnets
from cri_shim.network.bridge.netlink import MessageTemplate, build_attributes, encode_request
from cri_shim.network.provider import POD_INTERFACE, IpNetwork

_RT_TABLE_MAIN = 254
# No real index, MTU or broadcast address is encoded as one of these.
_PLACEHOLDER_NAME = "?" * 15
_PLACEHOLDER_NUMBER = 0x7A7B7C7D
_PLACEHOLDER_MAC = bytes(range(0xE0, 0xE6))
_PLACEHOLDER_ADDRESS = bytes(range(0xF0, 0x100))


class BridgeDevice(NamedTuple):
    """The bridge as it is configured for new pods."""

    link_index: int
    mtu: int
    subnets: PodSubnets


def connect_netns(
    bridge: BridgeDevice, host_offset: int, netns_path: Path | None
) -> tuple[int, int]:
    """Connect the namespace at `netns_path`, or a new one, to `bridge`.

    Return the namespace's descriptor and the host veth's index. Raise `FileExistsError` if a link
    already has `host_offset`. Call through `run_in_dedicated_thread`.
    """
    name = bridge.subnets.get_link_name(host_offset)
    mac_address = bridge.subnets.get_mac_address(host_offset)
    template = _build_veth_template(bridge.link_index, bridge.mtu)
    with ExitStack() as rollback:
        netns_fd = os.open(netns_path, os.O_RDONLY) if netns_path else create_netns()
        rollback.callback(os.close, netns_fd)
        netlink.send_requests(template.render(name.encode(), _pack_uint32(netns_fd), mac_address))
        link_index = socket.if_nametoindex(name)
        rollback.callback(delete_link, link_index)
        with suppress(FileNotFoundError):  # a port needs no address, routes or multicast groups
            netdev.write_net_sysctl(f"ipv6/conf/{name}/disable_ipv6", 1)
        enable_port(link_index)
        with namespaces.restore_netns_on_exit():
            os.setns(netns_fd)
            configure_pod_interface(bridge.subnets, host_offset)
        rollback.pop_all()
    return netns_fd, link_index


def enable_port(link_index: int) -> None:
    """Set a bridge port up, in hairpin mode so that a pod can reach itself through a service."""
    netlink.send_requests(_build_port_template().render(_pack_uint32(link_index)))


def add_address(link_index: int, address: InterfaceAddress) -> None:
    """Add `address` to a link, without duplicate address detection: IPAM makes it unique."""
    netlink.send_requests(_encode_address_request(link_index, address))


def delete_link(link_index: int) -> None:
    """Delete a link, if it exists. This waits tens of milliseconds for RCU."""
    try:
        netlink.send_requests(_build_deletion_template().render(_pack_uint32(link_index)))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def create_netns() -> int:
    """Return a descriptor of a new network namespace."""
    with namespaces.restore_netns_on_exit():
        os.unshare(os.CLONE_NEWNET)
        return os.open(namespaces.THREAD_NETNS_PATH, os.O_RDONLY)


def configure_pod_interface(subnets: PodSubnets, host_offset: int) -> None:
    """Give the pod's link in the thread's namespace the addresses at `host_offset` in `subnets`."""
    addresses = subnets.get_addresses(host_offset)
    gateways = subnets.get_addresses(GATEWAY_OFFSET)
    if any(address.version == 6 for address in addresses):
        for setting in ("accept_dad", "accept_ra", "disable_ipv6"):
            netdev.write_net_sysctl(f"ipv6/conf/{POD_INTERFACE}/{setting}", 0)
    else:
        with suppress(FileNotFoundError):
            netdev.write_net_sysctl(f"ipv6/conf/{POD_INTERFACE}/disable_ipv6", 1)
    netdev.set_link_up("lo")
    netdev.set_link_up(POD_INTERFACE)
    link_index = socket.if_nametoindex(POD_INTERFACE)
    netlink.send_requests(
        *(_encode_address_request(link_index, address) for address in addresses),
        *(_encode_default_route_request(link_index, gateway.ip) for gateway in gateways),
    )


@lru_cache(maxsize=1)
def _build_veth_template(bridge_index: int, mtu: int) -> MessageTemplate:
    # By default the kernel gives both ends a queue for every possible CPU.
    common = {"IFLA_MTU": mtu, "IFLA_NUM_TX_QUEUES": 1, "IFLA_NUM_RX_QUEUES": 1}
    peer = build_attributes(
        IFLA_IFNAME=POD_INTERFACE,
        IFLA_NET_NS_FD=_PLACEHOLDER_NUMBER,
        IFLA_ADDRESS=_PLACEHOLDER_MAC.hex(":"),
        **common,
    )
    request = encode_request(
        ifinfmsg,
        RTM_NEWLINK,
        NLM_F_CREATE | NLM_F_EXCL,
        IFLA_IFNAME=_PLACEHOLDER_NAME,
        IFLA_MASTER=bridge_index,
        IFLA_LINKINFO=build_attributes(
            IFLA_INFO_KIND="veth", IFLA_INFO_DATA=build_attributes(VETH_INFO_PEER=peer)
        ),
        **common,
    )
    return MessageTemplate(
        request, _PLACEHOLDER_NAME.encode(), _pack_uint32(_PLACEHOLDER_NUMBER), _PLACEHOLDER_MAC
    )


@lru_cache(maxsize=1)
def _build_port_template() -> MessageTemplate:
    hairpin = build_attributes(IFLA_BRPORT_MODE=1)
    request = encode_request(
        ifinfmsg,
        RTM_NEWLINK,
        index=_PLACEHOLDER_NUMBER,
        flags=netdev.IFF_UP,
        change=netdev.IFF_UP,
        IFLA_LINKINFO=build_attributes(IFLA_INFO_SLAVE_KIND="bridge", IFLA_INFO_SLAVE_DATA=hairpin),
    )
    return MessageTemplate(request, _pack_uint32(_PLACEHOLDER_NUMBER))


@lru_cache(maxsize=1)
def _build_deletion_template() -> MessageTemplate:
    request = encode_request(ifinfmsg, RTM_DELLINK, index=_PLACEHOLDER_NUMBER)
    return MessageTemplate(request, _pack_uint32(_PLACEHOLDER_NUMBER))


def _encode_address_request(link_index: int, address: InterfaceAddress) -> bytes:
    return _build_address_template(link_index, address.network).render(address.packed)


@lru_cache(maxsize=4)
def _build_address_template(link_index: int, network: IpNetwork) -> MessageTemplate:
    placeholder = ip_address(_PLACEHOLDER_ADDRESS[: network.max_prefixlen // 8])
    family_values = (
        {"IFA_BROADCAST": str(network.broadcast_address)}
        if network.version == 4
        else {"flags": IFA_F_NODAD}
    )
    request = encode_request(
        ifaddrmsg,
        RTM_NEWADDR,
        NLM_F_CREATE | NLM_F_REPLACE,
        family=netlink.ADDRESS_FAMILIES[network.version],
        prefixlen=network.prefixlen,
        index=link_index,
        IFA_LOCAL=str(placeholder),
        IFA_ADDRESS=str(placeholder),
        **family_values,
    )
    return MessageTemplate(request, placeholder.packed)


@lru_cache(maxsize=4)
def _encode_default_route_request(link_index: int, gateway: IPv4Address | IPv6Address) -> bytes:
    return encode_request(
        rtmsg,
        RTM_NEWROUTE,
        NLM_F_CREATE,
        family=netlink.ADDRESS_FAMILIES[gateway.version],
        table=_RT_TABLE_MAIN,
        proto=rt_proto["boot"],
        type=rt_type["unicast"],
        RTA_GATEWAY=str(gateway),
        RTA_OIF=link_index,
    )


def _pack_uint32(number: int) -> bytes:
    return number.to_bytes(4, sys.byteorder)
