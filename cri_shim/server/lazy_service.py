"""A gRPC service whose modules are imported when a client first calls it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, override

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor

from cri_shim.server import rpc


class LazyServiceHandler(grpc.GenericRpcHandler):
    """Serves `service_name` with the result of `create_implementation`, as `rpc` specifies.

    That call must import the service's generated module.
    """

    def __init__(
        self,
        service_name: str,
        create_implementation: Callable[[], object],
        admit_request: rpc.AdmitRequest,
    ) -> None:
        self._service_name = service_name
        self._create_implementation = create_implementation
        self._admit_request = admit_request

    @override
    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        if handler_call_details.method.startswith(f"/{self._service_name}/"):
            return self._handler.service(handler_call_details)
        return None

    def get_descriptor(self) -> ServiceDescriptor:
        """Return the service's descriptor. Call after `service` has returned a handler."""
        pool = descriptor_pool.Default()
        descriptor: ServiceDescriptor = pool.FindServiceByName(self._service_name)
        return descriptor

    @cached_property
    def _handler(self) -> grpc.GenericRpcHandler:
        implementation = self._create_implementation()
        return rpc.create_service_handler(
            self.get_descriptor(), implementation, admit_request=self._admit_request
        )
