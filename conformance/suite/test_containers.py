"""The container lifecycle, command, environment and mounts."""

import time
from pathlib import Path

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from testing.images import build_busybox_layer, build_layer


def build_trap_script(signal, action):
    return f"trap '{action}' {signal}; echo ready; while :; do sleep 0.05; done"


@pytest.fixture(scope="module")
def configured_image(client, registry):
    image = registry.push_image(
        "configured",
        [build_busybox_layer(), build_layer({"data/seed": "from the image\n"})],
        Entrypoint=["echo", "entrypoint"],
        Cmd=["cmd"],
        Env=["PATH=/bin", "KEPT=image", "REPLACED=image"],
        WorkingDir="/data",
        StopSignal="SIGUSR1",
        Volumes={"/data": {}},
    )
    client.pull_image(image)
    return image


def test_state_transitions_and_timestamps(cri, pod):
    before = time.time_ns()
    container = cri.create_container(pod)
    status = cri.get_container_status(container)
    assert (status.state, status.started_at, status.finished_at) == (api.CONTAINER_CREATED, 0, 0)
    cri.StartContainer(container_id=container)
    status = cri.get_container_status(container)
    assert (status.state, status.finished_at) == (api.CONTAINER_RUNNING, 0)
    cri.StopContainer(container_id=container, timeout=0)
    status = cri.get_container_status(container)
    assert (status.state, status.exit_code) == (api.CONTAINER_EXITED, 137)
    assert before <= status.created_at <= status.started_at <= status.finished_at <= time.time_ns()


def test_status_and_list_echo_the_request(cri, pod):
    fields = {"metadata": {"attempt": 2}, "labels": {"a": "é"}, "annotations": {"b": "x\ny"}}
    config = cri.build_container_config(pod, name="main", **fields)
    container = cri.create_container(pod, name="main", **fields)
    (listed,) = cri.ListContainers(filter={"pod_sandbox_id": pod.id}).containers
    for response in (cri.get_container_status(container), listed):
        assert response.id == container
        assert response.metadata == api.ContainerMetadata(name="main", attempt=2)
        assert dict(response.labels) == config["labels"]
        assert dict(response.annotations) == config["annotations"]
        assert response.image.image
    assert listed.pod_sandbox_id == pod.id
    assert cri.get_container_status(container).log_path == f"{pod.config['log_directory']}/main.log"


@pytest.mark.parametrize(("code", "reason"), [(0, "Completed"), (9, "Error"), (255, "Error")])
def test_exit_code_and_reason(cri, pod, code, reason):
    status = cri.wait_for_exit(cri.start_container(pod, f"exit {code}"))
    assert (status.exit_code, status.reason) == (code, reason)


@pytest.mark.beyond_peers  # the peers report the reason late, or not at all
def test_oom_kill_is_reported_with_exit(cri, pod):
    limits = {"memory_limit_in_bytes": 16 << 20, "memory_swap_limit_in_bytes": 16 << 20}
    oom_command = ["dd", "if=/dev/zero", "of=/dev/null", "bs=64M"]
    status = cri.wait_for_exit(cri.start_container(pod, oom_command, linux={"resources": limits}))
    assert (status.exit_code, status.reason) == (137, "OOMKilled")


@pytest.mark.parametrize(
    ("command", "args", "output"),
    [
        ([], [], "entrypoint cmd"),
        ([], ["args"], "entrypoint args"),
        (["echo", "command"], [], "command"),
        (["echo", "command"], ["args"], "command args"),
    ],
)
def test_command_and_argument_precedence(cri, pod, configured_image, command, args, output):
    assert cri.run_and_get_output(pod, command, args=args, image=configured_image) == f"{output}\n"


def test_request_environment_overrides_image(cri, pod, configured_image):
    envs = [{"key": "REPLACED", "value": b"a=b c"}, {"key": "EMPTY", "value": b""}]
    variables = set(
        cri.run_and_get_output(pod, ["env"], envs=envs, image=configured_image).splitlines()
    )
    hostname = f"HOSTNAME={pod.config['hostname']}"
    assert variables >= {"KEPT=image", "REPLACED=a=b c", "EMPTY=", "HOME=/root", hostname}
    assert "REPLACED=image" not in variables


def test_working_directory_precedence(cri, pod, configured_image):
    assert cri.run_and_get_output(pod, "pwd") == "/\n"
    assert cri.run_and_get_output(pod, "pwd", image=configured_image) == "/data\n"
    assert (
        cri.run_and_get_output(pod, "pwd", image=configured_image, working_dir="/new/one")
        == "/new/one\n"
    )


def test_writable_layer_is_private(cri, pod):
    cri.run_and_get_output(pod, "echo changed > /etc/passwd; touch /new")
    assert cri.run_and_get_output(pod, "test ! -e /new && head -c 5 /etc/passwd") == "root:"


@pytest.mark.beyond_peers  # CRI-O only creates the directory
def test_image_volume_is_populated_and_writable(cri, pod, configured_image):
    linux = {"security_context": {"readonly_rootfs": True}}
    output = cri.run_and_get_output(
        pod, "touch new && cat seed", image=configured_image, linux=linux
    )
    assert output == "from the image\n"


def test_bind_mounts_are_applied_and_reported(cri, pod, tmp_path):
    for name in ("outer", "inner"):
        (tmp_path / name).mkdir()
    (tmp_path / "inner/note").write_text("inner\n")
    (tmp_path / "link").symlink_to("inner")
    mounts = [
        {"container_path": "/mnt/sub", "host_path": f"{tmp_path}/link", "readonly": True},
        {"container_path": "/mnt", "host_path": f"{tmp_path}/outer"},
    ]
    container = cri.start_container(pod, mounts=mounts)
    cri.exec_shell(container, "cp /mnt/sub/note /mnt/copy && ! touch /mnt/sub/new")
    assert (tmp_path / "outer/copy").read_text() == "inner\n"
    reported_mounts = {
        mount.container_path: mount for mount in cri.get_container_status(container).mounts
    }
    assert reported_mounts["/mnt"].host_path == f"{tmp_path}/outer"
    assert reported_mounts["/mnt/sub"].readonly


def test_image_mount_is_read_only(cri, pod, configured_image):
    image_id = cri.ImageStatus(image={"image": configured_image}).image.id
    image = {"image": image_id, "user_specified_image": configured_image}
    mount = {"container_path": "/mnt", "image": image, "image_sub_path": "data", "readonly": True}
    container = cri.start_container(pod, mounts=[mount])
    assert cri.exec_shell(container, "! touch /mnt/new && cat /mnt/seed") == "from the image\n"
    assert image_id in [entry.image.image for entry in cri.get_container_status(container).mounts]


def test_stop_sends_sigterm_and_returns_at_the_exit(cri, pod):
    container = cri.start_container(pod, build_trap_script("TERM", "exit 7"))
    cri.wait_for_log(container, "ready")
    cri.StopContainer(container_id=container, timeout=3600)
    assert cri.get_container_status(container).exit_code == 7


def test_stop_uses_the_images_signal(cri, pod, configured_image):
    container = cri.start_container(
        pod, build_trap_script("USR1", "exit 8"), image=configured_image
    )
    cri.wait_for_log(container, "ready")
    cri.StopContainer(container_id=container, timeout=3600)
    assert cri.get_container_status(container).exit_code == 8


@pytest.mark.beyond_peers
def test_stop_uses_the_requests_signal(cri, pod, configured_image):
    script = build_trap_script("USR2", "exit 6")
    container = cri.start_container(
        pod, script, image=configured_image, stop_signal=api.SIGNAL_SIGUSR2
    )
    cri.wait_for_log(container, "ready")
    cri.StopContainer(container_id=container, timeout=10)
    status = cri.get_container_status(container)
    assert (status.exit_code, status.stop_signal) == (6, api.SIGNAL_SIGUSR2)


def test_stop_kills_after_the_grace_period(cri, pod):
    container = cri.start_container(pod, build_trap_script("TERM", ""))
    cri.wait_for_log(container, "ready")
    start_time = time.monotonic()
    cri.StopContainer(container_id=container, timeout=1)
    assert time.monotonic() - start_time >= 1
    assert cri.get_container_status(container).exit_code == 137


def test_cancelled_stop_does_not_kill_early(cri, pod, allow_rejection):
    container = cri.start_container(pod, build_trap_script("TERM", "sleep 1; exit 5"))
    cri.wait_for_log(container, "ready")
    with allow_rejection(StatusCode.DEADLINE_EXCEEDED):
        cri.StopContainer(container_id=container, timeout=3600, deadline=0.5)
    cri.StopContainer(container_id=container, timeout=3600)
    assert cri.get_container_status(container).exit_code == 5


def test_removal_kills_running_container(cri, pod):
    container = cri.start_container(pod, build_trap_script("TERM", "exit"))
    cri.wait_for_log(container, "ready")
    pid = cri.get_container_pid(container)
    assert Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"sh\0-c\0trap")
    cri.RemoveContainer(container_id=container)
    assert not Path(f"/proc/{pid}/root").exists()


def test_container_starts_only_once(cri, pod, assert_rejected):
    container = cri.start_container(pod, "echo once")
    cri.wait_for_exit(container)
    with assert_rejected(StatusCode.FAILED_PRECONDITION):
        cri.StartContainer(container_id=container)
    assert cri.read_logs(container) == "once\n"


def test_container_name_is_unique(cri, pod, allow_rejection):
    first = cri.create_container(pod, name="main")
    with allow_rejection(StatusCode.ALREADY_EXISTS):
        assert cri.create_container(pod, name="main") == first
    cri.create_container(pod, name="main", metadata={"attempt": 1})
    cri.RemoveContainer(container_id=first)
    assert cri.create_container(pod, name="main") != first
