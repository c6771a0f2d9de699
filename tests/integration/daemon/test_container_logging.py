"""The daemon's log lines about containers."""

import json

import pytest

from cri_shim.api import cri_pb2 as api
from testing.node import wait_until

MEMORY_LIMIT_BYTES = 32 << 20
LIMITED_LINUX = {
    "resources": {
        "memory_limit_in_bytes": MEMORY_LIMIT_BYTES,
        "memory_swap_limit_in_bytes": MEMORY_LIMIT_BYTES,
    }
}
ALLOCATE_SCRIPT = "dd if=/dev/zero of=/dev/null bs=200M count=1"
PROCESS_KILL_EVENT = "process in container was OOM-killed"


def list_lines(runtime, container):
    return [json.loads(line) for line in runtime.log.splitlines() if container in line]


def wait_for_exit_line(runtime, container):
    def list_exit_lines():
        return [line for line in list_lines(runtime, container) if "exit_code" in line]

    wait_until(list_exit_lines, "the exit's log line")
    (line,) = list_exit_lines()
    return line


def test_exit_is_logged_once_and_every_line_names_the_pod(shared_daemon, cri):
    pod = cri.run_default_pod("shop")
    container = cri.start_container(pod, "exit 3", name="web")
    cri.wait_for_exit(container)
    cri.StopContainer(container_id=container[:12])
    cri.RemoveContainer(container_id=container[:12])
    wait_until(
        lambda: list_lines(shared_daemon, container)[-1]["event"] == "RemoveContainer",
        "the removal's log line",
    )
    lines = list_lines(shared_daemon, container)
    assert {(line["pod"], line["pod_name"], line["container_name"]) for line in lines} == {
        (pod.id, "default/shop", "web")
    }
    (exit_line,) = [line for line in lines if line["event"] == "container exited"]
    assert (exit_line["exit_code"], exit_line["reason"]) == (3, "Error")


def test_oom_kill_is_a_warning(shared_daemon, cri):
    container = cri.start_container(
        cri.run_default_pod("big"), ALLOCATE_SCRIPT.split(), linux=LIMITED_LINUX
    )
    line = wait_for_exit_line(shared_daemon, container)
    assert (line["event"], line["level"]) == ("container was OOM-killed", "warning")
    assert (line["pod_name"], line["memory_limit"]) == ("default/big", MEMORY_LIMIT_BYTES)


def list_process_kills(runtime, container):
    return [line for line in list_lines(runtime, container) if line["event"] == PROCESS_KILL_EVENT]


def test_oom_kill_of_a_child_is_logged_while_the_container_runs(shared_daemon, cri):
    container = cri.start_container(
        cri.run_default_pod("parent"), f"{ALLOCATE_SCRIPT}; exec sleep 600", linux=LIMITED_LINUX
    )
    wait_until(lambda: list_process_kills(shared_daemon, container), "the kill's log line")
    assert cri.ContainerStatus(container_id=container).status.state == api.CONTAINER_RUNNING
    cri.StopContainer(container_id=container)
    wait_for_exit_line(shared_daemon, container)
    (line,) = list_process_kills(shared_daemon, container)
    assert (line["level"], line["pod_name"]) == ("warning", "default/parent")
    assert (line["count"], line["memory_limit"]) == (1, MEMORY_LIMIT_BYTES)


def test_oom_kill_of_a_child_is_logged_if_the_container_then_exits(shared_daemon, cri):
    container = cri.start_container(
        cri.run_default_pod(), f"{ALLOCATE_SCRIPT}; exit 1", linux=LIMITED_LINUX
    )
    assert wait_for_exit_line(shared_daemon, container)["reason"] == "Error"
    assert [line["count"] for line in list_process_kills(shared_daemon, container)] == [1]


@pytest.mark.slow
def test_oom_kill_of_a_child_is_not_logged_again_after_a_restart(daemon):
    runtime = daemon()
    container = runtime.cri.start_container(
        runtime.cri.run_default_pod(), f"{ALLOCATE_SCRIPT}; exec sleep 600", linux=LIMITED_LINUX
    )
    wait_until(lambda: list_process_kills(runtime, container), "the kill's log line")
    runtime.stop()
    runtime.start().cri.StopContainer(container_id=container)
    wait_for_exit_line(runtime, container)
    assert len(list_process_kills(runtime, container)) == 1
