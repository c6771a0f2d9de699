"""Renders pulls as a table with progress bars."""

from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from cri_shim.api import admin_pb2 as admin

_NO_WRAP_WIDTH = 1000
_MIN_TABLE_WIDTH = 120
_STATUS_COLUMNS = ("STAGE", "", "BYTES", "RATE", "LAYERS", "TIME")


def print_tables(listings: Iterable[Sequence[admin.Pull]]) -> None:
    """Print one table for each list of pulls in `listings`."""
    console = Console()
    if not console.is_terminal:
        console.width = _NO_WRAP_WIDTH
    for pulls in listings:
        console.print(_render_table(pulls, console.width))


def show_live_table(listings: Iterable[Sequence[admin.Pull]]) -> None:
    """Show the table for each list of pulls in `listings`, replacing the previous one."""
    with Live(auto_refresh=False) as live:
        for pulls in listings:
            live.update(_render_table(pulls, live.console.width), refresh=True)


def _render_table(pulls: Sequence[admin.Pull], width: int) -> RenderableType:
    if not pulls:
        return "No pulls are running or queued."
    if width < _MIN_TABLE_WIDTH:
        return Group(*(row for pull in pulls for row in _render_narrow_rows(pull)))
    status = (Column(title, no_wrap=True) for title in _STATUS_COLUMNS)
    table = Table(Column("IMAGE", overflow="fold"), *status, box=None, pad_edge=False)
    for pull in pulls:
        table.add_row(
            Group(_render_name(pull), *_render_endpoint_lines(pull)), *_render_status_cells(pull)
        )
    return table


def _render_narrow_rows(pull: admin.Pull) -> tuple[RenderableType, ...]:
    """On a narrow terminal, the name needs a line of its own."""
    status = Table.grid(padding=(0, 2))
    status.add_row("", *_render_status_cells(pull))
    return _render_name(pull), status, *_render_endpoint_lines(pull)


def _render_endpoint_lines(pull: admin.Pull) -> list[Text]:
    lines = [f"endpoint: {pull.endpoint}"] if pull.endpoint else []
    lines += [f"fallback: {fallback}" for fallback in pull.fallbacks]
    lines += [f"not lazy: {reason}" for reason in pull.not_lazy_reasons]
    if pull.last_error:
        lines.append(f"retries: {pull.retries}, last error: {pull.last_error}")
    return [Text(f"  {line}", overflow="fold") for line in lines]


def _render_name(pull: admin.Pull) -> Text:
    return Text(pull.image + (f" ({pull.handler})" if pull.handler else ""), overflow="fold")


def _render_status_cells(pull: admin.Pull) -> tuple[RenderableType, ...]:
    return (
        pull.stage.ljust(len("downloading")),
        ProgressBar(total=pull.total_bytes or 1, completed=pull.bytes, width=16),
        f"{decimal(pull.bytes)} / {decimal(pull.total_bytes)}",
        f"{decimal(pull.bytes_per_second)}/s",
        f"{pull.layers_done}/{pull.layers}",
        f"{pull.seconds:.0f} s",
    )
