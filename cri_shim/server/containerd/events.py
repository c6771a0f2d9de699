"""containerd's Events service."""

import signal
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import override

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message

from cri_shim.api import containerd_event_types_pb2 as event_types
from cri_shim.api import containerd_events_pb2 as events_api
from cri_shim.api import containerd_images_pb2 as images_api
from cri_shim.images.image_store import ImageChange, ImageRecord
from cri_shim.images.manager import ImageManager
from cri_shim.pods.container import Container
from cri_shim.pods.events import EventBroadcaster
from cri_shim.pods.hooks import HookDispatcher, LifecycleHooks
from cri_shim.pods.pod import Pod
from cri_shim.pods.state import RuntimeState
from cri_shim.runtime.backend import ExitStatus
from cri_shim.server.containerd import NAMESPACE, entries
from cri_shim.server.containerd.content import list_content_digests
from cri_shim.server.containerd.entries import PodOrContainer
from cri_shim.server.containerd.filters import FieldPath, FilterSet, get_field_value
from cri_shim.server.containerd.images import index_named_images


class ContainerdEventService:
    """Handlers for the RPCs of containerd_events.proto. Until one is created, no event is built."""

    def __init__(self, state: RuntimeState, images: ImageManager, hooks: HookDispatcher) -> None:
        self._broadcaster = _EnvelopeBroadcaster()
        hooks.register_hooks(_ContainerEventHooks(state, self._broadcaster))
        images.image_store.observers.append(
            partial(_publish_image_events, self._broadcaster, images)
        )

    async def Subscribe(self, request: events_api.SubscribeRequest) -> AsyncIterator[bytes]:
        """Yield each later event that matches `request.filters`."""
        filters = FilterSet(request.filters)
        async with aclosing(self._broadcaster.subscribe()) as envelopes:
            async for data in envelopes:
                envelope = events_api.Envelope.FromString(data)
                if filters.matches_object(partial(_get_envelope_field, envelope)):
                    yield data


class _EnvelopeBroadcaster(EventBroadcaster):
    def publish_message(self, topic: str, event: Message) -> None:
        envelope = events_api.Envelope(
            timestamp=entries.convert_timestamp(time.time_ns()),
            namespace=NAMESPACE,
            topic=topic,
            event={"type_url": event.DESCRIPTOR.full_name, "value": event.SerializeToString()},
        )
        self.broadcast_event(envelope.SerializeToString())


class _ContainerEventHooks(LifecycleHooks):
    """Publishes containerd's container and task events for pods and containers."""

    def __init__(self, state: RuntimeState, broadcaster: _EnvelopeBroadcaster) -> None:
        self._publish = broadcaster.publish_message
        # A task has lost its PID by the time of its exit.
        self._running_pids = {
            pod.id: _get_pause_pid(pod) for pod in state.pods.published.values() if pod.is_ready
        } | {
            container.id: container.task.pid
            for container in state.containers.published.values()
            if container.is_running
        }

    @override
    async def on_pod_started(self, pod: Pod) -> None:
        self._publish_creation(pod)
        self._publish_start(pod.id, _get_pause_pid(pod), pod.sandbox_directory)

    @override
    async def on_pod_stopped(self, pod: Pod) -> None:
        killed = ExitStatus(time.time_ns(), 128 + signal.SIGKILL, "Error")
        self._publish_exit(pod.id, (pod.pause_task and pod.pause_task.exit_status) or killed)

    @override
    async def on_pod_removed(self, pod: Pod) -> None:
        self._publish_deletion(pod)

    @override
    async def on_container_created(self, container: Container) -> None:
        self._publish_creation(container)

    @override
    async def on_container_started(self, container: Container) -> None:
        self._publish_start(container.id, container.task.pid, container.bundle_directory)

    @override
    async def on_container_updated(self, container: Container) -> None:
        event = event_types.ContainerUpdate(
            id=container.id,
            image=entries.get_image_name(container),
            labels=entries.get_labels(container),
        )
        self._publish("/containers/update", event)

    @override
    async def on_container_exited(self, container: Container) -> None:
        if exit_status := container.record.exit_status:
            self._publish_exit(container.id, exit_status)

    @override
    async def on_container_removed(self, container: Container) -> None:
        self._publish_deletion(container)

    def _publish_creation(self, entry: PodOrContainer) -> None:
        event = event_types.ContainerCreate(
            id=entry.id,
            image=entries.get_image_name(entry),
            runtime={"name": entries.get_runtime_name(entry)},
        )
        self._publish("/containers/create", event)

    def _publish_start(self, task_id: str, pid: int, bundle_directory: Path) -> None:
        self._running_pids[task_id] = pid
        event = event_types.TaskCreate(container_id=task_id, bundle=str(bundle_directory), pid=pid)
        self._publish("/tasks/create", event)
        self._publish("/tasks/start", event_types.TaskStart(container_id=task_id, pid=pid))

    def _publish_exit(self, task_id: str, exit_status: ExitStatus) -> None:
        if (pid := self._running_pids.pop(task_id, None)) is None:
            return  # The task never started, or its exit has been published.
        if exit_status.reason == "OOMKilled":
            self._publish("/tasks/oom", event_types.TaskOOM(container_id=task_id))
        code = exit_status.code
        exited_at = entries.convert_timestamp(exit_status.finished_at)
        exit_event = event_types.TaskExit(
            container_id=task_id, id=task_id, pid=pid, exit_status=code, exited_at=exited_at
        )
        self._publish("/tasks/exit", exit_event)
        delete_event = event_types.TaskDelete(
            container_id=task_id, pid=pid, exit_status=code, exited_at=exited_at
        )
        self._publish("/tasks/delete", delete_event)

    def _publish_deletion(self, entry: PodOrContainer) -> None:
        self._running_pids.pop(entry.id, None)
        if entry.is_complete:
            self._publish("/containers/delete", event_types.ContainerDelete(id=entry.id))


def _get_pause_pid(pod: Pod) -> int:
    return pod.pause_task.pid if pod.pause_task else 0


def _publish_image_events(
    broadcaster: _EnvelopeBroadcaster, images: ImageManager, changes: list[ImageChange]
) -> None:
    if not broadcaster.has_subscribers:
        return
    store = images.image_store
    publish = broadcaster.publish_message
    for old_image, new_image in changes:
        if new_image:
            for digest in sorted(_list_new_content(old_image, new_image)):
                size = new_image.manifest_sizes.get(digest) or store.blob_store.get_size(digest)
                publish("/content/create", event_types.ContentCreate(digest=digest, size=size))
    old_names = index_named_images(images, filter(None, (old for old, _ in changes)))
    new_names = index_named_images(images, filter(None, (new for _, new in changes)))
    for name, image in new_names.items():
        if name not in old_names:
            publish("/images/create", images_api.ImageCreate(name=name, labels=image.labels))
        elif image != old_names[name]:
            publish("/images/update", images_api.ImageUpdate(name=name, labels=image.labels))
    for name in old_names:
        if name not in new_names and not store.list_platforms(name):
            publish("/images/delete", images_api.ImageDelete(name=name))


def _list_new_content(old_image: ImageRecord | None, new_image: ImageRecord) -> set[str]:
    return list_content_digests(new_image) - (
        list_content_digests(old_image) if old_image else set()
    )


def _get_envelope_field(envelope: events_api.Envelope, path: FieldPath) -> str | None:
    if path[0] != "event" or len(path) == 1:
        return get_field_value({"namespace": envelope.namespace, "topic": envelope.topic}, path)
    pool = descriptor_pool.Default()
    event_class = message_factory.GetMessageClass(
        pool.FindMessageTypeByName(envelope.event.type_url)
    )
    return get_field_value(_get_fields(event_class.FromString(envelope.event.value)), path[1:])


def _get_fields(message: Message) -> dict[str, object]:
    return {
        field.name: _get_fields(value) if isinstance(value, Message) else value
        for field, value in message.ListFields()
    }
