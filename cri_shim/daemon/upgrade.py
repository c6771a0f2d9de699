"""Restarting the daemon when it needs a file of an installation that was replaced in place."""

import asyncio
import os
import sys

import structlog

from cri_shim.linux import process
from cri_shim.util import installation

log = structlog.get_logger()
_MIN_POLL_INTERVAL_SECONDS = 1.0
_MAX_POLL_INTERVAL_SECONDS = 15.0  # Each check starts an interpreter.
_CHECK_SCRIPT = "import cri_shim.daemon.application, cri_shim.cli.entry_point as e; e.main()"


async def wait_for_upgrade() -> None:
    """Return once an import has found the files replaced, and the new release can be loaded.

    That includes the configuration, which may have changed or have a key that it rejects.
    Until then, the daemon serves every request whose code it has already loaded.
    """
    loop = asyncio.get_running_loop()
    is_replaced = asyncio.Event()
    installation.replacement_observers.append(lambda: loop.call_soon_threadsafe(is_replaced.set))
    installation.guard_imports()
    await is_replaced.wait()
    log.warning("the daemon's files were replaced; waiting for a complete installation")
    interval_seconds = _MIN_POLL_INTERVAL_SECONDS
    logged_error = ""
    while error := await _find_start_error():
        if error != logged_error:
            log.warning("the new release cannot start yet; the old one keeps serving", error=error)
            logged_error = error
        await asyncio.sleep(interval_seconds)
        interval_seconds = min(interval_seconds * 1.25, _MAX_POLL_INTERVAL_SECONDS)


async def _find_start_error() -> str:
    """Return why the new release cannot load its code or the configuration, or ""."""
    # The restart executes this script, which pip writes after the package's files.
    if not os.path.exists(sys.argv[0]):  # noqa: ASYNC240
        return f"{sys.argv[0]} is missing"
    serve_flags = sys.argv[2:]
    check_command = [sys.executable, "-P", "-c", _CHECK_SCRIPT, "config", "check", *serve_flags]
    try:
        result = await process.run_process(check_command, env=os.environ)
    except OSError as error:
        return repr(error)
    return result.error_message.splitlines()[-1] if result.exit_code else ""
