"""cAdvisor's RPCs, and the socket at which it finds the daemon. /run is the node's."""

import json
import os
import stat
import threading
from pathlib import Path

import grpc
import pytest

from cri_shim.api import containerd_containers_pb2 as containers_api
from cri_shim.api import containerd_tasks_pb2 as tasks_api
from cri_shim.api import containerd_version_pb2 as version_api
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.daemon.containerd_socket import SOCKET_PATH
from testing.assertions import assert_rpc_error
from testing.client import Client
from testing.node import wait_until
from testing.runtimes import Containerd


def call_containerd(cri, method, request, reply):
    send = cri.channel.unary_unary(f"/containerd.services.{method}")
    return reply.FromString(send(request.SerializeToString(), timeout=120))


def get_version(cri):
    request = version_api.VersionRequest()
    return call_containerd(
        cri, "version.v1.Version/Version", request, version_api.VersionResponse
    ).version


def get_container(cri, full_id):
    request = containers_api.GetContainerRequest
    reply = containers_api.GetContainerResponse
    return call_containerd(
        cri, "containers.v1.Containers/Get", request(id=full_id), reply
    ).container


def get_task(cri, full_id):
    request = tasks_api.GetRequest(container_id=full_id)
    return call_containerd(cri, "tasks.v1.Tasks/Get", request, tasks_api.GetResponse).process


def get_netns_inode(pid):
    return os.stat(f"/proc/{pid}/ns/net").st_ino


def test_containers_and_sandboxes_are_described(cri):
    pod = cri.run_default_pod("web")
    container = cri.start_container(pod, name="main")
    main = get_container(cri, container)
    sandbox = get_container(cri, pod.id)
    assert get_version(cri)
    assert main.labels["io.kubernetes.container.name"] == "main"
    assert main.image == cri.image
    assert json.loads(main.spec.value)["process"]["args"]
    assert sandbox.labels["io.cri-containerd.kind"] == "sandbox"
    assert sandbox.labels["io.kubernetes.pod.name"] == "web"
    assert sandbox.image
    sandbox_pid = get_task(cri, pod.id).pid
    assert get_netns_inode(sandbox_pid) == get_netns_inode(get_task(cri, container).pid)
    host_network_pid = get_task(cri, cri.run_host_network_pod().id).pid
    assert get_netns_inode(host_network_pid) == get_netns_inode("self")


def test_exited_task_is_stopped_and_unknown_id_is_not_found(cri):
    pod = cri.run_default_pod()
    container = cri.start_container(pod, "exit 7")
    cri.wait_for_exit(container)
    task = get_task(cri, container)
    assert (task.status, task.exit_status) == (tasks_api.STOPPED, 7)
    unstarted = cri.create_container(pod)
    for get_object, full_id in (
        (get_container, "f" * 64),
        (get_container, ""),
        (get_task, pod.id[:12]),
        (get_task, unstarted),
    ):
        with assert_rpc_error(grpc.StatusCode.NOT_FOUND):
            get_object(cri, full_id)
    cri.StopPodSandbox(pod_sandbox_id=pod.id)
    assert get_task(cri, pod.id).status == tasks_api.STOPPED


def test_each_cgroup_is_described_as_soon_as_it_exists(cri):
    config = cri.build_pod_config()
    cgroups = CgroupManager.detect("auto")
    parent = cgroups.get_directory(
        "memory", cgroups.resolve_parent_path(config["linux"]["cgroup_parent"])
    )
    parent.mkdir(parents=True)  # as kubelet does
    starter = threading.Thread(target=lambda: cri.start_container(cri.run_pod(config)))
    starter.start()
    types_by_cgroup = {}

    def inspect_new_cgroups():
        for name in {
            path.name for path in parent.iterdir() if path.is_dir()
        } - types_by_cgroup.keys():
            full_id = name.removesuffix(".scope")[-64:]
            types_by_cgroup[name] = get_container(cri, full_id).labels["io.cri-containerd.kind"]
            assert get_task(cri, full_id).pid
        return len(types_by_cgroup) == 2

    while starter.is_alive():
        inspect_new_cgroups()
    assert inspect_new_cgroups()
    assert sorted(types_by_cgroup.values()) == ["container", "sandbox"]


def test_a_sandbox_task_outlives_the_daemon_and_not_the_pod(daemon):
    shim = daemon(pull=False)
    assert stat.S_IMODE(SOCKET_PATH.lstat().st_mode) == 0o600
    pod = shim.cri.run_default_pod()
    pid = get_task(shim.cri, pod.id).pid
    shim.kill()
    assert "eth0" in Path(f"/proc/{pid}/net/dev").read_text()
    shim.start()
    assert get_task(shim.cri, pod.id).pid == pid
    shim.cri.remove_pod(pod)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
    shim.stop()
    assert not os.path.lexists(SOCKET_PATH)


def test_the_containerd_api_can_be_disabled(daemon):
    shim = daemon(pull=False)
    shim.kill()
    shim.toml = "[stats]\ncadvisor = false"
    shim.start()
    assert not os.path.lexists(SOCKET_PATH)
    with assert_rpc_error(grpc.StatusCode.UNIMPLEMENTED):
        get_version(shim.cri)


@pytest.mark.slow
@pytest.mark.needs("containerd")
def test_real_containerd_takes_and_keeps_its_socket_path(daemon, registry):
    def get_socket_owner():
        client = Client(SOCKET_PATH)
        with client.channel:
            return client.is_serving() and client.Version().runtime_name

    shim = daemon(pull=False)
    peer = Containerd(registry.address)
    peer.socket = SOCKET_PATH
    peer.cri = Client(SOCKET_PATH)
    assert get_socket_owner() == "cri-shim"
    peer.spawn_process()
    try:
        wait_until(lambda: get_socket_owner() == "containerd")
        shim.stop()
        assert get_socket_owner() == "containerd"
        shim.start()
        assert get_socket_owner() == "containerd"
        assert f"--containerd={shim.socket}" in shim.log
    finally:
        peer.close()
    assert shim.cri.is_serving()
    shim.stop()
    shim.start()
    assert get_socket_owner() == "cri-shim"
