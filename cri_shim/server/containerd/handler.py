"""Routing calls to containerd's services, each of which is imported at its first call."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, override

import grpc
from google.protobuf.descriptor import MethodDescriptor

from cri_shim.audit.log import AuditLog
from cri_shim.errors import CriError, NotFound, Unimplemented
from cri_shim.images.manager import ImageManager
from cri_shim.pods.hooks import HookDispatcher
from cri_shim.pods.pod_lifecycle import PodLifecycle
from cri_shim.pods.state import RuntimeState
from cri_shim.server import grpc_errors, rpc
from cri_shim.server.containerd import NAMESPACE
from cri_shim.server.lazy_service import LazyServiceHandler
lazy from cri_shim.server.containerd.containers import ContainerdContainerService
lazy from cri_shim.server.containerd.content import ContainerdContentService
lazy from cri_shim.server.containerd.events import ContainerdEventService
lazy from cri_shim.server.containerd.images import ContainerdImageService
lazy from cri_shim.server.containerd.introspection import ContainerdIntrospectionService
lazy from cri_shim.server.containerd.namespaces import ContainerdNamespaceService
lazy from cri_shim.server.containerd.tasks import ContainerdTaskService
lazy from cri_shim.server.containerd.version import ContainerdVersionService

SUPPORTED_METHODS = {
    "Containers": ("Get", "List", "ListStream"),
    "Content": ("Info", "List", "Read"),
    "Events": ("Subscribe",),
    "Images": ("Get", "List"),
    "Introspection": ("PluginInfo", "Server"),
    "Namespaces": ("Get", "List"),
    "Tasks": ("Get", "Kill", "List", "ListPids", "Metrics"),
    "Version": ("Version",),
}
_NAMESPACED_SERVICES = ("Containers", "Content", "Images", "Tasks")
_LIST_METHODS = ("List", "ListStream", "Metrics")
_NAMESPACE_HEADER = "containerd-namespace"


def get_full_service_name(service: str) -> str:
    """Return the protobuf name of `service`, a key of SUPPORTED_METHODS."""
    return f"containerd.services.{service.lower()}.v1.{service}"


class ContainerdApiHandler(grpc.GenericRpcHandler):
    """Serves SUPPORTED_METHODS, and answers containerd's other methods with UNIMPLEMENTED."""

    def __init__(
        self,
        state: RuntimeState,
        pod_lifecycle: PodLifecycle,
        images: ImageManager,
        hooks: HookDispatcher,
        audit_log: AuditLog,
        admit_request: rpc.AdmitRequest,
    ) -> None:
        factories: dict[str, Callable[[], object]] = {
            "Containers": lambda: ContainerdContainerService(state),
            "Content": lambda: ContainerdContentService(images.image_store),
            "Events": lambda: ContainerdEventService(state, images, hooks),
            "Images": lambda: ContainerdImageService(images),
            "Introspection": lambda: ContainerdIntrospectionService(images),
            "Namespaces": lambda: ContainerdNamespaceService(),
            "Tasks": lambda: ContainerdTaskService(state, pod_lifecycle, audit_log),
            "Version": lambda: ContainerdVersionService(),
        }
        self._services = {
            service: LazyServiceHandler(get_full_service_name(service), factory, admit_request)
            for service, factory in factories.items()
        }

    @override
    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        if not handler_call_details.method.startswith("/containerd."):
            return None
        full_name, _, method = handler_call_details.method[1:].partition("/")
        service = full_name.rpartition(".")[2]
        lazy_service = self._services.get(service)
        if not lazy_service or not (handler := lazy_service.service(handler_call_details)):
            return _create_error_handler(_create_unimplemented_error(f"{service}.{method}"))
        namespace = dict(handler_call_details.invocation_metadata).get(_NAMESPACE_HEADER)
        if service in _NAMESPACED_SERVICES and namespace not in (None, NAMESPACE):
            descriptor = lazy_service.get_descriptor().methods_by_name[method]
            return _create_empty_namespace_handler(descriptor, str(namespace))
        return handler


def _create_unimplemented_error(method: str) -> Unimplemented:
    supported = "; ".join(
        f"{service}.{', '.join(methods)}" for service, methods in SUPPORTED_METHODS.items()
    )
    return Unimplemented(
        f"this is cri-shim, not containerd, and it does not serve {method[:100]}. "
        f"It serves the CRI and these methods, in the namespace {NAMESPACE}: {supported}"
    )


def _create_empty_namespace_handler(method: MethodDescriptor, namespace: str) -> Any:
    """As in containerd, a namespace that does not exist is empty."""
    if method.name not in _LIST_METHODS:
        message = f"not found in namespace {namespace[:100]!r}: everything is in {NAMESPACE!r}"
        return _create_error_handler(NotFound(message))
    responses = [] if method.server_streaming else [b""]

    async def send_responses(request: bytes, context: object) -> AsyncIterator[bytes]:
        for response in responses:
            yield response

    return grpc.unary_stream_rpc_method_handler(send_responses)


def _create_error_handler(error: CriError) -> Any:
    """On the wire, a bidirectional stream can stand for a method of any type."""
    error.__notes__ = []
    return grpc.stream_stream_rpc_method_handler(partial(_abort_call, error))


async def _abort_call(error: CriError, requests: object, context: grpc_errors.RpcContext) -> None:
    await grpc_errors.abort_rpc(context, error, "")
