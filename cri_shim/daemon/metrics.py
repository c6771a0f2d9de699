"""Prometheus metrics about the daemon. Imported only if `metrics.address` is set."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from socketserver import ThreadingTCPServer
from typing import Any, override

from prometheus_client import (
    REGISTRY,
    Counter,
    Histogram,
    Info,
    MetricsHandler,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cri_shim import __version__
from cri_shim.api import cri_pb2 as cri
from cri_shim.config.sections import split_host_port
from cri_shim.daemon import log_output
from cri_shim.errors import StartupError
from cri_shim.images.manager import ImageManager
from cri_shim.images.progress import EndpointCounters
from cri_shim.network.provider import NetworkProvider
from cri_shim.nri.service import NriService
from cri_shim.pods.container import Container
from cri_shim.pods.hooks import HookDispatcher, LifecycleHooks
from cri_shim.pods.state import RuntimeState
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.server import rpc
from cri_shim.util import spans

_DURATION_BUCKETS = (
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    10,
    30,
    120,
)
_MAX_CONNECTIONS = 16
_LAZY_COUNTERS = {
    "delayed_reads": "Reads of lazy layers that waited for a download.",
    "read_delay_seconds": "Time that reads of lazy layers waited.",
    "failed_reads": "Reads of lazy layers that failed with EIO.",
    "rejected_layers": "Lazy layers whose archive contradicted their table of contents.",
}


def start_metrics_server(
    address: str,
    state: RuntimeState,
    keeper: KeeperClient,
    network: NetworkProvider,
    images: ImageManager,
    hooks: HookDispatcher,
    nri: NriService,
    reload_succeeded: Callable[[], bool],
) -> None:
    """Serve metrics about the given components at `address` until the process exits.

    Raises `StartupError` if `address` cannot be bound.
    """
    disable_created_metrics()  # type: ignore[no-untyped-call]
    Info("cri_shim_build", "The running release.").info({"version": __version__})
    _register_rpc_metrics()
    hooks.register_hooks(_OomKillCounter())
    REGISTRY.register(_StateCollector(state, keeper, network, images, nri, reload_succeeded))
    try:
        server = _MetricsServer(*split_host_port(address))
    except OSError as error:
        raise StartupError(
            f"cannot serve metrics on {address}: {error.strerror}",
            suggested_fix="choose another `metrics.address`",
        ) from error
    threading.Thread(None, server.serve_forever, "metrics", [None], daemon=True).start()


def _register_rpc_metrics() -> None:
    rpc_counter = Counter("cri_shim_rpc_requests", "Completed RPCs.", ["rpc", "code"])
    rpc_durations = Histogram(
        "cri_shim_rpc_duration_seconds", "Duration of RPCs.", ["rpc"], buckets=_DURATION_BUCKETS
    )
    span_durations = Histogram(
        "cri_shim_step_duration_seconds",
        "Duration of the steps of RPCs.",
        ["step"],
        buckets=_DURATION_BUCKETS,
    )

    def observe_rpc(name: str, code: str, seconds: float) -> None:
        rpc_counter.labels(name, code).inc()
        rpc_durations.labels(name).observe(seconds)

    rpc.observers.append(observe_rpc)
    spans.observers.append(lambda name, seconds: span_durations.labels(name).observe(seconds))


class _OomKillCounter(LifecycleHooks):
    def __init__(self) -> None:
        self._counter = Counter("cri_shim_oom_kills", "Containers that the OOM killer terminated.")

    @override
    async def on_container_exited(self, container: Container) -> None:
        if container.record.exit_status and container.record.exit_status.reason == "OOMKilled":
            self._counter.inc()


@dataclass(eq=False)
class _StateCollector(Collector):
    """Reads the daemon's state in a scrape's thread, so it copies a collection to iterate it."""

    state: RuntimeState
    keeper: KeeperClient
    network: NetworkProvider
    images: ImageManager
    nri: NriService
    reload_succeeded: Callable[[], bool]

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_pull_metrics()
        yield from self._collect_nri_metrics()
        yield _build_state_gauge(
            "pods",
            "Pod sandboxes.",
            _count_by_state(self.state.pods.published, cri.PodSandboxState),
        )
        containers = _count_by_state(self.state.containers.published, cri.ContainerState)
        yield _build_state_gauge("containers", "Containers.", containers)
        yield _build_gauge(
            "keeper_up", "Whether the keeper is connected.", self.keeper.is_connected
        )
        yield _build_counter(
            "keeper_reconnections", "Reconnections to the keeper.", self.keeper.reconnect_count
        )
        yield _build_counter(
            "container_log_dropped_bytes",
            "Container output that could not be written to its log.",
            self.keeper.dropped_log_bytes,
        )
        yield _build_gauge(
            "network_ready",
            "Whether the pod network is ready.",
            not self.network.get_not_ready_reason(),
        )
        yield _build_gauge(
            "reload_successful", "Whether the last reload succeeded.", self.reload_succeeded()
        )
        yield _build_counter(
            "log_lines_dropped",
            "Log lines that could not be written to stderr.",
            log_output.sink.dropped_line_count,
        )

    def _collect_nri_metrics(self) -> Iterator[Metric]:
        names = [plugin["name"] for plugin in self.nri.list_plugins()]
        plugins = GaugeMetricFamily(
            "cri_shim_nri_plugins", "Connected NRI plugins.", labels=["plugin"]
        )
        for name in dict.fromkeys(names):
            plugins.add_metric([name], names.count(name))
        yield plugins
        failures = CounterMetricFamily(
            "cri_shim_nri_failures", "Failed calls of NRI plugins.", labels=["plugin", "cause"]
        )
        for labels, count in self.nri.failure_counts.items():
            failures.add_metric(labels, count)
        yield failures

    def _collect_pull_metrics(self) -> Iterator[Metric]:
        images = self.images
        pulls = images.list_pulls()
        queued = sum(pull.stage == "queued" for pull in pulls)
        background = sum(pull.stage == "background" for pull in pulls)
        counts = {"queued": queued, "running": len(pulls) - queued - background}
        yield _build_state_gauge("pulls", "Image pulls.", counts | {"background": background})
        totals = images.puller.lazy_layers.totals if images.puller.lazy_layers else {}
        for name, description in _LAZY_COUNTERS.items():
            yield _build_counter(f"lazy_{name}", description, totals.get(name, 0))
        remaining = sum(pull.total_bytes - pull.received_bytes for pull in pulls)
        yield _build_gauge("pull_remaining_bytes", "Bytes left in running pulls.", remaining)
        yield _build_counter(
            "pull_received_bytes", "Bytes downloaded by pulls.", images.received_bytes
        )
        yield from _collect_endpoint_metrics(images.puller.endpoint_stats.counters.copy())


def _collect_endpoint_metrics(
    counters: Mapping[tuple[str, str], EndpointCounters],
) -> Iterator[Metric]:
    for family_type, name, description, attribute in (
        (CounterMetricFamily, "requests", "Requests to an endpoint.", "request_count"),
        (CounterMetricFamily, "retries", "Requests repeated at an endpoint.", "retry_count"),
        (CounterMetricFamily, "fallbacks", "Fallbacks to the next endpoint.", "fallback_count"),
        (
            GaugeMetricFamily,
            "last_error_timestamp_seconds",
            "Time of the last error.",
            "last_error_time",
        ),
    ):
        family = family_type(f"cri_shim_pull_{name}", description, labels=["registry", "endpoint"])
        for labels, endpoint_counters in counters.items():
            family.add_metric(labels, getattr(endpoint_counters, attribute))
        yield family


def _count_by_state(entries: Mapping[str, Any], states: Any) -> dict[str, int]:
    current_states = [entry.state for entry in list(entries.values())]
    return {
        name.partition("_")[2].lower(): current_states.count(state)
        for name, state in states.items()
    }


def _build_state_gauge(name: str, description: str, counts: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"cri_shim_{name}", description, labels=["state"])
    for state, count in counts.items():
        family.add_metric([state], count)
    return family


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"cri_shim_{name}", description, value)


def _build_counter(name: str, description: str, value: float) -> Metric:
    return CounterMetricFamily(f"cri_shim_{name}", description, value)


class _ScrapeHandler(MetricsHandler):
    timeout = 10

    def log_message(self, *_: object, **__: object) -> None:
        """Discard the access log, which the base class writes to stderr."""


class _MetricsServer(ThreadingTCPServer):
    """Limits connections: the library's server lets idle clients hold any number of threads."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._connection_slots = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__((host, port), _ScrapeHandler)

    def verify_request(self, *_: object, **__: object) -> bool:
        return self._connection_slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:  # the client disconnected
            pass
        finally:
            self._connection_slots.release()
