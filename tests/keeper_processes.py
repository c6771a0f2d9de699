"""Finding and signalling a daemon's keeper and reaper. A `role` is "keeper" or "reaper"."""

import os
from contextlib import suppress

from testing.node import wait_until

MODULE_BY_ROLE = {"keeper": "cri_shim.keeper.server", "reaper": "cri_shim.keeper.reaper"}


def find_pids(daemon, role):
    """Return the pids of the processes of `daemon` that have `role`."""
    processes = [
        process
        for process in daemon.list_helper_processes()
        if f"{MODULE_BY_ROLE[role]} " in process.command
    ]
    pids = {process.pid for process in processes}
    # Until its exec, a child has its parent's command line.
    return [process.pid for process in processes if process.parent_pid not in pids]


def find_pid(daemon, role):
    """Return the pid of the process of `daemon` that has `role`, or None."""
    return next(iter(find_pids(daemon, role)), None)


def wait_for_pid(daemon, role):
    """Wait until `daemon` has a process with `role`, and return its pid."""
    return wait_until(lambda: find_pid(daemon, role), f"the {role}")


def send_signal(daemon, role, signal_number):
    """Send `signal_number` to the processes of `daemon` that have `role`, if there are any."""
    for pid in find_pids(daemon, role):
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)
