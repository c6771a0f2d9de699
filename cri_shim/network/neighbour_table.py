"""The size of the kernel's ARP and NDP tables, which all network namespaces share."""

from contextlib import suppress

from cri_shim.linux import netdev

_ENTRIES_PER_POD = 8  # the node's entry for it, and its entries for the gateway and for some peers
_DEFAULT_LIMIT = 1024


def reserve_entries(pod_count: int) -> None:
    """Raise the tables' limits to suit `pod_count` pods. A full table drops packets.

    No limit is lowered. Only the initial network namespace has these sysctls.
    """
    if (entry_count := pod_count * _ENTRIES_PER_POD) <= _DEFAULT_LIMIT:
        return
    hard_limit = 1 << (entry_count - 1).bit_length()
    for family in ("ipv4", "ipv6"):
        for name, limit in (("gc_thresh3", hard_limit), ("gc_thresh2", hard_limit // 2)):
            path = f"{family}/neigh/default/{name}"
            with suppress(OSError):
                if netdev.read_net_sysctl(path) < limit:
                    netdev.write_net_sysctl(path, limit)
