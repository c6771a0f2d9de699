"""OpenTelemetry tracing of RPCs. Imported only if `tracing.endpoint` is set."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, override

import grpc
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cri_shim import __version__
from cri_shim.config.sections import TracingConfig
from cri_shim.server import rpc
from cri_shim.server.grpc_errors import RpcContext
from cri_shim.util import spans, thread_pool

_FLUSH_TIMEOUT_SECONDS = 3


class TracingInterceptor(grpc.aio.ServerInterceptor):
    """Exports a span for each unary RPC, with a child for each of its `record_span` contexts."""

    def __init__(self, settings: TracingConfig) -> None:
        logging.getLogger("opentelemetry.util.re").addFilter(_redact_header_warning)
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(settings.sample_rate),
            Resource.create({"service.name": "cri-shim", "service.version": __version__}),
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(settings.endpoint)))
        self._tracer = self._provider.get_tracer("cri_shim")
        rpc.observers.append(self._annotate_rpc_span)
        spans.observers.append(self._record_child_span)

    async def flush_spans(self) -> None:
        """Export pending spans, with a timeout so that a dead collector cannot block the exit."""
        with suppress(TimeoutError):
            await asyncio.wait_for(
                thread_pool.run_in_thread(self._provider.force_flush), _FLUSH_TIMEOUT_SECONDS
            )

    @override
    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if not (handler and handler.unary_unary):
            return handler
        name = handler_call_details.method.lstrip("/")
        parent_context = TraceContextTextMapPropagator().extract(
            dict(handler_call_details.invocation_metadata or ())
        )

        async def handle_with_span(request: bytes, context: RpcContext) -> Any:
            with self._tracer.start_as_current_span(
                name,
                parent_context,
                trace.SpanKind.SERVER,
                record_exception=False,
                set_status_on_exception=False,
            ):
                return await handler.unary_unary(request, context)

        return grpc.unary_unary_rpc_method_handler(handle_with_span)

    def _annotate_rpc_span(self, name: str, code: str, seconds: float) -> None:
        span = trace.get_current_span()
        status_code = grpc.StatusCode[code].value[0]
        span.set_attributes(
            {"rpc.system": "grpc", "rpc.method": name, "rpc.grpc.status_code": status_code}
        )
        if code != "OK":
            span.set_status(trace.StatusCode.ERROR, code)

    def _record_child_span(self, name: str, seconds: float) -> None:
        if trace.get_current_span().is_recording():
            self._tracer.start_span(name, start_time=time.time_ns() - round(seconds * 1e9)).end()


def _redact_header_warning(record: logging.LogRecord) -> bool:
    """Replace the message of `record`: it quotes a malformed header, which may contain a token."""
    record.msg = "a header in OTEL_EXPORTER_OTLP_HEADERS is not NAME=VALUE"
    record.args = ()
    return True
