"""Launchers for cri-shim and its peers. Each has its own directories, socket and pod CIDR."""

import itertools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

from testing import node, processes
from testing.client import Client

NRI_SOCKET = Path("/var/run/nri/nri.sock")
"""The default of every runtime. A node has its own /run."""
_instance_counter = itertools.count()


class CriRuntime:
    """One CRI runtime in the current node. As a context manager it starts, and cleans up."""

    name: ClassVar[str]

    def __init__(
        self,
        registry: str,
        *,
        runtime: str = "runc",
        network: str = "bridge",
        toml: str = "",
        flags: Sequence[str | Path] = (),
        env: Mapping[str, str] | None = None,
        cni_subnet: str = "",
        has_nri: bool = False,
    ) -> None:
        """Configure a runtime for which the address `registry` mirrors every other registry.

        `runtime` is the OCI runtime. `network` applies only to cri-shim: the peers always use CNI,
        with `cni_subnet`. `toml`, `flags` and `env` extend the configuration, command line and
        environment. `has_nri` turns on a peer's NRI, at NRI_SOCKET, where cri-shim's is by default.
        """
        self.registry = registry
        self.network = network
        self.runtime = node.find_executable(runtime) or runtime
        self.toml = toml
        self.has_nri = has_nri
        self.flags = flags
        self.env = dict(env or {})
        self.directory = node.create_temporary_directory(self.name)
        self.root = self.directory / "root"
        self.state = Path("/run", self.directory.name)
        self.socket = Path(f"/run/{self.directory.name}.sock")
        self.config = self.directory / "config.toml"
        self.log_path = self.directory / "log"
        self.hosts_dir = self.directory / "hosts"
        self.cni_conf_dir = self.directory / "cni"
        self.cri = Client(self.socket)
        self.process: subprocess.Popen[bytes] | None = None
        instance_index = next(_instance_counter) % 100
        self.cni_bridge = f"cni{instance_index}"
        self.cni_subnet = cni_subnet or f"10.{100 + instance_index}.0.0/16"
        _write_file(self.cni_conf_dir / "10-bridge.conflist", json.dumps(self._build_cni_config()))
        self.route_registry("_default", registry)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def write_config(self) -> list[str | Path]:
        """Write the configuration files, and return the command line."""
        raise NotImplementedError

    @property
    def pid(self) -> int:
        assert self.process, "not started"
        return self.process.pid

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def route_registry(self, host: str, address: str) -> None:
        """Send pulls from `host` to `address`, over plain HTTP."""
        _write_file(self.hosts_dir / host / "hosts.toml", f'server = "http://{address}"\n')

    def trust_registry(self, address: str, certificate: Path) -> None:
        """Send pulls from `address` over HTTPS, verified with the CA `certificate`."""
        settings = f'server = "https://{address}"\nca = "{certificate}"\n'
        _write_file(self.hosts_dir / address / "hosts.toml", settings)

    def spawn_process(self) -> subprocess.Popen[bytes]:
        """Start the process, without waiting for it to serve."""
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.write_config(), *self.flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.env,
            )
        return self.process

    def start(self) -> Self:
        """Start the process and wait until it serves. Raise RuntimeError if it exits."""
        self.spawn_process()
        # Benchmarks time this, so the interval is short. Under emulation, that would starve it.
        interval = 0.003 if node.SLOWDOWN == 1 else 1
        description = f"{self.name} to serve"
        node.wait_until(
            lambda: not self.is_running or self._is_serving(), description, max_interval=interval
        )
        if not self.is_running:
            raise RuntimeError(f"{self.name} exited at start:\n{self.log[-4000:]}")
        node.wait_until(self.cri.is_serving, f"a connection to {self.name}")
        return self

    def stop(self, signal_number: int = signal.SIGTERM) -> int:
        """Send `signal_number` to the daemon only, and return its exit status."""
        assert self.process, "not started"
        self.process.send_signal(signal_number)
        return self.process.wait(node.DEFAULT_TIMEOUT)

    def kill(self) -> None:
        """End the daemon with SIGKILL."""
        self.stop(signal.SIGKILL)

    def list_helper_processes(self) -> list[processes.ProcessInfo]:
        """Return the keepers, shims and monitors, whose command lines name our directory."""
        daemon_pid = self.pid if self.is_running else 0
        all_processes = processes.list_processes()
        return [
            process
            for process in all_processes
            if self.directory.name in process.command and process.pid != daemon_pid
        ]

    def close(self) -> None:
        """Remove every pod, then end the daemon and its helper processes."""
        try:
            if self.cri.pod_ids and not self.is_running:
                self.start()
            if self.is_running:
                for pod in self.cri.ListPodSandbox().items:
                    self.cri.remove_pod(pod.id)
                self.stop()
        finally:
            if self.is_running:
                self.kill()
            processes.kill_processes(process.pid for process in self.list_helper_processes())
            self.cri.channel.close()
            subprocess.run(["ip", "link", "delete", self.cni_bridge], capture_output=True)

    def _is_serving(self) -> bool:
        if not node.is_socket_listening(self.socket):
            return False
        probe = Client(self.socket)  # a new channel has no reconnection back-off
        with probe.channel:
            return probe.is_serving()

    def _build_cni_config(self) -> dict[str, object]:
        ranges = [[{"subnet": self.cni_subnet}]]
        routes = [{"dst": "0.0.0.0/0"}]
        bridge = {
            "type": "bridge",
            "bridge": self.cni_bridge,
            "isGateway": True,
            "ipMasq": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "ranges": ranges, "routes": routes},
        }
        portmap = {"type": "portmap", "capabilities": {"portMappings": True}}
        return {"cniVersion": "1.0.0", "name": self.cni_bridge, "plugins": [bridge, portmap]}


class CriShim(CriRuntime):
    """The cri-shim of this environment."""

    name = "cri-shim"

    def write_config(self) -> list[str | Path]:
        self.config.write_text(self.toml)
        settings: dict[str, str | Path] = {
            "--config": self.config,
            "--socket": self.socket,
            "--root": self.root,
            "--state": self.state,
            "--runtime": self.runtime,
            "--network": self.network,
            "--cni-conf-dir": self.cni_conf_dir,
            "--cni-bin-dir": node.get_cni_plugin_directory(),
            "--hosts-dir": self.hosts_dir,
        }
        command = Path(sys.executable).with_name("cri-shim")
        return [command, "serve", *itertools.chain(*settings.items())]


class Containerd(CriRuntime):
    """The containerd 2 on PATH."""

    name = "containerd"

    def write_config(self) -> list[str | Path]:
        systemd = json.dumps(node.get_cgroup_driver() == "systemd")
        self.config.write_text(f"""
            version = 3
            root = "{self.root}"
            state = "{self.state}"
            grpc.address = "{self.socket}"
            debug.level = "warn"
            [plugins."io.containerd.nri.v1.nri"]
            disable = {json.dumps(not self.has_nri)}
            [plugins."io.containerd.cri.v1.images"]
            registry.config_path = "{self.hosts_dir}"
            [plugins."io.containerd.cri.v1.runtime"]
            restrict_oom_score_adj = true
            disable_hugetlb_controller = false
            cni.bin_dirs = ["{node.get_cni_plugin_directory()}"]
            cni.conf_dir = "{self.cni_conf_dir}"
            [plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            options.BinaryName = "{self.runtime}"
            options.Root = "{self.state}-oci"
            options.SystemdCgroup = {systemd}
            {self.toml}
        """)
        _create_cadvisor_symlink(Path("/run/containerd/containerd.sock"), self.socket)
        return [node.require_executable("containerd"), "--config", self.config]


class Crio(CriRuntime):
    """The CRI-O on PATH."""

    name = "crio"

    def trust_registry(self, address: str, certificate: Path) -> None:
        """Restart with `certificate` as a system CA: CRI-O's certs.d is shared with the host."""
        self.env["SSL_CERT_FILE"] = str(certificate)
        self.stop()
        self.start()

    def write_config(self) -> list[str | Path]:
        registries = self.directory / "registries.conf"
        policy = self.directory / "policy.json"
        mirror = '[[registry]]\nprefix = "{}"\nlocation = "{}"\ninsecure = true\n'
        hosts = ("registry.k8s.io", "gcr.io", "k8s.gcr.io", "docker.io", self.registry)
        registries.write_text("".join(mirror.format(host, self.registry) for host in hosts))
        policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        handler = Path(self.runtime).name
        self.config.write_text(f"""
            [crio]
            root = "{self.root}"
            runroot = "{self.state}"
            storage_driver = "overlay"
            log_dir = "{self.directory}/logs"
            clean_shutdown_file = "{self.directory}/clean.shutdown"
            version_file = "{self.directory}/version"
            api = {{listen = "{self.socket}", stream_port = "0"}}
            image.signature_policy = "{policy}"
            network.network_dir = "{self.cni_conf_dir}"
            network.plugin_dirs = ["{node.get_cni_plugin_directory()}"]
            nri.enable_nri = {json.dumps(self.has_nri)}
            [crio.runtime]
            cgroup_manager = "{node.get_cgroup_driver()}"
            default_runtime = "{handler}"
            log_level = "warn"
            enable_pod_events = true
            pinns_path = "{node.require_executable("pinns")}"
            container_exits_dir = "{self.state}/exits"
            container_attach_socket_dir = "{self.state}/attach"
            namespaces_dir = "{self.state}/ns"
            {self.toml}
            [crio.runtime.runtimes.{handler}]
            runtime_path = "{self.runtime}"
            runtime_root = "{self.state}-oci"
            monitor_path = "{node.require_executable("conmon")}"
            monitor_cgroup = "pod"
        """)
        _create_cadvisor_symlink(Path("/run/crio/crio.sock"), self.socket)
        files: list[str | Path] = ["--config", self.config, "--registries-conf", registries]
        return [node.require_executable("crio"), *files, "--config-dir", ""]


RUNTIMES: dict[str, type[CriRuntime]] = {
    runtime_class.name: runtime_class for runtime_class in (CriShim, Containerd, Crio)
}


def _write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _create_cadvisor_symlink(link: Path, socket: Path) -> None:
    link.parent.mkdir(exist_ok=True)
    if not link.exists():
        link.unlink(missing_ok=True)
        link.symlink_to(socket)
