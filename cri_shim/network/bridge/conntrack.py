"""Deleting UDP flows from the connection tracking table.

A flow's first packet decides its NAT, and a UDP client that keeps sending keeps its flow alive.
Without the deletion it would never reach a host port's new pod.
"""

import re
import socket
import struct
from collections.abc import Collection
from contextlib import suppress

from pyroute2.netlink import NETLINK_NETFILTER, NLM_F_DUMP
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_CTNETLINK
from pyroute2.netlink.nfnetlink.nfctsocket import (
    IPCTNL_MSG_CT_DELETE,
    IPCTNL_MSG_CT_GET,
    NFCTAttrTuple,
    nfct_msg,
)

from cri_shim.network.bridge import netlink

_GET_FLOWS = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_GET
_DELETE_FLOW = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_DELETE
_DESTINATION_PORT_HEADER = struct.pack("HH", 6, 3)  # the length and type of CTA_PROTO_DST_PORT


def flush_udp_flows(ip_version: int, destinations: Collection[tuple[str, int]]) -> None:
    """Delete the flows to the (address, port) pairs in `destinations`, with one dump. Blocking."""
    ports = {port for _, port in destinations}
    if not ports:
        return
    family = netlink.ADDRESS_FAMILIES[ip_version]
    replies = netlink.send_requests(_encode_dump_request(family, ports), protocol=NETLINK_NETFILTER)
    # Decoding is slow, and a busy node has many unrelated flows, so match the bytes first.
    encoded_ports = b"|".join(re.escape(port.to_bytes(2)) for port in ports)
    pattern = re.compile(b"%b(?:%b)" % (re.escape(_DESTINATION_PORT_HEADER), encoded_ports))
    for reply in filter(pattern.search, replies):
        message = nfct_msg(reply)
        message.decode()
        flow = NFCTAttrTuple.from_netlink(family, message.get_attr("CTA_TUPLE_ORIG"))
        # Kernels before 5.8 ignore the filter.
        if flow.proto == socket.IPPROTO_UDP and (flow.daddr, flow.dport) in destinations:
            request = netlink.build_request_from_reply(reply, _DELETE_FLOW)
            with suppress(FileNotFoundError):  # the flow has expired
                netlink.send_requests(request, protocol=NETLINK_NETFILTER)


def _encode_dump_request(family: int, ports: Collection[int]) -> bytes:
    port = min(ports) if len(ports) == 1 else None  # the kernel's filter takes one port
    flow_filter = NFCTAttrTuple(family, proto=int(socket.IPPROTO_UDP), dport=port)
    return netlink.encode_request(
        nfct_msg,
        _GET_FLOWS,
        NLM_F_DUMP,
        nfgen_family=family,
        CTA_TUPLE_ORIG={"attrs": flow_filter.attrs()},  # this call also computes the flags
        CTA_FILTER=netlink.build_attributes(CTA_FILTER_ORIG_FLAGS=flow_filter.flags),
    )
