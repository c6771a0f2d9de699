"""Request parsing, admission, logging, timing and error codes around every RPC handler.

A service is implemented by plain objects that have one method for each RPC. A method takes the
request, and returns or yields responses, as messages or already serialized. Each method is wrapped
once at start-up, because a gRPC interceptor would slow every call.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Self

import grpc
import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from structlog.contextvars import bind_contextvars, get_contextvars

from cri_shim.audit import redaction
from cri_shim.errors import DeadlineExceeded, InvalidRequest, StartupError
from cri_shim.server import grpc_errors
from cri_shim.server.grpc_errors import RpcContext
from cri_shim.server.rpc_table import RPC_TABLE, AdmissionCheck
from cri_shim.util import spans

log = structlog.get_logger()

type AdmitRequest = Callable[[str, AdmissionCheck, Any], Awaitable[None]]

MAX_BATCH_BYTES = 1 << 20
_SLOW_CALL_SECONDS = 10
_DEADLINE_MARGIN_SECONDS = 0.05
_MAX_ID_LENGTH = 64
_LOG_FIELD_BY_ID_FIELD = {"pod_sandbox_id": "pod", "container_id": "container"}

observers: list[Callable[[str, str, float], None]] = []
"""Each is called with the RPC name, status code and duration in seconds of every finished call."""
secret_sources: list[Callable[[Message | None], Iterable[str]]] = [redaction.list_secrets]
"""Each lists the values that must not appear in the log lines of a request."""


def create_service_handler(
    service: ServiceDescriptor, *implementations: object, admit_request: AdmitRequest
) -> grpc.GenericRpcHandler:
    """Return the gRPC handler that serves `service` with the methods of `implementations`.

    Raise StartupError unless their capitalized methods are exactly the RPCs of `service`, each
    with a row in RPC_TABLE.
    """
    handlers = {
        name: getattr(implementation, name)
        for implementation in implementations
        for name in dir(implementation)
        if name[0].isupper()
    }
    rpc_names = {method.name for method in service.methods}
    for invalid_names, description in (
        (handlers.keys() - rpc_names, "handlers that match no RPC"),
        (rpc_names - handlers.keys(), "RPCs without a handler"),
        (rpc_names - RPC_TABLE.keys(), "RPCs without a row in RPC_TABLE"),
    ):
        if invalid_names:
            raise StartupError(f"{service.full_name} has {description}: {sorted(invalid_names)}")
    method_handlers = {
        method.name: _create_method_handler(method, handlers[method.name], admit_request)
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, method_handlers)


def batch_items(items: Iterable[bytes]) -> Iterator[bytes]:
    """Join `items` into non-empty responses of at most MAX_BATCH_BYTES, or of one larger item.

    An item is a serialized response with one element. Protobuf merges concatenated messages, so
    joined items are a response with all their elements.
    """
    batch: list[bytes] = []
    batch_bytes = 0
    for item in items:
        if batch and batch_bytes + len(item) > MAX_BATCH_BYTES:
            yield b"".join(batch)
            batch = []
            batch_bytes = 0
        batch.append(item)
        batch_bytes += len(item)
    if batch:
        yield b"".join(batch)


class _RpcMethod:
    """One RPC: its handler, wrapped as its row in RPC_TABLE specifies."""

    def __init__(
        self, method: MethodDescriptor, handler: Callable[[Any], Any], admit_request: AdmitRequest
    ) -> None:
        self.name = method.name
        self.request_class = GetMessageClass(method.input_type)
        self.properties = RPC_TABLE[method.name]
        self._handler = handler
        self._admit_request = admit_request

    async def handle_unary_call(self, data: bytes, context: RpcContext) -> bytes:
        async with _RpcCall(self, context) as call:
            request = call.parse_request(data)
            if self.properties.is_traced:
                response = await self._run_traced_handler(request, context)
            else:
                response = await self._run_handler(request)
        return _serialize_response(response)

    async def handle_streaming_call(self, data: bytes, context: RpcContext) -> AsyncIterator[bytes]:
        async with _RpcCall(self, context) as call:
            request = call.parse_request(data)
            if check := self.properties.admission:
                await self._admit_request(self.name, check, request)
            async with aclosing(self._handler(request)) as responses:
                async for response in responses:
                    yield _serialize_response(response)

    async def _run_handler(self, request: Message) -> Any:
        if check := self.properties.admission:
            await self._admit_request(self.name, check, request)
        return await self._handler(request)

    async def _run_traced_handler(self, request: Message, context: RpcContext) -> Any:
        """Report the current step of a slow call and at its deadline, and log a mutation."""
        loop = asyncio.get_running_loop()
        remaining_seconds = context.time_remaining() or math.inf
        trace = spans.Trace(time.monotonic() + remaining_seconds)
        spans.current_trace.set(trace)
        redaction.current_secrets.set(lambda: _list_secrets(request))
        _bind_request_ids(request)
        start_time = loop.time()
        slow_call_timer: asyncio.TimerHandle

        def log_slow_call() -> None:
            nonlocal slow_call_timer
            seconds = round(loop.time() - start_time)
            log.warning(
                "slow call", on=_describe_request(request), step=str(trace), seconds=seconds
            )
            slow_call_timer = loop.call_later(seconds, log_slow_call)

        slow_call_timer = loop.call_later(_SLOW_CALL_SECONDS, log_slow_call)
        has_deadline = 4 * _DEADLINE_MARGIN_SECONDS < remaining_seconds < math.inf
        timeout_seconds = remaining_seconds - _DEADLINE_MARGIN_SECONDS if has_deadline else None
        try:
            async with asyncio.timeout(timeout_seconds) as timeout:
                response = await self._run_handler(request)
        except TimeoutError:
            if timeout.expired():
                raise DeadlineExceeded(f"the deadline came during the step: {trace}") from None
            raise
        finally:
            slow_call_timer.cancel()
        if self.properties.is_mutating:
            duration_ms = round((loop.time() - start_time) * 1000)
            log.info(self.name, on=_describe_request(request), ms=duration_ms)
        return response


class _RpcCall:
    """The context manager of one call. It notifies `observers`, and converts any exception."""

    def __init__(self, method: _RpcMethod, context: RpcContext) -> None:
        self._method = method
        self._context = context
        self._start_time = time.monotonic()
        self._request: Message | None = None

    def parse_request(self, data: bytes) -> Message:
        try:
            self._request = self._method.request_class.FromString(data)
        except DecodeError as error:
            raise InvalidRequest(f"cannot parse the {self._method.name} request") from error
        return self._request

    async def __aenter__(self) -> Self:
        bind_contextvars(rpc=self._method.name)  # gRPC runs each call in its own context.
        return self

    async def __aexit__(self, _: object, cause: BaseException | None, traceback: object) -> None:
        if not isinstance(cause, Exception):
            self._notify_observers("CANCELLED" if cause else "OK")
            return
        _bind_request_ids(self._request)
        description = _describe_request(self._request)
        error = grpc_errors.log_and_convert_error(
            cause,
            self._method.name,
            description,
            _list_secrets(self._request),
            is_mutating=self._method.properties.is_mutating,
        )
        self._notify_observers(error.code)
        # gRPC keeps the abort in a reference cycle, which would retain every frame of the failure.
        cause.__traceback__ = None
        cause.__context__ = None
        cause.__cause__ = None
        del traceback
        await grpc_errors.abort_rpc(self._context, error, description)

    def _notify_observers(self, code: str) -> None:
        for observer in observers:
            observer(self._method.name, code, time.monotonic() - self._start_time)


def _create_method_handler(
    method: MethodDescriptor, handler: Callable[[Any], Any], admit_request: AdmitRequest
) -> Any:
    rpc_method = _RpcMethod(method, handler, admit_request)
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(rpc_method.handle_streaming_call)
    return grpc.unary_unary_rpc_method_handler(rpc_method.handle_unary_call)


def _serialize_response(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


def _list_secrets(request: Message | None) -> list[str]:
    return [secret for source in secret_sources for secret in source(request)]


def _bind_request_ids(request: Message | None) -> None:
    """Add the IDs in `request` to the log context, unless the full IDs are already there."""
    for id_field, log_field in _LOG_FIELD_BY_ID_FIELD.items():
        if (object_id := getattr(request, id_field, "")) and log_field not in get_contextvars():
            bind_contextvars(**{log_field: object_id[:_MAX_ID_LENGTH]})


def _describe_request(request: Any) -> str:
    """Return a short description of the objects that `request` names, free of secrets."""
    parts = []
    for field, value in request.ListFields() if request else ():
        match field.name:
            case "container_id":
                parts.append(f"container {value[:_MAX_ID_LENGTH]}")
            case "pod_sandbox_id":
                parts.append(f"pod sandbox {value[:_MAX_ID_LENGTH]}")
            case "path":
                parts.append(f"file {value[:300]}")
            case "image" if isinstance(value, Message):
                parts.append(f"image {redaction.redact_text(getattr(value, 'image', ''))[:300]}")
            case "config" if namespace := getattr(value.metadata, "namespace", ""):
                parts.append(f"pod {namespace[:100]}/{value.metadata.name[:300]}")
            case "config" if value.metadata.name:
                parts.append(f"container {value.metadata.name[:300]}")
    return ", ".join(parts)
