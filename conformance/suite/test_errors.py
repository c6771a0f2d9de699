"""Error codes, and idempotent calls."""

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from testing.assertions import assert_rpc_error

UNKNOWN_ID = "f" * 64


def test_status_of_unknown_id_is_not_found(cri):
    with assert_rpc_error(StatusCode.NOT_FOUND, UNKNOWN_ID):
        cri.ContainerStatus(container_id=UNKNOWN_ID)
    with assert_rpc_error(StatusCode.NOT_FOUND):
        cri.PodSandboxStatus(pod_sandbox_id=UNKNOWN_ID)


@pytest.mark.parametrize("method", ["StartContainer", "ReopenContainerLog", "ContainerStats"])
def test_unknown_container_is_rejected(cri, method, assert_rejected):
    with assert_rejected(StatusCode.NOT_FOUND):
        getattr(cri, method)(container_id=UNKNOWN_ID)


def test_stop_and_remove_are_idempotent(cri, pod):
    container = cri.start_container(pod)
    for method in (cri.StopContainer, cri.RemoveContainer) * 2:
        method(container_id=container)
        method(container_id=container)
    for method in (cri.StopPodSandbox, cri.RemovePodSandbox) * 2:
        method(pod_sandbox_id=pod.id)
        method(pod_sandbox_id=pod.id)
    assert not cri.ListPodSandbox(filter={"id": pod.id}).items


def test_container_that_never_started_can_be_stopped(cri, pod):
    container = cri.create_container(pod)
    cri.StopContainer(container_id=container, timeout=0)
    assert cri.get_container_status(container).state != api.CONTAINER_RUNNING


def test_removing_an_absent_image_succeeds(cri, registry):
    for image in (f"{registry.address}/absent", f"sha256:{UNKNOWN_ID}"):
        assert cri.RemoveImage(image={"image": image}) == api.RemoveImageResponse()


def test_container_in_unknown_pod_is_rejected(cri, pod, assert_rejected):
    with assert_rejected(StatusCode.NOT_FOUND, UNKNOWN_ID):
        cri.create_container(pod._replace(id=UNKNOWN_ID))


def test_missing_image_releases_container_name(cri, pod, registry, assert_rejected):
    with assert_rejected(StatusCode.NOT_FOUND, "absent"):
        cri.create_container(pod, name="main", image=f"{registry.address}/absent:latest")
    assert not cri.ListContainers(filter={"pod_sandbox_id": pod.id}).containers
    cri.create_container(pod, name="main")


def test_error_names_missing_executable(cri, pod, assert_rejected):
    with assert_rejected(StatusCode.UNKNOWN, "no-such-program"):
        cri.start_container(pod, ["no-such-program"])
    for container in cri.ListContainers(filter={"pod_sandbox_id": pod.id}).containers:
        assert cri.wait_for_exit(container.id).exit_code != 0


def test_error_names_unknown_handler(cri, assert_rejected):
    with assert_rejected(StatusCode.INVALID_ARGUMENT, "no-such-handler"):
        cri.run_default_pod(handler="no-such-handler")


def test_error_names_image_missing_from_registry(cri, registry, assert_rejected):
    with assert_rejected(StatusCode.NOT_FOUND, "absent"):
        cri.pull_image(f"{registry.address}/absent:1")


@pytest.mark.beyond_peers
def test_unreachable_registry_is_reported_as_registry_unavailable(cri, dead_registry):
    with assert_rpc_error(StatusCode.UNKNOWN, "RegistryUnavailable"):
        cri.pull_image(f"{dead_registry}/absent:1")


@pytest.mark.beyond_peers
def test_malformed_requests_are_invalid_arguments(cri, pod):
    with assert_rpc_error(StatusCode.INVALID_ARGUMENT):
        cri.pull_image("UPPER CASE::")
    with assert_rpc_error(StatusCode.INVALID_ARGUMENT, "metadata"):
        cri.run_default_pod(metadata=None)
    with assert_rpc_error(StatusCode.INVALID_ARGUMENT, "metadata"):
        cri.create_container(pod, metadata=None)
    with assert_rpc_error(StatusCode.INVALID_ARGUMENT):
        cri.ExecSync(container_id=cri.start_container(pod), cmd=[])
