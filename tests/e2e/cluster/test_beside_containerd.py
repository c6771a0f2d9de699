"""kubelet's stats for the same pods under containerd and under cri-shim."""

import pytest

from testing.cluster import Cluster
from testing.runtimes import Containerd, CriShim
from tests.e2e.cluster.kube import (
    IDLE_SCRIPT,
    LONG_TIMEOUT,
    build_container,
    build_pod,
    get_stats_summary,
    scrape_metrics,
    wait_until_ready,
)

pytestmark = [pytest.mark.slow, pytest.mark.needs("containerd"), LONG_TIMEOUT]

LOAD_SCRIPT = (
    f"head -c 3000000 /dev/zero > /data; head -c 20000000 /dev/zero > /dev/shm/data; {IDLE_SCRIPT}"
)
MAIN = build_container(LOAD_SCRIPT, resources={"limits": {"cpu": "500m", "memory": "64Mi"}})
PODS = {
    "plain": build_pod("plain", MAIN, build_container(name="side")),
    "on-host": build_pod("on-host", MAIN, hostNetwork=True),
    "shared-pid": build_pod("shared-pid", MAIN, shareProcessNamespace=True),
}
ENDPOINTS = ("/metrics/cadvisor", "/metrics/resource")
# These series exist only for a container whose read missed the page cache.
BLOCK_IO_PREFIXES = ("container_blkio_", "container_fs_reads", "container_fs_writes")


def flatten_fields(value, path=""):
    if isinstance(value, list):
        value = {item["name"]: item for item in value if item["name"] in ("main", "side", "eth0")}
    if not isinstance(value, dict):
        return {path: value}
    return {
        field_path: field_value
        for key, child in value.items()
        for field_path, field_value in flatten_fields(child, f"{path}.{key}").items()
    }


def scrape_series(cluster, path):
    """Return the series at `path`. Labels that vary by run or runtime become booleans."""
    values = {}
    for name, labels, value in scrape_metrics(cluster, path):
        if labels.get("pod") in PODS and not name.startswith(BLOCK_IO_PREFIXES):
            presence_only_labels = (
                ("id", "name") if labels.get("container") else ("id", "name", "image")
            )
            if labels["pod"] == "on-host":
                presence_only_labels += ("interface",)
            label_key = sorted(
                (label, bool(label_value) if label in presence_only_labels else label_value)
                for label, label_value in labels.items()
            )
            values[name, *label_key] = value
    return values


def are_stats_complete(cluster):
    values = {name: flatten_fields(get_stats_summary(cluster, name)) for name in PODS}
    return all(
        item.get(".containers.main.rootfs.usedBytes", 0) >= 3e6
        and item.get(".containers.main.memory.workingSetBytes", 0) >= 20e6
        and item.get(".memory.workingSetBytes", 0) >= 20e6
        and item.get(".process_stats.process_count", 0) >= 2
        and ".cpu.usageNanoCores" in item
        and ".network.time" in item
        for item in values.values()
    )


def collect_stats(runtime):
    with runtime, Cluster(runtime) as cluster:
        cluster.apply_objects(*PODS.values())
        for name in PODS:
            wait_until_ready(cluster, name)
        try:
            cluster.wait_until(
                lambda: are_stats_complete(cluster), f"the stats under {runtime.name}"
            )
        finally:
            summaries = flatten_fields({name: get_stats_summary(cluster, name) for name in PODS})
            print(summaries)
        return {"summary": summaries} | {path: scrape_series(cluster, path) for path in ENDPOINTS}


def is_expected_difference(key):
    if isinstance(key, str):  # without a limit, kubelet fills in 0 for a runtime that has no swap
        return key.endswith("side.swap.swapAvailableBytes")
    # cAdvisor has no series for a cgroup that never used the CPU, and no pause process runs here.
    return key[0] == "container_cpu_usage_seconds_total" and {
        ("container", ""),
        ("name", True),
    } <= {*key}


@pytest.fixture(scope="module")
def stats_by_runtime(registry, _shared):
    _shared.close()
    return collect_stats(CriShim(registry.address)), collect_stats(Containerd(registry.address))


@pytest.mark.parametrize("source", ["summary", *ENDPOINTS])
def test_no_field_series_or_label_is_missing(stats_by_runtime, source):
    actual, expected = (stats[source] for stats in stats_by_runtime)
    assert len(expected) > 10
    assert {
        key for key in expected.keys() - actual.keys() if not is_expected_difference(key)
    } == set()


def test_limits_are_equal(stats_by_runtime):
    actual, expected = (
        {
            key: value
            for key, value in stats["/metrics/cadvisor"].items()
            if key[0].startswith("container_spec_") and ("container", "main") in key
        }
        for stats in stats_by_runtime
    )
    assert actual == expected != {}


@pytest.mark.parametrize("field", ["memory.workingSetBytes", "rootfs.usedBytes"])
def test_stats_are_close(stats_by_runtime, field):
    for name in PODS:
        actual, expected = (
            stats["summary"][f".{name}.containers.main.{field}"] for stats in stats_by_runtime
        )
        assert actual == pytest.approx(expected, rel=0.2)
