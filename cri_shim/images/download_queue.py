"""The slots that bound concurrent layer downloads, shared fairly between registries."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import structlog

from cri_shim.images.progress import PullProgress

log = structlog.get_logger()
PREEMPTION_INTERVAL_SECONDS = 2.0


@dataclass(eq=False)
class _SlotRequest:
    progress: PullProgress
    was_preempted: bool = False
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    start_time: float = field(default_factory=time.monotonic)
    """When it was queued, and later when it was granted."""
    preemption: asyncio.Timeout | None = None
    """Expiring this interrupts the download. None if it cannot be restarted."""

    @property
    def registry(self) -> str:
        return self.progress.registry


class DownloadQueue:
    """Grants each free slot to the oldest waiter of the registry that has the fewest slots.

    One registry may use all slots while no other needs one. A waiter whose registry has no slot
    preempts a download if one registry has all slots, or if that download has stalled.
    """

    def __init__(self) -> None:
        self._slot_count = 0
        self._stall_timeout = 0.0
        self._waiters: list[_SlotRequest] = []
        self._holders: list[_SlotRequest] = []
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_full(self) -> bool:
        return len(self._holders) >= self._slot_count

    @property
    def free_slot_count(self) -> int:
        return max(self._slot_count - len(self._holders), 0)

    def set_limits(self, slot_count: int, stall_timeout: float) -> None:
        """Allow `slot_count` downloads. One without data for `stall_timeout` seconds is stalled."""
        self._slot_count = slot_count
        self._stall_timeout = stall_timeout
        self._grant_slots()

    @asynccontextmanager
    async def acquire_slot(self, progress: PullProgress) -> AsyncIterator[None]:
        """Hold a slot, which is never preempted, for the pull or import of `progress`."""
        async with self._hold_slot(_SlotRequest(progress)):
            yield

    async def run_download[T](
        self, progress: PullProgress, download: Callable[[], Awaitable[T]]
    ) -> T:
        """Call `download` in a slot. If it is preempted, cancel it and call it in a later slot."""
        request = _SlotRequest(progress)
        while True:
            try:
                async with self._hold_slot(request), asyncio.timeout(None) as request.preemption:
                    return await download()
            except TimeoutError:
                if not (request.preemption and request.preemption.expired()):
                    raise
            request = _SlotRequest(progress, was_preempted=True)

    @asynccontextmanager
    async def _hold_slot(self, request: _SlotRequest) -> AsyncIterator[None]:
        request.progress.stage = "queued"
        self._waiters.insert(0 if request.was_preempted else len(self._waiters), request)
        try:
            self._grant_slots()
            await request.granted.wait()
            request.progress.has_download_slot = True
            request.progress.stage = "resolving"
            yield
        finally:
            request.progress.has_download_slot = False
            (self._holders if request.granted.is_set() else self._waiters).remove(request)
            self._grant_slots()

    def _grant_slots(self) -> None:
        while self._waiters and not self.is_full:
            slot_counts = Counter(holder.registry for holder in self._holders)
            request = min(self._waiters, key=lambda waiter: slot_counts[waiter.registry])
            self._waiters.remove(request)
            self._holders.append(request)
            request.start_time = time.monotonic()
            request.granted.set()
        if self._waiters and not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(PREEMPTION_INTERVAL_SECONDS / 2, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        waiter = self._select_starved_waiter()
        if waiter and (holder := self._select_holder_to_preempt(waiter)) and holder.preemption:
            log.warning("pull preempted for another registry", image=holder.progress.image)
            holder.preemption.reschedule(0)
            # Otherwise the slot could go to an older waiter of the preempted registry.
            self._waiters.remove(waiter)
            self._waiters.insert(0, waiter)
        self._grant_slots()

    def _select_starved_waiter(self) -> _SlotRequest | None:
        """Return the first waiter whose registry has no slot, preferring one never preempted."""
        now = time.monotonic()
        registries = {holder.registry for holder in self._holders}
        starved_waiters = [
            waiter
            for waiter in self._waiters
            if waiter.registry not in registries
            and now - waiter.start_time >= PREEMPTION_INTERVAL_SECONDS
        ]
        return min(starved_waiters, key=lambda waiter: waiter.was_preempted, default=None)

    def _select_holder_to_preempt(self, waiter: _SlotRequest) -> _SlotRequest | None:
        """Return the download that `waiter` may preempt and that loses the fewest bytes."""
        now = time.monotonic()
        preemptions = [holder.preemption for holder in self._holders if holder.preemption]
        if any(preemption.when() is not None for preemption in preemptions):
            return None
        downloads = [
            holder
            for holder in self._holders
            if holder.preemption and holder.progress.stage == "downloading"
        ]
        candidates = []
        # Otherwise two registries with a long time to the first byte would preempt each other.
        if not waiter.was_preempted:
            candidates = [
                holder
                for holder in downloads
                if now - max(holder.start_time, holder.progress.last_data_time)
                >= self._stall_timeout
            ]
        registries = {holder.registry for holder in self._holders}
        if not candidates and len(registries) == 1 < len(self._holders):
            candidates = downloads
        return min(
            reversed(candidates), key=lambda holder: holder.progress.partial_bytes, default=None
        )
