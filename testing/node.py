"""Helpers for code that runs in the temporary node of `conformance/node`."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
TOOLS_DIRECTORY = REPOSITORY_ROOT / ".tools"
NODE_COMMAND = REPOSITORY_ROOT / "conformance/node"
# conformance/guest sets CRI_SLOWDOWN, because emulation is slow.
SLOWDOWN = float(os.environ.get("CRI_SLOWDOWN", "1"))
DEFAULT_TIMEOUT = 30.0 * SLOWDOWN


def is_in_test_node() -> bool:
    """Return whether this process runs in a temporary node."""
    return "CRI_NODE" in os.environ


def enter_test_node(command: Sequence[str] = sys.orig_argv) -> NoReturn:
    """Replace this process with the Python command line `command`, run in a new node."""
    os.execv(NODE_COMMAND, [str(NODE_COMMAND), sys.executable, *command[1:]])


def create_temporary_directory(prefix: str) -> Path:
    """Create a world-searchable directory named after `prefix`, which is deleted with the node."""
    directory = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=os.environ.get("CRI_NODE")))
    directory.chmod(0o755)
    return directory


def find_executable(name: str) -> str | None:
    """Return the path of the executable `name`, or None. A node's PATH already has .tools/bin."""
    return shutil.which(
        name,
        path=None if is_in_test_node() else f"{TOOLS_DIRECTORY}/bin:{os.environ['PATH']}:/sbin",
    )


def require_executable(name: str) -> str:
    """Return the path of the executable `name`. Raise FileNotFoundError if it is missing."""
    if path := find_executable(name):
        return path
    raise FileNotFoundError(
        f"{name} is not on PATH; scripts/install installs the tests' dependencies"
    )


def get_cni_plugin_directory() -> Path:
    """Return the directory of the CNI plugins: those in .tools, or else the distribution's."""
    return TOOLS_DIRECTORY / "cni" if (TOOLS_DIRECTORY / "cni").exists() else Path("/usr/lib/cni")


def get_cgroup_driver() -> str:
    """Return "systemd" if systemd is running, or else "cgroupfs"."""
    return "systemd" if Path("/run/systemd/system").exists() else "cgroupfs"


def is_cgroup_v2() -> bool:
    """Return whether the node has the unified cgroup hierarchy."""
    return Path("/sys/fs/cgroup/cgroup.controllers").exists()


def find_free_port() -> int:
    """Return a TCP port that is unused on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_socket_listening(path: Path) -> bool:
    """Return whether the unix socket at `path` accepts connections."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(str(path)) == 0


def is_port_listening(port: int, host: str = "127.0.0.1") -> bool:
    """Return whether TCP `port` on `host` accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def run_command(*command: str | Path, stdin: str | None = None) -> str:
    """Run `command` with the input `stdin`, and return its stdout.

    Raise RuntimeError, with the command's output, if it fails.
    """
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if result.returncode:
        command_line = " ".join(map(str, command))
        raise RuntimeError(
            f"{command_line} exited with {result.returncode}: {result.stderr or result.stdout}"
        )
    return result.stdout


@contextmanager
def freeze_filesystem(directory: Path) -> Iterator[None]:
    """Block writes to the filesystem that is mounted at `directory`."""
    assert os.path.ismount(directory)
    run_command("fsfreeze", "--freeze", directory)
    try:
        yield
    finally:
        run_command("fsfreeze", "--unfreeze", directory)


def wait_until[T](
    condition: Callable[[], T | None],
    description: str = "",
    timeout: float = DEFAULT_TIMEOUT,
    *,
    max_interval: float = 0.1,
) -> T:
    """Poll `condition` until it returns a true value, and return that value.

    The interval grows to `max_interval` seconds. After `timeout` seconds, raise TimeoutError with
    `description`.
    """
    deadline = time.monotonic() + timeout
    interval = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {description or condition}")
        time.sleep(interval)
        interval = min(interval * 1.5, max_interval)
    return result
