"""The whole daemon, with third-party clients and with large transfers."""

import hashlib
import random
import re
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from testing import streams
from testing.node import find_free_port, wait_until

both_transports = pytest.mark.parametrize("transport", ["spdy", "websocket"])
transfer_sizes = pytest.mark.parametrize(
    "mebibytes", [64, pytest.param(1024, marks=pytest.mark.slow)]
)
BLOCK = random.Random(1).randbytes(1 << 20)


def build_crictl_command(cri, *arguments):
    return [
        "crictl",
        "--runtime-endpoint",
        f"unix://{cri.socket_path}",
        "--timeout=60s",
        *arguments,
    ]


def start_echo_server(cri, pod):
    container = cri.start_container(pod, ["nc", "-ll", "-p", "8000", "-e", "cat"])
    wait_until(lambda: ":8000 " in cri.exec_shell(container, "netstat -ltn"), "the pod's server")
    return container


def read_memory_bytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


@contextmanager
def assert_bounded_memory(daemon):
    Path(f"/proc/{daemon.pid}/clear_refs").write_text("5")  # resets the peak
    before = read_memory_bytes(daemon.pid, "VmRSS")
    yield
    assert read_memory_bytes(daemon.pid, "VmHWM") - before < 16 << 20


def assert_echoed(writer, reader, mebibytes):
    sent_hash = hashlib.sha256()
    received_hash = hashlib.sha256()

    def generate_blocks():
        for index in range(mebibytes):
            sent_hash.update(block := index.to_bytes(4) + BLOCK)
            yield block

    writer_thread = writer.write_in_background(generate_blocks())
    for chunk in reader:
        received_hash.update(chunk)
    writer_thread.join()
    assert received_hash.digest() == sent_hash.digest()


@transfer_sizes
@both_transports
def test_a_large_exec_transfer_uses_bounded_memory(shared_daemon, cri, transport, mebibytes):
    container = cri.start_container(cri.run_default_pod())
    cat = streams.start_exec(cri, container, ["cat"], stdin=True, transport=transport)
    with assert_bounded_memory(shared_daemon):
        assert_echoed(cat.stdin, cat.stdout, mebibytes)
    assert cat.wait_for_result().exit_code == 0


@transfer_sizes
@both_transports
def test_a_large_forwarded_transfer_uses_bounded_memory(shared_daemon, cri, transport, mebibytes):
    start_echo_server(cri, pod := cri.run_default_pod())
    with (
        streams.open_port_forward(cri, pod.id, transport) as tunnel,
        assert_bounded_memory(shared_daemon),
    ):
        connection = tunnel.connect_to_port(8000)
        assert_echoed(connection, connection, mebibytes)


@pytest.mark.slow
def test_disconnected_clients_leak_no_descriptors_or_processes(shared_daemon, cri):
    start_echo_server(cri, pod := cri.run_default_pod())
    container = cri.start_container(pod, "while sleep 0.01; do echo up; done", stdin=True)
    assert streams.start_exec(cri, container, ["true"]).wait_for_result().exit_code == 0

    def count_fds():
        pids = (
            shared_daemon.pid,
            *(helper.pid for helper in shared_daemon.list_helper_processes()),
        )
        fd_paths = (fd for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir())
        return sum(not fd.is_file() for fd in fd_paths)  # a log is opened at its first line

    before = count_fds()
    for transport in ("spdy", "websocket"):
        for options in ({}, {"stdin": True}, {"stdin": True, "tty": True}):
            for script in ("yes up", "echo up; sleep 777; true"):
                with streams.start_exec(
                    cri, container, script, transport=transport, **options
                ) as process:
                    process.stdout.read_until(b"up")
            with streams.start_exec(cri, container, "sleep 777", transport=transport, **options):
                pass  # disconnect while the process is being started
        with streams.attach_container(cri, container, stdin=True, transport=transport) as client:
            client.stdout.read_until(b"up")
        with streams.open_port_forward(cri, pod.id, transport) as tunnel:
            tunnel.connect_to_port(8000).write(BLOCK)
    wait_until(lambda: count_fds() <= before, "the descriptors to be closed")
    wait_until(
        lambda: not re.search("777|yes", cri.exec_shell(container, "ps")), "the processes to exit"
    )


@pytest.mark.needs("crictl")
@both_transports
def test_crictl_exec_and_attach(cri, transport):
    container = cri.start_container(
        cri.run_default_pod(), "cat; echo end", stdin=True, stdin_once=True
    )
    command = build_crictl_command(
        cri, "exec", "--transport", transport, "-i", container, "sh", "-c", "cat; exit 3"
    )
    result = subprocess.run(command, input=BLOCK * 8, capture_output=True)
    assert result.stdout == BLOCK * 8
    assert b"exit code 3" in result.stderr
    command = build_crictl_command(cri, "attach", "--transport", transport, "-i", container)
    assert subprocess.check_output(command, input=b"hello\n") == b"hello\nend\n"


@pytest.mark.needs("crictl")
@both_transports
def test_crictl_port_forward(cri, transport):
    start_echo_server(cri, pod := cri.run_default_pod())
    port = find_free_port()
    command = build_crictl_command(
        cri, "port-forward", "--transport", transport, pod.id, f"{port}:8000"
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE) as forward_process:
        try:
            assert b"Forwarding" in forward_process.stdout.readline()
            for _ in range(3):
                with socket.create_connection(("127.0.0.1", port)) as connection:

                    def send_request(connection=connection):
                        connection.sendall(BLOCK * 8)
                        connection.shutdown(socket.SHUT_WR)

                    threading.Thread(target=send_request).start()
                    assert connection.makefile("rb").read() == BLOCK * 8
        finally:
            forward_process.kill()


@pytest.mark.needs("crictl")
@both_transports
def test_a_killed_daemon_is_never_reported_as_success(daemon, transport):
    daemon = daemon()
    container = daemon.cri.start_container(daemon.cri.run_default_pod())
    script = "echo up; sleep 1000"
    command = build_crictl_command(
        daemon.cri, "exec", "--transport", transport, container, "sh", "-c", script
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"up\n"
        daemon.kill()
        assert client.wait() != 0
    daemon.start()
    wait_until(
        lambda: "sleep 1000" not in daemon.cri.exec_shell(container, "ps"), "the process to exit"
    )
