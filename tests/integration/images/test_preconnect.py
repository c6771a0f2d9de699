"""A worker connects to an HTTPS registry while the daemon still reads the manifest and config."""

import socket
from contextlib import suppress

import pytest

from testing.node import wait_until
from tests.integration.images.fakes import FakeRegistryHandler, build_archive, build_entry


@pytest.mark.parametrize("is_closed_by_server", [False, True])
async def test_layer_download_uses_the_early_connection_unless_it_is_closed(
    harness, start_fake_registry, server_tls, monkeypatch, is_closed_by_server
):
    context, ca_path = server_tls
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    harness.apply_config("pull.idle_seconds = 60")
    registry = start_fake_registry(tls=context)
    name = registry.push_image("x", build_archive(build_entry("file")))
    connections = []
    layer_connections = []

    def record_handshake(connection, client_address):
        with suppress(OSError):  # a client loads the CA bundle only after a failed handshake
            connection.do_handshake()
            connections.append(connection)
            FakeRegistryHandler(connection, client_address, registry)

    registry.finish_request = record_handshake

    def delay_config_until_worker_connects(request):
        if request.is_download_of(registry.layers[0]):
            layer_connections.append(request.connection)
        elif "/blobs/" in request.route:
            wait_until(lambda: len(connections) >= 2, "the worker's handshake")
            if is_closed_by_server:
                socket.socket.shutdown(connections[1], socket.SHUT_RDWR)

    registry.fault_hook = delay_config_until_worker_connects
    await harness.pull_image(name)
    assert (await harness.mount_image(name) / "file").exists()
    assert layer_connections == [connections[2 if is_closed_by_server else 1]]
