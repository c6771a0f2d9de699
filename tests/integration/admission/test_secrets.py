"""Arguments, environment values and credentials stay out of the logs."""

import base64
import json

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from testing import streams
from testing.assertions import assert_rpc_error
from testing.node import require_executable, wait_until

SECRET = "hunter2"


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_no_log_has_a_secret_that_an_error_quotes(daemon, registry, runtime):
    daemon = daemon(runtime=runtime, toml='log_level = "debug"')
    cri = daemon.cri
    container = cri.start_container(pod := cri.run_default_pod())
    commands = [["env", f"PGPASSWORD={SECRET}", "true"], [f"PGPASSWORD={SECRET}", "psql"]]
    for command in [*commands, [f"mysql -p{SECRET}"]]:
        streams.start_exec(cri, container, command).wait_for_result()
        try:
            cri.ExecSync(container_id=container, cmd=command)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNKNOWN
            assert SECRET in error.details()  # the caller sent it
    debug_options = {"namespace_options": {"pid": api.TARGET, "target_id": container}}
    with assert_rpc_error(grpc.StatusCode.UNKNOWN):
        cri.start_container(pod, [f"mysql -p{SECRET}"], linux={"security_context": debug_options})
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
        cri.pull_image(f"user:{SECRET}@{registry.address}/app")
    audit_path = daemon.root / "audit.log"
    wait_until(lambda: audit_path.read_text().count('"event":"end"') == 7)
    assert "StartContainer failed" in daemon.log
    assert SECRET not in daemon.log + audit_path.read_text()


def test_no_log_has_a_secret_that_a_plugin_echoes(daemon):
    command = json.dumps(["sh", "-c", """grep -o '"args[^]]*\\|"envs[^]]*' >&2; exit 1"""])
    daemon = daemon(toml=f'[[admission.plugins]]\ncommand = {command}\nrpcs = ["CreateContainer"]')
    encoded_secret = base64.b64encode(SECRET.encode()).decode()
    variables = [{"key": "TOKEN", "value": SECRET.encode()}]
    with assert_rpc_error(grpc.StatusCode.PERMISSION_DENIED, encoded_secret):
        daemon.cri.create_container(
            daemon.cri.run_default_pod(), args=[f"--token={SECRET}"], envs=variables
        )
    logs = daemon.log + (daemon.root / "audit.log").read_text()
    assert logs.count("TOKEN") == 2
    assert SECRET not in logs
    assert encoded_secret not in logs


def test_start_that_fails_after_its_caller_timed_out_logs_no_secret(daemon, tmp_path):
    """No caller awaits the start, so it is logged as a failed background task."""
    pause_file = tmp_path / "pause"
    runtime = tmp_path / "runc"
    runtime.write_text(
        f"#!/bin/sh\nwhile [ -e {pause_file} ]; do sleep 0.02; done\n"
        f'exec {require_executable("runc")} "$@"\n'
    )
    runtime.chmod(0o755)
    daemon = daemon(runtime=str(runtime))
    container = daemon.cri.create_container(daemon.cri.run_default_pod(), [f"mysql -p{SECRET}"])
    pause_file.touch()
    try:
        with assert_rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED):
            daemon.cri.StartContainer(container_id=container, deadline=1)
    finally:
        pause_file.unlink()
    wait_until(lambda: "background task failed" in daemon.log)
    assert "[redacted]" in daemon.log
    assert SECRET not in daemon.log
