"""Stats of real containers, checked against their workloads."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from testing.assertions import allow_rpc_error, assert_rpc_error
from testing.node import DEFAULT_TIMEOUT, is_cgroup_v2, run_command, wait_until

MIB = 1 << 20
UNLIMITED = {"memory_limit_in_bytes": 0}


def get_container_stats(cri, container):
    return cri.ContainerStats(container_id=container).stats


def get_pod_stats(cri, pod):
    return cri.PodSandboxStats(pod_sandbox_id=pod.id).stats.linux


def get_metrics(cri, pod):
    """Return the metrics of `pod` and of its first container, by name and extra labels."""
    (result,) = (
        item for item in cri.ListPodSandboxMetrics().pod_metrics if item.pod_sandbox_id == pod.id
    )
    return [
        {
            (metric.name.removeprefix("container_"), *metric.label_values[6:]): metric.value.value
            for metric in item
        }
        for item in (result.metrics, result.container_metrics[0].metrics)
    ]


def test_cpu_rate_is_reported_from_the_second_sample(cri):
    container = cri.start_container(cri.run_default_pod(), "while :; do :; done")
    assert not get_container_stats(cri, container).cpu.HasField("usage_nano_cores")
    wait_until(lambda: 1e6 < get_container_stats(cri, container).cpu.usage_nano_cores.value < 1.2e9)


def test_stats_report_limits_swap_and_pressure(cri):
    pod = cri.run_default_pod()
    limits = {"memory_limit_in_bytes": 64 * MIB, "memory_swap_limit_in_bytes": 96 * MIB}
    limited = get_container_stats(cri, cri.start_container(pod, linux={"resources": limits}))
    unlimited = get_container_stats(cri, cri.start_container(pod, linux={"resources": UNLIMITED}))
    assert limited.swap.swap_available_bytes.value + limited.swap.swap_usage_bytes.value == 32 * MIB
    assert 0 < limited.memory.working_set_bytes.value <= limited.memory.usage_bytes.value
    assert not unlimited.memory.HasField("available_bytes")
    assert not unlimited.swap.HasField("swap_available_bytes")
    has_pressure = is_cgroup_v2() and Path("/sys/fs/cgroup/cpu.pressure").exists()
    for result in (limited, get_pod_stats(cri, pod)):
        for part in (result.cpu, result.memory, result.io):
            assert part.psi.HasField("Some") == has_pressure


def test_network_stats_are_fresh_and_need_no_process(cri):
    pod = cri.run_default_pod()
    other = cri.run_default_pod()
    before = get_pod_stats(cri, pod).network.default_interface
    run_command("busybox", "ping", "-c1", "-s50000", cri.get_pod_ip(pod))
    after = get_pod_stats(cri, pod).network
    assert after.default_interface.rx_bytes.value >= before.rx_bytes.value + 50_000
    assert after.default_interface.tx_bytes.value >= before.tx_bytes.value + 50_000
    assert [interface.name for interface in after.interfaces] == ["eth0"]
    assert get_pod_stats(cri, other).network.default_interface.rx_bytes.value < 50_000
    assert not get_pod_stats(cri, cri.run_host_network_pod()).HasField("network")


def test_collection_leaves_no_thread_or_descriptor_in_the_pod_netns(shared_daemon, cri):
    pod = cri.run_default_pod()
    get_pod_stats(cri, pod)
    netns_link = f"net:[{os.stat(f'/run/netns/cri-{pod.id}').st_ino}]"
    listing = f"ls -l /proc/{shared_daemon.pid}/task/*/ns /proc/{shared_daemon.pid}/fd || true"
    wait_until(lambda: netns_link not in run_command("sh", "-c", listing))


def test_pods_without_a_cgroup_of_their_own_count_only_their_containers(cri):
    shared = cri.build_pod_config()["linux"]["cgroup_parent"]
    for parent in ("", shared):
        busy, idle = (cri.run_default_pod(linux={"cgroup_parent": parent}) for _ in range(2))
        cri.start_container(busy, ["sleep", "1000"])
        assert get_pod_stats(cri, idle).memory.usage_bytes.value == 0
        assert get_pod_stats(cri, idle).process.process_count.value == 0
        assert get_pod_stats(cri, busy).memory.usage_bytes.value > 0
        wait_until(lambda pod=busy: get_pod_stats(cri, pod).process.process_count.value == 1)


def test_invalid_cgroup_parent_does_not_break_lists_or_removal(cri):
    for parent in ("/cgroup.procs", "/long" * 1000):
        with allow_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):  # from the systemd driver
            cri.run_default_pod(linux={"cgroup_parent": parent})
    cri.run_default_pod()
    assert {item.attributes.id for item in cri.ListPodSandboxStats().stats} >= set(cri.pod_ids)
    cri.remove_created_pods()


def test_exited_containers_and_stopped_pods_are_not_listed(cri):
    pod = cri.run_default_pod()
    container = cri.start_container(pod, "head -c 1000000 /dev/zero > /data")
    cri.wait_for_exit(container)
    assert not cri.ListContainerStats(filter={"pod_sandbox_id": pod.id}).stats
    wait_until(lambda: get_container_stats(cri, container).writable_layer.used_bytes.value >= 1e6)
    assert not get_container_stats(cri, container).HasField("cpu")
    cri.StopPodSandbox(pod_sandbox_id=pod.id)
    assert not cri.ListPodSandboxStats(filter={"id": pod.id}).stats
    with assert_rpc_error(grpc.StatusCode.FAILED_PRECONDITION, "not ready"):
        get_pod_stats(cri, pod)


def test_metrics_show_limits_and_activity(cri):
    pod = cri.run_default_pod()
    resources = {"cpu_period": 50_000, "cpu_quota": 10_000}
    cri.start_container(pod, "nc -l -p 80 & while :; do :; done", linux={"resources": resources})
    wait_until(lambda: get_metrics(cri, pod)[1]["cpu_cfs_throttled_periods_total",])
    wait_until(lambda: get_metrics(cri, pod)[1]["sockets",] == 1)
    pod_metrics, main = get_metrics(cri, pod)
    assert (main["spec_cpu_period",], main["spec_cpu_quota",]) == (50_000, 10_000)
    assert (main["spec_cpu_shares",], main["spec_memory_limit_bytes",]) == (102, 256 * MIB)
    assert main["processes",] == main["threads",] == 2
    assert main["ulimits_soft", "max_open_files"] >= 1024
    assert main["oom_events_total",] == 0
    assert ("network_transmit_packets_total", "eth0") in pod_metrics
    assert pod_metrics["memory_working_set_bytes",] > 0


def test_metrics_in_seconds_have_a_fractional_value(cri):
    pod = cri.run_default_pod()
    cri.start_container(pod)
    (pod_metrics,) = (
        entry for entry in cri.ListPodSandboxMetrics().pod_metrics if entry.pod_sandbox_id == pod.id
    )
    metrics = {metric.name: metric for metric in pod_metrics.container_metrics[0].metrics}
    cpu_time = metrics["container_cpu_usage_seconds_total"]
    assert cpu_time.value.value < cpu_time.double_value.value < cpu_time.value.value + 1
    assert cpu_time.HasField("value")
    assert not metrics["container_memory_usage_bytes"].HasField("double_value")


def test_calls_succeed_while_pods_are_created_and_removed(cri):
    def run_pod_lifecycle(_):
        pod = cri.run_default_pod()
        cri.start_container(pod, "mkdir -p /a/b/c; rm -r /a")
        cri.start_container(pod)
        cri.remove_pod(pod)

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(run_pod_lifecycle, number) for number in range(9)]
        while not all(future.done() for future in futures):
            assert all(item.cpu.timestamp for item in cri.ListContainerStats().stats)
            assert all(item.linux.cpu.timestamp for item in cri.ListPodSandboxStats().stats)
            cri.ListPodSandboxMetrics()
    for future in futures:
        future.result()


@pytest.mark.slow
def test_a_gvisor_pods_containers_have_separate_stats(daemon):
    cri = daemon(toml='[handlers.gvisor]\nruntime = "runsc"').cri
    pod = cri.run_default_pod(handler="gvisor")
    busy = cri.start_container(pod, "while :; do :; done")
    idle = cri.start_container(pod, ["sleep", "1000"])

    def get_cpu_usage(container):
        return get_container_stats(cri, container).cpu.usage_core_nano_seconds.value

    wait_until(lambda: get_cpu_usage(busy) > get_cpu_usage(idle) + 2e8)
    wait_until(lambda: len(get_pod_stats(cri, pod).containers) == 2)
    memory = get_container_stats(cri, idle).memory
    assert 0 < memory.working_set_bytes.value == 256 * MIB - memory.available_bytes.value
    assert get_pod_stats(cri, pod).memory.working_set_bytes.value > MIB
    assert get_metrics(cri, pod)[1]["memory_usage_bytes",] > 0


@pytest.mark.slow
@pytest.mark.timeout(20 * DEFAULT_TIMEOUT)
def test_a_huge_changing_layer_is_measured_and_delays_no_other(cri):
    pod = cri.run_default_pod()
    script = """cd /tmp; for n in $(seq 200); do mkdir $n; (cd $n; touch $(seq 1000)); done
        echo full; while :; do mkdir -p new/a; touch new/a/b; rm -r new; sleep 0.01; done"""
    huge = cri.start_container(pod, script, linux={"resources": UNLIMITED})
    small = cri.start_container(pod)
    wait_until(lambda: "full" in cri.read_logs(huge), timeout=10 * DEFAULT_TIMEOUT)
    get_container_stats(cri, huge)
    cri.exec_shell(small, "head -c 1000000 /dev/zero > /data")
    wait_until(lambda: get_container_stats(cri, small).writable_layer.used_bytes.value >= 1e6)
    wait_until(
        lambda: 200_200 < get_container_stats(cri, huge).writable_layer.inodes_used.value < 200_300,
        timeout=10 * DEFAULT_TIMEOUT,
    )
