"""Starts the span fetcher, and replaces it when it dies or hangs."""

import asyncio
import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec
import structlog

from cri_shim import layout
from cri_shim.cgroups.temporary import TemporaryCgroup, remove_recorded_cgroups
from cri_shim.images.worker.span_protocol import Command, SpanReport
from cri_shim.images.worker_pool import HEARTBEAT_TIMEOUT_SECONDS, WorkerPool, build_environment
from cri_shim.linux.filesystem import closing_fd
from cri_shim.linux.interpreter import build_python_command
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()
_MIN_RESTART_INTERVAL_SECONDS = 0.5
_MAX_REPORT_BYTES = 16 << 20
_CGROUP_PREFIX = "cri-shim-spans-"
_decode_report = msgspec.json.Decoder(SpanReport).decode


class SpanFetcherClient:
    """Keeps one fetcher running, with its lock in `state_directory`.

    Each new process gets the commands from `list_commands`, and its reports go to `on_report`.
    `create_cgroup` returns its cgroup, if it needs one, given the path of the cgroup's record.
    """

    def __init__(
        self,
        state_directory: Path,
        layers_directory: Path,
        worker_pool: WorkerPool,
        *,
        create_cgroup: Callable[[Path], TemporaryCgroup | None],
        list_commands: Callable[[], Iterable[Command]],
        on_report: Callable[[SpanReport], None],
    ) -> None:
        self._state_directory = state_directory
        self._layers_directory = layers_directory
        self._rate_limiter_fd = worker_pool.rate_limiter_fd
        self._create_cgroup = create_cgroup
        self._list_commands = list_commands
        self._on_report = on_report
        self._task: asyncio.Task[None] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._is_detaching = False

    def start(self, group_fd: int, journal_fd: int) -> None:
        """Run a fetcher for the fanotify group `group_fd` and its journal `journal_fd`."""
        self._task = tasks.start_monitored_task(self._run_fetchers(group_fd, journal_fd))

    def send_command(self, command: Command) -> None:
        """Send `command` to the running fetcher, if there is one."""
        if self._writer and not self._writer.is_closing():
            self._writer.write(pickle.dumps(command))

    async def stop(self) -> None:
        """Kill the fetcher, even if an earlier daemon started it."""
        await tasks.cancel_and_wait(self._task)
        os.close(await thread_pool.run_in_dedicated_thread(self._acquire_lock))

    async def detach(self) -> None:
        """Leave the fetcher running. It exits when it has completed its layers."""
        self._is_detaching = True
        await tasks.cancel_and_wait(self._task)

    async def _run_fetchers(self, group_fd: int, journal_fd: int) -> None:
        loop = asyncio.get_running_loop()
        while True:
            restart_time = loop.time() + _MIN_RESTART_INTERVAL_SECONDS
            try:
                async with AsyncExitStack() as stack:
                    reader = await self._start_process(group_fd, journal_fd, stack)
                    while True:
                        async with asyncio.timeout(HEARTBEAT_TIMEOUT_SECONDS):
                            line = await reader.readuntil()
                        self._on_report(_decode_report(line))
            except Exception as error:  # Readers depend on this loop.
                cause = "it exited" if isinstance(error, EOFError) else repr(error)
                log.warning("span fetcher replaced", error=cause)
            await asyncio.sleep(restart_time - loop.time())

    async def _start_process(
        self, group_fd: int, journal_fd: int, stack: AsyncExitStack
    ) -> asyncio.StreamReader:
        parent_end, child_end = socket.socketpair()
        stack.enter_context(parent_end)
        with child_end, closing_fd(await self._wait_for_lock()) as lock_fd:
            arguments = map(str, (self._layers_directory, group_fd, journal_fd))
            process = subprocess.Popen(  # noqa: ASYNC220 (uvloop would fork, and kill it on exit)
                build_python_command(
                    "cri_shim.images.worker.span_main", *arguments, *filter(None, sys.path)
                ),
                stdin=child_end.fileno(),
                stdout=child_end.fileno(),
                pass_fds=[lock_fd, group_fd, journal_fd, self._rate_limiter_fd],
                env=build_environment(self._layers_directory),
                cwd="/",
                start_new_session=True,
            )
            stack.push_async_callback(self._end_process, process)
            os.pwrite(lock_fd, b"%-10d" % process.pid, 0)
        record_file = self._state_directory / f"{_CGROUP_PREFIX}{process.pid}"
        if cgroup := self._create_cgroup(record_file):
            await thread_pool.run_in_thread(cgroup.add_process, process.pid)
        reader, self._writer = await asyncio.open_unix_connection(
            sock=parent_end.dup(), limit=_MAX_REPORT_BYTES
        )
        stack.callback(self._writer.close)
        for command in self._list_commands():
            self.send_command(command)
        return reader

    async def _end_process(self, process: subprocess.Popen[bytes]) -> None:
        if not self._is_detaching:
            process.kill()
            await thread_pool.run_in_dedicated_thread(process.wait)

    async def _wait_for_lock(self) -> int:
        future = thread_pool.start_thread(self._acquire_lock)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.add_done_callback(_close_result)
            raise

    def _acquire_lock(self) -> int:
        """Kill the fetcher that holds the lock, remove its cgroup, and return the locked file."""
        self._state_directory.mkdir(0o700, exist_ok=True)
        fd = os.open(self._state_directory / layout.LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                # A fetcher whose pid was never written has no layers, and exits by itself.
                with suppress(ValueError, ProcessLookupError):
                    os.kill(int(os.pread(fd, 16, 0)), signal.SIGKILL)
                fcntl.flock(fd, fcntl.LOCK_EX)
            os.pwrite(fd, b" " * 10, 0)
            remove_recorded_cgroups(self._state_directory.glob(f"{_CGROUP_PREFIX}*"))
        except BaseException:
            os.close(fd)
            raise
        return fd


def _close_result(future: Future[int]) -> None:
    if not future.exception():
        os.close(future.result())
