"""Cgroup statistics common to v1 and v2, and readers for the kernel's text files."""

import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

CGROUP_REMOVED_ERRNOS = (errno.ENOENT, errno.ENODEV, errno.ENOTDIR, errno.ENAMETOOLONG)
"""The errors for a cgroup that is removed before the open or the read, or whose path is invalid."""
_CHUNK_BYTES = 16384
_UNLIMITED = 1 << 62  # cgroup v1 has no "max", and shows a number near 2**63


class PsiData(NamedTuple):
    """One line of a pressure file: percentages over three windows, and a total in nanoseconds."""

    avg10: float
    avg60: float
    avg300: float
    total: int


type PsiStats = dict[str, PsiData]
"""By `some` and `full`. Empty if the kernel has PSI disabled."""


class CgroupUsage(msgspec.Struct, kw_only=True):
    """The values of a stats RPC. Times are in nanoseconds, sizes in bytes; None is no limit."""

    cpu_nanoseconds: int = 0
    memory_bytes: int = 0
    inactive_file: int = 0
    rss: int = 0
    page_faults: int = 0
    major_page_faults: int = 0
    swap_bytes: int = 0
    task_count: int = 0
    memory_limit: int | None = None
    swap_limit: int | None = None
    cpu_pressure: PsiStats = {}
    memory_pressure: PsiStats = {}
    io_pressure: PsiStats = {}

    @property
    def working_set(self) -> int:
        return max(self.memory_bytes - self.inactive_file, 0)


class BlockIoStats(NamedTuple):
    """The I/O counters of one block device."""

    read_bytes: int
    written_bytes: int
    read_count: int
    write_count: int


class CgroupDetails(msgspec.Struct, kw_only=True):
    """The additional values of the metrics RPC. As in cAdvisor, 0 means no limit."""

    cpu_user: int = 0
    cpu_system: int = 0
    periods: int = 0
    throttled_periods: int = 0
    throttled_nanoseconds: int = 0
    cpu_period: int = 0
    cpu_quota: int = 0
    cpu_shares: int = 0
    cache: int = 0
    mapped_file: int = 0
    active_file: int = 0
    kernel_memory: int = 0
    peak_memory: int = 0
    memory_fail_count: int = 0
    oom_kill_count: int = 0
    memory_reservation: int = 0
    swap_limit: int = 0
    task_limit: int = 0
    devices: dict[str, BlockIoStats] = {}
    """By MAJOR:MINOR."""


class FlatKeyedFile:
    """Looks up single keys in `text`, a file of `name value` lines. A missing key gives 0."""

    def __init__(self, text: bytes) -> None:
        self._text = b"\n" + text

    def __getitem__(self, name: bytes) -> int:
        text = self._text
        key = b"\n%b " % name
        if (start := text.find(key)) < 0:
            return 0
        return int(text[start + len(key) : text.index(b"\n", start + 1)])


def sum_usage(usages: Sequence[CgroupUsage]) -> CgroupUsage:
    """Sum the counters of `usages`, for a pod with no cgroup. Limits and pressure stay unset."""
    return CgroupUsage(
        cpu_nanoseconds=sum(usage.cpu_nanoseconds for usage in usages),
        memory_bytes=sum(usage.memory_bytes for usage in usages),
        inactive_file=sum(usage.inactive_file for usage in usages),
        rss=sum(usage.rss for usage in usages),
        page_faults=sum(usage.page_faults for usage in usages),
        major_page_faults=sum(usage.major_page_faults for usage in usages),
        swap_bytes=sum(usage.swap_bytes for usage in usages),
        task_count=sum(usage.task_count for usage in usages),
    )


def read_file(path: str) -> bytes:
    """Return the content of the kernel file at `path`, with as few system calls as possible."""
    fd = os.open(path, os.O_RDONLY)
    try:
        chunk = os.read(fd, _CHUNK_BYTES)
        text = chunk
        while len(chunk) > 2048:  # seq_file returns up to a page, in whole lines
            text += (chunk := os.read(fd, _CHUNK_BYTES))
        return text
    finally:
        os.close(fd)


def read_optional_file(path: str) -> bytes:
    """Return the content of `path`, or b"" if the kernel or the cgroup lacks the file."""
    try:
        return read_file(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP):
            raise
        return b""


def read_integer(path: str) -> int:
    """Return the integer in the file at `path`, or 0 if the file is missing."""
    return int(read_optional_file(path) or 0)


def read_limit(path: str) -> int | None:
    """Return the limit in the file at `path`, or None if it is unlimited or missing."""
    text = read_optional_file(path).rstrip()
    return value if text.isdigit() and (value := int(text)) < _UNLIMITED else None
