"""Devices, hooks and limits in real containers, under each OCI runtime."""

import json
import os
import resource
import time
from pathlib import Path

import grpc
import pytest

from conformance.differential.scenarios import USER_NAMESPACE
from testing import node as test_node
from testing.assertions import assert_rpc_error

MIB = 1 << 20
READ_BPS = 2 * MIB
for_each_runtime = pytest.mark.parametrize("runtime", ["runc", "crun"])


@pytest.fixture
def disk(node, tmp_path):
    (tmp_path / "disk").write_bytes(b"label".ljust(8 * MIB, b"\0"))
    device = test_node.run_command("losetup", "--find", "--show", tmp_path / "disk").strip()
    yield device
    test_node.run_command("losetup", "--detach", device)


@for_each_runtime
def test_cdi_edits_and_hooks_take_effect(daemon, runtime, disk, tmp_path):
    def write_json(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))

    def build_recording_hook(name):
        return {"path": "/bin/sh", "args": ["sh", "-c", f"cat >{tmp_path}/{name}"]}

    (tmp_path / "driver").write_text("driver\n")
    library = {"hostPath": str(tmp_path / "driver"), "containerPath": "/opt/driver"}
    edits = {
        "env": ["DISK=0"],
        "additionalGids": [44],
        "deviceNodes": [{"path": "/dev/accel0", "hostPath": disk, "permissions": "r"}],
        "mounts": [library | {"options": ["ro", "bind"]}],
        "hooks": [build_recording_hook("cdi-ran") | {"hookName": "createRuntime"}],
    }
    toml = f'[containers]\ncdi_dirs = ["{tmp_path}/cdi"]\nhooks_dirs = ["{tmp_path}/hooks"]'
    running = daemon(runtime=runtime, toml=toml)
    cri = running.cri
    devices = [{"name": "0", "containerEdits": edits}]
    write_json(
        "cdi/a.json", {"cdiVersion": "0.7.0", "kind": "example.com/disk", "devices": devices}
    )
    write_json("hooks/broken.json", {"version": "unknown"})
    for stage in ("prestart", "poststop"):
        file = {"version": "1.0.0", "hook": build_recording_hook(stage), "when": {"always": True}}
        write_json(f"hooks/{stage}.json", file | {"stages": [stage]})

    pod = cri.run_default_pod()
    user = {"security_context": {"run_as_user": {"value": 1000}}}
    container = cri.start_container(pod, CDI_devices=[{"name": "example.com/disk=0"}], linux=user)
    output = cri.exec_shell(
        container, "head -c5 /dev/accel0; echo; cat /opt/driver; echo $DISK; id -G"
    )
    assert output.split() == ["label", "driver", "0", "0", "44"]
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, expected_text="example.com/disk=1"):
        cri.create_container(pod, CDI_devices=[{"name": "example.com/disk=1"}])
    cri.remove_pod(pod)
    for name in ("cdi-ran", "prestart", "poststop"):
        file = tmp_path / name
        state = test_node.wait_until(lambda file=file: file.exists() and file.read_text(), name)
        assert json.loads(state)["id"] == container
    assert running.log.count("hooks/broken.json") == 1


def test_cdi_mounts_keep_their_owner_in_a_user_namespace(daemon):
    directory = test_node.create_temporary_directory("cdi")
    directory.chmod(0o755)
    (driver := directory / "driver").write_text("driver\n")
    driver.chmod(0o600)
    mounts = [
        {"hostPath": str(driver), "containerPath": f"/opt/{option}", "options": ["ro", option]}
        for option in ("bind", "rbind")
    ]
    devices = [{"name": "0", "containerEdits": {"mounts": mounts}}]
    cdi_spec = {"cdiVersion": "0.7.0", "kind": "example.com/driver", "devices": devices}
    (directory / "a.json").write_text(json.dumps(cdi_spec))
    cri = daemon(runtime="runc", toml=f'containers.cdi_dirs = ["{directory}"]').cri
    output = cri.run_and_get_output(
        cri.run_default_pod(**USER_NAMESPACE),
        "stat -c %u:%g /opt/bind /opt/rbind; cat /opt/bind",
        CDI_devices=[{"name": "example.com/driver=0"}],
    )
    assert output.split() == ["0:0", "0:0", "driver"]


@for_each_runtime
def test_block_io_class_throttles(daemon, runtime, disk):
    toml = f"""[containers.blockio_classes.slow]
        throttles = [{{ devices = ["{disk}"], read_bps = {READ_BPS} }}]"""
    cri = daemon(runtime=runtime, toml=toml).cri
    pod = cri.run_default_pod(annotations={"blockio.resources.beta.kubernetes.io/pod": "slow"})
    container = cri.start_container(pod, devices=[{"host_path": disk, "permissions": "r"}])
    file = "io.max" if test_node.is_cgroup_v2() else "blkio/blkio.throttle.read_bps_device"
    assert str(READ_BPS) in cri.exec_shell(container, f"cat /sys/fs/cgroup/{file}")
    start_time = time.monotonic()
    cri.exec_shell(
        container, f"dd if={disk} of=/dev/null iflag=direct bs=64k count={READ_BPS // 65536}"
    )
    assert time.monotonic() - start_time > 0.7  # one second of quota; load can only increase it


def test_open_files_limit_is_not_inherited_from_the_daemon(daemon):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    running = daemon(start=False, toml="[containers]\nopen_files = 3000\nmax_open_files = 4000")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        cri = running.start().cri
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    cri.pull_image()
    container = cri.start_container(cri.run_default_pod())
    limits = cri.exec_shell(container, "grep -h 'open files' /proc/1/limits /proc/self/limits")
    assert [line.split()[3:5] for line in limits.splitlines()] == [["3000", "4000"]] * 2


def test_variable_that_is_not_utf8_does_not_stop_the_container(cri):
    envs = [{"key": "BINARY", "value": b"a\xffb\xe2\x82c"}]
    assert (
        cri.run_and_get_output(cri.run_default_pod(), 'echo "$BINARY"', envs=envs)
        == "a\ufffdb\ufffd\ufffdc\n"
    )


@for_each_runtime
def test_recursive_read_only_support_matches_the_handler_features(daemon, runtime, tmp_path):
    cri = daemon(runtime=runtime).cri
    pod = cri.run_default_pod()
    features = cri.Status().runtime_handlers[0].features
    mount = {"host_path": str(tmp_path), "container_path": "/mnt", "readonly": True}
    mounts = [mount | {"recursive_read_only": True}]
    if features.recursive_read_only_mounts:
        assert cri.run_and_get_output(pod, "echo ran", mounts=mounts) == "ran\n"
    else:
        with assert_rpc_error(
            grpc.StatusCode.FAILED_PRECONDITION, expected_text="recursive read-only"
        ):
            cri.create_container(pod, mounts=mounts)


@pytest.mark.needs("runsc")
def test_security_context_applies_under_gvisor(daemon):
    cri = daemon(runtime="runsc").cri
    pod = cri.run_default_pod(linux={"security_context": {"privileged": True}})

    def read_effective_capabilities(**context):
        line = cri.run_and_get_output(
            pod, "grep CapEff /proc/self/status", linux={"security_context": context}
        )
        return int(line.split()[1], 16)

    assert read_effective_capabilities(privileged=True) & 1 << 21  # CAP_SYS_ADMIN
    assert (
        read_effective_capabilities(run_as_user={"value": 1000}, masked_paths=["/proc/kcore"]) == 0
    )
    with assert_rpc_error(grpc.StatusCode.FAILED_PRECONDITION, expected_text="/etc"):
        read_effective_capabilities(masked_paths=["/etc"])


@pytest.mark.skipif(
    test_node.is_cgroup_v2(), reason="only cgroup v1 rejects a quota above the parent's"
)
def test_resize_is_rolled_back_when_the_kernel_rejects_a_limit(cri):
    pod = cri.run_default_pod()
    container = cri.start_container(pod, linux={"resources": {"cpu_quota": 20_000}})
    parent = Path("/sys/fs/cgroup/cpu" + pod.config["linux"]["cgroup_parent"])
    (parent / "cpu.cfs_quota_us").write_text("50000")
    script = "cd /sys/fs/cgroup; cat cpu/cpu.shares cpu/cpu.cfs_*_us memory/memory.*limit_in_bytes"
    before = cri.exec_shell(container, script), cri.get_container_status(container).resources
    change = {"cpu_shares": 9, "cpu_quota": 90_000, "memory_limit_in_bytes": 512 * MIB}
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, expected_text="cpu_quota"):
        cri.UpdateContainerResources(container_id=container, linux=change)
    assert (
        cri.exec_shell(container, script),
        cri.get_container_status(container).resources,
    ) == before


@for_each_runtime
def test_resize_persists_across_daemon_restart_and_systemd_reload(daemon, runtime):
    running = daemon(runtime=runtime)
    cri = running.cri
    cpu = str(max(os.sched_getaffinity(0)))
    container = cri.start_container(
        cri.run_default_pod(), linux={"resources": {"cpu_quota": 20_000}}
    )
    change = {"memory_limit_in_bytes": 512 * MIB, "cpu_quota": 30_000, "cpuset_cpus": cpu}
    cri.UpdateContainerResources(container_id=container, linux=change)
    running.kill()
    running.start()
    if test_node.get_cgroup_driver() == "systemd":
        test_node.run_command("systemctl", "daemon-reload")

    reported = cri.get_container_status(container).resources.linux
    assert {field: getattr(reported, field) for field in change} == change
    expected = {"memory.limit_in_bytes": str(512 * MIB), "cpu.cfs_quota_us": "30000"}
    if test_node.is_cgroup_v2():
        expected = {"memory.max": str(512 * MIB), "cpu.max": "30000 100000"}
    for name, value in (expected | {"cpuset.cpus": cpu}).items():
        paths = [path for path in Path("/sys/fs/cgroup").rglob(name) if container in str(path)]
        assert {path.read_text().strip() for path in paths} == {value}, name
