"""Rate-limited output through real pipes, on a simulated clock."""

import os
import time
import tty
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from cri_shim.keeper import event_loop, log_rate_limiter
from cri_shim.keeper.container_io import ContainerOutput
from testing.client import read_log

RATE = 10_000
STEP_SECONDS = 0.01


class InlineThreadPool:
    """Runs each job at once, and its callback in the loop's next iteration."""

    def __init__(self, loop):
        self.loop = loop

    def submit(self, job, on_done):
        job()
        self.loop.call_later(0, lambda: on_done(None))


class Simulation:
    def __init__(self, stack, log_path):
        self.stack = stack
        self.log_path = log_path
        self.now = 0.0
        self.loop = event_loop.EventLoop()

    def start_output(self):
        thread_pool = InlineThreadPool(self.loop)
        self.output = ContainerOutput(self.loop, thread_pool, str(self.log_path), None, RATE)
        self.output.open_log()

    def add_source(self, stream, data, create_fds=os.pipe):
        read_fd, write_fd = create_fds()
        self.stack.callback(os.close, read_fd)
        self.stack.callback(os.close, write_fd)
        if os.isatty(write_fd):
            tty.setraw(write_fd)
        os.set_blocking(write_fd, False)
        os.write(write_fd, data)
        self.output.add_source(stream, read_fd)
        return read_fd

    def run_for(self, seconds):
        """Advance the clock by `seconds`, and return the size of the log."""
        for _ in range(round(seconds / STEP_SECONDS)):
            self.now += STEP_SECONDS
            for _ in range(5):
                self.loop.call_later(0, lambda: None)
                self.loop.run_once()
        return self.log_path.stat().st_size


@pytest.fixture
def simulation(tmp_path, monkeypatch, capfd):
    with ExitStack() as stack:
        simulation = Simulation(stack, tmp_path / "log")
        clock = SimpleNamespace(monotonic=lambda: simulation.now, sleep=time.sleep)
        monkeypatch.setattr(event_loop, "time", clock)
        monkeypatch.setattr(log_rate_limiter, "time", clock)
        simulation.start_output()
        yield simulation
        simulation.output.stop_reading(lambda: None)
        simulation.run_for(STEP_SECONDS)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("line", [b"\n", b"short\n", b"x" * 199 + b"\n"], ids=len)
def test_log_grows_at_the_rate_after_a_burst_of_one_second(simulation, line):
    simulation.run_for(5)  # idle time adds no tokens beyond the burst
    simulation.add_source("stdout", line * (60_000 // len(line)))
    assert simulation.run_for(0.05) == pytest.approx(RATE, abs=0.1 * RATE)
    assert simulation.run_for(4) == pytest.approx(5 * RATE, abs=0.2 * RATE)


def test_terminal_is_limited_too(simulation):
    simulation.add_source("stdout", b"\n" * 4000, os.openpty)
    for _ in range(3):
        size = simulation.run_for(1)
        assert size <= (simulation.now + 1.3) * RATE


def test_both_streams_progress(simulation):
    for stream in ("stdout", "stderr"):
        simulation.add_source(stream, (b"x" * 999 + b"\n") * 60)
    simulation.run_for(4)
    streams = [line.stream for line in read_log(simulation.log_path)][-20:]
    assert min(streams.count("stdout"), streams.count("stderr")) >= 5


def test_no_line_is_lost_at_a_crash_during_a_pause_or_at_the_exit(simulation):
    lines = [b"%d" % number for number in range(10_000)]
    read_fd = simulation.add_source("stdout", b"\n".join(lines) + b"\n")
    simulation.run_for(1)
    simulation.loop = event_loop.EventLoop()  # the first keeper never runs again
    simulation.start_output()
    simulation.output.add_source("stdout", read_fd)
    simulation.run_for(1)
    finished = []
    simulation.output.drain_and_close(lambda: finished.append(True))
    simulation.run_for(0.1)
    assert finished
    assert [line.text for line in read_log(simulation.log_path)] == lines
