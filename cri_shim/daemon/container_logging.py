"""The daemon's log lines about containers: one for each exit, and the pod's name in all of them."""

from typing import cast, override

import structlog
from structlog.typing import EventDict

from cri_shim.pods.container import Container
from cri_shim.pods.hooks import LifecycleHooks
from cri_shim.pods.pod import Pod
from cri_shim.pods.state import RuntimeState

log = structlog.get_logger()

_MAX_REMOVED_COUNT = 256


class ContainerLogging(LifecycleHooks):
    """Logs exits, and finds the names of the pods and containers in `state` by their IDs."""

    def __init__(self, state: RuntimeState) -> None:
        self._state = state
        # An RPC is logged after it has removed its object. By ID, oldest first.
        self._removed_fields: dict[str, dict[str, str]] = {}

    def add_names(self, entry: EventDict) -> None:
        """Add the pod's ID and the names to the log `entry`, if it has a container or pod ID."""
        for key in ("container", "id", "pod"):
            object_id = entry.get(key)
            if isinstance(object_id, str) and (fields := self._find_fields(object_id)):
                entry.update(fields)
                return

    @override
    async def on_container_exited(self, container: Container) -> None:
        if not (status := container.record.exit_status):
            return
        fields: dict[str, object] = {"exit_code": status.code, "reason": status.reason}
        if started_at := container.record.started_at:
            fields["seconds"] = round(max(status.finished_at - started_at, 0) / 1e9, 3)
        if status.reason == "OOMKilled":
            limit_bytes = container.resources.memory_limit_in_bytes
            log.warning(
                "container was OOM-killed",
                container=container.id,
                memory_limit=limit_bytes,
                **fields,
            )
        else:
            log.info("container exited", container=container.id, **fields)

    @override
    async def on_container_removed(self, container: Container) -> None:
        self._remember_removal(container.id, _describe_container(container))

    @override
    async def on_pod_removed(self, pod: Pod) -> None:
        self._remember_removal(pod.id, _describe_pod(pod))

    def _find_fields(self, object_id: str) -> dict[str, str] | None:
        if container := self._state.containers.entries.get(object_id):
            return _describe_container(container)
        if pod := self._state.pods.entries.get(object_id):
            return _describe_pod(pod)
        return self._removed_fields.get(object_id)

    def _remember_removal(self, object_id: str, fields: dict[str, str]) -> None:
        self._removed_fields[object_id] = fields
        if len(self._removed_fields) > _MAX_REMOVED_COUNT:
            del self._removed_fields[next(iter(self._removed_fields))]


def _describe_pod(pod: Pod) -> dict[str, str]:
    name, namespace, *_ = cast(tuple[str, ...], pod.name_key)  # faster than parsing the config
    return {"pod": pod.id, "pod_name": f"{namespace}/{name}"}


def _describe_container(container: Container) -> dict[str, str]:
    _, name, _ = cast(tuple[str, str, int], container.name_key)
    return _describe_pod(container.pod) | {"container": container.id, "container_name": name}
