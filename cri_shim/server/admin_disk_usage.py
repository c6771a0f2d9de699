"""The Admin service's RPC for `cri-shim df`."""

import os
import stat
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from cri_shim import layout
from cri_shim.api import admin_pb2 as admin
from cri_shim.api import cri_pb2 as cri
from cri_shim.images.image_store import ImageRecord
from cri_shim.images.manager import ImageManager
from cri_shim.linux.project_quota import ProjectUsage
from cri_shim.pods.container import Container
from cri_shim.pods.state import RuntimeState
from cri_shim.snapshots import overlay, writable_quota
from cri_shim.stats.directory_walk import DiskUsageTotals, measure_directory
from cri_shim.util import thread_pool

_BLOCK_BYTES = 512


class DiskUsageService:
    """Reports the disk usage of `images` and of the containers in `state`."""

    def __init__(self, state: RuntimeState, images: ImageManager) -> None:
        self._state = state
        self._images = images

    async def GetDiskUsage(
        self, request: admin.GetDiskUsageRequest
    ) -> AsyncIterator[admin.GetDiskUsageResponse]:
        """Yield progress while the writable layers are measured, and then the usage."""
        containers = list(self._state.containers.published.values())
        measured = []
        for index, container in enumerate(containers):
            progress = admin.Progress(step="measuring", completed=index, total=len(containers))
            yield admin.GetDiskUsageResponse(progress=progress)
            measured.append(
                await thread_pool.run_isolated(container.id, _measure_container, container)
            )
        root = self._images.images_directory.parent
        usage = await thread_pool.run_isolated(root, _measure_root, root)
        usage.containers.extend(measured)
        await self._images.layer_store.unregister_missing_layers()
        self._add_images_and_layers(usage, containers)
        yield admin.GetDiskUsageResponse(usage=usage)

    def _add_images_and_layers(
        self, usage: admin.DiskUsage, containers: Sequence[Container]
    ) -> None:
        images = list(self._images.image_store)
        image_counts = Counter(key for image in images for key in image.layer_keys)
        container_counts: Counter[str] = Counter()  # by layer key, and by image ID
        for container in containers:
            leases = container.record.leases
            container_counts.update({lease.image_id for lease in leases})
            container_counts.update({key for lease in leases for key in lease.lower_layers})
        prunable_ids = {
            image.id
            for image in images
            if not container_counts[image.id] and not self._is_pinned(image)
        }
        kept_keys = {
            key for image in images if image.id not in prunable_ids for key in image.layer_keys
        }
        sizes: Counter[str] = Counter()
        for layer in self._images.layer_store:
            path = self._images.layer_store.get_layer_path(layer.directory_name)
            sizes[layer.key], inode_count = layer.format.get_usage(path, layer.info)
            is_kept = layer.key in kept_keys or container_counts[layer.key]
            usage.layers.add(
                key=layer.key,
                path=f"{path}/{layout.LAYER_FILES_DIRECTORY}",
                bytes=sizes[layer.key],
                inodes=inode_count,
                image_count=image_counts[layer.key],
                container_count=container_counts[layer.key],
                reclaimable=bool(image_counts[layer.key]) and not is_kept,
            )
        blob_counts = Counter(digest for image in images for digest in image.blob_digests)
        kept_digests = {
            digest
            for image in images
            if image.id not in prunable_ids
            for digest in image.blob_digests
        }
        usage.blobs_path = str(self._images.image_store.blob_store.directory)
        usage.blob_bytes = self._sum_blob_bytes(None)
        usage.reclaimable_blob_bytes = self._sum_blob_bytes(blob_counts.keys() - kept_digests)
        for image in images:
            total_bytes = sum(sizes[key] for key in image.layer_keys)
            total_bytes += self._sum_blob_bytes(image.blob_digests)
            unique_bytes = sum(sizes[key] for key in image.layer_keys if image_counts[key] == 1)
            unique_bytes += self._sum_blob_bytes(
                {digest for digest in image.blob_digests if blob_counts[digest] == 1}
            )
            usage.images.add(
                id=image.id,
                names=_list_names(image),
                bytes=total_bytes,
                shared_bytes=total_bytes - unique_bytes,
                unique_bytes=unique_bytes,
                container_count=container_counts[image.id],
                pinned=self._is_pinned(image),
                reclaimable=image.id in prunable_ids,
                layers=image.layer_keys,
            )

    def _sum_blob_bytes(self, digests: set[str] | None) -> int:
        return self._images.image_store.blob_store.get_usage(digests)[0]

    def _is_pinned(self, image: ImageRecord) -> bool:
        return any(map(self._images.is_pinned, image.references.values()))


def _list_names(image: ImageRecord) -> list[str]:
    """Return the tags, and then the repo@digests."""
    names = dict.fromkeys(name for item in image.references.values() for name in item.names)
    return sorted(names, key=lambda name: "@" in name)


def _measure_container(container: Container) -> admin.ContainerUsage:
    writable_directory = overlay.get_writable_directory(container.bundle_directory)
    volumes_directory = container.bundle_directory / layout.VOLUMES_DIRECTORY
    writable: DiskUsageTotals | ProjectUsage
    if quota_usage := writable_quota.read_usage(container.bundle_directory):
        writable = quota_usage  # One project counts both directories.
        volumes = DiskUsageTotals()
    else:
        writable = _measure_tree(writable_directory)
        volumes = _measure_tree(volumes_directory)
    pod = container.pod.config.metadata
    return admin.ContainerUsage(
        id=container.id,
        name=container.config.metadata.name,
        pod=f"{pod.namespace}/{pod.name}",
        image=container.record.image_lease.name,
        state=cri.ContainerState.Name(container.state).removeprefix("CONTAINER_").lower(),
        writable_path=str(writable_directory),
        writable_bytes=round(writable.size),
        volumes_path=str(volumes_directory),
        volume_bytes=round(volumes.size),
        inodes=round(writable.inode_count + volumes.inode_count),
        log_path=container.record.log_path,
        log_bytes=_measure_logs(container.record.log_path),
    )


def _measure_tree(directory: Path) -> DiskUsageTotals:
    totals = DiskUsageTotals()
    for _ in measure_directory(directory, totals):
        pass
    return totals


def _measure_logs(log_path: str) -> int:
    """kubelet rotates a log to its path followed by a dot and a timestamp."""
    directory, log_name = os.path.split(log_path)
    with suppress(FileNotFoundError, NotADirectoryError):
        return _measure_files(
            Path(directory, name)
            for name in os.listdir(directory)
            if f"{name}.".startswith(f"{log_name}.")
        )
    return 0


def _measure_files(paths: Iterable[Path]) -> int:
    total_bytes = 0
    for path in paths:
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR((status := path.lstat()).st_mode):
                total_bytes += status.st_blocks * _BLOCK_BYTES
    return total_bytes


def _measure_root(root: Path) -> admin.DiskUsage:
    filesystem = os.statvfs(root)
    return admin.DiskUsage(
        root=str(root),
        filesystem_bytes=filesystem.f_blocks * filesystem.f_frsize,
        available_bytes=filesystem.f_bavail * filesystem.f_frsize,
        metadata_bytes=_measure_files(
            path for pattern in layout.ROOT_PATTERNS for path in root.glob(pattern)
        ),
    )
