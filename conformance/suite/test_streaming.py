"""Exec, attach and port-forward, over SPDY and WebSocket."""

import random

import grpc
import pytest

from testing import streams
from testing.assertions import assert_rpc_error
from testing.node import wait_until
from testing.stream_transports import ChannelConnection, UpgradeRejected
from testing.streams import RemoteProcess

both_transports = pytest.mark.parametrize("transport", ["spdy", "websocket"])
# Half-close over WebSocket needs version 5, or the tunnel.
half_closing_transports = pytest.mark.parametrize(
    "transport", ["spdy", pytest.param("websocket", marks=pytest.mark.beyond_peers)]
)
RANDOM_PAYLOAD = random.Random(1).randbytes(8 << 20)


@pytest.fixture
def container(cri, pod):
    return cri.start_container(pod)


def start_tcp_server(cri, pod, script, port=8000):
    """Run `script` for each connection to `port` of `pod`."""
    container = cri.start_container(pod, ["nc", "-ll", "-p", str(port), "-e", "sh", "-c", script])
    wait_until(lambda: f":{port} " in cri.exec_shell(container, "netstat -ltn"), "the pod's server")
    return container


@both_transports
@pytest.mark.parametrize("code", [0, 3, 255])
def test_exec_returns_output_and_exit_code(cri, container, transport, code):
    script = f"echo out; echo err >&2; exit {code}"
    result = streams.start_exec(cri, container, script, transport=transport).wait_for_result()
    assert (result.stdout, result.stderr, result.exit_code) == (b"out\n", b"err\n", code)


@pytest.mark.parametrize(
    ("transport", "protocol"),
    [
        pytest.param("spdy", "channel.k8s.io", marks=pytest.mark.beyond_peers),
        *[("spdy", name) for name in ("v2.channel.k8s.io", "v3.channel.k8s.io")],
        *[("websocket", name) for name in ("", "channel.k8s.io", "base64.channel.k8s.io")],
    ],
)
def test_old_protocols_report_failure_as_text(cri, container, transport, protocol):
    options = {"transport": transport, "protocols": protocol.split(), "stdin": True}
    for code in (0, 7):
        process = streams.start_exec(cri, container, f"head -n 1; exit {code}", **options)
        process.stdin.write(b"hello\n")
        result = process.wait_for_result()
        assert result.stdout == b"hello\n"
        assert b"7" in result.status if code else result.status == b""


def test_base64_protocol_transfers_binary_output_and_status(cri, container):
    options = {"transport": "websocket", "protocols": ["v4.base64.channel.k8s.io"]}
    result = streams.start_exec(
        cri, container, r"printf '\0\377'; exit 2", **options
    ).wait_for_result()
    assert (result.stdout, result.exit_code) == (b"\0\xff", 2)


@half_closing_transports
def test_all_stdin_arrives_before_eof(cri, container, transport):
    with streams.start_exec(
        cri, container, "cat; echo end", stdin=True, transport=transport
    ) as cat:
        assert transport == "spdy" or cat.connection.protocol == "v5.channel.k8s.io"
        cat.stdin.write_in_background([RANDOM_PAYLOAD])
        result = cat.wait_for_result()
    assert result.stdout == RANDOM_PAYLOAD + b"end\n"
    assert result.exit_code == 0


@both_transports
def test_all_output_precedes_the_status(cri, container, transport):
    result = streams.start_exec(
        cri, container, "seq 2000000; exit 4", transport=transport
    ).wait_for_result()
    assert (result.stdout.count(b"\n"), result.exit_code) == (2_000_000, 4)


def test_missing_executable_fails(cri, container):
    result = streams.start_exec(cri, container, ["/no/such/program"]).wait_for_result()
    assert result.exit_code != 0
    assert b"/no/such/program" in result.status + result.stderr


@both_transports
def test_short_terminal_exec_loses_no_output(cri, container, transport):
    result = streams.start_exec(
        cri, container, "tty; exit 5", tty=True, stdin=True, transport=transport
    ).wait_for_result()
    assert result.stdout.startswith(b"/dev/pts/")
    assert result.exit_code == 5


@both_transports
def test_the_terminal_is_resized(cri, container, transport):
    script = "while sleep 0.05; do stty size; done"
    with streams.start_exec(
        cri, container, script, tty=True, stdin=True, transport=transport
    ) as process:
        for width, height in [(101, 31), (55, 20)]:
            process.resize_terminal(width, height)
            process.stdout.read_until(f"{height} {width}".encode())


@both_transports
def test_attach_applies_initial_terminal_size(cri, pod, transport):
    container = cri.start_container(
        pod, "while sleep 0.05; do stty size; done", tty=True, stdin=True
    )
    with streams.attach_container(
        cri, container, tty=True, stdin=True, transport=transport
    ) as client:
        client.resize_terminal(133, 44)
        client.stdout.read_until(b"44 133")


def test_clients_attach_concurrently(cri, pod):
    container = cri.start_container(pod, ["cat"], stdin=True)
    with (
        streams.attach_container(cri, container, stdin=True) as first,
        streams.attach_container(cri, container, stdin=True, transport="websocket") as second,
    ):
        for client, line in [(first, b"one\n"), (second, b"two\n")]:
            client.stdin.write(line)
            client.stdout.read_until(line)
        first.stdout.read_until(b"two\n")
    cri.wait_for_log(container, "one\ntwo\n")


@half_closing_transports
def test_stdin_once_closes_with_first_client(cri, pod, transport):
    container = cri.start_container(pod, "cat; echo end", stdin=True, stdin_once=True)
    with streams.attach_container(cri, container, stdin=True, transport=transport) as client:
        client.stdin.write(b"input\n")
        client.stdin.close_write()
        assert client.wait_for_result().stdout == b"input\nend\n"
    assert cri.wait_for_exit(container).exit_code == 0


def test_stdin_eof_detaches_without_stdin_once(cri, pod):
    container = cri.start_container(pod, ["cat"], stdin=True)
    for line in (b"one\n", b"two\n"):
        client = streams.attach_container(cri, container, stdin=True)
        client.stdin.write(line)
        client.stdin.close_write()
        assert client.wait_for_result().exit_code == 0
    cri.wait_for_log(container, "one\ntwo\n")


@pytest.mark.beyond_peers
def test_stalled_attach_client_does_not_block_container(cri, pod):
    script = "read go; head -c 50000000 /dev/zero; echo; touch /done; sleep 1000"
    container = cri.start_container(pod, script, stdin=True)
    with streams.attach_container(cri, container, stdin=True) as client:
        client.stdin.write(b"go\n")
        wait_until(lambda: "done" in cri.exec_shell(container, "ls /"), "the container's output")
        cri.StopContainer(container_id=container, timeout=0)
        result = client.wait_for_result()
    assert len(result.stdout) > 50_000_000 or result.exit_code is None


@pytest.mark.beyond_peers
@both_transports
def test_client_disconnect_kills_exec_process(cri, container, transport):
    with streams.start_exec(
        cri, container, "echo up; sleep 777; true", transport=transport
    ) as client:
        client.stdout.read_until(b"up")
    wait_until(lambda: "sleep 777" not in cri.exec_shell(container, "ps"), "the process's exit", 10)


def test_url_is_single_use(cri, container):
    url = cri.Exec(container_id=container, cmd=["true"], stdout=True, stderr=True).url
    assert url.startswith("http://127.0.0.1:")
    assert RemoteProcess(url).wait_for_result().exit_code == 0
    for invalid_url in (url, url[:-4] + "AAAA"):
        with pytest.raises(UpgradeRejected, match="404"):
            RemoteProcess(invalid_url)


@pytest.mark.parametrize("flags", [{}, {"tty": True, "stdout": True, "stderr": True}])
def test_invalid_stream_flags_are_rejected(cri, container, flags):
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
        cri.Exec(container_id=container, cmd=["true"], **flags)


@half_closing_transports
def test_port_forward_multiplexes_connections(cri, pod, transport):
    start_tcp_server(cri, pod, "cat")
    with streams.open_port_forward(cri, pod.id, transport) as tunnel:
        small = tunnel.connect_to_port(8000)
        large = tunnel.connect_to_port(8000)
        large.write_in_background([RANDOM_PAYLOAD], close_write=False)
        small.write(b"hello")
        assert small.read_until(b"hello") == b"hello"
        assert large.read_until(RANDOM_PAYLOAD[-32:]) == RANDOM_PAYLOAD


@pytest.mark.beyond_peers
def test_port_forward_delivers_late_response_after_half_close(cri, pod):
    start_tcp_server(cri, pod, "wc -c; sleep 1.5; echo late")
    with streams.open_port_forward(cri, pod.id) as tunnel:
        connection = tunnel.connect_to_port(8000)
        connection.write(b"12345")
        connection.close_write()
        assert connection.read_all() == b"5\nlate\n"
        assert connection.error.read_all() == b""


@pytest.mark.beyond_peers
def test_reset_closes_only_its_forwarded_connection(cri, pod):
    start_tcp_server(cri, pod, "head -n 1")
    with streams.open_port_forward(cri, pod.id) as tunnel:
        upload = tunnel.connect_to_port(8000)
        writer = upload.write_in_background([b"first\n", RANDOM_PAYLOAD, RANDOM_PAYLOAD])
        upload.read_all()
        assert upload.error.read_all() == b""  # at any text, kubectl would close the tunnel
        writer.join()
        second_connection = tunnel.connect_to_port(8000)
        second_connection.write(b"second\n")
        assert second_connection.read_all() == b"second\n"


def test_port_forward_reports_a_closed_port(cri, pod):
    with streams.open_port_forward(cri, pod.id) as tunnel:
        assert b"refused" in tunnel.connect_to_port(8001).error.read_all().lower()


def test_legacy_websocket_port_forward(cri, pod):
    start_tcp_server(cri, pod, "head -n 1")
    url = cri.PortForward(pod_sandbox_id=pod.id, port=[8000]).url
    with ChannelConnection(url, ["v4.channel.k8s.io"]) as connection:
        data = streams.Stream(connection, 0)
        error = streams.Stream(connection, 1)
        data.write(b"hello\n")
        assert data.read_all() == (8000).to_bytes(2, "little") + b"hello\n"
        assert error.read_all() == (8000).to_bytes(2, "little")
