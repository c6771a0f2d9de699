"""Each test gets a network namespace of its own as the node, and sends real traffic through it."""

import asyncio
import json
import secrets
import socket
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest

from cri_shim.api import cri_pb2 as cri
from cri_shim.linux import namespaces, netdev
from cri_shim.linux.namespaces import restore_netns_on_exit
from cri_shim.store import Store
from cri_shim.util import thread_pool
from testing.node import DEFAULT_TIMEOUT, run_command


@pytest.fixture(autouse=True)
def private_thread_pool(monkeypatch):
    """A thread stays in the namespace that it started in, and each test has another."""
    pool = thread_pool.ThreadPool("test", 8)
    monkeypatch.setattr(thread_pool, "run_in_thread", pool.run_job)
    yield
    pool.close()


class NetworkNamespace(NamedTuple):
    """A pinned network namespace: a pod, a node or a neighbour."""

    netns: object
    id: str = ""
    addresses: tuple = ()

    @contextmanager
    def enter_namespace(self):
        with restore_netns_on_exit():
            namespaces.enter_namespace(self.netns)
            yield

    def run_ip_commands(self, *commands):
        with self.enter_namespace():
            return run_command("ip", "-batch", "-", stdin="\n".join(commands))

    def query_ip(self, query):
        with self.enter_namespace():
            return json.loads(run_command("ip", "-json", *query.split()))

    def open_socket(self, address, socket_type=socket.SOCK_STREAM, protocol=0):
        with self.enter_namespace():
            connection = socket.socket(
                socket.AF_INET6 if ":" in address else socket.AF_INET, socket_type, protocol
            )
        connection.settimeout(DEFAULT_TIMEOUT)
        return connection

    def listen(self, port, socket_type=socket.SOCK_STREAM, address="::"):
        listener = self.open_socket(address, socket_type)
        listener.setsockopt(
            socket.SOL_SOCKET, socket.SO_REUSEADDR, socket_type == socket.SOCK_STREAM
        )
        listener.bind((address, port))
        if socket_type == socket.SOCK_STREAM:
            listener.listen()
        return listener

    def get_observed_source(self, server, address, port=80, server_port=80):
        """Connect to `address`, and return the source address that `server` sees."""
        with server.listen(server_port) as listener, self.open_socket(address) as client:
            client.connect((address, port))
            accepted, (source, *_) = listener.accept()
            with accepted:
                accepted.sendall(b"hello")
                assert client.recv(5) == b"hello"
        return source.removeprefix("::ffff:")


class NetworkHarness:
    """A node, the networks that are started on it, and the namespaces around it."""

    def __init__(self, directory, cleanup):
        self.directory = directory
        self._cleanup = cleanup
        self._stores = {}
        self.node = self.create_namespace()
        namespaces.enter_namespace(self.node.netns)

    def allocate_netns_path(self):
        path = self.directory / f"netns-{secrets.token_hex(4)}"
        self._cleanup.callback(namespaces.unpin_namespace, path)
        return path

    def create_namespace(self):
        path = self.allocate_netns_path()
        with restore_netns_on_exit():
            namespaces.create_namespace("net", path)
            netdev.set_link_up("lo")
        return NetworkNamespace(path)

    def create_lan_peer(self, mtu=1500):
        """Another machine on the node's LAN. The node is .1 and ::1, and it is .2 and ::2."""
        peer_namespace = self.create_namespace()
        # The kernel is up to a second late with the carrier of a pair whose indexes are equal.
        peer = f"peer name lan mtu {mtu} netns {peer_namespace.netns}"
        self.node.run_ip_commands(f"link add lan index 1000 mtu {mtu} type veth {peer}")
        for number, create_namespace in enumerate([self.node, peer_namespace], 1):
            with create_namespace.enter_namespace():
                netdev.write_net_sysctl("ipv6/conf/lan/accept_dad", 0)
            create_namespace.run_ip_commands(
                f"address add 192.0.2.{number}/24 dev lan",
                f"address add 2001:db8::{number}/64 dev lan nodad",
                "link set lan up",
            )
        return peer_namespace

    async def start_network(self, create_network, pods=(), root="root"):
        (self.directory / root).mkdir(exist_ok=True)
        store = Store(self.directory / root)
        network = create_network(self.directory / root, store)
        self._stores[network] = store
        await network.start([pod.id for pod in pods])
        return network

    async def stop_networks(self, *networks):
        for network in networks or list(self._stores):
            await network.close()
            self._stores.pop(network).close()

    async def attach_pod(self, network, netns=None, **config):
        """Attach a pod, undoing a failure as the pod lifecycle does."""
        pod = NetworkNamespace(netns or self.allocate_netns_path(), secrets.token_hex(32))
        try:
            attachment = await network.attach_pod(pod.id, cri.PodSandboxConfig(**config), pod.netns)
        except Exception:
            await self.remove_pod(network, pod)
            raise
        return pod._replace(addresses=attachment.addresses)

    async def remove_pod(self, network, pod):
        await network.detach_pod(pod.id)
        namespaces.unpin_namespace(pod.netns)

    def list_veths(self):
        return {name for _, name in socket.if_nameindex() if name.startswith("veth")}

    async def wait_until(self, probe):
        deadline = time.monotonic() + DEFAULT_TIMEOUT
        while not probe():
            assert time.monotonic() < deadline, f"timed out after {DEFAULT_TIMEOUT} s"
            await asyncio.sleep(0.01)


@pytest.fixture
async def harness(node, tmp_path):
    """The test's thread, and the threads and children that it starts, are on a fresh node."""
    with restore_netns_on_exit(), ExitStack() as cleanup:
        network_harness = NetworkHarness(tmp_path, cleanup)
        yield network_harness
        await network_harness.stop_networks()
