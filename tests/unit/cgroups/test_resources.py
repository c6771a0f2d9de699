import pytest

from cri_shim.cgroups import hierarchy, resources, unit_properties
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.resources import Resources
from cri_shim.errors import InvalidRequest
from cri_shim.oci import spec_resources
from cri_shim.oci.spec import LinuxResources, MemoryLimits

V2 = CgroupManager(is_unified=True, is_systemd=False)
vars(V2)["controllers"] = frozenset({"cpu", "memory", "pids"})


def test_shares_are_converted_to_weight():
    assert [resources.convert_shares_to_weight(shares) for shares in (2, 102, 1024, 262144)] == [
        1,
        17,
        100,
        10000,
    ]


def test_limits_are_converted_to_v2_files():
    limits = Resources(cpu_quota=-1, memory_limit_in_bytes=100, memory_swap_limit_in_bytes=130)
    expected = {"cpu.max": "max 100000", "memory.max": "100", "memory.swap.max": "30"}
    assert resources.build_cgroup_files(limits, V2) == expected
    limits.unified["memory.swap.max"] = "7"
    assert resources.build_cgroup_files(limits, V2) == expected | {"memory.swap.max": "7"}


def test_swap_is_omitted_without_swap_accounting(monkeypatch, tmp_path):
    monkeypatch.setattr(hierarchy, "CGROUP_ROOT", tmp_path)
    limits = Resources(memory_limit_in_bytes=100, memory_swap_limit_in_bytes=130)
    (tmp_path / "pods").mkdir()
    (tmp_path / "pods/memory.max").touch()
    assert spec_resources.build_linux_resources(limits, V2) == LinuxResources(
        memory=MemoryLimits(100)
    )
    (tmp_path / "pods/memory.swap.max").touch()
    assert spec_resources.build_linux_resources(limits, V2) == LinuxResources(
        memory=MemoryLimits(100, 130)
    )


def test_merge_preserves_unset_fields():
    pages = [{"page_size": "2MB", "limit": 2}, {"page_size": "1GB", "limit": 1}]
    unchanged = {"cpu_shares": 5, "oom_score_adj": 9}
    current = Resources(**unchanged, hugepage_limits=pages, unified={"pids.max": "1"})
    change = Resources(cpu_quota=2000, oom_score_adj=1, hugepage_limits=[{"page_size": "2MB"}])
    assert resources.merge_resources(current, change, V2) == Resources(
        **unchanged,
        cpu_quota=2000,
        hugepage_limits=[{"page_size": "2MB"}, pages[1]],
        unified={"pids.max": "1"},
    )


@pytest.mark.parametrize(("swap", "expected"), [(0, 0), (100, 200), (300, 300), (-1, -1)])
def test_memory_resize_does_not_enable_swap(swap, expected):
    current = Resources(memory_limit_in_bytes=100, memory_swap_limit_in_bytes=swap)
    merged = resources.merge_resources(current, Resources(memory_limit_in_bytes=200), V2)
    assert merged.memory_swap_limit_in_bytes == expected


def test_typed_update_overrides_an_earlier_unified_key():
    current = Resources(unified={"memory.max": "100", "memory.swap.max": "5"})
    merged = resources.merge_resources(current, Resources(memory_limit_in_bytes=200), V2)
    assert resources.build_cgroup_files(merged, V2) == {"memory.max": "200", "memory.swap.max": "5"}


@pytest.mark.parametrize(
    "key", ["cgroup.procs", "memory.reclaim", "memory.max/../x", "memory.max\n", "io.max", ""]
)
def test_unified_key_must_be_a_setting_of_an_enabled_controller(key):
    with pytest.raises(InvalidRequest, match="unified"):
        resources.validate_resources(Resources(unified={key: "1"}), V2)


def test_byte_sizes_are_parsed_like_the_kernel():
    texts = ("4096", "64M\n", "0x10k", "010", "max")
    assert [resources.parse_bytes(text) for text in texts] == [4096, 64 << 20, 16384, 8, None]


def test_files_are_converted_to_unit_properties():
    files = {"cpu.max": "25500 100000", "memory.max": "max", "cpuset.cpus": "0,8-9", "io.max": "x"}
    assert unit_properties.build_unit_properties(files) == {
        "CPUQuotaPerSecUSec": ("t", 260_000),
        "CPUQuotaPeriodUSec": ("t", 100_000),
        "MemoryMax": ("t", 2**64 - 1),
        "AllowedCPUs": ("ay", b"\x01\x03"),
    }
