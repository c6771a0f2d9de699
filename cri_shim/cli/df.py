"""The `cri-shim df` command."""

import json
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

import click
lazy from rich.filesize import decimal

from cri_shim.api import admin_pb2 as admin
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.cli.connection import connect_to_daemon, socket_option
from cri_shim.cli.output import convert_to_dict, format_table, json_option, show_progress

_SUMMARY_ROW_COUNT = 10
_SHORT_ID_LENGTH = 13  # as in crictl
_TOTAL_LABELS = {
    "images": "Images",
    "blobs": "Kept blobs",
    "writable_layers": "Writable layers",
    "logs": "Container logs",
    "metadata": "Database and audit log",
}


@click.command("df")
@socket_option
@json_option
@click.option("--all", "-a", "show_all", is_flag=True, help="List every row, not the 10 largest.")
def command(socket: Path, as_json: bool, show_all: bool) -> None:
    """Show disk usage by image, layer and container, and what a prune would free."""
    with connect_to_daemon(socket) as channel, show_progress() as update_progress:
        stub = AdminStub(channel)  # type: ignore[no-untyped-call]
        for response in stub.GetDiskUsage(admin.GetDiskUsageRequest()):
            if response.HasField("progress"):
                update_progress(response.progress)
    usage: admin.DiskUsage = response.usage
    usage.images.sort(key=attrgetter("unique_bytes", "bytes"), reverse=True)
    usage.layers.sort(key=attrgetter("bytes"), reverse=True)
    usage.containers.sort(key=lambda item: _get_written_bytes(item) + item.log_bytes, reverse=True)
    if as_json:
        click.echo(json.dumps({"totals": _compute_totals(usage)} | convert_to_dict(usage)))
    else:
        click.echo("\n\n".join(_format_sections(usage, None if show_all else _SUMMARY_ROW_COUNT)))


def _get_written_bytes(container: admin.ContainerUsage) -> int:
    return container.writable_bytes + container.volume_bytes


def _compute_totals(usage: admin.DiskUsage) -> dict[str, dict[str, int]]:
    exited = [container for container in usage.containers if container.state == "exited"]
    totals = {
        "images": (
            sum(layer.bytes for layer in usage.layers),
            sum(layer.bytes for layer in usage.layers if layer.reclaimable),
        ),
        "blobs": (usage.blob_bytes, usage.reclaimable_blob_bytes),
        "writable_layers": (
            sum(map(_get_written_bytes, usage.containers)),
            sum(map(_get_written_bytes, exited)),
        ),
        "logs": (sum(container.log_bytes for container in usage.containers), 0),
        "metadata": (usage.metadata_bytes, 0),
    }
    return {
        name: {"bytes": total_bytes, "reclaimable_bytes": reclaimable_bytes}
        for name, (total_bytes, reclaimable_bytes) in totals.items()
    }


def _format_sections(usage: admin.DiskUsage, row_limit: int | None) -> Iterator[str]:
    available = f"{decimal(usage.available_bytes)} of {decimal(usage.filesystem_bytes)}"
    yield f"{usage.root}: {available} available"
    yield format_table(
        ("TYPE", "SIZE", "RECLAIMABLE"),
        (
            (_TOTAL_LABELS[name], decimal(total["bytes"]), decimal(total["reclaimable_bytes"]))
            for name, total in _compute_totals(usage).items()
        ),
    )
    tables = (
        (
            ("IMAGE", "ID", "SIZE", "SHARED", "UNIQUE", "CONTAINERS", "RECLAIMABLE"),
            list(map(_format_image, usage.images[:row_limit])),
            len(usage.images),
        ),
        (
            ("LAYER", "SIZE", "IMAGES", "CONTAINERS", "PATH"),
            list(map(_format_layer, usage.layers[:row_limit])),
            len(usage.layers),
        ),
        (
            ("CONTAINER", "POD", "NAME", "STATE", "WRITABLE", "VOLUMES", "LOGS", "PATH"),
            list(map(_format_container, usage.containers[:row_limit])),
            len(usage.containers),
        ),
    )
    for header, rows, total_count in tables:
        if rows:
            hidden_count = total_count - len(rows)
            footer = f"\nand {hidden_count} more, which --all lists" if hidden_count else ""
            yield format_table(header, rows) + footer


def _shorten_digest(digest: str) -> str:
    """The key of a generated layer or an artifact starts with its type."""
    prefix, _, hex_digits = digest.partition(":")
    return f"{prefix.rpartition(' ')[0]} {hex_digits[:_SHORT_ID_LENGTH]}".lstrip()


def _format_image(image: admin.ImageUsage) -> tuple[object, ...]:
    sizes = map(decimal, (image.bytes, image.shared_bytes, image.unique_bytes))
    reclaimable = "yes" if image.reclaimable else "no (pinned)" if image.pinned else "no"
    name = image.names[0] if image.names else "<none>"
    return name, _shorten_digest(image.id), *sizes, image.container_count, reclaimable


def _format_layer(layer: admin.LayerUsage) -> tuple[object, ...]:
    counts = layer.image_count, layer.container_count
    return _shorten_digest(layer.key), decimal(layer.bytes), *counts, layer.path


def _format_container(container: admin.ContainerUsage) -> tuple[object, ...]:
    sizes = map(decimal, (container.writable_bytes, container.volume_bytes, container.log_bytes))
    names = container.id[:_SHORT_ID_LENGTH], container.pod, container.name
    return *names, container.state, *sizes, container.writable_path
