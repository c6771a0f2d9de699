"""Pod checkpoints with real CRIU. They are skipped unless `criu check` passes."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.runtime.start_namespace import MIN_CONTAINER_COUNT
from testing import checkpoints, node
from testing.checkpoints import checkpoint_pod, restore_pod, start_containers, wait_for_new_lines
from testing.node import wait_until
from testing.processes import list_processes
from testing.worker_node import WorkerNode
from tests.integration.pods.criu_runtime import require_criu_runtime

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def shim(daemon, registry):
    """A daemon with the counter image, on runc or on $CRIU_RUNTIME."""
    runtime = require_criu_runtime()
    shim = daemon(runtime=runtime, toml="pods.restore_checkpoints = true", pull=False)
    shim.cri.image = checkpoints.push_counter_image(registry)
    shim.cri.pull_image()
    return shim


def build_counters(*arguments):
    return {role: {"command": ["counter", role, *arguments]} for role in checkpoints.COUNTER_ROLES}


def start_counters(cri, containers, **pod_changes):
    pod = cri.run_default_pod(**pod_changes)
    container_ids = start_containers(cri, pod, containers)
    cri.wait_for_log(container_ids["client"], "\n3\n")
    return pod, container_ids


def assert_counting_continues(cri, container_ids, first_count_minimum):
    for container_id in container_ids.values():
        with suppress(TimeoutError):
            wait_for_new_lines(cri, container_id, 5)
        lines = cri.read_logs(container_id).splitlines()
        assert len(lines) >= 5, lines
        first_count = int(lines[0])
        assert first_count >= first_count_minimum
        assert lines == [str(first_count + index) for index in range(len(lines))]
        assert cri.get_container_status(container_id).state == api.CONTAINER_RUNNING


def is_criu_running():
    return any("criu swrk" in process.command for process in list_processes())


def test_pod_continues_on_a_second_node_with_a_new_address(shim, registry, tmp_path):
    containers = build_counters("4")
    pod, original_ids = start_counters(shim.cri, containers)
    original_address = shim.cri.get_pod_ip(pod)
    shim.cri.exec_shell(original_ids["server"], "echo kept >/note; rm /etc/group")
    checkpoint_pod(shim.cri, pod, original_ids, tmp_path / "checkpoint")
    assert_counting_continues(shim.cri, original_ids, 1)
    shim.cri.remove_pod(pod)

    archive = tmp_path / "image.tar"
    copy = ["skopeo", "--insecure-policy", "copy", "--src-tls-verify=false"]
    node.run_command(*copy, f"docker://{shim.cri.image}", f"oci-archive:{archive}:{shim.cri.image}")
    with WorkerNode(2, shim, tmp_path, {}) as second_node:
        cri = second_node.cri
        cri.image = shim.cri.image
        node.run_command("cri-shim", "import", "--socket", cri.socket_path, archive)
        cri.UpdateRuntimeConfig(runtime_config={"network_config": {"pod_cidr": "10.222.0.0/24"}})
        pod, restored_ids = restore_pod(
            cri, tmp_path / "checkpoint", cri.build_pod_config(), containers
        )
        assert cri.get_pod_ip(pod) != original_address
        for container_id in restored_ids.values():
            assert cri.get_container_status(container_id).state == api.CONTAINER_CREATED
            assert cri.read_logs(container_id) == ""
        for role in ("client", "server"):  # The client runs before its peer exists.
            cri.StartContainer(container_id=restored_ids[role])
        assert_counting_continues(cri, restored_ids, 3)
        script = "cat /note; test ! -e /etc/group"
        assert cri.exec_shell(restored_ids["server"], script) == "kept\n"
        cri.remove_pod(pod)


@pytest.mark.parametrize(
    ("arguments", "pid_mode"), [(["1", "reconnect"], api.CONTAINER), (["1"], api.POD)]
)
def test_restored_pod_can_be_checkpointed_again(shim, tmp_path, arguments, pid_mode):
    cri = shim.cri
    containers = build_counters(*arguments)
    linux = {"security_context": {"namespace_options": {"pid": pid_mode}}}
    pod, container_ids = start_counters(cri, containers, linux=linux)
    for generation in ("first", "second"):
        minimum_count = int(cri.read_logs(container_ids["client"]).split()[-1])
        checkpoint_pod(cri, pod, container_ids, tmp_path / generation)
        cri.remove_pod(pod)
        pod, container_ids = restore_pod(
            cri, tmp_path / generation, cri.build_pod_config(linux=linux), containers
        )
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(lambda name: cri.StartContainer(container_id=name), container_ids.values())
            )
        assert_counting_continues(cri, container_ids, minimum_count)
    visible_count = cri.exec_shell(container_ids["client"], "pgrep counter").count("\n")
    assert visible_count == (2 if pid_mode == api.POD else 1)


def test_restore_applies_new_resources_and_closes_external_connections(shim, tmp_path):
    cri = shim.cri
    containers = {"main": {"command": "nc -l -p 80 -e cat; echo closed; sleep 999"}}
    pod = cri.run_default_pod()
    container_ids = start_containers(cri, pod, containers)
    wait_until(lambda: "LISTEN" in cri.exec_shell(container_ids["main"], "netstat -ltn"))
    with socket.create_connection((cri.get_pod_ip(pod), 80), node.DEFAULT_TIMEOUT) as connection:
        connection.sendall(b"1")
        assert connection.recv(1) == b"1"
        checkpoint_pod(cri, pod, container_ids, tmp_path / "checkpoint")
        connection.sendall(b"2")
        assert connection.recv(1) == b"2"
    resources = {"memory_limit_in_bytes": 100 << 20, "oom_score_adj": 777}
    containers["main"]["linux"] = {"resources": resources}
    _, restored_ids = restore_pod(cri, tmp_path / "checkpoint", cri.build_pod_config(), containers)
    restored_id = restored_ids["main"]
    cri.StartContainer(container_id=restored_id)
    cri.wait_for_log(restored_id, "closed")
    files = "/sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes"
    output = cri.exec_shell(restored_id, f"cat {files} /proc/1/oom_score_adj; true")
    assert output.split() == [str(100 << 20), "777"]
    limit_name = "memory.max" if node.is_cgroup_v2() else "memory.limit_in_bytes"
    (limit_file,) = Path("/sys/fs/cgroup").glob(f"**/*{restored_id}*/{limit_name}")
    assert int(limit_file.read_text()) == 100 << 20
    assert limit_file.with_name("cgroup.procs").read_text()
    assert cri.ContainerStats(container_id=restored_id).stats.memory.working_set_bytes.value
    cri.StopContainer(container_id=restored_id, timeout=0)
    assert cri.get_container_status(restored_id).exit_code == 137


@pytest.mark.parametrize("interruption", ["cancellation", "daemon death"])
def test_pod_survives_an_interruption_while_criu_dumps(shim, tmp_path, interruption):
    cri = shim.cri
    pod, container_ids = start_counters(cri, build_counters("200"))
    output_path = tmp_path / "checkpoint"
    output_path.mkdir()
    request = api.CheckpointPodRequest(
        pod_sandbox_id=pod.id, container_ids=container_ids.values(), output_path=str(output_path)
    )
    stub = cri.channel.unary_unary("/runtime.v1.RuntimeService/CheckpointPod")
    call = stub.future(request.SerializeToString(), timeout=600)
    wait_until(lambda: call.done() or list(output_path.rglob("pages-*")), max_interval=0.002)
    if interruption == "cancellation":
        call.cancel()
    else:
        shim.kill()
        assert call.code() == grpc.StatusCode.UNAVAILABLE
        shim.start()
    wait_until(lambda: not os.listdir(output_path), "the partial checkpoint's removal")
    wait_until(lambda: not is_criu_running(), "CRIU's exit")
    assert_counting_continues(cri, container_ids, 1)
    checkpoint_pod(cri, pod, container_ids, output_path)
    assert_counting_continues(cri, container_ids, 1)


@pytest.mark.parametrize(
    "variant",
    ["tty", "stdin", "volumes", "root-mode", "new-fields", "exec", "start-namespace"],
)
def test_container_continues_with_each_setting(shim, tmp_path, variant):
    cri = shim.cri
    script = "i=0; while sleep 0.1; do i=$((i+1)); echo $i >/dev/stdout; done"
    ulimit = {"name": "nofile", "soft": {"value": 500}, "hard": {"value": 600}}
    (volume := tmp_path / "volume").mkdir()
    (hosts := tmp_path / "hosts").touch()
    mounts = [
        {"container_path": "/data", "host_path": str(volume), "mount_options": ["noexec"]},
        {"container_path": "/etc/hosts", "host_path": str(hosts)},
        {"container_path": "/image", "image": {"image": cri.image}, "readonly": True},
    ]
    new_security = {
        "ulimits": [ulimit],
        "namespace_options": {"cgroupns_options": {"mode": api.CONTAINER}},
    }
    changes = {
        "tty": {"tty": True, "stdin": True},
        "stdin": {"stdin": True},
        "volumes": {"mounts": mounts, "linux": {"security_context": {"readonly_rootfs": True}}},
        "root-mode": {"command": f"chmod 1777 /; {script}"},
        "new-fields": {"linux": {"security_context": new_security}},
        "start-namespace": {"mounts": mounts},
    }.get(variant, {})
    pod_changes = {"pod_network": api.POD_NETWORK_ISOLATED} if variant == "new-fields" else {}
    if variant == "start-namespace":
        other_pod = cri.run_host_network_pod()
        for _ in range(MIN_CONTAINER_COUNT):
            cri.start_container(other_pod)
    containers = {"client": {"command": script} | changes}
    pod = cri.run_default_pod(**pod_changes)
    original_ids = start_containers(cri, pod, containers)
    wait_for_new_lines(cri, original_ids["client"], 3)
    with ThreadPoolExecutor() as pool:
        if variant == "exec":
            exec_script = "touch /started; until [ -e /done ]; do sleep 0.1; done"
            call = pool.submit(cri.exec_shell, original_ids["client"], exec_script)
            cri.exec_shell(original_ids["client"], "until [ -e /started ]; do sleep 0.1; done")
        try:
            checkpoint_pod(cri, pod, original_ids, tmp_path / "checkpoint")
        finally:
            if variant == "exec":
                cri.exec_shell(original_ids["client"], "touch /done")
                call.result()
    cri.remove_pod(pod)
    pod_config = cri.build_pod_config(hostname="restored", **pod_changes)
    pod, restored_ids = restore_pod(cri, tmp_path / "checkpoint", pod_config, containers)
    cri.StartContainer(container_id=restored_ids["client"])
    assert_counting_continues(cri, restored_ids, 3)
    assert cri.exec_shell(restored_ids["client"], "hostname") == "restored\n"
    added_id = cri.start_container(pod)
    script = "hostname; readlink /proc/1/ns/uts; readlink /proc/1/ns/ipc"
    assert cri.exec_shell(added_id, script) == cri.exec_shell(restored_ids["client"], script)
