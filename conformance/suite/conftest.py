"""The runtime under test: one that the suite launches in a node, or a socket that is serving."""

import shutil
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from grpc import RpcError, StatusCode

from testing import node as test_node
from testing.assertions import assert_rpc_error
from testing.client import Client
from testing.registry import Registry
from testing.runtimes import RUNTIMES

# The CRI specifies few status codes. The peers reject most invalid requests with UNKNOWN.
PEER_REJECTION_CODES = {
    StatusCode.UNKNOWN,
    StatusCode.INVALID_ARGUMENT,
    StatusCode.NOT_FOUND,
    StatusCode.FAILED_PRECONDITION,
}


def pytest_addoption(parser):
    group = parser.getgroup("conformance")
    group.addoption("--cri", default="cri-shim", help=f"{', '.join(RUNTIMES)}, or a socket's path")
    group.addoption("--oci-runtime", default="runc", help="for a runtime that is launched")
    group.addoption("--network", default="bridge", choices=["bridge", "cni"], help="for cri-shim")
    group.addoption("--registry-port", default=0, type=int, help="default: any free one")


@pytest.fixture(scope="session")
def node(request):
    """A temporary directory."""
    if request.config.option.cri in RUNTIMES and not test_node.is_in_test_node():
        pytest.skip("creating a temporary node requires root")
    directory = test_node.create_temporary_directory("conformance")
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(scope="session")
def registry(request, node):
    with Registry(request.config.option.registry_port) as registry:
        yield registry


@pytest.fixture(scope="session")
def dead_registry(node):
    """An address that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="session")
def client(request, node, registry, dead_registry):
    option = request.config.option
    path = Path(request.config.option.cri)
    with ExitStack() as stack:
        if runtime_class := RUNTIMES.get(option.cri):
            runtime = runtime_class(
                registry.address, runtime=option.oci_runtime, network=option.network
            )
            runtime.route_registry(dead_registry, dead_registry)
            path = stack.enter_context(runtime).socket
        client = Client(path, image=f"{registry.address}/library/busybox:latest")
        client.log_root = node
        test_node.wait_until(
            lambda: client.is_condition_true("NetworkReady"), "the runtime's network"
        )
        client.pull_image()
        yield client
        # The runtime may have other users, so remove only the images from our registry.
        for image in client.ListImages().images:
            names = [*image.repo_tags, *image.repo_digests]
            if names and all(name.startswith(f"{registry.address}/") for name in names):
                client.RemoveImage(image={"image": image.id})


@pytest.fixture(scope="session")
def peer_codes(client):
    """The status codes that the runtime may return instead of cri-shim's."""
    return set() if client.Version().runtime_name == "cri-shim" else PEER_REJECTION_CODES


@pytest.fixture(scope="session")
def assert_rejected(peer_codes):
    """`assert_rpc_error` for an error whose status code the CRI does not specify.

    cri-shim must return `code`. Another runtime may return any of PEER_REJECTION_CODES instead.
    """
    return lambda code, expected_text="": assert_rpc_error({code, *peer_codes}, expected_text)


@pytest.fixture(scope="session")
def allow_rejection(peer_codes):
    """As `assert_rejected`, for a call that may also succeed."""

    @contextmanager
    def suppress_code(code):
        try:
            yield
        except RpcError as error:
            if error.code() not in {code, *peer_codes}:
                raise

    return suppress_code


@pytest.fixture(autouse=True)
def _mark_optional_for_peers(request, client):
    if request.node.get_closest_marker("beyond_peers"):
        name = client.Version().runtime_name
        if name != "cri-shim":
            request.applymarker(pytest.mark.xfail(reason=f"not required of {name}"))


@pytest.fixture
def cri(client):
    """A client, with busybox pulled. Its pods are removed after the test."""
    yield client
    client.remove_created_pods()


@pytest.fixture
def pod(cri):
    return cri.run_default_pod()
