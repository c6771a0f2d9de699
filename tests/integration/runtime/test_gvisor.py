"""The gVisor backend."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from testing import streams
from testing.assertions import assert_rpc_error
from testing.leaks import assert_no_leaks
from testing.node import require_executable, run_command, wait_until
from tests.keeper_processes import send_signal

HANDLERS_CONFIG = '[handlers.gvisor]\nruntime = "runsc"\n[handlers.crun]\nruntime = "crun"'


def check_unsupported_features(cri, pod, container):
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, "resizing"):
        cri.UpdateContainerResources(container_id=container, linux={"cpu_shares": 4})
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, "checkpoints"):
        cri.CheckpointContainer(container_id=container, location="/absent/checkpoint.tar")
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, "sysctls"):
        cri.run_default_pod(handler="gvisor", linux={"sysctls": {"kernel.shm_rmid_forced": "1"}})
    options = {"namespace_options": {"pid": "TARGET", "target_id": container}}
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, "TARGET"):
        cri.create_container(pod, linux={"security_context": options})


@pytest.mark.needs("runsc")
def test_gvisor_pod_supports_network_exec_and_stop(daemon):
    shim = daemon(toml=HANDLERS_CONFIG)
    cri = shim.cri
    features = {
        handler.name: handler.features.user_namespaces for handler in cri.Status().runtime_handlers
    }
    assert (features[""], features["gvisor"]) == (True, False)
    cri.run_and_get_output(cri.run_default_pod(), ["true"])  # Creates the shared resources.
    with assert_no_leaks(shim.root / "pods", shim.root / "containers"):
        pod = cri.run_default_pod("isolated", handler="gvisor")
        crun_pod = cri.run_default_pod(handler="crun")
        script = "trap 'exit 4' TERM; dmesg; httpd -p 80 -h /etc; echo SERVES; sleep 1000 & wait"
        server = cri.start_container(pod, script)
        cri.wait_for_log(server, "SERVES")
        assert "gVisor" in cri.read_logs(server)
        fetch_command = ["wget", "-qO-", f"http://{cri.get_pod_ip(pod)}/hostname"]
        assert cri.run_and_get_output(crun_pod, fetch_command) == "isolated\n"
        with streams.open_port_forward(cri, pod.id) as tunnel:
            connection = tunnel.connect_to_port(80)
            connection.write(b"GET /hostname HTTP/1.0\r\n\r\n")
            assert connection.read_all().endswith(b"isolated\n")

        response = cri.ExecSync(container_id=server, cmd=["sh", "-c", "echo in; exit 3"])
        assert (response.stdout, response.exit_code) == (b"in\n", 3)
        with streams.start_exec(
            cri, server, "test -t 0 && echo terminal", tty=True, stdin=True
        ) as session:
            assert b"terminal" in session.wait_for_result().stdout
        with assert_rpc_error(StatusCode.DEADLINE_EXCEEDED, "timed out"):
            cri.ExecSync(container_id=server, cmd=["sleep", "305"], timeout=3)
        wait_until(lambda: "sleep 305" not in cri.exec_shell(server, "ps"))

        assert cri.wait_for_exit(cri.start_container(pod, "exit 9")).exit_code == 9
        with assert_rpc_error(StatusCode.UNKNOWN, "no-such-program"):
            cri.start_container(pod, ["no-such-program"])
        assert cri.ContainerStats(container_id=server).stats.memory.usage_bytes.value > 0
        check_unsupported_features(cri, pod, server)
        cri.StopContainer(container_id=server, timeout=30)
        assert cri.get_container_status(server).exit_code == 4
        idle_container = cri.start_container(pod)
        cri.StopPodSandbox(pod_sandbox_id=pod.id)
        assert cri.get_container_status(idle_container).exit_code == 137
        cri.remove_pod(pod)
        cri.remove_pod(crun_pod)
    assert not list((shim.state / "runtimes/runsc").iterdir())
    assert (
        cri.run_and_get_output(cri.run_host_network_pod(handler="gvisor"), ["echo", "hello"])
        == "hello\n"
    )


@pytest.fixture
def private_dev_null(node):
    """Hide the host's /dev/null, which a test node otherwise shares."""
    run_command("mknod", "-m", "666", "/run/null", "c", "1", "3")
    run_command("mount", "--bind", "/run/null", os.devnull)
    yield
    run_command("umount", "--lazy", os.devnull)
    os.unlink("/run/null")


@pytest.mark.needs("runsc")
def test_gvisor_pod_does_not_change_the_owner_of_dev_null(private_dev_null, daemon):
    cri = daemon(toml=HANDLERS_CONFIG).cri
    pod = cri.run_default_pod(handler="gvisor")
    assert os.stat(os.devnull).st_uid == 0
    security_context = {"run_as_user": {"value": 1234}}
    cri.exec_shell(cri.start_container(pod, linux={"security_context": security_context}), "true")
    assert os.stat(os.devnull).st_uid == 0


@pytest.mark.needs("runsc")
def test_gvisor_exec_is_killed_when_the_daemon_or_the_keeper_dies(daemon):
    shim = daemon(runtime="runsc")
    container = shim.cri.start_container(shim.cri.run_default_pod())

    def is_exec_running():
        return "sleep 308" in shim.cri.exec_shell(container, "ps")

    def kill_daemon():
        shim.kill()
        shim.start()

    def kill_keeper():
        send_signal(shim, "keeper", signal.SIGKILL)
        shim.cri.ReopenContainerLog(container_id=container)  # which waits for the next keeper

    for kill_process in (kill_daemon, kill_keeper):
        with ThreadPoolExecutor() as pool:
            probe = pool.submit(shim.cri.ExecSync, container_id=container, cmd=["sleep", "308"])
            wait_until(is_exec_running)
            kill_process()
            assert probe.exception()
        wait_until(lambda: not is_exec_running(), "the exec to be killed")


@pytest.mark.needs("runsc")
@pytest.mark.parametrize("has_runtime_exited", [False, True])
@pytest.mark.slow
def test_gvisor_start_is_adopted_by_the_next_keeper(daemon, tmp_path, has_runtime_exited):
    (wrapper := tmp_path / "runsc").write_text(f"""#!/bin/sh
        case " $* " in *" start "*)
          while [ -e {tmp_path}/hang ]; do touch {tmp_path}/hung; sleep 0.02; done ;;
        esac
        exec {require_executable("runsc")} "$@"
    """)
    wrapper.chmod(0o755)
    shim = daemon(runtime=str(wrapper))
    script = "trap 'exit 4' TERM; echo ready; sleep 1000 & wait"
    container = shim.cri.create_container(shim.cri.run_default_pod(), script)
    (tmp_path / "hang").touch()
    with ThreadPoolExecutor() as pool:
        start = pool.submit(shim.cri.StartContainer, container_id=container)
        wait_until((tmp_path / "hung").exists)
        if has_runtime_exited:
            send_signal(shim, "keeper", signal.SIGSTOP)
            (tmp_path / "hang").unlink()
            wait_until((shim.state / "keeper/containers" / container / "pid").exists)
        send_signal(shim, "keeper", signal.SIGKILL)
        wait_until(lambda: "lost the connection to the keeper" in shim.log)
        (tmp_path / "hang").unlink(missing_ok=True)
        start.result()
    shim.cri.wait_for_log(container, "ready")
    shim.cri.StopContainer(container_id=container, timeout=30)
    assert shim.cri.get_container_status(container).exit_code == 4
