"""Syncs unpacked layers to disk, starting while they are still being downloaded."""

import asyncio
import errno
import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from cri_shim.images.progress import PullProgress
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.snapshots.layer_format import DIRECTORY_FORMAT
from cri_shim.snapshots.layer_store import LayerRecord
from cri_shim.util import tasks, thread_pool

_POLL_INTERVAL_SECONDS = 0.05
_SYNC_INTERVAL_BYTES = 8 << 20
_MIN_FOREIGN_DIRTY_BYTES = 32 << 20
_FSYNC_COST_BYTES = 256 << 10  # a disk writes about this much in the time of one fsync
_DIRTY_PATTERN = re.compile(rb"^(?:Dirty|Writeback): +(\d+) kB", re.MULTILINE)


class Writeback:
    """Syncs the layers that the pull with `progress` writes in `directory`.

    syncfs is far faster than an fsync for each file, but also waits for other processes' dirty
    pages. Where those would take longer, each file is synced. `semaphore` bounds the threads that
    are blocked in either call.
    """

    def __init__(
        self, directory: Path, progress: PullProgress, semaphore: asyncio.Semaphore
    ) -> None:
        self._directory = directory
        self._semaphore = semaphore
        self._foreign_dirty_bytes = read_dirty_bytes()
        # syncfs reports the write errors since its descriptor was opened, so open it first.
        self._fd = os.open(directory, os.O_RDONLY)
        self._finishing = asyncio.Event()
        self._periodic_task = tasks.start_monitored_task(self._sync_periodically(progress))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._periodic_task.cancel()
        os.close(self._fd)

    async def sync_remaining(self, layers: Sequence[LayerRecord]) -> None:
        """Return when all data of `layers` is on disk. Raise OSError if any sync failed."""
        self._finishing.set()
        sync: Callable[[int], None] = syscalls.syncfs
        if self._is_fsync_faster(layers):
            names = [layer.directory_name for layer in layers]
            sync = partial(_sync_layer_files, self._directory, names)
        await asyncio.gather(self._run_sync(sync), self._periodic_task)

    def _is_fsync_faster(self, layers: Sequence[LayerRecord]) -> bool:
        own_bytes = sum(layer.info.size for layer in layers)
        foreign_bytes = max(self._foreign_dirty_bytes, read_dirty_bytes() - own_bytes)
        fsync_bytes = _FSYNC_COST_BYTES * sum(layer.info.inode_count for layer in layers)
        return foreign_bytes > max(fsync_bytes, _MIN_FOREIGN_DIRTY_BYTES) and all(
            layer.format_name == DIRECTORY_FORMAT for layer in layers
        )

    async def _sync_periodically(self, progress: PullProgress) -> None:
        # The first syncfs writes the foreign pages, which only a pull of comparable size justifies.
        next_sync_bytes = max(_SYNC_INTERVAL_BYTES, self._foreign_dirty_bytes // 4)
        while not self._finishing.is_set():
            if progress.received_bytes >= next_sync_bytes:
                next_sync_bytes = progress.received_bytes + _SYNC_INTERVAL_BYTES
                self._foreign_dirty_bytes = 0
                await self._run_sync(syscalls.syncfs)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._finishing.wait(), _POLL_INTERVAL_SECONDS)

    async def _run_sync(self, sync: Callable[[int], None]) -> None:
        # A sync can be slow, so it gets a dedicated thread. That thread outlives a cancellation,
        # so it owns a descriptor and a semaphore slot until it ends.
        with ExitStack() as resources:
            await self._semaphore.acquire()
            resources.callback(self._semaphore.release)
            fd = resources.enter_context(closing_fd(os.dup(self._fd)))
            job = _sync_and_release(partial(sync, fd), resources.pop_all())
        await tasks.run_shielded(job)


def read_dirty_bytes() -> int:
    """Return the size of the node's page cache that is dirty or being written back."""
    return sum(map(int, _DIRTY_PATTERN.findall(Path("/proc/meminfo").read_bytes()))) << 10


async def _sync_and_release(sync: Callable[[], None], resources: ExitStack) -> None:
    with resources:
        await thread_pool.run_in_dedicated_thread(sync)


def _sync_layer_files(layers_directory: Path, names: Sequence[str], directory_fd: int) -> None:
    """Fsync the layers `names` in `layers_directory`, or else their filesystem, `directory_fd`."""
    layer_paths = [str(layers_directory / name) for name in names]
    try:
        files, directories, has_special_files = _list_inodes(layer_paths)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return syscalls.syncfs(directory_fd)
    # A symlink or device cannot be opened for fsync. Only a journal commits it with its directory.
    if has_special_files and _lacks_journal(directory_fd):
        return syscalls.syncfs(directory_fd)
    for path in files:  # so that the disk writes them concurrently
        with closing_fd(os.open(path, os.O_RDONLY | os.O_NOFOLLOW)) as fd:
            syscalls.sync_file_range(fd, 0, 0, syscalls.SYNC_FILE_RANGE_WRITE)
    # XFS commits its log only up to an inode's last change, so make that the latest.
    os.chmod(directory_fd, stat.S_IMODE(os.fstat(directory_fd).st_mode))
    parents = [str(layers_directory), str(layers_directory.parent)]
    for path in (*files, *reversed(directories), *parents):
        with closing_fd(os.open(path, os.O_RDONLY)) as fd:
            os.fsync(fd)
    return None


def _list_inodes(roots: Sequence[str]) -> tuple[list[str], list[str], bool]:
    """Return the regular files and the directories in `roots`, and whether there are others."""
    files_by_inode: dict[tuple[int, int], str] = {}
    directories = list(roots)
    has_special_files = False
    for directory in directories:
        with os.scandir(directory) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    directories.append(entry.path)
                elif stat.S_ISREG(status.st_mode):
                    files_by_inode[status.st_dev, status.st_ino] = entry.path
                else:
                    has_special_files = True
    return list(files_by_inode.values()), directories, has_special_files


def _lacks_journal(fd: int) -> bool:
    """Return whether `fd` is on an ext4 filesystem that has no journal."""
    device = os.fstat(fd).st_dev
    with suppress(FileNotFoundError):
        name = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").readlink().name
        return Path("/sys/fs/ext4", name, "journal_task").read_text().strip() == "<none>"
    return False
