"""Output that several commands share: JSON, tables, sizes and progress."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
from google.protobuf.message import Message
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cri_shim.api import admin_pb2 as admin

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def convert_to_dict(message: Message) -> dict[str, Any]:
    """Return every field of `message`. Protobuf's JSON mapping makes strings of 64-bit integers."""
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            value = list(map(convert_to_dict, value) if field.message_type else value)
        fields[field.name] = value
    return fields


def escape_text(text: str) -> str:
    """Return `text` with its control characters escaped, which a terminal would interpret."""
    return text if text.isprintable() else repr(text)[1:-1]


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `header` and `rows` in aligned columns. No row is wrapped, so that grep works."""
    lines = [header, *([escape_text(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )


@contextmanager
def show_progress() -> Iterator[Callable[[admin.Progress], None]]:
    """Yield a function that updates a progress bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:

        def update_bar(progress: admin.Progress) -> None:
            if bar.tasks and bar.tasks[0].description != progress.step:
                bar.remove_task(bar.task_ids[0])
            if not bar.tasks:
                bar.add_task(progress.step, total=progress.total or None)
            bar.update(bar.task_ids[0], completed=progress.completed)

        yield update_bar
