"""Pods and containers as containerd presents them: a pod is a container too."""

from collections.abc import Iterable

from cri_shim.errors import NotFound
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.pods.state import RuntimeState
from cri_shim.server.containerd.filters import FilterSet

type PodOrContainer = Pod | Container

SANDBOX_IMAGE = "cri-shim/sandbox"  # dashboards select network series by image!=""
_KIND_LABEL = "io.cri-containerd.kind"


def get_entry(state: RuntimeState, full_id: str) -> PodOrContainer:
    """Return the pod or container `full_id` in `state`, or raise NotFound.

    cAdvisor asks once, as soon as a cgroup appears, so objects that are being created count too.
    """
    if entry := state.containers.entries.get(full_id) or state.pods.entries.get(full_id):
        return entry
    raise NotFound(f"container {full_id[:64]!r} not found")


def list_entries(state: RuntimeState, filters: FilterSet | None = None) -> Iterable[PodOrContainer]:
    """Return the pods and containers in `state` whose IDs `filters` does not rule out."""
    pods = state.pods.published
    containers = state.containers.published
    if filters and (ids := filters.list_required_values("id")) is not None:
        return [entry for key in ids if (entry := containers.get(key) or pods.get(key))]
    return [*pods.values(), *containers.values()]


def get_labels(entry: PodOrContainer) -> dict[str, str]:
    """Return the labels of `entry`, with the one that tells pods from containers."""
    return entry.labels | {_KIND_LABEL: "sandbox" if isinstance(entry, Pod) else "container"}


def get_image_name(entry: PodOrContainer) -> str:
    """Return the name of the image of `entry`."""
    return SANDBOX_IMAGE if isinstance(entry, Pod) else entry.record.image_lease.name


def get_runtime_name(entry: PodOrContainer) -> str:
    """Return the name of the containerd shim that would run `entry`."""
    is_on_host_kernel = entry.backend.capabilities.has_container_cgroups
    return "io.containerd.runc.v2" if is_on_host_kernel else "io.containerd.runsc.v1"


def convert_timestamp(nanoseconds: int) -> dict[str, int]:
    """Return the fields of the Timestamp for `nanoseconds` since the epoch."""
    seconds, nanos = divmod(nanoseconds, 1_000_000_000)
    return {"seconds": seconds, "nanos": nanos}
