"""The progress of each pull, and statistics about registry endpoints."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

import structlog

from cri_shim.registry.types import EndpointEvent

log = structlog.get_logger()
type PullStage = Literal[
    "queued", "resolving", "verifying", "downloading", "settling", "syncing", "background"
]
"""`cri-shim pulls` shows these. "settling" is the stage that builds fix-up layers, and
"background" the download of lazy layers after their pull has returned."""
MAX_ENDPOINT_LABELS = 64
MAX_FALLBACK_ENTRIES = 16
_RATE_WINDOW_SECONDS = 5.0
_LOG_INTERVAL_SECONDS = 10


@dataclass
class EndpointCounters:
    """The totals of one endpoint of one registry."""

    request_count: int = 0
    retry_count: int = 0
    fallback_count: int = 0
    """Requests that failed here and went to another endpoint."""
    last_error_time: float = 0
    """A Unix time, or 0."""


class EndpointStats:
    """Counters for the metrics. Pods choose the registries, so the number of keys is bounded."""

    def __init__(self) -> None:
        self.counters: dict[tuple[str, str], EndpointCounters] = {}

    def get_counters(self, registry: str, url: str) -> EndpointCounters:
        """Return the counters of `url`. Beyond MAX_ENDPOINT_LABELS, both labels are "other"."""
        key = registry, url
        if key not in self.counters and len(self.counters) >= MAX_ENDPOINT_LABELS:
            key = "other", "other"
        return self.counters.setdefault(key, EndpointCounters())


@dataclass
class LayerTransfer:
    """The download of one layer, which several pulls may share."""

    size: int
    """Negative if unknown."""
    received_bytes: int = 0
    last_data_time: float = 0

    def set_received_bytes(self, received_bytes: int) -> None:
        """Update the total to `received_bytes`, and note the time if it changed."""
        if received_bytes != self.received_bytes:
            self.received_bytes = received_bytes
            self.last_data_time = time.monotonic()


@dataclass(eq=False)
class PullProgress:
    """The state of one pull or import."""

    image: str
    handler: str
    pod: str = ""
    registry: str = ""
    """Empty for an import."""
    stage: PullStage = "queued"
    has_download_slot: bool = False
    transfers: list[LayerTransfer] = field(default_factory=list)
    completed_layer_count: int = 0
    endpoint: str = ""
    """The URL of the endpoint of the latest request."""
    fallbacks: list[str] = field(default_factory=list)
    """Each distinct "FAILED_URL -> URL"."""
    retry_count: int = 0
    last_error: str = ""
    not_lazy_reasons: list[str] = field(default_factory=list)
    """For an image under `pull.lazy_registries`, why it or a large layer is not lazy."""
    endpoint_stats: EndpointStats = field(default_factory=EndpointStats)
    start_time: float = field(default_factory=time.monotonic)
    _samples: deque[tuple[float, int]] = field(default_factory=deque)

    @property
    def received_bytes(self) -> int:
        return sum(transfer.received_bytes for transfer in self.transfers)

    @property
    def partial_bytes(self) -> int:
        """The received bytes of incomplete layers, which a cancellation discards."""
        return sum(
            transfer.received_bytes
            for transfer in self.transfers
            if transfer.received_bytes < transfer.size
        )

    @property
    def total_bytes(self) -> int:
        """The compressed bytes to download, which exclude stored layers."""
        return sum(max(transfer.size, transfer.received_bytes) for transfer in self.transfers)

    @property
    def last_data_time(self) -> float:
        return max((transfer.last_data_time for transfer in self.transfers), default=0)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def bytes_per_second(self) -> float:
        """The download rate over the last _RATE_WINDOW_SECONDS."""
        sample_time, sample_bytes = self._samples[0] if self._samples else (self.start_time, 0)
        seconds = max(time.monotonic() - sample_time, 1e-3)
        return max(self.received_bytes - sample_bytes, 0) / seconds

    def record_event(self, event: EndpointEvent) -> None:
        """Show and count `event`, and log it if it is a retry or a fallback."""
        self.endpoint = event.url
        counters = self.endpoint_stats.get_counters(self.registry, event.url)
        counters.request_count += 1
        if event.event_type == "request":
            return
        self.last_error = f"{event.failed_url}: {event.error_message}"
        failed_counters = self.endpoint_stats.get_counters(self.registry, event.failed_url)
        failed_counters.last_error_time = time.time()
        if event.event_type == "retry":
            self.retry_count += 1
            counters.retry_count += 1
        else:
            failed_counters.fallback_count += 1
            fallback = f"{event.failed_url} -> {event.url}"
            if fallback not in self.fallbacks and len(self.fallbacks) < MAX_FALLBACK_ENTRIES:
                self.fallbacks.append(fallback)
        log.warning(
            f"pull {event.event_type}",
            image=self.image,
            endpoint=event.url,
            failed_endpoint=event.failed_url,
            retries=self.retry_count,
            error=event.error_message,
        )

    def record_failure(self) -> None:
        """Note that the pull failed at its current endpoint."""
        if self.endpoint:
            counters = self.endpoint_stats.get_counters(self.registry, self.endpoint)
            counters.last_error_time = time.time()

    async def report_periodically(self) -> None:
        """Sample the rate, and log the progress every _LOG_INTERVAL_SECONDS, until cancelled."""
        log_time = time.monotonic()
        while True:
            self.add_sample()
            await asyncio.sleep(1)
            if self.stage != "queued" and time.monotonic() - log_time >= _LOG_INTERVAL_SECONDS:
                log_time = time.monotonic()
                log.info(
                    "pull progress",
                    image=self.image,
                    stage=self.stage,
                    bytes=self.received_bytes,
                    total_bytes=self.total_bytes,
                    bytes_per_second=round(self.bytes_per_second),
                    endpoint=self.endpoint,
                    retries=self.retry_count,
                    last_error=self.last_error,
                )

    def add_sample(self) -> None:
        """Note the received bytes, for `bytes_per_second`."""
        now = time.monotonic()
        self._samples.append((now, self.received_bytes))
        while now - self._samples[0][0] > _RATE_WINDOW_SECONDS:
            self._samples.popleft()
