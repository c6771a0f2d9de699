"""Selecting the runtime backend for a pod."""

import os
from dataclasses import replace

from cri_shim import layout
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.config.settings import Config
from cri_shim.runtime.backend import RuntimeBackend
from cri_shim.runtime.gvisor import GvisorBackend
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.runtime.oci_backend import OciBackend
from cri_shim.runtime.oci_cli import OciCli
from cri_shim.runtime.task_monitor import TaskMonitor


class BackendRegistry:
    """Creates backends on demand, and shares each among the pods that have the same runtime."""

    def __init__(
        self, config: Config, cgroups: CgroupManager, keeper: KeeperClient, monitor: TaskMonitor
    ) -> None:
        self._runtimes_directory = config.state / layout.RUNTIMES_DIRECTORY
        self._timeout_seconds = config.pods.runtime_timeout
        self._cgroups = cgroups
        self._keeper = keeper
        self._monitor = monitor
        self._backends: dict[tuple[str, tuple[str, ...], bool, bool], RuntimeBackend] = {}

    def get_backend(
        self,
        runtime_path: str,
        arguments: tuple[str, ...],
        *,
        is_systemd_cgroup: bool,
        is_vm_isolated: bool,
    ) -> RuntimeBackend:
        """Return the backend for `runtime_path` with its global `arguments`, and a driver."""
        key = runtime_path, arguments, is_systemd_cgroup, is_vm_isolated
        if key not in self._backends:
            state_directory = str(self._runtimes_directory / os.path.basename(runtime_path))
            cli = OciCli(
                runtime_path, state_directory, is_systemd_cgroup, self._timeout_seconds, arguments
            )
            cgroups = replace(self._cgroups, is_systemd=is_systemd_cgroup)
            backend_class = GvisorBackend if is_vm_isolated else OciBackend
            self._backends[key] = backend_class(cli, cgroups, self._keeper, self._monitor)
        return self._backends[key]

    def reconfigure(self, config: Config) -> None:
        """Apply `config.pods.runtime_timeout` to all backends, including those of running pods."""
        self._timeout_seconds = config.pods.runtime_timeout
        for backend in self._backends.values():
            backend.set_timeout(self._timeout_seconds)
