"""The interface of a pod network provider, and selection of the configured one."""

from collections.abc import Collection, Iterable, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import NamedTuple, Protocol

from cri_shim.api import cri_pb2 as cri
from cri_shim.config.settings import Config
from cri_shim.errors import InvalidRequest
from cri_shim.store import Store
lazy from cri_shim.network.bridge.network import BridgeNetwork
lazy from cri_shim.network.cni.network import CniNetwork

type IpNetwork = IPv4Network | IPv6Network

POD_INTERFACE = "eth0"


class AttachResult(NamedTuple):
    """The result of attaching a pod to the network."""

    addresses: list[str]
    """The pod's addresses without prefix lengths, the primary one first."""
    cni_result: bytes
    """A CNI result as JSON, for `crictl inspectp`."""


class NetworkProvider(Protocol):
    """Connects pods to a network. It records how to undo each change before making it."""

    async def start(self, pods: Collection[str]) -> None:
        """Load the records, and start releasing the resources of pods that are not in `pods`."""

    async def close(self) -> None:
        """Stop background work. Attached pods stay attached."""

    @property
    def is_awaiting_pod_cidr(self) -> bool:
        """Whether pods have no address range until kubelet reports one."""

    def get_not_ready_reason(self) -> str | None:
        """Return why no pod can be attached now, or None. Never blocks."""

    async def attach_pod(
        self, pod_id: str, config: cri.PodSandboxConfig, netns: Path
    ) -> AttachResult:
        """Connect the namespace at `netns`, with `lo` up. Create it if none is pinned there.

        After a failure the caller must call `detach_pod`. The caller also unpins the namespace.
        """

    async def detach_pod(self, pod_id: str) -> None:
        """Release what `attach_pod` acquired, even in part or before a reboot. Idempotent."""

    async def set_pod_cidrs(self, cidrs: Sequence[str]) -> Collection[str]:
        """Store the `cidrs` that kubelet reports. Return the pods that they make unreachable."""


def create_network_provider(config: Config, store: Store) -> NetworkProvider:
    """Create the provider that `config.network` names. The other is never imported."""
    if config.network == "bridge":
        return BridgeNetwork(config.bridge, config.root, store)
    return CniNetwork(config.cni_conf_dir, config.cni_bin_dir, config.cni_timeout, store)


def parse_pod_cidrs(cidrs: Iterable[str]) -> list[IpNetwork]:
    """Parse `cidrs`, of at most one network per address family. Raise `InvalidRequest`."""
    try:
        networks = [ip_network(cidr.strip(), strict=False) for cidr in cidrs if cidr.strip()]
    except ValueError as error:
        raise InvalidRequest(f"pod_cidr: {error}") from None
    if len({network.version for network in networks}) < len(networks):
        listed = ",".join(map(str, networks))
        raise InvalidRequest(f"pod_cidr: {listed} has two ranges of one family; expected one")
    return networks
