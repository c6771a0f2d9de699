"""CNI, with the real plugins and a scripted one that records its calls and fails on demand."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from cri_shim.errors import NetworkFailed, NetworkNotReady
from cri_shim.linux import namespaces
from cri_shim.network.cni import network as cni_network
from cri_shim.network.cni import status
from cri_shim.network.cni.network import CniNetwork
from testing.node import get_cni_plugin_directory

SCRIPTED_PLUGIN = """#!/bin/sh
set -u  # CNI's library sets every variable for every command
cd "$(dirname "$0")"
request=$(cat)
printf '{"plugin": "%s", "command": "%s", "id": "%s", "netns": "%s", "link": "%s", "args": "%s",
  "request": %s}' "${0##*/}" "$CNI_COMMAND" "$CNI_CONTAINERID" "$CNI_NETNS" "$CNI_IFNAME" \
  "$CNI_ARGS" "$request" | { tr -d '\n'; echo; } >"call.$$" && cat "call.$$" >>calls
while [ -e "hang-$CNI_COMMAND" ]; do sleep 0.02; done
[ -e "fail-$CNI_COMMAND" ] && echo '{"code": 11, "msg": "offline", "details": "today"}' && exit 1
[ "$CNI_COMMAND" = ADD ] && cat result
exit 0
"""
RESULT = {"cniVersion": "1.0.0", "ips": [{"address": "10.1.2.3/24"}]}


class CniHarness:
    def __init__(self, harness):
        self.conf, self.bin, self._data = (
            harness.directory / name for name in ("conf", "bin", "data")
        )
        self.bin.mkdir()
        for name in "first", "second":
            (self.bin / name).write_text(SCRIPTED_PLUGIN)
            (self.bin / name).chmod(0o755)
        (self.bin / "result").write_text(json.dumps(RESULT))
        (self.bin / "calls").touch()
        self.timeout = 60
        subnets = [[{"subnet": "fd00:5::/64"}], [{"subnet": "10.5.0.0/24"}]]
        self.bridge = {
            "type": "bridge",
            "isDefaultGateway": True,
            "ipam": {"type": "host-local", "dataDir": str(self._data), "ranges": subnets[1:]},
        }
        self.dual_stack = self.bridge | {"ipam": self.bridge["ipam"] | {"ranges": subnets}}

    def __call__(self, root, store):
        return CniNetwork(self.conf, [self.bin, get_cni_plugin_directory()], self.timeout, store)

    def write_config(self, *plugins, file="10-net.conflist", **keys):
        plugins = [{"type": plugin} if isinstance(plugin, str) else plugin for plugin in plugins]
        self.conf.mkdir(exist_ok=True)
        document = {"cniVersion": "1.0.0", "name": "net", "plugins": plugins} | keys
        (self.conf / "new").write_text(json.dumps(document))
        (self.conf / "new").rename(self.conf / file)

    def list_calls(self, *commands):
        records = map(json.loads, (self.bin / "calls").read_text().splitlines())
        return [call for call in records if call["command"] in commands]

    def inject_faults(self, *faults):
        for fault in faults:
            (self.bin / fault).touch()

    def clear_faults(self, *faults):
        for fault in faults:
            (self.bin / fault).unlink()

    def list_leases(self):
        return {path.name for path in self._data.glob("net/10.*")}


@pytest.fixture
def cni(harness, monkeypatch):
    for prefix in "_POLL_INTERVAL", "_INITIAL_RETRY", "_MAX_RETRY":
        monkeypatch.setattr(cni_network, f"{prefix}_SECONDS", 0.02)
    monkeypatch.setattr(status, "_STATUS_INTERVAL_SECONDS", 0.02)
    return CniHarness(harness)


async def test_real_plugins_carry_traffic(harness, cni):
    cni.write_config(
        cni.dual_stack,
        {"type": "portmap", "capabilities": {"portMappings": True}},
        {"type": "bandwidth", "capabilities": {"bandwidth": True}},
    )
    network = await harness.start_network(cni)
    ports = [{"host_port": 8080, "container_port": 80}, {"container_port": 81}]
    limit = {"kubernetes.io/ingress-bandwidth": "10M"}
    first_pod = await harness.attach_pod(network, port_mappings=ports, annotations=limit)
    second_pod = await harness.attach_pod(network, harness.create_namespace().netns)
    assert first_pod.addresses == ["10.5.0.2", "fd00:5::2"]
    assert second_pod.get_observed_source(first_pod, "10.5.0.2") == "10.5.0.3"
    assert first_pod.get_observed_source(first_pod, "127.0.0.1")
    assert harness.node.get_observed_source(first_pod, "10.5.0.1", 8080)
    assert "tbf" in harness.node.run_ip_commands("link")
    for pod in first_pod, second_pod, first_pod:
        await network.detach_pod(pod.id)
    assert not cni.list_leases()
    assert not harness.list_veths()


async def test_plugin_arguments_and_runtime_config(harness, cni):
    declared = [
        "portMappings",
        "dns",
        "cgroupPath",
        "io.kubernetes.cri.pod-annotations",
        "ipRanges",
    ]
    capabilities = dict.fromkeys(declared, True) | {"bandwidth": False}
    cni.write_config({"type": "first", "capabilities": capabilities, "own": 1}, "second")
    network = await harness.start_network(cni)
    await network.set_pod_cidrs(["10.244.0.0/24"])
    await harness.stop_networks(network)
    network = await harness.start_network(cni)
    annotations = {"kubernetes.io/egress-bandwidth": "1M"}
    pod = await harness.attach_pod(
        network,
        metadata={"name": "web", "namespace": "shop", "uid": "u1"},
        port_mappings=[{"host_port": 53, "container_port": 54, "protocol": "UDP"}],
        dns_config={"servers": ["10.0.0.10"]},
        linux={"cgroup_parent": "/kubepods/pod1"},
        annotations=annotations,
    )
    await harness.stop_networks(network)
    shutil.rmtree(cni.conf)  # DEL uses the record
    await (await harness.start_network(cni, [pod])).detach_pod(pod.id)

    calls = cni.list_calls("ADD", "DEL")
    assert [call["plugin"] for call in calls] == ["first", "second", "second", "first"]
    args = "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;"
    args += f"K8S_POD_INFRA_CONTAINER_ID={pod.id};K8S_POD_UID=u1"
    received = {(call["id"], call["netns"], call["link"], call["args"]) for call in calls}
    assert received == {(pod.id, str(pod.netns), "eth0", args)}
    common = {"name": "net", "cniVersion": "1.0.0"}
    first = common | {"type": "first", "capabilities": capabilities, "own": 1}
    first["runtimeConfig"] = {
        "portMappings": [{"hostPort": 53, "containerPort": 54, "protocol": "udp", "hostIP": ""}],
        "dns": {"servers": ["10.0.0.10"]},
        "cgroupPath": "/kubepods/pod1",
        "io.kubernetes.cri.pod-annotations": annotations,
        "ipRanges": [[{"subnet": "10.244.0.0/24"}]],
    }
    second = common | {"type": "second", "prevResult": RESULT}
    requests = [call["request"] for call in calls]
    assert requests == [first, second, second, first | {"prevResult": RESULT}]


@pytest.mark.parametrize("version", ["0.2.0", "0.3.1", "0.4.0"])
async def test_a_single_plugin_of_an_older_version(harness, cni, version):
    cni.conf.mkdir()
    (cni.conf / "a.conf").write_text(
        json.dumps(cni.bridge | {"name": "net", "cniVersion": version})
    )
    network = await harness.start_network(cni)
    pod = await harness.attach_pod(network)
    assert harness.node.get_observed_source(pod, *pod.addresses) == "10.5.0.1"
    await network.detach_pod(pod.id)
    assert not cni.list_leases()


async def test_readiness_follows_the_configuration_directory(harness, cni):
    network = await harness.start_network(cni)
    assert network.get_not_ready_reason().startswith(f"no CNI configuration in {cni.conf}. Install")
    with pytest.raises(NetworkNotReady, match="no CNI configuration"):
        await harness.attach_pod(network)
    cni.write_config("third")
    await harness.wait_until(lambda: "third is not installed" in network.get_not_ready_reason())
    shutil.copy(cni.bin / "first", cni.bin / "third")
    await harness.wait_until(lambda: network.get_not_ready_reason() is None)
    cni.write_config("second", file="05-earlier.conflist")
    await harness.attach_pod(network)  # without waiting for the next poll
    assert cni.list_calls("ADD")[-1]["plugin"] == "second"
    shutil.rmtree(cni.conf)
    await harness.wait_until(network.get_not_ready_reason)
    assert not cni.list_calls("STATUS", "GC")


async def test_a_reboot_leaks_no_address(harness, cni):
    cni.write_config(cni.bridge)
    network = await harness.start_network(cni)
    known = await harness.attach_pod(network)
    unlisted = await harness.attach_pod(network)
    await harness.stop_networks(network)
    for pod in known, unlisted:
        namespaces.unpin_namespace(pod.netns)
    known.netns.touch()

    network = await harness.start_network(cni, [known])
    await harness.wait_until(lambda: cni.list_leases() == set(known.addresses))
    await network.detach_pod(known.id)
    assert not cni.list_leases()


async def test_failed_setups_leak_no_address(harness, cni):
    cni.write_config(cni.bridge, "second")
    cni.inject_faults("fail-ADD", "fail-DEL")
    network = await harness.start_network(cni)
    for _ in range(4):
        with pytest.raises(NetworkFailed, match="second of network net failed ADD: offline; today"):
            await harness.attach_pod(network)
    assert not cni.list_leases()
    await harness.stop_networks(network)
    cni.clear_faults("fail-DEL")
    (cni.bin / "calls").write_text("")

    await harness.start_network(cni)
    await harness.wait_until(lambda: len({call["id"] for call in cni.list_calls("DEL")}) == 4)
    assert {call["netns"] for call in cni.list_calls("DEL")} == {""}


async def test_del_is_retried_with_a_corrected_configuration(harness, cni):
    cni.write_config("first")
    cni.inject_faults("fail-ADD", "fail-DEL")
    network = await harness.start_network(cni)
    with pytest.raises(NetworkFailed):
        await harness.attach_pod(network)
    cni.write_config("second")
    await harness.wait_until(lambda: cni.list_calls("DEL")[-1]["plugin"] == "second")


async def test_a_failed_del_fails_the_stop_and_keeps_the_address(harness, cni):
    cni.write_config(cni.bridge, "second")
    network = await harness.start_network(cni)
    pod = await harness.attach_pod(network)
    cni.inject_faults("fail-DEL")
    with pytest.raises(NetworkFailed, match="failed DEL: offline"):
        await network.detach_pod(pod.id)
    assert cni.list_leases()
    cni.clear_faults("fail-DEL")
    await asyncio.gather(network.detach_pod(pod.id), network.detach_pod(pod.id))
    assert not cni.list_leases()
    assert len(cni.list_calls("DEL")) == 2


@pytest.mark.parametrize(
    ("output", "cause"),
    [("", "invalid result"), ("{}", "gave eth0 no address"), ('{"ips": 1}', "invalid result")],
)
async def test_an_invalid_result_is_an_error_and_is_rolled_back(harness, cni, output, cause):
    cni.write_config("first")
    (cni.bin / "result").write_text(output)
    with pytest.raises(NetworkFailed, match=cause):
        await harness.attach_pod(await harness.start_network(cni))
    assert len(cni.list_calls("DEL")) == 1


def has_process_in(directory):
    def has_working_directory(process):
        try:
            return (process / "cwd").readlink() == directory
        except OSError:
            return False

    return any(map(has_working_directory, Path("/proc").glob("[0-9]*")))


async def test_a_hung_plugin_is_killed(harness, cni):
    cni.write_config("first")
    cni.inject_faults("hang-ADD")
    cni.timeout = 0.5
    with pytest.raises(NetworkFailed, match=r"failed ADD: .* did not finish in 0\.5 s"):
        await harness.attach_pod(await harness.start_network(cni))
    await harness.wait_until(lambda: cni.list_calls("DEL") and not has_process_in(cni.bin))


async def test_del_waits_for_the_add_of_a_killed_daemon(harness, cni):
    cni.write_config("first")
    cni.inject_faults("hang-ADD")
    network = await harness.start_network(cni)
    attaching = asyncio.create_task(harness.attach_pod(network))
    await harness.wait_until(lambda: cni.list_calls("ADD"))
    attaching.cancel()  # leaves the record as a crash does, but kills the plugin
    await asyncio.wait([attaching])
    await harness.stop_networks(network)
    env = {"CNI_COMMAND": "ADD", "CNI_CONTAINERID": cni.list_calls("ADD")[0]["id"], **os.environ}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=env):  # noqa: ASYNC220
        network = await harness.start_network(cni)
        cni.clear_faults("hang-ADD")
        await harness.attach_pod(network)
        assert not cni.list_calls("DEL")
    await harness.wait_until(lambda: cni.list_calls("DEL"))


async def test_a_plugin_that_is_being_installed_is_waited_for(harness, cni):
    cni.write_config("first")
    network = await harness.start_network(cni)
    with (cni.bin / "first").open("a"):
        attaching = asyncio.create_task(harness.attach_pod(network))
        await asyncio.wait([attaching], timeout=0.3)
    assert (await attaching).addresses == ["10.1.2.3"]


async def test_status_decides_readiness(harness, cni):
    cni.write_config("first", cniVersion="1.1.0", disableGC=True)
    cni.inject_faults("fail-STATUS")
    network = await harness.start_network(cni)
    assert network.get_not_ready_reason()
    await harness.wait_until(lambda: "failed STATUS: offline" in network.get_not_ready_reason())
    cni.clear_faults("fail-STATUS")
    await harness.wait_until(lambda: network.get_not_ready_reason() is None)
    cni.inject_faults("fail-STATUS")
    await harness.wait_until(network.get_not_ready_reason)
    assert not cni.list_calls("GC")


async def test_gc_lists_the_pods_and_never_overlaps_an_add(harness, cni):
    cni.write_config("first")
    cni.inject_faults("hang-ADD", "hang-GC")
    network = await harness.start_network(cni)
    early = asyncio.create_task(harness.attach_pod(network))
    await harness.wait_until(lambda: cni.list_calls("ADD"))
    cni.write_config("first", cniVersions=["1.1.0", "9.0.0"])
    await harness.wait_until(lambda: len(cni.list_calls("STATUS")) > 2)
    assert not cni.list_calls("GC")
    cni.clear_faults("hang-ADD")
    await harness.wait_until(lambda: cni.list_calls("GC"))
    valid = cni.list_calls("GC")[0]["request"]["cni.dev/valid-attachments"]
    assert valid == [{"containerID": (await early).id, "ifname": "eth0"}]

    late = asyncio.create_task(harness.attach_pod(network))
    await asyncio.wait([late], timeout=0.2)
    assert len(cni.list_calls("ADD")) == 1
    cni.clear_faults("hang-GC")
    await late


async def test_pending_deletes_are_bounded_while_the_plugin_fails(harness, cni, monkeypatch):
    monkeypatch.setattr(cni_network, "MAX_PENDING_DELETES", 3)
    cni.write_config("first")
    cni.inject_faults("fail-ADD", "fail-DEL")
    stores = []
    network = await harness.start_network(
        lambda root, store: stores.append(store) or cni(root, store)
    )
    for _ in range(6):
        with pytest.raises(NetworkFailed):
            await harness.attach_pod(network)
    assert set(await stores[0].read_records("cni", bytes)) == {
        call["id"] for call in cni.list_calls("ADD")[:3]
    }
