"""The pull worker's entry point. A pull waits for it, so it is optimized for start-up time."""

import gc
import os
import sys

lazy from cri_shim.images.worker.job_runner import JobRunner, drop_privileges
lazy from cri_shim.registry.preload import preload_client


def main() -> None:
    """Serve jobs from stdin. The command-line arguments are the daemon's `sys.path`."""
    sys.path += [directory for directory in sys.argv[1:] if directory not in sys.path]
    gc.disable()  # Imports create no garbage, and collections would add 5% to their time.
    preload_client()  # This must precede the import of JobRunner.
    runner = JobRunner()
    gc.freeze()
    gc.enable()
    drop_privileges()
    os.umask(0)
    sys.setrecursionlimit(5000)  # A fix-up job uses several frames for each directory level.
    runner.serve_jobs()
