"""Measures a pull's peak memory, range downloads on a slow link, and scaling with image count.

conformance/node python -m benchmarks.pull_limits [memory] [ranges] [catalog]
"""

import gzip
import hashlib
import json
import random
import re
import statistics
import sys
import tarfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.bench import require_condition
from testing import node, processes
from testing.images import ARCHITECTURE, build_layer, compute_digest
from testing.registry import MANIFEST_MEDIA_TYPE, OCI_MEDIA_TYPE_PREFIX
from testing.runtimes import RUNTIMES, CriRuntime, CriShim

MB = 10**6
_BLOCK_BYTES = 4 * MB  # larger than gzip's window, so repetitions are incompressible
_WRITE_BYTES = 1 << 16


class SyntheticRegistry(ThreadingHTTPServer):
    """A registry whose blobs are lists of chunks, so that a 5 GB layer occupies 4 MB."""

    def __init__(self, delay: float = 0, bytes_per_second: float = 0) -> None:
        """Delay each response by `delay` seconds, and limit connections to `bytes_per_second`."""
        super().__init__(("127.0.0.1", 0), RegistryRequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.delay = delay
        self.bytes_per_second = bytes_per_second
        self.content: dict[str, list[bytes]] = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def add_random_image(self, tag: str, size: int) -> str:
        """Add the image `tag` with one file of `size` random bytes, and return its reference."""
        info = tarfile.TarInfo(tag)
        info.size = size
        block = random.Random(tag).randbytes(_BLOCK_BYTES)
        return self.add_image(tag, [info.tobuf(), *[block] * (size // _BLOCK_BYTES), bytes(1536)])

    def add_image(self, tag: str, tar: list[bytes]) -> str:
        """Add the image `tag` whose one layer is the chunks `tar`, and return its reference."""
        members = {chunk: gzip.compress(chunk, 1) for chunk in set(tar)}
        rootfs = {"type": "layers", "diff_ids": [_compute_chunks_digest(tar)]}
        config = json.dumps({"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs})
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST_MEDIA_TYPE,
            "config": self._add_blob([config.encode()], f"{OCI_MEDIA_TYPE_PREFIX}.config.v1+json"),
            "layers": [
                self._add_blob(
                    [members[chunk] for chunk in tar], f"{OCI_MEDIA_TYPE_PREFIX}.layer.v1.tar+gzip"
                )
            ],
        }
        data = json.dumps(manifest).encode()
        self.content[tag] = [data]
        self.content[compute_digest(data)] = [data]
        return f"{self.address}/image:{tag}"

    def _add_blob(self, chunks: list[bytes], media_type: str) -> dict[str, object]:
        self.content[name := _compute_chunks_digest(chunks)] = chunks
        return {"mediaType": media_type, "digest": name, "size": sum(map(len, chunks))}


class RegistryRequestHandler(BaseHTTPRequestHandler):
    """Serves manifests and blobs, with support for Range."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: SyntheticRegistry

    def do_GET(self) -> None:
        """Send the requested manifest or blob, or a range of it."""
        chunks = self.server.content.get(self.path.partition("?")[0].rpartition("/")[2], [])
        size = sum(map(len, chunks))
        range_match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start = int(range_match[1]) if range_match else 0
        end = min(int(range_match[2] or size) + 1, size) if range_match else size
        time.sleep(self.server.delay)
        self.send_response(206 if range_match else 200)
        self.send_header("Content-Type", MANIFEST_MEDIA_TYPE)
        self.send_header("Content-Length", str(end - start))
        if range_match:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.end_headers()
        if self.command == "GET":
            self._send_range(chunks, start, end)

    do_HEAD = do_GET  # noqa: N815

    def handle(self) -> None:
        """Serve the connection until the client closes it."""
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: object) -> None:
        """Discard the access log."""

    def _send_range(self, chunks: list[bytes], start: int, end: int) -> None:
        next_write_time = time.monotonic()
        rate = self.server.bytes_per_second
        for chunk in chunks:
            requested = memoryview(chunk)[max(start, 0) : max(end, 0)]
            start -= len(chunk)
            end -= len(chunk)
            for offset in range(0, len(requested), step := _WRITE_BYTES if rate else len(chunk)):
                sent = self.wfile.write(requested[offset : offset + step])
                next_write_time = max(next_write_time, time.monotonic() - 0.01) + (
                    sent / rate if rate else 0
                )
                time.sleep(max(next_write_time - time.monotonic(), 0))


def measure_peak_memory() -> None:
    """Print the peak RSS of the daemon and its workers during large and concurrent pulls."""
    for title, sizes in {
        "one 200 MB layer": [200],
        "one 5 GB layer": [5000],
        "twenty 100 MB images at once": [100] * 20,
    }.items():
        registry = SyntheticRegistry()
        images = [
            registry.add_random_image(f"n{index}", size * MB) for index, size in enumerate(sizes)
        ]
        with CriShim(registry.address) as runtime:
            with _track_peak_memory(runtime) as peaks, ThreadPoolExecutor(len(images)) as pool:
                ids = list(
                    pool.map(lambda image: runtime.cri.pull_image(image, deadline=900), images)
                )
            _verify_and_remove_images(runtime, ids, sum(sizes) * MB)
        print(
            f"Peak RSS, {title}: "
            + ", ".join(f"{name} {mib:.1f} MiB" for name, mib in peaks.items())
        )


def measure_range_downloads() -> None:
    """Print the duration of a pull over a slow link, by connection count and for the peers."""
    registry = SyntheticRegistry(delay=0.05, bytes_per_second=12.5 * MB)
    image = registry.add_random_image("slow", 200 * MB)
    setups = [("cri-shim", f"pull.max_connections = {count}") for count in (1, 4, 8)]
    peers = [(name, "") for name in RUNTIMES if name != "cri-shim" and node.find_executable(name)]
    print("A 200 MB layer, with 50 ms of delay and 100 Mbit/s for each connection:")
    for name, toml in setups + peers:
        with RUNTIMES[name](registry.address, toml=toml) as runtime:
            with _track_peak_memory(runtime) as peaks:
                start_time = time.monotonic()
                image_id = runtime.cri.pull_image(image)
                seconds = time.monotonic() - start_time
            _verify_and_remove_images(runtime, [image_id], 200 * MB)
        worker = f", worker's peak {peaks['one worker']:.1f} MiB" if toml else ""
        print(f"  {name} {toml}: {seconds:.1f} s{worker}")


def measure_image_count_scaling() -> None:
    """Print pull, list and restart times with 100 and 1,000 images."""
    registry = SyntheticRegistry()
    with CriShim(registry.address) as runtime:
        cri = runtime.cri
        count = 0
        for target_count in (100, 1000):
            images = [
                registry.add_image(f"i{n}", [build_layer({f"{n}": ""})])
                for n in range(count, target_count)
            ]
            pull = statistics.median(
                _measure_milliseconds(cri.pull_image, image) for image in images
            )
            listing = statistics.median(_measure_milliseconds(cri.ListImages) for _ in range(20))
            require_condition(
                len(cri.ListImages().images) == target_count, f"expected {target_count} images"
            )
            count = target_count
            runtime.stop()
            start = _measure_milliseconds(runtime.start)
            print(
                f"{target_count} images: pull {pull:.1f} ms, list {listing:.1f} ms, "
                f"restart {start:.0f} ms, "
                f"daemon's RSS {_read_status_mib(runtime.pid, 'VmRSS'):.1f} MiB"
            )


@contextmanager
def _track_peak_memory(runtime: CriRuntime) -> Iterator[dict[str, float]]:
    peaks = {"daemon": 0.0, "one worker": 0.0, "all workers": 0.0}
    done = threading.Event()

    def sample_memory() -> None:
        while not done.wait(0.05):
            children = (
                process
                for process in processes.list_processes()
                if process.parent_pid == runtime.pid
            )
            workers = [
                _read_status_mib(process.pid, "VmHWM")
                for process in children
                if "worker" in process.command
            ]
            current = _read_status_mib(runtime.pid, "VmHWM"), max(workers, default=0), sum(workers)
            peaks.update(
                {key: max(peaks[key], new) for key, new in zip(peaks, current, strict=True)}
            )

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(sample_memory)
        try:
            yield peaks
            time.sleep(0.2)  # one more sample, while the workers are idle
        finally:
            done.set()
        watcher.result()


def _verify_and_remove_images(runtime: CriRuntime, ids: list[str], min_bytes: int) -> None:
    size = sum(runtime.cri.ImageStatus(image={"image": image_id}).image.size for image_id in ids)
    require_condition(size >= min_bytes, "the images are smaller than what was sent")
    for image_id in ids:
        runtime.cri.RemoveImage(image={"image": image_id})


def _read_status_mib(pid: int, field: str) -> float:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
    return 0


def _measure_milliseconds(action: Callable[..., object], *arguments: str) -> float:
    start_time = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - start_time) * 1000


def _compute_chunks_digest(chunks: list[bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"


if __name__ == "__main__":
    scenarios = {
        "memory": measure_peak_memory,
        "ranges": measure_range_downloads,
        "catalog": measure_image_count_scaling,
    }
    if not node.is_in_test_node() or not scenarios.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for scenario in sys.argv[1:] or scenarios:
        scenarios[scenario]()
