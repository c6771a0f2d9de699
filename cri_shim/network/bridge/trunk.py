"""Connecting more pods than a bridge has ports, through one shared port. All functions block.

The trunk is a veth pair. One end is a bridge port in hairpin mode, and the other is the parent of a
macvlan link in each pod. In VEPA mode a macvlan link sends every frame to the bridge, even one for
its sibling. So netfilter sees each packet once, as it does for a pod with its own port. A second
bridge would instead deliver a Service's replies without reverse NAT.
"""

import os
import socket
import threading
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from pyroute2.netlink import NLM_F_CREATE, NLM_F_EXCL
from pyroute2.netlink.rtnl import RTM_NEWLINK
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from cri_shim.linux import namespaces, netdev
from cri_shim.network.bridge import netlink, veth
from cri_shim.network.bridge.netlink import build_attributes, encode_request
from cri_shim.network.bridge.veth import BridgeDevice
from cri_shim.network.provider import POD_INTERFACE

_IFF_NOARP = 0x80
_MAX_VETH_MTU = 65535  # so that no macvlan link's MTU exceeds its parent's


class Trunk:
    """The trunk of the daemon with the directory `root`. It is created on first use."""

    def __init__(self, root: Path) -> None:
        checksum = zlib.crc32(bytes(root))
        self.port_name = f"vetht{checksum:08x}"
        self._parent_name = f"vethp{checksum:08x}"
        self._lock = threading.Lock()
        self._configured_indexes: tuple[int, int | None] | None = None

    def connect_netns(
        self, bridge: BridgeDevice, host_offset: int, netns_path: Path | None
    ) -> tuple[int, int]:
        """Connect the namespace at `netns_path`, or a new one, to `bridge` at `host_offset`.

        Return the namespace's descriptor and the port's index. Raise `OSError` with EADDRINUSE if
        a sibling has `host_offset`. Call through `run_in_dedicated_thread`.
        """
        self._ensure_links(bridge)
        port_index = socket.if_nametoindex(self.port_name)
        with ExitStack() as rollback:
            netns_fd = os.open(netns_path, os.O_RDONLY) if netns_path else veth.create_netns()
            rollback.callback(os.close, netns_fd)
            request = encode_request(
                ifinfmsg,
                RTM_NEWLINK,
                NLM_F_CREATE | NLM_F_EXCL,
                IFLA_IFNAME=POD_INTERFACE,
                IFLA_LINK=socket.if_nametoindex(self._parent_name),
                IFLA_NET_NS_FD=netns_fd,
                IFLA_ADDRESS=bridge.subnets.get_mac_address(host_offset).hex(":"),
                IFLA_MTU=bridge.mtu,
                IFLA_LINKINFO=build_attributes(
                    IFLA_INFO_KIND="macvlan",
                    IFLA_INFO_DATA=build_attributes(IFLA_MACVLAN_MODE="vepa"),
                ),
            )
            netlink.send_requests(request)
            with namespaces.restore_netns_on_exit(), ExitStack() as link_rollback:
                os.setns(netns_fd)
                link_rollback.callback(veth.delete_link, socket.if_nametoindex(POD_INTERFACE))
                veth.configure_pod_interface(bridge.subnets, host_offset)
                link_rollback.pop_all()
            rollback.pop_all()
        return netns_fd, port_index

    def delete_links(self) -> None:
        """Delete the trunk, if it exists, and with it every macvlan link."""
        if port_index := netdev.get_link_index(self.port_name):
            veth.delete_link(port_index)

    def _ensure_links(self, bridge: BridgeDevice) -> None:
        """Each step is idempotent, since a daemon may have been killed between two of them."""
        with self._lock:
            port_index = netdev.get_link_index(self.port_name)
            if self._configured_indexes == (bridge.link_index, port_index):
                return
            with netlink.open_iproute() as iproute:
                if not port_index:
                    peer = {"ifname": self._parent_name, "mtu": _MAX_VETH_MTU}
                    iproute.link(
                        "add", ifname=self.port_name, kind="veth", mtu=_MAX_VETH_MTU, peer=peer
                    )
                    port_index = socket.if_nametoindex(self.port_name)
                # The node must accept no packet on the parent, which has no address.
                netdev.write_net_sysctl(f"ipv4/conf/{self._parent_name}/rp_filter", 1)
                for name in (self.port_name, self._parent_name):
                    with suppress(FileNotFoundError):
                        netdev.write_net_sysctl(f"ipv6/conf/{name}/disable_ipv6", 1)
                iproute.link("set", index=port_index, master=bridge.link_index)
            flags = netdev.IFF_UP | _IFF_NOARP
            parent_index = socket.if_nametoindex(self._parent_name)
            netlink.send_requests(
                encode_request(ifinfmsg, RTM_NEWLINK, index=parent_index, flags=flags, change=flags)
            )
            veth.enable_port(port_index)
            self._configured_indexes = bridge.link_index, port_index


def disconnect_netns(netns_path: Path) -> None:
    """Set the macvlan link in `netns_path` down, if it exists, which frees its addresses.

    A deletion would wait for RCU. Call through `run_in_dedicated_thread`.
    """
    if namespaces.is_pinned(netns_path):
        namespaces.enter_namespace(netns_path)
        if link_index := netdev.get_link_index(POD_INTERFACE):
            netlink.send_requests(
                encode_request(ifinfmsg, RTM_NEWLINK, index=link_index, change=netdev.IFF_UP)
            )
