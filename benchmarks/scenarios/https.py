"""Pulls from a registry that serves only HTTPS."""

from dataclasses import replace

from benchmarks.bench import BenchmarkContext
from benchmarks.latency_proxy import LatencyProxy
from benchmarks.scenarios import images
from benchmarks.scenarios.pulls import measure_pull_to_running, push_directory_image
from testing.images import build_busybox_layer, build_layer
from testing.node import wait_until
from testing.registry import Registry

ROUND_TRIP_SECONDS = 0.05
_DIRECTORY_LABELS = {"MANY_FILES": "many small files", "LARGE_FILES": "large files"}


def measure_large_images(bench: BenchmarkContext) -> None:
    """Time pulls of both large images."""
    if not bench.runtime:
        return  # a runtime that was not launched here does not trust the certificate
    with Registry(with_fixture_images=False, tls=True) as registry:
        _trust_registry(bench, registry.address, registry)
        https_bench = replace(bench, registry=registry)  # shares `samples`
        for variable, label in _DIRECTORY_LABELS.items():
            image = push_directory_image(https_bench, variable)
            measure_pull_to_running(https_bench, f"{label}, HTTPS", image, with_cpu=True)


def measure_pulls_with_latency(bench: BenchmarkContext) -> None:
    """Time pulls of images with 1, 8 and 100 layers, with ROUND_TRIP_SECONDS of latency."""
    if not bench.runtime:
        return
    suffix = f"HTTPS with {ROUND_TRIP_SECONDS * 1000:g} ms of latency"
    layers_by_label = {
        "tiny": [build_layer({"note": "tiny"})],
        "eight layers": [
            images.build_random_layer(f"size{index}", file_count=3**index) for index in range(8)
        ],
        "100 layers": images.build_small_layers(99),
    }
    with (
        Registry(with_fixture_images=False, tls=True) as registry,
        LatencyProxy(registry.port, ROUND_TRIP_SECONDS) as proxy,
    ):
        _trust_registry(bench, proxy.address, registry)
        https_bench = replace(bench, registry=registry)
        for index, (label, layers) in enumerate(layers_by_label.items()):
            registry.push_image(f"latency{index}", [build_busybox_layer(), *layers])
            image = f"{proxy.address}/latency{index}:latest"
            measure_pull_to_running(
                https_bench, f"{label}, {suffix}", image, idle_seconds=images.WORKER_IDLE_SECONDS
            )


def _trust_registry(bench: BenchmarkContext, address: str, registry: Registry) -> None:
    assert bench.runtime
    bench.runtime.trust_registry(address, registry.certificate)
    wait_until(bench.cri.is_serving, "the runtime to serve")
