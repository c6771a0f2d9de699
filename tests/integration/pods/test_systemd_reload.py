"""Run with: conformance/guest --systemd pytest --slow THIS_FILE"""

from pathlib import Path

import pytest

from testing import node


@pytest.mark.slow
def test_unified_settings_survive_a_reload_of_systemd(daemon):
    if node.get_cgroup_driver() != "systemd":
        pytest.skip("needs conformance/guest --systemd")
    d = daemon(runtime="runc")
    container = d.cri.start_container(
        d.cri.run_host_network_pod(), linux={"resources": {"unified": {"memory.oom.group": "1"}}}
    )
    (scope,) = Path("/sys/fs/cgroup/kubepods.slice").glob(f"*/*{container}.scope")

    def is_group_kill_enabled():
        return (scope / "memory.oom.group").read_text() == "1\n"

    d.kill()
    node.run_command("systemctl", "daemon-reload")
    node.wait_until(lambda: not is_group_kill_enabled(), "systemd to reset memory.oom.group")
    d.start()
    node.wait_until(is_group_kill_enabled, "memory.oom.group after a restart")
    for command in ("daemon-reload", "daemon-reexec", "daemon-reload"):
        node.run_command("systemctl", command)
        node.run_command("systemctl", "show", "--property=Version")  # answered after the reset
        node.wait_until(is_group_kill_enabled, f"memory.oom.group after {command}")
