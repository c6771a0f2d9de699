"""Which pods and containers plugins know of."""

from dataclasses import dataclass, field

from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod


@dataclass
class AnnouncedObjects:
    """The objects between their first event and their removal, whether or not it had subscribers.

    An object is entered in the step that selects its event's recipients, and a new plugin is added
    in the step that copies these tables. So each plugin gets it in exactly one of the two.
    """

    pods: dict[str, Pod] = field(default_factory=dict)
    pod_addresses: dict[str, list[str]] = field(default_factory=dict)
    containers: dict[str, Container] = field(default_factory=dict)
    stopped_ids: set[str] = field(default_factory=set)

    def add_pod(self, pod: Pod) -> None:
        """Enter `pod` with its current addresses."""
        self.pods[pod.id] = pod
        self.pod_addresses[pod.id] = pod.record.addresses

    def mark_stopped(self, object_id: str) -> bool:
        """Mark `object_id` as stopped, and return whether it was announced and not stopped yet."""
        is_announced = object_id in self.pods or object_id in self.containers
        if not is_announced or object_id in self.stopped_ids:
            return False
        self.stopped_ids.add(object_id)
        return True

    def remove_object(self, object_id: str) -> bool:
        """Remove the pod or container `object_id`, and return whether it was announced."""
        self.stopped_ids.discard(object_id)
        self.pod_addresses.pop(object_id, None)
        return bool(self.pods.pop(object_id, None) or self.containers.pop(object_id, None))

    def get_live_container(self, container_id: str) -> Container | None:
        """Return the container `container_id`, unless it is unknown or stopped."""
        return None if container_id in self.stopped_ids else self.containers.get(container_id)
