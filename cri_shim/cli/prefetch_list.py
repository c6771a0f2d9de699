"""The `cri-shim prefetch-list` command."""

from pathlib import Path

import click

from cri_shim.api import admin_pb2 as admin
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.cli.connection import connect_to_daemon, parse_rpc_text, socket_option


@click.command("prefetch-list")
@socket_option
@click.argument("image", type=parse_rpc_text)
def command(socket: Path, image: str) -> None:
    """Print what containers have read from the lazy IMAGE, as a prefetch list.

    Run it soon after the image's first start on this node: the list comes from the page cache.
    """
    with connect_to_daemon(socket) as channel:
        stub = AdminStub(channel)  # type: ignore[no-untyped-call]
        response = stub.GetPrefetchList(admin.GetPrefetchListRequest(image=image), timeout=120)
    click.echo(response.json)
