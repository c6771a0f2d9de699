"""Pod lifecycles with execs, pulls, log rotation and kills. Then check for leaked resources.

A kill would reset any leak in the daemon's memory. So the daemon is killed only between 10% and
50% of the run, and its second half is served by one process.
"""

import hashlib
import os
import random
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import click
import grpc

from cri_shim.api import cri_pb2 as api
from testing import chunked_layers, images, leaks, node
from testing.client import Pod, read_log
from testing.registry import Registry
from testing.runtimes import CriShim

CONCURRENCY = 4
IMAGE_COUNT = 8
LAZY_IMAGE_COUNT = 2
MEMORY_TOLERANCE = 1.1
_LAZY_TOML = 'pull.lazy_registries = ["*"]'
_SCRIPT = "trap 'echo last; exit 7' TERM; seq 100; sleep 1000 & wait"
_EXPECTED_LOG = [*(str(n + 1).encode() for n in range(100)), b"last"]


class SoakWorkload:
    """Concurrent pod lifecycles, whose operations are selected by `seed`."""

    def __init__(self, daemon: CriShim, registry: Registry, seed: int) -> None:
        self._daemon = daemon
        self._cri = daemon.cri
        self._seed = seed
        self._images = [
            registry.push_image(
                f"soak/{n}", [images.build_layer({f"file-{n}": os.urandom(100_000)})]
            )
            for n in range(IMAGE_COUNT)
        ]
        self._lazy_images = [_push_lazy_image(registry, n) for n in range(LAZY_IMAGE_COUNT)]
        self._lazy_image_locks = [threading.Lock() for _ in self._lazy_images]
        self._restart_lock = threading.Lock()
        self.kill_count = 0

    def run_lifecycles(self, indexes: range, *, with_kills: bool = False) -> None:
        """Run a pod lifecycle for each of `indexes`. `with_kills` kills the daemon repeatedly."""
        rng = random.Random(self._seed)
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            futures = [pool.submit(self._run_lifecycle, index) for index in indexes]
            try:
                while wait(futures, rng.uniform(0.1, 6), "FIRST_EXCEPTION").not_done:
                    for future in futures:
                        if future.done():
                            future.result()
                    if with_kills:
                        self._kill_and_restart()
                for future in futures:
                    future.result()
            finally:
                pool.shutdown(cancel_futures=True)
        for image in self._images:
            self._cri.RemoveImage(image={"image": image})

    def _kill_and_restart(self) -> None:
        with self._restart_lock:
            self.kill_count += 1
            self._daemon.kill()
            self._daemon.start()

    def _call_retrying_after_kill[T](
        self, call: Callable[..., T], *arguments: object, **fields: object
    ) -> T:
        """Repeat `call` if a kill interrupted it. Any other error ends the soak test."""
        while True:
            with self._restart_lock:
                initial_kill_count = self.kill_count
            try:
                return call(*arguments, **fields)
            except grpc.RpcError:
                if initial_kill_count == self.kill_count:
                    raise

    def _run_lifecycle(self, index: int) -> None:
        cri = self._cri
        rng = random.Random(f"{self._seed} {index}")
        linux = {
            "cgroup_parent": "kubepods.slice" if cri.is_systemd_cgroup else "/kubepods",
            "security_context": {
                "namespace_options": {"pid": api.POD if index % 10 == 0 else api.CONTAINER}
            },
        }
        ports = [{"container_port": 80, "host_port": 20000 + index % 20000}] * (index % 50 == 0)
        pod = self._call_retrying_after_kill(
            cri.run_pod, cri.build_pod_config(linux=linux, port_mappings=ports)
        )
        self._exercise_container(pod, rng)
        if rng.random() < 0.04:
            image = rng.choice(self._images)
            self._call_retrying_after_kill(cri.RemoveImage, image={"image": image})
            self._call_retrying_after_kill(cri.pull_image, image)
        if index % 40 == 0:
            self._read_lazy_image(pod, index // 40 % LAZY_IMAGE_COUNT)
        self._call_retrying_after_kill(cri.remove_pod, pod)
        shutil.rmtree(pod.config["log_directory"])

    def _read_lazy_image(self, pod: Pod, number: int) -> None:
        """Pull the lazy image `number`, read it in `pod`, and remove it."""
        cri = self._cri
        image, checksum = self._lazy_images[number]
        mounts = [{"container_path": "/image", "image": {"image": image}, "readonly": True}]
        with self._lazy_image_locks[number]:
            self._call_retrying_after_kill(cri.pull_image, image)
            container = self._call_retrying_after_kill(
                cri.create_container, pod, "sha256sum /image/data", name="lazy", mounts=mounts
            )
            self._call_retrying_after_kill(cri.RemoveImage, image={"image": image})
        self._call_retrying_after_kill(self._start_container, container)
        self._call_retrying_after_kill(cri.wait_for_exit, container)
        (line,) = read_log(Path(pod.config["log_directory"], "lazy.log"))
        assert line.text.decode() == f"{checksum}  /image/data", line

    def _exercise_container(self, pod: Pod, rng: random.Random) -> None:
        cri = self._cri
        container = self._call_retrying_after_kill(cri.create_container, pod, _SCRIPT, name="main")
        self._call_retrying_after_kill(self._start_container, container)
        logs = [Path(pod.config["log_directory"], "main.log")]
        node.wait_until(lambda: len(read_log(logs[0])) == 100, "the container's output")
        if rng.random() < 0.5:
            assert (
                self._call_retrying_after_kill(cri.exec_shell, container, "echo probe") == "probe\n"
            )
        if rng.random() < 0.2:
            logs.insert(0, logs[0].rename(f"{logs[0]}.1"))
            self._call_retrying_after_kill(cri.ReopenContainerLog, container_id=container)
        if rng.random() < 0.05:
            self._call_retrying_after_kill(cri.ListPodSandboxStats)
        self._call_retrying_after_kill(cri.StopContainer, container_id=container, timeout=60)
        status = self._call_retrying_after_kill(cri.get_container_status, container)
        assert status.exit_code == 7, status
        lines = [line.text for path in logs for line in read_log(path)]
        assert lines[: len(_EXPECTED_LOG)] == _EXPECTED_LOG, lines

    def _start_container(self, container: str) -> None:
        try:
            self._cri.StartContainer(container_id=container)
        except grpc.RpcError:  # a start that a kill interrupted continues without the daemon
            if self._cri.get_container_status(container).state == api.CONTAINER_CREATED:
                raise


def _push_lazy_image(registry: Registry, number: int) -> tuple[str, str]:
    """Return the reference of a new image, and the SHA-256 of its file."""
    data = os.urandom(5 << 20)
    layer = chunked_layers.convert_layer(images.build_layer({"data": data}))
    chunked_layers.push_layers(registry, f"soak/lazy-{number}", [layer])
    return f"{registry.address}/soak/lazy-{number}", hashlib.sha256(data).hexdigest()


def count_resources(daemon: CriShim) -> Counter[str]:
    """Return the node's and `daemon`'s resource counts, by type."""
    resources = leaks.snapshot_resources(daemon.root, daemon.state, Path("/var/lib/cni"))
    counts = Counter(entry.partition(" ")[0] for entry in resources)
    counts["address"] = len(
        node.run_command("ip", "-oneline", "address", "show", "up").splitlines()
    )
    counts["rule"] = len(node.run_command("nft", "list", "ruleset").splitlines())
    counts["descriptor"] = sum(
        len(os.listdir(f"/proc/{pid}/fd")) for pid in _list_runtime_pids(daemon)
    )
    return counts


def measure_memory_mib(daemon: CriShim) -> float:
    """Return the anonymous memory of `daemon`, its keeper and its reaper, in MiB."""
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in _list_runtime_pids(daemon))
    return sum(int(text.split("Anonymous:")[1].split()[0]) for text in rollups) / 1024


def _list_runtime_pids(daemon: CriShim) -> list[int]:
    return [
        daemon.pid,
        *(
            process.pid
            for process in daemon.list_helper_processes()
            if ".keeper." in process.command
        ),
    ]


def run_soak_test(
    daemon: CriShim, registry: Registry, total_pod_count: int, seed: int
) -> list[str]:
    """Run `total_pod_count` lifecycles on `daemon`, and return a message for each leak.

    Images are pushed to `registry`, and `seed` selects the operations.
    """
    workload = SoakWorkload(daemon, registry, seed)
    start_time = time.monotonic()

    def report_progress(pod_count: int) -> float:
        time.sleep(3)  # let idle workers and threads exit
        memory = measure_memory_mib(daemon)
        seconds = time.monotonic() - start_time
        print(
            f"{pod_count} pods, {workload.kill_count} kills, {seconds:.0f} s, {memory:.1f} MiB",
            flush=True,
        )
        return memory

    workload.run_lifecycles(range(2))  # the first pods create the shared resources
    report_progress(2)
    before = count_resources(daemon)
    baseline = leaks.snapshot_resources(daemon.root, daemon.state)
    boundaries = [max(2, total_pod_count * decile // 10) for decile in range(11)]
    memory = []
    for decile in range(10):
        workload.run_lifecycles(
            range(boundaries[decile], boundaries[decile + 1]), with_kills=0 < decile < 5
        )
        memory.append(report_progress(boundaries[decile + 1]))
    with suppress(TimeoutError):
        node.wait_until(lambda: count_resources(daemon) <= before)
    after = count_resources(daemon)
    for resource_type in sorted(before | after):
        print(f"{resource_type:12} {before[resource_type]:6} before {after[resource_type]:6} after")
    errors = [
        f"{count} leaked of type {resource_type!r}"
        for resource_type, count in (after - before).items()
    ]
    if errors:
        errors += sorted(leaks.snapshot_resources(daemon.root, daemon.state) - baseline)[:50]
    if memory[-1] > memory[0] * MEMORY_TOLERANCE:
        errors.append(f"memory grew from {memory[0]:.1f} to {memory[-1]:.1f} MiB")
    return errors


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--pods", default=5000)
@click.option("--oci-runtime", default="crun")
@click.option("--network", type=click.Choice(["bridge", "cni"]), default="bridge")
@click.option("--seed", default=0)
def main(pods: int, oci_runtime: str, network: str, seed: int) -> None:
    """Run `pods` lifecycles in a temporary node."""
    if not node.is_in_test_node():
        node.enter_test_node()
    with (
        Registry() as registry,
        CriShim(registry.address, runtime=oci_runtime, network=network, toml=_LAZY_TOML) as daemon,
    ):
        daemon.cri.pull_image()
        try:
            errors = run_soak_test(daemon, registry, pods, seed)
        finally:
            warnings = [line for line in daemon.log.splitlines() if '"level": "info"' not in line]
            print(*warnings[-20:], sep="\n", file=sys.stderr)
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main(prog_name="conformance/soak")
