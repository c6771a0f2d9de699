"""The reads that wait for a span, in a journal that survives the fetcher.

The kernel delivers an event once, and takes the number of its descriptor as its only name. So a
successor needs each number and its span, and must keep new events from reusing those numbers.
"""

import errno
import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cri_shim.images.worker.span_protocol import MAX_EVENT_FD
from cri_shim.linux import fanotify

_RECORD = struct.Struct("?3xI24s")  # whether it is in use, the span, and the layer directory's name
_MAX_UNRECORDED_FDS = 2048


class PendingRead(NamedTuple):
    """A read of span `span_index` in the layer directory `layer_name`, since `start_time`."""

    fd: int
    layer_name: str
    span_index: int
    start_time: float


class PendingReads:
    """The unanswered events of the fanotify group `group_fd`, recorded in the file `journal_fd`.

    Create it before anything else opens a descriptor. It is not thread-safe.
    """

    def __init__(self, group_fd: int, journal_fd: int) -> None:
        os.ftruncate(journal_fd, MAX_EVENT_FD * _RECORD.size)
        self._group_fd = group_fd
        self._journal = mmap.mmap(journal_fd, 0, trackfd=False)
        self._reads: dict[int, PendingRead] = {}
        self._inherited_fds: set[int] = set()
        self._adopt_reads(journal_fd)

    def __iter__(self) -> Iterator[PendingRead]:
        return iter(list(self._reads.values()))

    def receive_reads(self) -> list[PendingRead]:
        """Return one batch of new reads. This process's own writes are allowed at once."""
        reads = []
        for fd, pid in fanotify.read_events(self._group_fd):
            if pid == os.getpid():
                fanotify.answer_event(self._group_fd, fd)
                os.close(fd)
                continue
            path = os.readlink(f"/proc/self/fd/{fd}").removesuffix(" (deleted)")
            _, layer_name, _, span_name = path.rsplit("/", 3)
            reads.append(PendingRead(fd, layer_name, int(span_name), time.monotonic()))
            self._write_record(fd, True, int(span_name), layer_name)
            self._reads[fd] = reads[-1]
        return reads

    def finish_read(self, read: PendingRead, error_number: int = 0) -> None:
        """Let `read` continue, or fail it with `error_number`."""
        fanotify.answer_event(self._group_fd, read.fd, error_number)
        self._write_record(read.fd, False, 0, "")
        del self._reads[read.fd]
        if read.fd not in self._inherited_fds:
            os.close(read.fd)

    def _write_record(self, fd: int, is_used: bool, span_index: int, layer_name: str) -> None:
        record = _RECORD.pack(is_used, span_index, layer_name.encode())
        self._journal[fd * _RECORD.size : (fd + 1) * _RECORD.size] = record

    def _adopt_reads(self, journal_fd: int) -> None:
        # The pages that were ever written bound the search.
        end = 0
        with suppress(OSError):
            while True:
                end = os.lseek(journal_fd, os.lseek(journal_fd, end, os.SEEK_DATA), os.SEEK_HOLE)
        records = _RECORD.iter_unpack(self._journal[:end])
        for fd, (is_used, span_index, name) in enumerate(records):
            if is_used:
                layer_name = name.rstrip(b"\0").decode()
                self._reads[fd] = PendingRead(fd, layer_name, span_index, time.monotonic())
                if os.path.lexists(f"/proc/self/fd/{fd}"):
                    self._inherited_fds.add(fd)
                else:
                    os.dup2(journal_fd, fd)
        # The predecessor may have died between reading and recording. The kernel repeats a read
        # that fails, which raises a new event.
        for fd in range(end // _RECORD.size + _MAX_UNRECORDED_FDS):
            if fd not in self._reads:
                fanotify.answer_event(self._group_fd, fd, errno.EIO)
