"""Pod start and CPU usage under a real kubelet."""

import time
from typing import Any

from benchmarks import usage
from benchmarks.bench import BenchmarkContext
from benchmarks.scenarios.max_pods import POD_COUNT, remove_pods
from testing.cluster import Cluster
from testing.runtimes import CriRuntime

SAMPLE_SECONDS = 30
PROBED_POD_COUNT = 20
SEQUENTIAL_POD_COUNT = 20
RELIST_PERIOD_SECONDS = 1


def measure_with_kubelet(bench: BenchmarkContext) -> None:
    """Time pod starts, then measure CPU with idle pods and with exec probes."""
    if not (runtime := bench.runtime):
        return
    limits = {"maxPods": 2 * POD_COUNT, "kubeAPIQPS": 500, "kubeAPIBurst": 500}
    with Cluster(runtime, kubelet_config=limits) as cluster:
        _run_pods(cluster, _build_pod(bench, "first"))
        for index in range(SEQUENTIAL_POD_COUNT):
            # kubelet sees a start only at a relist, so each sample ends just after one.
            time.sleep(RELIST_PERIOD_SECONDS * index / SEQUENTIAL_POD_COUNT)
            with bench.measure_time("kubectl create to Running"):
                _run_pods(cluster, _build_pod(bench, f"single{index}"))
        _run_pods(
            cluster,
            *(
                _build_pod(bench, f"idle{index}")
                for index in range(POD_COUNT - SEQUENTIAL_POD_COUNT - 1)
            ),
        )
        _sample_cpu(bench, runtime, "CPU a second, 110 idle pods under kubelet")
        probe = {"exec": {"command": ["true"]}, "periodSeconds": 5, "timeoutSeconds": 5}
        _run_pods(
            cluster,
            *(
                _build_pod(bench, f"probed{index}", readinessProbe=probe)
                for index in range(PROBED_POD_COUNT)
            ),
        )
        _sample_cpu(bench, runtime, "CPU a second, with four exec probes a second")
    bench.cri.pod_ids += [pod.id for pod in bench.cri.ListPodSandbox().items]
    remove_pods(bench.cri)


def _build_pod(bench: BenchmarkContext, name: str, **fields: Any) -> dict[str, Any]:
    container = {
        "name": "main",
        "image": bench.cri.image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sleep", "86400"],
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "resources": {"requests": {"memory": "1Mi"}, "limits": {"memory": "256Mi"}},
    }
    spec = {"containers": [container | fields], "automountServiceAccountToken": False}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def _run_pods(cluster: Cluster, *pods: dict[str, Any]) -> None:
    cluster.apply_objects(*pods)
    names = [f"pod/{pod['metadata']['name']}" for pod in pods]
    cluster.run_kubectl("wait", "--for=condition=Ready", "--timeout=5m", *names)


def _sample_cpu(bench: BenchmarkContext, runtime: CriRuntime, name: str) -> None:
    """Record the CPU rate of the daemon, its long-lived helpers and their children as `name`."""
    time.sleep(5)
    pids = [runtime.pid, *(process.pid for process in runtime.list_helper_processes())]
    before = usage.read_process_cpu_seconds(pids)
    time.sleep(SAMPLE_SECONDS)
    bench.record_sample(
        name, (usage.read_process_cpu_seconds(pids) - before) * 1000 / SAMPLE_SECONDS
    )
