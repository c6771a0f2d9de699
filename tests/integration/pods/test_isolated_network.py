"""Pods whose `pod_network` is ISOLATED."""

import os

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from testing import streams
from testing.assertions import assert_rpc_error

ISOLATED = {"pod_network": api.POD_NETWORK_ISOLATED}
SERVER_SCRIPT = "echo hello >/tmp/index.html; httpd -h /tmp -p 8080; echo ready; exec sleep 86400"


def assert_only_loopback_works(cri, pod):
    """Assert that `pod` has no address or route, and that its loopback carries traffic."""
    container = cri.start_container(pod, SERVER_SCRIPT)
    cri.wait_for_log(container, "ready")
    assert cri.exec_shell(container, "wget -qO- http://127.0.0.1:8080") == "hello\n"
    assert "eth0" not in cri.exec_shell(container, "cat /proc/net/dev /proc/net/route")
    assert cri.get_pod_status(pod).network == api.PodSandboxNetworkStatus()


@pytest.mark.parametrize(
    "runtime", ["runc", "crun", pytest.param("runsc", marks=pytest.mark.needs("runsc"))]
)
def test_isolated_pod_runs_without_a_cni_configuration(daemon, runtime):
    running = daemon(runtime=runtime, network="cni", start=False)
    (running.cni_conf_dir / "10-bridge.conflist").unlink()
    cri = running.start().cri
    cri.pull_image()
    assert cri.Status().features.pod_network_isolated
    assert not cri.is_condition_true("NetworkReady")
    pod = cri.run_default_pod(**ISOLATED)
    running.kill()
    running.start()
    assert_only_loopback_works(cri, pod)
    cri.remove_pod(pod)


def test_isolated_pod_has_port_forward_and_stats_and_leaves_nothing(shared_daemon, no_leaks):
    cri = shared_daemon.cri
    with no_leaks(shared_daemon):
        pod = cri.run_default_pod(port_mappings=[{"container_port": 8080}], **ISOLATED)
        assert_only_loopback_works(cri, pod)
        with streams.open_port_forward(cri, pod.id) as tunnel:
            connection = tunnel.connect_to_port(8080)
            connection.write(b"GET / HTTP/1.0\r\n\r\n")
            assert connection.read_all().endswith(b"hello\n")
        assert not cri.PodSandboxStats(pod_sandbox_id=pod.id).stats.linux.HasField("network")
        cri.remove_pod(pod)


def test_isolated_pod_runs_in_a_user_namespace(cri):
    if not cri.Status().runtime_handlers[0].features.user_namespaces:
        pytest.skip("the default runtime lacks user namespaces")
    mapping = [{"host_id": 1_000_000, "length": 65536}]
    options = {"userns_options": {"mode": api.POD, "uids": mapping, "gids": mapping}}
    linux = {"security_context": {"namespace_options": options}}
    assert_only_loopback_works(cri, cri.run_default_pod(linux=linux, **ISOLATED))


def test_host_network_pod_ignores_pod_network(cri):
    pod = cri.run_host_network_pod(port_mappings=[{"host_port": 80}], **ISOLATED)
    namespace = cri.run_and_get_output(pod, "readlink /proc/self/ns/net")
    assert namespace.strip() == os.readlink("/proc/self/ns/net")


def test_invalid_pod_network_is_rejected(cri):
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, "pod_network must be"):
        cri.run_default_pod(pod_network=7)
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, "host_port 8080"):
        cri.run_default_pod(port_mappings=[{"container_port": 80, "host_port": 8080}], **ISOLATED)
