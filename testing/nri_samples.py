"""Runs the sample plugins of github.com/containerd/nri, which must be on PATH as nri-NAME."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from testing import node
from testing.runtimes import NRI_SOCKET


@contextmanager
def run_sample_plugin(name: str, index: int, *arguments: str) -> Iterator[Path]:
    """Run nri-`name` with `index` and `arguments`, and yield its log once it has connected."""
    log_path = node.create_temporary_directory("nri") / "log"
    socket_flag = "-socket" if name in ("template", "ulimit-adjuster") else "-socket-path"
    options = [f"-idx={index:02}", f"{socket_flag}={NRI_SOCKET}", *arguments]
    command = [node.require_executable(f"nri-{name}"), *options]
    with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            node.wait_until(
                lambda: "Started plugin" in log_path.read_text() or process.poll() is not None,
                f"the plugin {name} to start",
            )
            if process.poll() is not None:
                raise RuntimeError(f"the plugin {name} exited: {log_path.read_text()}")
            yield log_path
        finally:
            process.kill()
