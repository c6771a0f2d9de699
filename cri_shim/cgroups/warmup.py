"""Avoiding the RCU grace period of a cgroup migration.

The first migration after an idle period waits for a grace period of 10 to 25 ms, which can exceed
the rest of a container's start. Migrations that follow closely do not wait. So while a start or
an exec is expected, a thread repeatedly migrates the daemon into its own cgroup.
"""

import os
import threading
import time
from contextlib import suppress

from cri_shim.cgroups.hierarchy import CgroupManager, find_own_directory
from cri_shim.linux.filesystem import closing_fd

# Covers kubelet's gaps between a pod's calls, and between the pods of a batch.
_START_SECONDS = 0.15
_EXEC_SECONDS = 0.02  # until the runtime has migrated the process
_INTERVAL_SECONDS = 0.004  # less than the shortest grace period


class CgroupMigrationWarmer:
    """Owns the thread that migrates the daemon in the hierarchy of `cgroups`."""

    def __init__(self, cgroups: CgroupManager) -> None:
        self._cgroups = cgroups
        self._deadline = 0.0
        self._requested = threading.Event()
        threading.Thread(target=self._run_warmup_loop, name="cgroup-warmup", daemon=True).start()

    def warm_for_start(self) -> None:
        """Keep migrating for `_START_SECONDS`, because a container is about to start."""
        self._extend_deadline(_START_SECONDS)

    def warm_for_exec(self) -> None:
        """Keep migrating for `_EXEC_SECONDS`, because an exec is about to start."""
        self._extend_deadline(_EXEC_SECONDS)

    def _extend_deadline(self, seconds: float) -> None:
        self._deadline = max(self._deadline, time.monotonic() + seconds)
        self._requested.set()

    def _run_warmup_loop(self) -> None:
        while self._requested.wait():
            self._requested.clear()
            with suppress(OSError):  # without permission, a start only waits for the grace period
                self._migrate_until_deadline()

    def _migrate_until_deadline(self) -> None:
        procs_file = find_own_directory(self._cgroups, "pids") / "cgroup.procs"
        with closing_fd(os.open(procs_file, os.O_WRONLY)) as fd:
            while time.monotonic() < self._deadline:
                os.write(fd, b"0")
                time.sleep(_INTERVAL_SECONDS)
