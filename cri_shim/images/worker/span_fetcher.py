"""The span fetcher: the process that fills the spans of the node's incomplete lazy layers.

It outlives the daemon, until every layer is complete. Its only state is the length of each span
and the journal of pending reads, so it may be killed at any instant.
"""

import errno
import json
import math
import os
import pickle
import select
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn

from cri_shim.images.worker import span_protocol as protocol
from cri_shim.images.worker.download_priority import DownloadPriority
from cri_shim.images.worker.pending_reads import PendingRead, PendingReads
from cri_shim.images.worker.served_layer import (
    MISSING,
    REQUESTED,
    STORED,
    ServedLayer,
)
from cri_shim.images.worker.span_reader import read_spans
from cri_shim.images.worker.span_verifier import TocVerifier, sync_layer
from cri_shim.linux import fanotify
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots import span_index

MAX_FOREGROUND_REQUESTS = 6
"""For each registry, the limit on requests for reads, and separately on those for prefetching."""
BACKGROUND_DELAY_SECONDS = 0.75
"""The time after a pull in which the link and the CPU are left to the container's start."""
_SLOW_READ_SECONDS = 0.3
_POLL_MILLISECONDS = 50
_CORRUPT_ATTEMPTS_BEFORE_VERIFYING = 8

type _JobType = Literal["read", "prefetch", "background", "verify"]


class SpanFetcher:
    """Answers the events of the group `group_fd` for layers in `layers_directory`."""

    def __init__(self, layers_directory: str, group_fd: int, reads: PendingReads) -> None:
        self._layers_directory = layers_directory
        self._group_fd = group_fd
        self._reads = reads
        self._lock = threading.Lock()
        self._layers: dict[str, ServedLayer] = {}  # by the directory's name
        self._limits = protocol.SetLimits(0, 0, 0, math.inf)
        self._job_counts: Counter[tuple[_JobType, str]] = Counter()  # by type and registry
        self._totals: Counter[str] = Counter()
        self._is_detached = False
        self._priority = DownloadPriority()
        self._awaited_spans: dict[str, set[int]] = {}  # by the layer's directory

    def run_forever(self) -> NoReturn:
        """Serve until the daemon kills this process, or has exited and no layer is incomplete."""
        for target in (self._receive_commands, self._send_reports):
            threading.Thread(target=_exit_on_error, args=(target,), daemon=True).start()
        poller = select.poll()
        poller.register(self._group_fd, select.POLLIN)
        while True:
            is_readable = poller.poll(_POLL_MILLISECONDS)
            with self._lock:
                reads = self._reads.receive_reads()
                for read in reads:
                    self._note_read(read)
                self._update_state()
                if self._is_detached and not is_readable:
                    self._exit_if_done()

    # The daemon's connection

    def _receive_commands(self) -> None:
        with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
            while True:
                command = pickle.load(sys.stdin.buffer)
                with suppress(FileNotFoundError):  # The layer has been deleted since.
                    self._run_command(command)
        with self._lock:
            self._is_detached = True
            self._limits = self._limits._replace(
                free_slot_count=max(self._limits.free_slot_count, 1)
            )
            for layer in self._layers.values():
                layer.background_time = 0

    def _run_command(self, command: protocol.Command) -> None:
        if isinstance(command, protocol.SetLimits):
            self._limits = command
            return
        name = os.path.basename(command.directory)
        layer = self._layers.get(name)
        if isinstance(command, protocol.AddLayer) and not layer:
            new_layer = ServedLayer(command.directory, command.location)
            with self._lock:
                self._layers[name] = new_layer
        elif isinstance(command, protocol.Prefetch) and layer:
            spans = set(layer.locate_files(command.files))
            with self._lock:
                layer.prefetch_spans |= spans
        with self._lock:
            if isinstance(command, protocol.AddLayer) and layer:
                layer.replace_location(command.location)
            elif isinstance(command, protocol.RemoveLayer) and layer:
                self._layers.pop(name).client.close()
            elif isinstance(command, protocol.StartBackground) and layer:
                start_time = time.monotonic() + BACKGROUND_DELAY_SECONDS
                layer.background_time = min(layer.background_time, start_time)
            self._update_state()

    def _send_reports(self) -> None:
        with suppress(ConnectionError), open(1, "wb", closefd=False) as output:
            while True:
                with self._lock:
                    totals = self._totals
                    self._totals = Counter()
                    report = protocol.SpanReport(
                        {layer.directory: layer.take_status() for layer in self._layers.values()},
                        totals["received_bytes"],
                        totals["delayed_reads"],
                        totals["delay_microseconds"] / 1e6,
                        totals["failed_reads"],
                    )
                output.write(json.dumps(report).encode() + b"\n")
                output.flush()
                time.sleep(protocol.REPORT_INTERVAL_SECONDS)

    def _exit_if_done(self) -> None:
        layers = self._layers.values()
        if all(layer.has_verdict or not os.path.exists(layer.directory) for layer in layers):
            os._exit(0)

    # Scheduling. The caller holds the lock.

    def _note_read(self, read: PendingRead) -> None:
        if layer := self._layers.get(read.layer_name):
            layer.last_read_time = read.start_time
            layer.last_read_span = read.span_index

    def _update_state(self) -> None:
        """Answer the reads that can be answered, and start requests in order of priority."""
        now = time.monotonic()
        busy_registries = set()
        awaited_spans: dict[str, set[int]] = {}
        for read in self._reads:
            layer = self._layers.get(read.layer_name)
            if self._try_finish_read(read, layer, now) or not layer or now < layer.retry_time:
                continue
            awaited_spans.setdefault(layer.directory, set()).add(read.span_index)
            if layer.states[read.span_index] == MISSING and self._has_capacity("read", layer):
                self._start_download("read", layer, read.span_index)
            if now - read.start_time > _SLOW_READ_SECONDS:  # The link is the bottleneck.
                busy_registries.add(layer.location.registry)
        self._awaited_spans = awaited_spans
        if not awaited_spans:
            self._priority.resume_downloads()
        ready_layers = [
            layer
            for layer in self._layers.values()
            if now >= layer.retry_time and not layer.has_verdict
        ]
        for layer in ready_layers:
            while (
                self._has_capacity("prefetch", layer) and (first := layer.find_prefetch_span()) >= 0
            ):
                self._start_download("prefetch", layer, first)
                if not layer.is_failing:
                    self._postpone_background(layer.location.pull_id, now)
        self._start_background_jobs(
            [
                layer
                for layer in ready_layers
                if now >= layer.background_time and layer.location.registry not in busy_registries
            ]
        )

    def _postpone_background(self, pull_id: str, now: float) -> None:
        """The start that needs the prefetched files is still to come."""
        for layer in self._layers.values():
            if layer.location.pull_id == pull_id:
                layer.background_time = max(layer.background_time, now + BACKGROUND_DELAY_SECONDS)

    def _try_finish_read(self, read: PendingRead, layer: ServedLayer | None, now: float) -> bool:
        if layer:
            is_stored = layer.states[read.span_index] == STORED
            is_lost = False
        else:  # The daemon has not added the layer yet, or has removed it.
            directory = f"{self._layers_directory}/{read.layer_name}"
            is_stored = span_index.read_verdict(directory)[0] in ("equal", "rounded")
            is_lost = not os.path.exists(directory)
        if is_stored:
            self._reads.finish_read(read)
            self._totals["delayed_reads"] += 1
            self._totals["delay_microseconds"] += int((now - read.start_time) * 1e6)
        elif is_lost or now - read.start_time >= self._limits.read_timeout:
            self._reads.finish_read(read, errno.EIO)
            self._totals["failed_reads"] += 1
        else:
            return False
        return True

    def _has_capacity(self, job_type: _JobType, layer: ServedLayer) -> bool:
        """Except for reads, a failing layer gets one request, and leaves the rest to others."""
        limits = self._limits
        limit = limits.connection_count if job_type == "background" else MAX_FOREGROUND_REQUESTS
        is_probing = job_type != "read" and layer.is_failing and REQUESTED in layer.states
        return not is_probing and self._job_counts[job_type, layer.location.registry] < limit

    def _start_background_jobs(self, layers: list[ServedLayer]) -> None:
        """Layers that were read most recently go first. A failing registry goes last."""
        layers.sort(key=lambda layer: (layer.is_failing, -layer.last_read_time))
        incomplete = [layer for layer in layers if not layer.is_downloaded]
        registries = dict.fromkeys(layer.location.registry for layer in incomplete)
        allowed_registries = list(registries)[: self._limits.free_slot_count]
        for layer in incomplete:
            registry = layer.location.registry
            if registry not in allowed_registries or self._job_counts["prefetch", registry]:
                continue
            if layer.corrupt_count >= _CORRUPT_ATTEMPTS_BEFORE_VERIFYING:
                self._start_verification(layer)  # The blob itself may contradict its TOC.
            while (
                self._has_capacity("background", layer)
                and (first := layer.find_background_span()) >= 0
            ):
                self._start_download("background", layer, first)
        # Verification takes CPU from the download, so it waits for the image's other layers.
        busy_pulls = {layer.location.pull_id for layer in incomplete if not layer.is_failing}
        for layer in layers:
            if layer.is_downloaded and layer.location.pull_id not in busy_pulls:
                self._start_verification(layer)

    def _start_download(self, job_type: _JobType, layer: ServedLayer, first: int) -> None:
        chunks, spans = layer.claim_spans(first)
        self._start_job(job_type, layer, partial(self._download_spans, layer, chunks, spans))

    def _start_verification(self, layer: ServedLayer) -> None:
        if not self._job_counts["verify", layer.location.registry]:
            layer.corrupt_count = 0
            self._start_job("verify", layer, partial(self._verify_layer, layer))

    def _start_job(self, job_type: _JobType, layer: ServedLayer, job: Callable[[], None]) -> None:
        key = job_type, layer.location.registry

        def run_job() -> None:
            failure = None
            try:
                job()
            except Exception as error:
                failure = FetchError.from_exception(error)
            with self._lock:
                if failure:
                    layer.record_failure(failure)
                self._job_counts[key] -= 1
                self._update_state()

        self._job_counts[key] += 1
        threading.Thread(target=_exit_on_error, args=(run_job,), daemon=True).start()

    # Jobs. Each has a thread.

    def _download_spans(self, layer: ServedLayer, chunks: range, claimed_spans: set[int]) -> None:
        offsets = map(layer.table.get_offset, (chunks.start, chunks.stop))
        blob = self._priority.pace_buffers(
            self._count_bytes(layer.client.stream_range(layer.blob, *offsets)),
            lambda: not claimed_spans.isdisjoint(self._awaited_spans.get(layer.directory, ())),
        )
        try:
            for span in read_spans(layer.directory, layer.index, layer.table, chunks, blob):
                if span.index not in claimed_spans:
                    continue
                layer.write_span(span)
                path = span_index.get_span_path(layer.directory, span.index)
                fanotify.remove_mark(self._group_fd, path)
                with self._lock:
                    claimed_spans.remove(span.index)
                    layer.record_success(span.index)
                    self._update_state()
        finally:
            with self._lock:
                layer.release_spans(claimed_spans)

    def _count_bytes(self, buffers: Iterator[bytes]) -> Iterator[bytes]:
        for buffer in buffers:
            self._totals["received_bytes"] += len(buffer)
            yield buffer

    def _verify_layer(self, layer: ServedLayer) -> None:
        limit = self._limits.max_layer_bytes
        verifier = TocVerifier(layer.directory, layer.index, layer.client, limit)
        verdict: span_index.Verdict = "mismatch"
        if not layer.is_downloaded:
            if not (message := verifier.find_chunk_mismatch()):
                return
        else:
            # A predecessor may have been killed between writing a span and removing its mark.
            for index in range(len(layer.states)):
                path = span_index.get_span_path(layer.directory, index)
                fanotify.remove_mark(self._group_fd, path)
            verdict, message = verifier.verify_spans()
            sync_layer(layer.directory)
        span_index.write_verdict(layer.directory, verdict, message)
        layer.has_verdict = True


def _exit_on_error(function: Callable[[], None]) -> None:
    """Without one of its threads the fetcher would hang. The daemon starts another."""
    try:
        function()
    except BaseException as error:
        message = FetchError.from_exception(error) if isinstance(error, Exception) else error
        print(f"the span fetcher failed: {message}", file=sys.stderr, flush=True)
        os._exit(1)
