"""The node's process table."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from testing.node import wait_until


class ProcessInfo(NamedTuple):
    """A process, as read from /proc."""

    pid: int
    parent_pid: int
    command: str
    cpu_seconds: float
    """Including the time of the children that it has reaped."""


def get_process(pid: int) -> ProcessInfo | None:
    """Return the process `pid`, or None if it has exited or is a zombie."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).replace("\0", " ")
    except OSError:
        return None
    cpu_seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return (
        None
        if fields[0] == b"Z"
        else ProcessInfo(pid, int(fields[1]), command.strip(), cpu_seconds)
    )


def list_processes() -> list[ProcessInfo]:
    """Return the node's live processes, in order of PID."""
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
    return [process for pid in pids if (process := get_process(pid))]


def find_processes(command: str) -> list[ProcessInfo]:
    """Return the live processes whose command line is `command`."""
    return [process for process in list_processes() if process.command == command]


def kill_processes(pids: Iterable[int]) -> None:
    """Kill `pids` and wait for their exit. All are stopped first, so that none restarts another."""
    pids = list(pids)
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)
    wait_until(lambda: not any(map(get_process, pids)), f"the exit of processes {pids}")
