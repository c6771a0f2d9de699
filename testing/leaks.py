"""Detects the resources that a runtime leaks on a node."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from testing import node
from testing.processes import list_processes

# kubelet removes pod-level cgroups, SQLite's auxiliary files are transient, and the audit log is
# created on its first write.
_NOT_LEAKS = re.compile(
    r"/kubepods(\.slice)?(/(kubepods-)?pod[^/]*)?$|-(wal|shm|journal)$|/audit\.log$"
)


def snapshot_resources(*directories: Path) -> set[str]:
    """Return the node's mounts, cgroups, links and processes, and the paths in `directories`."""
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    resources = {f"mount {line.split()[4]}" for line in mounts}
    resources |= {f"cgroup {path}" for path, _, _ in os.walk("/sys/fs/cgroup")}
    # Pre-created veths are renamed when pods acquire them, so veths are counted instead of named.
    links = os.listdir("/sys/class/net")
    non_veth_links = [name for name in links if not name.startswith("veth")]
    resources |= {f"link {name}" for name in non_veth_links}
    resources |= {
        f"link veth number {index + 1}" for index in range(len(links) - len(non_veth_links))
    }
    resources |= {f"process {process.pid} {process.command}" for process in list_processes()}
    for directory in directories:
        for path, subdirectories, files in os.walk(directory):
            resources |= {f"file {path}/{name}" for name in subdirectories + files}
    return {entry for entry in resources if not _NOT_LEAKS.search(entry)}


def _wait_for_stable_snapshot(*directories: Path) -> set[str]:
    """Return a snapshot once two consecutive ones are equal."""
    previous = set[str]()
    current = snapshot_resources(*directories)
    while current != previous:
        time.sleep(0.2)
        previous = current
        current = snapshot_resources(*directories)
    return current


@contextmanager
def assert_no_leaks(*directories: Path) -> Iterator[None]:
    """Assert that the block leaves no new resource on the node, or file in `directories`.

    Background clean-up gets a third of DEFAULT_TIMEOUT to finish.
    """
    before = _wait_for_stable_snapshot(*directories)
    yield
    assert_released(lambda: snapshot_resources(*directories) - before, node.DEFAULT_TIMEOUT / 3)


def assert_released(
    list_leaks: Callable[[], set[str]], timeout: float = node.DEFAULT_TIMEOUT
) -> None:
    """Assert that `list_leaks` returns nothing within `timeout` seconds."""
    try:
        node.wait_until(lambda: not list_leaks(), timeout=timeout)
    except TimeoutError:
        leaked = "\n".join(sorted(list_leaks())[:50])
        raise AssertionError(f"leaked resources:\n{leaked}") from None
