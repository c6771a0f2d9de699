"""Listing the sockets of the calling thread's network namespace. All functions block."""

import socket
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, NamedTuple

from pyroute2.netlink import NETLINK_SOCK_DIAG, NLM_F_DUMP, diag

from cri_shim.network.bridge import netlink

_OPENING_STATES = (diag.SS_SYN_SENT, diag.SS_SYN_RECV)


class SocketAddress(NamedTuple):
    """An address and a port. An IPv4-mapped address is stored as IPv4."""

    address: IPv4Address | IPv6Address
    port: int

    def __str__(self) -> str:
        host = f"[{self.address}]" if self.address.version == 6 else self.address
        return f"{host}:{self.port}"


class InetSocket(NamedTuple):
    """A TCP or UDP socket. `inode` is 0 if no process has accepted it, or if it is closed."""

    inode: int
    state: int
    local: SocketAddress
    remote: SocketAddress
    receive_queue: int
    """In bytes, or for a listener in connections."""
    send_queue: int

    @property
    def is_listening(self) -> bool:
        return bool(self.state == diag.SS_LISTEN)

    @property
    def is_opening(self) -> bool:
        return self.state in _OPENING_STATES


class UnixSocket(NamedTuple):
    """A unix socket. `peer_inode` is 0 if it has no peer, or one that is closed or not accepted."""

    inode: int
    peer_inode: int
    backlog: int
    """The number of connections that a listener has not accepted."""


def list_inet_sockets(protocol: int) -> list[InetSocket]:
    """Return the IPv4 and IPv6 sockets of the IPPROTO_* value `protocol`."""
    return [
        InetSocket(
            inode=message["idiag_inode"],
            state=message["idiag_state"],
            local=_build_socket_address(message["idiag_src"], message["idiag_sport"]),
            remote=_build_socket_address(message["idiag_dst"], message["idiag_dport"]),
            receive_queue=message["idiag_rqueue"],
            send_queue=message["idiag_wqueue"],
        )
        for family in (socket.AF_INET, socket.AF_INET6)
        for message in _dump_sockets(
            diag.inet_diag_req,
            diag.inet_diag_msg,
            sdiag_family=family,
            sdiag_protocol=protocol,
            idiag_states=diag.SS_ALL,
        )
    ]


def list_unix_sockets() -> list[UnixSocket]:
    """Return the unix sockets."""
    return [
        UnixSocket(
            inode=message["udiag_ino"],
            peer_inode=message.get_attr("UNIX_DIAG_PEER") or 0,
            backlog=(
                message.get_attr("UNIX_DIAG_RQLEN")["udiag_rqueue"]
                if message["udiag_state"] == diag.SS_LISTEN
                else 0
            ),
        )
        for message in _dump_sockets(
            diag.unix_diag_req,
            diag.unix_diag_msg,
            sdiag_family=socket.AF_UNIX,
            udiag_states=diag.SS_ALL,
            udiag_show=diag.UDIAG_SHOW_PEER | diag.UDIAG_SHOW_RQLEN,
        )
    ]


def _dump_sockets(request_codec: Any, reply_codec: Any, **fields: int) -> Iterator[Any]:
    """pyroute2's own DiagSocket discards the kernel's errors."""
    request = netlink.encode_request(request_codec, diag.SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, **fields)
    for reply in netlink.send_requests(request, protocol=NETLINK_SOCK_DIAG):
        message = reply_codec(reply)
        message.decode()
        yield message


def _build_socket_address(address_text: str, port: int) -> SocketAddress:
    address = ip_address(address_text)
    return SocketAddress(getattr(address, "ipv4_mapped", None) or address, port)
