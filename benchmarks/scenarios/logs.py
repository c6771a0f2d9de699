"""Containers that print lines of 100 bytes as fast as they can."""

import os
import time
from pathlib import Path

from benchmarks.bench import BenchmarkContext, require_condition
from testing.client import Pod

LINE_COUNT = 2_000_000
ROUND_COUNT = 3


def measure_one_container(bench: BenchmarkContext) -> None:
    """Time 200 MB of logs from one container."""
    for _ in range(ROUND_COUNT):
        _measure_log_throughput(bench, "200 MB of logs", container_count=1)


def measure_fifty_containers(bench: BenchmarkContext) -> None:
    """Time 200 MB of logs from 50 containers."""
    _measure_log_throughput(bench, "200 MB of logs from 50 containers", container_count=50)


def _measure_log_throughput(
    bench: BenchmarkContext, measurement_name: str, container_count: int
) -> None:
    """Each container waits to open a FIFO, so that none prints before the clock starts."""
    pod = bench.cri.run_default_pod()
    names = [f"c{index}" for index in range(container_count)]
    os.mkfifo(start_fifo := _get_log_path(pod, "start"))
    mounts = [{"container_path": "/start", "host_path": str(start_fifo)}]
    line_count = LINE_COUNT // container_count
    for name in names:
        bench.cri.start_container(
            pod, f": < /start; {_build_producer_script(line_count)}", name=name, mounts=mounts
        )
    time.sleep(0.5)
    with (
        bench.measure_cpu(f"CPU for {measurement_name}"),
        bench.measure_time(measurement_name),
        start_fifo.open("wb"),
    ):
        for name in names:
            _wait_for_last_line(_get_log_path(pod, name))
    for name in names:
        _verify_and_delete_log(_get_log_path(pod, name), line_count)
    bench.cri.remove_pod(pod)


def _build_producer_script(line_count: int) -> str:
    copy = f"dd bs=100000 count={line_count // 1000} iflag=fullblock 2>/dev/null"
    return f"yes {'x' * 99} | {copy}; echo END"


def _get_log_path(pod: Pod, name: str) -> Path:
    return Path(pod.config["log_directory"], f"{name}.log")


def _wait_for_last_line(path: Path) -> None:
    deadline = time.monotonic() + 120
    with path.open("rb") as log:
        while os.pread(log.fileno(), 4, max(0, path.stat().st_size - 4)) != b"END\n":
            require_condition(time.monotonic() < deadline, "the last line never arrived")
            time.sleep(0.005)


def _verify_and_delete_log(path: Path, line_count: int) -> None:
    actual_count = path.read_bytes().count(b" stdout F ")
    path.unlink()
    require_condition(
        actual_count == line_count + 1, f"the log has {actual_count} of {line_count + 1} lines"
    )
