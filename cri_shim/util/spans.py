"""Named spans within an RPC, for slow-call logs, metrics and traces."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Trace:
    """The open spans and the `deadline` of one RPC. Tasks that the RPC starts share it."""

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline  # the caller's, on the monotonic clock
        self.open_spans: list[str] = []
        self.joined_trace: Trace | None = None  # an earlier call that this one waits for

    def __str__(self) -> str:
        return (
            str(self.joined_trace) if self.joined_trace else ", ".join(self.open_spans) or "waiting"
        )


current_trace: ContextVar[Trace] = ContextVar("trace")
observers: list[Callable[[str, float], None]] = []
"""Each is called with the name and the duration in seconds of every span that ends."""


def get_current_trace() -> Trace:
    """Return the current RPC's trace, or an empty one outside an RPC."""
    return current_trace.get(None) or Trace()


@contextmanager
def record_span(name: str) -> Iterator[None]:
    """Record the context as the span `name`, and report its duration to `observers`."""
    open_spans = get_current_trace().open_spans
    start_time = time.monotonic()
    open_spans.append(name)
    try:
        yield
    finally:
        open_spans.remove(name)
        for observer in observers:
            observer(name, time.monotonic() - start_time)
