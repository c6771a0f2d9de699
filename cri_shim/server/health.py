"""gRPC's health and reflection services, each imported when a client first calls it."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, override

import grpc
lazy from grpc_health.v1 import health, health_pb2
lazy from grpc_reflection.v1alpha import reflection, reflection_pb2

from cri_shim.util import tasks

_HEALTH_SERVICE = "grpc.health.v1.Health"
_REFLECTION_SERVICE = "grpc.reflection.v1alpha.ServerReflection"
_REFLECTION_V1_SERVICE = "grpc.reflection.v1.ServerReflection"  # It has the same messages.
_POLL_INTERVAL_SECONDS = 1


class HealthAndReflectionHandler(grpc.GenericRpcHandler):
    """Reports `is_healthy()` for all `service_names`. Register it last, to slow no other call."""

    def __init__(self, service_names: Sequence[str], is_healthy: Callable[[], bool]) -> None:
        self._service_names = [*service_names, _HEALTH_SERVICE, _REFLECTION_SERVICE]
        self._is_healthy = is_healthy
        self._poll_task: asyncio.Task[None] | None = None

    @override
    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        service_name, _, method_name = handler_call_details.method.lstrip("/").partition("/")
        if service_name == _HEALTH_SERVICE:
            return self._create_health_handler(method_name)
        is_reflection = service_name in (_REFLECTION_SERVICE, _REFLECTION_V1_SERVICE)
        if is_reflection and method_name == "ServerReflectionInfo":
            return self._create_reflection_handler()
        return None

    @cached_property
    def _health_servicer(self) -> Any:
        return health.aio.HealthServicer()

    def _create_health_handler(self, method_name: str) -> Any:
        methods = health_pb2.DESCRIPTOR.services_by_name["Health"].methods_by_name
        if not (method := methods.get(method_name)):
            return None

        async def handle_call(request: Any, context: Any) -> Any:
            if method_name == "List":  # grpc_health's servicer does not implement it.
                statuses = {name: {"status": self._get_status()} for name in self._service_names}
                return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]
            await self._publish_status()
            if method.server_streaming and not self._poll_task:
                self._poll_task = tasks.start_monitored_task(self._poll_status())
            return await getattr(self._health_servicer, method_name)(request, context)

        create_handler = (
            grpc.unary_stream_rpc_method_handler
            if method.server_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        return create_handler(
            handle_call,
            getattr(health_pb2, method.input_type.name).FromString,
            getattr(health_pb2, method.output_type.name).SerializeToString,
        )

    def _get_status(self) -> int:
        statuses = health_pb2.HealthCheckResponse
        return statuses.SERVING if self._is_healthy() else statuses.NOT_SERVING

    async def _publish_status(self) -> None:
        for service_name in ("", *self._service_names):
            await self._health_servicer.set(service_name, self._get_status())

    async def _poll_status(self) -> None:
        """Publish changes of the status to Watch calls."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            await self._publish_status()

    def _create_reflection_handler(self) -> Any:
        _ = health_pb2.DESCRIPTOR  # Reflection describes only the services that are imported.
        return grpc.stream_stream_rpc_method_handler(
            reflection.aio.ReflectionServicer(self._service_names).ServerReflectionInfo,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
