"""Updating a running container's cgroup files and systemd unit, with rollback.

The files are written directly, which works under every runtime, covers huge pages and `unified`,
and can be rolled back. All functions block.
"""

import errno
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from cri_shim.cgroups import resources, unit_properties
from cri_shim.cgroups.hierarchy import Cgroup, CgroupManager
from cri_shim.cgroups.resources import Resources
from cri_shim.errors import CriError, InvalidRequest, InvalidState, Unavailable
from cri_shim.linux.filesystem import closing_fd
lazy from cri_shim.cgroups import systemd  # only nodes with the systemd driver load D-Bus

# A kernel may be built without swap accounting, and older ones do not count reserved huge pages.
_OPTIONAL_FILES = re.compile(r"memory\.swap\.max|hugetlb\.\w+\.rsvd\..*")
# These list only the devices that have a setting, so rollback must reset a new device explicitly.
_DEVICE_RESET_VALUES = {
    "io.max": "rbps=max wbps=max riops=max wiops=max",
    "io.latency": "target=max",
    "io.weight": "default",
    "io.bfq.weight": "default",
}
_CRI_FIELD_NAMES = {
    "cpu.shares": "cpu_shares",
    "cpu.weight": "cpu_shares",
    "cpu.cfs_period_us": "cpu_period",
    "cpu.cfs_quota_us": "cpu_quota",
    "cpu.max": "cpu_quota",
    "cpuset.cpus": "cpuset_cpus",
    "cpuset.mems": "cpuset_mems",
    "memory.limit_in_bytes": "memory_limit_in_bytes",
    "memory.max": "memory_limit_in_bytes",
    "memory.memsw.limit_in_bytes": "memory_swap_limit_in_bytes",
    "memory.swap.max": "memory_swap_limit_in_bytes",
}


class MemoryInUse(CriError):
    """The new limit is below the unreclaimable usage. A retry may succeed once that falls."""

    code = "FAILED_PRECONDITION"
    reason = "MEMORY_IN_USE"


def update_cgroup(
    cgroups: CgroupManager,
    cgroup: Cgroup,
    current: Resources,
    change: Resources,
    extra_files: dict[str, str] | None = None,
) -> Resources:
    """Apply `change` to `cgroup`, whose limits are `current`, and return the merged limits.

    `extra_files` has values for other files. If any write fails, the earlier ones are rolled back.
    """
    merged = resources.merge_resources(current, change, cgroups)
    old_files = resources.build_cgroup_files(current, cgroups)
    new_files = resources.build_cgroup_files(merged, cgroups) | (extra_files or {})
    requested_files = resources.build_cgroup_files(change, cgroups)
    changed = {
        name: text
        for name, text in new_files.items()
        if name in requested_files or old_files.get(name) != text
    }

    if not cgroups.get_directory("memory", cgroup.path).exists():
        raise InvalidState("the container has exited")
    with ExitStack() as rollback:
        for path in _list_limited_paths(cgroups, cgroup):
            _write_files(cgroups, path, changed, merged, rollback)
        if cgroups.is_systemd and changed:
            _update_systemd_unit(cgroup, new_files)
            # systemd has rewritten the files: it rounds some, and resets those with no property.
            _write_files(cgroups, cgroup.path, new_files, merged, rollback)
        rollback.pop_all()
    return merged


def restore_unified(cgroups: CgroupManager, cgroup: Cgroup, current: Resources) -> None:
    """Rewrite the `unified` settings of `current` that a systemd reload resets in `cgroup`."""
    directory = cgroups.get_directory("memory", cgroup.path)
    with suppress(FileNotFoundError):  # the container has just exited
        for name, text in current.unified.items():
            if not unit_properties.has_property(name):
                for line in text.strip().splitlines():
                    _write_line(directory / name, line)


def _list_limited_paths(cgroups: CgroupManager, cgroup: Cgroup) -> list[str]:
    """Under systemd, crun runs a container one level below its scope, and limits both."""
    child_path = f"{cgroup.path}/container"
    is_nested = (
        cgroups.is_systemd and (cgroups.get_directory("memory", child_path) / "memory.max").exists()
    )
    return [child_path, cgroup.path] if is_nested else [cgroup.path]


def _update_systemd_unit(cgroup: Cgroup, files: dict[str, str]) -> None:
    properties = unit_properties.build_unit_properties(files)
    try:
        systemd.set_unit_properties(os.path.basename(cgroup.path), properties)
    except OSError as error:
        raise Unavailable(f"cannot record the new limits with systemd: {error}") from error


def _write_files(
    cgroups: CgroupManager, path: str, files: dict[str, str], merged: Resources, rollback: ExitStack
) -> None:
    """Write `files`, retrying once on EINVAL: on cgroup v1, memory may have to follow memsw."""
    # Write memory limits last: rollback cannot restore the page cache that they evict.
    pending = sorted(files, key=lambda name: name.startswith("memory."))
    for is_last_attempt in (False, True):
        for name in list(pending):
            try:
                _write_setting(
                    cgroups.get_directory(name.partition(".")[0], path) / name,
                    files[name],
                    rollback,
                )
            except OSError as error:
                if error.errno == errno.EINVAL and not is_last_attempt:
                    continue
                if error.errno != errno.ENOENT or not _OPTIONAL_FILES.fullmatch(name):
                    raise _convert_write_error(name, files[name], merged, error) from error
            pending.remove(name)


def _write_setting(file: Path, text: str, rollback: ExitStack) -> None:
    old_content = file.read_text()
    if file.name == "memory.oom_control":  # It is read as "oom_kill_disable N", and statistics.
        old_content = old_content.split()[1]
    if file.name == "memory.max":
        _reclaim_memory(file.parent, text)
    # Each line is a separate write, and a later one may fail.
    for line in text.strip().splitlines():
        _write_line(file, line)
        rollback.callback(_restore_setting, file, line, old_content)


def _restore_setting(file: Path, line: str, old_content: str) -> None:
    with suppress(OSError):
        if file.name in _DEVICE_RESET_VALUES and ":" in line:
            _write_line(file, f"{line.split()[0]} {_DEVICE_RESET_VALUES[file.name]}")
        for old_line in old_content.splitlines():
            _write_line(file, old_line)


def _write_line(file: Path, line: str) -> None:
    with closing_fd(os.open(file, os.O_WRONLY)) as fd:
        os.write(fd, f"{line}\n".encode())


def _reclaim_memory(directory: Path, text: str) -> None:
    """Reclaim down to the limit `text`, or raise EBUSY as cgroup v1 does: v2 would OOM-kill."""
    limit = resources.parse_bytes(text)
    if limit is None or (excess := _read_memory_usage(directory) - limit) <= 0:
        return
    with suppress(OSError):  # reclaim may be partial, and kernels before 5.19 lack the file
        _write_line(directory / "memory.reclaim", str(excess))
    lines = (directory / "memory.stat").read_text().splitlines()
    stat = {name: int(value) for name, value in map(str.split, lines)}
    cache = (
        stat["inactive_file"] + stat["active_file"] - stat["file_dirty"] - stat["file_writeback"]
    )
    if _read_memory_usage(directory) - max(cache, 0) > limit:
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))


def _read_memory_usage(directory: Path) -> int:
    return int((directory / "memory.current").read_text())


def _convert_write_error(name: str, text: str, merged: Resources, error: OSError) -> CriError:
    default_name = "hugepage_limits" if name.startswith("hugetlb.") else name
    field_name = (
        f"unified[{name!r}]" if name in merged.unified else _CRI_FIELD_NAMES.get(name, default_name)
    )
    if error.errno == errno.EBUSY and name.startswith(("memory.", "hugetlb.")):
        return MemoryInUse(
            f"{field_name}: the container's unreclaimable memory exceeds {text} bytes"
        )
    return InvalidRequest(f"{field_name}: the kernel rejects {text!r} for {name}: {error.strerror}")
