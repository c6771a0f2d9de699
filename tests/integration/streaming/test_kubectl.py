"""kubectl, through a real API server and kubelet."""

import os
import pty
import random
import socket
import subprocess
import termios

import pytest

from testing.node import find_free_port, wait_until

RANDOM_DATA = random.Random(1).randbytes(8 << 20)


@pytest.fixture(scope="module")
def pod(cluster):
    commands = {"main": ["cat"], "server": ["nc", "-ll", "-p", "8000", "-e", "head", "-n", "1"]}
    containers = [
        {"name": name, "image": cluster.runtime.cri.image, "command": command, "stdin": True}
        for name, command in commands.items()
    ]
    spec = {"containers": containers}
    cluster.apply_objects(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
    )
    cluster.run_kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod/pod")


@pytest.fixture(params=["websocket", "spdy"])
def kubectl(request, cluster, pod, monkeypatch):
    for name in ("REMOTE_COMMAND", "PORT_FORWARD"):
        monkeypatch.setenv(f"KUBECTL_{name}_WEBSOCKETS", str(request.param == "websocket").lower())
    return cluster.build_kubectl_command


def test_exec_copies_stdio_and_returns_the_exit_code(kubectl):
    command = kubectl(
        "exec", "-i", "pod", "-c", "main", "--", "sh", "-c", "cat; echo e >&2; exit 3"
    )
    result = subprocess.run(command, input=RANDOM_DATA, capture_output=True)
    assert (result.returncode, result.stderr[:2]) == (3, b"e\n")
    assert result.stdout == RANDOM_DATA


def test_exec_on_a_terminal_gets_its_size_and_input(kubectl):
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(master_fd, (33, 111))
    script = 'until [ "$(stty size)" = "33 111" ]; do sleep 0.05; done; read line; exit $line'
    command = kubectl("exec", "-it", "pod", "-c", "main", "--", "sh", "-c", script)
    os.write(master_fd, b"42\n")
    assert subprocess.run(command, stdin=slave_fd, stdout=slave_fd).returncode == 42
    os.close(master_fd)
    os.close(slave_fd)


def test_cp_round_trips_a_file(kubectl, tmp_path):
    (tmp_path / "sent").write_bytes(RANDOM_DATA)
    for source, target in [(tmp_path / "sent", "pod:file"), ("pod:file", tmp_path / "back")]:
        subprocess.run(kubectl("cp", "-c", "main", str(source), str(target)), check=True)
    assert (tmp_path / "back").read_bytes() == RANDOM_DATA


def test_attach_copies_stdio(kubectl):
    command = kubectl("attach", "-i", "-q", "pod", "-c", "main")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdin.write(b"hello\n")
        client.stdin.flush()
        assert client.stdout.readline() == b"hello\n"
    assert client.returncode == 0


def test_port_forward_outlives_a_reset(kubectl):
    port = find_free_port()
    netstat_command = kubectl("exec", "pod", "-c", "main", "--", "netstat", "-ltn")
    wait_until(lambda: b":8000" in subprocess.check_output(netstat_command), "the pod's server")
    command = kubectl("port-forward", "--address=127.0.0.1", "pod", f"{port}:8000")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as forward_process:
        try:
            assert b"Forwarding" in forward_process.stdout.readline()
            for _ in range(3):
                with socket.create_connection(("127.0.0.1", port)) as connection:
                    connection.sendall(b"hello\n")
                    assert connection.makefile("rb").read() == b"hello\n"
                with (
                    socket.create_connection(("127.0.0.1", port)) as unread_connection,
                    pytest.raises(ConnectionError),
                ):
                    while True:
                        unread_connection.sendall(RANDOM_DATA)
            assert forward_process.poll() is None
        finally:
            forward_process.kill()
