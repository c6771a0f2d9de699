"""The container state machine. It performs no I/O."""

from enum import StrEnum, auto

from cri_shim.api import cri_pb2 as cri
from cri_shim.pods.records import ContainerRecord


class LifecycleState(StrEnum):
    """A container's state, in more detail than the CRI reports."""

    CREATING = auto()
    """Creation is in progress, or has failed and is not rolled back yet."""
    CREATED = auto()
    RUNNING = auto()
    STOPPING = auto()
    """The process is running and has been sent its stop signal."""
    EXITED = auto()
    CLEANED_UP = auto()
    """The exit status is stored, and the cgroup and mounts are gone."""
    REMOVED = auto()


class LifecycleEvent(StrEnum):
    """A cause of a transition between states."""

    CREATION_FINISHED = auto()
    PROCESS_STARTED = auto()
    STOP_SIGNAL_SENT = auto()
    PROCESS_EXITED = auto()
    CLEANUP_FINISHED = auto()
    REMOVAL_FINISHED = auto()


TRANSITIONS: dict[LifecycleState, dict[LifecycleEvent, LifecycleState]] = {
    LifecycleState.CREATING: {
        LifecycleEvent.CREATION_FINISHED: LifecycleState.CREATED,
        LifecycleEvent.REMOVAL_FINISHED: LifecycleState.REMOVED,
    },
    LifecycleState.CREATED: {
        LifecycleEvent.PROCESS_STARTED: LifecycleState.RUNNING,
        LifecycleEvent.PROCESS_EXITED: LifecycleState.EXITED,
        LifecycleEvent.REMOVAL_FINISHED: LifecycleState.REMOVED,
    },
    LifecycleState.RUNNING: {
        LifecycleEvent.STOP_SIGNAL_SENT: LifecycleState.STOPPING,
        LifecycleEvent.PROCESS_EXITED: LifecycleState.EXITED,
    },
    LifecycleState.STOPPING: {
        LifecycleEvent.PROCESS_EXITED: LifecycleState.EXITED,
    },
    LifecycleState.EXITED: {
        LifecycleEvent.CLEANUP_FINISHED: LifecycleState.CLEANED_UP,
        LifecycleEvent.REMOVAL_FINISHED: LifecycleState.REMOVED,
    },
    LifecycleState.CLEANED_UP: {
        LifecycleEvent.REMOVAL_FINISHED: LifecycleState.REMOVED,
    },
    LifecycleState.REMOVED: {},
}

# A container whose rollback fails is listed as exited, so that kubelet removes it.
CRI_STATES: dict[LifecycleState, cri.ContainerState] = {
    LifecycleState.CREATING: cri.CONTAINER_EXITED,
    LifecycleState.CREATED: cri.CONTAINER_CREATED,
    LifecycleState.RUNNING: cri.CONTAINER_RUNNING,
    LifecycleState.STOPPING: cri.CONTAINER_RUNNING,
    LifecycleState.EXITED: cri.CONTAINER_EXITED,
    LifecycleState.CLEANED_UP: cri.CONTAINER_EXITED,
    LifecycleState.REMOVED: cri.CONTAINER_EXITED,
}


def get_initial_state(record: ContainerRecord) -> LifecycleState:
    """Return the state of a new or stored `record`. STOPPING and CLEANED_UP are not stored."""
    if not record.is_complete:
        return LifecycleState.CREATING
    if record.exit_status:
        return LifecycleState.EXITED
    return LifecycleState.RUNNING if record.started_at else LifecycleState.CREATED
