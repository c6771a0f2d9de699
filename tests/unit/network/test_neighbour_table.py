"""The limits of the kernel's neighbour tables."""

import pytest

from cri_shim.linux import netdev
from cri_shim.network import neighbour_table


@pytest.mark.parametrize(
    ("pod_count", "initial", "expected"),
    [
        (110, (512, 1024), (512, 1024)),
        (2500, (512, 1024), (16384, 32768)),
        (2500, (512, 100_000), (16384, 100_000)),
    ],
)
def test_limits_are_raised_for_many_pods_and_never_lowered(
    monkeypatch, pod_count, initial, expected
):
    def build_sysctls(limits):
        return {
            f"{family}/neigh/default/{name}": limit
            for family in ("ipv4", "ipv6")
            for name, limit in zip(("gc_thresh2", "gc_thresh3"), limits, strict=True)
        }

    sysctls = build_sysctls(initial)
    monkeypatch.setattr(netdev, "read_net_sysctl", sysctls.__getitem__)
    monkeypatch.setattr(netdev, "write_net_sysctl", sysctls.__setitem__)
    neighbour_table.reserve_entries(pod_count)
    assert sysctls == build_sysctls(expected)
