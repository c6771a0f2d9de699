"""The daemon's side of an export: it selects the images, and references them meanwhile."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing, suppress
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import msgspec

from cri_shim.errors import CriError, ImageNotFound, InvalidRequest
from cri_shim.images.export import protocol
from cri_shim.images.export.protocol import (
    ArchivedImage,
    OriginalImage,
    PlannedImage,
    RepackedImage,
)
from cri_shim.images.image_store import ImageRecord, ImageReferences
from cri_shim.images.manager import ImageManager
from cri_shim.linux import process
from cri_shim.linux.interpreter import build_python_command
from cri_shim.registry import manifests
from cri_shim.registry.manifests import Descriptor
from cri_shim.registry.platforms import Platform
from cri_shim.util import tasks


class ArchiveChunk(NamedTuple):
    """The `data` at `offset` of an archive that will have about `estimated_bytes`."""

    offset: int
    data: bytes
    estimated_bytes: int


async def export_images(
    images: ImageManager, names: Sequence[str], handler: str
) -> AsyncGenerator[ArchiveChunk | list[ArchivedImage]]:
    """Yield an OCI archive of the `images` with these `names` or ids, and then its contents.

    A name refers to the image for the platform of `handler`. Raise ImageNotFound for any other.
    """
    with ExitStack() as resources:
        planner = _ExportPlanner(images, resources)
        plan = await planner.plan_images(names, handler)
        frames = _run_writer(plan, images.layer_store.layers_directory)
        async with aclosing(frames):
            async for offset, data in frames:
                if offset == protocol.ERROR_OFFSET:
                    raise CriError(f"cannot export {', '.join(names)}: {data.decode()}")
                if offset == protocol.RESULT_OFFSET:
                    yield msgspec.json.decode(data, type=list[ArchivedImage])
                    return
                yield ArchiveChunk(offset, data, planner.estimated_bytes)


class _ExportPlanner:
    """Layers and blobs stay referenced until `resources` closes, even if their image is removed."""

    def __init__(self, images: ImageManager, resources: ExitStack) -> None:
        self._images = images
        self._store = images.image_store
        self._resources = resources
        self._sizes: dict[str, int] = {}  # by blob digest or layer key

    @property
    def estimated_bytes(self) -> int:
        return sum(self._sizes.values())

    async def plan_images(self, names: Sequence[str], handler: str) -> list[PlannedImage]:
        if not names:
            raise InvalidRequest("images is empty; expected at least one name or id")
        selected: dict[str, tuple[ImageRecord, str | None]] = {}
        for name in names:
            if not (match := self._images.find_image(name, handler)):
                raise ImageNotFound(f"image {name[:400]!r} not found on this node")
            selected.setdefault(match[0].id, match)
        plan = []
        for image, platform in selected.values():
            plan += await self._plan_image(image, platform)
        return plan

    async def _plan_image(self, image: ImageRecord, platform: str | None) -> list[PlannedImage]:
        """Return one entry for each kept target, and one for all names that have none."""
        references = (
            image.references[platform]
            if platform
            else reduce(ImageReferences.merge, image.references.values())
        )
        names_by_digest: dict[str, list[str]] = {}
        for name in references.names:
            names_by_digest.setdefault(references.get_digest(name), []).append(name)
        plan: list[PlannedImage] = []
        repacked_names = []
        for digest, names in (names_by_digest or {key: [] for key in image.targets}).items():
            if original := await self._plan_original(image, digest, names):
                plan.append(original)
            else:
                repacked_names += names
        if repacked_names or not plan:
            image_platform = Platform.parse(platform or next(iter(image.references)))
            plan.append(await self._plan_repacked(image, repacked_names, image_platform))
        return plan

    async def _plan_original(
        self, image: ImageRecord, digest: str, names: list[str]
    ) -> OriginalImage | None:
        if not (target := image.targets.get(digest)):
            return None
        blob_store = self._store.blob_store
        blob_store.acquire_blobs(target.blob_digests)
        self._resources.callback(blob_store.release_blobs, target.blob_digests)
        if not await self._store.has_kept_blobs(target):
            return None
        files = await self._store.read_manifest_files(image.id)
        if not _is_self_contained(list(target.manifest_sizes), files, target.blob_digests):
            return None
        self._sizes |= {key: blob_store.get_size(key) or 0 for key in target.blob_digests}
        descriptor = Descriptor(digest, target.manifest_sizes[digest], target.media_type)
        paths = {key: str(blob_store.get_path(key)) for key in target.blob_digests}
        return OriginalImage(image.id, names, descriptor, paths)

    async def _plan_repacked(
        self, image: ImageRecord, names: list[str], platform: Platform
    ) -> RepackedImage:
        """Export the layers that a container mounts, which include fix-up layers."""
        keys = image.lower_layers[::-1]
        snapshotter = self._images.snapshotter
        snapshotter.acquire_layers(keys)
        self._resources.callback(snapshotter.release_layers, keys)
        config_file = await self._store.read_config_file(image.id)
        if not self._store.get_image(image.id):
            raise ImageNotFound(f"image {image.id} was removed during the export")
        await snapshotter.layer_store.unregister_missing_layers(keys)
        lower_directories = await snapshotter.activate_layers(keys) if keys else []
        self._sizes |= {key: snapshotter.layer_store[key].info.size for key in keys}
        layer_directories = [str(path.parent) for path in lower_directories]
        return RepackedImage(image.id, names, config_file, platform, layer_directories)


def _is_self_contained(
    manifest_digests: list[str], files: dict[str, bytes], blob_digests: Sequence[str]
) -> bool:
    """Whether each manifest leads to the next, and the last one's config is among the blobs.

    An artifact's config is not downloaded, and very deeply nested indexes are not kept.
    """
    for digest, next_digest in zip(manifest_digests, [*manifest_digests[1:], ""], strict=True):
        if digest not in files:
            return False
        manifest = manifests.parse_manifest(files[digest], f"manifest {digest}")
        if manifest.config:
            return manifest.config.digest in blob_digests
        if all(entry.digest != next_digest for entry in manifest.manifests or ()):
            return False
    return False


async def _run_writer(
    plan: list[PlannedImage], temporary_directory: Path
) -> AsyncGenerator[tuple[int, bytes]]:
    """Yield the writer's frames. In a thread of the daemon, it would delay every other call."""
    parent_end, child_end = socket.socketpair()
    with parent_end:
        with child_end:
            child = subprocess.Popen(  # noqa: ASYNC220
                build_python_command("cri_shim.images.export.main", *filter(None, sys.path)),
                stdin=child_end.fileno(),
                stdout=child_end.fileno(),
                env=process.build_child_environment() | {"SQLITE_TMPDIR": str(temporary_directory)},
                start_new_session=True,
            )
        try:
            with suppress(OSError):  # It must not inherit the daemon's protection.
                Path(f"/proc/{child.pid}/oom_score_adj").write_text("0")  # noqa: ASYNC240
            parent_end.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(parent_end, pickle.dumps(plan))
            while True:
                header = await _receive_bytes(parent_end, protocol.FRAME_HEADER.size)
                offset, length = protocol.FRAME_HEADER.unpack(header)
                yield offset, await _receive_bytes(parent_end, length)
        finally:
            child.kill()
            tasks.start_background_task(process.wait_for_exit(child))


async def _receive_bytes(connection: socket.socket, length: int) -> bytes:
    chunks = []
    while length:
        await process.wait_readable(connection.fileno())
        if not (chunk := os.read(connection.fileno(), length)):
            raise CriError("the process that writes the archive has exited: see the daemon's log")
        chunks.append(chunk)
        length -= len(chunk)
    return b"".join(chunks)
