"""Single-flight calls."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any


@dataclass
class SharedCall[T]:
    """A call in flight, and the state that its waiters share."""

    task: asyncio.Task[None]
    state: T
    waiter_count: int = 0


class SingleFlight[T]:
    """Deduplicates concurrent calls by key. A call is cancelled when its last waiter leaves."""

    def __init__(self) -> None:
        self._calls: dict[str, SharedCall[T]] = {}

    def get_state(self, key: str) -> T | None:
        """Return the state of the call in flight for `key`, or None."""
        call = self._calls.get(key)
        return call.state if call and not call.task.done() else None

    async def join_call(
        self, key: str, state: T, function: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        """Wait for the call for `key`. If none is in flight, start `function` with `state`."""
        if self.get_state(key) is None:
            self._calls[key] = SharedCall(asyncio.create_task(function()), state)
        call = self._calls[key]
        call.waiter_count += 1
        try:
            await asyncio.shield(call.task)
        finally:
            call.waiter_count -= 1
            if not call.waiter_count:
                if self._calls.get(key) is call:
                    del self._calls[key]
                if call.task.cancel():
                    await asyncio.gather(call.task, return_exceptions=True)
