"""Renders results as Markdown tables."""

from benchmarks.comparison import ComparisonRow, build_rows
from benchmarks.results import BenchmarkResults, Measurement


def render_markdown(results: BenchmarkResults) -> str:
    """Return the tables of `results`, followed by the machine, versions and errors."""
    runtimes = list(dict.fromkeys(run.runtime for run in results.runs))
    rows = build_rows(results.runs)
    lines = _render_table([row for row in rows if row.target_ratio], runtimes)
    lines += _render_table([row for row in rows if not row.target_ratio], runtimes)
    lines += ["A ratio is the best peer's median over cri-shim's.", ""]
    lines += [f"- {name}: {value}" for name, value in results.machine.items()]
    lines.append(f"- runtimes: {', '.join(dict.fromkeys(run.version for run in results.runs))}")
    for run in results.runs:
        label = f"{run.runtime} {run.oci_runtime}".strip()
        lines += [f"- {label} FAILED {name}: {error}" for name, error in run.errors.items()]
    return "\n".join(lines)


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or as an integer from 100."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _render_table(rows: list[ComparisonRow], runtimes: list[str]) -> list[str]:
    if not rows:
        return []
    header = ["Figure: median (p99)", "OCI runtime", *runtimes, "Ratio"]
    header += ["Bar"] if rows[0].target_ratio else []
    separator = ["---", "---", *["--:"] * (len(header) - 2)]
    cells = [_format_row(row, runtimes) for row in rows]
    return [*(f"| {' | '.join(line)} |" for line in (header, separator, *cells)), ""]


def _format_row(row: ComparisonRow, runtimes: list[str]) -> list[str]:
    ratio = row.ratio
    target = row.target_ratio
    target_status = "" if not (ratio and target) else " met" if ratio >= target else " **short**"
    return [
        f"{row.name}, {row.unit}",
        row.oci_runtime,
        *(format_cell(row.measurements.get(runtime)) for runtime in runtimes),
        f"{ratio:.2f}x" if ratio else "",
        *([f"{target:g}x{target_status}"] if target else []),
    ]


def format_cell(measurement: Measurement | None) -> str:
    """Format the median of `measurement`, and its p99 if it has several samples."""
    if not measurement:
        return ""
    return format_number(measurement.median) + (
        f" ({format_number(measurement.p99)})" if measurement.samples > 1 else ""
    )
