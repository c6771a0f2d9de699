"""The `cri-shim verify` command."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from cri_shim.api import admin_pb2 as admin
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.cli.connection import connect_to_daemon, parse_rpc_text, socket_option
from cri_shim.cli.output import convert_to_dict, escape_text, json_option, show_progress
lazy from cri_shim.cli.auth_file import read_auth_file

_MAX_LISTED_NAMES = 10


@click.command("verify")
@socket_option
@json_option
@click.option("--repair", is_flag=True, help="Pull damaged layers again, and replace their files.")
@click.option(
    "--repair-unchecked",
    is_flag=True,
    help="As --repair, and also pull the layers that have no file list to check against.",
)
@click.option(
    "--auth-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Docker config.json with the credentials for those pulls.",
)
@click.argument("images", nargs=-1, type=parse_rpc_text)
def command(
    socket: Path,
    as_json: bool,
    repair: bool,
    repair_unchecked: bool,
    auth_file: Path | None,
    images: tuple[str, ...],
) -> None:
    """Find missing or changed files in the layers of IMAGES, or in all layers.

    The exit status is 1 if a layer is still damaged, or if a requested repair failed.
    """
    request = admin.VerifyLayersRequest(
        images=images, repair=repair or repair_unchecked, repair_unchecked=repair_unchecked
    )
    for scope, credentials in read_auth_file(auth_file).items() if auth_file else ():
        request.logins.add(
            scope=scope,
            username=credentials.username,
            password=credentials.password,
            identity_token=credentials.identity_token,
            registry_token=credentials.registry_token,
        )
    layers: list[admin.VerifiedLayer] = []
    with connect_to_daemon(socket) as channel, show_progress() as update_progress:
        for response in AdminStub(channel).VerifyLayers(request):  # type: ignore[no-untyped-call]
            if response.HasField("progress"):
                update_progress(response.progress)
            elif response.HasField("layer"):
                layers.append(response.layer)
    counts = {"intact": response.layer_count - len(layers), "damaged": 0, "repaired": 0}
    counts |= {"unchecked": 0} | Counter(layer.status for layer in layers)
    is_ok = not counts["damaged"] and not any(layer.repair_error for layer in layers)
    if as_json:
        details = list(map(convert_to_dict, layers))
        click.echo(json.dumps({"ok": is_ok, "counts": counts, "layers": details}))
    else:
        for line in _format_report(layers, counts, is_repair=request.repair):
            click.echo(escape_text(line))
    sys.exit(0 if is_ok else 1)


def _format_report(
    layers: list[admin.VerifiedLayer], counts: dict[str, int], *, is_repair: bool
) -> Iterator[str]:
    unchecked_counts: Counter[str] = Counter()  # by reason
    for layer in layers:
        if layer.status == "unchecked" and not layer.repair_error:
            unchecked_counts[layer.unchecked_reason] += 1
        else:
            yield from _format_layer(layer)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    yield f"Layers: {summary or 'none'}."
    for reason, count in unchecked_counts.items():
        yield f"Unchecked ({count}): {reason}."
    if counts["damaged"] and not is_repair:
        yield "Run `cri-shim verify --repair` to pull the damaged layers again."


def _format_layer(layer: admin.VerifiedLayer) -> Iterator[str]:
    yield f"{layer.status}: layer {layer.key} {layer.path}".rstrip()
    for error in layer.errors:
        yield f"  {error.path}: {error.error}"
    if hidden_count := layer.error_count - len(layer.errors):
        yield f"  and {hidden_count} more files"
    hidden_count = len(layer.images[_MAX_LISTED_NAMES:])
    suffix = f", and {hidden_count} more" if hidden_count else ""
    yield f"  images: {', '.join(layer.images[:_MAX_LISTED_NAMES])}{suffix}"
    if layer.containers and layer.error_count:
        label = "restart these containers" if layer.status == "repaired" else "containers"
        yield f"  {label}: {' '.join(container_id[:13] for container_id in layer.containers)}"
    if layer.repair_error:
        yield f"  cannot repair it: {layer.repair_error}"
    yield ""
