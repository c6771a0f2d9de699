"""A client of the part of containerd's API that cri-shim serves. It works with containerd too."""

from importlib import import_module
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from testing.node import DEFAULT_TIMEOUT

_PAYLOAD_MODULES = ("event_types", "images", "cgroup_v1", "cgroup_v2")


class ContainerdClient:
    """Calls containerd's methods on `channel`, in `namespace`."""

    def __init__(self, channel: grpc.Channel, namespace: str = "k8s.io") -> None:
        self._channel = channel
        self._metadata = (("containerd-namespace", namespace),)

    def call_method(
        self, full_name: str, /, *, timeout: float | None = 4 * DEFAULT_TIMEOUT, **fields: Any
    ) -> Any:
        """Call `full_name`, such as Tasks.List, with the request `fields`, within `timeout`.

        Return the response, or an iterator of responses that has a `cancel` method.
        """
        service_name, _, method_name = full_name.partition(".")
        module = import_module(f"cri_shim.api.containerd_{service_name.lower()}_pb2")
        service = module.DESCRIPTOR.services_by_name[service_name]
        method = service.methods_by_name[method_name]
        channel = self._channel
        create_stub: Any = channel.unary_stream if method.server_streaming else channel.unary_unary
        stub = create_stub(
            f"/{service.full_name}/{method_name}",
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )
        request = GetMessageClass(method.input_type)(**fields).SerializeToString()
        return stub(request, timeout=timeout, metadata=self._metadata)

    def read_content(self, digest: str, **fields: Any) -> bytes:
        """Return the content `digest`, or the range that `fields` give."""
        responses = self.call_method("Content.Read", digest=digest, **fields)
        return b"".join(response.data for response in responses)

    def list_content_digests(self, *filters: str) -> set[str]:
        """Return the digests of the content that matches `filters`."""
        responses = self.call_method("Content.List", filters=filters)
        return {info.digest for response in responses for info in response.info}


def unpack_message(packed: Any) -> Message:
    """Return the event or the metrics in `packed`, a protobuf Any."""
    for name in _PAYLOAD_MODULES:
        import_module(f"cri_shim.api.containerd_{name}_pb2")
    pool = descriptor_pool.Default()
    return GetMessageClass(pool.FindMessageTypeByName(packed.type_url)).FromString(packed.value)
