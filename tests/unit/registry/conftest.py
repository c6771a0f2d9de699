"""Registry clients and fake registries on loopback."""

import math
import os
import ssl
import subprocess
from contextlib import ExitStack, closing

import pytest

from cri_shim.registry.client import RegistryClient
from cri_shim.registry.hosts_config import load_endpoints
from cri_shim.registry.types import Credentials, EndpointState, RegistryLocation
from tests.integration.images.fakes import FakeRegistry


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_server(exit_stack):
    """Start a registry that has the image x:latest, with one layer."""

    def start_fake_registry(**options):
        server = exit_stack.enter_context(FakeRegistry(**options))
        server.push_image("x", b"layer" * 1000, compress=bytes)
        return server

    return start_fake_registry


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def open_client(exit_stack, tmp_path):
    """Open a client for the repository x of the registry at `address`."""

    def open_registry_client(address, hosts_toml="", credentials=None, observer=None, **settings):
        (tmp_path / address).mkdir(exist_ok=True)
        (tmp_path / address / "hosts.toml").write_text(hosts_toml)
        location = RegistryLocation(
            pull_id=os.urandom(4).hex(),
            registry=address,
            repository="x",
            endpoints=load_endpoints(str(tmp_path), address, credentials or Credentials()),
            proxy_environment={},
            stall_timeout=30,
            max_connections=1,
            max_bytes_per_second=0,
            rate_limiter_fd=-1,
            deadline=math.inf,
            endpoint_state=EndpointState.create_empty(),
        )
        client = RegistryClient(location._replace(**settings), None, observer)
        return exit_stack.enter_context(closing(client))

    return open_registry_client


@pytest.fixture
def create_certificate(tmp_path):
    """Return a server's TLS context, and one file with its self-signed certificate and key."""

    def create_self_signed_certificate(name="server", address="127.0.0.1"):
        path = tmp_path / f"{name}.pem"
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - "
            f"-subj /CN={name} -addext subjectAltName=IP:{address},DNS:registry.test"
        )
        path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=path)
        context.load_cert_chain(path)
        return context, path

    return create_self_signed_certificate
