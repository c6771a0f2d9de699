"""The server under bad clients and a failing backend. The real backend has its own tests."""

import asyncio
import json
import os
import socket
import struct
import threading
import tracemalloc
from contextlib import ExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import uvloop
from websockets.frames import Frame, Opcode

from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget
from cri_shim.audit.log import AuditLog
from cri_shim.config.sections import StreamingConfig
from cri_shim.config.settings import Config
from cri_shim.errors import CriError, StartupError
from cri_shim.streaming import (
    handshake,
    multiplexer,
    port_forward,
    remote_command,
    server,
    spdy,
    websocket,
)
from cri_shim.streaming import spdy_frames as frames
from cri_shim.streaming.spdy_frames import FrameType
from testing.node import wait_until
from testing.stream_transports import (
    ChannelConnection,
    SpdyConnection,
    UpgradeRejected,
    connect_to_url,
    request_upgrade,
)
from testing.streams import PortForwardTunnel, RemoteProcess, Stream

both_transports = pytest.mark.parametrize("transport", ["spdy", "websocket"])
BLOCK = bytes(256 << 10)


class FakeSession:
    """`cat` echoes, `blocked` never reads, `yes` never exits, and `lossy` loses output."""

    def __init__(self, name, size):
        self.name = name
        self.sizes = [size]
        self.input = b""
        self.output_bytes = 0
        self.is_closed = False
        self._output = asyncio.Queue()

    async def write_stdin(self, data):
        if self.name == "blocked":
            await asyncio.Future()
        if self.name == "slow":
            await asyncio.sleep(0.5)
        self.input += data
        self._output.put_nowait(data)

    async def close_stdin(self):
        self._output.put_nowait(b"")

    def resize_terminal(self, width, height):
        self.sizes.append((width, height))

    async def read_output(self):
        while data := BLOCK if self.name == "yes" else await self._output.get():
            self.output_bytes += len(data)
            yield 1, data

    async def wait_for_exit_code(self):
        if self.name == "lossy":
            raise CriError("output was lost")
        return 0


class Harness:
    """A server on its own event loop. This object is also its backend."""

    def __init__(self, directory, **settings):
        self.sessions = []
        self.audit_path = directory / "audit.log"
        self.config = Config(root=directory, state=directory, streaming=StreamingConfig(**settings))
        self.audit = AuditLog(self.config)
        self.server = server.StreamingServer(self.config, self, self.audit)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        self.run_coroutine(self.server.start())
        return self

    def __exit__(self, *_):
        self.run_coroutine(self.server.close())
        self.run_coroutine(self.audit.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def create_exec_url(self, name="cat", tty=False):
        request = cri.ExecRequest(cmd=[name], stdin=True, stdout=True, stderr=not tty, tty=tty)
        return self.run_coroutine(
            self.server.create_url(request, RequestTarget(container_name="main"))
        )

    def start_process(self, name="cat", tty=False, **options):
        return RemoteProcess(self.create_exec_url(name, tty), stdin=True, tty=tty, **options)

    def create_forward_url(self, *ports):
        return self.run_coroutine(
            self.server.create_url(cri.PortForwardRequest(port=ports), RequestTarget())
        )

    def wait_for_session(self):
        return wait_until(lambda: self.sessions)[-1]

    def read_audit_records(self):
        return [json.loads(line) for line in self.audit_path.read_text().splitlines()]

    def wait_for_end_record(self):
        return wait_until(
            lambda: [record for record in self.read_audit_records() if record["event"] == "end"]
        )[-1]

    @asynccontextmanager
    async def start_exec(self, request, size):
        self.sessions.append(session := FakeSession(request.cmd[0], size))
        try:
            yield session
        finally:
            session.is_closed = True

    @asynccontextmanager
    async def connect_to_port(self, pod_id, port):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.setblocking(False)
            yield connection


@pytest.fixture
def harness(tmp_path):
    with Harness(tmp_path) as harness:
        yield harness


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(multiplexer, "KEEPALIVE_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(multiplexer, "INPUT_GRACE_SECONDS", 0.05)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def get_port(listener):
    return listener.getsockname()[1]


def read_until_eof(connection):
    received = b""
    with connection, suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    return received


def does_echo(process):
    process.stdin.write(b"ping")
    process.stdin.close_write()
    result = process.wait_for_result()
    return (result.stdout, result.exit_code) == (b"ping", 0)


def write_until_blocked(stream):
    """Write to `stream` until the server applies backpressure, and return the byte count."""
    stream.connection.socket.settimeout(0.3)
    for count in range(1000):
        try:
            stream.write(BLOCK)
        except TimeoutError:
            return count * len(BLOCK)
    pytest.fail("the server never stopped reading")


def test_the_clients_first_supported_protocol_is_chosen(harness):
    offers = ["v9.channel.k8s.io, v2.channel.k8s.io", "v4.channel.k8s.io"]
    with SpdyConnection(harness.create_exec_url(), offers) as connection:
        assert connection.protocol == "v2.channel.k8s.io"
    with pytest.raises(UpgradeRejected, match="403") as rejection:
        SpdyConnection(harness.create_exec_url(), ["v9.channel.k8s.io"])
    assert ("x-accepted-stream-protocol-versions", "v4.channel.k8s.io") in rejection.value.headers


@pytest.mark.parametrize(
    ("connect", "status"),
    [
        (lambda harness: SpdyConnection(harness.create_exec_url(), []), 400),
        (lambda harness: request_upgrade(harness.create_exec_url(), []), 400),
        (lambda harness: request_upgrade(harness.create_exec_url(), [], "PUT"), 405),
        (
            lambda harness: request_upgrade(harness.create_exec_url(), [("Padding", "x" * 66_000)]),
            431,
        ),
        (lambda harness: request_upgrade(harness.create_exec_url(), [("Bad Name", "x")]), 400),
        (lambda harness: ChannelConnection(harness.create_exec_url(), ["chat"]), 403),
        (lambda harness: ChannelConnection(harness.create_forward_url(), []), 400),
        (lambda harness: ChannelConnection(harness.create_exec_url() + "0", []), 404),
    ],
)
def test_invalid_handshakes_start_no_session(harness, connect, status):
    with pytest.raises(UpgradeRejected) as rejection:
        connect(harness)
    assert rejection.value.status == status
    assert not harness.sessions
    assert not harness.audit_path.exists()


def test_an_incomplete_request_times_out(harness, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_SECONDS", 0.05)
    connection = connect_to_url(harness.create_exec_url())
    connection.sendall(b"GET /")
    assert read_until_eof(connection).startswith(b"HTTP/1.1 408")


def test_idle_connections_do_not_block_a_client(harness, monkeypatch):
    monkeypatch.setattr(server, "MAX_HANDSHAKES", 3)
    established = harness.start_process()
    idle_connections = [connect_to_url(harness.create_exec_url()) for _ in range(10)]
    assert does_echo(harness.start_process())
    assert does_echo(established)
    assert read_until_eof(idle_connections[0]) == b""
    for idle_connection in idle_connections:
        idle_connection.close()


def test_no_session_starts_until_all_streams_are_open(harness, monkeypatch):
    monkeypatch.setattr(remote_command, "STREAM_OPEN_TIMEOUT_SECONDS", 1)
    with SpdyConnection(harness.create_exec_url(), ["v4.channel.k8s.io"]) as connection:
        error = Stream(connection, connection.open_stream({"streamtype": "error"}))
        assert "stderr, stdin, stdout" in json.loads(error.read_all())["message"]
    assert not harness.sessions


@pytest.mark.parametrize(
    ("transport", "invalid_data"),
    [
        ("spdy", b"\xff" * 64),
        ("spdy", frames.encode_data_header(99, 0xFFFFFF) + b"x"),
        ("spdy", struct.pack("!HHI", 0x8003, 1, 1 << 20)),
        ("websocket", b"\xff" * 64),
        ("websocket", b"\x82\x01x"),  # not masked
        ("websocket", b"\x82\xff" + (1 << 40).to_bytes(8) + bytes(4)),
        ("websocket", b"\x82\x83\0\0\0\0\xff\0\0"),  # a half-close of three bytes
    ],
)
def test_invalid_frames_close_only_their_connection(harness, transport, invalid_data):
    other_process = harness.start_process()
    harness.wait_for_session()
    process = harness.start_process(transport=transport)
    process.connection.socket.sendall(invalid_data)
    read_until_eof(process.connection.socket)
    assert harness.wait_for_end_record()["error"]
    assert does_echo(other_process)


def test_a_fragmented_message_is_one_message(harness):
    process = harness.start_process(transport="websocket")
    mask = bytes(4)
    process.connection.socket.sendall(
        b"\x02\x80"
        + mask
        + b"\x00\x82"
        + mask
        + b"\0a"
        + b"\x89\x80"
        + mask
        + b"\x80\x81"
        + mask
        + b"b"
    )
    process.stdin.close_write()
    assert process.wait_for_result().stdout == b"ab"
    assert (process.connection.first_message, process.connection.close_code) == (b"\1", 1000)


def test_pings_are_echoed_and_the_close_ping_reply_closes_the_connection(harness):
    with harness.start_process() as process:
        process.connection.send_frame(frames.encode_control_frame(FrameType.PING, 11))
        process.stdin.close_write()
        while not process.connection.is_closed:
            process.connection.receive_frames()
        echoed_ping_id, close_ping_id = process.connection.ping_ids
        assert echoed_ping_id == 11
        process.connection.send_frame(frames.encode_control_frame(FrameType.PING, close_ping_id))
        assert process.connection.socket.recv(1) == b""


def test_an_idle_connection_is_closed(tmp_path):
    with Harness(tmp_path, idle_timeout=1) as harness:
        assert harness.start_process().wait_for_result().exit_code is None
        assert harness.wait_for_end_record()["result"] in ("disconnected", "completed")


@both_transports
def test_the_first_terminal_size_is_passed_to_start_exec(harness, transport, monkeypatch):
    monkeypatch.setattr(remote_command, "INITIAL_SIZE_TIMEOUT_SECONDS", 30)
    with harness.start_process(tty=True, transport=transport) as process:
        process.resize_terminal(100, 30)
        session = harness.wait_for_session()
        process.resize_terminal(90, 20)
        wait_until(lambda: session.sizes == [(100, 30), (90, 20)])


@both_transports
def test_lost_output_is_a_failure(harness, transport):
    process = harness.start_process("lossy", transport=transport)
    process.stdin.close_write()
    status = json.loads(process.wait_for_result().status)
    assert (status["reason"], status["message"]) == ("InternalError", "output was lost")
    assert harness.wait_for_end_record()["result"] == "failed"


def test_the_error_stream_starts_nonempty_so_a_disconnect_is_not_success(harness):
    with harness.start_process() as process:
        assert process.error.read() == b" "


@both_transports
def test_clients_get_a_failure_status_when_the_daemon_stops(harness, transport):
    process = harness.start_process(transport=transport)
    session = harness.wait_for_session()
    harness.run_coroutine(harness.server.close())
    assert "stopping" in json.loads(process.wait_for_result().status)["message"]
    assert session.is_closed
    assert harness.wait_for_end_record()["result"] == "interrupted"


@both_transports
def test_a_client_that_does_not_read_blocks_only_its_own_process(
    harness, transport, short_timeouts
):
    with harness.start_process("yes", transport=transport):
        session = harness.wait_for_session()
        assert all(does_echo(harness.start_process()) for _ in range(30))
        assert session.output_bytes < 16 << 20
    wait_until(lambda: session.is_closed)


@both_transports
def test_a_disconnect_is_detected_behind_unread_input(harness, transport, short_timeouts):
    assert does_echo(harness.start_process())
    fd_count = len(os.listdir("/proc/self/fd"))
    with harness.start_process("blocked", transport=transport) as process:
        assert write_until_blocked(process.stdin) < 64 << 20
        process.connection.socket.settimeout(30)
        process.connection.receive_frames()  # with nothing unread, a close sends no reset
    wait_until(lambda: harness.wait_for_session().is_closed)
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= fd_count)
    wait_until(lambda: harness.wait_for_end_record()["result"] == "disconnected")


@pytest.mark.parametrize("name", ["cat", "slow"])
def test_input_is_delivered_after_a_disconnect_without_half_close(harness, short_timeouts, name):
    with harness.start_process(
        name, transport="websocket", protocols=["v4.channel.k8s.io"]
    ) as process:
        process.stdin.write(b"archive")
        process.connection.socket.shutdown(socket.SHUT_WR)
        assert harness.wait_for_end_record()["exit_code"] == 0
    assert harness.wait_for_session().input == b"archive"


def test_a_session_that_cannot_be_recorded_does_not_start(harness):
    harness.audit_path.mkdir()
    harness.audit_path.with_name("audit.backlog").mkdir()
    with pytest.raises(UpgradeRejected, match=r"503.*audit\.log"):
        harness.start_process()
    assert not harness.sessions


def test_a_port_in_use_is_a_startup_error(harness, listener):
    config = Config(streaming=StreamingConfig(port=get_port(listener)))
    with pytest.raises(StartupError, match=str(get_port(listener))):
        harness.run_coroutine(server.StreamingServer(config, harness, harness.audit).start())


@both_transports
def test_each_direction_of_a_forward_closes_independently(harness, listener, transport):
    with PortForwardTunnel(harness.create_forward_url(), transport) as tunnel:
        connection = tunnel.connect_to_port(get_port(listener))
        pod_socket, _ = listener.accept()
        pod_socket.sendall(b"down")
        pod_socket.shutdown(socket.SHUT_WR)
        assert connection.read_all() == b"down"
        connection.write(b"up")
        connection.close_write()
        assert read_until_eof(pod_socket) == b"up"
        assert connection.error.read_all() == b""
    assert harness.wait_for_end_record()["result"] == "completed"
    assert [record.get("port") for record in harness.read_audit_records()] == [
        None,
        get_port(listener),
        None,
    ]


def test_a_clients_reset_closes_the_pods_side(harness, listener):
    with PortForwardTunnel(harness.create_forward_url()) as tunnel:
        connection = tunnel.connect_to_port(get_port(listener))
        connection.write(b"last bytes")
        tunnel.reset_stream(connection.stream_id)
        pod_socket, _ = listener.accept()
        assert connection.error.read_all() == b""
        assert read_until_eof(pod_socket) == b"last bytes"


@pytest.mark.parametrize("port", ["", "0", "65536", "-1", "80 ", "http", "9" * 5000])
def test_a_bad_port_fails_that_connection(harness, listener, port):
    with PortForwardTunnel(harness.create_forward_url()) as tunnel:
        assert b"between 1 and 65535" in tunnel.connect_to_port(port).error.read_all()
        tunnel.connect_to_port(get_port(listener)).close_write()
        assert read_until_eof(listener.accept()[0]) == b""


def test_unpaired_streams_are_limited_and_closed(harness, monkeypatch):
    monkeypatch.setattr(spdy, "MAX_STREAMS", 2)
    with PortForwardTunnel(harness.create_forward_url()) as tunnel:
        for request in "12":
            tunnel.open_stream({"streamtype": "data", "requestid": request})
        with pytest.raises(ConnectionError, match="did not accept"):
            tunnel.open_stream({"streamtype": "data", "requestid": "3"})
    monkeypatch.setattr(port_forward, "STREAM_OPEN_TIMEOUT_SECONDS", 0.01)
    with PortForwardTunnel(harness.create_forward_url()) as tunnel:
        for stream_type in ("data", "error", "unknown"):
            assert (
                tunnel.read(
                    tunnel.open_stream({"streamtype": stream_type, "requestid": stream_type})
                )
                == b""
            )


@both_transports
def test_forwarded_connections_buffer_no_data_for_a_client_that_does_not_read(
    harness, listener, transport
):
    with PortForwardTunnel(harness.create_forward_url(), transport) as tunnel, ExitStack() as stack:
        pod_sockets = []
        for _ in range(100):
            tunnel.connect_to_port(get_port(listener))
            pod_sockets.append(stack.enter_context(listener.accept()[0]))
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for pod_socket in pod_sockets:
            pod_socket.setblocking(False)
            with suppress(BlockingIOError):
                for _ in range(4):
                    pod_socket.send(BLOCK)
        assert does_echo(harness.start_process())
        assert tracemalloc.get_traced_memory()[1] < 4 << 20


@both_transports
def test_a_pod_that_does_not_read_applies_backpressure_to_its_client(
    harness, listener, transport, short_timeouts
):
    with PortForwardTunnel(harness.create_forward_url(), transport) as tunnel, ExitStack() as stack:
        connection = tunnel.connect_to_port(get_port(listener))
        stack.enter_context(listener.accept()[0])
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        write_until_blocked(connection)
        assert tracemalloc.get_traced_memory()[1] < 8 * multiplexer.MAX_UNREAD_INPUT_BYTES


def test_old_clients_pair_streams_without_an_id(harness, listener):
    with PortForwardTunnel(harness.create_forward_url()) as tunnel:
        tunnel.open_stream({"streamtype": "error", "port": str(get_port(listener))})
        data = tunnel.open_stream({"streamtype": "data", "port": str(get_port(listener))})
        tunnel.write(data, b"hello")
        tunnel.close_write(data)
        assert read_until_eof(listener.accept()[0]) == b"hello"


def test_open_streams_do_not_keep_their_headers(harness):
    invalid_data = {f"h{n}": "xx" for n in range(500)}
    with PortForwardTunnel(harness.create_forward_url()) as tunnel:
        tunnel.open_stream({"streamtype": "data", "requestid": "first"})
        tracemalloc.start()
        for request in range(40):
            tunnel.open_stream({"streamtype": "data", "requestid": str(request)} | invalid_data)
        retained_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert retained_bytes < 1 << 20


async def test_a_large_tunnel_message_yields_to_other_tasks():
    replies = []
    connection = SimpleNamespace(write_buffer_size=0, is_closed=False, write=replies.append)
    count = 20_000
    message = Frame(
        Opcode.BINARY, frames.encode_control_frame(FrameType.PING, 1) * count
    ).serialize(mask=True)
    coroutine = asyncio.create_task(websocket.TunnelMultiplexer(connection).dispatch_input(message))
    await asyncio.sleep(0)
    assert 0 < len(replies) < count
    assert await coroutine
    assert len(replies) == count


def test_an_idle_client_is_closed_at_the_stream_open_timeout(harness, monkeypatch):
    monkeypatch.setattr(remote_command, "STREAM_OPEN_TIMEOUT_SECONDS", 0.01)
    with SpdyConnection(harness.create_exec_url(), ["v4.channel.k8s.io"]).socket as idle_socket:
        idle_socket.settimeout(30)
        read_until_eof(idle_socket)
    assert "streams not opened" in harness.wait_for_end_record()["error"]
