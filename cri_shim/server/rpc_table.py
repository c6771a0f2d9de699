"""The table of all RPCs, which drives logging, tracing and admission."""

from enum import Enum, auto
from typing import NamedTuple


class AdmissionCheck(Enum):
    """The admission check that runs before an RPC's handler, by the request's target."""

    NODE = auto()
    """The request names no existing pod or container."""
    POD = auto()
    READY_POD = auto()
    CONTAINER = auto()
    RUNNING_CONTAINER = auto()
    CONTAINER_MOUNTS = auto()
    """Only the host paths of the container's mounts are checked."""


class RpcProperties(NamedTuple):
    """One row of `RPC_TABLE`."""

    is_mutating: bool
    """Whether it changes state, so that success is logged too."""
    is_traced: bool
    """Whether it can block, so that it reports its current step when it is slow. Unary only."""
    admission: AdmissionCheck | None = None


_FROM_MEMORY = RpcProperties(is_mutating=False, is_traced=False)
_BLOCKING = RpcProperties(is_mutating=False, is_traced=True)
_MUTATING = RpcProperties(is_mutating=True, is_traced=True)
_STREAMING = RpcProperties(is_mutating=False, is_traced=False)

RPC_TABLE: dict[str, RpcProperties] = {
    # The CRI's RuntimeService
    "Version": _FROM_MEMORY,
    "Status": _FROM_MEMORY,
    "RuntimeConfig": _FROM_MEMORY,
    "UpdateRuntimeConfig": _MUTATING,
    "RunPodSandbox": _MUTATING._replace(admission=AdmissionCheck.NODE),
    "StopPodSandbox": _MUTATING,
    "RemovePodSandbox": _MUTATING,
    "UpdatePodSandboxResources": _MUTATING,
    "CheckpointPod": _MUTATING._replace(admission=AdmissionCheck.POD),
    "RestorePod": _MUTATING._replace(admission=AdmissionCheck.NODE),
    "PodSandboxStatus": _FROM_MEMORY,
    "ListPodSandbox": _FROM_MEMORY,
    "StreamPodSandboxes": _STREAMING,
    "CreateContainer": _MUTATING._replace(admission=AdmissionCheck.POD),
    "StartContainer": _MUTATING._replace(admission=AdmissionCheck.CONTAINER_MOUNTS),
    "StopContainer": _MUTATING,
    "RemoveContainer": _MUTATING,
    "UpdateContainerResources": _MUTATING._replace(admission=AdmissionCheck.CONTAINER),
    "CheckpointContainer": _MUTATING._replace(admission=AdmissionCheck.CONTAINER),
    "ReopenContainerLog": _BLOCKING,
    "ContainerStatus": _FROM_MEMORY,
    "ListContainers": _FROM_MEMORY,
    "StreamContainers": _STREAMING,
    "GetContainerEvents": _STREAMING,
    "ExecSync": _BLOCKING._replace(admission=AdmissionCheck.RUNNING_CONTAINER),
    "Exec": _BLOCKING._replace(admission=AdmissionCheck.RUNNING_CONTAINER),
    "Attach": _BLOCKING._replace(admission=AdmissionCheck.RUNNING_CONTAINER),
    "PortForward": _BLOCKING._replace(admission=AdmissionCheck.READY_POD),
    "ContainerStats": _BLOCKING,
    "ListContainerStats": _BLOCKING,
    "StreamContainerStats": _STREAMING,
    "PodSandboxStats": _BLOCKING,
    "ListPodSandboxStats": _BLOCKING,
    "StreamPodSandboxStats": _STREAMING,
    "ListMetricDescriptors": _FROM_MEMORY,
    "ListPodSandboxMetrics": _BLOCKING,
    "StreamPodSandboxMetrics": _STREAMING,
    # The CRI's ImageService
    "PullImage": _MUTATING._replace(admission=AdmissionCheck.NODE),
    "RemoveImage": _MUTATING,
    "ImageStatus": _FROM_MEMORY,
    "ListImages": _FROM_MEMORY,
    "StreamImages": _STREAMING,
    "ImageFsInfo": _BLOCKING,
    "PullSecurityProfile": _MUTATING._replace(admission=AdmissionCheck.NODE),
    "RemoveSecurityProfile": _MUTATING,
    "ListSecurityProfiles": _FROM_MEMORY,
    # The admin API
    "ListPulls": _FROM_MEMORY,
    "GetPrefetchList": _BLOCKING,
    "ImportImages": _MUTATING,
    "GetDiskUsage": _STREAMING,
    "VerifyLayers": _STREAMING,  # Its handler admits each pull as a PullImage.
    "RunCommand": _STREAMING,  # Its handler admits it as an Exec.
    "ControlCommand": _FROM_MEMORY,
    # containerd's services, whose methods of one name share a row. Version uses the row above.
    "Get": _FROM_MEMORY,
    "List": _FROM_MEMORY,
    "ListStream": _STREAMING,
    "ListPids": _BLOCKING,
    "Metrics": _BLOCKING,
    "Kill": _MUTATING,
    "Info": _FROM_MEMORY,
    "Read": _STREAMING,
    "Subscribe": _STREAMING,
    "Server": _FROM_MEMORY,
    "PluginInfo": _FROM_MEMORY,
    # The export API
    "ExportImages": _STREAMING,
}
