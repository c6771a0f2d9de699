"""Pulls of small, zstd, many-layer and cached images, and concurrent pulls."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import BenchmarkContext
from benchmarks.scenarios.pulls import measure_pull_to_running, push_directory_image
from testing.images import build_busybox_layer, build_layer

WORKER_IDLE_SECONDS = 2
"""Long enough for idle workers to exit. On a real node most pulls come after such a pause."""


def measure_tiny_image(bench: BenchmarkContext) -> None:
    """Time pulls of a tiny image, with running and with exited workers."""
    image = bench.registry.push_image(
        "tiny", [build_busybox_layer(), build_layer({"note": "tiny"})]
    )
    measure_pull_to_running(bench, "tiny, back to back", image, round_count=10, idle_seconds=0.1)
    time.sleep(WORKER_IDLE_SECONDS)
    measure_pull_to_running(
        bench, "tiny, after a pause", image, round_count=5, idle_seconds=WORKER_IDLE_SECONDS
    )


def measure_zstd_image(bench: BenchmarkContext) -> None:
    """Time pulls of the large-file image with zstd layers."""
    measure_pull_to_running(
        bench, "large files, zstd", push_directory_image(bench, "LARGE_FILES", "zstd")
    )


def measure_hundred_layers(bench: BenchmarkContext) -> None:
    """Time pulls of an image with 100 layers."""
    image = bench.registry.push_image("layers", [build_busybox_layer(), *build_small_layers(99)])
    measure_pull_to_running(bench, "100 layers", image, idle_seconds=WORKER_IDLE_SECONDS)


def measure_cached_pull(bench: BenchmarkContext) -> None:
    """Time pulls of an image that is already present."""
    bench.measure_repeatedly(
        "Pull of an image that is present, back to back", 30, bench.cri.pull_image
    )
    for _ in range(5):
        time.sleep(WORKER_IDLE_SECONDS)
        with bench.measure_time("Pull of an image that is present, after a pause"):
            bench.cri.pull_image()


def measure_concurrent_pulls(bench: BenchmarkContext) -> None:
    """Time twelve concurrent pulls, and kubelet's relist during them."""
    cri = bench.cri
    names = [f"storm{index}" for index in range(12)]
    images = [
        bench.registry.push_image(name, [build_random_layer(name, file_count=1000)])
        for name in names
    ]
    for _ in range(10):
        cri.start_container(cri.run_default_pod())
    with ThreadPoolExecutor(len(images)) as pool, bench.measure_time("Twelve pulls at once"):
        pulls = [pool.submit(cri.pull_image, image) for image in images]
        while not all(pull.done() for pull in pulls):
            with bench.measure_time("Relist during twelve pulls"):
                cri.ListPodSandbox()
                cri.ListContainers()
            time.sleep(0.005)
        for pull in pulls:
            pull.result()
    for image in images:
        cri.RemoveImage(image={"image": image})


def build_small_layers(layer_count: int) -> list[bytes]:
    """Return `layer_count` different layers of ten files each."""
    return [build_random_layer(f"layer{index}", file_count=10) for index in range(layer_count)]


def build_random_layer(name: str, file_count: int) -> bytes:
    """Return a layer of `file_count` 8 KiB files, seeded by `name`, that compress by half."""
    rng = random.Random(name)
    return build_layer(
        {f"{name}/{index}": rng.randbytes(4096).hex() for index in range(file_count)}
    )
