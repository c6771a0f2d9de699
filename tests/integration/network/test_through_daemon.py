"""Both networks through the CRI."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from testing.node import (
    DEFAULT_TIMEOUT,
    find_free_port,
    get_cni_plugin_directory,
    run_command,
    wait_until,
)

ECHO_SERVER = "nc -ll -p 80 -e echo hello"


def read_banner(address, port):
    try:
        with socket.create_connection((address, port), DEFAULT_TIMEOUT) as connection:
            return connection.recv(16)
    except ConnectionRefusedError:
        return None


def get_conflist_path(shim):
    return shim.cni_conf_dir / "10-bridge.conflist"


def list_leases(shim):
    return list(Path("/var/lib/cni/networks", shim.cni_bridge).glob("10.*"))


@pytest.mark.parametrize("network", ["bridge", "cni"])
def test_pods_keep_their_network_through_a_kill(daemon, network):
    shim = daemon(network=network, runtime="crun")
    port = find_free_port()
    server = shim.cri.run_default_pod(port_mappings=[{"host_port": port, "container_port": 80}])
    shim.cri.start_container(server, ECHO_SERVER)
    address = shim.cri.get_pod_ip(server)
    assert wait_until(lambda: read_banner("127.0.0.1", port)) == b"hello\n"
    shim.kill()
    assert read_banner("127.0.0.1", port) == b"hello\n"

    shim.start()
    client = shim.cri.run_default_pod()
    assert shim.cri.get_pod_ip(client) != address == shim.cri.get_pod_ip(server)
    assert shim.cri.run_and_get_output(client, f"nc {address} 80").strip() == "hello"
    assert read_banner("127.0.0.1", port) == b"hello\n"
    shim.cri.StopPodSandbox(pod_sandbox_id=server.id)
    assert read_banner("127.0.0.1", port) is None


def test_host_network_pods_start_before_cni_arrives(daemon):
    shim = daemon(network="cni", start=False)
    content = get_conflist_path(shim).read_text()
    get_conflist_path(shim).unlink()
    shim.start()
    assert not shim.cri.is_condition_true("NetworkReady")
    shim.cri.run_host_network_pod()
    with pytest.raises(grpc.RpcError, match="no CNI configuration") as error:
        shim.cri.run_default_pod()
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    get_conflist_path(shim).write_text(content)
    wait_until(lambda: shim.cri.is_condition_true("NetworkReady"))
    assert shim.cri.get_pod_ip(shim.cri.run_default_pod())


def test_a_kill_during_add_leaks_no_address(daemon, tmp_path):
    unblocked, started, finished = (tmp_path / name for name in ("unblock", "start", "finish"))
    (tmp_path / "slow").write_text(f"""#!/bin/sh
        export CNI_PATH={get_cni_plugin_directory()}
        [ $CNI_COMMAND = ADD ] || exec $CNI_PATH/host-local
        touch {started}
        until [ -e {unblocked} ]; do sleep 0.02; done
        $CNI_PATH/host-local && touch {finished}
    """)
    (tmp_path / "slow").chmod(0o755)
    shim = daemon(network="cni", start=False, flags=["--cni-bin-dir", tmp_path])
    network = json.loads(get_conflist_path(shim).read_text())
    network["plugins"] = [network["plugins"][0] | {"type": "slow"}]
    get_conflist_path(shim).write_text(json.dumps(network))
    shim.start()
    with ThreadPoolExecutor() as pool:
        pool.submit(shim.cri.run_default_pod)
        wait_until(started.exists)
        shim.kill()
    shim.start()
    unblocked.touch()
    wait_until(finished.exists)
    wait_until(lambda: not list_leases(shim) and not shim.cri.ListPodSandbox().items)


def test_a_pod_that_gave_up_its_addresses_leaves_no_rule(daemon):
    """gVisor moves them into its own network stack."""
    shim = daemon(network="cni", toml='handlers.gvisor.runtime = "runsc"', start=False)
    network = json.loads(get_conflist_path(shim).read_text())
    network["plugins"][0]["ipam"]["ranges"].append([{"subnet": "fd00:99::/64"}])
    get_conflist_path(shim).write_text(json.dumps(network))
    cri = shim.start().cri
    gvisor_pod = cri.run_default_pod(handler="gvisor")
    flushed = cri.run_default_pod()
    run_command("ip", "-n", f"cri-{flushed.id}", "address", "flush", "eth0")
    for pod in (gvisor_pod, flushed):
        assert all(
            pod.id in run_command(tool, "-t", "nat", "-S") for tool in ("iptables", "ip6tables")
        )
        cri.remove_pod(pod)
        assert all(
            pod.id not in run_command(tool, "-t", "nat", "-S") for tool in ("iptables", "ip6tables")
        )


def test_the_bridge_follows_kubelets_range_until_it_is_full(daemon):
    shim = daemon(pull=False)
    pod_cidr = "10.250.0.0/30,fd00:250::/64"
    shim.cri.UpdateRuntimeConfig(runtime_config={"network_config": {"pod_cidr": pod_cidr}})
    shim.kill()
    shim.start()
    for _ in range(2):
        pod = shim.cri.run_default_pod()
        status = shim.cri.get_pod_status(pod).network
        assert [status.ip, *(address.ip for address in status.additional_ips)] == [
            "10.250.0.2",
            "fd00:250::2",
        ]
        pinned = set(os.listdir("/run/netns"))
        with pytest.raises(grpc.RpcError, match=r"10\.250\.0\.0/30") as error:
            shim.cri.run_default_pod()
        assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert set(os.listdir("/run/netns")) == pinned
        shim.cri.remove_pod(pod)


def test_kubelets_pods_outside_the_pod_cidr_become_not_ready(daemon):
    shim = daemon()
    cri = shim.cri
    container = cri.start_container(early_pod := cri.run_default_pod())
    manual_config = cri.build_pod_config()
    del manual_config["annotations"]
    unaffected_pods = [cri.run_pod(manual_config), cri.run_host_network_pod()]
    runtime_config = {"network_config": {"pod_cidr": "10.250.0.0/24"}}
    cri.UpdateRuntimeConfig(runtime_config=runtime_config)
    assert cri.get_pod_status(early_pod).state == api.SANDBOX_NOTREADY
    unaffected_pods.append(cri.run_default_pod())
    shim.kill()
    shim.start()
    cri.UpdateRuntimeConfig(runtime_config=runtime_config)
    assert cri.get_pod_status(early_pod).state == api.SANDBOX_NOTREADY
    assert {cri.get_pod_status(pod).state for pod in unaffected_pods} == {api.SANDBOX_READY}
    status = cri.ContainerStatus(container_id=container).status
    assert status.state == api.CONTAINER_RUNNING  # kubelet stops it, with its grace period
    cri.StopPodSandbox(pod_sandbox_id=early_pod.id)
    assert not Path(f"/run/netns/cri-{early_pod.id}").exists()
