"""The package as users get it. These tests fetch packages, so run them with --no-node."""

import os
import shutil
import sys

import pytest

from testing import node

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to create a temporary node"),
    pytest.mark.outside_node,
    pytest.mark.timeout(300),
]

DEMO_SCRIPT = """
cd /
"$1/bin/cri-shim" serve --network bridge &
"$1/bin/python" -c 'import cri_shim; print(cri_shim.__file__)'
"$1/bin/cri-shim" demo --wait
"""


def run_uv(*arguments):
    return node.run_command(shutil.which("uv") or node.TOOLS_DIRECTORY / "uv/bin/uv", *arguments)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout's files as they are now, without any that git ignores, as a new repository."""
    directory = tmp_path_factory.mktemp("repository")
    git = (
        "git",
        f"--git-dir={directory}/.git",
        f"--work-tree={node.REPOSITORY_ROOT}",
        "-C",
        node.REPOSITORY_ROOT,
    )
    node.run_command("git", "init", "-q", directory)
    node.run_command(*git, "add", "--all")
    node.run_command(
        *git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"
    )
    node.run_command("git", "-C", directory, "checkout", "-q", "HEAD", "--", ".")
    return directory


def install_and_run_demo(requirement, venv):
    run_uv("venv", "--python", sys.executable, venv)
    run_uv("pip", "install", "--python", venv, requirement)
    output = node.run_command(node.NODE_COMMAND, "bash", "-ec", DEMO_SCRIPT, "-", venv)
    assert f"{venv}/lib/" in output
    assert "Hello from demo, as process 1" in output


def test_wheel_built_from_the_source_archive_runs_a_pod(repository, tmp_path):
    run_uv("build", "--python", sys.executable, "--out-dir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    install_and_run_demo(wheel, tmp_path / "venv")


def test_installation_from_a_git_url_runs_a_pod(repository, tmp_path):
    install_and_run_demo(f"git+file://{repository}", tmp_path / "venv")


def test_try_script_runs_a_pod_and_keeps_serving():
    script = """
    exec 3< <("$1" --installed)
    while read -r line <&3; do echo "$line"; [[ $line != Serving* ]] || break; done
    cri-shim demo
    """
    output = node.run_command(
        node.NODE_COMMAND, "bash", "-ec", script, "-", node.REPOSITORY_ROOT / "scripts/try"
    )
    assert output.count("Hello from demo") == 2
    assert "--container-runtime-endpoint unix:///run/cri-shim/cri-shim.sock" in output
