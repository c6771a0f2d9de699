"""Matching of OOM kills in the kernel log."""

import time

import pytest

from cri_shim.keeper import oom
from cri_shim.keeper.protocol import ContainerProcessState


@pytest.mark.parametrize(
    ("age_microseconds", "text", "has_host_pids", "expected"),
    [
        (0, "Out of memory: Killed process 42 (dd) total-vm:1kB", True, True),
        (0, "Memory cgroup out of memory: Killed process 42 (dd) total-vm:1kB", True, True),
        (0, "Out of memory: Killed process 42 (dd) total-vm:1kB", False, False),
        (0, "Out of memory: Killed process 421 (dd) total-vm:1kB", True, False),
        (9, "Out of memory: Killed process 42 (dd) total-vm:1kB", True, False),
    ],
)
def test_a_rate_limited_oom_kill_is_matched_by_pid(age_microseconds, text, has_host_pids, expected):
    start_ns = time.monotonic_ns()
    state = ContainerProcessState({"id": "abc", "pid": 42, "launched_monotonic": start_ns})
    line = f"3,100,{start_ns // 1000 + 1 - age_microseconds},-;{text}\n".encode()
    assert oom.matches_kill(line, state, has_host_pids=has_host_pids) is expected
