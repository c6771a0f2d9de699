"""Counting a cgroup's processes and descriptors through procfs. All functions block."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cri_shim.cgroups.hierarchy import read_member_pids
from cri_shim.cgroups.stats import read_optional_file


@dataclass
class ProcessCounts:
    """The number of a cgroup's processes, and of their open descriptors and sockets."""

    process_count: int = 0
    fd_count: int = 0
    socket_count: int = 0


def count_processes(cgroup_directory: Path) -> ProcessCounts:
    """Count the processes in `cgroup_directory` and its descendants, and their descriptors."""
    counts = ProcessCounts()
    for directory, _, _ in cgroup_directory.walk():
        with suppress(OSError):
            for pid in read_member_pids(directory):
                counts.process_count += 1
                _count_descriptors(pid, counts)
    return counts


def read_open_files_limit(pid: int) -> int | None:
    """Return the soft RLIMIT_NOFILE of `pid`, or None if it has exited."""
    with suppress(OSError):
        for line in read_optional_file(f"/proc/{pid}/limits").splitlines():
            if line.startswith(b"Max open files"):
                return int(line.split()[3])
    return None


def _count_descriptors(pid: int, counts: ProcessCounts) -> None:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                counts.socket_count += os.readlink(entry.path).startswith("socket:")
                counts.fd_count += 1
