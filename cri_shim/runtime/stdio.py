"""The standard streams of an exec or an attach, as descriptors on the event loop."""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from cri_shim.errors import ResourceExhausted
from cri_shim.linux.process import wait_writable

STDIN = 0
STDOUT = 1
STDERR = 2
IDLE_TIMEOUT_SECONDS = 3.0
"""Seconds for which children of an exited process may keep its streams open without writing."""
_CHUNK_BYTES = 512 << 10
_BUSY_PIPE_BYTES = 32 << 10
_MAX_DRAIN_BYTES = 4 << 20  # above what the pipes hold, so only a surviving writer can reach it


class PipeSession:
    """A `StdioSession` over pipes or a terminal. The caller owns the descriptors."""

    def __init__(
        self,
        fds: dict[int, int],
        exit_future: asyncio.Future[int],
        close_stdin: Callable[[], Awaitable[None]],
        drain_timeout: float,
    ) -> None:
        """Use `fds`, by stream number, and call `close_stdin` at the end of the input.

        `read_output` continues for at most `drain_timeout` seconds after `exit_future` is set.
        """
        self._drain_timeout = drain_timeout
        self._is_truncated = False
        self.has_active_writer = False
        """Whether `drain_output` reached `drain_timeout` while a child was still writing."""
        self._stdin_fd = fds.get(STDIN)
        self._fds = fds
        self._sources = {fd: stream for stream, fd in fds.items() if stream != STDIN}
        self._exit_future = exit_future
        self._close_stdin = close_stdin
        self._grown_fds: set[int] = set()
        self._wakeup_event = asyncio.Event()
        exit_future.add_done_callback(lambda _: self._wakeup_event.set())
        for fd in fds.values():
            os.set_blocking(fd, False)

    async def write_stdin(self, data: bytes) -> None:
        """Write all of `data`, or discard it if stdin is closed."""
        remaining = memoryview(data)
        while remaining and self._stdin_fd is not None:
            self._grow_pipe_buffer(self._stdin_fd, len(remaining))
            try:
                remaining = remaining[os.write(self._stdin_fd, remaining) :]
            except BlockingIOError:
                await wait_writable(self._stdin_fd)
            except OSError:  # the read end is closed
                self.discard_stdin()

    def discard_stdin(self) -> None:
        """Discard all further input."""
        self._stdin_fd = None

    async def close_stdin(self) -> None:
        """Discard all further input, and signal end of file to the process."""
        self.discard_stdin()
        await self._close_stdin()

    def resize_terminal(self, width: int, height: int) -> None:
        """Set the terminal, if there is one, to `width` columns and `height` rows."""
        for terminal_fd in filter(os.isatty, self._fds.values()):
            with suppress(termios.error, OverflowError):
                termios.tcsetwinsize(terminal_fd, (height, width))

    async def read_output(self) -> AsyncIterator[tuple[int, bytes]]:
        """Yield (stream number, chunk) until the process has exited and its output is drained."""
        async for item in self.read_until_exit():
            yield item
        async for item in self.drain_output(IDLE_TIMEOUT_SECONDS, self._drain_timeout):
            yield item

    async def read_until_exit(self) -> AsyncIterator[tuple[int, bytes]]:
        """Yield (stream number, chunk) until the process has exited."""
        while not self._exit_future.done():
            chunks = self._read_sources()
            for item in chunks:
                yield item
            await (asyncio.sleep(0) if chunks else self._wait_for_activity())

    async def drain_output(
        self, idle_timeout: float, drain_timeout: float
    ) -> AsyncIterator[tuple[int, bytes]]:
        """After the exit, yield output until end of file: a child such as `tee` may still write.

        A daemonized child never closes the streams, so stop after `idle_timeout` seconds without
        output, or `drain_timeout` seconds in all. What is in the pipes by then is still read.
        """
        get_time = asyncio.get_running_loop().time
        deadline = get_time() + (0 if self._exit_future.exception() else drain_timeout)
        idle_deadline = get_time() + idle_timeout
        remaining_bytes = _MAX_DRAIN_BYTES
        has_waited = False
        has_child_output = False
        while self._sources:
            if chunks := self._read_sources():
                if remaining_bytes <= 0:
                    self._is_truncated = True
                    self.has_active_writer = True
                    return
                has_child_output = has_waited
                for stream, chunk in chunks:
                    remaining_bytes -= len(chunk) if get_time() >= deadline else 0
                    yield stream, chunk
                await asyncio.sleep(0)
                idle_deadline = get_time() + idle_timeout  # time spent in `yield` is not idle
            elif not self._sources or get_time() >= idle_deadline:
                return
            elif get_time() >= deadline:
                self.has_active_writer = has_child_output
                return
            else:
                has_waited = True
                await self._wait_for_activity(min(deadline, idle_deadline))

    async def wait_for_exit_code(self) -> int:
        """Return the exit code. Raise ResourceExhausted if the drain truncated the output."""
        exit_code = await asyncio.shield(self._exit_future)
        if self._is_truncated and self._drain_timeout:
            raise ResourceExhausted(
                f"the command exited with code {exit_code}, but a child process kept writing for "
                f"{self._drain_timeout:g} s, and the rest of its output was discarded"
            )
        return exit_code

    def _read_sources(self) -> list[tuple[int, bytes]]:
        sources = list(self._sources.items())
        return [(stream, chunk) for fd, stream in sources if (chunk := self._read_source(fd))]

    def _read_source(self, fd: int) -> bytes:
        try:
            chunk = os.read(fd, self._get_read_size(fd))
        except BlockingIOError:
            return b""
        except OSError:  # a terminal without an open slave
            chunk = b""
        if not chunk:
            del self._sources[fd]
        self._grow_pipe_buffer(fd, len(chunk))
        return chunk

    def _get_read_size(self, fd: int) -> int:
        """Size the buffer to the data, because shrinking large buffers fragments the heap."""
        if fd not in self._grown_fds:
            return _BUSY_PIPE_BYTES
        available_bytes = int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
        return min(available_bytes, _CHUNK_BYTES) or _BUSY_PIPE_BYTES

    def _grow_pipe_buffer(self, fd: int, byte_count: int) -> None:
        """Only for busy pipes, because pipe buffers count against a per-user limit."""
        if byte_count >= _BUSY_PIPE_BYTES and fd not in self._grown_fds:
            self._grown_fds.add(fd)
            with suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 2 * _CHUNK_BYTES)

    async def _wait_for_activity(self, deadline: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        self._wakeup_event.clear()
        for fd in self._sources:
            loop.add_reader(fd, self._wakeup_event.set)
        timer = None if deadline is None else loop.call_at(deadline, self._wakeup_event.set)
        try:
            await self._wakeup_event.wait()
        finally:
            if timer:
                timer.cancel()
            for fd in self._sources:
                loop.remove_reader(fd)
