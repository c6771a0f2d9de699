"""Allocating and deleting veth pairs, with spare network namespaces created in advance."""

import asyncio
import errno
import os
from collections import Counter, deque
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import msgspec

from cri_shim.errors import CriError, NetworkFailed, ResourceExhausted
from cri_shim.linux import netdev
from cri_shim.network import neighbour_table
from cri_shim.network.bridge import veth
from cri_shim.network.bridge.ipam import PodSubnets
from cri_shim.network.bridge.trunk import Trunk
from cri_shim.network.bridge.veth import BridgeDevice
from cri_shim.util import tasks, thread_pool

# A spare that is created at once would compete with this pod's start for the GIL.
# After this delay the daemon is only waiting for the OCI runtime, or the pod has started.
_REFILL_DELAY_SECONDS = 0.024
# Further pods share the trunk. A bridge has 1,023 ports, and a broadcast to more than 1,000
# (net.core.netdev_max_backlog) is dropped for some.
MAX_DEDICATED_PORTS = 960
_BRIDGE_FULL_MESSAGE = "the bridge is full: all of its 1,023 ports are in use"


class HostVeth(msgspec.Struct, frozen=True):
    """The node's end of a pod's veth pair, or with `is_trunk` the port that the pod shares."""

    name: str = msgspec.field(name="name")
    link_index: int = msgspec.field(name="index")
    host_offset: int = msgspec.field(name="slot")
    cidrs: tuple[str, ...] = msgspec.field(name="ranges")
    addresses: tuple[str, ...] = msgspec.field(name="addresses")
    is_trunk: bool = msgspec.field(name="trunk", default=False)

    def exists(self) -> bool:
        """Check both name and index, since after a reboot either may be another link's."""
        return netdev.get_link_index(self.name) == self.link_index

    def is_in_subnets(self, subnets: PodSubnets) -> bool:
        """Return whether any of the addresses is in `subnets`."""
        return any(
            ip_address(address) in network
            for address in self.addresses
            for network in subnets.networks
        )


class ConnectedNetns(NamedTuple):
    """A namespace and its veth. Until it is pinned, the kernel frees both if the daemon dies."""

    netns_fd: int
    veth: HostVeth


class VethPool:
    """Allocates pod addresses, and keeps `spare_count` connected namespaces ready.

    Beyond `MAX_DEDICATED_PORTS`, namespaces are connected through `trunk`.
    """

    def __init__(self, spare_count: int, trunk: Trunk) -> None:
        self._trunk = trunk
        self._link_counts: Counter[bool] = Counter()  # by `HostVeth.is_trunk`
        self._spare_count = spare_count
        self._bridge: BridgeDevice | None = None
        self._last_offset = 0
        self._allocated_addresses: set[str] = set()  # subnet sets may overlap
        self._spares: deque[asyncio.Task[ConnectedNetns | None]] = deque()
        self._removals: set[asyncio.Task[None]] = set()
        self._removal_pool = thread_pool.ThreadPool("link-removal", 1)

    def reserve_addresses(self, host_veth: HostVeth) -> None:
        """Mark the addresses of the stored `host_veth` as allocated."""
        self._allocated_addresses.update(host_veth.addresses)
        self._link_counts[host_veth.is_trunk] += 1

    async def set_bridge(self, bridge: BridgeDevice, last_offset: int) -> None:
        """Attach new veths to `bridge`, and continue allocating after `last_offset`."""
        if bridge != self._bridge:
            outdated = self._spares
            self._spares = deque()
            self._bridge = bridge
            self._last_offset = last_offset
            await self._discard_spares(outdated)
            self._replenish_spares()

    async def close(self) -> None:
        self._spare_count = 0
        await self._discard_spares(self._spares)
        # Until the bridge is set, the stored links may not be counted, as after a failed start.
        if self._bridge and not self._link_counts[True]:
            await self._removal_pool.run_job(self._trunk.delete_links)

    def is_in_use(self) -> bool:
        """Return whether any address is allocated."""
        return bool(self._allocated_addresses)

    async def acquire_veth(self, netns_path: Path | None) -> ConnectedNetns:
        """Connect the namespace at `netns_path`, or a new one. The caller closes `netns_fd`."""
        try:
            while True:
                if not netns_path and (spare := await self._take_spare()):
                    return spare
                had_removals = bool(self._removals)  # one may finish during the attempt
                try:
                    return await self._connect_netns(netns_path)
                except ResourceExhausted:
                    if not (self._spares or self._removals or had_removals):
                        raise
                await self._discard_spares(self._spares)
        finally:
            asyncio.get_running_loop().call_later(_REFILL_DELAY_SECONDS, self._replenish_spares)

    def remove_veth(self, host_veth: HostVeth) -> asyncio.Task[None]:
        """Delete `host_veth` in the background, and only then free its addresses."""
        removal = tasks.start_background_task(self._delete_veth(host_veth))
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)
        return removal

    async def _delete_veth(self, host_veth: HostVeth) -> None:
        def delete_if_present() -> None:
            # In a drain, the kernel removes links in batches along with their namespaces, so
            # most are gone before this runs.
            if not host_veth.is_trunk and host_veth.exists():
                veth.delete_link(host_veth.link_index)

        try:
            await self._removal_pool.run_job(delete_if_present)
        finally:
            self._allocated_addresses.difference_update(host_veth.addresses)
            self._link_counts[host_veth.is_trunk] -= 1

    def _replenish_spares(self) -> None:
        while len(self._spares) < self._spare_count:
            self._spares.append(tasks.start_background_task(self._create_spare()))

    async def _create_spare(self) -> ConnectedNetns | None:
        with suppress(CriError):  # a pod that finds no spare retries, and gets the error
            return await self._connect_netns(None)
        return None

    async def _take_spare(self) -> ConnectedNetns | None:
        while self._spares:
            if spare := await self._spares.popleft():
                if spare.veth.exists():
                    return spare
                self._release_spare(spare)
        return None

    async def _discard_spares(
        self, spare_tasks: deque[asyncio.Task[ConnectedNetns | None]]
    ) -> None:
        """Release `spare_tasks`, and wait until every pending removal has freed its addresses."""
        while spare_tasks:
            if spare := await spare_tasks.popleft():
                self._release_spare(spare)
        if self._removals:
            await asyncio.wait(self._removals)

    def _release_spare(self, spare: ConnectedNetns) -> None:
        os.close(spare.netns_fd)
        self.remove_veth(spare.veth)

    async def _connect_netns(self, netns_path: Path | None) -> ConnectedNetns:
        assert self._bridge
        bridge = self._bridge
        busy_offsets: set[int] = set()
        while True:
            host_offset, addresses = self._allocate_addresses(bridge.subnets, busy_offsets)
            busy_offsets.add(host_offset)
            is_trunk = self._link_counts[False] >= MAX_DEDICATED_PORTS
            name = self._trunk.port_name if is_trunk else bridge.subnets.get_link_name(host_offset)
            connect = self._trunk.connect_netns if is_trunk else veth.connect_netns
            self._link_counts[is_trunk] += 1
            neighbour_table.reserve_entries(self._link_counts.total())
            try:
                netns_fd, link_index = await thread_pool.run_in_dedicated_thread(
                    partial(connect, bridge, host_offset, netns_path)
                )
            except OSError as error:
                self._allocated_addresses.difference_update(addresses)
                self._link_counts[is_trunk] -= 1
                if is_trunk and error.errno == errno.EADDRINUSE:
                    continue  # the kernel has not yet freed a namespace with this MAC address
                if not is_trunk and error.errno == errno.EEXIST and netdev.get_link_index(name):
                    continue  # another daemon created the link first
                if error.errno == errno.EXFULL:
                    raise ResourceExhausted(_BRIDGE_FULL_MESSAGE) from error
                raise NetworkFailed(
                    f"cannot connect {addresses[0]} to the bridge: {error}"
                ) from error
            cidrs = bridge.subnets.cidrs
            return ConnectedNetns(
                netns_fd, HostVeth(name, link_index, host_offset, cidrs, addresses, is_trunk)
            )

    def _allocate_addresses(
        self, subnets: PodSubnets, busy_offsets: set[int]
    ) -> tuple[int, tuple[str, ...]]:
        for host_offset in subnets.iterate_offsets_after(self._last_offset):
            if host_offset in busy_offsets:
                continue
            addresses = tuple(str(address.ip) for address in subnets.get_addresses(host_offset))
            if self._allocated_addresses.isdisjoint(addresses) and not netdev.get_link_index(
                subnets.get_link_name(host_offset)
            ):
                self._allocated_addresses.update(addresses)
                self._last_offset = host_offset
                return host_offset, addresses
        raise ResourceExhausted(f"no address is free in the pod range {subnets}")
