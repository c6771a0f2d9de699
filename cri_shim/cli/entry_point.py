"""The `cri-shim` executable. It makes imports lazy before it loads click and the commands."""

import gc
import sys
from importlib import import_module
lazy from typing import Any

from cri_shim.util.lazy_imports import LIBRARIES, enable_lazy_imports
lazy from cri_shim.daemon.main import run_daemon_process

_GC_THRESHOLD = 100_000  # more objects than a command's imports create


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    arguments = sys.argv[1:]
    if arguments == ["serve"]:  # as in the systemd unit, which then needs no click in memory
        run_daemon_process({})
    enable_lazy_imports(*LIBRARIES)
    if "serve" not in arguments:
        enable_lazy_imports("cri_shim")
        gc.set_threshold(_GC_THRESHOLD)
    serve_requests: list[dict[str, Any]] = []
    try:
        import_module("cri_shim.cli.main").main(obj=serve_requests)
    except SystemExit:
        if not serve_requests:
            gc.freeze()  # The interpreter's shutdown then traverses no objects.
            raise
    run_daemon_process(serve_requests[0])
