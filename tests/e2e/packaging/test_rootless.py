"""A node of an ordinary user: conformance/guest --systemd pytest --slow THIS_FILE"""

import os
import pwd
import shutil
import sys
from pathlib import Path

import pytest

from testing import node
from testing.client import Client

pytestmark = pytest.mark.slow
USER = "tenant"


def run_as_user(*command):
    runtime = f"XDG_RUNTIME_DIR=/run/user/{pwd.getpwnam(USER).pw_uid}"
    return node.run_command("runuser", "-u", USER, "--", "env", runtime, *command)


def run_on_node(*command):
    """Run a command in the rootless node's namespaces, in the way that the docs show."""
    state = Path(f"/run/user/{pwd.getpwnam(USER).pw_uid}/cri-shim-node")
    enter = ["nsenter", "--target", (state / "child_pid").read_text(), "--preserve-credentials"]
    enter += ["--user", "--mount", "--net", "--pid", "--cgroup", "--uts", "--ipc"]
    return run_as_user(
        f"ROOTLESSKIT_STATE_DIR={state}", *enter, "env", "-C", node.REPOSITORY_ROOT, *command
    )


@pytest.fixture(scope="module")
def home(registry):
    if node.get_cgroup_driver() != "systemd":
        pytest.skip("needs conformance/guest --systemd")
    home = node.create_temporary_directory("users") / USER
    node.run_command("useradd", "--create-home", "--home-dir", home, USER)
    # What udev and an installation would have done.
    node.run_command(
        "modprobe", "-a", "tun", "bridge", "veth", "nf_tables", "nft_masq", "nft_chain_nat"
    )
    for device in ("net/tun", "null", "zero", "full", "random", "urandom", "tty", "ptmx"):
        os.chmod(f"/dev/{device}", 0o666)
    for directory in Path(sys.executable).resolve().parents:
        directory.chmod(directory.stat().st_mode | 0o005)
    for name in ("cri-shim", "runc"):
        node.run_command("ln", "-sf", node.require_executable(name), "/usr/local/bin/")
    shutil.copy(node.REPOSITORY_ROOT / "packaging/cri-shim-rootless.service", "/etc/systemd/user")
    Path("/etc/systemd/user.conf").write_text("[Manager]\nDefaultTimeoutStartSec=600")
    for lock in node.TOOLS_DIRECTORY.glob("cache/*.lock"):
        lock.chmod(0o666)
    Path("/run/nologin").unlink(missing_ok=True)
    node.run_command("loginctl", "enable-linger", USER)
    node.run_command("systemctl", "start", f"user@{pwd.getpwnam(USER).pw_uid}")
    return home


@pytest.fixture(scope="module")
def cri(home):
    try:
        run_as_user("systemctl", "--user", "enable", "--now", "cri-shim-rootless")
        uid = pwd.getpwnam(USER).pw_uid
        yield Client(f"/run/user/{uid}/cri-shim/cri-shim.sock")
    finally:
        print(node.run_command("journalctl", "--lines=40"))


def test_a_pod_runs_with_files_in_the_users_directories(cri, home):
    assert "Hello from demo" in run_as_user("cri-shim", "demo")
    assert "serves /run/user/" in run_on_node("cri-shim", "doctor")
    assert (home / ".local/share/cri-shim/state.db").owner() == USER
    assert not os.listdir("/var/lib/cri-shim")


def test_lifecycle_conformance_cases_pass(cri, home):
    suites = [f"conformance/suite/test_{name}.py" for name in ("pods", "containers")]
    suites += ["conformance/suite/test_network.py::test_pods_reach_each_other"]
    suites += ["conformance/suite/test_resources.py", "-k", "not resources or limits_at_creation"]
    environment = [f"CRI_NODE={home}", "CRI_SLOWDOWN=10", "PYTEST_TIMEOUT=1800"]
    options = ["-q", "-p", "no:cacheprovider", f"--cri={cri.socket_path}"]
    print(run_on_node("env", *environment, sys.executable, "-m", "pytest", *options, *suites))


def test_reset_deletes_files_of_subordinate_ids(cri, home):
    run_as_user("systemctl", "--user", "disable", "--now", "cri-shim-rootless")
    scope = ["systemd-run", "--user", "--scope", "-p", "Delegate=yes"]
    run_as_user(*scope, "cri-shim", "rootless", "cri-shim", "reset", "--network", "bridge", "--yes")
    assert not (home / ".local/share/cri-shim").exists()
