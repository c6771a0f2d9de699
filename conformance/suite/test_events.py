"""GetContainerEvents, as kubelet's evented PLEG relies on it."""

import pytest

from cri_shim.api import cri_pb2 as api
from testing.events import EventSubscriber

LIFECYCLE_EVENTS = [
    api.CONTAINER_CREATED_EVENT,
    api.CONTAINER_STARTED_EVENT,
    api.CONTAINER_STOPPED_EVENT,
    api.CONTAINER_DELETED_EVENT,
]


@pytest.fixture
def events(cri):
    with EventSubscriber(cri) as events:
        yield events


def test_lifecycle_events_are_ordered(cri, events, pod):
    container = cri.start_container(pod)
    cri.StopContainer(container_id=container, timeout=0)
    events.wait_for_event(container, api.CONTAINER_STOPPED_EVENT)
    cri.RemoveContainer(container_id=container)
    events.wait_for_event(container, api.CONTAINER_DELETED_EVENT)
    assert [
        event.container_event_type for event in events.get_events(container)
    ] == LIFECYCLE_EVENTS
    timestamps = [event.created_at for event in events.get_events(container)]
    assert timestamps == sorted(set(timestamps))


def test_stopped_event_includes_all_pod_statuses(cri, events, pod):
    sibling = cri.start_container(pod)
    container = cri.start_container(pod, "sleep 0.2; exit 3")
    event = events.wait_for_event(container, api.CONTAINER_STOPPED_EVENT)
    assert event.pod_sandbox_status.metadata.uid == pod.config["metadata"]["uid"]
    assert event.pod_sandbox_status.network.ip == cri.get_pod_ip(pod)
    assert {
        status.id: (status.state, status.exit_code) for status in event.containers_statuses
    } == {
        sibling: (api.CONTAINER_RUNNING, 0),
        container: (api.CONTAINER_EXITED, 3),
    }


def test_pod_events_use_pod_id(cri, events, pod):
    started = events.wait_for_event(pod.id, api.CONTAINER_STARTED_EVENT)
    assert started.pod_sandbox_status.state == api.SANDBOX_READY
    cri.StopPodSandbox(pod_sandbox_id=pod.id)
    stopped = events.wait_for_event(pod.id, api.CONTAINER_STOPPED_EVENT)
    assert stopped.pod_sandbox_status.state == api.SANDBOX_NOTREADY
    cri.RemovePodSandbox(pod_sandbox_id=pod.id)
    events.wait_for_event(pod.id, api.CONTAINER_DELETED_EVENT)


def test_every_subscriber_gets_every_event(cri, events, pod):
    with EventSubscriber(cri) as second:
        container = cri.create_container(pod)
        assert events.wait_for_event(container, LIFECYCLE_EVENTS[0]) == second.wait_for_event(
            container, LIFECYCLE_EVENTS[0]
        )
