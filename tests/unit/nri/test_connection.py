"""The limits of a plugin's connection."""

import asyncio
import socket
import struct

import pytest

from cri_shim.api import nri_pb2 as nri
from cri_shim.config.nri import NriConfig
from cri_shim.config.settings import Config
from cri_shim.errors import ResourceExhausted
from cri_shim.nri.connection import MAX_PAYLOAD_BYTES, ConnectionClosed
from cri_shim.nri.framing import MAX_BODY_BYTES, FramingError, MessageDecoder
from cri_shim.nri.plugin import NriPlugin


def build_frame(channel, length, stream_id, message_type, body=b""):
    return (
        struct.pack(">IIIIBB", channel, 10 + len(body), length, stream_id, message_type, 0) + body
    )


@pytest.fixture
async def silent_plugin():
    """A plugin whose peer neither reads nor writes, and the peer's socket."""
    config = Config(nri=NriConfig(registration_timeout=0.01, request_timeout=0.01))
    plugin = NriPlugin(config, None, None)
    daemon_end, plugin_end = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(lambda: plugin.connection, daemon_end)
    with plugin_end:
        yield plugin, plugin_end
    plugin.connection.close("the test has ended")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (struct.pack(">II", 7, MAX_BODY_BYTES + 11), "a frame has"),
        (build_frame(1, MAX_BODY_BYTES + 1, 1, 2), "a message has"),
        (build_frame(1, 0, 1, 1), "expected 2"),
    ],
)
def test_an_invalid_header_is_rejected_before_its_body_arrives(data, message):
    with pytest.raises(FramingError, match=message):
        list(MessageDecoder().decode_messages(data))


def test_frames_of_other_channels_are_dropped():
    data = build_frame(3, 0, 1, 9) + build_frame(1, 1, 5, 2, b"x")
    assert list(MessageDecoder().decode_messages(data)) == [(2, 5, b"x")]


async def test_a_plugin_that_does_not_register_is_disconnected(silent_plugin):
    plugin, _ = silent_plugin
    with pytest.raises(ConnectionClosed, match="did not register"):
        await plugin.configure_events()


async def test_a_late_response_is_discarded(silent_plugin):
    plugin, plugin_end = silent_plugin
    with pytest.raises(TimeoutError, match="did not answer StopContainer"):
        await plugin.call_method("StopContainer", nri.Empty(), nri.Empty)
    plugin_end.sendall(
        build_frame(1, 3, 1, 2, b"\x12\x01a") + build_frame(1, 3, 3, 2, b"\x12\x01b")
    )
    assert await plugin.connection.call_method("StopContainer", b"", 60) == b"b"


async def test_unread_requests_are_bounded(silent_plugin):
    connection = silent_plugin[0].connection
    with pytest.raises(ResourceExhausted):
        await connection.call_method("Synchronize", bytes(MAX_PAYLOAD_BYTES + 1), 0)
    for _ in range(4):
        with pytest.raises(TimeoutError):
            await connection.call_method("Synchronize", bytes(MAX_PAYLOAD_BYTES), 0)
    with pytest.raises(ConnectionClosed, match="unread"):
        await connection.call_method("Synchronize", bytes(MAX_PAYLOAD_BYTES), 0)
