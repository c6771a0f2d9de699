"""Messages and queues stay within their bounds."""

import marshal
import os
import socket

import pytest

from cri_shim.keeper import protocol, reaper_client, transport
from cri_shim.keeper.event_loop import EventLoop
from cri_shim.keeper.request import KeeperRequest
from cri_shim.keeper.transport import MessageChannel

MESSAGE_COUNT = 11_000


@pytest.fixture
def connection():
    """A loop, a channel on it, and the socket at the channel's other end."""
    local, peer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    loop = EventLoop()
    with local, peer:
        yield loop, MessageChannel(loop, local, lambda *_: None, lambda: None), peer


def test_a_reply_that_is_too_large_becomes_an_error(connection):
    _, channel, peer = connection
    KeeperRequest(channel, 7, [], {}).send_result("x" * 70_000)
    request_id, reply_type, message = marshal.loads(peer.recv(1000))
    assert (request_id, reply_type) == (7, "error")
    assert "exceeds 65536" in message


def test_lazy_messages_queue_one_descriptor_while_the_peer_does_not_read(connection):
    loop, channel, peer = connection
    descriptor_count = len(os.listdir("/proc/self/fd"))
    channel.send_lazily((index, [2]) for index in range(MESSAGE_COUNT))
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count + 1
    peer.setblocking(False)
    received = []
    while len(received) < MESSAGE_COUNT:
        try:
            data, fds, _ = transport.receive_with_fds(peer, 100)
        except BlockingIOError:
            loop.run_once()
        else:
            transport.close_fds(fds)
            received.append((marshal.loads(data), len(fds)))
    assert received == [(index, 1) for index in range(MESSAGE_COUNT)]


def test_unclaimed_exits_are_bounded_while_spawns_overlap_or_hang(monkeypatch):
    local, reaper_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    monkeypatch.setattr(protocol, "REAPER_CHANNEL_FD", local.detach())
    monkeypatch.setattr(reaper_client, "MAX_UNCLAIMED_EXITS", 50)
    loop = EventLoop()
    client = reaper_client.ReaperClient(loop, lambda: None, lambda: None)
    client.end_spawn(0)
    client.begin_spawn(1)
    with reaper_end:
        for pid in range(1, 101):
            reaper_end.send(marshal.dumps(("entry", ("exit", pid, 0, pid, pid))))
            loop.run_once()
        assert [entry[1] for entry in client.export_entries()] == list(range(51, 101))
        client.begin_spawn(91)
        client.end_spawn(1)
        assert [entry[1] for entry in client.export_entries()] == list(range(91, 101))
    loop.run_once()
