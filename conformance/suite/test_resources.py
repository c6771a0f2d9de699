"""Each limit is read back from the kernel's files, as the container sees them."""

import os
from pathlib import Path

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from testing import node as test_node
from testing.assertions import assert_rpc_error

MIB = 1 << 20
IS_CGROUP_V2 = test_node.is_cgroup_v2()
CPUS = sorted(os.sched_getaffinity(0))
HAS_HUGE_PAGES = Path("/sys/kernel/mm/hugepages/hugepages-2048kB").exists() and (
    "hugetlb" in Path("/sys/fs/cgroup/cgroup.controllers").read_text()
    if IS_CGROUP_V2
    else Path("/sys/fs/cgroup/hugetlb").exists()
)
LIMITS = {
    "cpu_shares": 1024,
    "cpu_quota": 50_000,
    "cpu_period": 100_000,
    "memory_limit_in_bytes": 64 * MIB,
}
needs_v2 = pytest.mark.skipif(not IS_CGROUP_V2, reason="this node has cgroup v1")


def build_resource_config(**resources):
    return {"linux": {"resources": resources}}


def read_cgroup_files(cri, container, *files):
    paths = [name if IS_CGROUP_V2 else f"{name.partition('.')[0]}/{name}" for name in files]
    return cri.exec_shell(container, f"cd /sys/fs/cgroup && cat {' '.join(paths)}").splitlines()


def read_cgroup_limits(cri, container):
    """Return the CPU shares or weight, quota and period, and the memory limit of `container`."""
    if IS_CGROUP_V2:
        lines = read_cgroup_files(cri, container, "cpu.weight", "cpu.max", "memory.max")
    else:
        cpu = ("cpu.shares", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        lines = read_cgroup_files(cri, container, *cpu, "memory.limit_in_bytes")
    return [-1 if word == "max" else int(word) for word in " ".join(lines).split()]


def read_swap_limit(cri, container):
    if IS_CGROUP_V2:
        return int(read_cgroup_files(cri, container, "memory.swap.max")[0])
    memory_and_swap, memory = read_cgroup_files(
        cri, container, "memory.memsw.limit_in_bytes", "memory.limit_in_bytes"
    )
    return int(memory_and_swap) - int(memory)


def update_resources(cri, container, **resources):
    cri.UpdateContainerResources(container_id=container, linux=resources)


def get_reported_resources(cri, container):
    return cri.get_container_status(container).resources.linux


def test_limits_at_creation(cri, pod):
    container = cri.start_container(pod, **build_resource_config(**LIMITS, oom_score_adj=700))
    assert read_cgroup_limits(cri, container) == [
        100 if IS_CGROUP_V2 else 1024,
        50_000,
        100_000,
        64 * MIB,
    ]
    assert read_swap_limit(cri, container) == 0
    scores = cri.exec_shell(container, "cat /proc/1/oom_score_adj /proc/self/oom_score_adj")
    assert scores.split() == ["700", "700"]
    assert {
        field: getattr(get_reported_resources(cri, container), field) for field in LIMITS
    } == LIMITS


@pytest.mark.parametrize("started", [True, False])
def test_resize_up_and_down(cri, pod, started):
    container = (cri.start_container if started else cri.create_container)(
        pod, **build_resource_config(**LIMITS)
    )
    for memory, shares, weight, quota in [(128 * MIB, 2048, 174, -1), (32 * MIB, 2, 1, 25_500)]:
        change = {"cpu_shares": shares, "cpu_quota": quota, "cpu_period": 50_000}
        change |= {"memory_limit_in_bytes": memory, "memory_swap_limit_in_bytes": memory}
        update_resources(cri, container, **change)
        assert {
            field: getattr(get_reported_resources(cri, container), field) for field in change
        } == change
        if cri.get_container_status(container).state == api.CONTAINER_CREATED:
            cri.StartContainer(container_id=container)
        assert read_cgroup_limits(cri, container) == [
            weight if IS_CGROUP_V2 else shares,
            quota,
            50_000,
            memory,
        ]
        assert read_swap_limit(cri, container) == 0


def test_cpuset_update_keeps_other_limits_and_applies_to_execs(cri, pod):
    container = cri.start_container(
        pod, **build_resource_config(**LIMITS, cpuset_cpus=str(CPUS[0]), cpuset_mems="0")
    )
    before = read_cgroup_limits(cri, container)
    for cpu in (CPUS[0], CPUS[-1]):
        update_resources(cri, container, cpuset_cpus=str(cpu))
        allowed = cri.exec_shell(
            container, "grep -h Cpus_allowed_list /proc/1/status /proc/self/status"
        )
        assert allowed.split()[1::2] == [str(cpu)] * 2
    assert read_cgroup_limits(cri, container) == before
    assert get_reported_resources(cri, container).memory_limit_in_bytes == 64 * MIB
    assert get_reported_resources(cri, container).cpuset_cpus == str(CPUS[-1])


def test_swap_limit_is_applied_and_updated(cri, pod):
    container = cri.start_container(
        pod, **build_resource_config(**LIMITS, memory_swap_limit_in_bytes=96 * MIB)
    )
    assert read_swap_limit(cri, container) == 32 * MIB
    update_resources(
        cri, container, memory_limit_in_bytes=128 * MIB, memory_swap_limit_in_bytes=136 * MIB
    )
    assert read_swap_limit(cri, container) == 8 * MIB


@pytest.mark.beyond_peers
def test_memory_limit_below_usage_is_rejected(cri, pod):
    container = cri.start_container(pod, **build_resource_config(**LIMITS))
    cri.exec_shell(container, "dd if=/dev/zero of=/dev/shm/held bs=1M count=24")
    before = read_cgroup_limits(cri, container), get_reported_resources(cri, container)
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, "memory_limit_in_bytes"):
        update_resources(
            cri, container, memory_limit_in_bytes=16 * MIB, cpu_shares=2, cpu_quota=10_000
        )
    assert (read_cgroup_limits(cri, container), get_reported_resources(cri, container)) == before
    assert read_swap_limit(cri, container) == 0


def test_lowering_memory_limit_reclaims_page_cache(cri, pod):
    container = cri.start_container(pod, **build_resource_config(**LIMITS))
    cri.exec_shell(container, "dd if=/dev/zero of=/cached bs=1M count=40 && sync")
    update_resources(
        cri, container, memory_limit_in_bytes=24 * MIB, memory_swap_limit_in_bytes=24 * MIB
    )
    assert read_cgroup_limits(cri, container)[-1] == 24 * MIB


@pytest.mark.beyond_peers
def test_invalid_values_are_rejected_without_effect(cri, pod):
    container = cri.start_container(pod, **build_resource_config(**LIMITS))
    before = read_cgroup_limits(cri, container), get_reported_resources(cri, container)
    for field, value in [
        ("cpuset_cpus", "4000"),
        ("cpuset_cpus", "first"),
        ("cpuset_mems", "1000"),
        ("memory_limit_in_bytes", -4096),
        ("memory_swap_limit_in_bytes", MIB),
        ("cpu_quota", -2),
        ("cpu_period", 5),
        ("cpu_shares", -1),
        ("oom_score_adj", 1001),
        ("hugepage_limits", [{"page_size": "3MB", "limit": 0}]),
        ("unified", {"../memory.max": "1"}),
        ("unified", {"cgroup.kill": "1"}),
    ]:
        with assert_rpc_error(StatusCode.INVALID_ARGUMENT, field):
            cri.create_container(pod, **build_resource_config(**{field: value}))
        with assert_rpc_error(StatusCode.INVALID_ARGUMENT, field):
            update_resources(cri, container, **{"cpu_shares": 512, field: value})
    assert (read_cgroup_limits(cri, container), get_reported_resources(cri, container)) == before
    assert len(cri.ListContainers(filter={"pod_sandbox_id": pod.id}).containers) == 1


@pytest.mark.beyond_peers
def test_hugepage_limits_are_applied_and_updated(cri, pod):
    """kubelet sends a limit for each size even to a node that cannot enforce it."""
    container = cri.start_container(
        pod, **build_resource_config(hugepage_limits=[{"page_size": "2MB", "limit": 0}])
    )
    file = "hugetlb.2MB.max" if IS_CGROUP_V2 else "hugetlb.2MB.limit_in_bytes"
    assert not HAS_HUGE_PAGES or read_cgroup_files(cri, container, file) == ["0"]
    update_resources(cri, container, hugepage_limits=[{"page_size": "2MB", "limit": 4 * MIB}])
    assert not HAS_HUGE_PAGES or read_cgroup_files(cri, container, file) == [str(4 * MIB)]
    assert [entry.limit for entry in get_reported_resources(cri, container).hugepage_limits] == [
        4 * MIB
    ]


@pytest.mark.beyond_peers
def test_unified_settings_require_cgroup_v2_and_update_atomically(cri, pod):
    unified = {"memory.high": str(48 * MIB), "memory.oom.group": "1", "pids.max": "100"}
    if not IS_CGROUP_V2:
        with assert_rpc_error(StatusCode.INVALID_ARGUMENT, "pids.max"):
            cri.create_container(pod, **build_resource_config(unified={"pids.max": "100"}))
        return
    container = cri.start_container(pod, **build_resource_config(**LIMITS, unified=unified))
    assert read_cgroup_files(cri, container, *unified) == list(unified.values())
    update_resources(cri, container, unified={"pids.max": "200"})
    unified["pids.max"] = "200"
    with assert_rpc_error(StatusCode.INVALID_ARGUMENT, "memory.low"):
        update_resources(cri, container, unified={"pids.max": "300", "memory.low": "plenty"})
    assert read_cgroup_files(cri, container, *unified) == list(unified.values())
    assert dict(get_reported_resources(cri, container).unified) == unified


@needs_v2
@pytest.mark.parametrize("privileged", [False, True])
def test_cgroup_namespace_is_private_unless_privileged(cri, privileged):
    linux = {"security_context": {"privileged": privileged}}
    output = cri.run_and_get_output(
        cri.run_default_pod(linux=linux), ["cat", "/proc/self/cgroup"], linux=linux
    )
    assert (output == "0::/\n") != privileged
