"""The event stream of GetContainerEvents."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import override

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import ResourceExhausted
from cri_shim.pods.container import Container
from cri_shim.pods.hooks import LifecycleHooks
from cri_shim.pods.pod import Pod

MAX_BACKLOG_BYTES = 16 << 20


class _Subscriber:
    def __init__(self) -> None:
        self.queue: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.backlog_bytes = 0


class EventBroadcaster:
    """Queues serialized events for each subscriber."""

    def __init__(self) -> None:
        self._subscribers: set[_Subscriber] = set()

    @property
    def has_subscribers(self) -> bool:
        return bool(self._subscribers)

    def broadcast_event(self, event: bytes) -> None:
        """Queue `event` for each subscriber, and disconnect those that are too far behind."""
        for subscriber in list(self._subscribers):
            subscriber.backlog_bytes += len(event)
            if subscriber.backlog_bytes <= MAX_BACKLOG_BYTES:
                subscriber.queue.put_nowait(event)
            else:
                self._disconnect_subscriber(subscriber)

    async def subscribe(self) -> AsyncGenerator[bytes]:
        """Yield serialized events. Raise ResourceExhausted beyond MAX_BACKLOG_BYTES of backlog."""
        subscriber = _Subscriber()
        self._subscribers.add(subscriber)
        try:
            while (event := await subscriber.queue.get()) is not None:
                subscriber.backlog_bytes -= len(event)
                yield event
            raise ResourceExhausted(
                f"this subscriber fell too far behind (over {MAX_BACKLOG_BYTES} bytes of events): "
                "list again, then subscribe"
            )
        finally:
            self._subscribers.discard(subscriber)

    def _disconnect_subscriber(self, subscriber: _Subscriber) -> None:
        """End the stream with an error, so that kubelet lists again. It cannot detect a gap."""
        self._subscribers.discard(subscriber)
        while not subscriber.queue.empty():
            subscriber.queue.get_nowait()
        subscriber.queue.put_nowait(None)


class EventPublisher(EventBroadcaster, LifecycleHooks):
    """Converts lifecycle transitions to CRI events, and queues them for each subscriber."""

    def __init__(self) -> None:
        super().__init__()
        self._last_timestamp = 0

    def generate_timestamp(self) -> int:
        """Return a strictly increasing time: kubelet ignores a pod status that is not newer."""
        self._last_timestamp = max(time.time_ns(), self._last_timestamp + 1)
        return self._last_timestamp

    def publish_event(self, event_type: cri.ContainerEventType, object_id: str, pod: Pod) -> None:
        """Queue an event about `object_id`, which is `pod` or one of its containers."""
        if not self._subscribers:
            return
        event = cri.ContainerEventResponse(
            container_id=object_id,
            container_event_type=event_type,
            created_at=self.generate_timestamp(),
            pod_sandbox_status=pod.build_status(),
            containers_statuses=pod.list_container_statuses(),
        ).SerializeToString()
        self.broadcast_event(event)

    @override
    async def on_pod_started(self, pod: Pod) -> None:
        self.publish_event(cri.CONTAINER_CREATED_EVENT, pod.id, pod)
        self.publish_event(cri.CONTAINER_STARTED_EVENT, pod.id, pod)

    @override
    async def on_pod_stopped(self, pod: Pod) -> None:
        self.publish_event(cri.CONTAINER_STOPPED_EVENT, pod.id, pod)

    @override
    async def on_pod_removed(self, pod: Pod) -> None:
        if pod.is_complete:
            self.publish_event(cri.CONTAINER_DELETED_EVENT, pod.id, pod)

    @override
    async def on_container_created(self, container: Container) -> None:
        self.publish_event(cri.CONTAINER_CREATED_EVENT, container.id, container.pod)

    @override
    async def on_container_started(self, container: Container) -> None:
        self.publish_event(cri.CONTAINER_STARTED_EVENT, container.id, container.pod)

    @override
    async def on_container_exited(self, container: Container) -> None:
        self.publish_event(cri.CONTAINER_STOPPED_EVENT, container.id, container.pod)

    @override
    async def on_container_removed(self, container: Container) -> None:
        if container.is_complete:
            self.publish_event(cri.CONTAINER_DELETED_EVENT, container.id, container.pod)
