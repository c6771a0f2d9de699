"""The previous release, installed as a service would be. `scripts/install upgrade` prepares it."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from testing import node as node_harness
from testing.node import REPOSITORY_ROOT, TOOLS_DIRECTORY, run_command
from testing.runtimes import CriShim

PREFIX = Path("/opt/cri-shim")
COMMAND = Path("/usr/local/bin/cri-shim")
# A node has no systemd: each systemctl command is printed, and waits for the test to perform it.
SUDO_STUB = """
sudo() {
  if [[ $1 == systemctl ]]; then echo "$*"; read -r; else PATH=/usr/bin:/bin "$@" </dev/null; fi
}
"""


class InstalledDaemon(CriShim):
    """Runs the release that COMMAND links to, as the systemd unit does."""

    def write_config(self):
        return [COMMAND, *super().write_config()[1:]]


class Installation:
    """/opt/cri-shim, in mounts that only the node sees."""

    def __init__(self, stack):
        self._stack = stack
        for directory in (PREFIX.parent, COMMAND.parent):
            upper = node_harness.create_temporary_directory("upper")
            work = node_harness.create_temporary_directory("work")
            options = f"lowerdir={directory},upperdir={upper},workdir={work}"
            self.mount("-t", "overlay", "-o", options, "overlay", directory)
        self.mount("-t", "tmpfs", "tmpfs", "/etc/systemd/system")
        run_command("rm", "-rf", PREFIX, COMMAND)
        run_command("cp", "--archive", TOOLS_DIRECTORY / "previous-release/venv", PREFIX)
        COMMAND.symlink_to(PREFIX / "bin/cri-shim")
        self.old_interpreter = (PREFIX / "bin/python").resolve()

    def mount(self, *arguments):
        run_command("mount", *arguments)
        self._stack.callback(run_command, "umount", "--lazy", arguments[-1])

    def create_daemon(self, registry, **settings):
        daemon = InstalledDaemon(registry.address, **settings)
        self._stack.callback(lambda: print(daemon.log))
        return self._stack.enter_context(daemon)

    def run_documented_upgrade(self, restart_service):
        """Run the commands under "Upgrading" in docs/install.md, in a copy of the checkout."""
        manual = (REPOSITORY_ROOT / "docs/install.md").read_text()
        commands = re.search(r"### Upgrading\n.*?```sh\n(.*?)```", manual, re.DOTALL)[1]
        source = node_harness.create_temporary_directory("source")
        names = ["pyproject.toml", "README.md", "LICENSE", "cri_shim", "packaging", "protos"]
        run_command("cp", "-r", *(REPOSITORY_ROOT / name for name in [*names, "scripts"]), source)
        environment = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(source),
            "PYTHON": sys.executable,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(TOOLS_DIRECTORY / "wheels"),
            "PIP_COMPILE": "0",
        }
        with subprocess.Popen(
            [shutil.which("bash"), "-c", SUDO_STUB + commands],
            cwd=source,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as shell:
            for line in shell.stdout:
                if line == "systemctl restart cri-shim\n":
                    restart_service()
                if line.startswith("systemctl "):
                    print(file=shell.stdin, flush=True)
        assert shell.returncode == 0, "the upgrade failed; `scripts/install upgrade` updates wheels"
        assert [path.name for path in PREFIX.glob("lib/python*")] == [
            f"python{sys.version_info.major}.{sys.version_info.minor}"
        ]

    def remove_old_module(self, relative_path):
        """Delete `relative_path` in the old package, as an in-place `pip install` can."""
        (path,) = PREFIX.glob(f"lib/python*/site-packages/cri_shim/{relative_path}")
        path.unlink()

    def remove_old_standard_library(self):
        """Hide the old Python's standard library, as if that Python had been uninstalled."""
        script = "import sysconfig; print(sysconfig.get_path('stdlib'))"
        self.mount("-t", "tmpfs", "tmpfs", run_command(self.old_interpreter, "-c", script).strip())


@pytest.fixture(scope="module")
def installation(node, _shared):
    if not (TOOLS_DIRECTORY / "previous-release/.commit").exists():
        pytest.skip("needs the previous release: run `scripts/install upgrade` in a full clone")
    _shared.close()  # two daemons would share the bridge
    with ExitStack() as stack:
        yield Installation(stack)
