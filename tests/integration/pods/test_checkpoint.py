"""Checkpointing and restoring containers."""

import json
import shutil
import stat
import sys
import tarfile

import pytest
from grpc import StatusCode

from testing import checkpoints, node
from testing.assertions import assert_rpc_error
from testing.images import Symlink, build_layer
from testing.node import wait_until
from tests.integration.pods.criu_runtime import require_criu_runtime

COUNTER_SCRIPT = (
    "echo kept >/note; rm /etc/group; i=0; while :; do i=$((i+1)); echo $i; sleep 0.2; done"
)


def build_metadata(image):
    names = {"id": "", "name": "", "runtime": "runc", "rootfsImageName": ""}
    times = dict.fromkeys(["createdTime", "checkpointedTime"], "2026-01-01T00:00:00Z")
    return json.dumps(names | times | {"rootfsImageRef": image, "command": ["sleep", "999"]})


def test_failed_checkpoint_leaves_the_container_running(shared_daemon, tmp_path):
    cri = shared_daemon.cri
    # CRIU fails on an established TCP connection.
    container = cri.start_container(
        cri.run_default_pod(), "nc -l -p 80 -e sleep 999 & sleep 0.5; nc 127.0.0.1 80 -e sleep 999"
    )
    wait_until(lambda: "ESTABLISHED" in cri.exec_shell(container, "netstat -tn"))
    for location in ("relative.tar", tmp_path / "missing/c.tar", tmp_path):
        with assert_rpc_error(StatusCode.INVALID_ARGUMENT, "location"):
            cri.CheckpointContainer(container_id=container, location=str(location))
    with assert_rpc_error(
        StatusCode.UNKNOWN if shutil.which("criu") else StatusCode.FAILED_PRECONDITION
    ):
        cri.CheckpointContainer(container_id=container, location=str(tmp_path / "c.tar"))
    assert not list(tmp_path.iterdir())
    assert cri.exec_shell(container, "echo alive") == "alive\n"


def test_restore_is_disabled_by_default(cri, tmp_path):
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, "restore_checkpoints"):
        cri.create_container(cri.run_default_pod(), image=str(tmp_path / "c.tar"))
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, "restore_checkpoints"):
        checkpoints.restore_pod(cri, tmp_path, cri.build_pod_config(), {"main": {}})


def test_archive_with_a_symlink_to_the_host_is_rejected(daemon, tmp_path):
    shim = daemon(toml="pods.restore_checkpoints = true")
    pod = shim.cri.run_default_pod()
    archive = tmp_path / "c.tar"
    host_symlink = Symlink(str(tmp_path))
    metadata = build_metadata(shim.cri.image)
    valid_members = {
        "config.dump": metadata,
        "checkpoint": None,
        "rootfs-diff.tar": build_layer({"a": "b"}),
    }
    for expected_text, members in [
        ("lacks", {"config.dump": metadata, "checkpoint": None, "upper": host_symlink}),
        ("lacks", valid_members | {"checkpoint": host_symlink}),
        ("'volumes'", valid_members | {"volumes": host_symlink}),
        ("'volumes.tar'", valid_members | {"volumes.tar": host_symlink}),
        ("rootfs-diff.tar", valid_members | {"rootfs-diff.tar": "x" * 2000}),
        ("not a directory", valid_members | {"volumes.tar": build_layer({"0": host_symlink})}),
    ]:
        archive.write_bytes(build_layer(members))
        with assert_rpc_error(StatusCode.INVALID_ARGUMENT, expected_text):
            shim.cri.create_container(pod, image=str(archive))
        assert not list((shim.root / "containers").iterdir())
    archive.write_bytes(build_layer(valid_members))
    container = shim.cri.create_container(pod, image=str(archive))
    assert (shim.root / "containers" / container / "rootfs/a").read_text() == "b"


def test_criu_images_are_deleted_once_the_container_has_started(daemon, tmp_path):
    # This runtime replaces `restore` with `run`, so that the test needs no CRIU.
    (runtime := tmp_path / "runtime").write_text(f"""#!{sys.executable} -IS
import os, sys
arguments = sys.argv[1:]
if "restore" in arguments:
    arguments[arguments.index("restore")] = "run"
    del arguments[arguments.index("--image-path") : arguments.index("--bundle")]
os.execv("{node.require_executable("runc")}", ["runc", *arguments])
""")
    runtime.chmod(0o755)
    shim = daemon(runtime=str(runtime), toml="pods.restore_checkpoints = true")
    members = {
        "checkpoint": None,
        "checkpoint/pages-1.img": "memory",
        "rootfs-diff.tar": build_layer({}),
    }
    (archive := tmp_path / "c.tar").write_bytes(
        build_layer(members | {"config.dump": build_metadata(shim.cri.image)})
    )
    container = shim.cri.create_container(shim.cri.run_default_pod(), image=str(archive))
    (pages,) = (shim.root / "containers" / container).glob("*/checkpoint/pages-1.img")
    shim.cri.StartContainer(container_id=container)
    wait_until(lambda: not pages.exists(), "the images to be deleted")
    assert shim.cri.exec_shell(container, "echo alive") == "alive\n"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_restored_process_continues_from_the_checkpoint(daemon, tmp_path):
    """On cgroup v2, run this in conformance/guest."""
    guest_runc = node.TOOLS_DIRECTORY / "guest/usr/sbin/runc"
    runtime = str(guest_runc) if node.is_cgroup_v2() else require_criu_runtime()
    cri = daemon(runtime=runtime, toml="pods.restore_checkpoints = true").cri
    original = cri.start_container(cri.run_default_pod(), COUNTER_SCRIPT)
    archive = tmp_path / "counter.tar"
    cri.wait_for_log(original, "\n3\n")
    cri.CheckpointContainer(container_id=original, location=str(archive), deadline=600)
    checkpoint_line_count = len(cri.read_log_lines(original))
    wait_until(
        lambda: len(cri.read_log_lines(original)) > checkpoint_line_count,
        "the original container to continue",
    )

    assert stat.S_IMODE(archive.stat().st_mode) == 0o600
    with tarfile.open(archive) as tar:
        assert {"spec.dump", "rootfs-diff.tar", "checkpoint/pstree.img"} <= set(tar.getnames())
        assert json.load(tar.extractfile("config.dump"))["id"] == original

    restored = cri.start_container(cri.run_default_pod(hostname="restored"), image=str(archive))
    assert cri.exec_shell(restored, "hostname") == "restored\n"
    wait_until(lambda: len(cri.read_log_lines(restored)) > 2, "the restored container to continue")
    first, second = map(int, cri.read_logs(restored).split()[:2])
    assert 3 < first <= checkpoint_line_count + 1
    assert second == first + 1
    assert cri.exec_shell(restored, "cat /note; test ! -e /etc/group") == "kept\n"
    cri.StopContainer(container_id=restored, timeout=0)
    assert cri.get_container_status(restored).exit_code == 137
