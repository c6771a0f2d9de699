"""NRI across daemon restarts: synchronization, launched plugins, and a crash within a start."""

import json
import os
import socket
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from cri_shim.api import nri_pb2 as nri
from testing import node
from testing.assertions import assert_rpc_error
from testing.node import wait_until
from testing.runtimes import NRI_SOCKET

DAEMON_TOML = f"nri.request_timeout = {node.DEFAULT_TIMEOUT}\n"


@contextmanager
def restart_with_settings(daemon, toml):
    """Run the block with `toml` as the configuration of `daemon`."""
    daemon.toml = toml
    daemon.stop()
    daemon.start()
    try:
        yield
    finally:
        daemon.toml = DAEMON_TOML
        daemon.stop()
        daemon.start()


def test_a_crash_between_create_and_start_is_recovered(cri, connect_plugin, module_daemon):
    cgroup_name = "test.slice:adjusted:main" if cri.is_systemd_cgroup else "/adjusted-by-nri"
    linux = {"cgroups_path": cgroup_name, "resources": {"cpu": {"shares": {"value": 33}}}}
    plugin = connect_plugin(CreateContainer=lambda _: {"adjust": {"linux": linux}})
    pod = cri.run_default_pod()
    running = cri.start_container(pod)
    del plugin.handlers["CreateContainer"]
    interrupted = cri.create_container(pod, "echo ran")
    plugin.handlers["StartContainer"] = lambda _: module_daemon.kill()
    with assert_rpc_error(StatusCode.UNAVAILABLE):
        cri.StartContainer(container_id=interrupted)
    wait_until(lambda: not module_daemon.is_running)
    module_daemon.start()
    assert cri.get_container_status(interrupted).state == api.CONTAINER_CREATED
    assert cri.read_logs(interrupted) == ""
    cri.StartContainer(container_id=interrupted)  # without any plugin
    assert cri.wait_for_exit(interrupted).exit_code == 0
    assert cri.read_logs(interrupted) == "ran\n"
    (view,) = connect_plugin().wait_for_request("Synchronize").containers
    assert (view.id, view.state) == (running, nri.CONTAINER_RUNNING)
    assert (view.linux.cgroups_path, view.linux.resources.cpu.shares.value) == (cgroup_name, 33)
    assert "adjusted" in Path(f"/proc/{view.pid}/cgroup").read_text()
    assert cri.ContainerStats(container_id=running).stats.memory.usage_bytes.value


@pytest.mark.parametrize("has_started", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_recovery_asks_the_runtime_whether_start_ran(
    cri, connect_plugin, module_daemon, has_started
):
    def start_and_crash(request):
        if has_started:  # as if the daemon had died just after it ran `start`
            (state_directory,) = module_daemon.state.glob(f"runtimes/**/{container}")
            node.run_command("crun", "--root", state_directory.parent, "start", container)
        module_daemon.kill()

    plugin = connect_plugin(StartContainer=start_and_crash)
    container = cri.create_container(cri.run_default_pod())
    with assert_rpc_error(StatusCode.UNAVAILABLE):
        cri.StartContainer(container_id=container)
    wait_until(lambda: not module_daemon.is_running)
    module_daemon.start()
    expected = api.CONTAINER_RUNNING if has_started else api.CONTAINER_CREATED
    assert cri.get_container_status(container).state == expected
    cri.RemoveContainer(container_id=container)
    assert not Path(f"/proc/{plugin.wait_for_request('StartContainer').container.pid}").exists()


def test_launched_and_required_plugins(cri, module_daemon, get_nri_info, run_cli, tmp_path):
    for name, script in (
        ("05-broken", "exit 1"),
        ("20-launched", f"cd {node.REPOSITORY_ROOT}; exec {sys.executable} -m testing.nri_plugin"),
    ):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "launched.conf").write_text("the text")
    toml = f"""{DAEMON_TOML}
        nri.registration_timeout = {node.DEFAULT_TIMEOUT}
        nri.plugin_dir = "{tmp_path}"
        nri.plugin_config_dir = "{tmp_path}"
        nri.validator.required_plugins = ["launched"]
    """
    with restart_with_settings(module_daemon, toml):
        assert [plugin["name"] for plugin in get_nri_info()["plugins"]] == ["20-launched"]
        output = cri.run_and_get_output(cri.run_default_pod(), "echo $PLUGIN_PID $PLUGIN $CONFIG")
        plugin_pid, _, text = output.partition(" ")
        assert text == "20-launched the text\n"
        pod = cri.run_default_pod(annotations={"required-plugins.noderesource.dev": "[broken]"})
        with assert_rpc_error(StatusCode.PERMISSION_DENIED, "not connected: ['broken']"):
            cri.create_container(pod)
        report = run_cli("doctor", "--socket", module_daemon.socket)
        assert f"plugins at {NRI_SOCKET}: 20-launched" in report
        assert "the plugin 05-broken is not running" in report
    wait_until(lambda: not Path(f"/proc/{plugin_pid}").exists(), "the plugin's exit")


@pytest.mark.slow
def test_a_hung_plugin_costs_only_its_timeout(cri, module_daemon, connect_plugin):
    release = threading.Event()
    port = node.find_free_port()

    def hang(request):
        release.wait()

    with restart_with_settings(module_daemon, f'metrics.address = "127.0.0.1:{port}"'):
        dropped = connect_plugin("10-dropped", ["RunPodSandbox"], RunPodSandbox=hang)
        policy = {"keep_connected": True}
        kept = connect_plugin("20-kept", ["RunPodSandbox"], policy, RunPodSandbox=hang)
        with ThreadPoolExecutor() as executor:
            start = executor.submit(cri.run_default_pod)
            dropped.wait_for_request("RunPodSandbox")
            assert not cri.ListPodSandbox().items
            start.result()
        assert dropped.closed.wait(node.DEFAULT_TIMEOUT)
        release.set()
        cri.run_default_pod()
        assert len(kept.list_requests("RunPodSandbox")) == 2
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            metrics = response.read().decode()
        assert 'cri_shim_nri_plugins{plugin="20-kept"} 1.0' in metrics
        assert 'cri_shim_nri_failures_total{cause="timeout",plugin="10-dropped"} 1.0' in metrics


def test_a_live_socket_is_left_alone(cri, module_daemon, tmp_path):
    assert NRI_SOCKET.stat().st_mode & 0o777 == 0o600
    path = tmp_path / "nri.sock"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        status = path.stat()
        module_daemon.toml = f'nri.socket = "{path}"'
        module_daemon.stop()
        assert not NRI_SOCKET.exists()
        module_daemon.start()
        info = json.loads(cri.Status(verbose=True).info["nri"])
        assert "another program listens there" in info["socketError"]
        cri.run_and_get_output(cri.run_default_pod(), ["true"])
        assert os.path.samestat(path.stat(), status)
    module_daemon.toml = DAEMON_TOML
    module_daemon.stop()
    module_daemon.start()
