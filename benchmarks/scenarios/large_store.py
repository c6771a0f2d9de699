"""The duration of the operator's commands on a store of 1,000 images."""

import json
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.bench import BenchmarkContext, require_condition
from testing import node
from testing.images import build_layer

IMAGE_COUNT = int(os.environ.get("STORE_IMAGES", "1000"))
BASE_COUNT = 10
FILES_PER_LAYER = 20
RUN_COUNT = 3
_CONTAINERD_CONFIG = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
containerd.runtimes.gpu.options.BinaryName = "nvidia-container-runtime"
registry.mirrors."docker.io".endpoint = ["https://mirror.example"]
"""


def measure_large_store(bench: BenchmarkContext) -> None:
    """Pull IMAGE_COUNT images, each with one shared and one unique layer, and time the commands."""
    if not (runtime := bench.runtime) or runtime.name != "cri-shim":
        return  # The peers have no such commands.
    executable = runtime.write_config()[0]
    socket: Sequence[str | Path] = ["--socket", runtime.socket]

    def time_command(name: str, expected_text: str, *arguments: str | Path) -> str:
        with bench.measure_time(f"{IMAGE_COUNT} images: {name}"):
            result = subprocess.run([executable, *arguments], capture_output=True, text=True)
        is_done = expected_text in result.stdout and not result.returncode
        require_condition(is_done, f"{name} failed: {result.stderr or result.stdout}")
        return result.stdout

    names = _pull_images(bench)
    pod = bench.cri.run_default_pod()
    container = bench.cri.start_container(pod)
    directory = node.create_temporary_directory("large-store")
    (directory / "config.toml").write_text(_CONTAINERD_CONFIG)
    status = bench.cri.ImageStatus(image={"image": names[0]}, verbose=True)
    damaged_file = Path(json.loads(status.info["info"])["layerPaths"][0], "data/0")
    for _ in range(RUN_COUNT):
        time_command("df", "more, which --all lists", "df", *socket)
        time_command("df --json", names[-1], "df", "--json", *socket)
        time_command("verify", "intact.", "verify", *socket)
        damaged_file.write_text("damaged")
        time_command("verify --repair of one file", "1 repaired", "verify", "--repair", *socket)
        time_command("export", names[0], "export", *socket, "-o", directory / "image.tar", names[0])
        time_command("exec --user", "uid=33", "exec", *socket, "--user", "33", container, "id")
        time_command(
            "config convert", "[handlers.gpu]", "config", "convert", directory / "config.toml"
        )
    bench.measure_repeatedly(f"{IMAGE_COUNT} images: ImageFsInfo", 20, bench.cri.ImageFsInfo)
    bench.cri.remove_pod(pod)
    for name in names:
        bench.cri.RemoveImage(image={"image": name})


def _build_random_layer() -> bytes:
    return build_layer({f"data/{index}": os.urandom(1024) for index in range(FILES_PER_LAYER)})


def _pull_images(bench: BenchmarkContext) -> list[str]:
    bases = [_build_random_layer() for _ in range(BASE_COUNT)]

    def push_and_pull(index: int) -> str:
        layers = [bases[index % BASE_COUNT], _build_random_layer()]
        name = bench.registry.push_image(f"store-{index}", layers)
        bench.cri.pull_image(name)
        return name

    with ThreadPoolExecutor(4) as executor:
        return list(executor.map(push_and_pull, range(IMAGE_COUNT)))
