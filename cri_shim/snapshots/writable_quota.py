"""One project quota for a container's writable layer and its image's volumes. All calls block.

The project ID is stored only on the overlay's work directory, which the container cannot reach.
An ID is free again once it has no inode, so removing the bundle is all the clean-up.
"""

import itertools
import threading
from contextlib import suppress
from pathlib import Path

from cri_shim import layout
from cri_shim.errors import CriError, Unsupported
from cri_shim.linux import process, project_quota
from cri_shim.linux.filesystem import remove_tree
from cri_shim.linux.project_quota import ProjectUsage

FIRST_PROJECT_ID = 1 << 30  # far above kubelet's, which start at 2**20
_BYTES_PER_INODE = 1024  # empty files use inodes, but no blocks

_allocation_lock = threading.Lock()


def require_enforcement(directory: Path) -> None:
    """Raise `Unsupported` unless the filesystem of `directory` enforces project quotas."""
    try:
        is_enforced = project_quota.is_enforced(directory)
    except OSError as error:
        raise Unsupported(f"cannot read the quota state of {directory}: {error}") from error
    if not is_enforced:
        raise Unsupported(
            f"cannot limit writable layers: the filesystem of {directory} does not enforce project"
            " quotas; expected ext4 or XFS, mounted with prjquota, on Linux 5.14 or later"
        )


def create_quota(bundle_directory: Path, max_bytes: int) -> None:
    """Create the writable directories of `bundle_directory`, limited to `max_bytes` in total."""
    require_enforcement(bundle_directory.parent)
    work_directory = bundle_directory / layout.WORK_DIRECTORY
    work_directory.mkdir()
    with _allocation_lock:
        # The lowest free ID, because XFS never frees the disk space of a project's entry.
        project_id = next(
            candidate
            for candidate in itertools.count(FIRST_PROJECT_ID)
            if not project_quota.read_usage(bundle_directory, candidate).inode_count
        )
        max_inodes = max_bytes // _BYTES_PER_INODE
        project_quota.set_limits(bundle_directory, project_id, max_bytes, max_inodes)
        project_quota.set_project_id(work_directory, project_id)
    for name in (layout.UPPER_DIRECTORY, layout.VOLUMES_DIRECTORY):
        charge_directory(bundle_directory, name)


def charge_directory(bundle_directory: Path, name: str) -> None:
    """Put the directory `name` under the quota of `bundle_directory`, if that has one.

    A missing directory is created. An existing one, as from a checkpoint, is replaced by a copy:
    the project of a symlink or a whiteout cannot be changed.
    """
    if not (project_id := _find_project_id(bundle_directory)):
        return
    directory = bundle_directory / name
    original_directory = bundle_directory / layout.UNCHARGED_DIRECTORY
    with suppress(FileNotFoundError):
        directory.rename(original_directory)
    directory.mkdir()
    project_quota.set_project_id(directory, project_id)
    if original_directory.exists():
        result = process.run_process_sync(["cp", "-a", f"{original_directory}/.", directory])
        if result.exit_code:
            raise CriError(f"cannot copy {directory} under its quota: {result.error_message}")
        remove_tree(original_directory)


def read_usage(bundle_directory: Path) -> ProjectUsage | None:
    """Return the usage that the quota of `bundle_directory` counts, or None if it has no quota."""
    with suppress(OSError):  # The bundle was removed, or quotas were turned off at a reboot.
        if project_id := _find_project_id(bundle_directory):
            return project_quota.read_usage(bundle_directory, project_id)
    return None


def _find_project_id(bundle_directory: Path) -> int:
    """Return 0 for a project that the whole bundle has inherited, which is the operator's."""
    project_id = project_quota.get_project_id(bundle_directory / layout.WORK_DIRECTORY)
    is_own = project_id and project_id != project_quota.get_project_id(bundle_directory)
    return project_id if is_own else 0
