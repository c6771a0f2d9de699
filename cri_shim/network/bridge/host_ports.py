"""Detecting conflicts between host ports."""

import errno
import socket
from collections.abc import Mapping, Sequence

from cri_shim.errors import InvalidRequest, NetworkFailed
from cri_shim.network.bridge import netlink
from cri_shim.network.bridge.nftables import PortMapping

_SOCKET_TYPES = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}


def check_port_conflicts(
    requested: Sequence[PortMapping], mappings_by_pod: Mapping[str, Sequence[PortMapping]]
) -> None:
    """Raise if `requested` conflicts with itself, `mappings_by_pod` or a socket on the node."""
    mappings_by_port: dict[int, list[tuple[str | None, PortMapping]]] = {}
    for pod_id, mappings in mappings_by_pod.items():
        for mapping in mappings:
            mappings_by_port.setdefault(mapping.port.host_port, []).append((pod_id, mapping))
    for mapping in requested:
        if mapping.host_address == "::1":
            raise InvalidRequest(f"port_mappings: {mapping.port}: Linux cannot forward ::1")
        candidates = mappings_by_port.setdefault(mapping.port.host_port, [])
        for owner_id, other in candidates:
            if not mapping.conflicts_with(other):
                continue
            if owner_id:
                raise NetworkFailed(f"{mapping.port} is in use by pod {owner_id}")
            if other.port.container_port != mapping.port.container_port:
                raise InvalidRequest(f"port_mappings: {mapping.port} leads to two container ports")
        if _is_bound(mapping):
            raise NetworkFailed(f"{mapping.port} is in use by a program on the node")
        candidates.append((None, mapping))


def _is_bound(mapping: PortMapping) -> bool:
    """SCTP is not probed: the attempt would load its module, which breaks user-space stacks."""
    if not (socket_type := _SOCKET_TYPES.get(mapping.port.protocol)):
        return False
    with socket.socket(netlink.ADDRESS_FAMILIES[mapping.ip_version], socket_type) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, socket_type == socket.SOCK_STREAM)
        if mapping.ip_version == 6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        try:
            probe.bind((mapping.host_address or "", mapping.port.host_port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
