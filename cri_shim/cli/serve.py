"""`cri-shim serve`."""

import os
import sys
from collections.abc import Mapping
from typing import Any
lazy import json

import click

from cri_shim.cli.flags import add_config_options, omit_unset_flags
from cri_shim.daemon import FLAGS_VARIABLE

DAEMON_COMMAND = [sys.executable, "-P", "-m", "cri_shim.daemon"]


def build_daemon_environment(flags: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment for `DAEMON_COMMAND`, which passes `flags` to it."""
    return {**os.environ, FLAGS_VARIABLE: json.dumps(omit_unset_flags(flags))}


@add_config_options
@click.command("serve")
@click.pass_obj
def command(serve_requests: list[dict[str, Any]], /, **flags: Any) -> None:
    """Serve the CRI.

    A flag overrides the key of the same name in the configuration file. SIGHUP reloads that file.
    SIGTERM stops the daemon, and leaves containers running.
    """
    serve_requests.append(omit_unset_flags(flags))  # `entry_point` serves, after click returns
