"""The `cri-shim pulls` command."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import click
import grpc

from cri_shim.api import admin_pb2 as admin
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.cli.connection import connect_to_daemon, socket_option
from cri_shim.cli.output import convert_to_dict
lazy from cri_shim.cli import pulls_table  # rich is slow to import

_LIVE_INTERVAL_SECONDS = 0.25


@click.command("pulls")
@socket_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
@click.option("--watch", "-w", is_flag=True, help="Refresh the list until interrupted.")
def command(socket: Path, as_json: bool, watch: bool) -> None:
    """List queued and running image pulls."""
    with connect_to_daemon(socket) as channel, suppress(KeyboardInterrupt):
        if as_json:
            for pulls in _poll_pulls(channel, watch):
                click.echo(json.dumps(list(map(convert_to_dict, pulls))))
            return
        if watch and sys.stdout.isatty():
            pulls_table.show_live_table(_poll_pulls(channel, watch, _LIVE_INTERVAL_SECONDS))
        else:
            pulls_table.print_tables(_poll_pulls(channel, watch))


def _poll_pulls(
    channel: grpc.Channel, watch: bool, interval_seconds: float = 1
) -> Iterator[Sequence[admin.Pull]]:
    stub = AdminStub(channel)  # type: ignore[no-untyped-call]
    while True:
        yield stub.ListPulls(admin.ListPullsRequest(), timeout=10).pulls
        if not watch:
            return
        time.sleep(interval_seconds)
