"""One pod at a time, on an otherwise empty node."""

import time
from datetime import datetime

from benchmarks.bench import BenchmarkContext, require_condition
from cri_shim.api import cri_pb2 as api
from testing.events import EventSubscriber

ROUND_COUNT = 20
_IDLE_SECONDS = 0.3


def measure_sequential_pods(bench: BenchmarkContext) -> None:
    """Time the start, exec probes and teardown of consecutive pods."""
    cri = bench.cri
    with bench.measure_cpu("CPU for a pod's life", operation_count=ROUND_COUNT):
        for _ in range(ROUND_COUNT):
            with bench.measure_time("Pod start"):
                with bench.measure_time("Pod start: the sandbox"):
                    pod = cri.run_default_pod()
                with bench.measure_time("Pod start: the container"):
                    container = cri.start_container(pod)
            for _ in range(3):
                _measure_probe(bench, container, "Exec probe")
            with bench.measure_time("Pod teardown"):
                cri.remove_pod(pod)
    bench.require_running_containers(0)


def measure_after_idle(bench: BenchmarkContext) -> None:
    """Time starts and probes on an idle node, where the first cgroup migration is slow."""
    cri = bench.cri
    for _ in range(ROUND_COUNT):
        time.sleep(_IDLE_SECONDS)
        with bench.measure_time("Pod start after a pause"):
            container = cri.start_container(pod := cri.run_default_pod())
        time.sleep(_IDLE_SECONDS)
        _measure_probe(bench, container, "Exec probe after a pause")
        cri.remove_pod(pod)


def _measure_probe(bench: BenchmarkContext, container: str, name: str) -> None:
    with bench.measure_time(name):
        response = bench.cri.ExecSync(container_id=container, cmd=["true"], timeout=5)
    require_condition(response.exit_code == 0, "the probe failed")


def measure_resource_update(bench: BenchmarkContext) -> None:
    """Time updates of a running container's memory limit."""
    container = bench.cri.start_container(bench.cri.run_default_pod())
    for step in range(ROUND_COUNT):
        limit = (200 - step) << 20
        limits = {"memory_limit_in_bytes": limit, "memory_swap_limit_in_bytes": limit}
        with bench.measure_time("Resize"):
            bench.cri.UpdateContainerResources(container_id=container, linux=limits)
        reported_limit = bench.cri.get_container_status(
            container
        ).resources.linux.memory_limit_in_bytes
        require_condition(reported_limit == limit, "the status lacks the new limit")


def measure_event_latency(bench: BenchmarkContext) -> None:
    """Time from a container's last log line until a subscriber receives its exit event."""
    pod = bench.cri.run_default_pod()
    with EventSubscriber(bench.cri) as events:
        for _ in range(ROUND_COUNT):
            container = bench.cri.start_container(pod, "sleep 0.1; echo done")
            events.wait_for_event(container, api.CONTAINER_STOPPED_EVENT)
            event_time = events.arrival_times[container, api.CONTAINER_STOPPED_EVENT] / 1e9
            log_time = datetime.fromisoformat(
                bench.cri.read_log_lines(container)[-1].time
            ).timestamp()
            bench.record_sample("Exit to event", (event_time - log_time) * 1000)
            bench.cri.RemoveContainer(container_id=container)
