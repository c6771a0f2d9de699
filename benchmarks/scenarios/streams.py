"""Exec and port-forward over SPDY, which is what kubelet sends."""

import itertools
from collections.abc import Iterator

from benchmarks.bench import BenchmarkContext, require_condition
from testing import streams
from testing.node import wait_until

TRANSFER_MIB = 256
PRODUCER_COMMAND = f"dd if=/dev/zero bs=1M count={TRANSFER_MIB} 2>/dev/null"
CONSUMER_COMMAND = f"dd of=/dev/null bs=1M count={TRANSFER_MIB} iflag=fullblock 2>&1"
CONSUMER_DONE_OUTPUT = f"{TRANSFER_MIB}+0 records out".encode()


def measure_exec_setup(bench: BenchmarkContext) -> None:
    """Time a streamed exec of `true`."""
    container = bench.cri.start_container(bench.cri.run_default_pod())
    for _ in range(20):
        with (
            bench.measure_time("Streamed exec"),
            streams.start_exec(bench.cri, container, ["true"]) as process,
        ):
            require_condition(process.wait_for_result().exit_code == 0, "the command failed")


def measure_exec_throughput(bench: BenchmarkContext) -> None:
    """Time TRANSFER_MIB out of and into an exec."""
    cri = bench.cri
    container = cri.start_container(cri.run_default_pod())
    for _ in range(3):
        with (
            bench.measure_time("256 MiB out of exec"),
            streams.start_exec(cri, container, PRODUCER_COMMAND) as process,
        ):
            _receive_transfer(process.stdout)
        with (
            bench.measure_time("256 MiB into exec"),
            streams.start_exec(cri, container, f"cat | {CONSUMER_COMMAND}", stdin=True) as process,
        ):
            process.stdin.write_in_background(_generate_zero_chunks(), close_write=False)
            process.stdout.read_until(CONSUMER_DONE_OUTPUT)


def measure_port_forward(bench: BenchmarkContext) -> None:
    """Time port-forward set-up, and TRANSFER_MIB in each direction."""
    cri = bench.cri
    pod = bench.cri.run_default_pod()
    for port, script in {
        7001: "echo hello",
        7002: PRODUCER_COMMAND,
        7003: CONSUMER_COMMAND,
    }.items():
        container = cri.start_container(
            pod, ["nc", "-ll", "-p", str(port), "-e", "sh", "-c", script]
        )
    wait_until(lambda: cri.exec_shell(container, "netstat -ltn").count(":700") == 3, "the servers")
    for _ in range(20):
        with (
            bench.measure_time("Port-forward set-up"),
            streams.open_port_forward(cri, pod.id) as tunnel,
        ):
            tunnel.connect_to_port(7001).read_until(b"hello")
    for _ in range(3):
        with (
            bench.measure_time("256 MiB out of port-forward"),
            streams.open_port_forward(cri, pod.id) as tunnel,
        ):
            _receive_transfer(tunnel.connect_to_port(7002))
        with (
            bench.measure_time("256 MiB into port-forward"),
            streams.open_port_forward(cri, pod.id) as tunnel,
        ):
            connection = tunnel.connect_to_port(7003)
            connection.write_in_background(_generate_zero_chunks(), close_write=False)
            connection.read_until(CONSUMER_DONE_OUTPUT)


def _generate_zero_chunks() -> Iterator[bytes]:
    """Return TRANSFER_MIB of zeros, in chunks of the size that kubectl sends."""
    return itertools.repeat(bytes(32 << 10), TRANSFER_MIB * 32)


def _receive_transfer(stream: streams.Stream) -> None:
    remaining_bytes = TRANSFER_MIB << 20
    while remaining_bytes:
        require_condition(data := stream.read(), f"the stream ended {remaining_bytes} bytes early")
        remaining_bytes -= len(data)
