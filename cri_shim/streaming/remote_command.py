"""The Kubernetes remote command protocol (exec and attach), over any transport."""

import asyncio
import json
from contextlib import AbstractAsyncContextManager, suppress
from typing import Annotated

import msgspec

from cri_shim.api import cri_pb2 as cri
from cri_shim.streaming.backend import StdioSession, StreamingBackend
from cri_shim.streaming.multiplexer import STREAM_OPEN_TIMEOUT_SECONDS, Stream
from cri_shim.streaming.spdy import SpdyMultiplexer
from cri_shim.streaming.tcp_connection import ProtocolError
lazy from cri_shim.streaming.websocket import ChannelMultiplexer

MAX_SIZE_MESSAGE_BYTES = 1024
# Programs read their terminal's size at start-up, so an exec waits this long for the client's.
INITIAL_SIZE_TIMEOUT_SECONDS = 0.25
_STREAM_NAMES = ("stdin", "stdout", "stderr", "error", "resize")
_INPUT_STREAM_NAMES = ("stdin", "resize")

_CellCount = Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]


class _TerminalSize(msgspec.Struct):
    width: _CellCount = 0
    height: _CellCount = 0


class TerminalSizeDecoder:
    """Decodes terminal sizes, which are concatenated flat JSON objects, split at any byte."""

    def __init__(self) -> None:
        self._buffer = b""

    def decode_latest_size(self, data: bytes) -> tuple[int, int] | None:
        """Return the last (width, height) that `data` completes, if it is valid."""
        complete_messages, brace, self._buffer = (self._buffer + data).rpartition(b"}")
        last_message = complete_messages.rpartition(b"}")[2]
        if max(len(last_message), len(self._buffer)) > MAX_SIZE_MESSAGE_BYTES:
            raise ProtocolError(f"a terminal size is longer than {MAX_SIZE_MESSAGE_BYTES} bytes")
        try:
            # Go ignores the case of keys, and clients rely on that.
            size = msgspec.json.decode(last_message.lower() + brace, type=_TerminalSize)
        except ValueError, msgspec.DecodeError, RecursionError:
            return None  # browsers send null for a hidden terminal, which must not end a shell
        return (size.width, size.height) if size.width and size.height else None


def encode_exit_status(version: int, exit_code: int) -> bytes:
    """Return the error stream's content for `exit_code` in protocol `version`."""
    if exit_code == 0:
        return _encode_status(version, "", status="Success")
    message = f"command terminated with exit code {exit_code}"
    if not 0 < exit_code < 256:
        return encode_failure_status(version, message)
    details = {"causes": [{"reason": "ExitCode", "message": str(exit_code)}]}
    return _encode_status(
        version, message, status="Failure", reason="NonZeroExitCode", details=details
    )


def encode_failure_status(version: int, message: str) -> bytes:
    """Return the error stream's content for the error `message` in protocol `version`."""
    return _encode_status(version, message, status="Failure", reason="InternalError", code=500)


class RemoteCommand:
    """Serves one exec or attach `request` in protocol `version`."""

    def __init__(
        self, request: cri.ExecRequest | cri.AttachRequest, version: int, backend: StreamingBackend
    ) -> None:
        self._request = request
        self._version = version
        self._backend = backend
        self._streams: dict[str, Stream] = {}
        self._size_decoder = TerminalSizeDecoder()
        requested = (request.stdin, request.stdout, request.stderr, True, request.tty)
        self._stream_names = [
            name
            for name, is_requested in zip(_STREAM_NAMES, requested, strict=True)
            if is_requested
        ]

    def open_channels(self, multiplexer: ChannelMultiplexer) -> None:
        """Open the requested streams as WebSocket channels of `multiplexer`."""
        for name in self._stream_names:
            self._add_stream(name, multiplexer.open_channel(_STREAM_NAMES.index(name)))
        # Clients wait for an empty message on the first output channel.
        first_output = next(name for name in self._streams if name not in _INPUT_STREAM_NAMES)
        multiplexer.send_data(self._streams[first_output].stream_id, b"")

    async def accept_streams(self, multiplexer: SpdyMultiplexer) -> None:
        """Wait for the client to open its streams on `multiplexer`, or raise ProtocolError."""
        missing_names = set(self._stream_names) - ({"resize"} if self._version < 3 else set())
        try:
            async with asyncio.timeout(STREAM_OPEN_TIMEOUT_SECONDS):
                while missing_names:
                    if not (stream := await multiplexer.accept_stream()):
                        raise ConnectionError(
                            "the client disconnected before it opened its streams"
                        )
                    name = stream.headers.get("streamtype", "")
                    if name in missing_names:
                        missing_names.remove(name)
                        self._add_stream(name, stream)
                    else:
                        stream.close()
        except TimeoutError:
            names = ", ".join(sorted(missing_names))
            raise ProtocolError(
                f"streams not opened in {STREAM_OPEN_TIMEOUT_SECONDS} s: {names}"
            ) from None
        multiplexer.reject_new_streams()
        if self._version >= 4:
            # Clients treat an empty error stream as success, even if the connection broke. After
            # this byte, anything but a complete status is invalid JSON, and so a failure.
            self._streams["error"].write(b" ")

    async def run_session(self) -> int:
        """Connect the streams to the process, send all its output, and return its exit code."""
        async with await self._open_session() as session, asyncio.TaskGroup() as task_group:
            input_tasks = [
                task_group.create_task(copy_input(self._streams[name], session))
                for name, copy_input in (("resize", self._apply_sizes), ("stdin", _copy_stdin))
                if name in self._streams
            ]
            await self._send_output(session)
            exit_code = await session.wait_for_exit_code()
            for input_task in input_tasks:
                input_task.cancel()
            return exit_code

    def report_exit(self, exit_code: int) -> None:
        """Send `exit_code` on the error stream."""
        self._streams["error"].write(encode_exit_status(self._version, exit_code))

    def report_failure(self, message: str) -> None:
        """Send the error `message` on the error stream, if that is open."""
        if stream := self._streams.get("error"):
            stream.write(encode_failure_status(self._version, message))

    def _add_stream(self, name: str, stream: Stream) -> None:
        self._streams[name] = stream
        if name not in _INPUT_STREAM_NAMES:
            stream.discard_input()

    async def _open_session(self) -> AbstractAsyncContextManager[StdioSession]:
        if isinstance(self._request, cri.AttachRequest):
            return self._backend.attach_container(self._request)
        size = None
        if stream := self._streams.get("resize"):
            with suppress(TimeoutError):
                async with asyncio.timeout(INITIAL_SIZE_TIMEOUT_SECONDS):
                    size = await self._read_size(stream)
        return self._backend.start_exec(self._request, size)

    async def _read_size(self, stream: Stream) -> tuple[int, int] | None:
        while data := await stream.read():
            if size := self._size_decoder.decode_latest_size(data):
                return size
        return None

    async def _apply_sizes(self, stream: Stream, session: StdioSession) -> None:
        while size := await self._read_size(stream):
            session.resize_terminal(*size)

    async def _send_output(self, session: StdioSession) -> None:
        async for fd_number, data in session.read_output():
            if stream := self._streams.get(_STREAM_NAMES[fd_number]):
                stream.write(data)
            await self._streams["error"].drain()


async def _copy_stdin(stream: Stream, session: StdioSession) -> None:
    while data := await stream.read():
        await session.write_stdin(data)
    await session.close_stdin()


def _encode_status(version: int, message: str, **fields: object) -> bytes:
    if version < 4:
        return message.encode(errors="replace")
    message_field = {"message": message} if message else {}
    return json.dumps({"metadata": {}, **fields, **message_field}, separators=(",", ":")).encode()
