"""Exponential back-off between retries."""

import math
import os
from collections.abc import Iterator


def generate_delays(
    initial_seconds: float, max_seconds: float = math.inf, *, jitter: float = 0
) -> Iterator[float]:
    """Yield delays indefinitely, doubling from `initial_seconds` up to `max_seconds`.

    Each delay is scaled by a random factor between 1 - `jitter` and 1 + `jitter`.
    """
    delay = min(initial_seconds, max_seconds)
    while True:
        # Not the random module, whose import would slow the pull worker's start.
        yield delay * (1 + jitter * (os.urandom(1)[0] / 128 - 1))
        delay = min(2 * delay, max_seconds)
