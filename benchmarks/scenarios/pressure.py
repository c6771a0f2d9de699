"""A quiet pod on a node whose CPU, disk or page cache is busy with other work."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.bench import BenchmarkContext, require_condition
from cri_shim.api import cri_pb2 as api
from testing import node
from testing.images import build_layer

DIRTY_MIB = int(os.environ.get("DIRTY_MIB", "3072"))
DIRTY_ROUND_COUNT = 3
START_COUNT = int(os.environ.get("PRESSURE_STARTS", "20"))
PROBES_PER_START = 5
_TINY_FILE_COUNT = 20
_TINY_FILE_BYTES = 100_000


def measure_beside_dirty_pages(bench: BenchmarkContext) -> None:
    """Time a 2 MB pull and a teardown while DIRTY_MIB of another process's data is unsynced."""
    cri = bench.cri
    label = f"beside {DIRTY_MIB / 1024:g} GiB of unsynced data"
    for index in range(DIRTY_ROUND_COUNT):
        files = {f"data/{name}": os.urandom(_TINY_FILE_BYTES) for name in range(_TINY_FILE_COUNT)}
        image = bench.registry.push_image(f"dirty{index}", [build_layer(files)])
        cri.start_container(pod := cri.run_default_pod())
        with _create_dirty_pages(), bench.measure_time(f"Tiny pull {label}"):
            cri.pull_image(image)
        with _create_dirty_pages(), bench.measure_time(f"Pod teardown {label}"):
            cri.remove_pod(pod)
        cri.RemoveImage(image={"image": image})


def measure_saturated_cpu(bench: BenchmarkContext) -> None:
    """Time a quiet pod beside two busy pods for each core."""
    containers = [
        bench.cri.start_container(bench.cri.run_default_pod(), "while :; do :; done")
        for _ in range(2 * len(os.sched_getaffinity(0)))
    ]
    _measure_quiet_pod(bench, "CPU saturated", containers)


def measure_saturated_disk(bench: BenchmarkContext) -> None:
    """Time a quiet pod beside one that keeps the disk's queue full with direct writes."""
    directory = node.create_temporary_directory("volume")
    write = "dd if=/dev/zero of=/data/$name bs=16M count=4 oflag=direct conv=notrunc,fsync"
    container = bench.cri.start_container(
        bench.cri.run_default_pod(),
        f"for name in 1 2 3 4; do while {write} 2>/dev/null; do :; done & done; wait",
        mounts=[{"container_path": "/data", "host_path": str(directory)}],
    )
    _measure_quiet_pod(bench, "disk saturated", [container])


def measure_log_flood(bench: BenchmarkContext) -> None:
    """Time a quiet pod beside one that prints as fast as it can."""
    cri = bench.cri
    container = cri.start_container(cri.run_default_pod(), ["yes", "x" * 99])
    log_path = Path(cri.get_container_status(container).log_path)

    def rotate_log() -> None:
        require_condition(log_path.stat().st_size, f"the log {log_path} is empty")
        log_path.unlink()
        cri.ReopenContainerLog(container_id=container)

    _measure_quiet_pod(bench, "log flood", [container], after_round=rotate_log)


def _measure_quiet_pod(
    bench: BenchmarkContext,
    label: str,
    busy_containers: list[str],
    after_round: Callable[[], None] = lambda: None,
) -> None:
    cri = bench.cri
    time.sleep(0.5)
    for _ in range(START_COUNT):
        with bench.measure_time(f"Pod start, {label}"):
            container = cri.start_container(pod := cri.run_default_pod())
        for _ in range(PROBES_PER_START):
            with bench.measure_time(f"Exec probe, {label}"):
                response = cri.ExecSync(container_id=container, cmd=["true"], timeout=30)
            require_condition(response.exit_code == 0, "the probe failed")
        with bench.measure_time(f"Pod teardown, {label}"):
            cri.remove_pod(pod)
        after_round()
    for container in busy_containers:
        state = cri.get_container_status(container).state
        require_condition(state == api.CONTAINER_RUNNING, f"the busy container {container} exited")


@contextmanager
def _create_dirty_pages() -> Iterator[None]:
    """Write DIRTY_MIB to a file on the runtime's filesystem, and delete the file on exit."""
    directory = node.create_temporary_directory("dirty")
    path = directory / "data"
    block = os.urandom(1 << 20)
    os.sync()
    try:
        with path.open("wb") as file:
            file.writelines(block for _ in range(DIRTY_MIB))
        yield
    finally:
        path.unlink()
        directory.rmdir()
