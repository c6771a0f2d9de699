"""The node-wide download rate limit."""

import fcntl
import os
import struct
import threading
import time

_TIMESTAMP = struct.Struct("d")
_BURST_SECONDS = 0.05

_thread_lock = threading.Lock()  # lockf excludes other processes, but not other threads


def consume_tokens(byte_count: int, bytes_per_second: int, rate_limiter_fd: int) -> None:
    """Sleep until `byte_count` more bytes fit within `bytes_per_second`.

    All workers share the file `rate_limiter_fd`, which holds the time of the next free token.
    """
    with _thread_lock:
        fcntl.lockf(rate_limiter_fd, fcntl.LOCK_EX)
        try:
            data = os.pread(rate_limiter_fd, _TIMESTAMP.size, 0).ljust(_TIMESTAMP.size, b"\0")
            start_time = max(_TIMESTAMP.unpack(data)[0], time.monotonic() - _BURST_SECONDS)
            end_time = start_time + byte_count / bytes_per_second
            os.pwrite(rate_limiter_fd, _TIMESTAMP.pack(end_time), 0)
        finally:
            fcntl.lockf(rate_limiter_fd, fcntl.LOCK_UN)
    time.sleep(max(end_time - time.monotonic(), 0))
