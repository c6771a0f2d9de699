"""Pulls of large images: busybox, and one layer for each of several host directories."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from benchmarks.bench import BenchmarkContext, require_condition
from testing.fixture_images import FixtureImage
from testing.images import build_busybox_layer
from testing.registry import get_cached_store

DEFAULT_DIRECTORIES = {
    "MANY_FILES": "/usr/include:/usr/lib/python3:/usr/lib/python3.11:/usr/lib/node_modules"
    ":/usr/share/doc:/usr/share/perl",
    "LARGE_FILES": "/usr/lib/jvm",
}
"""Environment variables, and their defaults."""


def measure_many_files(bench: BenchmarkContext) -> None:
    """Time pulls of the image of MANY_FILES."""
    measure_pull_to_running(
        bench, "many small files", push_directory_image(bench, "MANY_FILES"), with_cpu=True
    )


def measure_large_files(bench: BenchmarkContext) -> None:
    """Time pulls of the image of LARGE_FILES."""
    measure_pull_to_running(
        bench, "large files", push_directory_image(bench, "LARGE_FILES"), with_cpu=True
    )


def list_directories(variable: str) -> list[str]:
    """Return the existing directories that the environment variable `variable` lists."""
    return list(
        filter(os.path.isdir, os.environ.get(variable, DEFAULT_DIRECTORIES[variable]).split(":"))
    )


def push_directory_image(bench: BenchmarkContext, variable: str, compression: str = "gzip") -> str:
    """Push the directories of `variable` as layers with `compression`; return the reference."""
    name = f"{variable.lower()}-{compression}"
    require_condition(
        directories := list_directories(variable),
        f"set {variable} to existing directories, separated by colons",
    )

    def build_images() -> Iterator[FixtureImage]:
        tar_command = ["tar", "-C", "/", "--sort=name", "-c"]
        layers = [
            subprocess.check_output([*tar_command, Path(path).relative_to("/")])
            for path in directories
        ]
        yield name, [build_busybox_layer(), *layers], {"compression": compression}

    bench.registry.import_store(get_cached_store(repr((name, directories)).encode(), build_images))
    return f"{bench.registry.address}/{name}:latest"


def measure_pull_to_running(
    bench: BenchmarkContext,
    label: str,
    image: str,
    *,
    round_count: int = 3,
    idle_seconds: float = 3,
    with_cpu: bool = False,
) -> None:
    """Time from PullImage until a container of `image` has started, then time RemoveImage.

    Samples are named after `label`. Each of `round_count` rounds starts with only the base layer
    stored, and ends with `idle_seconds` for clean-up. `with_cpu` also records the pull's CPU time.
    """
    cri = bench.cri
    for _ in range(round_count):
        pod = cri.run_default_pod()
        os.sync()
        cpu = bench.measure_cpu(f"CPU to pull: {label}") if with_cpu else nullcontext()
        with cpu, bench.measure_time(f"Pull to running: {label}"):
            cri.pull_image(image)
            cri.start_container(pod, image=image)
        cri.remove_pod(pod)
        # Files may be deleted after the call has returned.
        with (
            bench.measure_cpu(f"CPU for RemoveImage: {label}", cleanup_seconds=idle_seconds),
            bench.measure_time(f"RemoveImage: {label}"),
        ):
            cri.RemoveImage(image={"image": image})
