"""`cri-shim doctor`."""

import json
import os
import socket

import pytest

from cri_shim.config.settings import Config
from testing import node


@pytest.fixture
def get_failure(run_cli):
    """A function that returns the cause and fix of doctor's only failure for a daemon's flags."""

    def run_doctor(daemon):
        report = json.loads(run_cli("doctor", "--json", flags_from=daemon, expected_status=1))
        (failed,) = (check for check in report["checks"] if check["status"] == "failed")
        assert report["ok"] is False
        return failed["message"], failed["remedy"]

    return run_doctor


def test_demo_pod_runs_with_or_without_daemon(run_cli, daemon):
    instance = daemon(start=False)
    assert "ok       pod" in run_cli("doctor", "--pod", flags_from=instance)
    assert not instance.list_helper_processes()
    instance.start()
    # It reads the other flags from the daemon.
    report = json.loads(run_cli("doctor", "--json", "--pod", "--socket", instance.socket))
    messages = {check["name"]: check["message"] for check in report["checks"]}
    assert "10.87." in messages["pod"]
    assert str(instance.root) in messages["overlayfs"]
    assert not instance.cri.ListPodSandbox().items
    assert not instance.cri.ListImages().images


def test_missing_runtime_fails(get_failure, daemon):
    cause, suggested_fix = get_failure(daemon(start=False, runtime="no-such-runtime"))
    assert "'no-such-runtime' is not installed" in cause
    assert "apt install runc" in suggested_fix


def test_executable_that_is_not_oci_runtime_fails(get_failure, daemon):
    cause, suggested_fix = get_failure(daemon(start=False, runtime="true"))
    assert "true is not an OCI runtime" in cause
    assert "`runtime`" in suggested_fix


def test_unknown_runtime_warns(run_cli, daemon, tmp_path):
    script = (
        f'[ "$1" = --version ] && echo other 1.0 || exec {node.require_executable("runc")} "$@"'
    )
    (runtime := tmp_path / "other").write_text(f"#!/bin/sh\n{script}")
    runtime.chmod(0o755)
    output = run_cli("doctor", flags_from=daemon(start=False, runtime=str(runtime)))
    assert f"other 1.0 at {runtime} is not runc, crun or gVisor" in output


def test_missing_cni_configuration_fails(get_failure, daemon):
    instance = daemon(start=False, network="cni")
    (instance.cni_conf_dir / "10-bridge.conflist").unlink()
    cause, suggested_fix = get_failure(instance)
    assert cause == f"no CNI configuration in {instance.cni_conf_dir}"
    assert "--network bridge" in suggested_fix


def test_bridge_awaiting_pod_cidr_only_warns(run_cli, daemon):
    instance = daemon(pull=False, toml="bridge.ranges = []")
    assert "to fix: start kubelet" in run_cli("doctor", flags_from=instance)


def test_missing_cni_plugin_fails(get_failure, daemon):
    instance = daemon(start=False, network="cni")
    (instance.cni_conf_dir / "00.conf").write_text('{"name": "n", "type": "absent"}')
    cause, suggested_fix = get_failure(instance)
    assert "CNI plugin absent is not installed" in cause
    assert "--cni-bin-dir" in suggested_fix


def test_non_root_user_fails(run_cli, as_nobody):
    output = run_cli("doctor", wrapper=as_nobody, expected_status=1)
    assert "not root, but user 65534" in output
    assert "to fix: use sudo" in output


def test_socket_in_use_fails(get_failure, daemon):
    instance = daemon(start=False)
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(instance.socket))
        other.listen()
        cause, suggested_fix = get_failure(instance)
    assert f"{instance.socket} is in use" in cause
    assert "another --socket" in suggested_fix


@pytest.mark.parametrize("shared", ["socket", "root"])
def test_path_locked_by_another_daemon_fails(get_failure, daemon, shared_daemon, shared):
    path = getattr(shared_daemon, shared)
    cause, suggested_fix = get_failure(daemon(start=False, flags=[f"--{shared}", path]))
    assert f"{path} is in use" in cause
    assert f"another --{shared}" in suggested_fix


def test_root_directory_on_overlayfs_fails(get_failure, daemon, tmp_path):
    for name in ("lower", "upper", "work", "merged"):
        (tmp_path / name).mkdir()
    options = ",".join(f"{name}dir={tmp_path / name}" for name in ("lower", "upper", "work"))
    node.run_command("mount", "-t", "overlay", "-o", options, "overlay", tmp_path / "merged")
    try:
        instance = daemon(start=False, flags=["--root", tmp_path / "merged/root"])
        cause, suggested_fix = get_failure(instance)
        assert not os.listdir(tmp_path / "merged")
        ready = instance.start().cri.Status().status.conditions[0]
        instance.stop()
    finally:
        node.run_command("umount", "--lazy", tmp_path / "merged")
    assert f"overlayfs cannot use the root directory {tmp_path}/merged/root" in cause
    assert "ext4" in suggested_fix
    assert (ready.type, ready.status, ready.reason) == ("RuntimeReady", False, "RootFolderUnusable")
    assert "ext4" in ready.message
    assert ready.message in instance.log


def test_misspelled_key_fails(get_failure, daemon):
    instance = daemon(start=False, toml="[pull]\nmax_layer = 2")
    cause, _ = get_failure(instance)
    assert cause == f"{instance.config}: unknown key `pull.max_layer`; did you mean `max_layers`?"


@pytest.mark.parametrize(
    ("key", "value"), [("metrics.address", '"127.0.0.1:%d"'), ("streaming.port", "%d")]
)
def test_port_in_use_fails(get_failure, daemon, key, value):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        cause, suggested_fix = get_failure(daemon(start=False, toml=f"{key} = {value % port}"))
    assert cause == f"cannot listen on port {port} of 127.0.0.1: Address already in use"
    assert key in suggested_fix


def test_port_held_by_daemon_passes(run_cli, daemon):
    instance = daemon(pull=False, toml=f'metrics.address = "127.0.0.1:{node.find_free_port()}"')
    assert "No check failed" in run_cli("doctor", flags_from=instance)


def test_tracing_without_extra_fails(run_cli, daemon, tmp_path):
    instance = daemon(start=False, toml='tracing.endpoint = "http://127.0.0.1:4317"')
    assert "No check failed" in run_cli("doctor", flags_from=instance)
    (tmp_path / "opentelemetry.py").write_text("raise ImportError('it is absent')")
    output = run_cli(
        "doctor", flags_from=instance, expected_status=1, env={"PYTHONPATH": str(tmp_path)}
    )
    assert "to fix: install cri-shim with its extra, [tracing]" in output


def test_pull_cgroup_for_other_driver_fails(get_failure, daemon):
    flags = ["--cgroup-driver", "cgroupfs"]
    cause, suggested_fix = get_failure(
        daemon(start=False, toml='pull.cgroup = "pulls.slice"', flags=flags)
    )
    assert "'pulls.slice' is not a plain path" in cause
    assert "`pull.cgroup`" in suggested_fix


def test_changed_network_without_restart_warns(run_cli, daemon):
    instance = daemon(pull=False, network="cni")
    output = run_cli("doctor", "--socket", instance.socket, "--network", "bridge")
    assert "still runs with the network cni, not bridge" in output
    assert "to fix: restart the daemon" in output


def test_invalid_auxiliary_files_fail(run_cli, daemon, tmp_path):
    toml = f'containers.cdi_dirs = ["{tmp_path}"]\n[[admission.plugins]]\ncommand = ["/absent"]'
    instance = daemon(start=False, toml=toml)
    (tmp_path / "gpu.json").write_text("{")
    (instance.hosts_dir / "_default/hosts.toml").write_text("server = 3")
    failed = [
        line
        for line in run_cli("doctor", flags_from=instance, expected_status=1).split("\n")
        if "failed " in line
    ]
    for name, line in zip(["hosts.toml", "/absent", "gpu.json"], failed, strict=True):
        assert name in line


def test_every_hosts_directory_is_checked(run_cli, daemon, tmp_path):
    (tmp_path / "quay.io").mkdir()
    (tmp_path / "quay.io/hosts.toml").write_text("skip_verfy = true")
    instance = daemon(start=False, flags=["--hosts-dir", f"{tmp_path}/absent:{tmp_path}"])
    output = run_cli("doctor", flags_from=instance)
    assert f"hosts_dir {tmp_path}/absent is not a directory" in output
    assert f"{tmp_path}/quay.io/hosts.toml has unknown keys: skip_verfy" in output


def test_missing_default_hosts_directory_is_not_reported(run_cli, daemon):
    hosts_dir = f"{Config().hosts_dir}:/etc/containerd/certs.d:/etc/docker/certs.d"
    instance = daemon(start=False, flags=["--hosts-dir", hosts_dir])
    assert "hosts_dir" not in run_cli("doctor", flags_from=instance)
