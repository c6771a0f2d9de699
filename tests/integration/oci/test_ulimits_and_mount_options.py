"""Ulimits, mount options and the status of image volumes, in real containers."""

import resource
from pathlib import Path

import grpc
import pytest

from testing.assertions import assert_rpc_error

for_each_runtime = pytest.mark.parametrize("runtime", ["runc", "crun"])


def build_ulimits(**limits):
    """Return a container's `linux` field for `limits`, which are (soft, hard) by name."""
    ulimits = [
        {"name": name, "soft": {"value": soft}, "hard": {"value": hard}}
        for name, (soft, hard) in limits.items()
    ]
    return {"security_context": {"ulimits": ulimits}}


def parse_limits(text):
    """Return [soft, hard] by row title, from the `text` of /proc/PID/limits."""
    return {line[4:26].strip(): line[26:].split()[:2] for line in text.splitlines()[1:]}


@for_each_runtime
def test_ulimits_override_node_defaults_in_container_and_exec(daemon, runtime):
    toml = "[containers.ulimits]\nmemlock = 65536\ncore = {soft = 7, hard = -1}\nmsgqueue = 1"
    running = daemon(runtime=runtime, toml=toml)
    cri = running.cri
    assert cri.Status().features.container_ulimits
    linux = build_ulimits(nofile=(500, 600), msgqueue=(0, 4096), locks=(9, -1), cpu=(-1, -1))
    container = cri.start_container(cri.run_default_pod(), linux=linux)
    running.kill()
    running.start()
    expected = {
        "open files": ["500", "600"],
        "msgqueue size": ["0", "4096"],
        "file locks": ["9", "unlimited"],
        "cpu time": ["unlimited", "unlimited"],
        "locked memory": ["65536", "65536"],
        "core file size": ["7", "unlimited"],
    }
    for process in ("1", "self"):
        limits = parse_limits(cri.exec_shell(container, f"cat /proc/{process}/limits"))
        assert {title: limits[title] for title in expected} == expected


@for_each_runtime
def test_unlimited_nofile_is_the_maximum_of_the_node(daemon, runtime):
    cri = daemon(runtime=runtime).cri
    output = cri.run_and_get_output(
        cri.run_default_pod(), "ulimit -Sn; ulimit -Hn", linux=build_ulimits(nofile=(-1, -1))
    )
    soft, hard = map(int, output.split())
    kernel_maximum = int(Path("/proc/sys/fs/nr_open").read_text())
    assert soft == hard
    assert hard in (kernel_maximum, resource.getrlimit(resource.RLIMIT_NOFILE)[1])


@for_each_runtime
def test_mount_options_restrict_host_and_image_volumes(daemon, runtime, tmp_path):
    cri = daemon(runtime=runtime).cri
    assert cri.Status().features.mount_options
    options = ["noexec", "nodev", "nosuid"]
    (tmp_path / "script").write_text("#!/bin/sh\n")
    (tmp_path / "script").chmod(0o755)
    mounts = [
        {"container_path": "/plain", "host_path": str(tmp_path)},
        {"container_path": "/host", "host_path": str(tmp_path), "mount_options": options},
        {"container_path": "/image", "image": {"image": cri.image}, "mount_options": options},
    ]
    container = cri.start_container(cri.run_default_pod(), mounts=mounts)
    entries = map(str.split, cri.exec_shell(container, "cat /proc/mounts").splitlines())
    options_by_path = {entry[1]: set(entry[3].split(",")) for entry in entries}
    assert options_by_path["/host"] >= {"rw", *options}
    assert options_by_path["/image"] >= {"ro", *options}
    script = "for f in /plain/script /host/script /image/bin/true; do $f; echo $?; done"
    assert cri.exec_shell(container, script).split() == ["0", "126", "126"]


@pytest.mark.needs("runsc")
def test_gvisor_applies_noexec_and_rejects_ulimits(daemon, tmp_path):
    cri = daemon(runtime="runsc").cri
    pod = cri.run_default_pod()
    (tmp_path / "script").write_text("#!/bin/sh\n")
    (tmp_path / "script").chmod(0o755)
    mounts = [{"container_path": "/host", "host_path": str(tmp_path), "mount_options": ["noexec"]}]
    output = cri.run_and_get_output(pod, "/host/script 2>/dev/null; echo $?", mounts=mounts)
    assert output == "126\n"
    assert not cri.Status().features.container_ulimits
    with assert_rpc_error(grpc.StatusCode.FAILED_PRECONDITION, "ulimits"):
        cri.create_container(pod, linux=build_ulimits(core=(0, 0)))


def test_status_has_the_digest_of_an_image_volume(cri, tmp_path):
    image_id = cri.pull_image()
    mounts = [
        {"container_path": "/image", "image": {"image": cri.image}},
        {"container_path": "/host", "host_path": str(tmp_path)},
    ]
    container = cri.create_container(cri.run_default_pod(), mounts=mounts)
    image_mount, host_mount = cri.get_container_status(container).mounts
    assert (image_mount.image.image, image_mount.image.image_ref) == (cri.image, image_id)
    assert not host_mount.HasField("image")


def test_rejected_requests_leave_nothing(shared_daemon, no_leaks, tmp_path):
    cri = shared_daemon.cri
    mount = {"container_path": "/mnt", "host_path": str(tmp_path / "new")}
    with no_leaks(shared_daemon):
        pod = cri.run_default_pod()
        with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, "mount_options has 'rw'"):
            cri.create_container(pod, mounts=[mount | {"mount_options": ["rw"]}])
        with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, "soft 2 exceeds hard 1"):
            cri.create_container(pod, mounts=[mount], linux=build_ulimits(core=(2, 1)))
        with assert_rpc_error(grpc.StatusCode.FAILED_PRECONDITION, "can grant at most"):
            cri.create_container(pod, mounts=[mount], linux=build_ulimits(nofile=(1, 2**40)))
        assert not cri.ListContainers(filter={"pod_sandbox_id": pod.id}).containers
        assert not (tmp_path / "new").exists()
        cri.remove_pod(pod)
