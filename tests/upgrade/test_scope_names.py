"""Run with: conformance/guest --systemd pytest --slow THIS_FILE"""

from pathlib import Path

import pytest

from cri_shim.api import cri_pb2 as api
from testing import node
from testing.runtimes import CriShim

PREVIOUS_COMMAND = node.TOOLS_DIRECTORY / "previous-release/venv/bin/cri-shim"
SHARED_PID_NAMESPACE = {"security_context": {"namespace_options": {"pid": api.POD}}}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(node.get_cgroup_driver() != "systemd", reason="needs systemd"),
    pytest.mark.skipif(not PREVIOUS_COMMAND.exists(), reason="needs `scripts/install upgrade`"),
]


class UpgradableDaemon(CriShim):
    is_upgraded = False

    def write_config(self):
        command, *arguments = super().write_config()
        return [command if self.is_upgraded else PREVIOUS_COMMAND, *arguments]


def list_scopes(object_id):
    return list(Path("/sys/fs/cgroup/kubepods.slice").glob(f"*/*{object_id}.scope"))


def test_new_scopes_have_containerds_name_and_old_ones_keep_theirs(registry, _shared):
    _shared.close()
    with UpgradableDaemon(registry.address) as shim:
        cri = shim.cri
        cri.pull_image()
        old_pods = [
            cri.run_host_network_pod(),
            cri.run_host_network_pod(linux=SHARED_PID_NAMESPACE),
        ]
        # In a shared PID namespace, the child outlives the main process until the cgroup is killed.
        old_running = cri.start_container(old_pods[1], "sleep 86400 & wait")
        old_created = cri.create_container(old_pods[0])
        shim.stop()
        shim.is_upgraded = True
        shim.start()
        cri.StartContainer(container_id=old_created)
        new_pod = cri.run_host_network_pod(linux=SHARED_PID_NAMESPACE)
        new_running = cri.start_container(old_pods[1], "sleep 86400 & wait")
        shim.kill()
        shim.start()

        containers = [old_running, old_created, new_running]
        # Without kubelet to create its slice, a pod has a scope only if it has a pause process.
        old_ids = [old_pods[1].id, old_running, old_created]
        prefixes = dict.fromkeys(old_ids, "cri-shim")
        prefixes |= dict.fromkeys([new_pod.id, new_running], "cri-containerd")
        for object_id, prefix in prefixes.items():
            assert [path.name for path in list_scopes(object_id)] == [f"{prefix}-{object_id}.scope"]
        for container in containers:
            assert cri.ContainerStats(container_id=container).stats.memory.usage_bytes.value > 0
            cri.UpdateContainerResources(
                container_id=container, linux={"memory_limit_in_bytes": 128 << 20}
            )
            (scope,) = list_scopes(container)
            assert int((scope / "memory.max").read_text()) == 128 << 20
            unit_limit = node.run_command("systemctl", "show", "-P", "MemoryMax", scope.name)
            assert int(unit_limit) == 128 << 20
            cri.StopContainer(container_id=container, timeout=0)
            node.wait_until(lambda scope=scope: not scope.exists(), f"the removal of {scope}")
        cri.remove_created_pods()
        node.wait_until(lambda: not any(map(list_scopes, prefixes)), "the removal of all scopes")
