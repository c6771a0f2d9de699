"""Start-up failures, and the details of RPC errors."""

import socket
import sqlite3
import stat
from contextlib import closing

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from testing import node
from testing.assertions import assert_rpc_error


def get_startup_error(daemon):
    assert daemon.spawn_process().wait(60) == 1
    assert "Traceback" not in daemon.log
    return daemon.log.splitlines()[-1]


def test_socket_and_database_are_private(shared_daemon):
    for path in (shared_daemon.socket, shared_daemon.root / "state.db"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("shared", ["socket", "root", "state"])
def test_second_daemon_cannot_share_paths(daemon, shared_daemon, shared):
    path = getattr(shared_daemon, shared)
    second = daemon(start=False, flags=[f"--{shared}", path])
    assert f"{path} is in use" in get_startup_error(second)
    assert shared_daemon.socket.exists()
    assert shared_daemon.cri.is_serving()


def test_foreign_socket_is_not_replaced(daemon):
    instance = daemon(start=False)
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(instance.socket))
        other.listen()
        inode = instance.socket.stat().st_ino
        assert "in use by another program" in get_startup_error(instance)
        assert instance.socket.stat().st_ino == inode


def test_newer_database_is_rejected_unchanged(daemon):
    instance = daemon(pull=False)
    instance.stop()
    with closing(sqlite3.connect(instance.root / "state.db")) as db:
        db.execute("PRAGMA user_version = 999")
    initial_content = (instance.root / "state.db").read_bytes()
    assert "format version 999" in get_startup_error(instance)
    assert (instance.root / "state.db").read_bytes() == initial_content


def test_lost_database_is_not_replaced_while_containers_run(daemon):
    instance = daemon()
    container = instance.cri.start_container(instance.cri.run_default_pod())
    instance.stop()
    (instance.root / "state.db").rename(instance.directory / "saved.db")
    assert "does not know" in get_startup_error(instance)
    (instance.root / "state.db").write_bytes(b"noise" * 1000)
    assert "cannot use the database" in get_startup_error(instance)
    (instance.directory / "saved.db").rename(instance.root / "state.db")
    assert instance.start().cri.exec_shell(container, "echo alive") == "alive\n"


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"toml": "[pull]\nmax_layer = 2"}, "`pull.max_layer`; did you mean `max_layers`?"),
        ({"flags": ["--state", "/run/a,b"]}, "without a comma"),
        ({"runtime": "no-such-runtime"}, "'no-such-runtime' is not installed"),
        ({"runtime": "/bin/true"}, "/bin/true is not an OCI runtime"),
    ],
)
def test_invalid_setting_fails_startup(daemon, settings, expected_message):
    assert expected_message in get_startup_error(daemon(start=False, **settings))


def test_malformed_request_is_invalid_argument(cri):
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
        cri.channel.unary_unary("/runtime.v1.RuntimeService/RunPodSandbox")(b"\x0a\xff\xff")


def test_unknown_rpc_is_unimplemented(cri):
    with assert_rpc_error(grpc.StatusCode.UNIMPLEMENTED):
        cri.channel.unary_unary("/runtime.v1.RuntimeService/UnknownMethod")(b"")


def get_error_info(call, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        call(**fields)
    info = error_details_pb2.ErrorInfo()
    rpc_status.from_call(caught.value).details[0].Unpack(info)
    return caught.value.code().name, info.reason, info.metadata["terminal"]


def test_removed_runtime_rejects_new_pods(daemon, tmp_path):
    (runtime := tmp_path / "runc").symlink_to(node.require_executable("runc"))
    cri = daemon(pull=False, toml=f'handlers.brief.runtime = "{runtime}"').cri
    runtime.unlink()
    assert get_error_info(cri.run_default_pod, handler="brief") == (
        "FAILED_PRECONDITION",
        "UNSUPPORTED",
        "true",
    )


def test_error_details_report_whether_terminal(daemon):
    instance = daemon(
        start=False, network="cni", toml='[handlers.gone]\nruntime = "/no/such/runtime"'
    )
    (instance.cni_conf_dir / "10-bridge.conflist").unlink()
    cri = instance.start().cri
    assert get_error_info(cri.run_default_pod) == ("UNAVAILABLE", "NETWORK_NOT_READY", "false")
    assert get_error_info(cri.run_default_pod, handler="x") == (
        "INVALID_ARGUMENT",
        "UNKNOWN_HANDLER",
        "true",
    )
    assert get_error_info(cri.run_default_pod, handler="gone") == (
        "FAILED_PRECONDITION",
        "UNSUPPORTED",
        "true",
    )
    assert [handler.name for handler in cri.Status().runtime_handlers] == [""]
    assert not cri.is_condition_true("NetworkReady")
    assert cri.run_host_network_pod()
