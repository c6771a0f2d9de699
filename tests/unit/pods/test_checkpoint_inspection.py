"""Which TCP connections a restore re-creates, closes or cannot handle."""

from ipaddress import ip_address

import pytest
from pyroute2.netlink import diag

from cri_shim.errors import Unsupported
from cri_shim.network.socket_diag import InetSocket, SocketAddress
from cri_shim.pods.checkpoint_inspection import classify_tcp_sockets

OWNERS = {1: "client", 2: "server", 3: "client", 4: "unselected"}
EXEC_INODE = 9


def build_socket(inode, local, remote=("0.0.0.0", 0), state=diag.SS_ESTABLISHED, queues=(0, 0)):
    endpoints = (SocketAddress(ip_address(address), port) for address, port in (local, remote))
    return InetSocket(inode, state, *endpoints, *queues)


def build_connection(peer_inode, address="127.0.0.1", peer_queues=(0, 0)):
    return [
        build_socket(1, (address, 40000), (address, 80)),
        build_socket(peer_inode, (address, 80), (address, 40000), queues=peer_queues),
    ]


def classify_sockets(sockets):
    return classify_tcp_sockets(sockets, OWNERS, {"client", "server"})


EXTERNAL_SOCKET = build_socket(3, ("10.0.0.2", 40001), ("10.0.0.9", 443))


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_loopback_connection_is_recreated(address):
    inspection = classify_sockets(build_connection(2, address))
    assert inspection.tcp_modes == {"client": "established", "server": "established"}
    assert inspection.connections == [(40000, 80), (80, 40000)]
    assert not inspection.transient_cause


@pytest.mark.parametrize("sockets", [[EXTERNAL_SOCKET], build_connection(EXEC_INODE)])
def test_connection_to_a_peer_outside_the_containers_is_closed(sockets):
    inspection = classify_sockets(sockets)
    assert (inspection.tcp_modes, inspection.connections) == ({"client": "close"}, [])


@pytest.mark.parametrize(
    "sockets",
    [
        [build_socket(2, ("0.0.0.0", 80), state=diag.SS_LISTEN, queues=(1, 128))],
        [build_socket(1, ("127.0.0.1", 40000), ("127.0.0.1", 80), diag.SS_SYN_SENT)],
        build_connection(0, peer_queues=(0, 100)),
        [*build_connection(2), EXTERNAL_SOCKET],
    ],
)
def test_state_that_may_end_soon_delays_the_pause(sockets):
    assert classify_sockets(sockets).transient_cause


@pytest.mark.parametrize(
    ("sockets", "expected_text"),
    [
        (build_connection(4), "'unselected', which is not in container_ids"),
        (build_connection(2, "10.0.0.2"), "over the pod's address"),
        ([build_socket(2, ("10.0.0.2", 80), state=diag.SS_LISTEN)], "bound to 10.0.0.2:80"),
    ],
)
def test_socket_that_cannot_be_restored_is_rejected(sockets, expected_text):
    with pytest.raises(Unsupported, match=expected_text):
        classify_sockets(sockets)
