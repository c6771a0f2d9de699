"""The stores of pods and containers: their indexes in memory and their tables on disk."""

from collections.abc import Iterable, Mapping

from cri_shim.pods.container import Container
from cri_shim.pods.object_index import ObjectIndex
from cri_shim.pods.pod import Pod
from cri_shim.pods.records import ContainerRecord, PodRecord
from cri_shim.pods.trash import Trash
from cri_shim.store import Store


class RuntimeState:
    """The node's pods and containers, with their records in `store`, and their `trash`."""

    def __init__(self, store: Store, trash: Trash) -> None:
        self.trash = trash
        self.pods = ObjectIndex[Pod]("pod sandbox")
        self.containers = ObjectIndex[Container]("container")
        self.pod_records = store.open_table("pod", PodRecord)
        self.container_records = store.open_table("container", ContainerRecord)

    def get_ready_pod(self, id_prefix: str) -> Pod:
        """Return the pod that `id_prefix` identifies. Raise InvalidState unless it is ready."""
        pod = self.pods.get_by_id(id_prefix)
        pod.require_ready()
        return pod

    def get_running_container(self, id_prefix: str) -> Container:
        """Return the container that `id_prefix` identifies. Raise InvalidState unless it runs."""
        container = self.containers.get_by_id(id_prefix)
        container.require_running()
        return container

    def filter_containers(
        self, id_prefix: str, pod_id_prefix: str, labels: Mapping[str, str]
    ) -> Iterable[Container]:
        """Return the containers that match `id_prefix`, `pod_id_prefix` and all `labels`."""
        if not pod_id_prefix:
            return self.containers.filter_entries(id_prefix, labels)
        pods = self.pods.filter_entries(pod_id_prefix, {})
        candidates = [container for pod in pods for container in pod.containers.values()]
        return self.containers.filter_entries(id_prefix, labels, candidates)
