"""The blobs that `pull.keep_blobs` keeps, as files in the layout of containerd's content store.

A file is synced before it gets its final name, so that name proves that it is complete. Image
records reference blobs, and a file without a reference is garbage at the next start.
"""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from cri_shim import layout
from cri_shim.linux.filesystem import sync_paths
from cri_shim.util import tasks, thread_pool

_DISK_BLOCK_BYTES = 4096


class BlobStore:
    """The blobs below `directory`, by digest. Unreferenced ones are deleted in the background."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._sizes: dict[str, int] = {}
        self._reference_counts: Counter[str] = Counter()
        self._lock = asyncio.Lock()
        """Held to rename or delete a blob, so that a late deletion cannot remove a new copy."""

    async def load_blobs(self) -> None:
        """Find the stored blobs, and delete garbage. Call after the references are restored."""
        if os.path.isdir(self.directory):  # noqa: ASYNC240 (most nodes need no thread at start)
            self._sizes = await thread_pool.run_in_thread(self._scan_directory)
            self._delete_unreferenced(list(self._sizes))

    def create_directories(self) -> None:
        """Create the store's directories. Blocking."""
        self.directory.mkdir(0o755, exist_ok=True)
        (self.directory / layout.BLOBS_DIRECTORY).mkdir(0o755, exist_ok=True)
        (self.directory / layout.INGEST_DIRECTORY).mkdir(0o700, exist_ok=True)

    def get_path(self, digest: str) -> Path:
        """Return the path of the blob with the validated `digest`."""
        return self.directory.joinpath(layout.BLOBS_DIRECTORY, *digest.split(":"))

    def get_size(self, digest: str) -> int | None:
        """Return the size of the blob `digest`, or None if it is not stored."""
        return self._sizes.get(digest)

    def has_blobs(self, digests: Iterable[str]) -> bool:
        """Whether all of `digests` are stored."""
        return all(digest in self._sizes for digest in digests)

    def get_usage(self, digests: Iterable[str] | None = None) -> tuple[int, int]:
        """Return the bytes and inodes of the stored blobs among `digests` (default: all)."""
        stored = self._sizes.keys() if digests is None else self._sizes.keys() & digests
        block_count = sum(-(-self._sizes[digest] // _DISK_BLOCK_BYTES) for digest in stored)
        return block_count * _DISK_BLOCK_BYTES, len(stored)

    def acquire_blobs(self, digests: Iterable[str]) -> None:
        """Add a reference to each of `digests`, which need not be stored yet."""
        self._reference_counts.update(digests)

    def release_blobs(self, digests: Iterable[str]) -> None:
        """Remove a reference from each of `digests`, and delete the blobs that have none left."""
        digests = list(digests)
        self._reference_counts.subtract(digests)
        self._delete_unreferenced(digests)

    async def unregister_missing_blobs(self, digests: Iterable[str]) -> None:
        """Unregister the blobs among `digests` whose files another process deleted."""

        def find_missing(stored: set[str]) -> list[str]:
            return [digest for digest in stored if not os.path.exists(self.get_path(digest))]

        if stored := self._sizes.keys() & digests:
            async with self._lock:
                for digest in await thread_pool.run_in_thread(find_missing, stored):
                    self._sizes.pop(digest, None)

    @asynccontextmanager
    async def reserve_path(self) -> AsyncIterator[Path]:
        """Yield the path of a new, empty file. It is deleted on exit unless it was committed."""
        path = self.directory / layout.INGEST_DIRECTORY / os.urandom(12).hex()

        def create_file() -> None:
            self.create_directories()
            path.touch(0o644)

        try:
            await thread_pool.run_in_thread(create_file)
            yield path
        finally:
            tasks.start_background_task(thread_pool.run_in_thread(path.unlink, missing_ok=True))

    async def commit_blob(self, path: Path, digest: str) -> None:
        """Store the verified file at `path`, from `reserve_path`, as the blob `digest`."""
        blob_path = self.get_path(digest)

        def rename_file() -> int:
            blob_path.parent.mkdir(0o755, exist_ok=True)
            return path.rename(blob_path).stat().st_size

        async def register_blob() -> None:
            async with self._lock:
                self._sizes[digest] = await thread_pool.run_in_thread(rename_file)
            self._delete_unreferenced([digest])

        await thread_pool.run_in_dedicated_thread(sync_paths, path)
        await tasks.run_shielded(register_blob())
        # The pull may fsync only its layers, which does not make the rename durable.
        await thread_pool.run_in_dedicated_thread(sync_paths, *blob_path.parents[:2])

    async def write_blob(self, digest: str, data: bytes) -> None:
        """Store the verified `data` as the acquired blob `digest`, unless that is stored."""
        if digest not in self._sizes:
            async with self.reserve_path() as path:
                await thread_pool.run_in_thread(path.write_bytes, data)
                await self.commit_blob(path, digest)

    def _scan_directory(self) -> dict[str, int]:
        for path in self.directory.glob(f"{layout.INGEST_DIRECTORY}/*"):
            with suppress(OSError):
                path.unlink()
        return {
            f"{path.parent.name}:{path.name}": path.stat().st_size
            for path in self.directory.glob(f"{layout.BLOBS_DIRECTORY}/*/*")
            if path.is_file()
        }

    def _delete_unreferenced(self, digests: list[str]) -> None:
        garbage = []
        for digest in digests:
            if self._reference_counts[digest] <= 0:
                del self._reference_counts[digest]
                if self._sizes.pop(digest, None) is not None:
                    garbage.append(digest)
        if garbage:
            delete_files = partial(self._delete_files, garbage)
            tasks.start_background_task(tasks.retry_with_backoff(delete_files))

    async def _delete_files(self, digests: list[str]) -> None:
        for digest in digests:
            async with self._lock:
                if digest not in self._sizes:
                    await thread_pool.run_in_thread(self.get_path(digest).unlink, missing_ok=True)
