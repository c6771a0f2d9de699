"""Filters, and the streaming forms of the list calls."""

import uuid
from types import SimpleNamespace

import pytest

from cri_shim.api import cri_pb2 as api


@pytest.fixture(scope="module")
def objects(client):
    """A ready pod with a container in each state, and a stopped pod."""
    group = {"group": str(uuid.uuid4())}
    ready, stopped = (client.run_default_pod(labels=group | {"side": side}) for side in "ab")
    client.StopPodSandbox(pod_sandbox_id=stopped.id)
    created = client.create_container(ready, labels={"x": "1"})
    running = client.start_container(ready)
    client.wait_for_exit(exited := client.start_container(ready, ["true"], labels={"x": "1"}))
    yield SimpleNamespace(
        group=group,
        ready=ready.id,
        stopped=stopped.id,
        created=created,
        running=running,
        exited=exited,
    )
    client.remove_created_pods()


def list_pod_ids(client, **list_filter):
    return {pod.id for pod in client.ListPodSandbox(filter=list_filter).items}


def list_container_ids(client, **list_filter):
    return {container.id for container in client.ListContainers(filter=list_filter).containers}


def test_no_filter_lists_every_state(client, objects):
    assert list_pod_ids(client) >= {objects.ready, objects.stopped}
    assert list_container_ids(client) >= {objects.created, objects.running, objects.exited}


def test_filter_by_id_or_prefix(client, objects):
    for length in (64, 13):
        assert list_pod_ids(client, id=objects.ready[:length]) == {objects.ready}
        assert list_container_ids(client, id=objects.exited[:length]) == {objects.exited}
        assert len(list_container_ids(client, pod_sandbox_id=objects.ready[:length])) == 3


def test_unknown_id_matches_nothing(client, objects):
    assert not list_pod_ids(client, id="f" * 64)
    assert not list_container_ids(client, id="f" * 64)
    assert not list_container_ids(client, pod_sandbox_id="f" * 64)


def test_filter_pods_by_state(client, objects):
    for state, pod in {
        api.SANDBOX_READY: objects.ready,
        api.SANDBOX_NOTREADY: objects.stopped,
    }.items():
        assert list_pod_ids(client, state={"state": state}, label_selector=objects.group) == {pod}


@pytest.mark.parametrize("state", ["created", "running", "exited"])
def test_filter_containers_by_state(client, objects, state):
    list_filter = {
        "state": {"state": f"CONTAINER_{state.upper()}"},
        "pod_sandbox_id": objects.ready,
    }
    assert list_container_ids(client, **list_filter) == {getattr(objects, state)}


def test_every_label_must_match(client, objects):
    assert list_pod_ids(client, label_selector=objects.group | {"side": "b"}) == {objects.stopped}
    assert not list_pod_ids(client, label_selector=objects.group | {"absent": "x"})
    assert list_container_ids(client, label_selector=objects.group | {"x": "1"}) == {
        objects.created,
        objects.exited,
    }


def test_filters_combine(client, objects):
    assert not list_pod_ids(client, id=objects.ready, state={"state": api.SANDBOX_NOTREADY})
    assert not list_container_ids(client, id=objects.running, pod_sandbox_id=objects.stopped)
    assert not list_container_ids(client, id=objects.running, label_selector={"x": "1"})


def test_status_by_id_prefix(client, objects):
    assert client.get_container_status(objects.running[:13]).id == objects.running
    assert client.PodSandboxStatus(pod_sandbox_id=objects.ready[:13]).status.id == objects.ready


@pytest.mark.beyond_peers
@pytest.mark.parametrize(
    ("stream", "unary", "field"),
    [
        ("StreamPodSandboxes", "ListPodSandbox", "pod_sandboxes"),
        ("StreamContainers", "ListContainers", "containers"),
        ("StreamImages", "ListImages", "images"),
    ],
)
def test_stream_matches_the_list(client, objects, stream, unary, field):
    batches = [getattr(response, field) for response in getattr(client, stream)()]
    ((_, listed),) = getattr(client, unary)().ListFields()
    assert all(batches)
    assert sorted(item.id for batch in batches for item in batch) == sorted(
        item.id for item in listed
    )


@pytest.mark.beyond_peers
def test_stream_applies_filter_and_sends_no_empty_batch(client, objects):
    (batch,) = client.StreamContainers(filter={"id": objects.exited})
    assert [item.id for item in batch.containers] == [objects.exited]
    assert list(client.StreamContainers(filter={"pod_sandbox_id": objects.stopped})) == []
