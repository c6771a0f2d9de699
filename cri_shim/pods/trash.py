"""Deleting the directories of removed pods and containers in the background.

Freeing a block can wait for the disk, as with `discard` on ext4 without a journal. A rename does
not, and the next daemon deletes what a crash leaves in the trash directory.
"""

import asyncio
import os
import stat
from contextlib import suppress
from pathlib import Path

import structlog

from cri_shim import layout
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import remove_tree
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()

MAX_PENDING_COUNT = 512
# kubelet's eviction expects the space of a larger directory to be free when its removal returns.
_MAX_ENTRY_COUNT = 64
_MAX_BYTES = 256 << 10
_BATCH_DELAY_SECONDS = 0.2
_RETRY_DELAY_SECONDS = 3
_SECTOR_BYTES = 512


class Trash:
    """The trash directory in the daemon's `root`."""

    def __init__(self, root: Path) -> None:
        self._directory = root / layout.TRASH_DIRECTORY
        self._pending_paths: list[Path] = []
        self._reserved_count = 0  # of the removals in progress that may add a pending path
        self._deletion_task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Create the directory, and start deleting what an earlier daemon left in it."""
        with suppress(OSError):  # on a full disk, `remove_directory` deletes in place
            for path in await thread_pool.run_in_thread(self._create_and_list):
                self._schedule_deletion(path)

    async def remove_directory(self, directory: Path) -> None:
        """Remove `directory`, if it exists. A small one is deleted after this returns."""
        has_capacity = len(self._pending_paths) + self._reserved_count < MAX_PENDING_COUNT
        trash_path = self._directory / os.urandom(16).hex()

        def move_or_delete() -> bool:
            with suppress(OSError):
                if has_capacity and _is_small(directory):
                    directory.rename(trash_path)
                    return True
            remove_tree(directory)
            return False

        self._reserved_count += has_capacity
        try:
            if await thread_pool.run_in_dedicated_thread(move_or_delete):
                self._schedule_deletion(trash_path)
        finally:
            self._reserved_count -= has_capacity

    def _create_and_list(self) -> list[Path]:
        self._directory.mkdir(0o700, exist_ok=True)
        return list(self._directory.iterdir())

    def _schedule_deletion(self, path: Path) -> None:
        self._pending_paths.append(path)
        if not self._deletion_task or self._deletion_task.done():
            self._deletion_task = tasks.start_background_task(self._delete_pending())

    async def _delete_pending(self) -> None:
        """Wait for a pause in the removals, so that a drain has the CPU and the disk."""
        errors: dict[Path, OSError] = {}
        while pending_count := len(self._pending_paths):
            await asyncio.sleep(_RETRY_DELAY_SECONDS if errors else _BATCH_DELAY_SECONDS)
            if pending_count < len(self._pending_paths) < MAX_PENDING_COUNT // 2:
                continue
            batch = self._pending_paths.copy()
            logged_paths = set(errors)
            errors = await thread_pool.run_in_dedicated_thread(_delete_directories, batch)
            self._pending_paths[: len(batch)] = errors
            for path in errors.keys() - logged_paths:
                log.warning(
                    "cannot delete a directory; retrying",
                    directory=str(path),
                    error=str(errors[path]),
                )


def _is_small(directory: Path) -> bool:
    """Return whether `directory` is within both limits, and contains no mount point.

    A leftover mount must fail the caller's removal, whereas the background deletion only logs it.
    """
    device = directory.lstat().st_dev
    directories = [str(directory)]
    entry_count = 0
    byte_count = 0
    for path in directories:
        with os.scandir(path) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                entry_count += 1
                byte_count += status.st_blocks * _SECTOR_BYTES
                if entry_count > _MAX_ENTRY_COUNT or byte_count > _MAX_BYTES:
                    return False
                _, attributes = syscalls.statx(entry.path)
                if status.st_dev != device or attributes & syscalls.STATX_ATTR_MOUNT_ROOT:
                    return False
                if stat.S_ISDIR(status.st_mode):
                    directories.append(entry.path)
    return True


def _delete_directories(directories: list[Path]) -> dict[Path, OSError]:
    """Delete `directories`, and return the error of each one that remains."""
    errors = {}
    for directory in directories:
        try:
            remove_tree(directory)
        except OSError as error:
            errors[directory] = error
    return errors
