"""The RuntimeService's CheckpointPod and RestorePod."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

from cri_shim.admission.controller import (
    AdmissionController,
    get_container_target,
    get_pod_target,
)
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget
from cri_shim.audit.log import AuditLog
from cri_shim.errors import InvalidRequest
from cri_shim.pods import restore
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.pods.container import Container
from cri_shim.pods.container_lifecycle import ContainerLifecycle
from cri_shim.pods.pod import Pod
from cri_shim.pods.pod_lifecycle import PodLifecycle
from cri_shim.pods.state import RuntimeState
from cri_shim.util import spans
lazy from cri_shim.pods import checkpoint_pod, restore_pod

# The end of the caller's time is reserved for thawing the containers or for the rollback.
_CLEANUP_FRACTION = 0.2
_MAX_CLEANUP_SECONDS = 5
_MAX_PATH_BYTES = 3072  # leaves capacity in PATH_MAX for the names of the checkpoint's files


class PodCheckpointService:
    """Handlers that validate, admit and audit a pod's checkpoint or restore."""

    def __init__(
        self,
        state: RuntimeState,
        active_config: ActiveConfig,
        *,
        pod_lifecycle: PodLifecycle,
        container_lifecycle: ContainerLifecycle,
        admission: AdmissionController,
        audit_log: AuditLog,
    ) -> None:
        self._state = state
        self._active_config = active_config
        self._pod_lifecycle = pod_lifecycle
        self._container_lifecycle = container_lifecycle
        self._admission = admission
        self._audit_log = audit_log

    async def CheckpointPod(self, request: cri.CheckpointPodRequest) -> bytes:
        """Write a checkpoint of `request.container_ids` into `request.output_path`."""
        deadline = _get_work_deadline()
        _reject_options(request.options)
        output_path = _parse_path("output_path", request.output_path)
        pod = self._state.get_ready_pod(request.pod_sandbox_id)
        containers = self._select_containers(pod, request)
        # A plugin that guards only CheckpointContainer must not be bypassed.
        for container in containers:
            await self._admission.admit_request(
                "CheckpointContainer",
                cri.CheckpointContainerRequest(
                    container_id=container.id, location=request.output_path
                ),
                get_container_target(container),
                parent_rpc="CheckpointPod",
            )
        async with self._audit_log.record_session(
            "checkpoint",
            get_pod_target(pod),
            location=request.output_path,
            containers=[container.config.metadata.name for container in containers],
        ):
            await checkpoint_pod.checkpoint_pod(
                pod,
                containers,
                output_path,
                lifecycle=self._container_lifecycle,
                runtime_name=await self._get_runtime_name(pod.record.runtime_path),
                timeout_seconds=round(deadline - time.monotonic(), 3),
            )
        return b""

    async def RestorePod(self, request: cri.RestorePodRequest) -> cri.RestorePodResponse:
        """Create the pod `request.config` and its containers from `request.checkpoint_path`."""
        deadline = _get_work_deadline()
        _reject_options(request.options)
        checkpoint_path = _parse_path("checkpoint_path", request.checkpoint_path)
        restore_pod.validate_container_names(request.container_configs)
        handler = await self._active_config.handlers.get_handler(request.runtime_handler)
        target = RequestTarget(pod_config=request.config, handler=request.runtime_handler)
        await self._admit_restored_objects(request, target)
        async with self._audit_log.record_session(
            "restore",
            target,
            location=request.checkpoint_path,
            containers=[config.metadata.name for config in request.container_configs],
        ):
            restore.require_restore_enabled(self._active_config.config, "RestorePod was called")
            pod, containers = await restore_pod.PodRestore(
                state=self._state,
                pod_lifecycle=self._pod_lifecycle,
                container_lifecycle=self._container_lifecycle,
                checkpoint_path=checkpoint_path,
                pod_config=request.config,
                container_configs=request.container_configs,
                handler_name=request.runtime_handler,
                runtime_name=await self._get_runtime_name(handler.runtime_path),
                deadline=deadline,
            ).restore_pod()
        return cri.RestorePodResponse(
            pod_sandbox_id=pod.id,
            restored_containers=[
                cri.RestoredContainer(
                    name=container.config.metadata.name, container_id=container.id
                )
                for container in containers
            ],
        )

    def _select_containers(self, pod: Pod, request: cri.CheckpointPodRequest) -> list[Container]:
        if not request.container_ids:
            raise InvalidRequest("container_ids is empty")
        containers: dict[str, Container] = {}
        for container in map(self._state.containers.get_by_id, request.container_ids):
            name = container.config.metadata.name
            if container.pod is not pod:
                raise InvalidRequest(
                    f"container_ids has {container.id}, which belongs to another pod"
                )
            if name in containers:
                raise InvalidRequest(f"container_ids has the container {name!r} more than once")
            container.require_running()
            containers[name] = container
        return list(containers.values())

    async def _admit_restored_objects(
        self, request: cri.RestorePodRequest, target: RequestTarget
    ) -> None:
        """Admit the pod and each container of `request` as if they were created by themselves."""
        run_request = cri.RunPodSandboxRequest(
            config=request.config, runtime_handler=request.runtime_handler
        )
        await self._admission.admit_request(
            "RunPodSandbox", run_request, target, parent_rpc="RestorePod"
        )
        for config in request.container_configs:
            create_request = cri.CreateContainerRequest(config=config)
            await self._admission.admit_request(
                "CreateContainer", create_request, target, parent_rpc="RestorePod"
            )

    async def _get_runtime_name(self, runtime_path: str) -> str:
        features = await self._active_config.handlers.get_features(runtime_path)
        return features.version.partition(" ")[0]


def _get_work_deadline() -> float:
    """Return the monotonic time at which the current call must start to clean up."""
    deadline = spans.get_current_trace().deadline
    if math.isinf(deadline):
        raise InvalidRequest("the call has no deadline; the CRI requires one")
    return deadline - min((deadline - time.monotonic()) * _CLEANUP_FRACTION, _MAX_CLEANUP_SECONDS)


def _reject_options(options: Mapping[str, str]) -> None:
    if options:
        raise InvalidRequest(f"options has the key {min(options)[:100]!r}; expected no options")


def _parse_path(field_name: str, path: str) -> Path:
    if not path.startswith("/") or "\0" in path or len(path.encode()) > _MAX_PATH_BYTES:
        raise InvalidRequest(
            f"{field_name} {path[:200]!r} is invalid; expected an absolute path of at most "
            f"{_MAX_PATH_BYTES} bytes"
        )
    return Path(path)
