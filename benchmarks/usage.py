"""A runtime's CPU and memory usage."""

import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from testing import node, processes


def read_node_cpu_seconds(registry_pid: int) -> float:
    """Return the node's CPU time, excluding this process and `registry_pid`.

    It includes shims, plugins, background work and the workloads.
    """
    if node.is_cgroup_v2():
        total = int(Path("/sys/fs/cgroup/cpu.stat").read_text().split()[1]) / 1e6
    else:
        total = int(next(Path("/sys/fs/cgroup").glob("*/cpuacct.usage")).read_text()) / 1e9
    return total - time.process_time() - read_process_cpu_seconds([registry_pid])


def read_process_cpu_seconds(pids: Iterable[int]) -> float:
    """Return the total CPU time of `pids` and the children that they have reaped."""
    return sum(process.cpu_seconds for pid in pids if (process := processes.get_process(pid)))


def read_node_memory_mib(registry_pid: int) -> float:
    """Return the node's PSS, excluding workloads, shells, this process and `registry_pid`.

    The kernel's PSS divides a library's pages among all processes that map it, including this one,
    so each file-backed page is counted here once, in full.
    """
    anonymous = 0
    files = Counter[str]()
    for process in processes.list_processes():
        executable = Path(process.command.partition(" ")[0]).name
        if process.pid in (1, os.getpid(), registry_pid) or executable in ("sleep", "bash"):
            continue
        with suppress(OSError, IndexError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            anonymous += int(rollup.split("Pss_Anon:")[1].split()[0])
            files |= _read_resident_file_pages(process.pid)
    return (anonymous + files.total()) / 1024


def _read_resident_file_pages(pid: int) -> Counter[str]:
    """Return the resident KiB of each file mapping of `pid`."""
    resident = Counter[str]()
    mapping = ""
    for line in Path(f"/proc/{pid}/smaps").read_text(errors="replace").splitlines():
        match line.split():
            case ["Rss:", size, _]:
                resident[mapping] += int(size)
            case ["Anonymous:", size, _]:
                resident[mapping] -= int(size)
            case [addresses, _, offset, device, inode, *_] if "-" in addresses:
                mapping = f"{device} {inode} {offset}"
    return resident
