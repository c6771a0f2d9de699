"""The audit log file, its backlog, and the thread that writes them in order."""

import asyncio
import errno
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import structlog

from cri_shim import layout
from cri_shim.config.settings import Config
from cri_shim.linux.filesystem import closing_fd
from cri_shim.util import thread_pool

MAX_BACKLOG_BYTES = 4 << 20
WRITE_TIMEOUT_SECONDS = 10

log = structlog.get_logger()
_backlog_lock = threading.Lock()  # one thread appends to the backlog while another drains it


class AuditFile:
    """The audit log and its backlog. Each write reopens the file, so logrotate needs no signal."""

    def __init__(self, config: Config) -> None:
        self._settings = config.admission.audit
        self.path = self._settings.path or config.root / layout.AUDIT_LOG_FILE
        # The state directory is a tmpfs on most nodes, and has space when the disk is full.
        self._backlog_path = config.state / layout.AUDIT_BACKLOG_FILE

    def has_backlog(self) -> bool:
        """Return whether any record waits in the backlog."""
        return _get_file_size(self._backlog_path) > 0

    def append_lines(self, lines: bytes) -> None:
        """Write the backlog, if there is one, and then `lines`. Raises `OSError`."""
        while deferred := self._read_backlog():
            self._append_with_rotation(deferred)
            self._discard_backlog(len(deferred))
        if lines:
            self._append_with_rotation(lines)

    def defer_lines(self, lines: bytes) -> None:
        """Append `lines` to the backlog. Raises `OSError` beyond `MAX_BACKLOG_BYTES`."""
        with _backlog_lock:
            if _get_file_size(self._backlog_path) + len(lines) > MAX_BACKLOG_BYTES:
                raise OSError(errno.ENOBUFS, f"{self._backlog_path} is full")
            _append_atomically(self._backlog_path, lines)

    def _read_backlog(self) -> bytes:
        with _backlog_lock, suppress(FileNotFoundError):
            return self._backlog_path.read_bytes()
        return b""

    def _discard_backlog(self, byte_count: int) -> None:
        """Keep the records that were deferred while the first `byte_count` bytes were written."""
        with _backlog_lock, self._backlog_path.open("r+b") as file:
            file.seek(byte_count)
            if remaining := file.read():
                file.seek(0)
                file.write(remaining)
                file.truncate()
            else:
                self._backlog_path.unlink()

    def _append_with_rotation(self, lines: bytes) -> None:
        size = _get_file_size(self.path)
        limit = self._settings.max_bytes
        if size and limit and size + len(lines) > limit:
            self._rotate_files()
        _append_atomically(self.path, lines)

    def _rotate_files(self) -> None:
        names = [f"{self.path}.{age}" for age in range(self._settings.keep, 0, -1)]
        for older, newer in zip(names, [*names[1:], str(self.path)], strict=True):
            with suppress(FileNotFoundError):
                os.replace(newer, older)
        log.info("rotated the audit log", path=str(self.path), kept=self._settings.keep)


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _open_for_append(path: Path) -> int:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
    try:
        return os.open(path, flags, 0o600)
    except FileNotFoundError:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.open(path, flags, 0o600)


def _append_atomically(path: Path, lines: bytes) -> None:
    """Write all or nothing: a partial line would also corrupt the next one."""
    with closing_fd(_open_for_append(path)) as fd:
        written = 0
        try:
            while written < len(lines):
                written += os.write(fd, lines[written:])
        except OSError:
            with suppress(OSError):
                os.ftruncate(fd, os.fstat(fd).st_size - written)
            raise


class SerialWriter:
    """Runs one write at a time in a thread, so a caller that times out leaves nothing queued."""

    def __init__(self) -> None:
        self._thread = thread_pool.ThreadPool("audit", 1)
        self._lock = asyncio.Lock()
        self._active_write: asyncio.Task[None] | None = None
        self._is_stalled = False

    async def write_lines(self, append: Callable[[bytes], None], lines: bytes) -> None:
        """Call `append` with `lines` in the thread.

        Raises `OSError` on failure or timeout, and immediately while a write that timed out is
        still blocked.
        """
        if not self._is_stalled:
            try:
                async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                    await self._lock.acquire()
                    self._active_write = asyncio.create_task(self._thread.run_job(append, lines))
                    self._active_write.add_done_callback(self._finish_write)
                    await asyncio.wait([task := self._active_write])
            except TimeoutError:
                self._is_stalled = self._active_write is not None
            else:
                return task.result()
        raise TimeoutError(f"no progress in {WRITE_TIMEOUT_SECONDS} s")

    def _finish_write(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # mark it as retrieved: the caller may have timed out
        self._active_write = None
        self._is_stalled = False
        self._lock.release()
