"""Simulate power failures during pulls and pod churn. Each boot verifies recovery."""

import hashlib
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from conformance.power_boot import LAZY_PREFIX
from testing import chunked_layers, images, node
from testing.fixture_images import FixtureImage
from testing.registry import Registry, get_cached_store

IMAGES = [f"data-{number}" for number in range(4)]
LAZY_IMAGES = [f"{LAZY_PREFIX}{number}" for number in range(2)]
_LAZY_FILE_BYTES = 5 << 20


def generate_image_files(name: str) -> dict[str, bytes]:
    """Return the files of image `name`. Those in shared/ form a layer common to all images."""
    if name in LAZY_IMAGES:
        return {"small": name.encode(), "large": random.Random(name).randbytes(_LAZY_FILE_BYTES)}
    return {
        f"{directory}/{index}": random.Random(f"{directory}{index}").randbytes(500 * index)
        for directory in ("shared", name)
        for index in range(1, 30)
    }


def build_images() -> list[FixtureImage]:
    """Return busybox and the images in IMAGES."""
    fixtures: list[FixtureImage] = [("library/busybox", [images.build_busybox_layer()], {})]
    for name in IMAGES:
        files = generate_image_files(name).items()
        layers = [
            {path: data for path, data in files if path.startswith(prefix)}
            for prefix in ("shared", name)
        ]
        fixtures.append((f"library/{name}", list(map(images.build_layer, layers)), {}))
    return fixtures


def prepare_disk_and_share(directory: Path) -> None:
    """Create the registry's storage, the images' checksums and an empty disk in `directory`."""
    cache_key = Path(__file__).read_bytes() + Path(images.__file__).read_bytes()

    shutil.copytree(get_cached_store(cache_key, build_images), directory / "share/store")
    registry = Registry(with_fixture_images=False)
    registry.storage_directory = directory / "share/store"
    with registry:
        for name in LAZY_IMAGES:
            layer = chunked_layers.convert_layer(images.build_layer(generate_image_files(name)))
            chunked_layers.push_layers(registry, f"library/{name}", [layer])
    for name in IMAGES + LAZY_IMAGES:
        checksums = [
            f"{hashlib.sha256(data).hexdigest()}  /images/{name}/{path}\n"
            for path, data in generate_image_files(name).items()
        ]
        (directory / f"share/{name}.sums").write_text("".join(checksums))
    with (directory / "disk").open("wb") as disk:
        disk.truncate(1 << 30)
    node.run_command(node.require_executable("mkfs.ext4"), "-q", directory / "disk")


def run_boot_cycle(directory: Path, network: str, seed: str, *, quick: bool) -> str:
    """Boot from the disk in `directory` with `network`, and return the recovery summary.

    An empty `seed` ends the boot without a power cut. `quick` uses a node instead of a VM.
    """
    shared_directory = directory / "share"
    disk = directory / "disk"
    boot_command = [
        sys.executable,
        "-m",
        "conformance.power_boot",
        str(shared_directory),
        network,
        seed,
    ]
    if quick:
        command = [str(node.NODE_COMMAND), *boot_command, str(disk)]
    else:
        guest = str(node.REPOSITORY_ROOT / "conformance/guest")
        command = [guest, "--disk", str(disk), "--share", str(shared_directory), *boot_command, ""]
    result_path = shared_directory / "result"
    result_path.unlink(missing_ok=True)
    process = subprocess.run(command, capture_output=True, text=True, cwd=node.REPOSITORY_ROOT)
    if not result_path.exists():
        sys.exit(f"the boot failed:\n{process.stdout}{process.stderr}")
    return result_path.read_text()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--cuts", default=50)
@click.option("--network", type=click.Choice(["cni", "bridge"]), default="cni")
@click.option("--seed", default="0")
@click.option(
    "--quick",
    is_flag=True,
    help="No guest: shut an ext4 filesystem down without a flush, and end its node.",
)
def main(cuts: int, network: str, seed: str, quick: bool) -> None:
    """Run `cuts` power cuts in a temporary node."""
    if not node.is_in_test_node():
        node.enter_test_node()
    with tempfile.TemporaryDirectory(prefix="power-", dir="/var/tmp") as name:
        prepare_disk_and_share(Path(name))
        for cut_count in range(cuts + 1):
            summary = run_boot_cycle(
                Path(name), network, f"{seed}-{cut_count}" if cut_count < cuts else "", quick=quick
            )
            print(f"after {cut_count} cuts: {summary}", flush=True)


if __name__ == "__main__":
    main(prog_name="conformance/power")
