"""A ttrpc connection to one plugin, on which both sides make calls."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import cast, override

from google.protobuf.message import DecodeError

from cri_shim.api import nri_pb2 as nri
from cri_shim.errors import ResourceExhausted
from cri_shim.nri import framing
from cri_shim.nri.framing import FramingError, TtrpcMessage
from cri_shim.util import tasks

PLUGIN_SERVICE = "nri.pkg.api.v1alpha1.Plugin"
RUNTIME_SERVICE = "nri.pkg.api.v1alpha1.Runtime"
INVALID_ARGUMENT_CODE = 3
UNIMPLEMENTED_CODE = 12
MAX_PAYLOAD_BYTES = framing.MAX_BODY_BYTES - 128  # The rest is for the request's other fields.

_MAX_BACKLOG_BYTES = 4 * framing.MAX_BODY_BYTES
_MAX_MESSAGE_CHARACTERS = 1000

type RequestHandler = Callable[[nri.TtrpcRequest], Awaitable[bytes]]


class StatusError(Exception):
    """A call ended with the gRPC status `code` and `message`."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARACTERS])
        self.code = code


class ConnectionClosed(Exception):
    """The connection ended before the response arrived."""


class TtrpcConnection(asyncio.Protocol):
    """Passes the plugin's requests to `handle_request`, which may raise `StatusError`."""

    def __init__(self, handle_request: RequestHandler) -> None:
        self._handle_request = handle_request
        self._decoder = framing.MessageDecoder()
        self._transport: asyncio.Transport | None = None
        self._next_stream_id = 1
        self._responses: dict[int, asyncio.Future[nri.TtrpcResponse | None]] = {}
        self._unanswered_bytes = 0
        self.closed = asyncio.Event()
        self.close_reason = ""

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self.close("it closed the connection")

    @override
    def data_received(self, data: bytes) -> None:
        try:
            for message in self._decoder.decode_messages(data):
                self._dispatch_message(message)
        except (FramingError, DecodeError) as error:
            self.close(f"protocol error: {error}")

    def close(self, reason: str) -> None:
        """End the connection and its pending calls. The first `reason` becomes `close_reason`."""
        if self.closed.is_set():
            return
        self.close_reason = reason
        self.closed.set()
        if self._transport:
            self._transport.abort()
        for future in self._responses.values():
            if not future.done():
                future.set_result(None)

    async def call_method(self, method: str, payload: bytes, timeout_seconds: float) -> bytes:
        """Call the plugin's `method` with `payload`, and return the response's payload.

        Raise `StatusError`, `ConnectionClosed`, or `TimeoutError` after `timeout_seconds`.
        """
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise ResourceExhausted(
                f"the NRI request {method} has {len(payload)} bytes;"
                f" the limit is {MAX_PAYLOAD_BYTES}"
            )
        if self.closed.is_set():
            raise ConnectionClosed(self.close_reason)
        request = nri.TtrpcRequest(
            service=PLUGIN_SERVICE,
            method=method,
            payload=payload,
            timeout_nano=int(timeout_seconds * 1e9),
        )
        stream_id = self._next_stream_id
        self._next_stream_id = (stream_id + 2) % 2**32
        self._responses[stream_id] = asyncio.get_running_loop().create_future()
        try:
            self._send_message(framing.REQUEST_TYPE, stream_id, request.SerializeToString())
            async with asyncio.timeout(timeout_seconds):
                response = await self._responses[stream_id]
        finally:
            del self._responses[stream_id]
        if response is None:
            raise ConnectionClosed(self.close_reason)
        if response.status.code:
            raise StatusError(response.status.code, response.status.message)
        return response.payload

    def _dispatch_message(self, message: TtrpcMessage) -> None:
        if message.message_type == framing.RESPONSE_TYPE:
            future = self._responses.get(message.stream_id)
            if future and not future.done():  # A late response is discarded.
                future.set_result(nri.TtrpcResponse.FromString(message.body))
            return
        request = nri.TtrpcRequest.FromString(message.body)
        size = len(message.body) + 4096  # A task takes memory too.
        self._unanswered_bytes += size
        if self._unanswered_bytes > _MAX_BACKLOG_BYTES:
            raise FramingError(f"its unanswered requests exceed {_MAX_BACKLOG_BYTES} bytes")
        tasks.start_monitored_task(self._answer_request(message.stream_id, request, size))

    async def _answer_request(self, stream_id: int, request: nri.TtrpcRequest, size: int) -> None:
        response = nri.TtrpcResponse(status=nri.TtrpcStatus())
        try:
            response.payload = await self._handle_request(request)
        except StatusError as error:
            response.status.code = error.code
            response.status.message = str(error)
        except DecodeError as error:
            self.close(f"protocol error: {error}")
        finally:
            self._unanswered_bytes -= size
        self._send_message(framing.RESPONSE_TYPE, stream_id, response.SerializeToString())

    def _send_message(self, message_type: int, stream_id: int, body: bytes) -> None:
        if not self._transport or self._transport.is_closing():
            return
        self._transport.write(framing.encode_message(TtrpcMessage(message_type, stream_id, body)))
        if self._transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES:
            self.close(f"it has left over {_MAX_BACKLOG_BYTES} bytes unread")
