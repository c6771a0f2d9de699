"""Exec, attach and port-forward as a client sees them, for any runtime."""

import itertools
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self

from testing.client import Client
from testing.stream_transports import TUNNEL_PROTOCOL, ChannelConnection, Connection, SpdyConnection

type Transport = Literal["spdy", "websocket"]
PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_CHANNELS = ("stdin", "stdout", "stderr", "error", "resize")


class Stream:
    """One stream of a multiplexed connection."""

    def __init__(self, connection: Connection, stream_id: int) -> None:
        self.connection = connection
        self.stream_id = stream_id

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read, b"")

    def read(self) -> bytes:
        """Return the next bytes, or b"" at the end of the stream."""
        return self.connection.read(self.stream_id)

    def read_all(self) -> bytes:
        """Return the rest of the stream."""
        return b"".join(self)

    def read_until(self, text: bytes) -> bytes:
        """Read until `text` arrives, and return all that was read. Raise EOFError at the end."""
        received = b""
        for chunk in self:
            received += chunk
            if text in received:
                return received
        raise EOFError(f"the stream ended without {text!r}, after {received[-500:]!r}")

    def write(self, data: bytes) -> None:
        """Send `data`."""
        self.connection.write(self.stream_id, data)

    def close_write(self) -> None:
        """Half-close the stream."""
        self.connection.close_write(self.stream_id)

    def write_in_background(
        self, chunks: Iterable[bytes], close_write: bool = True
    ) -> threading.Thread:
        """Send `chunks` from a new thread, then half-close if `close_write`. Return the thread."""

        def write_all() -> None:
            with suppress(OSError):  # the reader detects missing data
                for chunk in chunks:
                    self.write(chunk)
                if close_write:
                    self.close_write()

        thread = threading.Thread(target=write_all, daemon=True)
        thread.start()
        return thread


class ExecResult(NamedTuple):
    """The output and status of an exec or an attach."""

    stdout: bytes
    stderr: bytes
    status: bytes  # the contents of the error stream

    @property
    def exit_code(self) -> int | None:
        """The exit code in a complete status of protocol version 4 or later, or else None."""
        with suppress(ValueError, LookupError):
            status = json.loads(self.status)
            if status["status"] == "Success":
                return 0
            return int(status["details"]["causes"][0]["message"])
        return None


class RemoteProcess:
    """An exec or an attach. Exiting its context closes the connection."""

    def __init__(
        self,
        url: str,
        *,
        stdin: bool = False,
        tty: bool = False,
        transport: Transport = "spdy",
        protocols: Sequence[str] = PROTOCOLS,
    ) -> None:
        stream_ids = {name: stream_id for stream_id, name in enumerate(_CHANNELS)}
        self.connection: SpdyConnection | ChannelConnection
        if transport == "websocket":
            self.connection = ChannelConnection(url, protocols)
        else:
            spdy = SpdyConnection(url, protocols)
            self.connection = spdy
            resize = tty and spdy.protocol.startswith(("v3", "v4"))
            is_requested = {
                "error": True,
                "stdin": stdin,
                "stdout": True,
                "stderr": not tty,
                "resize": resize,
            }
            stream_ids = {
                name: spdy.open_stream({"streamtype": name})
                for name in is_requested
                if is_requested[name]
            }
        streams = {name: Stream(self.connection, stream_ids.get(name, 0)) for name in _CHANNELS}
        self.stdin = streams["stdin"]
        self.stdout = streams["stdout"]
        self.stderr = streams["stderr"]
        self.error = streams["error"]
        self.resize_stream = streams["resize"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.socket.close()

    def resize_terminal(self, width: int, height: int) -> None:
        """Set the terminal's size to `width` columns and `height` rows."""
        self.resize_stream.write(json.dumps({"Width": width, "Height": height}).encode() + b"\n")

    def wait_for_result(self) -> ExecResult:
        """Read to the end, and return the remaining output and the status."""
        with self:
            return ExecResult(self.stdout.read_all(), self.stderr.read_all(), self.error.read_all())


class ForwardedConnection(Stream):
    """One connection to a port of the pod."""

    def __init__(self, connection: SpdyConnection, port: int | str, request_id: int) -> None:
        headers = {"port": str(port), "requestid": str(request_id)}
        self.error = Stream(connection, connection.open_stream(headers | {"streamtype": "error"}))
        self.error.close_write()
        super().__init__(connection, connection.open_stream(headers | {"streamtype": "data"}))


class PortForwardTunnel(SpdyConnection):
    """A port-forward session, which carries any number of connections."""

    def __init__(self, url: str, transport: Transport = "spdy") -> None:
        super().__init__(url, ["portforward.k8s.io" if transport == "spdy" else TUNNEL_PROTOCOL])
        self._request_ids = itertools.count()

    def connect_to_port(self, port: int | str) -> ForwardedConnection:
        """Open a connection to `port` in the pod."""
        return ForwardedConnection(self, port, next(self._request_ids))


def start_exec(
    cri: Client, container: str, command: str | Sequence[str], **options: Any
) -> RemoteProcess:
    """Start `command`, a shell script or an argument list, in `container`.

    `options` are the keywords of `RemoteProcess`.
    """
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    return RemoteProcess(
        cri.Exec(container_id=container, cmd=argv, **_get_stream_flags(options)).url, **options
    )


def attach_container(cri: Client, container: str, **options: Any) -> RemoteProcess:
    """Attach to `container`. `options` are the keywords of `RemoteProcess`."""
    return RemoteProcess(
        cri.Attach(container_id=container, **_get_stream_flags(options)).url, **options
    )


def open_port_forward(cri: Client, pod_id: str, transport: Transport = "spdy") -> PortForwardTunnel:
    """Open a port-forward session to the pod `pod_id` over `transport`."""
    return PortForwardTunnel(cri.PortForward(pod_sandbox_id=pod_id).url, transport)


def _get_stream_flags(options: dict[str, Any]) -> dict[str, bool]:
    stdin = options.get("stdin", False)
    tty = options.get("tty", False)
    return {"stdin": stdin, "stdout": True, "stderr": not tty, "tty": tty}
