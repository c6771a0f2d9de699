"""Keeping the daemon's resident memory low."""

import asyncio
import gc

from cri_shim.linux import syscalls

_TRIM_THRESHOLD_BYTES = 32 << 20  # two copies of the largest reply
_TRIM_INTERVAL_SECONDS = 10


def configure_allocator() -> None:
    """Return freed memory only every `_TRIM_INTERVAL_SECONDS`. Call it once, after start-up.

    glibc would return a long list's buffers after every call, and faulting them in again costs
    three times as much as sending them.
    """
    gc.freeze()  # later collections need not traverse the modules
    gc.enable()
    syscalls.mallopt(syscalls.M_MMAP_THRESHOLD, _TRIM_THRESHOLD_BYTES // 2)
    syscalls.mallopt(syscalls.M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
    _trim_heap()


def _trim_heap() -> None:
    syscalls.malloc_trim()
    asyncio.get_running_loop().call_later(_TRIM_INTERVAL_SECONDS, _trim_heap)
