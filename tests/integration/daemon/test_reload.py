"""Configuration reloads and systemd notifications."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import grpc
import pytest

from testing import node
from testing.assertions import assert_rpc_error


def reload_config(daemon, toml):
    """Reload `daemon` with `toml`, and return the new log records by event."""
    log_offset = len(daemon.log)
    daemon.config.write_text(toml)
    os.kill(daemon.pid, signal.SIGHUP)
    node.wait_until(lambda: "reload" in daemon.log[log_offset:], "the reload")
    return {
        record["event"]: record for record in map(json.loads, daemon.log[log_offset:].splitlines())
    }


def test_reload_applies_handlers_admission_audit_and_log_level(daemon, tmp_path):
    instance = daemon()
    container = instance.cri.start_container(instance.cri.run_default_pod())
    toml = f"""
        log_level = "debug"
        handlers.other.runtime = "crun"
        pull.max_concurrent = 1
        admission = {{deny = ["exec-sync"], audit.path = "{tmp_path}/audit"}}
    """
    assert (
        "pull.max_concurrent" in reload_config(instance, toml)["configuration reloaded"]["changed"]
    )
    assert (
        instance.cri.run_and_get_output(instance.cri.run_default_pod(handler="other"), "echo new")
        == "new\n"
    )
    with assert_rpc_error(grpc.StatusCode.PERMISSION_DENIED):
        instance.cri.exec_shell(container, "true")
    node.wait_until((tmp_path / "audit").exists, "the new audit log")
    with assert_rpc_error(grpc.StatusCode.NOT_FOUND):
        instance.cri.get_container_status("absent")
    assert '"level": "debug"' in instance.log

    reload_config(instance, "")
    assert instance.cri.exec_shell(container, "echo again") == "again\n"
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, "unknown runtime handler"):
        instance.cri.run_default_pod(handler="other")


def test_invalid_file_keeps_old_configuration(daemon):
    instance = daemon(pull=False, toml='admission.deny = ["host-network"]')
    for toml, cause in [("admission.deyn = []", "did you mean `deny`"), ("[", "not valid TOML")]:
        assert (
            cause
            in reload_config(instance, toml)["reload failed; the old configuration stays"]["error"]
        )
        with assert_rpc_error(grpc.StatusCode.PERMISSION_DENIED):
            instance.cri.run_host_network_pod()


def test_restart_only_keys_are_logged_and_others_applied(daemon):
    instance = daemon(pull=False)
    toml = 'bridge.mtu = 1400\npull.prepull = ["x"]\nadmission.deny = ["exec"]'
    records = reload_config(instance, toml)
    assert records["configuration reloaded"]["changed"] == ["admission.deny"]
    for reload_records in (records, reload_config(instance, toml)):
        assert reload_records["these keys change only at a restart"]["keys"] == [
            "pull.prepull",
            "bridge.mtu",
        ]


def test_sighup_during_startup_is_harmless_to_daemon_and_containers(daemon):
    instance = daemon(start=False)
    status_file = Path(f"/proc/{instance.spawn_process().pid}/status")

    def is_sighup_ignored_or_caught():
        masks = re.findall(r"Sig(?:Ign|Cgt):\s+(\w+)", status_file.read_text())
        return any(int(mask, 16) & 1 for mask in masks)

    node.wait_until(is_sighup_ignored_or_caught, "the daemon's signal disposition")

    def send_sighup_and_check():
        assert instance.is_running
        os.kill(instance.pid, signal.SIGHUP)
        return instance.cri.is_serving()

    node.wait_until(send_sighup_and_check, "the daemon")
    instance.cri.pull_image()
    masks = instance.cri.run_and_get_output(
        instance.cri.run_default_pod(), ["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"]
    ).split()
    assert [int(mask, 16) & 1 for mask in masks[1::2]] == [0, 0]


@pytest.mark.parametrize("address", ["/run/notify", "@notify"])
def test_systemd_is_notified_of_each_state(daemon, address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        manager.settimeout(node.DEFAULT_TIMEOUT)

        def wait_for_message(prefix):
            while not manager.recv(1000).startswith(prefix):
                pass

        instance = daemon(start=False, env={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "2000000"})
        instance.spawn_process()
        wait_for_message(b"READY=1")
        assert instance.cri.is_serving()
        wait_for_message(b"WATCHDOG=1")
        wait_for_message(b"WATCHDOG=1")
        os.kill(instance.pid, signal.SIGHUP)
        wait_for_message(b"RELOADING=1")
        wait_for_message(b"READY=1")
        assert instance.stop() == 0
        wait_for_message(b"STOPPING=1")


@pytest.mark.slow
def test_unread_log_pipe_blocks_no_request(daemon):
    instance = daemon(start=False, toml='log_level = "debug"')
    instance.log_path.touch()
    instance.process = subprocess.Popen(instance.write_config(), stderr=subprocess.PIPE)
    with instance.process.stderr as log:
        node.wait_until(instance.cri.is_serving, "the daemon")
        for _ in range(2300):
            with assert_rpc_error(grpc.StatusCode.NOT_FOUND):
                instance.cri.ContainerStatus(container_id="x" * 500, deadline=node.DEFAULT_TIMEOUT)
        assert next(record for record in map(json.loads, log) if "lines_lost" in record)
        assert instance.stop() == 0
