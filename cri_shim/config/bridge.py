"""The `[bridge]` section."""

from collections.abc import Sequence
from ipaddress import ip_network
from typing import Annotated

from msgspec import Meta

from cri_shim.config.sections import ConfigSection


class BridgeConfig(ConfigSection, frozen=True):
    """The settings of the built-in bridge network."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,14}\Z")] = "cri0"
    """The name of the built-in bridge's link."""
    ranges: tuple[str, ...] = ("10.87.0.0/16", "fd87:c215:41b0::/64")
    """Pod addresses until kubelet reports the node's own: one CIDR per family, the primary first.

    Empty means that pods wait for kubelet's.
    """
    cluster_ranges: tuple[str, ...] = ()
    """Destinations that see a pod's own address. Empty means the /16 and /48 around the node's,
    and the routes to other nodes' pod CIDRs."""
    masquerade: bool = True
    """Whether traffic to other destinations leaves with the node's address."""
    mtu: Annotated[int, Meta(ge=0, le=65535)] = 0
    """The MTU of pods' links. 0 means that of the link with the node's default route."""
    spares: Annotated[int, Meta(ge=0, le=64)] = 4
    """How many network namespaces are created and attached in advance for new pods."""

    def __post_init__(self) -> None:
        if self.ranges:
            validate_pod_cidrs(self.ranges)
        min_mtu = 1280 if any(":" in cidr for cidr in self.ranges) else 68
        if 0 < self.mtu < min_mtu:
            raise ValueError(f"mtu must be at least {min_mtu} for these ranges, not {self.mtu}")
        for cidr in self.cluster_ranges:
            ip_network(cidr)


def validate_pod_cidrs(cidrs: Sequence[str]) -> None:
    """Raise `ValueError` unless the bridge can allocate pod addresses from `cidrs`."""
    networks = [ip_network(cidr) for cidr in cidrs]
    if len({network.version for network in networks}) < len(networks):
        raise ValueError(
            f"ranges must hold an IPv4 range, an IPv6 range, or one of each, not {list(cidrs)}"
        )
    for network in networks:
        first = network.network_address
        if first.is_unspecified or first.is_loopback or first.is_multicast or "%" in str(first):
            raise ValueError(f"the range {network} does not consist of ordinary addresses")
        if network.num_addresses < 4:
            raise ValueError(f"the range {network} has no room for a gateway and a pod")
