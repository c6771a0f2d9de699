"""Connecting a command to the running daemon, or to a temporary one."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
import grpc

from cri_shim.api import cri_pb2 as cri
from cri_shim.api.cri_pb2_grpc import RuntimeServiceStub
from cri_shim.daemon import FATAL_ERROR_PREFIX
lazy from cri_shim.cli import serve
lazy from cri_shim.config import loader, xdg
lazy from cri_shim.config.settings import Config

RPC_TIMEOUT_SECONDS = 5
_WAIT_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.02


def _get_configured_socket() -> Path:
    rootless = Path(xdg.get_rootless_defaults()["socket"])
    return (
        rootless
        if os.geteuid() and os.path.exists(rootless)
        else loader.load_config(None, {}).socket
    )


def parse_rpc_text(text: str) -> str:
    """A click type for `text` that goes in an RPC, whose strings must be valid UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{os.fsencode(text)!r} is not valid UTF-8") from None
    return text


socket_option = click.option(
    "--socket",
    type=click.Path(path_type=Path, readable=False),
    default=_get_configured_socket,
    help="The daemon's socket.  [default: the configured one]",
)


@contextmanager
def connect_to_daemon(socket: Path) -> Iterator[grpc.Channel]:
    """Yield a channel to `socket`. An RPC error in the context becomes a `ClickException`."""
    options = [("grpc.max_receive_message_length", 16 << 20), ("grpc.enable_http_proxy", 0)]
    try:
        with grpc.insecure_channel(f"unix:{quote(str(socket))}", options) as channel:
            yield channel
    except grpc.RpcError as error:
        if _is_transport_error(error):
            raise click.ClickException(
                f"no daemon answers at {socket}: is `cri-shim serve` running, and are you root?"
            ) from error
        raise click.ClickException(error.details() or error.code().name) from error


def is_daemon_serving(socket: Path) -> bool:
    """Return whether a daemon at `socket` answers the Version RPC."""
    with suppress(click.ClickException), connect_to_daemon(socket) as channel:
        runtime = RuntimeServiceStub(channel)  # type: ignore[no-untyped-call]
        return bool(runtime.Version(cri.VersionRequest(), timeout=RPC_TIMEOUT_SECONDS).version)
    return False


def wait_until(condition: Callable[[], object], description: str) -> None:
    """Poll `condition` until it is true. The error on timeout names `description`."""
    deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise click.ClickException(f"waited {_WAIT_TIMEOUT_SECONDS} s for {description}")
        time.sleep(_POLL_INTERVAL_SECONDS)


@contextmanager
def run_temporary_daemon(config: Config, flags: Mapping[str, Any]) -> Iterator[grpc.Channel]:
    """Run a daemon with `flags` for the duration of the context, and yield a channel to it.

    `config` is its configuration. Raises `ClickException` if it exits before it serves.
    """
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            serve.DAEMON_COMMAND, env=serve.build_daemon_environment(flags), stderr=log
        ) as daemon,
    ):
        try:
            while not is_daemon_serving(config.socket):
                if daemon.poll() is not None:
                    log.seek(0)
                    error_message = (
                        log.read().strip().rpartition("\n")[2].removeprefix(FATAL_ERROR_PREFIX)
                    )
                    raise click.ClickException(f"the daemon does not start: {error_message}")
                time.sleep(_POLL_INTERVAL_SECONDS)
            with connect_to_daemon(config.socket) as channel:
                yield channel
        finally:
            daemon.terminate()


def _is_transport_error(error: grpc.RpcError) -> bool:
    """Return whether `error` is gRPC's own. The daemon's errors have details in their trailers."""
    return error.code() == grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata()
