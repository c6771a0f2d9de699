"""IP address management for the bridge.

A pod has one host offset, which it uses in the subnet of each address family. Its host veth is
named after that offset, and the kernel rejects a second link of the same name. So no address is
reused while a link has it, even if another daemon created that link or its record is lost.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from ipaddress import IPv4Interface, IPv6Interface, ip_network
from typing import NamedTuple

from cri_shim.network.provider import IpNetwork

type InterfaceAddress = IPv4Interface | IPv6Interface

GATEWAY_OFFSET = 1
FIRST_POD_OFFSET = 2
_MAX_HOST_OFFSETS = 1 << 24  # a link name has six hex digits for the offset
_USUAL_CLUSTER_PREFIX = {4: 16, 6: 48}
_WIDEST_CLUSTER_PREFIX = {4: 12, 6: 44}
_parse_cidr = lru_cache(maxsize=8)(ip_network)


class PodSubnets(NamedTuple):
    """One subnet for each address family in use, the primary first."""

    networks: tuple[IpNetwork, ...]

    @classmethod
    def from_cidrs(cls, cidrs: Iterable[str]) -> PodSubnets:
        """Parse `cidrs` into subnets."""
        return cls(tuple(map(_parse_cidr, cidrs)))

    def __str__(self) -> str:
        return " and ".join(self.cidrs)

    @property
    def cidrs(self) -> tuple[str, ...]:
        return tuple(map(str, self.networks))

    @property
    def link_prefix(self) -> str:
        return f"veth{self._compute_checksum() & 0xFFFFF:05x}"

    def get_link_name(self, host_offset: int) -> str:
        """Return the host veth's name for `host_offset`. It always has 15 characters."""
        return f"{self.link_prefix}{host_offset:06x}"

    def get_mac_address(self, host_offset: int) -> bytes:
        """Derive the MAC address from `host_offset`, so that neighbour caches stay valid."""
        return b"\x0a" + self._compute_checksum().to_bytes(4)[:2] + host_offset.to_bytes(3)

    def get_addresses(self, host_offset: int) -> list[InterfaceAddress]:
        """Return the address at `host_offset` in each subnet."""
        return [
            (IPv4Interface if network.version == 4 else IPv6Interface)(
                (int(network.network_address) + host_offset, network.prefixlen)
            )
            for network in self.networks
        ]

    def iterate_offsets_after(self, last_offset: int) -> Iterator[int]:
        """Yield each offset once, round-robin after `last_offset`, to delay address reuse."""
        end = min(_MAX_HOST_OFFSETS, *(network.num_addresses - 1 for network in self.networks))
        yield from range(max(last_offset + 1, FIRST_POD_OFFSET), end)
        yield from range(FIRST_POD_OFFSET, min(last_offset + 1, end))

    def _compute_checksum(self) -> int:
        lowest = min(self.networks, key=lambda network: network.version)
        return zlib.crc32(lowest.network_address.packed)


def infer_cluster_cidrs(
    pod_cidrs: Iterable[IpNetwork], node_networks: Sequence[IpNetwork]
) -> list[IpNetwork]:
    """Infer the cluster's CIDRs, which kubelet does not report.

    They are the usual supernets of `pod_cidrs`, narrowed until they exclude `node_networks`.
    """
    cluster_cidrs = []
    for network in pod_cidrs:
        supernet = network.supernet(
            new_prefix=min(network.prefixlen, _USUAL_CLUSTER_PREFIX[network.version])
        )
        lans = [lan for lan in node_networks if lan.version == network.version]
        lans = [lan for lan in lans if not lan.overlaps(network)]
        while any(supernet.overlaps(lan) for lan in lans):
            supernet = network.supernet(new_prefix=supernet.prefixlen + 1)
        cluster_cidrs.append(supernet)
    return cluster_cidrs


def select_peer_cidrs(
    pod_cidrs: Iterable[IpNetwork], routes: Sequence[tuple[IpNetwork, str]]
) -> list[IpNetwork]:
    """Return the destinations in `routes` that are other nodes' pod CIDRs.

    The controller manager allocates consecutive CIDRs of one size, one to a node. So a gateway
    with several such routes is a router, whose networks may have no route back to the pods.
    """
    peer_cidrs = []
    for pod_cidr in pod_cidrs:
        prefix = min(pod_cidr.prefixlen, _WIDEST_CLUSTER_PREFIX[pod_cidr.version])
        supernet = pod_cidr.supernet(new_prefix=prefix)
        candidates = dict.fromkeys(
            (destination, gateway)
            for destination, gateway in routes
            if destination.prefixlen == pod_cidr.prefixlen
            and destination.network_address in supernet
        )
        route_counts = Counter(gateway for _, gateway in candidates)
        peer_cidrs += [cidr for cidr, gateway in candidates if route_counts[gateway] == 1]
    return peer_cidrs
