"""One plugin: its registration, configuration and synchronization, and calls of its methods."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import structlog
from google.protobuf.message import DecodeError, Message

from cri_shim import __version__
from cri_shim.api import nri_pb2 as nri
from cri_shim.config.settings import Config
from cri_shim.nri.connection import (
    INVALID_ARGUMENT_CODE,
    MAX_PAYLOAD_BYTES,
    RUNTIME_SERVICE,
    UNIMPLEMENTED_CODE,
    ConnectionClosed,
    StatusError,
    TtrpcConnection,
)

log = structlog.get_logger()

NRI_VERSION = "v0.12.5"
EVENTS = {name.title().replace("_", ""): number for name, number in nri.Event.items() if number}
"""The number of each event, by the name of its method."""
FULL_NAME_PATTERN = re.compile(r"([0-9]{2})-([\w.+-]{1,200})", re.ASCII)

# Before NRI v0.12, the other events were sent as StateChange.
_ORIGINAL_METHODS = {
    "CreateContainer",
    "UpdateContainer",
    "StopContainer",
    "UpdatePodSandbox",
    "ValidateContainerAdjustment",
}

type UpdateHandler = Callable[
    [Sequence[nri.ContainerUpdate]], Awaitable[Sequence[nri.ContainerUpdate]]
]
"""Applies updates, and returns those that failed."""


class LaunchSettings(NamedTuple):
    """The full name and configuration text of a plugin that the daemon has launched."""

    full_name: str
    config_text: str


class NriPlugin:
    """The plugin on `connection`. Its unsolicited updates go to `handle_updates`."""

    def __init__(
        self, config: Config, handle_updates: UpdateHandler, launch: LaunchSettings | None
    ) -> None:
        self._config = config
        self._handle_updates = handle_updates
        self._registered = asyncio.Event()
        self._state_change_methods: set[str] = set()
        self.launch = launch
        self.connection = TtrpcConnection(self._handle_request)
        self.full_name = launch.full_name if launch else ""
        """INDEX-NAME, by which plugins are ordered."""
        self.methods: list[str] = []
        """The events that it subscribes to."""
        self.failure_policy = nri.FailurePolicy()
        self.is_synchronized = False

    @property
    def index(self) -> str:
        return self.full_name.partition("-")[0]

    @property
    def name(self) -> str:
        return self.full_name.partition("-")[2]

    @property
    def is_connected(self) -> bool:
        return not self.connection.closed.is_set()

    async def configure_events(self) -> None:
        """Wait for the registration, then call Configure. It raises as `call_method` does."""
        settings = self._config.nri
        await self._wait_for_registration()
        request = nri.ConfigureRequest(
            config=self.launch.config_text if self.launch else "",
            runtime_name=self._config.runtime_name,
            runtime_version=__version__,
            registration_timeout=round(settings.registration_timeout * 1000),
            request_timeout=round(settings.request_timeout * 1000),
            nri_version=NRI_VERSION,
        )
        response = await self.call_method("Configure", request, nri.ConfigureResponse)
        mask = response.events or (1 << len(EVENTS)) - 1
        if mask >> len(EVENTS):
            raise self._disconnect(f"its event mask {mask:#x} has a bit above {len(EVENTS) - 1}")
        self.methods = [method for method, number in EVENTS.items() if mask >> number - 1 & 1]
        self.failure_policy = response.failure_policy

    async def synchronize_state(
        self, pods: Iterable[nri.PodSandbox], containers: Iterable[nri.Container]
    ) -> Sequence[nri.ContainerUpdate]:
        """Send `pods` and `containers` within one request timeout, and return the updates."""
        deadline = time.monotonic() + self._config.nri.request_timeout
        for part in split_state(pods, containers):
            timeout_seconds = max(deadline - time.monotonic(), 0.001)
            response = await self.call_method(
                "Synchronize", part, nri.SynchronizeResponse, timeout_seconds
            )
            if part.more and (response.update or not response.more):
                raise self._disconnect("it cannot take a state of over 4 MiB, which comes in parts")
        self.is_synchronized = True
        return response.update

    async def send_event[R: Message](
        self, method: str, request: Message, response_type: type[R]
    ) -> R:
        """As `call_method`, but as StateChange if the plugin is too old to have `method`."""
        if method not in self._state_change_methods:
            try:
                return await self.call_method(method, request, response_type)
            except StatusError as error:
                if error.code != UNIMPLEMENTED_CODE or method in _ORIGINAL_METHODS:
                    raise
        assert isinstance(request, nri.EventRequest)
        change = nri.StateChangeEvent(event=nri.Event.Name(EVENTS[method]), pod=request.pod)
        if request.HasField("container"):
            change.container.CopyFrom(request.container)
        response = await self.call_method("StateChange", change, response_type)
        self._state_change_methods.add(method)
        return response

    async def call_method[R: Message](
        self, method: str, request: Message, response_type: type[R], timeout_seconds: float = 0
    ) -> R:
        """Call `method` with `request`, and return a `response_type`.

        Raise `StatusError`, `ConnectionClosed`, or `TimeoutError` after `timeout_seconds`, which is
        the request timeout by default.
        """
        timeout_seconds = timeout_seconds or self._config.nri.request_timeout
        try:
            payload = await self.connection.call_method(
                method, request.SerializeToString(), timeout_seconds
            )
            return response_type.FromString(payload)
        except DecodeError as error:
            raise self._disconnect(f"protocol error in {method}: {error}") from error
        except TimeoutError:
            limit = self._config.nri.request_timeout
            raise TimeoutError(f"it did not answer {method} in {limit:g} s") from None

    async def _wait_for_registration(self) -> None:
        timeout_seconds = self._config.nri.registration_timeout
        waiters = [
            asyncio.create_task(event.wait())
            for event in (self._registered, self.connection.closed)
        ]
        try:
            await asyncio.wait(
                waiters, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            for waiter in waiters:
                waiter.cancel()
        if not self._registered.is_set():
            raise self._disconnect(f"it did not register in {timeout_seconds:g} s")

    def _disconnect(self, reason: str) -> ConnectionClosed:
        self.connection.close(reason)
        return ConnectionClosed(self.connection.close_reason)

    async def _handle_request(self, request: nri.TtrpcRequest) -> bytes:
        if request.service == RUNTIME_SERVICE and request.method == "RegisterPlugin":
            self._register_plugin(nri.RegisterPluginRequest.FromString(request.payload))
            return b""
        if request.service == RUNTIME_SERVICE and request.method == "UpdateContainers":
            if not self._registered.is_set():
                raise StatusError(INVALID_ARGUMENT_CODE, "call RegisterPlugin first")
            updates = nri.UpdateContainersRequest.FromString(request.payload).update
            failed = await self._handle_updates(updates)
            return nri.UpdateContainersResponse(failed=failed).SerializeToString()
        raise StatusError(UNIMPLEMENTED_CODE, f"unknown method {request.service}/{request.method}")

    def _register_plugin(self, request: nri.RegisterPluginRequest) -> None:
        if self._registered.is_set():
            raise StatusError(INVALID_ARGUMENT_CODE, f"{self.full_name} is already registered")
        if not self.launch:
            full_name = f"{request.plugin_idx}-{request.plugin_name}"
            match = FULL_NAME_PATTERN.fullmatch(full_name)
            if not match or match[1] != request.plugin_idx:
                reason = (
                    f"plugin_idx is {request.plugin_idx[:20]!r} and plugin_name is"
                    f" {request.plugin_name[:200]!r}; expected two digits, and a name of up to 200"
                    " letters, digits and _.+-"
                )
                # The error response is sent first.
                asyncio.get_running_loop().call_soon(self.connection.close, reason)
                raise StatusError(INVALID_ARGUMENT_CODE, reason)
            self.full_name = full_name
        self._registered.set()


def split_state(
    pods: Iterable[nri.PodSandbox], containers: Iterable[nri.Container]
) -> Iterator[nri.SynchronizeRequest]:
    """Yield `pods` and `containers` in requests that each fit in one ttrpc message."""
    part = nri.SynchronizeRequest()
    part_size = 0
    for field_name, items in (("pods", pods), ("containers", containers)):
        for item in items:
            size = item.ByteSize() + 8  # Its tag and length, and `more`.
            if size > MAX_PAYLOAD_BYTES:
                log.warning("NRI omits an object that exceeds 4 MiB", id=item.id, bytes=size)
                continue
            if part_size + size > MAX_PAYLOAD_BYTES:
                part.more = True
                yield part
                part = nri.SynchronizeRequest()
                part_size = 0
            getattr(part, field_name).append(item)
            part_size += size
    yield part
