"""Groups the measurements of several runs into comparison rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.results import BenchmarkRun, Measurement

CRI_SHIM = "cri-shim"
POD_START_ON_CNI = "Pod start on the same CNI plugins"
MEMORY_ON_CNI = "Memory with 110 pods on the same CNI plugins"
_CNI_ROW_NAMES = {"Pod start": POD_START_ON_CNI, "Memory with 110 pods": MEMORY_ON_CNI}
TARGET_RATIOS: dict[str, float | dict[str, float]] = {
    "Pod start": {"crun": 3.8, "runc": 2.25},
    POD_START_ON_CNI: {"crun": 1.45, "runc": 1.3},
    "Pod start: NRI plugins, 5": {"crun": 2},
    "Starting 110 pods": {"crun": 3.1, "runc": 2.25},
    "Pod teardown": {"crun": 8},
    "Draining 110 pods": {"crun": 4},
    "Exec probe": {"crun": 1.3},
    "Relist of 110 pods": {"crun": 1.2},
    "ContainerStatus": {"crun": 0.65},
    "Container stats, 110 pods": {"crun": 12},
    "Pod stats, 110 pods": {"crun": 6},
    "Memory with 110 pods": 1.2,
    MEMORY_ON_CNI: 1.4,
    "200 MB of logs": 2,
    "Pull to running: many small files": 2,
    "Pull to running: large files": 2.4,
    "Pull to running: many small files, HTTPS": 2,
    "Pull to running: large files, HTTPS": 2.4,
    "Tiny pull beside 3 GiB of unsynced data": 1,
    "Pod teardown beside 3 GiB of unsynced data": 5,
}
"""The minimum ratio that cri-shim aims for."""


@dataclass
class ComparisonRow:
    """One measurement name on one OCI runtime, for each CRI runtime."""

    name: str
    oci_runtime: str
    measurements: dict[str, Measurement]
    """By runtime."""

    @property
    def unit(self) -> str:
        return next(iter(self.measurements.values())).unit

    @property
    def ratio(self) -> float | None:
        """The best peer's median divided by cri-shim's."""
        peers = [
            measurement.median
            for name, measurement in self.measurements.items()
            if name != CRI_SHIM
        ]
        shim_measurement = self.measurements.get(CRI_SHIM)
        return (
            min(peers) / shim_measurement.median
            if peers and shim_measurement and shim_measurement.median > 0
            else None
        )

    @property
    def target_ratio(self) -> float | None:
        target = TARGET_RATIOS.get(self.name)
        return target.get(self.oci_runtime) if isinstance(target, dict) else target


def build_rows(runs: Sequence[BenchmarkRun]) -> list[ComparisonRow]:
    """Return the rows of `runs`: those with a target ratio first, then in measurement order."""
    table: dict[str, dict[str, ComparisonRow]] = {name: {} for name in TARGET_RATIOS}
    for run in runs:
        for name, measurement in _list_measurements(run):
            by_oci = table.setdefault(name, {})
            row = by_oci.setdefault(run.oci_runtime, ComparisonRow(name, run.oci_runtime, {}))
            row.measurements[run.runtime] = measurement
    return [row for by_oci in table.values() for row in by_oci.values()]


def _list_measurements(run: BenchmarkRun) -> Iterator[tuple[str, Measurement]]:
    if (run.runtime, run.network) != (CRI_SHIM, "cni"):
        yield from run.measurements.items()
    for name, row_name in _CNI_ROW_NAMES.items():
        if run.network == "cni" and name in run.measurements:
            yield row_name, run.measurements[name]
