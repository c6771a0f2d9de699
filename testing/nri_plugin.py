"""An NRI plugin for tests. Its framing and ttrpc envelope share no code with the daemon's.

As a command, it is a launched plugin that puts its configuration text in the variable CONFIG.
"""

import itertools
import os
import queue
import socket
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from google.protobuf.message import Message

from cri_shim.api import nri_pb2 as nri
from testing.node import DEFAULT_TIMEOUT, wait_until

type Handler = Callable[[Any], dict[str, Any] | None]

EVENT_METHODS = (
    *("RunPodSandbox", "StopPodSandbox", "RemovePodSandbox", "CreateContainer"),
    *("PostCreateContainer", "StartContainer", "PostStartContainer", "UpdateContainer"),
    *("PostUpdateContainer", "StopContainer", "RemoveContainer", "UpdatePodSandbox"),
    *("PostUpdatePodSandbox", "ValidateContainerAdjustment"),
)
"""In the order of their bits in the event mask."""
_MESSAGE_TYPES: dict[str, tuple[type[Message], type[Message]]] = {
    "Configure": (nri.ConfigureRequest, nri.ConfigureResponse),
    "Synchronize": (nri.SynchronizeRequest, nri.SynchronizeResponse),
    "StateChange": (nri.StateChangeEvent, nri.Empty),
    "CreateContainer": (nri.EventRequest, nri.CreateContainerResponse),
    "UpdateContainer": (nri.UpdateContainerRequest, nri.UpdatesResponse),
    "StopContainer": (nri.EventRequest, nri.UpdatesResponse),
    "UpdatePodSandbox": (nri.UpdatePodSandboxRequest, nri.Empty),
    "ValidateContainerAdjustment": (
        nri.ValidateContainerAdjustmentRequest,
        nri.ValidateContainerAdjustmentResponse,
    ),
}


class CallError(Exception):
    """The ttrpc status `code` with `message`. A handler raises it, and so does `call_runtime`."""

    def __init__(self, message: str, code: int = 2) -> None:
        super().__init__(message)
        self.code = code


class ReceivedCall(NamedTuple):
    """A call of the plugin's `method`."""

    method: str
    request: Any


class FakePlugin:
    """The plugin `full_name`, which subscribes to `events`, or to all if that is empty.

    Each of `handlers` gets the request of the method with its name, in a thread of its own, and
    returns the response's fields. With `is_legacy`, it has only the methods from before NRI v0.12.
    """

    def __init__(
        self,
        full_name: str = "10-test",
        events: Collection[str] = (),
        failure_policy: dict[str, bool] | None = None,
        is_legacy: bool = False,
        **handlers: Handler,
    ) -> None:
        self.full_name = full_name
        self.calls: list[ReceivedCall] = []
        self.closed = threading.Event()
        mask = sum(1 << EVENT_METHODS.index(event) for event in events)
        self.handlers: dict[str, Handler] = {
            "Configure": lambda _: {"events": mask, "failure_policy": failure_policy},
            "Synchronize": lambda request: {"more": request.more},
            **handlers,
        }
        self._is_legacy = is_legacy
        self._send_lock = threading.Lock()
        self._stream_ids = itertools.count(1, 2)
        self._responses: queue.Queue[dict[int, Any]] = queue.Queue()

    def connect(self, endpoint: Path | socket.socket, *, register: bool = True) -> Self:
        """Serve on `endpoint`, a socket or its path, and call RegisterPlugin if `register`."""
        if isinstance(endpoint, Path):
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(str(endpoint))
        else:
            self._socket = endpoint
        threading.Thread(target=self._receive_messages, daemon=True).start()
        if register:
            index, _, name = self.full_name.partition("-")
            request = nri.RegisterPluginRequest(plugin_name=name, plugin_idx=index)
            self.call_runtime("RegisterPlugin", request)
        return self

    def close(self) -> None:
        """Disconnect."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.closed.wait(DEFAULT_TIMEOUT)
        self._socket.close()

    def list_requests(self, method: str) -> list[Any]:
        """Return the requests of `method` so far."""
        return [call.request for call in self.calls if call.method == method]

    def wait_for_request(self, method: str) -> Any:
        """Return the latest request of `method`, once there is one."""
        return wait_until(lambda: self.list_requests(method), f"the call {method}")[-1]

    def update_containers(self, *updates: dict[str, Any]) -> list[str]:
        """Call UpdateContainers with `updates`, and return the container ids that failed."""
        payload = self.call_runtime("UpdateContainers", nri.UpdateContainersRequest(update=updates))
        failed = nri.UpdateContainersResponse.FromString(payload).failed
        return [update.container_id for update in failed]

    def call_runtime(self, method: str, request: Message) -> bytes:
        """Call the runtime's `method` with `request`, and return the response's payload."""
        body = (
            _encode_field(1, b"nri.pkg.api.v1alpha1.Runtime")
            + _encode_field(2, method.encode())
            + _encode_field(3, request.SerializeToString())
        )
        self._send_message(2, next(self._stream_ids), 1, body)
        response = self._responses.get(timeout=DEFAULT_TIMEOUT)
        if (status := _decode_fields(response.get(1, b""))).get(1):
            raise CallError(status[2].decode(), status[1])
        return bytes(response.get(2, b""))

    def send_bytes(self, data: bytes) -> None:
        """Send `data` as it is."""
        with self._send_lock, suppress(OSError):
            self._socket.sendall(data)

    def _send_message(self, channel: int, stream_id: int, message_type: int, body: bytes) -> None:
        """Split the message inside its header, since frame boundaries have no meaning."""
        data = len(body).to_bytes(4) + stream_id.to_bytes(4) + bytes([message_type, 0]) + body
        self.send_bytes(
            b"".join(
                channel.to_bytes(4) + len(chunk).to_bytes(4) + chunk
                for chunk in (data[:3], data[3:])
            )
        )

    def _receive_messages(self) -> None:
        """As a Go plugin does, accept only a header frame that is followed by a body frame."""
        try:
            with self._socket.makefile("rb") as stream, suppress(OSError):
                while len(frames := stream.read(26)) == 26:
                    channel = frames[:4]
                    length = frames[8:12]
                    assert frames[4:8] == (10).to_bytes(4) and frames[18:] == channel + length
                    assert int.from_bytes(length) <= 4 << 20
                    fields = _decode_fields(stream.read(int.from_bytes(length)))
                    if int.from_bytes(channel) == 2:
                        self._responses.put(fields)
                        continue
                    arguments = (int.from_bytes(frames[12:16]), fields)
                    threading.Thread(target=self._answer_call, args=arguments, daemon=True).start()
        finally:
            self.closed.set()

    def _answer_call(self, stream_id: int, fields: dict[int, Any]) -> None:
        assert fields[1] == b"nri.pkg.api.v1alpha1.Plugin"
        method = fields[2].decode()
        request_type, response_type = _MESSAGE_TYPES.get(method, (nri.EventRequest, nri.Empty))
        request = request_type.FromString(fields.get(3, b""))
        try:
            if self._is_legacy and method not in _MESSAGE_TYPES:
                raise CallError(f"method {method}", 12)
            self.calls.append(ReceivedCall(method, request))
            response = self.handlers.get(method, lambda _: None)(request) or {}
            body = _encode_field(2, response_type(**response).SerializeToString())
        except CallError as error:
            body = _encode_field(1, bytes([8, error.code]) + _encode_field(2, str(error).encode()))
        self._send_message(1, stream_id, 2, body)


def _encode_field(number: int, value: bytes) -> bytes:
    """Return a length-delimited protobuf field."""
    prefix = bytearray([number << 3 | 2])
    length = len(value)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length]) + value


def _decode_fields(data: bytes) -> dict[int, Any]:
    """Return the varint and length-delimited fields of a protobuf message, by number."""
    fields: dict[int, Any] = {}
    offset = 0
    while offset < len(data):
        tag = data[offset]
        value = 0
        for shift in itertools.count(0, 7):
            offset += 1
            value |= (data[offset] & 0x7F) << shift
            if data[offset] < 0x80:
                break
        offset += 1
        is_delimited = tag & 7 == 2
        fields[tag >> 3] = data[offset : offset + value] if is_delimited else value
        offset += value if is_delimited else 0
    return fields


def _run_launched_plugin() -> None:
    def add_variables(_: Any) -> dict[str, Any]:
        values = {
            "CONFIG": plugin.wait_for_request("Configure").config,
            "PLUGIN": f"{os.environ['NRI_PLUGIN_IDX']}-{os.environ['NRI_PLUGIN_NAME']}",
            "PLUGIN_PID": str(os.getpid()),
        }
        return {"adjust": {"env": [{"key": key, "value": value} for key, value in values.items()]}}

    plugin = FakePlugin("99-registered-name", CreateContainer=add_variables)
    plugin.connect(socket.socket(fileno=int(os.environ["NRI_PLUGIN_SOCKET"])))
    threading.Event().wait()  # until the daemon kills it


if __name__ == "__main__":
    _run_launched_plugin()
