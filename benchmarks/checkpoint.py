"""Time a pod's checkpoint and restore beside its cold start, for each heap size.

The pod has two containers that fill a heap each, then count over loopback and /dev/shm. A start or
restore ends when both have logged a number. Run as root: .venv/bin/python -m benchmarks.checkpoint
"""

import argparse
import shutil
from collections.abc import Mapping

from benchmarks import table
from benchmarks.bench import BenchmarkContext, require_condition
from testing import checkpoints, node
from testing.client import Client
from testing.registry import Registry
from testing.runtimes import CriShim

_MEMORY_OVERHEAD_MIB = 256
_DEADLINE_SECONDS = 20 * node.DEFAULT_TIMEOUT


def measure_checkpoint_and_restore(bench: BenchmarkContext, heap_mib: int) -> None:
    """Record one sample of each step in `bench`, with a heap of `heap_mib` in each container."""
    cri = bench.cri
    resources = {"memory_limit_in_bytes": (heap_mib + _MEMORY_OVERHEAD_MIB) << 20}
    containers = {
        role: {"command": ["counter", role, str(heap_mib)], "linux": {"resources": resources}}
        for role in checkpoints.COUNTER_ROLES
    }
    path = node.create_temporary_directory("checkpoint")
    with bench.measure_time("cold start"):
        pod = cri.run_default_pod()
        container_ids = checkpoints.start_containers(cri, pod, containers)
        _wait_for_first_counts(cri, container_ids)
    with bench.measure_time("CheckpointPod"):
        checkpoints.checkpoint_pod(cri, pod, container_ids, path, deadline=_DEADLINE_SECONDS)
    cri.remove_pod(pod)
    with bench.measure_time("restore"):
        with bench.measure_time("restore: RestorePod"):
            pod, container_ids = checkpoints.restore_pod(
                cri, path, cri.build_pod_config(), containers, deadline=_DEADLINE_SECONDS
            )
        with bench.measure_time("restore: both StartContainer calls"):
            for container_id in container_ids.values():
                cri.StartContainer(container_id=container_id)
        first_counts = _wait_for_first_counts(cri, container_ids)
    require_condition(min(first_counts) > 1, f"the restored pod counts from {first_counts}")
    cri.remove_pod(pod)
    shutil.rmtree(path)


def _wait_for_first_counts(cri: Client, container_ids: Mapping[str, str]) -> list[int]:
    def read_first_counts() -> list[int] | None:
        logs = [cri.read_logs(container_id).split() for container_id in container_ids.values()]
        return [int(words[0]) for words in logs] if all(logs) else None

    return node.wait_until(read_first_counts, "both containers to count", max_interval=0.005)


def main() -> None:
    """Measure each heap size, and print the results."""
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("--heap-mib", type=int, nargs="+", default=[4, 512], help="per container")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--oci-runtime", default="runc")
    options = parser.parse_args()
    if not node.is_in_test_node():
        node.enter_test_node()
    if not checkpoints.is_criu_usable():
        parser.error("`criu check` fails: CRIU is missing, or does not work on this kernel")
    toml = "pods.restore_checkpoints = true"
    with (
        Registry() as registry,
        CriShim(registry.address, runtime=options.oci_runtime, toml=toml) as daemon,
    ):
        daemon.cri.image = checkpoints.push_counter_image(registry)
        daemon.cri.pull_image()
        for heap_mib in options.heap_mib:
            bench = BenchmarkContext(daemon.cri, registry, daemon)
            for _ in range(options.repeats):
                measure_checkpoint_and_restore(bench, heap_mib)
            print(f"With a heap of {heap_mib} MiB in each container: median (worst)")
            for name, measurement in bench.summarize_samples().items():
                print(f"  {name + ', ms':42}{table.format_cell(measurement)}", flush=True)


if __name__ == "__main__":
    main()
