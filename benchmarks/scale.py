"""Time calls on a node with 100 pods, and on one with ten times as many.

Run as root: .venv/bin/python -m benchmarks.scale
"""

import argparse
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

from benchmarks import table
from benchmarks.bench import BenchmarkContext, require_condition
from benchmarks.results import Measurement
from cri_shim.api import cri_pb2 as api
from testing import node
from testing.client import Pod
from testing.images import build_layer
from testing.registry import Registry
from testing.runtimes import CriShim

CONCURRENCY = 4
EXITED_PER_POD = 10
BASELINE_POD_COUNT = 100
_POD_UID_LABEL = "io.kubernetes.pod.uid"


class ScaleBenchmark:
    """For each pod there is a running container, an image, and ten containers that have exited."""

    def __init__(self, daemon: CriShim, registry: Registry) -> None:
        self._daemon = daemon
        self._cri = daemon.cri
        self._registry = registry
        self._pods: list[Pod] = []

    def add_pods(self, pod_count: int) -> None:
        """Grow the node to `pod_count` pods.

        Exited containers are created first, because each mount slows the OCI runtime down.
        """
        expected_exit_count = pod_count * EXITED_PER_POD
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            self._pods += pool.map(
                self._add_pod, range(len(self._pods), min(pod_count, BASELINE_POD_COUNT))
            )
            owners = islice(
                cycle(self._pods[1:]),
                expected_exit_count - self._count_containers(api.CONTAINER_EXITED),
            )
            list(pool.map(lambda pod: self._cri.start_container(pod, ["true"]), owners))
            self._pods += pool.map(self._add_pod, range(len(self._pods), pod_count))
        node.wait_until(
            lambda: self._count_containers(api.CONTAINER_EXITED) == expected_exit_count,
            "every exit",
        )

    def _add_pod(self, index: int) -> Pod:
        cri = self._cri
        cri.pull_image(
            self._registry.push_image(f"scale/{index}", [build_layer({"file": str(index)})])
        )
        cri.start_container(pod := cri.run_default_pod())
        return pod

    def _count_containers(self, state: int) -> int:
        return len(self._cri.ListContainers(filter={"state": {"state": state}}).containers)

    def measure_calls(self) -> dict[str, Measurement]:
        """Return the measurements at the node's current size."""
        cri = self._cri
        bench = BenchmarkContext(self._cri, self._registry, self._daemon)
        pod_filter = {"label_selector": {_POD_UID_LABEL: self._pods[0].config["metadata"]["uid"]}}
        container = cri.ListContainers(filter=pod_filter).containers[0].id
        calls: dict[str, Callable[[], object]] = {
            "Relist": self._relist,
            "One pod's containers": lambda: cri.ListContainers(filter=pod_filter),
            "ContainerStatus": lambda: cri.get_container_status(container),
            "ImageStatus": lambda: cri.ImageStatus(image={"image": cri.image}),
            "ListImages": cri.ListImages,
            "ImageFsInfo": cri.ImageFsInfo,
            "ListContainerStats": cri.ListContainerStats,
            "A pod's life": self._run_lifecycle,
        }
        bench.measure_memory("Memory")
        for name, call in calls.items():
            bench.measure_repeatedly(name, 21, call)
        self._measure_relist_during_churn(bench)
        for _ in range(3):
            self._daemon.kill()
            with bench.measure_time("Restart"):
                self._daemon.start()
            require_condition(
                self._count_containers(api.CONTAINER_RUNNING) == len(self._pods),
                "running containers are missing after a restart",
            )
        return bench.summarize_samples()

    def _relist(self) -> None:
        self._cri.ListPodSandbox()
        self._cri.ListContainers()

    def _relist_unparsed(self) -> None:
        """Relist without decoding, which is most of a long list's time in this Python client."""
        for name in ("ListPodSandbox", "ListContainers"):
            call: Any = self._cri.channel.unary_unary(f"/runtime.v1.RuntimeService/{name}")
            call(b"")

    def _run_lifecycle(self) -> None:
        self._cri.start_container(pod := self._cri.run_default_pod())
        self._cri.remove_pod(pod)

    def _measure_relist_during_churn(self, bench: BenchmarkContext) -> None:
        stop_event = threading.Event()

        def churn_pods() -> None:
            while not stop_event.is_set():
                self._run_lifecycle()

        with ThreadPoolExecutor() as pool:
            churn_future = pool.submit(churn_pods)
            try:
                for _ in range(200):
                    with bench.measure_time("Relist during churn"):
                        self._relist()
                    time.sleep(0.02)
                    with bench.measure_time("Relist during churn, unparsed"):
                        self._relist_unparsed()
                    time.sleep(0.02)
            finally:
                stop_event.set()
            churn_future.result()


def main() -> None:
    """Measure both node sizes, and print the results."""
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--pods", type=int, default=1000, help="at the larger size")
    parser.add_argument("--oci-runtime", default="crun")
    options = parser.parse_args()
    if not node.is_in_test_node():
        node.enter_test_node()
    with Registry() as registry, CriShim(registry.address, runtime=options.oci_runtime) as daemon:
        daemon.cri.pull_image()
        scale = ScaleBenchmark(daemon, registry)
        for pod_count in (BASELINE_POD_COUNT, options.pods):
            print(f"With {pod_count} pods", flush=True)
            scale.add_pods(pod_count)
            for name, measurement in scale.measure_calls().items():
                print(
                    f"  {name + ', ' + measurement.unit:36}{table.format_cell(measurement)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
