"""The context that each scenario receives, and its measurement helpers."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from benchmarks import usage
from benchmarks.results import Measurement
from testing.client import SLEEP_COMMAND, Client
from testing.processes import list_processes
from testing.registry import Registry
from testing.runtimes import CriRuntime


@dataclass
class BenchmarkContext:
    """The runtime under test, and the samples of the current scenario."""

    cri: Client
    registry: Registry
    runtime: CriRuntime | None
    """None for a runtime that was not launched here, whose CPU and memory are not measured."""
    samples: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))

    def record_sample(self, name: str, value: float, unit: str = "ms") -> None:
        """Add `value`, in `unit`, to the samples of `name`."""
        self.samples[name, unit].append(value)

    def summarize_samples(self) -> dict[str, Measurement]:
        """Return the measurement of each name that has samples."""
        return {
            name: Measurement.from_samples(values, unit)
            for (name, unit), values in self.samples.items()
        }

    @contextmanager
    def measure_time(self, name: str) -> Iterator[None]:
        """Record the block's wall-clock time as a sample of `name`."""
        start_time = time.perf_counter()
        yield
        self.record_sample(name, (time.perf_counter() - start_time) * 1000)

    def measure_repeatedly(
        self, name: str, repeat_count: int, action: Callable[[], object]
    ) -> None:
        """Call `action` `repeat_count` times, and record each duration as a sample of `name`."""
        for _ in range(repeat_count):
            with self.measure_time(name):
                action()

    @contextmanager
    def measure_cpu(
        self, name: str, *, operation_count: int = 1, cleanup_seconds: float = 1
    ) -> Iterator[None]:
        """Record the node's CPU time, divided by `operation_count`, as a sample of `name`.

        The interval is the block and the following `cleanup_seconds`.
        """
        if not self.runtime:
            yield
            time.sleep(cleanup_seconds)
            return
        before = usage.read_node_cpu_seconds(self.registry.pid)
        yield
        time.sleep(cleanup_seconds)
        self.record_sample(
            name, (usage.read_node_cpu_seconds(self.registry.pid) - before) * 1000 / operation_count
        )

    def measure_memory(self, name: str) -> None:
        """Record the runtime's memory as a sample of `name`."""
        if self.runtime:
            self.record_sample(name, usage.read_node_memory_mib(self.registry.pid), "MiB")

    def require_running_containers(self, expected_count: int) -> None:
        """Raise RuntimeError unless /proc shows `expected_count` running containers."""
        if self.runtime:
            actual_count = sum(
                process.command == " ".join(SLEEP_COMMAND) for process in list_processes()
            )
            require_condition(
                actual_count == expected_count,
                f"{actual_count} containers are running; expected {expected_count}",
            )


def require_condition(condition: object, error_message: str) -> None:
    """Raise RuntimeError with `error_message` unless `condition`. Scenarios verify their work."""
    if not condition:
        raise RuntimeError(error_message)
