"""A pod in memory, with its CRI list item serialized at each change."""

import asyncio
from pathlib import Path
from typing import override

from structlog.contextvars import bind_contextvars

from cri_shim import layout
from cri_shim.api import cri_pb2 as cri
from cri_shim.config.settings import Config
from cri_shim.errors import InvalidState, Unsupported
from cri_shim.linux.namespaces import NETNS_DIRECTORY, NamespaceType
from cri_shim.pods.object_index import IndexedObject
from cri_shim.pods.records import PodRecord
from cri_shim.runtime.backend import RuntimeBackend, Task
lazy from cri_shim.pods.container import Container


def get_pod_name_key(metadata: cri.PodSandboxMetadata) -> tuple[str, str, str, int]:
    """Return the key that must be unique among pods, for `metadata`."""
    return metadata.name, metadata.namespace, metadata.uid, metadata.attempt


class Pod(IndexedObject):
    """The pod sandbox that `record` describes, whose tasks run on `backend`."""

    def __init__(self, record: PodRecord, daemon_config: Config, backend: RuntimeBackend) -> None:
        self.record = record
        self.backend = backend
        self._daemon_config = daemon_config
        config = self.config
        super().__init__(record.id, get_pod_name_key(config.metadata), config.labels)
        self.containers: dict[str, Container] = {}
        self.cgroups = backend.cgroups
        self.cgroup_parent = config.linux.cgroup_parent
        self.cgroup = self.cgroups.get_child_cgroup(
            self.cgroup_parent, record.id, record.scope_prefix
        )
        self.namespace_types = _list_namespace_types(
            config.linux.security_context.namespace_options
        )
        self.is_network_isolated = (
            config.pod_network == cri.POD_NETWORK_ISOLATED and "net" in self.namespace_types
        )
        """Whether the pod has only a loopback interface, and no network provider knows of it."""
        self.pause_task = (
            Task(record.id, backend, self.cgroup, is_pause=True) if record.has_pause else None
        )
        self.hook_lock = asyncio.Lock()
        """Orders the hook notifications of the pod and its containers."""
        self.checkpoint_lock = asyncio.Lock()
        """Held during CheckpointPod. It is acquired before any container's lock."""
        self.criu_lock = asyncio.Lock()
        """Held while CRIU may run, because it adds firewall rules of a fixed name to the pod."""
        self.is_torn_down = False
        """Whether a stop has completed since the daemon started."""
        self.update_cached_responses()

    @property
    def config(self) -> cri.PodSandboxConfig:
        """Parsed on demand, since the parsed form takes several times the memory."""
        return cri.PodSandboxConfig.FromString(self.record.config)

    @property
    @override
    def is_complete(self) -> bool:
        return self.record.phase != "creating"

    @property
    @override
    def needs_rollback(self) -> bool:
        return not self.is_complete or self.record.is_restoring

    @property
    @override
    def is_unused(self) -> bool:
        return self.is_ready and all(
            self.record.checkpoint_path and container.is_unused
            for container in self.containers.values()
        )

    @property
    def is_ready(self) -> bool:
        return self.record.phase == "ready" and not (
            self.pause_task and self.pause_task.exited.is_set()
        )

    @property
    def sandbox_directory(self) -> Path:
        """On disk: the files that the containers share, and the pause container's bundle."""
        return self._daemon_config.root.joinpath(layout.PODS_DIRECTORY, self.id)

    @property
    def restore_directory(self) -> Path:
        """The copy of the pod's checkpoint, which exists only during RestorePod."""
        return self.sandbox_directory / layout.RESTORE_DIRECTORY

    @property
    def state_directory(self) -> Path:
        """The pod's tmpfs, which contains /dev/shm and the pinned namespaces."""
        return self._daemon_config.state.joinpath(layout.PODS_DIRECTORY, self.id)

    @property
    def netns_path(self) -> Path | None:
        return Path(path) if (path := self.netns_path_text) else None

    @property
    def netns_path_text(self) -> str:
        """`netns_path` or "". Building a `Path` would be a tenth of the cost of a pod's stats."""
        return f"{NETNS_DIRECTORY}/cri-{self.id}" if "net" in self.namespace_types else ""

    @property
    def pid_namespace_path(self) -> Path:
        """The pin of the pause process's PID namespace."""
        return self.state_directory / layout.POD_PID_NAMESPACE_FILE

    @property
    def namespace_paths(self) -> dict[NamespaceType, Path]:
        """The pin of each namespace in `namespace_types`."""
        state_directory = self.state_directory
        paths = {name: state_directory / name for name in self.namespace_types}
        if netns_path := self.netns_path:
            paths["net"] = netns_path
        return paths

    def require_ready(self) -> None:
        """Raise InvalidState unless the pod is ready."""
        if not self.is_ready:
            raise InvalidState(f"pod sandbox {self.id} is not ready")

    def create_unsupported_error(self, feature: str) -> Unsupported:
        """Return the error for a `feature` that the pod's backend lacks."""
        return Unsupported(f"the runtime {self.record.runtime_path} does not support {feature}")

    def mark_stopped(self) -> None:
        """Report the pod as not ready and without addresses. The caller stores the record."""
        self.record.phase = "stopped"
        self.record.addresses = []
        self.update_cached_responses()

    @override
    def bind_log_context(self) -> None:
        bind_contextvars(pod=self.id)

    def update_cached_responses(self) -> None:
        """Update `state` and serialize the list item."""
        self.state = cri.SANDBOX_READY if self.is_ready else cri.SANDBOX_NOTREADY
        item = self._build_message(cri.PodSandbox, self.config)
        self.set_list_item(cri.ListPodSandboxResponse(items=[item]).SerializeToString())

    def build_status(self) -> cri.PodSandboxStatus:
        """Return the pod's CRI status."""
        config = self.config
        status = self._build_message(cri.PodSandboxStatus, config)
        status.linux.namespaces.options.CopyFrom(config.linux.security_context.namespace_options)
        primary_address, *other_addresses = self.record.addresses or [""]
        status.network.ip = primary_address
        status.network.additional_ips.extend(cri.PodIP(ip=address) for address in other_addresses)
        return status

    def list_container_statuses(self) -> list[cri.ContainerStatus]:
        """Return the CRI status of each container whose creation has finished."""
        return [
            cri.ContainerStatusResponse.FromString(container.status_response).status
            for container in self.containers.values()
            if container.is_complete
        ]

    def _build_message[M: (cri.PodSandbox, cri.PodSandboxStatus)](
        self, message_class: type[M], config: cri.PodSandboxConfig
    ) -> M:
        return message_class(
            id=self.id,
            metadata=config.metadata,
            state=self.state,
            created_at=self.record.created_at,
            labels=self.labels,
            annotations=config.annotations,
            runtime_handler=self.record.handler,
        )


def _list_namespace_types(options: cri.NamespaceOption) -> tuple[NamespaceType, ...]:
    """Return the namespaces that a pod pins. The host network implies the host UTS namespace."""
    namespace_types: list[NamespaceType] = []
    if options.HasField("userns_options") and options.userns_options.mode == cri.POD:
        namespace_types += ["user"]
    if options.network != cri.NODE:
        namespace_types += ["net", "uts"]
    if options.ipc != cri.NODE:
        namespace_types += ["ipc"]
    return tuple(namespace_types)
