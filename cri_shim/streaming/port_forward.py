"""Port-forward, over any transport."""

import asyncio
import re
import socket
from collections.abc import Sequence
from contextlib import suppress

from cri_shim.audit.fields import RequestTarget
from cri_shim.audit.log import AuditLog
from cri_shim.errors import CriError, InvalidRequest
from cri_shim.linux.process import wait_readable, wait_writable
from cri_shim.streaming.backend import StreamingBackend
from cri_shim.streaming.multiplexer import CHUNK_BYTES, STREAM_OPEN_TIMEOUT_SECONDS, Stream
from cri_shim.streaming.spdy import SpdyMultiplexer
lazy from cri_shim.streaming.websocket import ChannelMultiplexer


class PortForwarder:
    """Forwards connections to the pod `pod_id`. Each has a data stream and an error stream."""

    def __init__(
        self, pod_id: str, target: RequestTarget, backend: StreamingBackend, audit_log: AuditLog
    ) -> None:
        self._pod_id = pod_id
        self._target = target
        self._backend = backend
        self._audit_log = audit_log
        self._recorded_ports: set[int] = set()
        self._awaited_streams: dict[tuple[str, str], asyncio.Future[Stream]] = {}

    async def serve_channels(self, multiplexer: ChannelMultiplexer, ports: Sequence[int]) -> None:
        """Forward one connection to each of `ports`, over two channels of `multiplexer` each."""
        async with asyncio.TaskGroup() as task_group:
            for index, port in enumerate(ports):
                data_stream = multiplexer.open_channel(2 * index)
                error_stream = multiplexer.open_channel(2 * index + 1)
                for stream in (data_stream, error_stream):
                    stream.write(port.to_bytes(2, "little"))
                task_group.create_task(
                    self._forward_connection(data_stream, error_stream, str(port))
                )

    async def serve_streams(self, multiplexer: SpdyMultiplexer) -> None:
        """Forward a connection for each pair of streams on `multiplexer`, until it closes."""
        async with asyncio.TaskGroup() as task_group:
            while stream := await multiplexer.accept_stream():
                task_group.create_task(self._pair_stream(stream))
            for paired_stream in self._awaited_streams.values():
                paired_stream.cancel()

    async def _pair_stream(self, stream: Stream) -> None:
        stream_type = stream.headers.get("streamtype", "")
        # Old clients send no id, but open the data stream immediately after the error stream.
        request_id = (
            stream.headers.get("requestid") or f"#{stream.stream_id - 2 * (stream_type == 'data')}"
        )
        if (future := self._awaited_streams.get((request_id, stream_type))) and not future.done():
            future.set_result(stream)
            return
        paired_type = {"data": "error", "error": "data"}.get(stream_type)
        paired_stream = None
        if paired_type and (request_id, paired_type) not in self._awaited_streams:
            paired_stream = await self._wait_for_paired_stream(
                (request_id, paired_type), stream.headers.get("port", "")
            )
        if not paired_stream:
            stream.close()
            return
        data_stream, error_stream = (
            (stream, paired_stream) if stream_type == "data" else (paired_stream, stream)
        )
        await self._forward_connection(
            data_stream, error_stream, data_stream.headers.get("port", "")
        )

    async def _wait_for_paired_stream(self, key: tuple[str, str], port_text: str) -> Stream | None:
        paired_stream: asyncio.Future[Stream] = asyncio.get_running_loop().create_future()
        self._awaited_streams[key] = paired_stream
        with suppress(CriError):  # audit early; `_forward_connection` reports any error
            await self._audit_port(_parse_port(port_text))
        if not paired_stream.done():
            await asyncio.wait([paired_stream], timeout=STREAM_OPEN_TIMEOUT_SECONDS)
        del self._awaited_streams[key]
        return (
            paired_stream.result()
            if paired_stream.done() and not paired_stream.cancelled()
            else None
        )

    async def _audit_port(self, port: int) -> None:
        if port not in self._recorded_ports:
            await self._audit_log.record_port_connection(self._target, port)
            self._recorded_ports.add(port)

    async def _forward_connection(
        self, data_stream: Stream, error_stream: Stream, port_text: str
    ) -> None:
        error_stream.discard_input()
        try:
            port = _parse_port(port_text)
            await self._audit_port(port)
            async with self._backend.connect_to_port(self._pod_id, port) as pod_socket:
                await _relay_data(data_stream, pod_socket)
        except (CriError, OSError) as forward_error:
            error_stream.write(
                f"cannot forward to pod {self._pod_id}: {forward_error}".encode(errors="replace")
            )
        finally:
            data_stream.close()
            error_stream.close()


def _parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 1 << 16:
        raise InvalidRequest(f"port {text[:20]!r} is not between 1 and 65535")
    return int(text)


async def _relay_data(stream: Stream, pod_socket: socket.socket) -> None:
    """Copy between `stream` and `pod_socket` until both directions reach end of file.

    A reset by the pod is not reported, because clients close every connection at any error text.
    """
    pod_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    async with asyncio.TaskGroup() as task_group:
        upload_task = task_group.create_task(_copy_to_pod(stream, pod_socket))
        download_task = task_group.create_task(_copy_from_pod(stream, pod_socket))
        watcher_task = task_group.create_task(
            _cancel_on_peer_close(stream, upload_task, download_task)
        )
        await asyncio.wait([upload_task, download_task])
        watcher_task.cancel()


async def _cancel_on_peer_close(
    stream: Stream, upload_task: asyncio.Task[None], download_task: asyncio.Task[None]
) -> None:
    await stream.peer_closed.wait()
    if not upload_task.done():
        await asyncio.wait([upload_task], timeout=stream.input_grace)
    upload_task.cancel()
    download_task.cancel()


async def _copy_to_pod(stream: Stream, pod_socket: socket.socket) -> None:
    try:
        while data := memoryview(await stream.read()):
            while data:
                try:
                    data = data[pod_socket.send(data) :]
                except BlockingIOError:
                    await wait_writable(pod_socket.fileno())
        pod_socket.shutdown(socket.SHUT_WR)
    except OSError:
        stream.discard_input()


async def _copy_from_pod(stream: Stream, pod_socket: socket.socket) -> None:
    with suppress(OSError):
        while True:
            # Read only what can be sent at once, so that a thousand connections hold no data.
            await stream.drain()
            try:
                data = pod_socket.recv(CHUNK_BYTES)
            except BlockingIOError:
                await wait_readable(pod_socket.fileno())
                continue
            if not data:
                break
            stream.write(data)
    stream.close_write()
