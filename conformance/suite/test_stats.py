"""Stats and metrics, including the fields that kubelet reads without a presence check."""

import pytest

from testing.node import wait_until


def get_container_stats(cri, container):
    return cri.ContainerStats(container_id=container).stats


def test_memory_and_cpu_follow_the_workload(cri, pod):
    container = cri.start_container(pod, name="main")
    before = get_container_stats(cri, container)
    cri.exec_shell(container, "head -c 20000000 /dev/urandom > /dev/shm/padding")
    after = wait_until(
        lambda: (
            (current := get_container_stats(cri, container)).memory.working_set_bytes.value > 20e6
            and current
        )
    )
    assert after.cpu.usage_core_nano_seconds.value > before.cpu.usage_core_nano_seconds.value
    assert after.cpu.timestamp > before.cpu.timestamp
    assert after.memory.available_bytes.value + after.memory.working_set_bytes.value == 256 << 20
    assert (after.attributes.id, after.attributes.metadata.name) == (container, "main")


@pytest.mark.slow  # runtimes measure disks in the background
def test_writable_layer_grows(cri, pod):
    container = cri.start_container(pod)
    cri.exec_shell(container, "head -c 5000000 /dev/urandom > /padding")
    wait_until(
        lambda: get_container_stats(cri, container).writable_layer.used_bytes.value >= 5e6,
        timeout=100,
    )


def test_stats_list_applies_filters(cri, pod):
    first = cri.start_container(pod, labels={"x": "1"})
    second = cri.start_container(pod)
    cri.start_container(cri.run_default_pod())

    def list_container_ids(**stats_filter):
        return {entry.attributes.id for entry in cri.ListContainerStats(filter=stats_filter).stats}

    assert list_container_ids(pod_sandbox_id=pod.id) == {first, second}
    assert list_container_ids(id=second) == {second}
    assert list_container_ids(pod_sandbox_id=pod.id, label_selector={"x": "1"}) == {first}


def test_pod_stats_have_required_fields(cri, pod):
    container = cri.start_container(pod)
    (listed,) = cri.ListPodSandboxStats(filter={"id": pod.id}).stats
    for pod_stats in (listed, cri.PodSandboxStats(pod_sandbox_id=pod.id).stats):
        assert pod_stats.attributes.metadata.uid == pod.config["metadata"]["uid"]
        assert pod_stats.linux.cpu.usage_core_nano_seconds.value > 0
        assert pod_stats.linux.memory.working_set_bytes.value > 0
        assert pod_stats.linux.network.default_interface.name == "eth0"
        assert pod_stats.linux.process.process_count.value >= 1
        assert [entry.attributes.id for entry in pod_stats.linux.containers] == [container]


@pytest.mark.beyond_peers
def test_metrics_match_their_descriptors(cri, pod):
    cri.start_container(pod)
    labels = {entry.name: entry.label_keys for entry in cri.ListMetricDescriptors().descriptors}
    (pod_metrics,) = (
        entry for entry in cri.ListPodSandboxMetrics().pod_metrics if entry.pod_sandbox_id == pod.id
    )
    metrics = [*pod_metrics.metrics, *pod_metrics.container_metrics[0].metrics]
    assert "container_memory_working_set_bytes" in {metric.name for metric in metrics}
    for metric in metrics:
        assert metric.HasField("value")
        assert len(metric.label_values) == len(labels[metric.name]), metric.name


@pytest.mark.beyond_peers
def test_stats_streams(cri, pod):
    container = cri.start_container(pod)
    (batch,) = cri.StreamContainerStats(filter={"pod_sandbox_id": pod.id})
    assert [entry.attributes.id for entry in batch.container_stats] == [container]
    (batch,) = cri.StreamPodSandboxStats(filter={"id": pod.id})
    assert [entry.attributes.id for entry in batch.pod_sandbox_stats] == [pod.id]
    streamed = (
        entry for batch in cri.StreamPodSandboxMetrics() for entry in batch.pod_sandbox_metrics
    )
    (metrics,) = (entry for entry in streamed if entry.pod_sandbox_id == pod.id)
    assert [entry.container_id for entry in metrics.container_metrics] == [container]
