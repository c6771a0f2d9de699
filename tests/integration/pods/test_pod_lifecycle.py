"""Running, stopping and removing pods."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from testing.assertions import assert_rpc_error
from testing.node import run_command, wait_until


def build_namespace_config(**options):
    return {"security_context": {"namespace_options": options}}


@pytest.mark.parametrize("network", ["bridge", "cni"])
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_two_pods_connect_and_are_removed_without_leaks(daemon, no_leaks, runtime, network):
    shim = daemon(runtime=runtime, network=network)
    cri = shim.cri
    with no_leaks(shim):
        server = cri.run_default_pod("server")
        client = cri.run_default_pod(linux=build_namespace_config(pid=api.POD))
        listener = cri.start_container(server, "httpd -p 80 -h /etc; echo up; exec sleep 1000")
        cri.wait_for_log(listener, "up")
        fetch_command = ["wget", "-qO-", f"http://{cri.get_pod_ip(server)}/hostname"]
        assert cri.run_and_get_output(client, fetch_command) == "server\n"
        cri.RemovePodSandbox(pod_sandbox_id=server.id)
        cri.remove_pod(client)
        assert not cri.ListContainers().containers


def test_containers_share_hostname_dns_and_shm(cri):
    dns = {"servers": ["10.0.0.1", "10.0.0.2"], "searches": ["a", "b"], "options": ["ndots:5"]}
    pod = cri.run_default_pod("web", dns_config=dns)
    assert cri.run_and_get_output(
        pod, "hostname; cat /etc/hostname /etc/resolv.conf; echo x >/dev/shm/f"
    ) == ("web\nweb\nsearch a b\nnameserver 10.0.0.1\nnameserver 10.0.0.2\noptions ndots:5\n")
    assert (
        cri.run_and_get_output(pod, "cat /dev/shm/f; stat -fc '%b %S' /dev/shm")
        == "x\n16384 4096\n"
    )
    assert cri.run_and_get_output(cri.run_default_pod(), "ls /dev/shm") == ""


def test_full_shm_does_not_block_a_debug_container(cri):
    """The pins of a pod's namespaces share a tmpfs with its /dev/shm."""
    pod = cri.run_default_pod()
    target = cri.start_container(pod)
    assert "No space left" in cri.exec_shell(target, "cat /dev/zero 2>&1 >/dev/shm/all; true")
    options = {"namespace_options": {"pid": api.TARGET, "target_id": target}}
    assert (
        cri.run_and_get_output(pod, "cat /proc/1/comm", linux={"security_context": options})
        == "sleep\n"
    )


def test_pod_has_no_pause_process_by_default(cri):
    pod = cri.run_default_pod()
    info = json.loads(cri.PodSandboxStatus(pod_sandbox_id=pod.id, verbose=True).info["info"])
    assert info["pid"] == 0
    assert cri.get_pod_ip(pod) in run_command(
        "ip", "-n", Path(info["namespaces"]["net"]).name, "address"
    )


def test_node_mode_joins_the_host_namespaces(cri):
    pod = cri.run_default_pod(
        hostname="", linux=build_namespace_config(network=api.NODE, ipc=api.NODE, pid=api.NODE)
    )
    links = [f"/proc/self/ns/{namespace_type}" for namespace_type in ("net", "uts", "ipc", "pid")]
    output = cri.run_and_get_output(pod, ";".join(f"readlink {link}" for link in links))
    assert output.split() == [os.readlink(link) for link in links]
    assert cri.get_pod_ip(pod) == ""


def test_pause_process_exit_kills_containers_and_marks_the_pod_not_ready(cri):
    pod = cri.run_default_pod(linux=build_namespace_config(pid=api.POD))
    container = cri.start_container(pod, ["sleep", "4321"])
    assert "sleep 4321" in cri.run_and_get_output(pod, ["ps"])
    info = json.loads(cri.PodSandboxStatus(pod_sandbox_id=pod.id, verbose=True).info["info"])
    os.kill(info["pid"], signal.SIGKILL)
    assert cri.wait_for_exit(container).exit_code == 137
    wait_until(lambda: cri.get_pod_status(pod).state == api.SANDBOX_NOTREADY)


def test_sysctls_apply_only_to_the_pod(cri):
    names = {
        "net.ipv4.tcp_fin_timeout": "17",
        "kernel.shm_rmid_forced": "1",
        "fs/mqueue/msg_max": "33",
    }
    paths = [f"/proc/sys/{name.replace('.', '/')}" for name in names]
    before = [Path(path).read_text() for path in paths]
    assert cri.run_and_get_output(
        cri.run_default_pod(linux={"sysctls": names}), ["cat", *paths]
    ).split() == [*names.values()]
    assert [Path(path).read_text() for path in paths] == before


INVALID_POD_CONFIGS = {
    "uid": {"metadata": {"uid": ""}},
    "hostname": {"hostname": "x" * 65},
    "dns_config": {"dns_config": {"servers": ["10.0.0.1\noptions rotate"]}},
    "cgroup_parent": {"linux": {"cgroup_parent": "/a/../../b"}},
    "'/nul": {"linux": {"cgroup_parent": "/nul\0"}},
    "'/line": {"linux": {"cgroup_parent": "/line\nbreak"}},
    "'/long": {"linux": {"cgroup_parent": "/long" * 1000}},
    "'/wide": {"linux": {"cgroup_parent": "/" + "wide" * 64}},
    "vm.swappiness": {"linux": {"sysctls": {"vm.swappiness": "1"}}},
    "net/../vm": {"linux": {"sysctls": {"net/../vm/swappiness": "1"}}},
    "net.ipv4.nonsense": {"linux": {"sysctls": {"net.ipv4.nonsense": "1"}}},
    "kernel.shmmni": {"linux": {"sysctls": {"kernel.shmmni": "many"}}},
    "net.core.somaxconn": {
        "linux": {"sysctls": {"net.core.somaxconn": "9"}, **build_namespace_config(network=2)}
    },
}


def test_invalid_pod_configs_are_rejected_without_leaks(shared_daemon, no_leaks):
    cri = shared_daemon.cri
    with no_leaks(shared_daemon):
        for expected_text, overrides in INVALID_POD_CONFIGS.items():
            config = cri.build_pod_config(**overrides)
            for _ in range(2):  # The failure releases the name.
                with assert_rpc_error(StatusCode.INVALID_ARGUMENT, expected_text):
                    cri.run_pod(config)
        with assert_rpc_error(StatusCode.INVALID_ARGUMENT, "'kata'"):
            cri.run_default_pod(handler="kata")
        assert not cri.ListPodSandbox().items


def test_concurrent_requests_with_one_name_create_one_pod(cri):
    config = cri.build_pod_config()

    def try_run_pod(_):
        try:
            return cri.run_pod(config).id
        except grpc.RpcError as error:
            assert error.code() == StatusCode.ALREADY_EXISTS

    with ThreadPoolExecutor(6) as pool:
        (pod_id,) = set(pool.map(try_run_pod, range(6))) - {None}
    assert [pod.id for pod in cri.ListPodSandbox().items] == [pod_id]
    with assert_rpc_error(StatusCode.ALREADY_EXISTS):
        cri.run_pod(config)
    cri.remove_pod(pod_id)
    assert cri.run_pod(config).id != pod_id


def test_stopped_pod_rejects_container_creation_and_start(cri):
    pod = cri.run_default_pod()
    running = cri.start_container(pod)
    created = cri.create_container(pod)
    cri.StopPodSandbox(pod_sandbox_id=pod.id)
    assert cri.get_container_status(running).state == api.CONTAINER_EXITED
    assert cri.get_pod_status(pod).state == api.SANDBOX_NOTREADY
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION):
        cri.create_container(pod)
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION):
        cri.StartContainer(container_id=created)


def test_pod_removal_during_container_creation_leaks_nothing(shared_daemon, no_leaks):
    cri = shared_daemon.cri
    with no_leaks(shared_daemon), ThreadPoolExecutor(6) as pool:
        pod = cri.run_default_pod()
        starts = [pool.submit(cri.start_container, pod) for _ in range(12)]
        starts[0].result()
        cri.RemovePodSandbox(pod_sandbox_id=pod.id)
        codes = {start.exception().code() for start in starts if start.exception()}
        assert codes <= {StatusCode.NOT_FOUND, StatusCode.FAILED_PRECONDITION}
        assert not cri.ListContainers().containers
