"""What containers and execs inherit from the keeper, and the keeper from them."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.keeper import runtime_process
from cri_shim.keeper.event_loop import EventLoop
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd
from testing.node import require_executable, wait_until


def get_access_modes(cri, container, pid):
    lines = cri.exec_shell(container, f"grep -h ^flags /proc/{pid}/fdinfo/[012]; true").splitlines()
    return [int(line.split()[1], 8) & os.O_ACCMODE for line in lines]


def test_stdio_is_open_in_one_direction(cri):
    container = cri.start_container(cri.run_default_pod(), stdin=True)
    for pid in ("1", "$$"):
        assert get_access_modes(cri, container, pid) == [os.O_RDONLY, os.O_WRONLY, os.O_WRONLY]


def test_root_of_a_user_namespace_owns_its_stdio(cri):
    mapping = [{"host_id": 200000, "container_id": 0, "length": 65536}]
    options = {"userns_options": {"mode": api.POD, "uids": mapping, "gids": mapping}}
    pod = cri.run_default_pod(
        hostname="", linux={"security_context": {"namespace_options": options}}
    )
    script = "chown 33 /proc/self/fd/[012] && stat -Lc %u:%g /proc/self/fd/[012]"
    assert cri.run_and_get_output(pod, script, stdin=True).split() == ["33:0"] * 3


def test_new_containers_get_the_limits_of_a_restarted_daemon(daemon):
    original = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, original[1]))
    try:
        shim = daemon(runtime="crun")
        shim.cri.start_container(pod := shim.cri.run_default_pod())
        assert shim.cri.run_and_get_output(pod, "ulimit -l") == "64\n"
        shim.stop()
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (128 << 10, original[1]))
        shim.start()
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, original)
    assert shim.cri.run_and_get_output(pod, "ulimit -l") == "128\n"


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_an_exec_has_its_containers_oom_score(daemon, runtime):
    cri = daemon(runtime=runtime).cri
    container = cri.start_container(
        cri.run_default_pod(), linux={"resources": {"oom_score_adj": 987}}
    )
    for _ in range(5):
        assert cri.exec_shell(container, "cat /proc/self/oom_score_adj; true") == "987\n"


@pytest.mark.usefixtures("node")
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_the_runtime_waits_for_its_oom_score_and_the_keeper_keeps_its_own(
    tmp_path, monkeypatch, runtime
):
    own_score_path = Path("/proc/self/oom_score_adj")
    spawn = syscalls.posix_spawn
    expected_score = own_score_path.read_text()
    pids = []
    errors = []

    def spawn_and_stall(*arguments):
        pids.append(spawn(*arguments))
        assert own_score_path.read_text() == expected_score
        wait_until(lambda: any(
            "BREAKER" in line and str(pids[0]) in line.split()
            for line in Path("/proc/locks").read_text().splitlines()
        ), "the runtime to block on its log")  # fmt: skip
        return pids[0]

    monkeypatch.setattr(syscalls, "posix_spawn", spawn_and_stall)
    command = [
        require_executable(runtime),
        "--root",
        str(tmp_path / "state"),
        "--log",
        runtime_process.LOG_FILE_PLACEHOLDER,
    ]
    loop = EventLoop()
    handler = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        command += ["exec", "absent", "true"]
        runtime_process.RuntimeProcess(
            loop, str(tmp_path), command, {}, lambda _, e: errors.append(e), 987
        )
    finally:
        signal.signal(signal.SIGIO, handler)
    assert Path(f"/proc/{pids[0]}/oom_score_adj").read_text() == "987\n"
    assert own_score_path.read_text() == expected_score
    while not errors:
        loop.run_once()


@pytest.mark.usefixtures("node")
def test_killing_an_exec_does_not_kill_a_process_that_reuses_its_pid():
    with subprocess.Popen(["true"]) as exited, closing_fd(syscalls.pidfd_open(exited.pid)) as pidfd:
        exited.wait()
        with subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, start_new_session=True
        ) as later_process:
            runtime_process.kill_process_and_group(later_process.pid, pidfd)
    assert later_process.returncode == 0
