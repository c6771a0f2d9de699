"""The interface through which the streaming server reaches pods and containers."""

import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from cri_shim.api import cri_pb2 as cri


class StdioSession(Protocol):
    """A connection to one process's standard streams."""

    async def write_stdin(self, data: bytes) -> None:
        """Write all of `data`, waiting for the process to read. Discard it if stdin is closed."""

    async def close_stdin(self) -> None:
        """Signal end of file on stdin."""

    def resize_terminal(self, width: int, height: int) -> None:
        """Set the terminal to `width` columns and `height` rows."""

    def read_output(self) -> AsyncIterator[tuple[int, bytes]]:
        """Yield chunks of stdout (1) and stderr (2) on demand, until the process has exited.

        Children that inherited its streams are read for as long as they keep writing.
        """

    async def wait_for_exit_code(self) -> int:
        """Return the exit code (0 for attach) after `read_output`, or raise CriError on loss."""


class StreamingBackend(Protocol):
    """Opens sessions. Each method raises CriError. Exiting an exec's context kills its process."""

    def start_exec(
        self, request: cri.ExecRequest, size: tuple[int, int] | None
    ) -> AbstractAsyncContextManager[StdioSession]:
        """Start the process of `request`. `size` is its terminal's width and height, if known."""

    def attach_container(
        self, request: cri.AttachRequest
    ) -> AbstractAsyncContextManager[StdioSession]:
        """Attach to the main process of the container in `request`."""

    def connect_to_port(self, pod_id: str, port: int) -> AbstractAsyncContextManager[socket.socket]:
        """Open a non-blocking connection to `port` on the loopback interface of `pod_id`."""
