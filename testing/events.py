"""A subscriber to a runtime's container events."""

import threading
import time
from contextlib import suppress
from typing import Self

import grpc

from cri_shim.api import cri_pb2 as api
from testing.client import Client
from testing.node import wait_until


class EventSubscriber:
    """Collects container events. Entering the context waits until the runtime sends them."""

    def __init__(self, cri: Client) -> None:
        self._cri = cri
        self._events: list[api.ContainerEventResponse] = []
        self.arrival_times: dict[tuple[str, int], int] = {}
        """Arrival times in Unix nanoseconds, by container id and event type."""

    def __enter__(self) -> Self:
        self._call = self._cri.GetContainerEvents(deadline=None)
        self._thread = threading.Thread(target=self._receive_events, daemon=True)
        self._thread.start()
        wait_until(self._probe_subscription, "a first event")
        return self

    def __exit__(self, *_: object) -> None:
        self._call.cancel()
        self._thread.join()

    def get_events(self, container: str) -> list[api.ContainerEventResponse]:
        """Return the events received so far for the container or pod id `container`."""
        return [event for event in self._events if event.container_id == container]

    def wait_for_event(self, container: str, event_type: int) -> api.ContainerEventResponse:
        """Wait for an event of `event_type` for `container`, and return it."""
        name = api.ContainerEventType.Name(event_type)
        wait_until(lambda: (container, event_type) in self.arrival_times, f"{name} of {container}")
        return next(
            event
            for event in self.get_events(container)
            if event.container_event_type == event_type
        )

    def _probe_subscription(self) -> bool:
        """Cause events, and return whether any arrived.

        The CRI does not acknowledge subscriptions.
        """
        if self._call.done():
            raise RuntimeError(f"the event stream ended with {self._call.code()}")
        self._cri.remove_pod(self._cri.run_host_network_pod())
        return bool(self._events)

    def _receive_events(self) -> None:
        with suppress(grpc.RpcError):
            for event in self._call:
                self._events.append(event)
                self.arrival_times[event.container_id, event.container_event_type] = time.time_ns()
