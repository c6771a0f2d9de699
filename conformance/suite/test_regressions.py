"""Failures reported in other runtimes that a CRI client can reproduce."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from testing import streams
from testing.assertions import RETRYABLE_CODES, allow_rpc_error
from testing.client import read_log
from testing.node import run_command, wait_until


def build_pid_namespace_config(mode):
    return {"security_context": {"namespace_options": {"pid": mode}}}


def test_child_is_killed_with_host_pid_container(cri):
    pod = cri.run_default_pod(linux=build_pid_namespace_config(api.NODE))
    observer = cri.start_container(pod)
    cri.wait_for_exit(cri.start_container(pod, "sleep $((2200 + 2)) >/dev/null 2>&1 & sleep 0.1"))
    wait_until(lambda: "sleep 2202" not in cri.exec_shell(observer, "ps"), "the child's exit")


@pytest.mark.parametrize("deadline", [0.002, 0.01, 0.04])
def test_retries_after_deadline_create_one_container(cri, pod, deadline):
    config = cri.build_container_config(pod)
    request = {"pod_sandbox_id": pod.id, "config": config, "sandbox_config": pod.config}

    def retry_and_list_containers():
        with allow_rpc_error(*RETRYABLE_CODES):
            cri.CreateContainer(**request, deadline=5)
        return cri.ListContainers(filter={"pod_sandbox_id": pod.id}).containers

    for _ in range(3):
        with allow_rpc_error(*RETRYABLE_CODES):
            cri.CreateContainer(**request, deadline=deadline)
    (container,) = wait_until(retry_and_list_containers, "the name to be usable")
    cri.StartContainer(container_id=container.id)


def test_reads_do_not_wait_for_stop(cri, pod):
    container = cri.start_container(
        pod, "trap 'echo term' TERM; echo up; until [ -e /end ]; do sleep .1; done"
    )
    cri.wait_for_log(container, "up")
    with ThreadPoolExecutor() as pool:
        stop = pool.submit(cri.StopContainer, container_id=container, timeout=60)
        cri.wait_for_log(container, "term")
        pool.submit(cri.UpdateContainerResources, container_id=container, linux={"cpu_shares": 9})
        for _ in range(20):
            assert cri.ListContainers(deadline=20).containers
            assert cri.ListPodSandbox(deadline=20).items
            assert cri.get_container_status(container).state == api.CONTAINER_RUNNING
        assert not stop.done()
        cri.StopContainer(container_id=container, timeout=0)


@pytest.mark.beyond_peers
def test_probe_returns_while_child_holds_pipe(cri, pod):
    command = ["sh", "-c", "sleep 300 & echo fine"]
    response = cri.ExecSync(
        container_id=cri.start_container(pod), cmd=command, timeout=10, deadline=20
    )
    assert (response.exit_code, response.stdout) == (0, b"fine\n")


@pytest.mark.beyond_peers
@pytest.mark.parametrize("probe_count", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_timed_out_probes_leave_no_children(cri, pod, probe_count, allow_rejection):
    container = cri.start_container(pod)

    def run_probe(_):
        with allow_rejection(grpc.StatusCode.DEADLINE_EXCEEDED):
            command = ["sh", "-c", "sleep 300; true"]
            assert cri.ExecSync(
                container_id=container, cmd=command, timeout=1, deadline=20
            ).exit_code

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_probe, range(probe_count)))
    wait_until(lambda: "sleep 300" not in cri.exec_shell(container, "ps"), "the probes' exit")


def test_stats_tolerate_concurrent_file_deletion(cri, pod):
    churn_script = (
        "while :; do mkdir -p /d/e; cd /d/e; seq 2000 | xargs touch; cd /; rm -r /d; echo; done"
    )
    container = cri.start_container(pod, churn_script)

    def poll_stats_and_check_rounds():
        assert cri.ContainerStats(container_id=container).stats.attributes.id == container
        assert container in [entry.attributes.id for entry in cri.ListContainerStats().stats]
        return len(cri.read_log_lines(container)) >= 3

    wait_until(poll_stats_and_check_rounds)


@pytest.mark.beyond_peers
def test_containers_exceeding_message_limit_can_be_listed_and_removed(cri, pod):
    padding = {f"example.com/{index}": "x" * 100_000 for index in range(10)}
    container_ids = {cri.create_container(pod, annotations=padding) for _ in range(18)}
    first_id = min(container_ids)
    assert [entry.id for entry in cri.ListContainers(filter={"id": first_id}).containers] == [
        first_id
    ]
    try:
        assert container_ids <= {
            entry.id for batch in cri.StreamContainers() for entry in batch.containers
        }
    finally:
        for container in container_ids:
            cri.RemoveContainer(container_id=container)


@pytest.mark.beyond_peers
def test_logging_resumes_after_write_errors(cri, small_disk):
    (small_disk / "padding").write_bytes(bytes((4 << 20) - 20_000))
    pod = cri.run_default_pod(log_directory=str(small_disk))
    container = cri.start_container(
        pod, "seq 300000; touch /done; while sleep 0.1; do echo later; done"
    )
    wait_until(
        lambda: "done" in cri.exec_shell(container, "ls /"), "the container to finish writing"
    )
    (small_disk / "padding").unlink()
    path = cri.get_container_status(container).log_path
    wait_until(lambda: any(line.text == b"later" for line in read_log(path)), "logging to resume")


@pytest.fixture
def small_disk(node):
    directory = node / "small"
    directory.mkdir(exist_ok=True)
    run_command("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", directory)
    yield directory
    run_command("umount", "--lazy", directory)


def test_slow_reader_receives_all_output_before_status(cri, pod):
    with streams.start_exec(cri, cri.start_container(pod), "seq 2000000; exit 3") as client:
        line_count = 0
        for chunk in client.stdout:
            line_count += chunk.count(b"\n")
            time.sleep(0.002 * (line_count > 1_900_000))  # still behind when the command ends
        assert (line_count, client.wait_for_result().exit_code) == (2_000_000, 3)


@pytest.mark.parametrize("repeat_count", [5, pytest.param(50, marks=pytest.mark.slow)])
def test_first_exited_status_reports_oom_killed(cri, pod, repeat_count):
    limit = {"memory_limit_in_bytes": 15 << 20, "memory_swap_limit_in_bytes": 15 << 20}
    for _ in range(repeat_count):
        oom_command = ["dd", "if=/dev/zero", "of=/dev/null", "bs=20M"]
        container = cri.start_container(pod, oom_command, linux={"resources": limit})
        while (status := cri.get_container_status(container)).state != api.CONTAINER_EXITED:
            time.sleep(0.001)
        assert (status.exit_code, status.reason) == (137, "OOMKilled")


@pytest.mark.beyond_peers
def test_parent_surviving_child_oom_is_not_oom_killed(cri, pod):
    limit = {"memory_limit_in_bytes": 15 << 20, "memory_swap_limit_in_bytes": 15 << 20}
    script = "trap 'exit 143' TERM; dd if=/dev/zero of=/dev/null bs=20M; echo on; sleep 99 & wait"
    container = cri.start_container(pod, script, linux={"resources": limit})
    cri.wait_for_log(container, "on\n")
    cri.StopContainer(container_id=container, timeout=30)
    assert (
        cri.get_container_status(container).exit_code,
        cri.get_container_status(container).reason,
    ) == (143, "Error")


def test_open_file_limit_is_raised_but_bounded(cri, pod):
    container = cri.start_container(pod, "ulimit -n; exec sleep 1000")
    cri.wait_for_log(container, "\n")
    assert 1024 < int(cri.read_logs(container)) <= 1 << 20
    assert cri.exec_shell(container, "ulimit -n") == cri.read_logs(container)
