"""A hung volume, OCI runtime or CNI plugin blocks only the calls that depend on it."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from testing.assertions import allow_rpc_error, assert_rpc_error
from testing.node import get_cni_plugin_directory, require_executable, wait_until
from testing.processes import list_processes
from tests.keeper_processes import find_pid

DEADLINE_EXCEEDED = grpc.StatusCode.DEADLINE_EXCEEDED


def assert_reads_succeed(cri):
    assert cri.is_condition_true("RuntimeReady")
    for pod in cri.ListPodSandbox().items:
        cri.PodSandboxStatus(pod_sandbox_id=pod.id)
    for container in cri.ListContainers().containers:
        cri.get_container_status(container.id)
    cri.ListContainerStats()
    cri.ListImages()


def create_hanging_wrapper(directory, executable):
    """Wrap `executable` in a script that waits while the file `hang` has one of its arguments."""
    (wrapper := directory / Path(executable).name).write_text(f"""#!/bin/sh
        for word in "$@" $CNI_COMMAND; do
            while [ "$word" = "$(cat {directory}/hang 2>/dev/null)" ]; do
                touch {directory}/hung; sleep 0.1
            done
        done
        exec {executable} "$@"
    """)
    wrapper.chmod(0o755)
    return str(wrapper)


def find_hung_wrappers(directory):
    return [
        process
        for process in list_processes()
        if process.command.startswith(f"/bin/sh {directory}")
    ]


def test_a_hung_volume_reserves_no_name(cri, hang_directory):
    pod = cri.run_default_pod()
    request = {"pod_sandbox_id": pod.id, "config": cri.build_container_config(pod, name="one")}
    other = cri.start_container(cri.run_default_pod())
    with hang_directory(pod.config["log_directory"]):
        for _ in range(2):
            with assert_rpc_error(DEADLINE_EXCEEDED):
                cri.CreateContainer(**request, deadline=1)
        assert_reads_succeed(cri)
        assert cri.exec_shell(other, "echo alive") == "alive\n"

    def retry_creation():
        # It may still join the attempt that is failing.
        with allow_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
            return cri.CreateContainer(**request).container_id

    container_id = wait_until(retry_creation)
    listed = cri.ListContainers(filter={"pod_sandbox_id": pod.id}).containers
    assert [container.id for container in listed] == [container_id]


def test_a_hung_log_blocks_no_other_container(cri, hang_directory):
    pod = cri.run_default_pod()
    container = cri.start_container(pod)
    with hang_directory(pod.config["log_directory"]):
        with assert_rpc_error(DEADLINE_EXCEEDED):
            cri.ReopenContainerLog(container_id=container, deadline=1)
        assert cri.run_and_get_output(cri.run_default_pod(), "echo alive") == "alive\n"
    cri.exec_shell(container, "echo again >/proc/1/fd/1")
    cri.wait_for_log(container, "again")


def test_hung_probes_leave_no_descriptor(daemon):
    shim = daemon(runtime="crun")
    container = shim.cri.start_container(shim.cri.run_default_pod())
    pids = [shim.pid, *(find_pid(shim, role) for role in ("keeper", "reaper"))]

    def run_probe(script):
        with allow_rpc_error(DEADLINE_EXCEEDED):
            shim.cri.ExecSync(container_id=container, cmd=["sh", "-c", script], timeout=1)

    def count_fds():
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)

    run_probe("true")
    before = count_fds()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(run_probe, ["sleep 300 &", "sleep 300; true"] * 8))
    wait_until(lambda: count_fds() <= before, "the descriptors to be closed")


@pytest.mark.slow
def test_a_hung_runtime_is_killed(daemon, no_leaks, tmp_path):
    shim = daemon(
        runtime=create_hanging_wrapper(tmp_path, require_executable("crun")),
        toml="[pods]\nruntime_timeout = 3",
    )
    cri = shim.cri
    hang_path = tmp_path / "hang"
    with no_leaks(shim):
        pod = cri.run_default_pod()
        running = cri.start_container(pod)
        unstarted = cri.create_container(pod)
        hang_path.write_text("create")
        with assert_rpc_error(DEADLINE_EXCEEDED, "hung"):
            cri.StartContainer(container_id=unstarted)
        assert cri.get_container_status(unstarted).reason == "StartError"
        hang_path.write_text("exec")
        with assert_rpc_error(DEADLINE_EXCEEDED):
            cri.ExecSync(container_id=running, cmd=["true"], timeout=1)
        wait_until(lambda: not find_hung_wrappers(tmp_path), "the runtime's exit")
        hang_path.write_text("delete")
        cri.remove_pod(pod)
        hang_path.unlink()
        pod = cri.run_default_pod()
        assert cri.run_and_get_output(pod, "echo alive") == "alive\n"
        cri.remove_pod(pod)


def test_a_hung_removal_blocks_no_read(daemon, tmp_path):
    cri = daemon(runtime=create_hanging_wrapper(tmp_path, require_executable("crun"))).cri
    container = cri.start_container(cri.run_default_pod())
    (tmp_path / "hang").write_text("delete")
    with ThreadPoolExecutor() as pool:
        try:
            removal = pool.submit(cri.RemoveContainer, container_id=container)
            wait_until((tmp_path / "hung").exists)
            with assert_rpc_error(DEADLINE_EXCEEDED):
                cri.UpdateContainerResources(container_id=container, linux={}, deadline=0.5)
            assert_reads_succeed(cri)
            assert not removal.done()
        finally:
            (tmp_path / "hang").unlink()
        removal.result()
    assert not cri.ListContainers().containers


@pytest.mark.parametrize("killed_role", ["daemon", "keeper"])
def test_a_slow_start_survives_a_killed_daemon_or_keeper(daemon, tmp_path, killed_role):
    shim = daemon(runtime=create_hanging_wrapper(tmp_path, require_executable("crun")))
    container = shim.cri.create_container(shim.cri.run_default_pod(), "echo started; exit 7")
    (tmp_path / "hang").write_text(container)
    with assert_rpc_error(DEADLINE_EXCEEDED):
        shim.cri.StartContainer(container_id=container, deadline=0.5)
    wait_until((tmp_path / "hung").exists)
    if killed_role == "daemon":
        shim.kill()
        shim.start()
    else:
        os.kill(
            find_pid(shim, "keeper"),
            signal.SIGKILL,
        )
        wait_until(lambda: "lost the connection to the keeper" in shim.log)
    assert shim.cri.get_container_status(container).state == api.CONTAINER_CREATED
    (tmp_path / "hang").unlink()
    assert (shim.cri.wait_for_exit(container).exit_code, shim.cri.read_logs(container)) == (
        7,
        "started\n",
    )


def test_a_hung_plugin_blocks_no_read_and_no_host_network_pod(daemon, tmp_path):
    create_hanging_wrapper(tmp_path, get_cni_plugin_directory() / "bridge")
    shim = daemon(network="cni", start=False)
    (file,) = shim.cni_conf_dir.iterdir()
    config_list = json.loads(file.read_bytes())
    (tmp_path / "bridge").rename(tmp_path / "slow-bridge")
    config_list["plugins"][0]["type"] = "slow-bridge"
    file.write_text(json.dumps(config_list))
    shim.flags = ["--cni-bin-dir", tmp_path]
    cri = shim.start().cri
    cri.pull_image()
    config = cri.build_pod_config()
    (tmp_path / "hang").write_text("ADD")
    try:
        for _ in range(2):
            with assert_rpc_error(DEADLINE_EXCEEDED):
                cri.RunPodSandbox(config=config, deadline=1)
        assert_reads_succeed(cri)
        other = cri.run_host_network_pod()
        assert cri.run_and_get_output(other, "echo alive") == "alive\n"
    finally:
        (tmp_path / "hang").unlink()
    pod = cri.run_pod(config)
    assert {sandbox.id for sandbox in cri.ListPodSandbox().items} == {pod.id, other.id}


def test_many_creations_on_a_hung_volume_delay_no_other_pod(cri, hang_directory, tmp_path):
    pod = cri.run_default_pod()
    sibling = cri.start_container(pod)
    volume = {"container_path": "/data", "host_path": str(tmp_path / "data")}
    configs = [cri.build_container_config(pod, mounts=[volume]) for _ in range(70)]
    with ThreadPoolExecutor(len(configs)) as pool, hang_directory(tmp_path):
        creations = [
            pool.submit(cri.CreateContainer, pod_sandbox_id=pod.id, config=config)
            for config in configs
        ]
        wait_until(lambda: count_overlay_mounts() > len(configs), "every creation to hang")
        assert_reads_succeed(cri)
        assert cri.run_and_get_output(cri.run_default_pod(), "echo alive") == "alive\n"
        cri.StopPodSandbox(pod_sandbox_id=pod.id)
        assert cri.get_container_status(sibling).exit_code == 137
        assert not any(creation.done() for creation in creations)
    assert [container.id for container in list_containers(cri, pod)] == [sibling]


def count_overlay_mounts():
    return Path("/proc/self/mountinfo").read_text().count("/rootfs ")


def list_containers(cri, pod):
    return cri.ListContainers(filter={"pod_sandbox_id": pod.id}).containers


def test_a_reloaded_runtime_timeout_applies_to_an_existing_container(daemon, tmp_path):
    shim = daemon(runtime=create_hanging_wrapper(tmp_path, require_executable("crun")))
    container = shim.cri.create_container(shim.cri.run_default_pod())
    shim.config.write_text("pods.runtime_timeout = 1")
    os.kill(shim.pid, signal.SIGHUP)
    wait_until(lambda: "configuration reloaded" in shim.log)
    (tmp_path / "hang").write_text("start")
    with assert_rpc_error(DEADLINE_EXCEEDED, "hung for 1 s"):
        shim.cri.StartContainer(container_id=container, deadline=30)


@pytest.mark.parametrize("operation", ["StopContainer", "RemoveContainer", "StopPodSandbox"])
def test_a_stop_cancels_a_hung_checkpoint(daemon, tmp_path, operation):
    # The runtime hangs before it would run CRIU, which only has to be on the path.
    (tmp_path / "criu").symlink_to(require_executable("false"))
    search_path = f"{os.environ['PATH']}:{tmp_path}"
    cri = daemon(
        runtime=create_hanging_wrapper(tmp_path, require_executable("crun")),
        env={"PATH": search_path},
    ).cri
    pod = cri.run_default_pod()
    container = cri.start_container(pod, "trap 'exit 4' TERM; echo ready; sleep 999 & wait")
    cri.wait_for_log(container, "ready")
    (tmp_path / "hang").write_text("checkpoint")
    request = {"container_id": container, "location": str(tmp_path / "archive.tar")}
    with ThreadPoolExecutor() as pool:
        checkpoint = pool.submit(cri.CheckpointContainer, **request, deadline=30)
        wait_until((tmp_path / "hung").exists)
        if operation == "StopContainer":
            cri.StopContainer(container_id=container, timeout=30, deadline=30)
            assert cri.get_container_status(container).exit_code == 4  # so it was thawed
        elif operation == "RemoveContainer":
            cri.RemoveContainer(container_id=container, deadline=30)
        else:
            cri.StopPodSandbox(pod_sandbox_id=pod.id, deadline=30)
        with assert_rpc_error(grpc.StatusCode.FAILED_PRECONDITION, "cancelled"):
            checkpoint.result()
    wait_until(lambda: not find_hung_wrappers(tmp_path), "the runtime's exit")
    assert not (tmp_path / "archive.tar").exists()


def test_a_hung_checkpoint_location_delays_no_read(cri, hang_directory, tmp_path):
    container = cri.start_container(cri.run_default_pod())
    with hang_directory(tmp_path):
        with assert_rpc_error(DEADLINE_EXCEEDED, "timed out"):
            cri.CheckpointContainer(container_id=container, location=f"{tmp_path}/a", timeout=1)
        assert_reads_succeed(cri)
        assert cri.exec_shell(container, "echo alive") == "alive\n"
