"""ExecSync, which kubelet uses for exec probes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from testing.assertions import assert_rpc_error
from testing.node import wait_until


@pytest.fixture
def container(cri, pod):
    return cri.start_container(pod, envs=[{"key": "COLOUR", "value": b"teal"}], working_dir="/tmp")


def test_output_and_exit_code(cri, container):
    script = r"printf 'out\0\377'; echo err >&2; exit 3"
    response = cri.ExecSync(container_id=container, cmd=["sh", "-c", script])
    assert (response.stdout, response.stderr, response.exit_code) == (b"out\0\xff", b"err\n", 3)


def test_exec_inherits_container_settings(cri, container):
    assert cri.exec_shell(container, "echo $COLOUR $PWD") == "teal /tmp\n"
    assert cri.exec_shell(container, "cat /proc/self/cgroup") == cri.exec_shell(
        container, "cat /proc/1/cgroup"
    )
    status_command = "grep -E '^(Cap|Seccomp:|Uid|Gid)' /proc/{}/status"
    assert cri.exec_shell(container, status_command.format("self")) == cri.exec_shell(
        container, status_command.format(1)
    )


def test_concurrent_commands_keep_their_own_output(cri, container):
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda index: cri.exec_shell(container, f"echo {index}"), range(8)))
    assert outputs == [f"{index}\n" for index in range(8)]


@pytest.mark.beyond_peers  # CRI-O responds with exit code -1
def test_timeout_kills_command(cri, container):
    with assert_rpc_error(StatusCode.DEADLINE_EXCEEDED):
        cri.ExecSync(container_id=container, cmd=["sleep", "4321"], timeout=1)
    wait_until(lambda: "4321" not in cri.exec_shell(container, "ps"), "the command's exit")


@pytest.mark.beyond_peers
def test_output_is_truncated_to_message_limit(cri, container):
    script = "head -c 20000000 /dev/zero; head -c 20000000 /dev/zero >&2; exit 4"
    response = cri.ExecSync(container_id=container, cmd=["sh", "-c", script])
    assert response.exit_code == 4
    assert len(response.stdout) >= 1 << 20


def test_missing_executable_fails(cri, container, allow_rejection):
    with allow_rejection(StatusCode.UNKNOWN):
        assert cri.ExecSync(container_id=container, cmd=["no-such-program"]).exit_code != 0


def test_exited_container_is_rejected(cri, container, assert_rejected):
    cri.StopContainer(container_id=container, timeout=0)
    with assert_rejected(StatusCode.FAILED_PRECONDITION):
        cri.ExecSync(container_id=container, cmd=["true"])
