"""Giving the CPU first to the downloads that a read waits for.

The fetcher's threads share the GIL, so each concurrent download would slow the others' decoding.
"""

import time
from collections.abc import Callable, Iterable, Iterator

_HOLD_SECONDS = 0.01  # longer than the decoding of one buffer
_POLL_SECONDS = 0.002
_MAX_PAUSE_SECONDS = 0.2


class DownloadPriority:
    """Pauses other downloads while an awaited one has data to decode, but not while it stalls."""

    def __init__(self) -> None:
        self._hold_deadline = 0.0

    def pace_buffers(
        self, buffers: Iterable[bytes], is_awaited: Callable[[], bool]
    ) -> Iterator[bytes]:
        """Yield `buffers`. `is_awaited` returns whether a read waits for their download."""
        for buffer in buffers:
            pause_deadline = time.monotonic() + _MAX_PAUSE_SECONDS
            while not is_awaited() and time.monotonic() < min(self._hold_deadline, pause_deadline):
                time.sleep(_POLL_SECONDS)
            if is_awaited():
                self._hold_deadline = time.monotonic() + _HOLD_SECONDS
            yield buffer

    def resume_downloads(self) -> None:
        """End the current pause, because no read is waiting."""
        self._hold_deadline = 0.0
