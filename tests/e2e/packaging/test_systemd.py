"""The unit, under a real systemd: conformance/guest --systemd pytest --slow THIS_FILE"""

import os
import shutil
import signal
import site
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from testing import node
from testing.client import Client
from testing.cluster import Cluster
from testing.processes import list_processes

pytestmark = pytest.mark.slow
PREFIX = Path("/opt/cri-shim")
SOCKET = Path("/run/cri-shim/cri-shim.sock")
COMMAND = Path("/usr/local/bin/cri-shim")
COUNTER_SCRIPT = "i=0; while :; do echo $((i++)); sleep 0.5; done"


def run_systemctl(*arguments):
    return node.run_command("systemctl", *arguments).strip()


def get_unit_property(name):
    return run_systemctl("show", "--value", "--property", name, "cri-shim")


def install_version(version):
    """Install the checkout as `version`, with a distinct keeper hash. pip has no network here."""
    node.run_command(sys.executable, "-m", "venv", "--without-pip", PREFIX)
    (packages,) = PREFIX.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(packages / "cri_shim", ignore_errors=True)
    shutil.copytree(node.REPOSITORY_ROOT / "cri_shim", packages / "cri_shim")
    for name in ("__init__.py", "keeper/__init__.py"):
        with (packages / "cri_shim" / name).open("a") as source:
            source.write(f"__version__ = {version!r}\n")
    COMMAND.unlink(missing_ok=True)
    script = "from cri_shim.cli.entry_point import main\nmain()\n"
    COMMAND.write_text(f"#!{PREFIX}/bin/python\n{script}")
    COMMAND.chmod(0o755)


def list_keeper_pids():
    return [
        process.pid for process in list_processes() if "cri_shim.keeper.server" in process.command
    ]


@pytest.fixture(scope="module")
def cri(registry):
    if node.get_cgroup_driver() != "systemd":
        pytest.skip("needs conformance/guest --systemd")
    install_version("1.0")
    shutil.copy(node.REPOSITORY_ROOT / "packaging/cri-shim.service", "/etc/systemd/system")
    assert node.run_command("systemd-analyze", "verify", "cri-shim.service") == ""
    Path("/etc/cri-shim").mkdir(exist_ok=True)
    config = f'network = "bridge"\nruntime = "{node.require_executable("runc")}"\n'
    Path("/etc/cri-shim/config.toml").write_text(config)
    # The guest is too slow for the usual limit on a start.
    Path("/etc/systemd/system/cri-shim.service.d").mkdir()
    Path("/etc/systemd/system/cri-shim.service.d/slow.conf").write_text("[Service]\nTimeoutSec=600")
    run_systemctl("enable", "--now", "cri-shim")
    client = Client(SOCKET, f"{registry.address}/library/busybox:latest")
    assert client.Version().runtime_version == "1.0"  # at once, since the unit is ready
    client.pull_image()
    yield client
    print(node.run_command("journalctl", "--unit=cri-shim", "--lines=40"))


@pytest.fixture
def counter(cri):
    """A container that must outlive the test, with no line of its output lost."""
    container = cri.start_container(cri.run_default_pod(), COUNTER_SCRIPT)
    before = cri.get_container_status(container)
    yield Path(before.log_path)
    node.wait_until(cri.is_serving, "the daemon")
    assert cri.get_container_status(container) == before
    wait_for_log_growth(Path(before.log_path))
    numbers = cri.read_logs(container).split()
    assert numbers == [str(number) for number in range(len(numbers))]
    cri.remove_created_pods()


def wait_for_log_growth(log):
    size = log.stat().st_size
    node.wait_until(lambda: log.stat().st_size > size, "more output")


def test_containers_and_logs_outlive_a_stop_and_a_restart(counter):
    run_systemctl("stop", "cri-shim")
    assert get_unit_property("Result") == "success"
    assert not Path("/sys/fs/cgroup/system.slice/cri-shim.service").exists()
    wait_for_log_growth(counter)
    run_systemctl("start", "cri-shim")
    run_systemctl("restart", "cri-shim")


def test_the_watchdog_replaces_a_hung_daemon(counter):
    stopped_pid = get_unit_property("MainPID")
    os.kill(int(stopped_pid), signal.SIGSTOP)
    node.wait_until(
        lambda: get_unit_property("MainPID") not in (stopped_pid, "0"), "another daemon"
    )
    assert "Watchdog timeout" in node.run_command("journalctl", "--unit=cri-shim")


def test_reload_fails_on_a_bad_file(cri):
    drop_in = Path("/etc/cri-shim/config.d/handlers.toml")
    drop_in.parent.mkdir()
    drop_in.write_text('[handlers.other]\nruntme = "runc"')
    assert subprocess.run(["systemctl", "reload", "cri-shim"]).returncode == 1
    drop_in.write_text(f'[handlers.other]\nruntime = "{node.require_executable("runc")}"')
    run_systemctl("reload", "cri-shim")
    node.wait_until(lambda: len(cri.Status().runtime_handlers) == 2, "the new handler")


def test_an_upgrade_under_a_deployment_restarts_no_container(cri):
    labels = {"app": "count"}
    container = {"name": "count", "image": cri.image, "command": ["sh", "-c", COUNTER_SCRIPT]}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "count"}}

    with Cluster(SimpleNamespace(socket=SOCKET, name="cri-shim", network="bridge")) as cluster:

        def list_container_statuses():
            pods = cluster.get_object("pods")["items"]
            return [pod["status"].get("containerStatuses") for pod in pods]

        def get_runtime_version():
            node_info = cluster.get_object("node", "node")["status"]["nodeInfo"]
            return node_info["containerRuntimeVersion"]

        cluster.apply_objects(deployment | {"spec": spec})
        cluster.run_kubectl("rollout", "status", "deployment/count")
        before = list_container_statuses()
        keeper = list_keeper_pids()
        install_version("2.0")
        run_systemctl("restart", "cri-shim")
        cluster.wait_until(
            lambda: get_runtime_version() == "cri-shim://2.0", "kubelet to see the new release"
        )
        assert list_keeper_pids() != keeper
        assert list_container_statuses() == before
        numbers = cluster.run_kubectl("logs", "deployment/count").split()
        assert numbers == [str(number) for number in range(len(numbers))]


def test_reset_leaves_nothing(cri):
    cri.start_container(cri.run_default_pod())
    run_systemctl("disable", "--now", "cri-shim")
    node.run_command(COMMAND, "reset", "--yes")
    assert not list_keeper_pids()
    assert "cri-shim" not in run_systemctl(
        "list-units", "--state=active", "--type=service,scope,slice"
    )
    assert "cri-shim" not in Path("/sys/kernel/security/apparmor/profiles").read_text()
    assert not os.listdir("/var/lib/cri-shim")
