"""The counters of a pod's network interfaces."""

import errno
from typing import NamedTuple

from cri_shim.cgroups.stats import read_file
from cri_shim.linux import namespaces

DEFAULT_INTERFACE = "eth0"
# The kernel creates these in every namespace if their modules are loaded. Unused ones are omitted.
_FALLBACK_TUNNELS = frozenset(
    ("tunl0", "sit0", "ip6tnl0", "gre0", "gretap0", "erspan0", "ip6gre0", "ip_vti0", "ip6_vti0")
)


class TrafficCounters(NamedTuple):
    """An interface's counters for one direction."""

    byte_count: int
    packet_count: int
    error_count: int
    drop_count: int


class InterfaceStats(NamedTuple):
    """One row of /proc/net/dev."""

    name: str
    received: TrafficCounters
    transmitted: TrafficCounters


def read_interface_stats(netns_path: str) -> list[InterfaceStats]:
    """Read the counters in `netns_path`, or none if it is gone. The thread stays in it."""
    try:
        namespaces.enter_namespace(netns_path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EINVAL):  # EINVAL: unmounted, not yet deleted
            raise
        return []
    return parse_net_dev(read_file("/proc/thread-self/net/dev"))


def parse_net_dev(table: bytes) -> list[InterfaceStats]:
    """Parse the /proc/net/dev `table`, with the default interface first."""
    interfaces = []
    for line in table.splitlines()[2:]:
        label, _, columns = line.rpartition(b":")
        name = label.lstrip().decode(errors="replace")
        if name != "lo" and (name not in _FALLBACK_TUNNELS or columns.strip(b" 0")):
            counts = columns.split()
            received = TrafficCounters._make(map(int, counts[:4]))
            transmitted = TrafficCounters._make(map(int, counts[8:12]))
            interfaces.append(InterfaceStats(name, received, transmitted))
    return sorted(interfaces, key=lambda interface: interface.name != DEFAULT_INTERFACE)
