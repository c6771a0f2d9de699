"""The keeper or the reaper is killed, stopped or restarted while requests are in progress."""

import json
import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.keeper.reaper import MAX_UNREAD_EXITS
from cri_shim.keeper.runtime_process import kill_process_and_group, matches_pid_file
from testing.assertions import assert_rpc_error
from testing.node import wait_until
from testing.processes import find_processes, get_process, list_processes
from tests.keeper_processes import find_pid, send_signal


def run_container_lifecycle(cri, pod, *, is_graceful):
    container = cri.create_container(
        pod, "trap 'echo last; exit 7' TERM; touch /up; sleep 1000 & wait"
    )
    try:
        cri.StartContainer(container_id=container)
    except grpc.RpcError:  # the keeper died between its record and the runtime's start
        assert not is_graceful
        assert cri.get_container_status(container).reason == "StartError"
        return

    def is_ready():
        try:
            return cri.ExecSync(container_id=container, cmd=["ls", "/up"]).exit_code == 0
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE

    wait_until(is_ready)
    cri.StopContainer(container_id=container, timeout=60)
    assert cri.get_container_status(container).exit_code == 7
    assert cri.read_logs(container) == "last\n" or not is_graceful


@pytest.mark.parametrize("round_count", [25, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "restart"])
@pytest.mark.timeout(900)
def test_starts_execs_and_stops_survive_keeper_signals_at_random_times(
    daemon, signal_number, round_count
):
    shim = daemon(runtime="crun")
    stop_event = threading.Event()
    generator = random.Random(0)

    def signal_repeatedly():
        while not stop_event.wait(generator.uniform(0, 0.3)):
            send_signal(shim, "keeper", signal_number)
            # This call waits for the next keeper.
            shim.cri.ReopenContainerLog(container_id=idle_container)

    with ThreadPoolExecutor(4) as pool:
        idle_container = shim.cri.start_container(pod := shim.cri.run_default_pod())
        pool.submit(signal_repeatedly)
        try:
            futures = [
                pool.submit(
                    run_container_lifecycle,
                    shim.cri,
                    pod,
                    is_graceful=signal_number == signal.SIGTERM,
                )
                for _ in range(round_count)
            ]
            for future in futures:
                future.result()
        finally:
            stop_event.set()
    shim.cri.remove_pod(pod)
    assert not find_processes("sleep 1000")
    for directory in ("containers", "execs"):
        wait_until(lambda directory=directory: not os.listdir(shim.state / "keeper" / directory))
    shim.stop()
    wait_until(lambda: not shim.list_helper_processes(), "the idle keeper to exit")


@pytest.mark.parametrize("role", ["keeper", "reaper"])
def test_an_exec_is_killed_when_the_keeper_or_the_reaper_dies(daemon, role):
    shim = daemon(runtime="crun")
    container = shim.cri.start_container(shim.cri.run_default_pod())
    with ThreadPoolExecutor() as pool:
        probe = pool.submit(shim.cri.exec_shell, container, "sleep 305; true")
        wait_until(lambda: find_processes("sleep 305"))
        send_signal(shim, role, signal.SIGKILL)
        with assert_rpc_error(grpc.StatusCode.UNAVAILABLE):
            probe.result()
    wait_until(lambda: not find_processes("sleep 305"))
    assert shim.cri.get_container_status(container).state == api.CONTAINER_RUNNING


@pytest.mark.slow
@pytest.mark.parametrize("role", ["keeper", "reaper"])
def test_a_stopped_keeper_or_reaper_is_detected(daemon, role):
    shim = daemon(runtime="crun")
    container = shim.cri.start_container(shim.cri.run_default_pod())
    send_signal(shim, role, signal.SIGSTOP)
    shim.cri.StopContainer(container_id=container, timeout=0)
    assert shim.cri.get_container_status(container).exit_code == 137


def test_requests_that_a_killed_keeper_had_not_read_are_repeated(daemon):
    shim = daemon(runtime="crun")
    container = shim.cri.start_container(shim.cri.run_default_pod())
    send_signal(shim, "keeper", signal.SIGSTOP)
    with assert_rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED):
        shim.cri.StopContainer(container_id=container, timeout=0, deadline=0.5)
    send_signal(shim, "keeper", signal.SIGKILL)
    assert shim.cri.wait_for_exit(container).exit_code == 137


@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.slow
def test_a_probe_that_hangs_before_its_command_leaves_no_process(daemon, runtime):
    cri = daemon(runtime=runtime).cri
    container = cri.start_container(cri.run_default_pod())
    # The runtime reads this file to find HOME.
    cri.exec_shell(container, "rm /etc/passwd; mkfifo /etc/passwd")
    procs_file = next(Path("/sys/fs/cgroup").glob(f"**/*{container}*/cgroup.procs"))
    with assert_rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED):
        cri.ExecSync(container_id=container, cmd=["true"], timeout=1)
    wait_until(lambda: len(procs_file.read_text().split()) == 1, "the runtime's child to exit")
    assert cri.get_container_status(container).state == api.CONTAINER_RUNNING


def test_children_die_with_a_command_that_does_not_lead_their_group(node):
    """As under crun 1.8, which makes the session one process earlier."""
    script = "(sleep 307; true) >/dev/null & echo $!"
    command = int(subprocess.check_output(["sh", "-c", script], start_new_session=True))
    child = wait_until(lambda: next((p for p in list_processes() if p.parent_pid == command), None))
    kill_process_and_group(command)
    wait_until(lambda: not get_process(child.pid), "the child to exit")


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_an_exec_is_killed_after_the_keeper_and_the_reaper_die_together(daemon, runtime):
    shim = daemon(runtime=runtime)
    container = shim.cri.start_container(shim.cri.run_default_pod())
    with ThreadPoolExecutor() as pool:
        probe = pool.submit(shim.cri.exec_shell, container, "sleep 306; true")
        wait_until(lambda: find_processes("sleep 306"))
        pids = [find_pid(shim, "reaper"), find_pid(shim, "keeper")]
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                os.kill(pid, signal_number)
        with assert_rpc_error(grpc.StatusCode.UNAVAILABLE):
            probe.result()
    wait_until(lambda: not find_processes("sleep 306"), "the exec to be killed")
    assert shim.cri.exec_shell(container, "echo alive") == "alive\n"


@pytest.mark.parametrize(("offset_seconds", "expected"), [(0, True), (-10, False), (3600, False)])
def test_a_pid_file_matches_only_a_process_started_shortly_before(
    node, tmp_path, offset_seconds, expected
):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        (pid_file := tmp_path / "pid").write_text(str(process.pid))
        os.utime(pid_file, (0, pid_file.stat().st_mtime + offset_seconds))
        assert matches_pid_file(process.pid, str(tmp_path)) is expected


@pytest.mark.slow
def test_the_reaper_restarts_a_frozen_keeper_when_exits_accumulate(daemon):
    shim = daemon(runtime="crun")
    host_pid = {"security_context": {"namespace_options": {"pid": api.NODE}}}
    script = (
        "trap 'stop=1' USR1; echo ready; until [ $stop ]; do sleep 0.05; done;"
        f"for i in $(seq {MAX_UNREAD_EXITS + 1500}); do (true &); done; exit 7"
    )
    pod = shim.cri.run_default_pod(linux=host_pid)
    container = shim.cri.start_container(pod, script, linux=host_pid)
    shim.cri.wait_for_log(container, "ready")
    reply = shim.cri.ContainerStatus(container_id=container, verbose=True)
    shim.kill()
    os.kill(keeper_pid := find_pid(shim, "keeper"), signal.SIGSTOP)
    os.kill(json.loads(reply.info["info"])["pid"], signal.SIGUSR1)
    wait_until(lambda: find_pid(shim, "keeper") not in (keeper_pid, None), "a new keeper")
    assert shim.start().cri.wait_for_exit(container).exit_code == 7
