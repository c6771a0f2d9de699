"""An index of pods or containers by ID and by name, which also keeps names unique."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from cri_shim.errors import AlreadyExists, CriError, InvalidRequest, NotFound
from cri_shim.util import spans, tasks

ID_LENGTH = 64
_POD_UID_LABEL = "io.kubernetes.pod.uid"  # kubelet filters by it whenever a pod has changed.


class ListResponseCache:
    """The serialized response to an unfiltered list call, which kubelet makes every second."""

    def __init__(self) -> None:
        self._items: dict[str, bytes] = {}  # Visiting each object would cost more than the join.
        self._response: bytes | None = None

    def set_item(self, entry_id: str, item: bytes) -> None:
        """Add or replace the serialized `item` of `entry_id`."""
        self._items[entry_id] = item
        self._response = None

    def remove_item(self, entry_id: str) -> None:
        """Remove the item of `entry_id`."""
        del self._items[entry_id]
        self._response = None

    def get_response(self) -> bytes:
        """Return all items, concatenated."""
        if self._response is None:
            self._response = b"".join(self._items.values())
        return self._response


class PendingCreation(NamedTuple):
    """The task that sets an object up, and the trace of the RPC that started it."""

    task: asyncio.Task[None]
    trace: spans.Trace


class IndexedObject(ABC):
    """The base class of pods and containers."""

    def __init__(self, entry_id: str, name_key: Hashable, labels: Mapping[str, str]) -> None:
        self.id = entry_id
        self.name_key = name_key
        self.labels = dict(labels)
        self.lock = asyncio.Lock()
        """Held while the object is changed. Reads never acquire it."""
        self.pending_creation: PendingCreation | None = None
        self.is_id_returned = False
        """Whether an RPC has returned the ID to its caller."""
        self.list_item = b""
        """A serialized list response that contains only this object."""
        self.list_cache: ListResponseCache | None = None

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether its creation has succeeded."""

    @property
    def needs_rollback(self) -> bool:
        """Whether it must be removed, unless the call that creates it is still in progress."""
        return not self.is_complete

    @property
    @abstractmethod
    def is_unused(self) -> bool:
        """Whether it is unchanged since its creation."""

    @abstractmethod
    def bind_log_context(self) -> None:
        """Add the object's IDs to every later log line of the current task."""

    def set_list_item(self, item: bytes) -> None:
        """Replace `list_item` with `item`, in the list cache too."""
        self.list_item = item
        if self.list_cache is not None:
            self.list_cache.set_item(self.id, item)


class ObjectIndex[E: IndexedObject]:
    """The objects of one type. Error messages call them `type_name`."""

    def __init__(self, type_name: str) -> None:
        self._type_name = type_name
        self.entries: dict[str, E] = {}
        """All objects by ID, including those that are being created or rolled back."""
        self.published: dict[str, E] = {}
        """The objects that clients can see."""
        self.list_cache = ListResponseCache()
        self._by_name_key: dict[Hashable, E] = {}
        self._by_pod_uid: dict[str, dict[str, E]] = {}

    def add_entry(self, entry: E) -> None:
        """Reserve the ID and name of `entry`, without showing it to clients."""
        self.entries[entry.id] = entry
        self._by_name_key[entry.name_key] = entry

    def publish_entry(self, entry: E) -> None:
        """Show `entry` to clients, unless it has been removed."""
        if entry.id in self.entries:
            self.published[entry.id] = entry
            self.list_cache.set_item(entry.id, entry.list_item)
            entry.list_cache = self.list_cache
            self._by_pod_uid.setdefault(entry.labels.get(_POD_UID_LABEL, ""), {})[entry.id] = entry

    def remove_entry(self, entry: E) -> None:
        """Remove `entry`, and release its name."""
        self.entries.pop(entry.id, None)
        if self.published.pop(entry.id, None):
            self.list_cache.remove_item(entry.id)
            entry.list_cache = None
            pod_uid = entry.labels.get(_POD_UID_LABEL, "")
            del self._by_pod_uid[pod_uid][entry.id]
            if not self._by_pod_uid[pod_uid]:
                del self._by_pod_uid[pod_uid]
        if self._by_name_key.get(entry.name_key) is entry:
            del self._by_name_key[entry.name_key]

    def find_by_id(self, id_prefix: str) -> E | None:
        """Return the published object whose ID starts with `id_prefix`, or None.

        Raise InvalidRequest if `id_prefix` is empty or ambiguous.
        """
        if not id_prefix:
            raise InvalidRequest(f"the {self._type_name} id is empty")
        matches = self._match_id_prefix(id_prefix)
        if len(matches) > 1:
            raise InvalidRequest(f"{len(matches)} {self._type_name} ids start with {id_prefix!r}")
        return matches[0] if matches else None

    def get_by_id(self, id_prefix: str) -> E:
        """Like `find_by_id`, but raise NotFound if no ID starts with `id_prefix`."""
        if entry := self.find_by_id(id_prefix):
            return entry
        raise NotFound(f"{self._type_name} {id_prefix!r} not found")

    def filter_entries(
        self, id_prefix: str, labels: Mapping[str, str], candidates: Iterable[E] | None = None
    ) -> Iterable[E]:
        """Return the published `candidates` (default: all) that match `id_prefix` and `labels`."""
        if candidates is None and _POD_UID_LABEL in labels:
            candidates = self._by_pod_uid.get(labels[_POD_UID_LABEL], {}).values()
        entries: Iterable[E]
        if candidates is None:
            entries = self._match_id_prefix(id_prefix) if id_prefix else self.published.values()
        else:
            entries = [
                entry
                for entry in candidates
                if entry.id in self.published and entry.id.startswith(id_prefix)
            ]
        if selector := dict(labels).items():
            return [entry for entry in entries if selector <= entry.labels.items()]
        return entries

    async def create_entry(
        self,
        name_key: Hashable,
        allocate: Callable[[], E],
        set_up: Callable[[E], Awaitable[None]],
        remove: Callable[[E], Awaitable[None]],
    ) -> E:
        """Create the object named `name_key` with `allocate` and `set_up`; roll back by `remove`.

        The creation completes or is rolled back even if the caller is cancelled, and a retry joins
        it or receives its result. Raise AlreadyExists if an earlier caller has received the ID.
        """
        while (entry := self._by_name_key.get(name_key)) and (
            entry.needs_rollback and not entry.pending_creation
        ):
            await tasks.run_shielded(self.roll_back_entry(entry, remove))
        if entry is None:
            entry = allocate()
            self.add_entry(entry)
            entry.pending_creation = PendingCreation(
                tasks.create_tracked_task(self._set_up_entry(entry, set_up, remove)),
                spans.get_current_trace(),
            )
        elif entry.pending_creation:
            spans.get_current_trace().joined_trace = entry.pending_creation.trace
        elif entry.is_id_returned or not entry.is_unused:
            raise AlreadyExists(f"the name is taken by {self._type_name} {entry.id}")
        entry.bind_log_context()
        if entry.pending_creation:
            await tasks.run_shielded(_wait_for_task(entry.pending_creation.task))
        entry.is_id_returned = True
        return entry

    async def roll_back_entry(self, entry: E, remove: Callable[[E], Awaitable[None]]) -> None:
        """Call `remove` on an incomplete `entry`. On failure, publish it for kubelet to remove."""
        try:
            await remove(entry)
        except CriError, OSError:
            self.publish_entry(entry)
            raise

    async def _set_up_entry(
        self,
        entry: E,
        set_up: Callable[[E], Awaitable[None]],
        remove: Callable[[E], Awaitable[None]],
    ) -> None:
        entry.bind_log_context()
        try:
            await set_up(entry)
        except Exception as error:
            try:
                await self.roll_back_entry(entry, remove)
            except (CriError, OSError) as rollback_error:
                error.add_note(
                    f"the rollback of {self._type_name} {entry.id} failed too: {rollback_error}"
                )
            raise
        finally:
            entry.pending_creation = None

    def _match_id_prefix(self, id_prefix: str) -> list[E]:
        if len(id_prefix) >= ID_LENGTH:
            return [self.published[id_prefix]] if id_prefix in self.published else []
        return [entry for key, entry in self.published.items() if key.startswith(id_prefix)]


async def _wait_for_task(task: asyncio.Task[None]) -> None:
    await task
