"""CheckpointPod and RestorePod, with a stub in place of CRIU's dump and restore."""

import json
import os
import shutil
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from testing import checkpoints, node
from testing.assertions import assert_rpc_error
from testing.checkpoints import checkpoint_pod, restore_pod, start_containers, wait_for_new_lines
from testing.images import Symlink, build_busybox_layer, build_layer
from testing.node import wait_until
from testing.runtimes import CriShim

TICK_SCRIPT = "while sleep 0.02; do echo; done"
CONTAINERS = {"first": {"command": TICK_SCRIPT}, "second": {"command": TICK_SCRIPT}}
# The plugin guards only the older RPCs, and denies a request while the file `deny` names its RPC.
PLUGIN_SCRIPT = """
request=$(cat)
if [ -e "$0/deny" ] && echo "$request" | grep -q "\\"rpc\\":\\"$(cat "$0/deny")\\""
then echo '{"allowed": false}'; else echo '{"allowed": true}'; fi
"""


@pytest.fixture(scope="module")
def shim(registry, _shared):
    _shared.close()
    directory = node.create_temporary_directory("stub")
    toml = f"""
        pods.restore_checkpoints = true
        admission.deny = ["privileged"]
        [[admission.plugins]]
        command = {json.dumps(["sh", "-c", PLUGIN_SCRIPT, str(directory)])}
        rpcs = ["RunPodSandbox", "CreateContainer", "CheckpointContainer"]
    """
    with CriShim(
        registry.address,
        runtime=str(checkpoints.create_stub_runtime(directory)),
        toml=toml,
        env={"PATH": f"{os.environ['PATH']}:{directory}"},
    ) as shim:
        shim.cri.pull_image()
        yield shim


@pytest.fixture
def cri(shim):
    yield shim.cri
    for name in ("on-dump", "deny"):
        Path(shim.runtime).with_name(name).unlink(missing_ok=True)
    shim.cri.remove_created_pods()


@pytest.fixture(scope="module")
def checkpoint_path(shim):
    """A checkpoint of CONTAINERS, whose pod is removed."""
    cri = shim.cri
    container_ids = start_containers(cri, pod := cri.run_default_pod(), CONTAINERS)
    script = "echo shared >/dev/shm/note; echo own >/note; rm /etc/group /etc/passwd"
    cri.exec_shell(container_ids["first"], script)
    path = node.create_temporary_directory("checkpoint")
    checkpoint_pod(cri, pod, container_ids, path)
    cri.remove_pod(pod)
    return path


def set_dump_script(shim, script):
    path = Path(shim.runtime).with_name("on-dump")
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)


def read_audit_records(shim, pod_config):
    records = map(json.loads, (shim.root / "audit.log").read_text().splitlines())
    return [record for record in records if record.get("pod") == pod_config["metadata"]["name"]]


def assert_node_is_empty(shim):
    assert not shim.cri.ListPodSandbox().items
    assert not shim.cri.ListContainers().containers
    for directory in (shim.root / "pods", shim.root / "containers", shim.state / "pods"):
        assert not os.listdir(directory)


def has_loopback_lock(pod):
    command = ["nsenter", f"--net=/run/netns/cri-{pod.id}", "nft", "list", "tables"]
    return "cri-shim-checkpoint" in node.run_command(*command)


def test_restore_creates_the_pod_with_its_files(shim, cri, checkpoint_path, tmp_path):
    assert stat.S_IMODE((checkpoint_path / "pod-checkpoint").stat().st_mode) == 0o700
    copy_path = shutil.copytree(checkpoint_path, tmp_path / "copy")
    pod, container_ids = restore_pod(cri, copy_path, cri.build_pod_config(), CONTAINERS)
    with assert_rpc_error(StatusCode.ALREADY_EXISTS):
        restore_pod(cri, copy_path, pod.config, CONTAINERS)
    shutil.rmtree(copy_path)
    assert container_ids.keys() == CONTAINERS.keys()
    for container_id in container_ids.values():
        assert cri.get_container_status(container_id).state == api.CONTAINER_CREATED
        assert has_loopback_lock(pod)
        cri.StartContainer(container_id=container_id)
    wait_until(lambda: not has_loopback_lock(pod), "the loopback lock's removal")
    script = "cat /dev/shm/note /note; ls /etc/group; true"
    assert cri.exec_shell(container_ids["first"], script) == "shared\nown\n"
    assert cri.exec_shell(container_ids["second"], script) == "shared\n/etc/group\n"
    records = read_audit_records(shim, pod.config)
    assert [(record["kind"], record.get("result")) for record in records[:2]] == [
        ("restore", None),
        ("restore", "completed"),
    ]


def test_all_containers_are_paused_during_each_dump(shim, cri, tmp_path):
    container_ids = start_containers(cri, pod := cri.run_default_pod(), CONTAINERS)
    (runtime_state,) = (shim.state / "runtimes").iterdir()
    set_dump_script(shim, f"crun --root {runtime_state} list >>{tmp_path}/states")
    checkpoint_pod(cri, pod, container_ids, tmp_path / "checkpoint")
    assert (tmp_path / "states").read_text().count("paused") == 4
    for container_id in container_ids.values():
        wait_for_new_lines(cri, container_id)
    end_record = read_audit_records(shim, pod.config)[-1]
    assert (end_record["kind"], end_record["result"]) == ("checkpoint", "completed")
    assert end_record["containers"] == list(CONTAINERS)


@pytest.mark.parametrize("interruption", ["failure", "deadline", "stop"])
def test_interrupted_checkpoint_resumes_all_and_leaves_no_file(shim, cri, tmp_path, interruption):
    container_ids = start_containers(cri, pod := cri.run_default_pod(), CONTAINERS)
    output_path = tmp_path / "checkpoint"
    output_path.mkdir()
    action = "exit 1" if interruption == "failure" else f"touch {tmp_path}/hung; sleep 999"
    set_dump_script(shim, f"if [[ -e {tmp_path}/dumped ]]; then {action}; fi; >{tmp_path}/dumped")
    expected_code = {
        "failure": StatusCode.UNKNOWN,
        "deadline": StatusCode.DEADLINE_EXCEEDED,
        "stop": StatusCode.FAILED_PRECONDITION,
    }[interruption]
    deadline = 2 if interruption == "deadline" else 120
    with ThreadPoolExecutor() as pool, assert_rpc_error(expected_code):
        call = pool.submit(checkpoint_pod, cri, pod, container_ids, output_path, deadline=deadline)
        if interruption == "stop":
            wait_until((tmp_path / "hung").exists)
            cri.StopContainer(container_id=container_ids.pop("first"), timeout=0)
        call.result()
    if interruption == "deadline":  # The client does not wait for the daemon.
        wait_until(lambda: not os.listdir(output_path))
    else:
        assert not os.listdir(output_path)
    for container_id in container_ids.values():
        wait_for_new_lines(cri, container_id)


def test_recovery_keeps_a_complete_checkpoint(shim, cri, tmp_path):
    container_ids = start_containers(cri, pod := cri.run_default_pod(), CONTAINERS)
    checkpoint_pod(cri, pod, container_ids, tmp_path)
    shim.kill()
    symlink = shim.root / "pods" / pod.id / "checkpoint-output"
    symlink.symlink_to(tmp_path / "pod-checkpoint")  # as after a power failure
    shim.start()
    wait_until(lambda: not symlink.is_symlink(), "the recovery")
    restore_pod(cri, tmp_path, cri.build_pod_config(), CONTAINERS)


def test_restore_keeps_the_mode_and_owner_of_the_root_directory(cri, tmp_path):
    container_ids = start_containers(cri, pod := cri.run_default_pod(), CONTAINERS)
    cri.exec_shell(container_ids["first"], "chmod 1777 /; chown 5:6 /")
    checkpoint_pod(cri, pod, container_ids, tmp_path)
    _, restored_ids = restore_pod(cri, tmp_path, cri.build_pod_config(), CONTAINERS)
    cri.StartContainer(container_id=restored_ids["first"])
    assert cri.exec_shell(restored_ids["first"], "stat -c '%a %u:%g' /") == "1777 5:6\n"


def test_invalid_checkpoint_requests_are_rejected(cri, tmp_path):
    pod = cri.run_default_pod()
    running_id = cri.start_container(pod)
    host_pod = cri.run_host_network_pod()
    host_container_id = cri.start_container(host_pod)
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    valid_fields = {
        "pod_sandbox_id": pod.id,
        "container_ids": [running_id],
        "output_path": str(tmp_path / "empty"),
    }
    host_fields = {"pod_sandbox_id": host_pod.id, "container_ids": [host_container_id]}
    invalid = StatusCode.INVALID_ARGUMENT
    for code, text, changes in [
        (invalid, "deadline", {"deadline": None}),
        (invalid, "options", {"options": {"tcp": "true"}}),
        (invalid, "absolute", {"output_path": "relative"}),
        (invalid, "No such file", {"output_path": str(tmp_path / "missing")}),
        (invalid, "Not a directory", {"output_path": str(tmp_path / "file")}),
        (invalid, "expected an empty directory", {"output_path": str(tmp_path)}),
        (invalid, "is empty", {"container_ids": []}),
        (invalid, "more than once", {"container_ids": [running_id, running_id[:20]]}),
        (invalid, "another pod", {"container_ids": [running_id, host_container_id]}),
        (StatusCode.NOT_FOUND, "container", {"container_ids": ["f" * 64]}),
        (StatusCode.NOT_FOUND, "pod sandbox", {"pod_sandbox_id": "f" * 64}),
        (StatusCode.FAILED_PRECONDITION, "running", {"container_ids": [cri.create_container(pod)]}),
        (StatusCode.FAILED_PRECONDITION, "node's network", host_fields),
    ]:
        with assert_rpc_error(code, text):
            cri.CheckpointPod(**valid_fields | changes)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "file"]


@pytest.mark.parametrize(
    ("first_script", "second_script", "expected_text"),
    [
        (
            "mkfifo /dev/shm/fifo; exec 3<>/dev/shm/fifo",
            "until [ -p /dev/shm/fifo ]; do sleep 0.02; done; exec 3<>/dev/shm/fifo",
            "share a pipe",
        ),
        (
            "exec 3>/dev/shm/file",
            "until [ -f /dev/shm/file ]; do sleep 0.02; done; exec 3</dev/shm/file; rm /dev/shm/*",
            "share a deleted file",
        ),
        (
            "ln -s /dev/shm/socket /dev/log; syslogd -n -O /dev/shm/log &",
            "ln -s /dev/shm/socket /dev/log; while sleep 0.02; do echo message; done | logger &"
            "until grep -qs message /dev/shm/log; do sleep 0.02; done",
            "unix socket connected to container 'first'",
        ),
        ("httpd -f -p $POD_IP:80 & until netstat -ltn | grep :80; do :; done", "", "bound to"),
        ("touch /dev/mqueue/queue", "", "POSIX message queue"),
        ("(sleep 999 &)", "", "reparented"),
    ],
    ids=["fifo", "deleted-file", "unix-socket", "pod-address", "message-queue", "orphan"],
)
def test_state_that_a_restore_would_break_is_rejected(
    shim, cri, tmp_path, first_script, second_script, expected_text
):
    pod = cri.run_default_pod(linux={"security_context": {"namespace_options": {"pid": api.POD}}})
    containers = {
        name: {"command": f"POD_IP={cri.get_pod_ip(pod)}\n{script}\necho ready; sleep 999; :"}
        for name, script in (("first", first_script), ("second", second_script))
    }
    container_ids = start_containers(cri, pod, containers)
    for container_id in container_ids.values():
        cri.wait_for_log(container_id, "ready")
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, expected_text):
        checkpoint_pod(cri, pod, container_ids, tmp_path)
    assert not os.listdir(tmp_path)


def test_invalid_restore_requests_leave_nothing(shim, cri, checkpoint_path, registry, tmp_path):
    other_image = registry.push_image("other", [build_busybox_layer(), build_layer({"a": "b"})])
    cri.pull_image(other_image)
    invalid = StatusCode.INVALID_ARGUMENT
    for code, text, path, containers, fields in [
        (invalid, "deadline", checkpoint_path, CONTAINERS, {"deadline": None}),
        (invalid, "options", checkpoint_path, CONTAINERS, {"options": {"lazy": "true"}}),
        (invalid, "absent", checkpoint_path, CONTAINERS, {"runtime_handler": "absent"}),
        (invalid, "absolute", Path("relative"), CONTAINERS, {}),
        (invalid, "manifest.json", tmp_path, CONTAINERS, {}),
        (StatusCode.NOT_FOUND, "missing", tmp_path / "missing", CONTAINERS, {}),
        (invalid, "is empty", checkpoint_path, {}, {}),
        (invalid, "expected the checkpoint's", checkpoint_path, {"first": {}}, {}),
    ]:
        with assert_rpc_error(code, text):
            restore_pod(cri, path, cri.build_pod_config(), containers, **fields)
    for text, changes in [
        ("command or args", {"command": "true"}),
        ("'TOKEN'", {"envs": [{"key": "TOKEN", "value": b"secret"}]}),
        ("run_as_user", {"linux": {"security_context": {"run_as_user": {"value": 5}}}}),
        ("'/data'", {"mounts": [{"container_path": "/data", "host_path": str(tmp_path)}]}),
        ("has the image", {"image": other_image}),
    ]:
        containers = CONTAINERS | {"second": CONTAINERS["second"] | changes}
        with assert_rpc_error(invalid, text):
            restore_pod(cri, checkpoint_path, cri.build_pod_config(), containers)
        assert_node_is_empty(shim)


def test_damaged_or_hostile_checkpoint_leaves_nothing(shim, cri, checkpoint_path, tmp_path):
    root = tmp_path / "copy/pod-checkpoint"
    (outside := tmp_path / "outside").mkdir()
    pages = "1/checkpoint/pages-1.img"

    def update_manifest(files=None, **changes):
        manifest = json.loads((root / "manifest.json").read_text())
        manifest["files"] |= files or {}
        (root / "manifest.json").write_text(json.dumps(manifest | changes))

    def write_listed_file(name, data):
        (root / name).write_bytes(data)
        update_manifest({name: {"size": len(data), "crc32": zlib.crc32(data)}})

    def replace_file(name, create_file):
        (root / name).unlink()
        create_file(root / name)

    def link_to_original(path):
        path.symlink_to(checkpoint_path / "pod-checkpoint" / pages)

    symlink_layer = build_layer({"link": Symlink(str(outside)), "link/file": "escaped"})
    for text, damage in [
        ("truncated", lambda: os.truncate(root / "manifest.json", 50)),
        ("version", lambda: update_manifest(version=2)),
        ("3 bytes; expected 7", lambda: os.truncate(root / pages, 3)),
        ("checksum", lambda: (root / pages).write_text("MEMORY\n")),
        ("No such file", (root / "shm.tar").unlink),
        ("symbolic links", lambda: replace_file(pages, link_to_original)),
        ("not a regular file", lambda: replace_file(pages, os.mkfifo)),
        ("not a checkpoint file", lambda: write_listed_file("../escaped", b"")),
        ("not a checkpoint file", lambda: write_listed_file("0/criu.conf", b"")),
        ("shm.tar", lambda: write_listed_file("shm.tar", symlink_layer)),
        ("rootfs-diff.tar", lambda: write_listed_file("1/rootfs-diff.tar", symlink_layer)),
        ("rootfs-diff.tar", lambda: write_listed_file("1/rootfs-diff.tar", b"x" * 2000)),
        ("spec.dump", lambda: write_listed_file("1/spec.dump", b"{}")),
    ]:
        shutil.copytree(checkpoint_path, root.parent)
        damage()
        with assert_rpc_error(StatusCode.INVALID_ARGUMENT, text):
            restore_pod(cri, root.parent, cri.build_pod_config(), CONTAINERS)
        assert_node_is_empty(shim)
        assert not os.listdir(outside)
        shutil.rmtree(root.parent)
    shutil.copytree(checkpoint_path, root.parent)
    update_manifest(runtime="runc")
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, "OCI runtime 'runc'"):
        restore_pod(cri, root.parent, cri.build_pod_config(), CONTAINERS)


def test_admission_judges_the_objects_of_both_calls(shim, cri, checkpoint_path, tmp_path):
    pod_config = cri.build_pod_config()
    privileged = {"linux": {"security_context": {"privileged": True}}}
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, "rule privileged"):
        restore_pod(cri, checkpoint_path, pod_config, CONTAINERS | {"second": privileged})
    deny_file = Path(shim.runtime).with_name("deny")
    for rpc in ("RunPodSandbox", "CreateContainer"):
        deny_file.write_text(rpc)
        with assert_rpc_error(StatusCode.PERMISSION_DENIED, rpc):
            restore_pod(cri, checkpoint_path, pod_config, CONTAINERS)
    assert_node_is_empty(shim)
    deny_file.write_text("CheckpointContainer")
    container_ids = start_containers(cri, pod := cri.run_pod(pod_config), CONTAINERS)
    with assert_rpc_error(StatusCode.PERMISSION_DENIED):
        checkpoint_pod(cri, pod, container_ids, tmp_path)
    denied_rpcs = [record["rpc"] for record in read_audit_records(shim, pod_config)]
    assert denied_rpcs == ["RestorePod"] * 3 + ["CheckpointPod"]
