"""The pod lifecycle, and pod namespaces."""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from testing.assertions import RETRYABLE_CODES, allow_rpc_error, assert_rpc_error
from testing.node import DEFAULT_TIMEOUT, wait_until

RETRY_TIMEOUT = DEFAULT_TIMEOUT / 3
# Some runtimes give the containers of a stopping pod a grace period.
EXIT_ON_SIGTERM_SCRIPT = "trap exit TERM; sleep 86400 & wait"


def build_namespace_config(**namespaces):
    return {"security_context": {"namespace_options": namespaces}}


def read_namespace_id(cri, container, namespace_type):
    return cri.exec_shell(container, f"readlink /proc/self/ns/{namespace_type}").strip()


def list_pods_by_labels(cri, config):
    return cri.ListPodSandbox(filter={"label_selector": config["labels"]}).items


def test_status_and_list_echo_the_request(cri):
    before = time.time_ns()
    pod = cri.run_default_pod(metadata={"attempt": 3}, labels={"a": "é"}, annotations={"b": "x\ny"})
    status = cri.get_pod_status(pod)
    (listed,) = list_pods_by_labels(cri, pod.config)
    assert re.fullmatch("[0-9a-f]{64}", pod.id)
    for response in (status, listed):
        assert response.id == pod.id
        assert response.state == api.SANDBOX_READY
        assert response.metadata == api.PodSandboxMetadata(**pod.config["metadata"])
        assert dict(response.labels).items() >= pod.config["labels"].items()
        assert dict(response.annotations) == pod.config["annotations"]
        assert before <= response.created_at <= time.time_ns()
    assert status.linux.namespaces.options.network == api.POD
    assert status.linux.namespaces.options.pid == api.CONTAINER


def test_pod_stop_terminates_containers_and_keeps_them_listed(cri, pod):
    container = cri.start_container(pod, EXIT_ON_SIGTERM_SCRIPT)
    cri.StopPodSandbox(pod_sandbox_id=pod.id)
    assert cri.get_pod_status(pod).state == api.SANDBOX_NOTREADY
    assert cri.get_container_status(container).state == api.CONTAINER_EXITED
    assert len(list_pods_by_labels(cri, pod.config)) == 1


def test_removing_a_running_pod_removes_its_containers(cri, pod):
    containers = cri.start_container(pod, EXIT_ON_SIGTERM_SCRIPT), cri.create_container(pod)
    cri.RemovePodSandbox(pod_sandbox_id=pod.id)
    assert not list_pods_by_labels(cri, pod.config)
    for container in containers:
        with assert_rpc_error(StatusCode.NOT_FOUND):
            cri.get_container_status(container)


def test_stopped_pod_starts_no_container(cri, pod, assert_rejected):
    cri.StopPodSandbox(pod_sandbox_id=pod.id)
    with assert_rejected(StatusCode.FAILED_PRECONDITION):
        cri.start_container(pod)


def test_name_is_reusable_after_removal(cri, pod):
    cri.remove_pod(pod)
    assert cri.run_pod(pod.config).id != pod.id


def test_next_attempt_coexists_with_stopped_pod(cri, pod):
    cri.StopPodSandbox(pod_sandbox_id=pod.id)
    cri.run_pod(pod.config | {"metadata": pod.config["metadata"] | {"attempt": 1}})
    states = {
        sandbox.metadata.attempt: sandbox.state for sandbox in list_pods_by_labels(cri, pod.config)
    }
    assert states == {0: api.SANDBOX_NOTREADY, 1: api.SANDBOX_READY}


def test_concurrent_requests_for_one_name_create_one_pod(cri):
    config = cri.build_pod_config()
    with ThreadPoolExecutor(4) as pool:
        calls = [
            pool.submit(cri.RunPodSandbox, config=config, deadline=RETRY_TIMEOUT) for _ in range(4)
        ]
    (pod_id,) = {call.result().pod_sandbox_id for call in calls if not call.exception()}
    cri.pod_ids.append(pod_id)
    assert [sandbox.id for sandbox in list_pods_by_labels(cri, config)] == [pod_id]


@pytest.mark.beyond_peers  # CRI-O can reserve the name for minutes
@pytest.mark.parametrize("deadline", [0.005, 0.02])
def test_abandoned_request_finishes_or_frees_its_name(cri, deadline):
    config = cri.build_pod_config()

    def retry_and_list_ready_pods():
        with allow_rpc_error(*RETRYABLE_CODES):
            cri.RunPodSandbox(config=config, deadline=RETRY_TIMEOUT)
        return [
            sandbox.id
            for sandbox in list_pods_by_labels(cri, config)
            if sandbox.state == api.SANDBOX_READY
        ]

    with allow_rpc_error(*RETRYABLE_CODES):
        cri.RunPodSandbox(config=config, deadline=deadline)
    pod_ids = wait_until(retry_and_list_ready_pods, "the pod", RETRY_TIMEOUT)
    cri.pod_ids += pod_ids
    assert len(pod_ids) == 1


def test_host_name(cri):
    pod = cri.run_default_pod(hostname="kettle")
    assert cri.run_and_get_output(pod, "hostname; cat /etc/hostname").split() == [
        "kettle",
        "kettle",
    ]


def test_dns_settings(cri):
    dns = {"servers": ["10.0.0.10", "10.0.0.11"], "searches": ["a.test", "b.test"]}
    pod = cri.run_default_pod(dns_config=dns | {"options": ["ndots:5"]})
    assert set(cri.run_and_get_output(pod, "cat /etc/resolv.conf").splitlines()) >= {
        "nameserver 10.0.0.10",
        "nameserver 10.0.0.11",
        "search a.test b.test",
        "options ndots:5",
    }


def test_sysctls(cri):
    pod = cri.run_default_pod(
        linux={"sysctls": {"net.core.somaxconn": "777", "kernel.shm_rmid_forced": "1"}}
    )
    script = "cd /proc/sys; cat net/core/somaxconn kernel/shm_rmid_forced"
    assert cri.run_and_get_output(pod, script).split() == ["777", "1"]


def test_failed_pod_releases_its_name(cri, assert_rejected):
    config = cri.build_pod_config()
    with assert_rejected(StatusCode.INVALID_ARGUMENT):
        cri.run_pod(config | {"linux": config["linux"] | {"sysctls": {"net.no.such": "1"}}})
    assert not list_pods_by_labels(cri, config)
    cri.run_pod(config)


def test_containers_share_all_namespaces_except_mount_and_pid(cri, pod):
    first = cri.start_container(pod)
    second = cri.start_container(pod)
    for namespace_type, is_shared in {
        "net": True,
        "ipc": True,
        "uts": True,
        "pid": False,
        "mnt": False,
    }.items():
        assert (
            read_namespace_id(cri, first, namespace_type)
            == read_namespace_id(cri, second, namespace_type)
        ) == is_shared, namespace_type
        assert read_namespace_id(cri, first, namespace_type) != str(
            Path("/proc/self/ns", namespace_type).readlink()
        )


def test_shared_memory_belongs_to_the_pod(cri, pod):
    cri.run_and_get_output(pod, "echo kept > /dev/shm/note")
    assert cri.run_and_get_output(pod, "cat /dev/shm/note") == "kept\n"
    assert cri.run_and_get_output(cri.run_default_pod(), "ls /dev/shm") == ""


def test_shared_process_namespace_reaps_orphans(cri):
    pod = cri.run_default_pod(linux=build_namespace_config(pid=api.POD))
    first = cri.start_container(pod, ["sleep", "4321"])
    second = cri.start_container(pod)
    assert "sleep 4321" in cri.exec_shell(second, "ps")
    orphan = cri.exec_shell(first, "sleep 0.1 >/dev/null 2>&1 & echo $!").strip()
    wait_until(
        lambda: orphan not in cri.exec_shell(second, "ls /proc").split(), "the orphan's reaping"
    )


@pytest.mark.parametrize("namespace_type", ["pid", "ipc"])
def test_host_namespace(cri, namespace_type):
    container = cri.start_container(
        cri.run_default_pod(linux=build_namespace_config(**{namespace_type: api.NODE}))
    )
    assert read_namespace_id(cri, container, namespace_type) == str(
        Path("/proc/self/ns", namespace_type).readlink()
    )


def test_host_network_pod_has_the_hosts_name_and_no_address(cri):
    pod = cri.run_host_network_pod()
    assert cri.get_pod_status(pod).linux.namespaces.options.network == api.NODE
    assert cri.get_pod_ip(pod) == ""
    host = [socket.gethostname(), str(Path("/proc/self/ns/net").readlink())]
    assert cri.run_and_get_output(pod, "hostname; readlink /proc/self/ns/net").split() == host
