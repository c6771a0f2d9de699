"""Times from PullImage on an empty node to a program's first output, with and without lazy pulls.

The peers on PATH pull the gzip and the zstd:chunked form, and their fastest result counts.
"""

import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import lazy_images
from benchmarks.bench import require_condition
from cri_shim.api import admin_pb2 as admin
from cri_shim.api.admin_pb2_grpc import AdminStub
from testing import chunked_layers, node
from testing.client import Client, Pod
from testing.processes import list_processes
from testing.registry import MANIFEST_MEDIA_TYPE, Registry
from testing.registry_proxy import RegistryProxy
from testing.runtimes import RUNTIMES, CriRuntime, CriShim

LAZY = "cri-shim, lazy"
_LINK_BYTES_PER_SECOND = 125 * 10**6
_TIMEOUT_SECONDS = 600
_IDLE_SECONDS = 2
_PYTHON = "/opt/python/bin/python3"
_PANDAS_SCRIPT = "import sys; sys.path.append('/opt/pandas'); import pandas; print('ready')"
_READ_SCRIPT = "find /opt -type f -exec cat {} + >/dev/null && echo ready"
_RESOURCES = {"resources": {"memory_limit_in_bytes": 8 << 30}}


class Workload(NamedTuple):
    """`command` prints `expected_text` from the image in `repository`."""

    title: str
    repository: str
    command: list[str]
    expected_text: str = "ready"
    lazy_repository: str = ""
    """Another repository of the same image, for the lazy pull."""


WORKLOADS = {
    "python": Workload("Python", "large", [_PYTHON, "-c", "import json; print('ready')"]),
    "jvm": Workload("JVM", "large", ["/opt/jvm/bin/java", "-version"], "version"),
    "pandas": Workload("import pandas", "medium", [_PYTHON, "-c", _PANDAS_SCRIPT]),
    "list": Workload(
        "import pandas, with a prefetch list",
        "medium",
        [_PYTHON, "-c", _PANDAS_SCRIPT],
        lazy_repository="listed",
    ),
    "read": Workload("Read the whole image", "medium", ["sh", "-c", _READ_SCRIPT]),
}


@contextmanager
def start_runtime(name: str, proxy: RegistryProxy) -> Iterator[CriRuntime]:
    """Run the runtime `name`, or LAZY, with `proxy` as its registry."""
    if name == LAZY:
        runtime: CriRuntime = CriShim(
            proxy.address, runtime="crun", toml='pull.lazy_registries = ["*"]'
        )
    else:
        runtime = RUNTIMES[name](proxy.address, runtime="crun")
    with runtime:
        yield runtime
    shutil.rmtree(runtime.root, ignore_errors=True)


def time_first_outputs(cri: Client, image: str, workloads: Sequence[Workload]) -> list[float]:
    """Return, for each of `workloads`, the seconds of one pull of `image` plus its own start."""
    pods = [cri.run_host_network_pod() for _ in workloads]
    pull_seconds = _time_call(
        lambda: cri.PullImage(image={"image": image}, deadline=_TIMEOUT_SECONDS)
    )
    return [
        pull_seconds + _time_start(cri, pod, image, workload)
        for pod, workload in zip(pods, workloads, strict=True)
    ]


def _time_start(cri: Client, pod: Pod, image: str, workload: Workload) -> float:
    start_time = time.perf_counter()
    container = cri.start_container(pod, workload.command, image=image, name="m", linux=_RESOURCES)
    log_path = Path(pod.config["log_directory"], "m.log")
    node.wait_until(
        lambda: log_path.exists() and log_path.stat().st_size,
        "the first output",
        _TIMEOUT_SECONDS,
        max_interval=0.005,
    )
    seconds = time.perf_counter() - start_time
    exit_code = cri.wait_for_exit(container).exit_code
    output = cri.read_logs(container)
    require_condition(not exit_code and workload.expected_text in output, f"it printed {output!r}")
    cri.remove_pod(pod)
    return seconds


def remove_image(cri: Client, image: str) -> None:
    """Remove `image` from `cri`, and let the deletion finish."""
    cri.RemoveImage(image={"image": image})
    time.sleep(_IDLE_SECONDS)
    os.sync()


def measure_starts(
    name: str,
    proxy: RegistryProxy,
    workloads: Sequence[Workload],
    forms: Sequence[str],
    round_count: int,
) -> list[float]:
    """Return each of `workloads`' median of `round_count` starts in `name`, in its best form.

    A lazy start needs an empty node. Otherwise, the workloads of one image share a pull.
    """
    groups: dict[str, list[Workload]] = {}
    for workload in workloads:
        groups.setdefault(workload.title if name == LAZY else workload.repository, []).append(
            workload
        )
    medians: dict[str, list[float]] = {workload.title: [] for workload in workloads}
    with start_runtime(name, proxy) as runtime:
        for group, form in product(groups.values(), ["chunked"] if name == LAZY else forms):
            repository = (name == LAZY and group[0].lazy_repository) or group[0].repository
            image = f"{proxy.address}/{repository}:{form}"
            rounds = []
            for _ in range(round_count):
                rounds.append(time_first_outputs(runtime.cri, image, group))
                if name == LAZY:
                    require_condition(any(runtime.root.glob("images/layers/*/spans")), "not lazy")
                remove_image(runtime.cri, image)
            for workload, samples in zip(group, zip(*rounds, strict=True), strict=True):
                times = " ".join(f"{x:.2f}" for x in samples)
                print(f"{workload.title}: {name}, {form}: {times}", file=sys.stderr)
                medians[workload.title].append(statistics.median(samples))
    return [min(medians[workload.title]) for workload in workloads]


def attach_recorded_list(proxy: RegistryProxy, workload: Workload) -> None:
    """Record what `workload` reads through `proxy`, and attach it in its `lazy_repository`."""
    image = f"{proxy.address}/{workload.repository}:chunked"
    with start_runtime(LAZY, proxy) as runtime:
        time_first_outputs(runtime.cri, image, [workload])
        stub = AdminStub(runtime.cri.channel)  # type: ignore[no-untyped-call]
        prefetch_list = stub.GetPrefetchList(admin.GetPrefetchListRequest(image=image)).json
        name = runtime.cri.ImageStatus(image={"image": image}).image.repo_digests[0]
        remove_image(runtime.cri, image)
    subject = {"mediaType": MANIFEST_MEDIA_TYPE, "digest": name.partition("@")[2], "size": 0}
    chunked_layers.attach_prefetch_list(
        proxy.registry, workload.lazy_repository, subject, prefetch_list
    )
    print(
        f"The prefetch list has {len(json.loads(prefetch_list)['files'])} files.", file=sys.stderr
    )


def measure_complete_image(name: str, proxy: RegistryProxy, round_count: int) -> list[float]:
    """Return cold and warm seconds and MiB of page cache to read an image in the runtime `name`."""
    image = f"{proxy.address}/medium:chunked"
    with start_runtime(name, proxy) as runtime:
        cri = runtime.cri
        cri.PullImage(image={"image": image}, deadline=_TIMEOUT_SECONDS)
        if peak_mib := _wait_for_fetcher():
            print(f"The span fetcher's peak RSS: {peak_mib:.0f} MiB", file=sys.stderr)
        container = cri.start_container(cri.run_host_network_pod(), image=image, linux=_RESOURCES)
        samples = []
        for _ in range(round_count):
            _evict_files(runtime.root)
            initial_mib = _read_mib("/proc/meminfo", "Cached")
            times = [_time_call(lambda: cri.exec_shell(container, _READ_SCRIPT)) for _ in range(2)]
            samples.append([*times, _read_mib("/proc/meminfo", "Cached") - initial_mib])
        cri.remove_created_pods()
        remove_image(cri, image)
    return list(map(statistics.median, zip(*samples, strict=True)))


def _wait_for_fetcher() -> float:
    """Return its peak RSS in MiB, or 0 if none is running."""
    peak_mib = 0.0
    while pids := [process.pid for process in list_processes() if ".span_main" in process.command]:
        with suppress(OSError, IndexError):
            peak_mib = max(peak_mib, _read_mib(f"/proc/{pids[0]}/status", "VmHWM"))
        time.sleep(0.1)
    return peak_mib


def _evict_files(directory: Path) -> None:
    os.sync()
    for path in (directory / "images").rglob("*"):
        if path.is_file(follow_symlinks=False):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_mib(path: str, field: str) -> float:
    return int(Path(path).read_text().split(f"\n{field}:")[1].split()[0]) / 1024


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def print_start_table(
    proxy: RegistryProxy,
    workloads: Sequence[Workload],
    peers: Sequence[str],
    forms: Sequence[str],
    round_count: int,
) -> None:
    """Print a row for each of `workloads` through `proxy`, for cri-shim and `peers`."""
    names = [LAZY, "cri-shim", *peers]
    columns = [measure_starts(name, proxy, workloads, forms, round_count) for name in names]
    print(
        f"\n| {proxy.delay * 1000:g} ms for each request | {' | '.join(names)} | Best peer / lazy |"
    )
    print(f"|---|{'--:|' * (len(names) + 1)}")
    for workload, *seconds in zip(workloads, *columns, strict=True):
        ratio = f"{min(seconds[2:]) / seconds[0]:.1f}x" if peers else ""
        print(
            f"| {workload.title} | {' | '.join(f'{x:.2f} s' for x in seconds)} | {ratio} |",
            flush=True,
        )


def _find_jvm() -> Path | None:
    return max((java.parents[1] for java in Path("/usr/lib/jvm").glob("*/bin/java")), default=None)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--row", "-r", "rows", multiple=True, type=click.Choice([*WORKLOADS, "complete"]))
@click.option("--delay-ms", "delays", multiple=True, default=[20, 100])
@click.option("--rounds", default=3)
@click.option(
    "--form",
    "forms",
    multiple=True,
    type=click.Choice(lazy_images.FORMS),
    default=lazy_images.FORMS,
    help="The forms that the runtimes which are not lazy pull.",
)
@click.option("--peers/--no-peers", default=True)
@click.option("--python", type=Path, default=sys.base_prefix, help="A relocatable Python.")
@click.option("--jvm", type=Path, default=_find_jvm, help="A self-contained JDK.")
@click.option("--unread-mib", default=1024, help="The unread part of the large image.")
@click.option("--medium-mb", default=750, help="The size to which the image with pandas is padded.")
def main(
    rows: tuple[str, ...],
    delays: tuple[int, ...],
    rounds: int,
    forms: tuple[str, ...],
    peers: bool,
    python: Path,
    jvm: Path | None,
    unread_mib: int,
    medium_mb: int,
) -> None:
    """Print the `rows` for each of `delays`, as medians of `rounds`."""
    rows = rows or (*WORKLOADS, "complete")
    pandas = lazy_images.PANDAS_DIRECTORY
    if not node.is_in_test_node():
        lazy_images.install_pandas()
        node.enter_test_node()
    sources = lazy_images.ImageSources(python, jvm, pandas, unread_mib << 20, medium_mb * 10**6)
    registry = Registry(with_fixture_images=False)
    registry.storage_directory = lazy_images.get_image_store(sources)
    peer_names = [name for name in ("containerd", "crio") if peers and node.find_executable(name)]
    with registry, RegistryProxy(registry, 0, _LINK_BYTES_PER_SECOND) as proxy:
        if "list" in rows:
            attach_recorded_list(proxy, WORKLOADS["list"])
        for delay in delays if set(rows) != {"complete"} else ():
            proxy.delay = delay / 1000
            workloads = [WORKLOADS[row] for row in rows if row in WORKLOADS]
            print_start_table(proxy, workloads, peer_names, forms, rounds)
        if "complete" in rows:
            print("\n| A complete image | Cold read | Warm read | Page cache |\n|---|--:|--:|--:|")
            for name in (LAZY, "cri-shim"):
                cold, warm, mib = measure_complete_image(name, proxy, rounds)
                print(f"| {name} | {cold:.2f} s | {warm:.2f} s | {mib:.0f} MiB |")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.lazy_pull")
