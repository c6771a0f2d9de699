"""Renders results as an SVG chart, with a panel of bars for each headline measurement."""

from collections.abc import Iterator
from html import escape

from benchmarks.comparison import CRI_SHIM, ComparisonRow, build_rows
from benchmarks.results import BenchmarkResults
from benchmarks.table import format_number

COLUMNS = 2
PANEL_WIDTH = 440
MARGIN = 20
LABEL_WIDTH = 80
BAR_WIDTH = 250
LINE_HEIGHT = 18
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #57606a }
.title { font-weight: 600; font-size: 13px; fill: #1f2328 }
.page { fill: #fff } .shim { fill: #1a7f64 } .peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #9198a1 } .title { fill: #f0f6fc }
  .page { fill: #0d1117 } .shim { fill: #3fb995 } .peer { fill: #59636e }
}
"""


def render_svg(results: BenchmarkResults) -> str:
    """Return the chart of `results` for the first OCI runtime.

    It shows the measurements that have a target ratio, or all if none has.
    """
    oci_runtime = results.runs[0].oci_runtime
    panels = [row for row in build_rows(results.runs) if row.oci_runtime == oci_runtime]
    panels = [row for row in panels if row.target_ratio] or panels
    panel_height = LINE_HEIGHT * (max((len(row.measurements) for row in panels), default=0) + 2)
    width = COLUMNS * PANEL_WIDTH + MARGIN
    height = -(-len(panels) // COLUMNS) * panel_height + 3 * MARGIN
    caption = f"Medians{oci_runtime and f' with {oci_runtime}'}; shorter is better."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        f"<title>CRI runtimes compared</title><style>{STYLE}</style>",
        f'<rect class="page" width="{width}" height="{height}"/>',
        f'<text x="{MARGIN}" y="{height - MARGIN}">{escape(caption)}</text>',
    ]
    for index, row in enumerate(panels):
        line, column = divmod(index, COLUMNS)
        x = MARGIN + column * PANEL_WIDTH
        y = MARGIN + LINE_HEIGHT // 2 + line * panel_height
        parts += [f'<g transform="translate({x} {y})">', *_render_panel(row), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _render_panel(row: ComparisonRow) -> Iterator[str]:
    ratio = f": {row.ratio:.1f}x" if row.ratio else ""
    yield f'<text class="title">{escape(row.name)}{ratio}</text>'
    max_median = max(measurement.median for measurement in row.measurements.values()) or 1
    for line, (runtime, measurement) in enumerate(row.measurements.items(), 1):
        y = line * LINE_HEIGHT
        length = max(1, round(BAR_WIDTH * measurement.median / max_median))
        css_class = "shim" if runtime == CRI_SHIM else "peer"
        value = f"{format_number(measurement.median)} {row.unit}"
        yield f'<text y="{y}">{escape(runtime.rpartition("/")[2])}</text>'
        position = f'x="{LABEL_WIDTH}" y="{y - 11}"'
        yield f'<rect class="{css_class}" {position} width="{length}" height="13"/>'
        yield f'<text x="{LABEL_WIDTH + length + 6}" y="{y}">{value}</text>'
