"""containerd's Containers service."""

from collections.abc import AsyncIterator, Iterable, Sequence
from functools import partial
from itertools import batched

import msgspec

from cri_shim import layout
from cri_shim.api import containerd_containers_pb2 as containers_api
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.pods.state import RuntimeState
from cri_shim.server.containerd import entries
from cri_shim.server.containerd.entries import PodOrContainer
from cri_shim.server.containerd.filters import FilterSet, get_field_value
from cri_shim.server.containerd.spec_limits import apply_current_limits
from cri_shim.server.verbose_status import build_placeholder_spec
from cri_shim.util import thread_pool

_SPEC_TYPE_URL = "types.containerd.io/opencontainers/runtime-spec/1/Spec"
_BATCH_SIZE = 100


class ContainerdContainerService:
    """Handlers for the RPCs of containerd_containers.proto. Specs are read from the bundles."""

    def __init__(self, state: RuntimeState) -> None:
        self._state = state

    async def Get(self, request: containers_api.GetContainerRequest) -> bytes:
        """Return the labels, image and OCI spec of `request.id`."""
        (response,) = await _encode_entries([entries.get_entry(self._state, request.id)])
        return response

    async def List(self, request: containers_api.ListContainersRequest) -> bytes:
        """Return the pods and containers that match `request.filters`."""
        # The field `container` of each response is encoded as an element of `containers` is.
        return b"".join([response async for response in self.ListStream(request)])

    async def ListStream(
        self, request: containers_api.ListContainersRequest
    ) -> AsyncIterator[bytes]:
        """Yield the result of List, with one container in each response."""
        for batch in batched(self._filter_entries(request.filters), _BATCH_SIZE, strict=False):
            for response in await _encode_entries(batch):
                yield response

    def _filter_entries(self, texts: Iterable[str]) -> Iterable[PodOrContainer]:
        filters = FilterSet(texts)
        candidates = entries.list_entries(self._state, filters)
        if filters.matches_all:
            return candidates
        return (
            entry
            for entry in candidates
            if filters.matches_object(partial(get_field_value, _get_fields(entry)))
        )


def _get_fields(entry: PodOrContainer) -> dict[str, object]:
    return {
        "id": entry.id,
        "labels": entries.get_labels(entry),
        "image": entries.get_image_name(entry),
        "runtime": {"name": entries.get_runtime_name(entry)},
    }


async def _encode_entries(batch: Sequence[PodOrContainer]) -> list[bytes]:
    return await thread_pool.run_in_thread(list, map(_encode_entry, batch))


def _read_spec(entry: PodOrContainer) -> bytes | None:
    """Return None if `entry` has no valid spec, or if its creation may still be writing one."""
    if not entry.is_complete or (isinstance(entry, Pod) and not entry.pause_task):
        return None
    directory = entry.sandbox_directory if isinstance(entry, Pod) else entry.bundle_directory
    try:
        with open(f"{directory}/{layout.SPEC_FILE}", "rb", buffering=0) as file:
            spec = file.read()
        if isinstance(entry, Pod):
            return spec
        return apply_current_limits(spec, entry.record.resources, entry.pod.cgroups)
    except FileNotFoundError, msgspec.DecodeError:  # A power failure can truncate a spec.
        return None


def _encode_entry(entry: PodOrContainer) -> bytes:
    """Return the GetContainerResponse for `entry`. Blocking."""
    spec = _read_spec(entry) or _build_partial_spec(entry)
    created_at = entries.convert_timestamp(entry.record.created_at)
    container = _get_fields(entry) | {
        "spec": {"type_url": _SPEC_TYPE_URL, "value": spec},
        "created_at": created_at,
        "updated_at": created_at,
        "sandbox": entry.pod.id if isinstance(entry, Container) else "",
    }
    return containers_api.GetContainerResponse(container=container).SerializeToString()


def _build_partial_spec(entry: PodOrContainer) -> bytes:
    """Agents dereference `process` and `linux` without a check."""
    if isinstance(entry, Pod):
        fields = {"process": {}, "hostname": entry.config.hostname} | build_placeholder_spec(entry)
        return msgspec.json.encode(fields)
    process = msgspec.Raw(entry.record.process_spec or b"{}")
    return msgspec.json.encode(
        {"process": process, "linux": {"cgroupsPath": entry.cgroup.oci_path}}
    )
