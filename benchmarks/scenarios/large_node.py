"""Nodes with many times kubelet's default limit of pods."""

import os
import time

from benchmarks.bench import BenchmarkContext, require_condition
from benchmarks.scenarios.max_pods import remove_pods, start_pods
from cri_shim.api import cri_pb2 as api
from testing.node import wait_until
from testing.runtimes import CriShim

NEIGHBOUR_COUNT = int(os.environ.get("NEIGHBOUR_PODS", "900"))
CAPACITY_POD_COUNT = int(os.environ.get("CAPACITY_PODS", "2500"))
ROUND_COUNT = 20
_IDLE_SECONDS = 3  # in which the kernel finishes freeing or announcing the previous pods


def measure_start_beside_pods(bench: BenchmarkContext) -> None:
    """Time starts and probes on an empty node, and beside NEIGHBOUR_COUNT pods."""
    _measure_starts(bench, "on an empty node")
    start_pods(bench.cri, NEIGHBOUR_COUNT)
    bench.require_running_containers(NEIGHBOUR_COUNT)
    _measure_starts(bench, f"beside {NEIGHBOUR_COUNT} pods")
    remove_pods(bench.cri)


def measure_capacity(bench: BenchmarkContext) -> None:
    """Start, list, restart under and drain CAPACITY_POD_COUNT pods on the built-in network."""
    if not isinstance(runtime := bench.runtime, CriShim):
        return  # The CNI bridge plugin is limited to 1,023 pods.
    cri = bench.cri
    label = f"{CAPACITY_POD_COUNT:,} pods"
    running_filter = {"state": {"state": api.CONTAINER_RUNNING}}
    with bench.measure_time(f"Starting {label}"):
        containers = start_pods(cri, CAPACITY_POD_COUNT)
    bench.measure_memory(f"Memory with {label}")
    bench.measure_repeatedly(
        f"Relist of {label}", ROUND_COUNT, lambda: (cri.ListPodSandbox(), cri.ListContainers())
    )
    runtime.kill()
    with bench.measure_time(f"Daemon restart with {label}"):
        runtime.start()
    wait_until(cri.is_serving)
    running_count = len(cri.ListContainers(filter=running_filter).containers)
    require_condition(running_count == CAPACITY_POD_COUNT, f"{running_count} containers are listed")
    bench.require_running_containers(CAPACITY_POD_COUNT)
    address = cri.get_pod_ip(cri.run_default_pod())
    for container in (containers[0], containers[-1]):
        cri.exec_shell(container, f"ping -c 1 -W 10 {address}")
    with bench.measure_time(f"Draining {label}"):
        remove_pods(cri)
    bench.require_running_containers(0)


def _measure_starts(bench: BenchmarkContext, label: str) -> None:
    cri = bench.cri
    time.sleep(_IDLE_SECONDS)
    for _ in range(ROUND_COUNT):
        with bench.measure_time(f"Pod start {label}"):
            container = cri.start_container(pod := cri.run_default_pod())
        with bench.measure_time(f"Exec probe {label}"):
            cri.exec_shell(container, "true")
        with bench.measure_time(f"Pod teardown {label}"):
            cri.remove_pod(pod)
