"""Pull progress, its table, and the worker's prefetch queue."""

import itertools
import queue
from unittest.mock import Mock

import pytest
from rich.console import Console

from cri_shim.api import admin_pb2
from cri_shim.cli import pulls_table
from cri_shim.images import progress
from cri_shim.images.worker import unpack
from testing.node import DEFAULT_TIMEOUT


@pytest.mark.parametrize("width", [80, 140])
def test_pulls_fit_the_terminal(width):
    name = "registry.example.com/organisation/application:v1.22.3"
    sizes = {"bytes": 241_200_000, "total_bytes": 405_000_000, "bytes_per_second": 148_100_000}
    pull = admin_pb2.Pull(image=name, stage="downloading", layers=12, seconds=100, **sizes)
    console = Console(width=width, record=True)
    console.print(pulls_table._render_table([pull], width))
    text = console.export_text()
    assert len(text.splitlines()) == 2
    assert all(part in text for part in (name, "241.2 MB / 405.0 MB", "148.1 MB/s", "100 s"))


def test_endpoint_labels_are_bounded():
    stats = progress.EndpointStats()
    for index in range(1000):
        stats.get_counters(
            f"registry{index}.test", f"https://registry{index}.test/v2"
        ).retry_count += 1
    assert len(stats.counters) == progress.MAX_ENDPOINT_LABELS + 1
    assert stats.counters["other", "other"].retry_count == 1000 - progress.MAX_ENDPOINT_LABELS


def test_rate_samples_cover_only_the_window(monkeypatch):
    pull = progress.PullProgress("image", "")
    monkeypatch.setattr(progress, "time", Mock(monotonic=itertools.count().__next__))
    for _ in range(3600):
        pull.add_sample()
    assert len(pull._samples) == progress._RATE_WINDOW_SECONDS + 1


def test_worker_reads_a_bounded_number_of_chunks_ahead():
    produced = queue.SimpleQueue()

    def generate_chunks():
        for index in range(100):
            produced.put(index)
            yield b"x"

    chunks = unpack.PrefetchIterator(generate_chunks())
    for _ in range(unpack._PREFETCH_CHUNK_COUNT + 1):
        produced.get(timeout=DEFAULT_TIMEOUT)
    with pytest.raises(queue.Empty):
        produced.get(timeout=0.1)
    assert b"".join(chunks) == b"x" * 100
