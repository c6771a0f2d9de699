"""The daemon's process: its limits, its imports, its event loop and its exit."""

import faulthandler
import gc
import os
import resource
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

lazy import uvloop

from cri_shim.daemon import FATAL_ERROR_PREFIX
from cri_shim.errors import CriError, StartupError
from cri_shim.linux import syscalls
from cri_shim.util.lazy_imports import LIBRARIES, enable_lazy_imports
lazy from cri_shim.daemon import application, log_output
lazy from cri_shim.linux import process

_GRPC_ENVIRONMENT = {
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # every fork is followed by exec
    "GRPC_VERBOSITY": "NONE",
}
_M_ARENA_MAX = -8
# The other packages load at start, so that a pod can be stopped or rolled back without an import.
_FEATURE_PACKAGES = [
    f"cri_shim.{name}"
    for name in ("admission", "images", "keeper", "oci", "registry", "security_profiles", "stats")
]


def run_daemon_process(flags: Mapping[str, Any]) -> NoReturn:
    """Run the daemon with the `flags` of `cri-shim serve`, and exit."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon is about to read the file
    original_environment = dict(os.environ)
    _prepare_process()
    enable_lazy_imports(*LIBRARIES, *_FEATURE_PACKAGES)
    exit_status = 0
    try:
        is_upgraded = uvloop.new_event_loop().run_until_complete(application.run_daemon(flags))
        if is_upgraded:
            log_output.sink.close()
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            os.execve(sys.executable, sys.orig_argv, original_environment)
    except (StartupError, CriError, OSError) as error:
        log_output.sink.error(f"{FATAL_ERROR_PREFIX}{error}")
        exit_status = 1
    log_output.sink.close()
    os._exit(exit_status)  # sys.exit would wait for a thread that is blocked on a mount


def _prepare_process() -> None:
    gc.disable()  # until `memory.configure_allocator`: start-up creates almost no garbage
    syscalls.mallopt(_M_ARENA_MAX, 1)  # per-thread arenas are never returned to the kernel
    for name, value in _GRPC_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.umask(0o022)
    process.set_close_on_exec()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    Path("/proc/self/comm").write_text("cri-shim")
    with suppress(OSError):  # a nested node lacks CAP_SYS_RESOURCE
        Path("/proc/self/oom_score_adj").write_text("-999")
    # Dump every thread's stack, without values, on SIGUSR1 and on the watchdog's SIGABRT.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
