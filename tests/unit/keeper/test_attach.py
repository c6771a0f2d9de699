"""Backpressure from an attach client, on a fake clock."""

import os
from types import SimpleNamespace

import pytest

from cri_shim.keeper import attach
from cri_shim.keeper.event_loop import EventLoop

CHUNK = bytes(64 << 10)


@pytest.fixture
def harness(monkeypatch):
    harness = SimpleNamespace(now=0.0, loop=EventLoop(), close_results=[])
    monkeypatch.setattr(attach, "time", SimpleNamespace(monotonic=lambda: harness.now))
    harness.read_fd, write_fd = os.pipe()
    harness.client = attach.AttachClient(
        harness.loop, {"stdout": write_fd}, lambda: None, harness.close_results.append
    )
    yield harness
    harness.client.close()
    os.close(harness.read_fd)


def test_a_client_that_lags_steady_output_is_closed_without_backpressure(harness):
    for _ in range(100):
        harness.now += len(CHUNK) / (3 << 20)
        harness.client.send_chunk("stdout", CHUNK)
        assert not harness.client.is_full
    assert harness.close_results == [False]


def test_a_client_that_reads_gets_all_of_a_burst(harness, monkeypatch):
    monkeypatch.setattr(attach, "DRAIN_TIMEOUT_SECONDS", 1000)
    unread_bytes = 0
    while not harness.client.is_full:
        harness.client.send_chunk("stdout", CHUNK)
        unread_bytes += len(CHUNK)
    while unread_bytes := unread_bytes - len(os.read(harness.read_fd, 1 << 20)):
        harness.loop.call_later(0, lambda: None)
        harness.loop.run_once()
    assert not harness.client.is_full
    harness.client.close_when_drained()
    assert harness.close_results == [True]
