"""Benchmark results, as they are written to JSON. Lower values are always better."""

import math
import statistics
from collections.abc import Sequence
from typing import Self

from msgspec import Struct, field


class Measurement(Struct):
    """A summary of the samples of one quantity."""

    unit: str
    median: float
    p99: float
    """By nearest rank: with under 100 samples, the worst of them."""
    samples: int

    @classmethod
    def from_samples(cls, values: Sequence[float], unit: str) -> Self:
        """Summarize `values`, which are in `unit`."""
        p99 = sorted(values)[math.ceil(0.99 * len(values)) - 1]
        return cls(unit, round(statistics.median(values), 3), round(p99, 3), len(values))


class BenchmarkRun(Struct):
    """One runtime, on one node."""

    runtime: str
    oci_runtime: str = ""
    network: str = ""
    version: str = ""
    measurements: dict[str, Measurement] = field(default_factory=dict, name="figures")
    errors: dict[str, str] = {}
    """By scenario."""


class BenchmarkResults(Struct):
    """All runs of one invocation, and a description of the machine."""

    machine: dict[str, str]
    runs: list[BenchmarkRun]
