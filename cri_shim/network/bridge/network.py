"""The built-in network: one Linux bridge, with a veth pair for each pod."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.config.bridge import BridgeConfig, validate_pod_cidrs
from cri_shim.errors import CriError, InvalidRequest, NetworkFailed, NetworkNotReady, StoreFailed
from cri_shim.linux import namespaces, netdev
from cri_shim.linux.filesystem import closing_fd
from cri_shim.network import port_mappings, provider
from cri_shim.network.bridge import bridge_device, nftables, trunk
from cri_shim.network.bridge.firewall import Firewall
from cri_shim.network.bridge.host_ports import check_port_conflicts
from cri_shim.network.bridge.ipam import GATEWAY_OFFSET, PodSubnets
from cri_shim.network.bridge.veth import BridgeDevice
from cri_shim.network.bridge.veth_pool import HostVeth, VethPool
from cri_shim.network.port_mappings import HostPort
from cri_shim.network.provider import POD_INTERFACE, AttachResult
from cri_shim.store import RecordChange, Store
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()
AWAITING_POD_CIDR = "bridge.ranges is empty, and kubelet has not reported the node's pod CIDR yet"
"""A not-ready reason that is normal until the node has joined a cluster."""
_CHECK_INTERVAL_SECONDS = 2.0


class _BridgeAttachment(msgspec.Struct, frozen=True):
    host_veth: HostVeth = msgspec.field(name="port")
    host_ports: Sequence[HostPort] = msgspec.field(name="host_ports")
    netns_path: str = msgspec.field(name="netns", default="")

    @property
    def mappings(self) -> list[nftables.PortMapping]:
        return nftables.build_port_mappings(self.host_ports, self.host_veth.addresses)


class _BridgeNodeRecord(msgspec.Struct, frozen=True):
    reported_cidrs: tuple[str, ...] = msgspec.field(name="reported", default=())
    """The pod CIDRs that kubelet last reported."""
    served_cidrs: tuple[tuple[str, ...], ...] = msgspec.field(name="served", default=())
    """The subnet sets whose gateways may be on the bridge."""


class BridgeNetwork:
    """The `NetworkProvider` that needs no plugin."""

    def __init__(self, config: BridgeConfig, root: Path, store: Store) -> None:
        self._config = config
        self._store = store
        self._table = store.open_table("bridge", _BridgeAttachment)
        self._node_table = store.open_table("bridge-node", _BridgeNodeRecord)
        self._latest_table = store.open_table("bridge-latest", HostVeth)
        self._attachments: dict[str, _BridgeAttachment] = {}
        self._detached_pod_ids: set[str] = set()  # the next commit deletes their records
        self._node_record = _BridgeNodeRecord()
        self._latest_veth: HostVeth | None = None  # allocation continues here after a restart
        self._veth_pool = VethPool(config.spares, trunk.Trunk(root))
        self._firewall = Firewall(config, root)
        self._bridge: BridgeDevice | None = None
        self._not_ready_reason: str | None = "the bridge is not set up yet"
        self._lock = asyncio.Lock()  # guards the bridge's addresses and the rules
        self._maintenance_task: asyncio.Task[None] | None = None

    async def start(self, pods: Collection[str]) -> None:
        self._node_record = (await self._node_table.load_records()).get("", self._node_record)
        self._latest_veth = (await self._latest_table.load_records()).get("")
        for pod_id, attachment in (await self._table.load_records()).items():
            self._veth_pool.reserve_addresses(attachment.host_veth)
            if pod_id in pods and attachment.host_veth.exists():
                self._attachments[pod_id] = attachment
            else:
                self._detached_pod_ids.add(pod_id)
                self._veth_pool.remove_veth(attachment.host_veth)
        await self._delete_detached_records()
        with suppress(NetworkNotReady):
            await self._ensure_ready()
        self._maintenance_task = tasks.start_background_task(self._run_maintenance_loop())

    async def close(self) -> None:
        await tasks.cancel_and_wait(self._maintenance_task)
        await self._delete_detached_records()
        async with self._lock:
            await self._veth_pool.close()
            if self._bridge and not self._veth_pool.is_in_use():
                self._bridge = None
                with suppress(NetworkFailed):
                    await self._firewall.delete_table()

    @property
    def is_awaiting_pod_cidr(self) -> bool:
        return not (self._node_record.reported_cidrs or self._config.ranges)

    def get_not_ready_reason(self) -> str | None:
        return self._not_ready_reason

    async def attach_pod(
        self, pod_id: str, config: cri.PodSandboxConfig, netns: Path
    ) -> AttachResult:
        host_ports = port_mappings.parse_host_ports(config)
        await self._ensure_ready()
        initial_cidrs = self._node_record.reported_cidrs
        with _wrap_os_errors(f"cannot attach pod {pod_id} to the bridge"):
            host_veth = await self._attach_veth(pod_id, netns)
            cidrs = self._node_record.reported_cidrs
            if cidrs != initial_cidrs and not host_veth.is_in_subnets(PodSubnets.from_cidrs(cidrs)):
                raise NetworkNotReady("the node's pod CIDR changed while the pod was attached")
            if host_ports:
                await self._add_host_ports(
                    pod_id, _BridgeAttachment(host_veth, host_ports, str(netns))
                )
        return AttachResult(
            list(host_veth.addresses), _encode_cni_result(self._config.name, host_veth, netns)
        )

    async def detach_pod(self, pod_id: str) -> None:
        if not (attachment := self._attachments.get(pod_id)):
            return
        if attachment.host_ports:
            with _wrap_os_errors(f"cannot close the host ports of pod {pod_id}"):
                await self._remove_host_ports(pod_id, attachment)
        if attachment.host_veth.is_trunk:
            with _wrap_os_errors(f"cannot detach pod {pod_id} from the bridge"):
                await thread_pool.run_in_dedicated_thread(
                    trunk.disconnect_netns, Path(attachment.netns_path)
                )
        if self._attachments.pop(pod_id, None):
            self._detached_pod_ids.add(pod_id)
            self._veth_pool.remove_veth(attachment.host_veth)

    async def set_pod_cidrs(self, cidrs: Sequence[str]) -> Collection[str]:
        subnets = PodSubnets(tuple(provider.parse_pod_cidrs(cidrs)))
        if not subnets.networks:
            return ()
        if subnets.cidrs != self._node_record.reported_cidrs:
            try:
                validate_pod_cidrs(subnets.cidrs)
            except ValueError as error:
                raise InvalidRequest(f"pod_cidr: {error}") from None
            async with self._lock:
                await self._save_node_record(reported_cidrs=subnets.cidrs)
                self._bridge = None
        await self._ensure_ready()
        return [
            pod_id
            for pod_id, attachment in self._attachments.items()
            if not attachment.host_veth.is_in_subnets(subnets)
        ]

    async def _attach_veth(self, pod_id: str, netns: Path) -> HostVeth:
        pinned_path = netns if namespaces.is_pinned(netns) else None
        connected = await self._veth_pool.acquire_veth(pinned_path)
        self._attachments[pod_id] = _BridgeAttachment(connected.veth, (), str(netns))
        self._latest_veth = connected.veth
        # Either order is safe: a link without a record is deleted with its namespace.
        with closing_fd(connected.netns_fd):
            steps = [self._save_attachment(pod_id)]
            if not pinned_path:
                source = f"/proc/self/fd/{connected.netns_fd}"
                steps.append(thread_pool.run_in_thread(namespaces.pin_namespace, source, netns))
            await tasks.gather_all(steps)
        return connected.veth

    async def _save_attachment(self, pod_id: str) -> None:
        """The commit is not durable, since no link survives a power cut."""
        await self._commit_changes(
            self._table.build_change(pod_id, self._attachments[pod_id]),
            self._latest_table.build_change("", self._latest_veth),
        )

    async def _commit_changes(self, *changes: RecordChange) -> None:
        """Also delete detached pods' records, before their addresses appear in other records."""
        detached_pod_ids = list(self._detached_pod_ids)
        await self._store.commit(
            *(self._table.build_change(pod, None) for pod in detached_pod_ids), *changes
        )
        self._detached_pod_ids.difference_update(detached_pod_ids)

    async def _delete_detached_records(self) -> None:
        if self._detached_pod_ids:
            with suppress(StoreFailed):  # the next commit, or the next start, retries
                await self._commit_changes()

    async def _add_host_ports(self, pod_id: str, attachment: _BridgeAttachment) -> None:
        async with self._lock:
            mappings_by_pod = {
                other_id: other.mappings for other_id, other in self._attachments.items()
            }
            check_port_conflicts(attachment.mappings, mappings_by_pod)
            self._attachments[pod_id] = attachment
            await self._save_attachment(pod_id)
            try:
                await self._apply_rules()
            except NetworkFailed:
                # nft changed nothing, and would fail `detach_pod` in the same way.
                self._attachments[pod_id] = msgspec.structs.replace(attachment, host_ports=())
                raise

    async def _remove_host_ports(self, pod_id: str, attachment: _BridgeAttachment) -> None:
        async with self._lock:
            if pod_id in self._attachments:
                await self._apply_rules(excluded_pod_id=pod_id)
                await self._table.delete_record(pod_id)  # or a restart reopens the ports
                self._attachments[pod_id] = msgspec.structs.replace(attachment, host_ports=())

    async def _apply_rules(self, excluded_pod_id: str = "") -> None:
        subnet_sets = map(PodSubnets.from_cidrs, self._node_record.served_cidrs)
        networks = dict.fromkeys(network for subnets in subnet_sets for network in subnets.networks)
        attachments = [
            attachment
            for pod_id, attachment in self._attachments.items()
            if pod_id != excluded_pod_id
        ]
        await self._firewall.apply_rules(
            list(networks),
            [mapping for attachment in attachments for mapping in attachment.mappings],
        )

    async def _ensure_ready(self) -> None:
        """Set the bridge up if necessary. Raise `NetworkNotReady` if that fails."""
        if self._is_set_up():
            return
        async with self._lock:
            if self._is_set_up():
                return
            try:
                with _wrap_os_errors(f"cannot set up the bridge {self._config.name}"):
                    await self._set_up_bridge()
            except CriError as error:
                if str(error) != self._not_ready_reason:
                    log.warning("the network is not ready", cause=str(error))
                self._bridge = None
                self._not_ready_reason = str(error)
                raise NetworkNotReady(self._not_ready_reason) from error
            self._not_ready_reason = None

    def _is_set_up(self) -> bool:
        return (
            self._bridge is not None
            and netdev.get_link_index(self._config.name) == self._bridge.link_index
        )

    async def _set_up_bridge(self) -> None:
        requested = PodSubnets.from_cidrs(self._node_record.reported_cidrs or self._config.ranges)
        if not requested.networks:
            raise NetworkNotReady(AWAITING_POD_CIDR)
        bridge = await thread_pool.run_in_thread(
            bridge_device.ensure_bridge, self._config.name, self._config.mtu, requested
        )
        if bridge.subnets.cidrs not in self._node_record.served_cidrs:
            await self._save_node_record(
                served_cidrs=(*self._node_record.served_cidrs, bridge.subnets.cidrs)
            )
        host_veths = [attachment.host_veth for attachment in self._attachments.values()]
        subnet_sets = [
            bridge.subnets,
            *map(PodSubnets.from_cidrs, {host_veth.cidrs for host_veth in host_veths}),
        ]
        port_indexes = {host_veth.link_index for host_veth in host_veths if host_veth.exists()}
        await thread_pool.run_in_thread(
            bridge_device.configure_gateways, bridge, subnet_sets, port_indexes
        )
        await self._apply_rules()
        latest = self._latest_veth
        last_offset = latest.host_offset if latest and latest.cidrs == bridge.subnets.cidrs else 0
        await self._veth_pool.set_bridge(bridge, last_offset)
        await self._remove_unused_subnets(bridge)
        self._bridge = bridge
        log.info("the bridge is ready", name=self._config.name, ranges=str(bridge.subnets))

    async def _remove_unused_subnets(self, bridge: BridgeDevice) -> None:
        """Stop serving earlier subnets that have no pods, since another node may get them."""
        used = {
            bridge.subnets.cidrs,
            *(attachment.host_veth.cidrs for attachment in self._attachments.values()),
        }
        for cidrs in set(self._node_record.served_cidrs) - used:
            remaining = tuple(other for other in self._node_record.served_cidrs if other != cidrs)
            retained = [PodSubnets.from_cidrs(other) for other in remaining]
            if await thread_pool.run_in_thread(
                bridge_device.remove_gateways,
                bridge.link_index,
                PodSubnets.from_cidrs(cidrs),
                retained,
            ):
                await self._save_node_record(served_cidrs=remaining)
                await self._apply_rules()

    async def _save_node_record(self, **changes: object) -> None:
        changed = msgspec.structs.replace(self._node_record, **changes)
        await self._node_table.put_record("", changed, durable=True)
        self._node_record = changed

    async def _run_maintenance_loop(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
            try:
                await tasks.run_shielded(self._reconcile_bridge())
            except NetworkNotReady:
                pass  # `get_not_ready_reason` reports it
            except (CriError, OSError) as error:
                log.warning("cannot maintain the bridge", error=str(error))

    async def _reconcile_bridge(self) -> None:
        await self._delete_detached_records()
        await self._ensure_ready()
        async with self._lock:
            if self._bridge:
                await self._remove_unused_subnets(self._bridge)
                if await self._firewall.is_table_missing():
                    log.warning("restoring the bridge's rules, which another program deleted")
                    await self._apply_rules()
                elif await self._firewall.have_peers_changed():
                    await self._apply_rules()


@contextmanager
def _wrap_os_errors(description: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NetworkFailed(f"{description}: {error}") from error


def _encode_cni_result(bridge_name: str, host_veth: HostVeth, netns: Path) -> bytes:
    subnets = PodSubnets.from_cidrs(host_veth.cidrs)
    pod_link = {
        "name": POD_INTERFACE,
        "mac": subnets.get_mac_address(host_veth.host_offset).hex(":"),
        "sandbox": str(netns),
    }
    pairs = zip(
        subnets.get_addresses(host_veth.host_offset),
        subnets.get_addresses(GATEWAY_OFFSET),
        strict=True,
    )
    ips = [
        {"interface": 2, "address": str(address), "gateway": str(gateway.ip)}
        for address, gateway in pairs
    ]
    interfaces = [{"name": bridge_name}, {"name": host_veth.name}, pod_link]
    return msgspec.json.encode({"cniVersion": "1.0.0", "interfaces": interfaces, "ips": ips})
