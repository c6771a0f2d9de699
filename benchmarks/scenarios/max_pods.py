"""A node at kubelet's default limit of 110 pods."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import BenchmarkContext, require_condition
from cri_shim.api import cri_pb2 as api
from testing.client import Client
from testing.images import build_layer
from testing.node import wait_until
from testing.registry import Registry

POD_COUNT = 110
CONCURRENCY = 8


def start_pods(cri: Client, pod_count: int = POD_COUNT) -> list[str]:
    """Start `pod_count` pods through `cri`, and return the id of each pod's container."""
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        return list(
            pool.map(lambda _: cri.start_container(cri.run_default_pod()), range(pod_count))
        )


def remove_pods(cri: Client) -> None:
    """Remove the pods that `cri` created, CONCURRENCY at a time."""
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        list(pool.map(cri.remove_pod, list(cri.pod_ids)))


def _pull_over_https(bench: BenchmarkContext) -> None:
    """Make the runtime load what every real node needs for its first pull."""
    if not bench.runtime:
        return
    with Registry(with_fixture_images=False, tls=True) as registry:
        bench.runtime.trust_registry(registry.address, registry.certificate)
        wait_until(bench.cri.is_serving, "the runtime to serve")
        image = registry.push_image("tiny", [build_layer({"file": "data"})])
        bench.cri.pull_image(image)
        bench.cri.RemoveImage(image={"image": image})


def measure_full_node(bench: BenchmarkContext) -> None:
    """Measure start, memory, lists, stats and drain with POD_COUNT pods."""
    cri = bench.cri
    _pull_over_https(bench)
    time.sleep(2)  # let the pull's workers exit
    bench.measure_memory("Memory with no pods")
    with bench.measure_cpu("CPU to start 110 pods"), bench.measure_time("Starting 110 pods"):
        containers = start_pods(cri)
    time.sleep(2)
    bench.require_running_containers(POD_COUNT)
    bench.measure_memory("Memory with 110 pods")
    bench.measure_repeatedly(
        "Relist of 110 pods", 200, lambda: (cri.ListPodSandbox(), cri.ListContainers())
    )
    bench.measure_repeatedly(
        "ContainerStatus", 500, lambda: cri.ContainerStatus(container_id=containers[0])
    )
    bench.measure_repeatedly("Container stats, 110 pods", 7, cri.ListContainerStats)
    bench.measure_repeatedly("Pod stats, 110 pods", 7, cri.ListPodSandboxStats)
    _verify_stats(cri)
    bench.measure_memory("Memory with 110 pods, after lists and stats")
    with (
        bench.measure_cpu("CPU to drain 110 pods", cleanup_seconds=3),
        bench.measure_time("Draining 110 pods"),
    ):
        remove_pods(cri)
    bench.require_running_containers(0)


def _verify_stats(cri: Client) -> None:
    request_time = time.time_ns()
    # Check the containers of each pod, because CRI-O may omit the pod's own CPU.
    in_pods = [entry for pod in cri.ListPodSandboxStats().stats for entry in pod.linux.containers]
    for source, stats in {"containers": cri.ListContainerStats().stats, "pods": in_pods}.items():
        fresh_count = sum(entry.cpu.timestamp >= request_time for entry in stats)
        require_condition(fresh_count >= POD_COUNT, f"only {fresh_count} {source} have fresh stats")


def measure_restart(bench: BenchmarkContext) -> None:
    """Time the daemon's start, and its restart until it lists every running container."""
    if not (runtime := bench.runtime):
        return

    def count_running_containers() -> int:
        running_filter = {"state": {"state": api.CONTAINER_RUNNING}}
        return len(runtime.cri.ListContainers(filter=running_filter).containers)

    for _ in range(3):
        runtime.stop()
        with bench.measure_time("Daemon start"):
            runtime.start()
    wait_until(bench.cri.is_serving)
    start_pods(bench.cri)
    for _ in range(3):
        runtime.kill()
        with bench.measure_time("Daemon restart with 110 pods"):
            runtime.start()
            wait_until(lambda: count_running_containers() == POD_COUNT, "every container")
    wait_until(bench.cri.is_serving)
    remove_pods(bench.cri)
