"""Rendering the bridge's nftables table as an nft script."""

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_address
from typing import NamedTuple

from cri_shim.network.port_mappings import HostPort
from cri_shim.network.provider import IpNetwork

_IP_KEYWORDS = {4: "ip", 6: "ip6"}
_LOOPBACK = "127.0.0.0/8"
_LINK_SCOPE_CIDRS = {4: ["224.0.0.0/4", "255.255.255.255"], 6: ["ff00::/8", "fe80::/10"]}


class PortMapping(NamedTuple):
    """A host port in one address family."""

    port: HostPort
    pod_address: str

    @property
    def ip_version(self) -> int:
        return 6 if ":" in self.pod_address else 4

    @property
    def host_address(self) -> str | None:
        """The node address that is mapped, or None for all of them."""
        return None if self.port.host_ip in ("", "0.0.0.0", "::") else self.port.host_ip

    def conflicts_with(self, other: PortMapping) -> bool:
        """Return whether `other` claims the same host port, protocol and address."""
        return (
            self.port.host_port == other.port.host_port
            and (self.ip_version, self.port.protocol) == (other.ip_version, other.port.protocol)
            and len({self.host_address, other.host_address} - {None}) < 2
        )


def build_port_mappings(
    ports: Iterable[HostPort], pod_addresses: Sequence[str]
) -> list[PortMapping]:
    """Pair `ports` with `pod_addresses`. As under CNI, a family that the pod lacks is skipped."""
    return [
        PortMapping(port, address)
        for port in ports
        for address in pod_addresses
        if not port.host_ip or ip_address(port.host_ip).version == ip_address(address).version
    ]


def render_table_deletion(table_name: str) -> str:
    """Render a deletion of `table_name`. It adds the table first, so it cannot fail."""
    return f"add table inet {table_name}\ndelete table inet {table_name}\n"


def render_ruleset(
    table_name: str,
    bridge_name: str,
    pod_cidrs: Sequence[IpNetwork],
    exempt_cidrs: Sequence[IpNetwork] | None,
    mappings: Sequence[PortMapping],
) -> str:
    """Render one transaction that replaces the table. `exempt_cidrs=None` disables masquerade."""
    chains = _build_host_port_chains(bridge_name, pod_cidrs, mappings) if mappings else {}
    if exempt_cidrs is not None:
        chains["masquerade_outbound"] = [
            _render_nat_hook("postrouting", 100),
            *_render_masquerade_rules(pod_cidrs, exempt_cidrs),
        ]
    body = "".join(
        f"chain {name} {{\n" + "\n".join(rules) + "\n}\n" for name, rules in chains.items()
    )
    return f"{render_table_deletion(table_name)}table inet {table_name} {{\n{body}}}\n"


def _build_host_port_chains(
    bridge_name: str, pod_cidrs: Sequence[IpNetwork], mappings: Sequence[PortMapping]
) -> dict[str, list[str]]:
    local_jump = "fib daddr type local jump host_ports"
    return {
        "host_ports": [_render_dnat_rule(mapping) for mapping in mappings],
        # A neighbour can address a packet to 127.0.0.1, and must not reach a loopback-only port.
        "host_ports_prerouting": [
            _render_nat_hook("prerouting", -100),
            f"ip daddr {_LOOPBACK} return",
            local_jump,
        ],
        # Linux cannot route ::1 to a pod. Clients of localhost then fall back to 127.0.0.1.
        "host_ports_output": [_render_nat_hook("output", -100), "ip6 daddr ::1 return", local_jump],
        # Replies to the node's loopback, or to a pod on this bridge, must come back through NAT.
        "hairpin": [_render_snat_rule(mapping) for mapping in mappings],
        "host_ports_postrouting": [
            _render_nat_hook("postrouting", 100),
            f"ct status dnat ip saddr {_LOOPBACK} jump hairpin",
            *(
                f"ct status dnat {_IP_KEYWORDS[cidr.version]} saddr {cidr} jump hairpin"
                for cidr in pod_cidrs
            ),
        ],
        # Host ports on 127.0.0.1 need route_localnet, which alone would open the node's loopback
        # services to pods. Genuine replies still have the gateway's address at this priority.
        "guard_loopback": [
            "type filter hook prerouting priority -300;",
            f'iifname "{bridge_name}" ip daddr {_LOOPBACK} drop',
            f'iifname "{bridge_name}" ip saddr {_LOOPBACK} drop',
        ],
    }


def _render_nat_hook(hook: str, priority: int) -> str:
    return f"type nat hook {hook} priority {priority};"


def _render_dnat_rule(mapping: PortMapping) -> str:
    port = mapping.port
    ip = _IP_KEYWORDS[mapping.ip_version]
    address_match = f"meta nfproto ipv{mapping.ip_version}"
    if mapping.host_address:
        address_match = f"{ip} daddr {mapping.host_address}"
    target = mapping.pod_address if mapping.ip_version == 4 else f"[{mapping.pod_address}]"
    packet_match = f"{address_match} {port.protocol} dport {port.host_port}"
    return f"{packet_match} dnat {ip} to {target}:{port.container_port}"


def _render_snat_rule(mapping: PortMapping) -> str:
    port = mapping.port
    return (
        f"{_IP_KEYWORDS[mapping.ip_version]} daddr {mapping.pod_address} {port.protocol} dport "
        f"{port.container_port} ct original proto-dst {port.host_port} masquerade"
    )


def _render_masquerade_rules(
    pod_cidrs: Sequence[IpNetwork], exempt_cidrs: Sequence[IpNetwork]
) -> Iterator[str]:
    for version, destinations in _LINK_SCOPE_CIDRS.items():
        yield from (f"{_IP_KEYWORDS[version]} daddr {cidr} return" for cidr in destinations)
    for cidr in dict.fromkeys([*pod_cidrs, *exempt_cidrs]):
        yield f"{_IP_KEYWORDS[cidr.version]} daddr {cidr} return"
    for cidr in pod_cidrs:
        yield f"{_IP_KEYWORDS[cidr.version]} saddr {cidr} masquerade"
