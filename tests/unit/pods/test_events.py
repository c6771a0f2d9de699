"""The backlog limit of the event publisher."""

import asyncio
import tracemalloc
from types import SimpleNamespace

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.errors import ResourceExhausted
from cri_shim.pods import events


async def test_stalled_subscriber_gets_an_error_and_others_get_every_event(monkeypatch):
    monkeypatch.setattr(events, "MAX_BACKLOG_BYTES", 200)
    publisher = events.EventPublisher()
    pod = SimpleNamespace(build_status=api.PodSandboxStatus, list_container_statuses=list)
    stalled = publisher.subscribe()
    active = publisher.subscribe()
    first_events = asyncio.gather(anext(stalled), anext(active))
    await asyncio.sleep(0)
    publisher.publish_event(api.CONTAINER_CREATED_EVENT, "first", pod)
    await first_events
    for index in range(50):
        publisher.publish_event(api.CONTAINER_STARTED_EVENT, str(index), pod)
        event = api.ContainerEventResponse.FromString(await anext(active))
        assert event.container_id == str(index)
    with pytest.raises(ResourceExhausted):
        await anext(stalled)
    await active.aclose()


async def test_stalled_subscribers_share_one_bounded_backlog_with_1100_pods():
    publisher = events.EventPublisher()
    status = api.PodSandboxStatus(annotations={"padding": "x" * 8000})
    pod = SimpleNamespace(build_status=lambda: status, list_container_statuses=list)
    active, *stalled = streams = [publisher.subscribe() for _ in range(11)]
    first_events = asyncio.gather(*map(anext, streams))
    await asyncio.sleep(0)
    publisher.publish_event(api.CONTAINER_CREATED_EVENT, "first", pod)
    await first_events
    tracemalloc.start()
    try:
        for event_type in api.ContainerEventType.values():
            for index in range(1100):
                publisher.publish_event(event_type, str(index), pod)
                event = api.ContainerEventResponse.FromString(await anext(active))
                assert event.container_id == str(index)
        current_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.1 * events.MAX_BACKLOG_BYTES
    assert current_bytes < 1 << 20
    for stream in stalled:
        with pytest.raises(ResourceExhausted):
            await anext(stream)
    await active.aclose()
