"""Applying the bridge's nftables rules."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import structlog
from pyroute2.nftables.main import NFTables

from cri_shim.config.bridge import BridgeConfig
from cri_shim.errors import NetworkFailed
from cri_shim.linux import netdev, process
from cri_shim.network.bridge import bridge_device, conntrack, netlink, nftables
from cri_shim.network.bridge.ipam import PodSubnets, infer_cluster_cidrs, select_peer_cidrs
from cri_shim.network.bridge.nftables import PortMapping
from cri_shim.network.provider import IpNetwork
from cri_shim.util import thread_pool

log = structlog.get_logger()
_NFPROTO_INET = 1


class Firewall:
    """One nftables table. It is always replaced whole, so its previous content never matters."""

    def __init__(self, config: BridgeConfig, root: Path) -> None:
        self._config = config
        # Daemons with different roots get different tables.
        self._table_name = f"cri_shim_{zlib.crc32(bytes(root)):08x}"
        self._applied_mappings: set[PortMapping] = set()
        self._pod_cidrs: Sequence[IpNetwork] = ()
        self._peer_cidrs: Sequence[IpNetwork] = ()

    async def apply_rules(
        self, pod_cidrs: Sequence[IpNetwork], mappings: Sequence[PortMapping]
    ) -> None:
        """Replace the table with masquerading for `pod_cidrs` and NAT for `mappings`."""
        peer_cidrs = await self._find_peer_cidrs(pod_cidrs)
        exempt_cidrs = None
        if self._config.masquerade:
            exempt_cidrs = [*await self._find_cluster_cidrs(pod_cidrs), *peer_cidrs]
        # route_localnet is enabled only while the rules that guard it exist.
        if not mappings:
            await self._set_route_localnet(enabled=False)
        await _run_nft(
            nftables.render_ruleset(
                self._table_name, self._config.name, pod_cidrs, exempt_cidrs, mappings
            )
        )
        self._pod_cidrs = pod_cidrs
        self._peer_cidrs = peer_cidrs
        if mappings:
            await self._set_route_localnet(enabled=True)
        changed = self._applied_mappings.symmetric_difference(mappings)
        self._applied_mappings = set(mappings)
        if udp_mappings := [mapping for mapping in changed if mapping.port.protocol == "udp"]:
            try:
                await thread_pool.run_in_thread(_flush_flows, udp_mappings)
            except OSError as error:
                log.warning("old UDP flows may miss a host port's new pod", error=str(error))

    async def is_table_missing(self) -> bool:
        """Whether the table was deleted, as by the `flush ruleset` of a firewall reload."""
        return self._table_name not in await thread_pool.run_in_thread(_list_table_names)

    async def have_peers_changed(self) -> bool:
        """Whether a route to another node's pods was added or deleted since `apply_rules`."""
        return await self._find_peer_cidrs(self._pod_cidrs) != self._peer_cidrs

    async def delete_table(self) -> None:
        """Delete the nftables table, with all of its rules."""
        await _run_nft(nftables.render_table_deletion(self._table_name))

    async def _find_peer_cidrs(self, pod_cidrs: Sequence[IpNetwork]) -> Sequence[IpNetwork]:
        if self._config.cluster_ranges or not self._config.masquerade:
            return []
        return await thread_pool.run_in_thread(
            lambda: select_peer_cidrs(pod_cidrs, bridge_device.list_gateway_routes())
        )

    async def _find_cluster_cidrs(self, pod_cidrs: Sequence[IpNetwork]) -> Sequence[IpNetwork]:
        if self._config.cluster_ranges:
            return PodSubnets.from_cidrs(self._config.cluster_ranges).networks
        bridge_index = netdev.get_link_index(self._config.name) or 0
        addresses = await thread_pool.run_in_thread(bridge_device.list_host_addresses, bridge_index)
        return infer_cluster_cidrs(pod_cidrs, [address.network for address in addresses])

    async def _set_route_localnet(self, *, enabled: bool) -> None:
        await thread_pool.run_in_thread(
            netdev.write_net_sysctl, f"ipv4/conf/{self._config.name}/route_localnet", enabled
        )


def _list_table_names() -> list[str]:
    with netlink.translate_errors(), NFTables(nfgen_family=_NFPROTO_INET) as connection:
        return [table.get_attr("NFTA_TABLE_NAME") for table in connection.get_tables()]


def _flush_flows(mappings: Iterable[PortMapping]) -> None:
    node_addresses = {str(address.ip) for address in bridge_device.list_host_addresses()}
    destinations: defaultdict[int, set[tuple[str, int]]] = defaultdict(set)
    for mapping in mappings:
        hosts = {mapping.host_address} if mapping.host_address else node_addresses
        destinations[mapping.ip_version].update((host, mapping.port.host_port) for host in hosts)
    for ip_version, pairs in destinations.items():
        conntrack.flush_udp_flows(ip_version, pairs)


async def _run_nft(script: str) -> None:
    try:
        result = await process.run_process(["nft", "-f", "-"], stdin=script.encode())
    except OSError as error:
        raise NetworkFailed(f"cannot run nft, of the package nftables: {error}") from error
    if result.exit_code:
        raise NetworkFailed(f"nft rejected the bridge's rules: {result.error_message}")
