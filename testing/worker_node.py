"""An additional cluster node: a registry, a runtime and a kubelet in a nested node."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from testing import node
from testing.client import Client
from testing.kubelet import Kubelet
from testing.processes import list_processes
from testing.registry import Registry
from testing.runtimes import RUNTIMES, CriRuntime


class WorkerNode:
    """A node whose runtime is configured like `template`. Its registry has the fixture images."""

    def __init__(
        self,
        node_number: int,
        template: CriRuntime,
        cluster_directory: Path,
        kubelet_config: Mapping[str, Any],
    ) -> None:
        self.name = f"node{node_number}"
        self.address = f"10.99.0.{node_number}"
        self.cni_subnet = f"10.{200 + node_number}.0.0/16"
        settings = {"runtime": template.runtime, "network": template.network, "toml": template.toml}
        self._arguments = {
            "name": self.name,
            "address": self.address,
            "cluster_directory": str(cluster_directory),
            "kubelet_config": kubelet_config,
            "runtime_name": template.name,
            "settings": settings | {"cni_subnet": self.cni_subnet},
        }

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [node.NODE_COMMAND, sys.executable, "-m", __name__, json.dumps(self._arguments)],
            cwd=node.REPOSITORY_ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._process.stdout
        if not (socket := self._process.stdout.readline().strip()):
            raise RuntimeError(f"{self.name} exited with {self._process.wait()}")
        (self.pid,) = (
            process.pid for process in list_processes() if process.parent_pid == self._process.pid
        )
        self.cri = Client(f"/proc/{self.pid}/root{socket}")
        return self

    def __exit__(self, *_: object) -> None:
        self.cri.channel.close()
        self._process.communicate()

    def run_command(self, *command: str) -> str:
        """Run `command` in this node's network namespace, and return its stdout."""
        return node.run_command("nsenter", f"--target={self.pid}", "--net", *command)

    def join_bridge(self, bridge: str) -> None:
        """Attach the node to `bridge` with a veth pair, and start its kubelet."""
        peer = ("peer", "name", "eth0", "netns", str(self.pid))
        node.run_command(
            "ip", "link", "add", self.name, "up", "master", bridge, "type", "veth", *peer
        )
        self.run_command("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        self.run_command("ip", "link", "set", "eth0", "up")
        print("join", file=self._process.stdin, flush=True)


def _run_node(
    name: str,
    address: str,
    cluster_directory: str,
    kubelet_config: Mapping[str, Any],
    runtime_name: str,
    settings: Mapping[str, Any],
) -> None:
    """Run in the nested node until stdin closes. Its child processes end with the node."""
    with Registry() as registry:
        runtime = RUNTIMES[runtime_name](registry.address, **settings).start()
        print(runtime.socket, flush=True)
        if sys.stdin.readline():
            Kubelet(name, address, runtime.socket, Path(cluster_directory), kubelet_config).start()
            sys.stdin.read()


if __name__ == "__main__":
    _run_node(**json.loads(sys.argv[1]))
