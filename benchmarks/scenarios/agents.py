"""The calls of containerd's API that node agents make, on a node with 1,000 containers."""

import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc

from benchmarks.bench import BenchmarkContext, require_condition
from benchmarks.scenarios.max_pods import CONCURRENCY, remove_pods
from testing.containerd_client import ContainerdClient
from testing.node import DEFAULT_TIMEOUT

CONTAINER_COUNT = int(os.environ.get("AGENT_CONTAINERS", "1000"))
CONTAINERS_PER_POD = 10
_CONTAINER_FILTER = 'labels."io.cri-containerd.kind"==container'


def measure_containerd_api(bench: BenchmarkContext) -> None:
    """Time lists, metrics and events. A runtime without containerd's API is skipped."""
    cri = bench.cri
    containerd = ContainerdClient(cri.channel)
    try:
        containerd.call_method("Version.Version")
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return
        raise

    def start_pod(_: int) -> list[str]:
        pod = cri.run_default_pod()
        return [cri.start_container(pod) for _ in range(CONTAINERS_PER_POD)]

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        pods = list(pool.map(start_pod, range(CONTAINER_COUNT // CONTAINERS_PER_POD)))
    container_ids = [container_id for pod in pods for container_id in pod]
    bench.require_running_containers(len(container_ids))
    _measure_lists(bench, containerd, container_ids)
    _measure_events(bench, containerd, len(container_ids))


def _measure_lists(
    bench: BenchmarkContext, containerd: ContainerdClient, container_ids: list[str]
) -> None:
    count = len(container_ids)
    first_id = container_ids[0]

    def list_containers() -> None:  # containerd's Go client lists with this method.
        responses = containerd.call_method("Containers.ListStream", filters=[_CONTAINER_FILTER])
        spec_count = sum(b'"mounts"' in response.container.spec.value for response in responses)
        require_condition(spec_count == count, f"{spec_count} specs are listed; expected {count}")

    def list_tasks() -> None:
        task_ids = {task.id for task in containerd.call_method("Tasks.List").tasks}
        require_condition(task_ids.issuperset(container_ids), "a running task is not listed")

    def get_metrics() -> None:
        metrics = containerd.call_method("Tasks.Metrics", filters=[f"id=={first_id}"]).metrics
        require_condition(len(metrics) == 1, f"got {len(metrics)} metrics; expected 1")

    suffix = f"{count:,} containers"
    bench.measure_repeatedly(f"containerd Containers.ListStream, {suffix}", 9, list_containers)
    bench.measure_repeatedly(f"containerd Tasks.List, {suffix}", 9, list_tasks)
    bench.measure_repeatedly(f"containerd Tasks.Metrics of one, {suffix}", 100, get_metrics)
    bench.measure_repeatedly(
        f"containerd Containers.Get, {suffix}",
        100,
        lambda: containerd.call_method("Containers.Get", id=first_id),
    )


def _measure_events(bench: BenchmarkContext, containerd: ContainerdClient, count: int) -> None:
    """Record the delay from each event's timestamp to its arrival, while the node is drained."""
    delays_ms: queue.Queue[float] = queue.Queue()

    def receive_events(stream: Any) -> None:
        with suppress(grpc.RpcError):
            for envelope in stream:
                delays_ms.put((time.time_ns() - envelope.timestamp.ToNanoseconds()) / 1e6)

    stream = containerd.call_method(
        "Events.Subscribe", filters=['topic=="/containers/delete"'], timeout=None
    )
    threading.Thread(target=receive_events, args=(stream,), daemon=True).start()
    try:
        time.sleep(1)  # The API does not confirm a subscription.
        remove_pods(bench.cri)
        for _ in range(count):
            delay_ms = delays_ms.get(timeout=DEFAULT_TIMEOUT)
            bench.record_sample(f"containerd event delay, draining {count:,} containers", delay_ms)
    finally:
        stream.cancel()
