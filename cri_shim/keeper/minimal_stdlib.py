"""Standard library names, imported from the C modules that define them.

The public modules import `enum`, `collections` and more, which would add a third to the memory of
the keeper and of the reaper. Constants are plain integers here, and a socket has no `accept`.
"""

import _socket as socket

TYPE_CHECKING = False  # `_signal` and `_collections` have no type stubs
if TYPE_CHECKING:
    import signal
    from collections import deque
    from functools import partial
else:
    import _signal as signal
    from _collections import deque
    from _functools import partial

__all__ = ["deque", "partial", "signal", "socket"]
