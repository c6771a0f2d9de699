"""Temporary leaf cgroups, recorded on disk so that a restarted daemon can remove them."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.oom_counter import read_oom_kill_count

_CONTROLLERS = ("memory", "cpu", "cpuacct", "blkio", "pids")
# Removing one leaf may remove a parent directory that another leaf is about to use.
_directory_lock = threading.Lock()


class TemporaryCgroup:
    """A leaf below `parent_path`, since cgroup v2 allows processes only in leaves.

    The leaf is named after `record_file`, which lists the directories that were created for it.
    All methods block.
    """

    def __init__(self, cgroups: CgroupManager, parent_path: str, record_file: Path) -> None:
        self._cgroups = cgroups
        self._parent_path = parent_path
        self._record_file = record_file
        self._leaf_path = f"{parent_path}/{record_file.name}"
        self._initial_oom_kill_count = 0
        self._is_removed = False

    def add_process(self, pid: int) -> None:
        """Create the cgroup and move `pid` into it, unless `remove_cgroup` ran first."""
        with _directory_lock:
            if self._is_removed:
                return
            self._initial_oom_kill_count = self._read_oom_kill_count()
            leaves = self._get_leaf_directories()
            required = {directory for leaf in leaves for directory in (leaf, *leaf.parents)}
            missing = [directory for directory in required if not directory.exists()]
            self._record_file.parent.mkdir(parents=True, exist_ok=True)
            self._record_file.write_text("".join(f"{directory}\n" for directory in missing))
            for leaf in leaves:
                leaf.mkdir(parents=True)
                (leaf / "cgroup.procs").write_text(str(pid))

    def remove_cgroup(self) -> None:
        """Remove the directories that `add_process` created. The process must have exited."""
        with _directory_lock:
            self._is_removed = True
            remove_recorded_cgroups([self._record_file])

    def was_oom_killed(self) -> bool:
        """Return whether the cgroup has had an OOM kill since `add_process`."""
        return self._read_oom_kill_count() > self._initial_oom_kill_count

    def _get_leaf_directories(self) -> set[Path]:
        return {
            self._cgroups.get_directory(controller, self._leaf_path).resolve()
            for controller in _CONTROLLERS
            if self._cgroups.is_unified or controller in self._cgroups.controllers
        }

    def _read_oom_kill_count(self) -> int:
        # The cgroup v2 counter is hierarchical, and a leaf there may have no memory controller.
        path = self._parent_path if self._cgroups.is_unified else self._leaf_path
        return read_oom_kill_count(str(self._cgroups.get_oom_counter_path(path))) or 0


def remove_recorded_cgroups(record_files: Iterable[Path]) -> None:
    """Remove the empty cgroups that `record_files` list, and each record whose leaf is gone."""
    records = {file: file.read_text().splitlines() for file in record_files if file.exists()}
    for directory in sorted((path for paths in records.values() for path in paths), reverse=True):
        with suppress(OSError):  # a parent that has other children by now
            os.rmdir(directory)
    for file, directories in records.items():
        if not any(path.endswith(file.name) and os.path.exists(path) for path in directories):
            file.unlink()
