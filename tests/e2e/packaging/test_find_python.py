"""scripts/find-python, on a PATH whose python3 is too old."""

import os
import shutil
import subprocess
import sys

import pytest

from testing import node

INTERPRETER = os.path.realpath(sys.executable)


@pytest.fixture
def find_python(tmp_path):
    """Run a copy of the script, away from the checkout's .venv, with `tmp_path` as HOME."""
    (bin_directory := tmp_path / "bin").mkdir()
    (bin_directory / "dirname").symlink_to(shutil.which("dirname"))
    (bin_directory / "python3").symlink_to(shutil.which("false"))
    script = shutil.copy(node.REPOSITORY_ROOT / "scripts/find-python", bin_directory)

    def run_script(*prefix, **variables):
        environment = {"PATH": str(bin_directory), "HOME": str(tmp_path), **variables}
        return subprocess.run([*prefix, script], env=environment, capture_output=True, text=True)

    return run_script


@pytest.fixture
def find_home_python(node, find_python):
    """As `find_python`, with the host's interpreters in /usr/local and /opt hidden."""
    script = 'for path in /usr/local/bin /opt; do "$1" -t tmpfs tmpfs $path; done; exec "$2"'
    prefix = [shutil.which("unshare"), "--mount", "/bin/sh", "-ec", script, "-"]
    return lambda: find_python(*prefix, shutil.which("mount"))


@pytest.mark.parametrize(
    "prefix",
    [
        ".",
        ".pyenv/versions/3.15.1",
        ".local/share/uv/python/cpython-3.15.1-linux-x86_64-gnu",
        "miniconda3",
        "miniforge3/envs/my env",
        ".conda/envs/work",
    ],
)
def test_default_directories_are_searched(find_home_python, tmp_path, prefix):
    stub = tmp_path / prefix / "bin/python3.15"
    stub.parent.mkdir(parents=True, exist_ok=True)
    stub.write_text('#!/bin/sh\necho "$0"\n')
    stub.chmod(0o755)
    assert find_home_python().stdout == f"{stub}\n"


def test_a_missing_interpreter_is_reported(find_home_python):
    result = find_home_python()
    assert (result.returncode, result.stdout) == (1, "")
    assert "needs Python 3.15 or later" in result.stderr


def test_a_virtual_environment_resolves_to_its_interpreter(find_python):
    assert find_python(PYTHON=sys.executable).stdout == f"{INTERPRETER}\n"


def test_an_unsupported_choice_is_rejected(find_python):
    result = find_python(PYTHON="python3")
    assert result.returncode == 1
    assert "PYTHON=python3 is not Python 3.15" in result.stderr
