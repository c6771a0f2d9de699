"""The interface between the pod and container lifecycles and a low-level runtime."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import msgspec

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import Cgroup, CgroupManager
from cri_shim.cgroups.stats import CgroupUsage
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.oci.spec_resources import ResourceChange
from cri_shim.runtime.keeper_client import PendingRequest

type ExitReason = Literal["Completed", "Error", "OOMKilled", "StartError", "Unknown"]


class ExitStatus(msgspec.Struct, frozen=True):
    """How a task exited. It is stored in the container's record."""

    finished_at: int = msgspec.field(name="finished_at")
    code: int = msgspec.field(name="code")
    reason: ExitReason = msgspec.field(name="reason")
    message: str = msgspec.field(name="message", default="")


@dataclass(frozen=True, kw_only=True)
class BackendCapabilities:
    """What a backend supports. Callers test these fields, never the backend's type."""

    requires_pause_container: bool
    has_container_cgroups: bool
    """Whether each container has a host cgroup. If not, `get_stats` is the only usage source."""
    has_host_network_stack: bool
    """Whether the pod's loopback interface is the one in its network namespace on the host."""
    can_set_sysctls: bool
    can_join_pid_namespace: bool
    """Whether a container can join another container's PID namespace."""
    can_update_resources: bool
    can_checkpoint: bool
    can_create_task: bool
    """Whether `create_task` can give a task its PID and cgroup before its command runs."""


class Task:
    """The main process of a container or pause container. `TaskMonitor` keeps it current."""

    def __init__(
        self, task_id: str, backend: RuntimeBackend, cgroup: Cgroup, *, is_pause: bool = False
    ) -> None:
        self.id = task_id
        self.backend = backend
        self.cgroup = cgroup
        self.is_pause = is_pause
        self.pid = 0
        self.started_at = 0
        self.exit_status: ExitStatus | None = None
        self.start_finished = asyncio.Event()
        """Set when the creation or the start, whichever was requested, has succeeded or failed."""
        self.is_created = False
        """Whether the process exists, and waits for the runtime's `start`."""
        self.is_start_stored = False
        """Whether an earlier daemon has recorded the start."""
        self.start_error = ""
        """Why the start was aborted."""
        self.exited = asyncio.Event()
        self.needs_deletion = False
        """Whether the runtime may still have state or a cgroup for the task."""


@dataclass(frozen=True, kw_only=True)
class StartOptions:
    """The parameters of `RuntimeBackend.start_task`."""

    bundle_directory: Path
    log_path: str = ""
    """An empty path discards the output."""
    log_bytes_per_second: int = 0
    tty: bool = False
    stdin: bool = False
    root_owner: tuple[int, int] = (0, 0)
    """The host UID and GID of the container's root user."""
    restore_images_directory: Path | None = None
    """CRIU images to restore the process from, instead of running the spec's command."""


class StartedExec(NamedTuple):
    """A running exec process."""

    request: PendingRequest
    """Its next reply is the exit code."""
    terminal_fd: int | None
    """The pseudoterminal's master, which the caller must close."""
    pid: int


class RuntimeBackend(ABC):
    """Runs tasks with one runtime executable and one cgroup driver."""

    capabilities: ClassVar[BackendCapabilities]
    cgroups: CgroupManager

    @abstractmethod
    def set_timeout(self, timeout_seconds: float) -> None:
        """Limit each later call of the runtime to `timeout_seconds`."""

    @abstractmethod
    async def create_task(self, task: Task, options: StartOptions) -> None:
        """Create the process and cgroup of `task` from `options`, without running its command.

        It needs `can_create_task`, and `options` without a restore. It raises as `start_task` does.
        """

    @abstractmethod
    async def start_task(self, task: Task, options: StartOptions) -> None:
        """Start `task`, which is created if necessary, or join an earlier daemon's start.

        Raise RuntimeFailed if the start fails, and DeadlineExceeded if it times out.
        """

    @abstractmethod
    async def abort_task(self, task: Task, error_message: str) -> None:
        """End `task`, whose command has not run, as a failed start with `error_message`."""

    @abstractmethod
    async def recover_task(self, task: Task) -> None:
        """Update `task` with what only the runtime knows, such as an earlier daemon's `start`."""

    @abstractmethod
    async def start_pause_task(
        self, task: Task, bundle_directory: Path, features: RuntimeFeatures, *, has_netns: bool
    ) -> None:
        """Start a pod's pause `task`. `has_netns` is false for a pod on the host network."""

    @abstractmethod
    async def stop_task(self, task: Task, stop_signal: int | None, grace_seconds: float) -> None:
        """Send `stop_signal`, if any, and kill `task` if it still runs after `grace_seconds`."""

    @abstractmethod
    async def signal_task(self, task: Task, signal_number: int) -> None:
        """Send `signal_number` to the main process of `task`, unless that has exited."""

    @abstractmethod
    async def kill_task(self, task: Task) -> None:
        """Kill `task`, and return when it has exited and its output is in the log."""

    @abstractmethod
    async def delete_task(self, task: Task) -> None:
        """Remove the runtime's state and the cgroup of an exited `task`, with any process left."""

    @abstractmethod
    async def update_resources(
        self, task: Task, current: cri.LinuxContainerResources, change: ResourceChange
    ) -> cri.LinuxContainerResources:
        """Apply `change` to a running `task`, and return it merged into `current`."""

    @abstractmethod
    async def restore_unified_resources(
        self, task: Task, resources: cri.LinuxContainerResources
    ) -> None:
        """Write `resources.unified` to the cgroup of `task` again, after systemd has reset it."""

    @abstractmethod
    async def pause_task(self, task: Task) -> None:
        """Freeze all processes of `task`."""

    @abstractmethod
    async def resume_task(self, task: Task) -> None:
        """Thaw `task`. Raise RuntimeFailed if it is not frozen."""

    @abstractmethod
    async def checkpoint_task(
        self,
        task: Task,
        images_directory: Path,
        work_directory: Path,
        timeout_seconds: float,
        *,
        allow_tcp: bool,
    ) -> None:
        """Dump a paused `task` into `images_directory`, and leave it paused.

        An established TCP connection fails the dump, unless `allow_tcp`.
        """

    @abstractmethod
    def start_exec(
        self, task: Task, process_spec: bytes, stdio_fds: Mapping[int, int], *, tty: bool
    ) -> AbstractAsyncContextManager[StartedExec]:
        """Start the OCI process `process_spec` in `task`, with `stdio_fds` by stream number.

        Leaving the context before the process has exited kills it.
        """

    @abstractmethod
    async def get_stats(self, task: Task) -> CgroupUsage:
        """Return the CPU, memory and process usage of `task` as the runtime reports it."""

    @abstractmethod
    def parse_runtime_error(self, log_text: str) -> str:
        """Return the error message in `log_text`, the runtime's log of a failed command."""
