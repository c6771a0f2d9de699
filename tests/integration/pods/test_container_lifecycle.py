"""Creating, starting, stopping and removing containers."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from testing.assertions import assert_rpc_error
from testing.client import read_log
from testing.node import DEFAULT_TIMEOUT, is_cgroup_v2, run_command, wait_until
from testing.processes import find_processes


@pytest.fixture(params=["runc", "crun"])
def oci_daemon(request, daemon):
    return daemon(runtime=request.param)


def build_image_volume(image, sub_path=""):
    mount = {"container_path": "/v", "readonly": True, "image_sub_path": sub_path}
    return {"mounts": [mount | {"image": {"image": image}}]}


def test_create_and_start_errors_name_the_cause(oci_daemon, no_leaks):
    cri = oci_daemon.cri
    with no_leaks(oci_daemon):
        pod = cri.run_default_pod()
        for overrides, code, expected_text in [
            ({"image": "absent:1"}, StatusCode.NOT_FOUND, "absent"),
            ({"log_path": "../../x.log"}, StatusCode.INVALID_ARGUMENT, "log_path"),
            ({"log_path": "x" * 256}, StatusCode.INVALID_ARGUMENT, "log file"),
            (build_image_volume("absent:1"), StatusCode.NOT_FOUND, '"ImageVolumeMountFailed'),
            (
                build_image_volume(cri.image, "absent"),
                StatusCode.INVALID_ARGUMENT,
                '"ImageVolumeMountFailed',
            ),
            (
                build_image_volume(cri.image, "bin\0x"),
                StatusCode.INVALID_ARGUMENT,
                '"ImageVolumeMountFailed',
            ),
            (
                {"linux": {"security_context": {"run_as_username": "nemo"}}},
                StatusCode.INVALID_ARGUMENT,
                "nemo",
            ),
        ]:
            with pytest.raises(grpc.RpcError, match=expected_text) as caught:
                cri.create_container(pod, name="same", **overrides)
            assert caught.value.code() == code
        for tty in (False, True):
            container = cri.create_container(
                pod, ["/no/such/program"], name=f"same{'-tty' * tty}", tty=tty
            )
            with assert_rpc_error(StatusCode.UNKNOWN, "/no/such/program"):
                cri.StartContainer(container_id=container)
            status = cri.get_container_status(container)
            assert (status.state, status.exit_code) == (api.CONTAINER_EXITED, 128)
            assert status.reason == "StartError"
            assert "/no/such/program" in status.message
        cri.remove_pod(pod)


def test_oom_killed_is_reported_only_for_the_main_process(oci_daemon):
    cri = oci_daemon.cri
    limit = {"resources": {"memory_limit_in_bytes": 15 << 20}}
    pod = cri.run_default_pod()
    allocate_command = "dd if=/dev/zero of=/dev/null bs=40M"
    for container in [
        cri.start_container(pod, allocate_command.split(), linux=limit) for _ in range(5)
    ]:
        status = cri.wait_for_exit(container)
        assert (status.exit_code, status.reason) == (137, "OOMKilled")
    parent = cri.start_container(
        pod, f"{allocate_command}; echo survived; exec sleep 1000", linux=limit
    )
    cri.wait_for_log(parent, "survived")
    cri.StopContainer(container_id=parent, timeout=0)
    status = cri.get_container_status(parent)
    assert (status.exit_code, status.reason) == (137, "Error")


def test_exec_sync_reports_output_exit_code_and_timeout(oci_daemon):
    cri = oci_daemon.cri
    container = cri.start_container(cri.run_default_pod())
    response = cri.ExecSync(
        container_id=container, cmd=["sh", "-c", "echo a; echo b >/dev/stderr; exit 3"]
    )
    assert (response.stdout, response.stderr, response.exit_code) == (b"a\n", b"b\n", 3)
    assert cri.ExecSync(container_id=container, cmd=["sh", "-c", "kill $$"]).exit_code == 143
    with assert_rpc_error(StatusCode.UNKNOWN, "no-such-program"):
        cri.ExecSync(container_id=container, cmd=["no-such-program"])

    cri.ExecSync(container_id=container, cmd=["sh", "-c", "sleep 301 &"], timeout=20)
    wait_until(lambda: find_processes("sleep 301"))
    with assert_rpc_error(StatusCode.DEADLINE_EXCEEDED, "timed out"):
        cri.ExecSync(container_id=container, cmd=["sh", "-c", "sleep 302; true"], timeout=1)
    wait_until(lambda: not find_processes("sleep 302"))


def test_exec_sync_output_is_truncated_with_a_notice(cri):
    script = "head -c 12000000 /dev/zero; head -c 12000000 /dev/zero >&2"
    response = cri.ExecSync(
        container_id=cri.start_container(cri.run_default_pod()), cmd=["sh", "-c", script]
    )
    assert (len(response.stdout), response.exit_code) == (12_000_000, 0)
    assert response.stderr.endswith(b"cut at 16 MiB\n")


def test_container_inherits_no_ignored_signal_or_file_descriptor(cri):
    pod = cri.run_default_pod()
    masks = cri.run_and_get_output(
        pod, ["grep", "-E", "SigIgn|SigBlk", "/proc/self/status"]
    ).split()[1::2]
    reserved_by_glibc = 0b11 << 31
    assert [int(mask, 16) & ~reserved_by_glibc for mask in masks] == [0, 0]
    assert cri.exec_shell(cri.start_container(pod), "ls /proc/1/fd").split() == ["0", "1", "2"]


def test_stop_signal_is_sent_once_and_a_shorter_timeout_wins(cri):
    container = cri.start_container(
        cri.run_default_pod(), "trap 'echo term' TERM; echo up; while :; do sleep 0.05; done"
    )
    cri.wait_for_log(container, "up")
    with ThreadPoolExecutor() as pool:
        first_stop = pool.submit(cri.StopContainer, container_id=container, timeout=100)
        cri.wait_for_log(container, "term")
        # The RPC's deadline does not shorten the grace period.
        with assert_rpc_error(StatusCode.DEADLINE_EXCEEDED):
            cri.StopContainer(container_id=container, timeout=100, deadline=0.5)
        assert cri.get_container_status(container).state == api.CONTAINER_RUNNING
        cri.StopContainer(container_id=container, timeout=1)
        first_stop.result()
    assert cri.get_container_status(container).exit_code == 137
    assert cri.read_logs(container) == "up\nterm\n"


@pytest.mark.parametrize("mode", [api.NODE, api.POD])
def test_children_are_killed_in_a_shared_pid_namespace(oci_daemon, mode):
    cri = oci_daemon.cri
    pod = cri.run_default_pod(linux={"security_context": {"namespace_options": {"pid": mode}}})
    assert cri.run_and_get_output(pod, "sleep 303 & echo done") == "done\n"
    wait_until(lambda: not find_processes("sleep 303"))
    container = cri.start_container(pod, "sleep 304 & wait")
    wait_until(lambda: find_processes("sleep 304"))
    cri.StopContainer(container_id=container, timeout=0)
    assert not find_processes("sleep 304")


def test_log_is_complete_when_the_exit_is_reported(cri):
    container = cri.start_container(cri.run_default_pod(), "seq 500000; printf open >&2")
    cri.wait_for_exit(container)
    assert cri.read_logs(container, "stdout").split() == [str(n + 1) for n in range(500000)]
    assert [
        (line.tag, line.text) for line in cri.read_log_lines(container) if line.stream == "stderr"
    ] == [("P", b"open")]


def test_log_rotation_loses_no_line(cri):
    container = cri.start_container(
        cri.run_default_pod(), "i=0; while :; do i=$((i+1)); echo $i; done"
    )
    path = Path(cri.get_container_status(container).log_path)
    for index in range(3):
        wait_until(lambda: path.stat().st_size)
        path.rename(f"{path}.{index}")
        cri.ReopenContainerLog(container_id=container)
        assert path.exists()
    cri.StopContainer(container_id=container, timeout=0)
    files = [*(f"{path}.{index}" for index in range(3)), path]
    numbers = [int(line.text) for file in files for line in read_log(file)]
    assert numbers == list(range(1, len(numbers) + 1))
    path.unlink()
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, "not running"):
        cri.ReopenContainerLog(container_id=container)
    assert not path.exists()


def test_full_log_disk_neither_blocks_the_container_nor_corrupts_the_log(cri, tmp_path):
    run_command("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path)
    try:
        (tmp_path / "filler").write_bytes(bytes((8 << 20) - 20_000))
        container = cri.start_container(cri.run_default_pod(log_directory=str(tmp_path)))
        cri.exec_shell(container, "seq 1000000 >/proc/1/fd/1")
        (tmp_path / "filler").unlink()
        cri.wait_for_log(container, "\n5000\n")
        wait_until(
            lambda: (
                cri.exec_shell(container, "echo 0 >/proc/1/fd/1")
                or "\n0\n" in cri.read_logs(container)
            )
        )
        other_lines = [
            line.text for line in cri.read_log_lines(container) if not line.text.isdigit()
        ]
        assert other_lines
        assert all(b"dropped" in text for text in other_lines), other_lines
    finally:
        run_command("umount", "--lazy", tmp_path)


def test_directory_tree_deeper_than_path_max_is_removed(shared_daemon):
    cri = shared_daemon.cri
    container = cri.create_container(cri.run_default_pod())
    bundle_directory = shared_daemon.root / "containers" / container
    fd = os.open(bundle_directory / "rootfs", os.O_DIRECTORY)
    for _ in range(3000):
        os.mkdir("deep", dir_fd=fd)
        parent_fd = fd
        fd = os.open("deep", os.O_DIRECTORY, dir_fd=parent_fd)
        os.close(parent_fd)
    os.close(fd)
    cri.RemoveContainer(container_id=container)
    assert not bundle_directory.exists()


@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.parametrize(
    "pid_mode", [api.CONTAINER, pytest.param(api.NODE, marks=pytest.mark.slow)]
)
def test_container_with_a_frozen_child_cgroup_can_be_stopped(daemon, pid_mode, runtime):
    """This happens when a container runs nested containers and has paused one."""
    cri = daemon(runtime=runtime).cri
    options = {"namespace_options": {"pid": pid_mode}}
    container = cri.start_container(
        cri.run_default_pod(linux={"security_context": options}), "sleep 306 & wait"
    )
    (child,) = wait_until(lambda: find_processes("sleep 306"))
    hierarchy = Path("/sys/fs/cgroup", "" if is_cgroup_v2() else "freezer")
    (nested := next(hierarchy.glob(f"**/*{container}*")) / "nested").mkdir()
    (nested / "cgroup.procs").write_text(str(child.pid))
    control_file, frozen_value = (
        ("cgroup.freeze", "1") if is_cgroup_v2() else ("freezer.state", "FROZEN")
    )
    (nested / control_file).write_text(frozen_value)
    try:
        cri.StopContainer(container_id=container, timeout=0, deadline=DEFAULT_TIMEOUT)
        assert not find_processes("sleep 306")
    finally:
        with suppress(OSError):
            (nested / control_file).write_text("0" if is_cgroup_v2() else "THAWED")
