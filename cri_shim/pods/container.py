"""A container in memory, with its CRI responses serialized at each change."""

import asyncio
from pathlib import Path
from typing import override

from structlog.contextvars import bind_contextvars

from cri_shim import layout
from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import Cgroup
from cri_shim.errors import InvalidState
from cri_shim.oci import process
from cri_shim.pods.container_state import (
    CRI_STATES,
    TRANSITIONS,
    LifecycleEvent,
    LifecycleState,
    get_initial_state,
)
from cri_shim.pods.object_index import IndexedObject
from cri_shim.pods.pod import Pod
from cri_shim.pods.records import ContainerRecord
from cri_shim.runtime.backend import Task


def get_container_name_key(pod: Pod, metadata: cri.ContainerMetadata) -> tuple[str, str, int]:
    """Return the key that must be unique among containers, for `metadata` in `pod`."""
    return pod.id, metadata.name, metadata.attempt


class Container(IndexedObject):
    """The container that `record` describes, with its bundle below `root_directory`."""

    def __init__(self, record: ContainerRecord, pod: Pod, root_directory: Path) -> None:
        self.record = record
        self.pod = pod
        self.backend = pod.backend
        self._root_directory = root_directory
        config = self.config
        super().__init__(record.id, get_container_name_key(pod, config.metadata), config.labels)
        self.cgroup = pod.cgroups.get_child_cgroup(
            pod.cgroup_parent, record.id, record.scope_prefix
        )
        if record.adjusted_cgroup:
            self.cgroup = Cgroup(*record.adjusted_cgroup)
        self.task = Task(record.id, pod.backend, self.cgroup)
        self.pid_mode = config.linux.security_context.namespace_options.pid
        self.lifecycle_state = get_initial_state(record)
        """Changed only by `apply_event`."""
        self.resources_lock = asyncio.Lock()
        """Held while its limits are changed, or used to create or start it. Taken after `lock`."""
        self.checkpoint_timeouts: set[asyncio.Timeout] = set()
        """The timeout of each checkpoint that holds `lock` or waits for it."""
        self.update_cached_responses()

    @property
    def config(self) -> cri.ContainerConfig:
        return cri.ContainerConfig.FromString(self.record.config)

    @property
    def resources(self) -> cri.LinuxContainerResources:
        return cri.LinuxContainerResources.FromString(self.record.resources)

    @property
    def state(self) -> cri.ContainerState:
        """The state as the CRI reports it."""
        return CRI_STATES[self.lifecycle_state]

    @property
    @override
    def is_complete(self) -> bool:
        return self.record.is_complete

    @property
    @override
    def is_unused(self) -> bool:
        return self.lifecycle_state is LifecycleState.CREATED

    @property
    def is_running(self) -> bool:
        return self.state == cri.CONTAINER_RUNNING

    @property
    def bundle_directory(self) -> Path:
        """The OCI bundle, which also contains the writable layer and the image's volumes."""
        return self._root_directory.joinpath(layout.CONTAINERS_DIRECTORY, self.id)

    @property
    def checkpoint_directory(self) -> Path:
        """The staging directory, which exists only during a checkpoint."""
        return self.bundle_directory / layout.CHECKPOINT_DIRECTORY

    @property
    def restore_directory(self) -> Path:
        """The extracted checkpoint, which exists until the container has started."""
        return self.bundle_directory / layout.RESTORE_DIRECTORY

    @property
    def target_pid_namespace_path(self) -> Path:
        """The pin of the namespace that the container joins in PID mode TARGET."""
        return self.pod.state_directory / f"{layout.CONTAINER_PID_NAMESPACE_PREFIX}{self.id}"

    def set_cgroup(self, cgroup: Cgroup) -> None:
        """Use `cgroup` instead of the default one. The caller stores the record."""
        self.record.adjusted_cgroup = (cgroup.path, cgroup.oci_path)
        self.cgroup = cgroup
        self.task.cgroup = cgroup

    def accepts_event(self, event: LifecycleEvent) -> bool:
        """Return whether the current state has a transition for `event`."""
        return event in TRANSITIONS[self.lifecycle_state]

    def apply_event(self, event: LifecycleEvent) -> None:
        """Make the transition for `event`, and update the record in memory and the responses."""
        if not self.accepts_event(event):
            raise RuntimeError(f"event {event} is invalid in state {self.lifecycle_state}")
        self.lifecycle_state = TRANSITIONS[self.lifecycle_state][event]
        match event:
            case LifecycleEvent.CREATION_FINISHED:
                self.record.is_complete = True
            case LifecycleEvent.PROCESS_STARTED:
                self.record.started_at = self.task.started_at
            case LifecycleEvent.PROCESS_EXITED:
                self.record.exit_status = self.task.exit_status
            case _:
                return
        self.update_cached_responses()

    def require_running(self) -> None:
        """Raise InvalidState unless the container is running."""
        if not self.is_running:
            raise InvalidState(f"container {self.id} is not running")

    def cancel_checkpoints(self) -> None:
        """Cancel all checkpoints. Each then thaws the container and releases `lock`."""
        while self.checkpoint_timeouts:
            if not (timeout := self.checkpoint_timeouts.pop()).expired():
                timeout.reschedule(0)

    @override
    def bind_log_context(self) -> None:
        bind_contextvars(pod=self.pod.id, container=self.id)

    def update_cached_responses(self) -> None:
        """Serialize the list item and the status response from the record."""
        config = self.config
        item = self._build_message(cri.Container, config)
        item.pod_sandbox_id = self.record.pod_id
        self.set_list_item(cri.ListContainersResponse(containers=[item]).SerializeToString())
        response = cri.ContainerStatusResponse(status=self._build_status(config))
        self.status_response = response.SerializeToString()

    def _build_message[M: (cri.Container, cri.ContainerStatus)](
        self, message_class: type[M], config: cri.ContainerConfig
    ) -> M:
        record = self.record
        return message_class(
            id=record.id,
            metadata=config.metadata,
            state=self.state,
            created_at=record.created_at,
            image=config.image,
            image_ref=record.image_lease.image_ref,
            image_id=record.image_lease.image_id,
            labels=self.labels,
            annotations=config.annotations,
        )

    def _build_status(self, config: cri.ContainerConfig) -> cri.ContainerStatus:
        record = self.record
        status = self._build_message(cri.ContainerStatus, config)
        status.started_at = record.started_at
        status.log_path = record.log_path
        status.mounts.extend(config.mounts)
        for mount in status.mounts:
            if mount.image.image:
                # critest expects the value that PullImage returned, which is the image's id.
                mount.image.image_ref = record.volume_leases[mount.container_path].image_id
        status.image.image = record.image_lease.name
        status.resources.linux.MergeFromString(record.resources)
        if record.is_complete:
            status.user.linux.MergeFromString(record.user)
            status.stop_signal = process.convert_signal_to_cri(record.stop_signal)
        if exit_status := record.exit_status:
            status.finished_at = exit_status.finished_at
            status.exit_code = exit_status.code
            status.reason = exit_status.reason
            status.message = exit_status.message
        return status
