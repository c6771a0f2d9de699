"""The images of `benchmarks.lazy_pull`: this machine's Python and JVM, pandas, and unread files."""

import io
import os
import re
import subprocess
import sys
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from testing import chunked_layers, images, node
from testing.registry import Registry, get_fixture_store

CACHE_DIRECTORY = node.TOOLS_DIRECTORY.resolve() / "cache"  # Its path is part of the cache key.
PANDAS_DIRECTORY = CACHE_DIRECTORY / "pandas"
FORMS = ("gzip", "chunked")
"""The tags of each image."""
_FILLER_FILE_BYTES = 16 << 20
_ENVIRONMENT = ["PATH=/bin", "LD_LIBRARY_PATH=/opt/python/lib"]
_GZIP_LEVEL = 6
_ZSTD_LEVEL = 3


class ImageSources(NamedTuple):
    """The host directories and the sizes that the images are built from."""

    python: Path
    jvm: Path | None
    pandas: Path | None
    unread_bytes: int
    """The incompressible data that the image `large` has beside Python and the JVM."""
    medium_bytes: int
    """The size to which such data pads the image `medium`, which has pandas too."""


def install_pandas() -> None:
    """Install pandas in PANDAS_DIRECTORY, unless it is there. This needs a package index."""
    if not PANDAS_DIRECTORY.exists():
        uv = node.find_executable("uv") or node.TOOLS_DIRECTORY / "uv/bin/uv"
        partial_directory = PANDAS_DIRECTORY.with_suffix(".partial")
        options = "--quiet", "--compile-bytecode", "--only-binary=:all:", "--link-mode=copy"
        target = f"--python={sys.executable}", f"--target={partial_directory}"
        node.run_command(uv, "pip", "install", *options, *target, "pandas")
        partial_directory.rename(PANDAS_DIRECTORY)


def get_image_store(sources: ImageSources) -> Path:
    """Return a registry's storage directory with the images of `sources`, built once."""
    cache_key = repr(sources).encode() + Path(__file__).read_bytes()
    store = CACHE_DIRECTORY / f"lazy-{images.compute_digest(cache_key)[-12:]}"
    if not store.exists():
        registry = Registry(with_fixture_images=False)
        registry.storage_directory = store.with_suffix(".partial")
        registry.import_store(get_fixture_store())
        with registry:
            _push_images(registry, sources)
        registry.storage_directory.rename(store)
    return store


def _push_images(registry: Registry, sources: ImageSources) -> None:
    directories = [path for path in (sources.python, sources.jvm, sources.pandas) if path]
    libraries = images.build_layer(_collect_libraries(directories))
    archives = [
        images.build_busybox_layer(),
        libraries,
        _archive_directory(sources.python, "python"),
    ]
    if sources.jvm:
        archives.append(_archive_directory(sources.jvm, "jvm"))
    extra_archives = [_archive_directory(sources.pandas, "pandas")] if sources.pandas else []
    padding_bytes = sources.medium_bytes - sum(map(len, archives + extra_archives))
    common_layers = list(_convert_archives(archives))
    for name, own_archives, filler_bytes in (
        ("large", [], sources.unread_bytes),
        ("medium", extra_archives, padding_bytes),
    ):
        layers = [*common_layers, *_convert_archives(own_archives)]
        if filler_bytes > 0:
            layers += _convert_archives([_build_filler(filler_bytes)], is_compressible=False)
        for index, form in enumerate(FORMS):
            chunked_layers.push_layers(
                registry, f"{name}:{form}", [x[index] for x in layers], Env=_ENVIRONMENT
            )
        if name == "medium":  # Another repository, since a prefetch list would apply to every pull.
            chunked_layers.push_layers(
                registry, "listed:chunked", [x[1] for x in layers], Env=_ENVIRONMENT
            )


def _convert_archives(
    archives: Iterable[bytes], *, is_compressible: bool = True
) -> Iterator[tuple[chunked_layers.Layer, chunked_layers.Layer]]:
    for archive in archives:
        yield (
            chunked_layers.compress_layer(archive, _GZIP_LEVEL if is_compressible else 0),
            chunked_layers.convert_layer(archive, level=_ZSTD_LEVEL if is_compressible else 1),
        )


def _archive_directory(directory: Path, name: str) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(directory.resolve(), f"opt/{name}")
    return archive.getvalue()


def _build_filler(size: int) -> bytes:
    return images.build_layer(
        {
            f"opt/unread/{offset}": os.urandom(min(_FILLER_FILE_BYTES, size - offset))
            for offset in range(0, size, _FILLER_FILE_BYTES)
        }
    )


def _collect_libraries(directories: list[Path]) -> dict[str, images.LayerEntry]:
    """Return the host's shared libraries that the programs in `directories` load."""
    patterns = "bin/python3", "bin/java", "**/lib-dynload/*.so", "lib/server/*.so", "pandas/**/*.so"
    programs = [path for root in directories for pattern in patterns for path in root.glob(pattern)]
    output = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return {
        path.lstrip("/"): images.File(Path(path).read_bytes(), 0o755)
        for path in sorted(set(re.findall(r"(/(?:usr/)?lib(?:64)?/\S+) \(0x", output)))
        if os.path.isfile(path) and not any(map(Path(path).is_relative_to, directories))
    }
