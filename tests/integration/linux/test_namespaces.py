import asyncio
import os
import socket
import threading

import pytest

from cri_shim.linux import namespaces, netdev
from cri_shim.util import thread_pool


@pytest.fixture
async def netns(node, tmp_path):
    def create_netns():
        namespaces.create_namespace("net", tmp_path / "net")
        netdev.set_link_up("lo")

    await thread_pool.run_in_dedicated_thread(create_netns)
    yield tmp_path / "net"
    namespaces.unpin_namespace(tmp_path / "net")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_connection_uses_the_netns_and_the_thread_leaves_it(netns, address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = await namespaces.run_in_namespace(
        netns, lambda: socket.create_server((address, 0), family=family)
    )
    with server:
        port = server.getsockname()[1]
        with (
            await namespaces.connect_in_netns(netns, address, port) as client,
            server.accept()[0] as accepted,
        ):
            client.send(b"hello")
            assert accepted.recv(5) == b"hello"
    with pytest.raises(ConnectionRefusedError):
        await namespaces.connect_in_netns(netns, address, port)
    (socket_thread,) = (
        thread for thread in threading.enumerate() if thread.name.startswith("sockets")
    )
    assert (
        os.stat(f"/proc/self/task/{socket_thread.native_id}/ns/net").st_ino != netns.stat().st_ino
    )


async def test_connect_waits_while_the_listen_queue_is_full():
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as server,
        socket.create_connection(address := server.getsockname()),  # fills the listen queue
    ):
        asyncio.get_running_loop().call_soon(lambda: server.accept()[0].close())
        with await namespaces.connect_in_netns(None, *address) as client:
            assert client.getpeername() == address
