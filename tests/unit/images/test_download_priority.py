"""The pacing of the span fetcher's downloads, on a simulated clock."""

import pytest

from cri_shim.images.worker import download_priority
from cri_shim.images.worker.download_priority import (
    _HOLD_SECONDS,
    _MAX_PAUSE_SECONDS,
    _POLL_SECONDS,
    DownloadPriority,
)


class SimulatedClock:
    """Advances only in `sleep`, which then calls `on_sleep` in place of the other threads."""

    def __init__(self):
        self.now = 100.0
        self.on_sleep = lambda: None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 110, "the pause does not end"
        self.on_sleep()

    def measure_pause(self, download):
        """Return the time that the next buffer of `download` takes."""
        start_time = self.now
        next(download)
        return self.now - start_time


@pytest.fixture
def clock(monkeypatch):
    clock = SimulatedClock()
    monkeypatch.setattr(download_priority, "time", clock)
    return clock


@pytest.fixture
def priority():
    return DownloadPriority()


def start_download(priority, is_awaited):
    return priority.pace_buffers([b"data"] * 1000, is_awaited)


def approximate_pause(seconds):
    return pytest.approx(seconds, abs=_POLL_SECONDS * 1.5)


@pytest.mark.parametrize("is_awaited", [False, True])
def test_downloads_of_equal_priority_do_not_pause(clock, priority, is_awaited):
    buffers = [b"a", b"", b"bc"]
    start_time = clock.now
    for _ in range(2):
        assert list(priority.pace_buffers(buffers, lambda: is_awaited)) == buffers
    assert clock.now == start_time


def test_pause_ends_when_the_awaited_download_stalls(clock, priority):
    other_download = start_download(priority, lambda: False)
    next(start_download(priority, lambda: True))
    assert clock.measure_pause(other_download) == approximate_pause(_HOLD_SECONDS)
    assert clock.measure_pause(other_download) == 0


def test_busy_awaited_download_delays_each_buffer_by_at_most_the_limit(clock, priority):
    other_download = start_download(priority, lambda: False)
    awaited_download = start_download(priority, lambda: True)
    next(awaited_download)
    clock.on_sleep = lambda: next(awaited_download)
    for _ in range(2):
        assert clock.measure_pause(other_download) == approximate_pause(_MAX_PAUSE_SECONDS)


def test_resume_downloads_ends_a_pause(clock, priority):
    next(start_download(priority, lambda: True))
    clock.on_sleep = priority.resume_downloads
    other_download = start_download(priority, lambda: False)
    assert clock.measure_pause(other_download) == pytest.approx(_POLL_SECONDS)


def test_paused_download_continues_and_pauses_others_once_a_read_waits_for_it(clock, priority):
    next(start_download(priority, lambda: True))
    read_time = clock.now + _HOLD_SECONDS / 2
    download = start_download(priority, lambda: clock.now >= read_time)
    assert clock.measure_pause(download) == approximate_pause(_HOLD_SECONDS / 2)
    other_download = start_download(priority, lambda: False)
    assert clock.measure_pause(other_download) == approximate_pause(_HOLD_SECONDS)
