"""The views of announced objects, with each container's spec converted only once."""

from collections.abc import Collection

import msgspec
import structlog

from cri_shim import layout
from cri_shim.api import nri_pb2 as nri
from cri_shim.nri import views
from cri_shim.nri.tracking import AnnouncedObjects
from cri_shim.oci.spec import Spec, decode_spec
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.util import thread_pool

log = structlog.get_logger()


class ViewCache:
    """Builds the current views of the `announced` objects."""

    def __init__(self, announced: AnnouncedObjects) -> None:
        self._announced = announced
        self._static_views: dict[str, bytes] = {}

    def build_pod_view(self, pod: Pod) -> nri.PodSandbox:
        """Return the view of `pod`."""
        return views.build_pod_view(pod, self._announced.pod_addresses.get(pod.id, ()))

    async def build_container_views(self, containers: Collection[Container]) -> list[nri.Container]:
        """Return the views of `containers`. A spec that is not cached is read from its bundle."""
        static_views = {
            container.id: self._static_views.get(container.id, b"") for container in containers
        }
        if missing := [container for container in containers if not static_views[container.id]]:
            static_views |= await thread_pool.run_in_thread(_read_static_views, missing)
            for container in missing:
                if container.is_complete and container.id in self._announced.containers:
                    self._static_views.setdefault(container.id, static_views[container.id])
        results = []
        for container in containers:
            results.append(nri.Container.FromString(static_views[container.id]))
            views.add_state(results[-1], container)
        return results

    def store_view(self, view: nri.Container) -> None:
        """Cache the static `view` of a new container."""
        self._static_views[view.id] = view.SerializeToString()

    def discard_view(self, container_id: str) -> None:
        """Discard the view of `container_id`, which is removed or has a new spec."""
        self._static_views.pop(container_id, None)

    def clear_views(self) -> None:
        """Discard all views."""
        self._static_views.clear()


def _read_static_views(containers: Collection[Container]) -> dict[str, bytes]:
    return {
        container.id: views.build_static_view(container, _read_spec(container)).SerializeToString()
        for container in containers
    }


def _read_spec(container: Container) -> Spec | None:
    """A power failure can truncate a spec, and a wrapper of the runtime can add unknown fields."""
    try:
        data = (container.bundle_directory / layout.SPEC_FILE).read_bytes()
        return decode_spec(data)
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        log.warning("NRI omits an unreadable spec", container=container.id, error=str(error))
        return None
