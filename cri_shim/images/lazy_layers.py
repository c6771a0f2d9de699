"""The node's lazy layers, from their first mount until they are complete and verified."""

import asyncio
import math
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from cri_shim import layout
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.errors import CriError
from cri_shim.images.fetcher import run_request
from cri_shim.images.progress import LayerTransfer, PullProgress
from cri_shim.images.puller import ContainerControl, Puller, PullRequest
from cri_shim.images.resolver import ResolvedImage
from cri_shim.images.span_descriptors import SpanDescriptors
from cri_shim.images.span_fetcher_client import SpanFetcherClient
from cri_shim.images.worker import span_protocol as protocol
from cri_shim.linux import mountinfo, mounts
from cri_shim.linux.boot_id import read_boot_id
from cri_shim.linux.filesystem import remove_tree
from cri_shim.registry.reference import Reference
from cri_shim.registry.types import Credentials, RegistryLocation
from cri_shim.snapshots import erofs_mount, read_ahead, span_index
from cri_shim.snapshots.layer_format import EROFS_FORMAT
from cri_shim.snapshots.layer_store import LayerRecord
from cri_shim.snapshots.span_index import SpanIndex
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()
MAX_REJECTED_LAYERS = 1024
_RESUME_RETRY_SECONDS = 10


class LayerSource(NamedTuple):
    """The pull whose access an incomplete layer is downloaded with."""

    image: str
    credentials: Credentials


@dataclass(eq=False)
class _Download:
    """An incomplete layer."""

    layer: LayerRecord
    directory: Path
    source: LayerSource
    transfer: LayerTransfer
    location: RegistryLocation | None = None
    progress: PullProgress | None = None
    """Set once a pull that has the layer has returned."""
    prefetch_files: protocol.FileRanges = field(default_factory=dict)
    has_verdict: bool = False
    is_unavailable: bool = False
    retry_time: float = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def list_commands(self) -> Iterator[protocol.Command]:
        if self.location:
            yield protocol.AddLayer(str(self.directory), self.location._replace(deadline=math.inf))
        if self.prefetch_files:
            yield protocol.Prefetch(str(self.directory), self.prefetch_files)
        if self.progress:
            yield protocol.StartBackground(str(self.directory))


class LazyLayers:
    """Has the span fetcher complete the lazy layers of `puller`, and acts on its verdicts."""

    def __init__(self, puller: Puller, containers: ContainerControl) -> None:
        self.totals: defaultdict[str, float] = defaultdict(float)
        """The counters for the metrics, by name."""
        self.rejection_causes: dict[str, str] = {}
        """By key, why a layer's archive did not match its table of contents."""
        self._puller = puller
        self._containers = containers
        self._keeper = containers.keeper
        self._layer_store = puller.layer_store
        self._state_directory = puller.config.state / layout.SPAN_FETCHER_DIRECTORY
        self._downloads: dict[str, _Download] = {}  # by directory
        self._verified_layers: dict[str, LayerRecord] = {}  # by diff ID
        self._descriptors = SpanDescriptors(containers.keeper)
        self._limits: protocol.SetLimits | None = None
        self._pull_count = 0
        self._lock = asyncio.Lock()
        self._probe_result: str | None = None
        self._monitor_task: asyncio.Task[None] | None = None
        self._fetcher = SpanFetcherClient(
            self._state_directory,
            self._layer_store.layers_directory,
            puller.worker_pool,
            create_cgroup=puller.create_node_cgroup,
            list_commands=self._list_commands,
            on_report=self._apply_report,
        )

    async def start(self) -> None:
        """Adopt the stored lazy layers, and delete those that a reboot left incomplete."""
        for layer in [layer for layer in self._layer_store if layer.format_name == EROFS_FORMAT]:
            await self._recover_layer(layer)
        self._monitor_task = tasks.start_monitored_task(self._monitor_downloads())
        with suppress(CriError, OSError):  # The daemon must start. The monitor retries and logs.
            await self._update_downloads()

    async def close(self) -> None:
        """Leave incomplete layers to the fetcher, and unmount those that nothing needs."""
        await tasks.cancel_and_wait(self._monitor_task)
        self._remove_ended_downloads()
        if self._downloads:
            await self._fetcher.detach()
        elif self._keeper.is_connected:
            with suppress(CriError, OSError):
                await self._stop_serving()
        used_names = {download.directory.name for download in self._downloads.values()}
        has_readers = self._puller.snapshotter.has_readers
        used_names |= {x.directory_name for x in self._layer_store if has_readers(x.key)}
        await thread_pool.run_in_thread(self._unmount_layers, used_names)

    async def probe_kernel(self) -> str:
        """Return why this node cannot have lazy layers, or "" if it can."""
        if self._probe_result is None:
            await tasks.run_single_flight(self._run_probe)
        assert self._probe_result is not None
        return self._probe_result

    @asynccontextmanager
    async def serve_pull(self) -> AsyncIterator[None]:
        """Keep the fetcher running while a pull may call `ingest_layer`."""
        self._pull_count += 1
        try:
            async with self._lock:
                await self._start_serving()
            if not self._monitor_task or self._monitor_task.done():
                self._monitor_task = tasks.start_monitored_task(self._monitor_downloads())
            yield
        finally:
            self._pull_count -= 1

    async def ingest_layer(
        self,
        key: str,
        directory: Path,
        info: LayerInfo,
        source: LayerSource,
        location: RegistryLocation,
    ) -> None:
        """Mount and register `directory` as the layer `key`, to be fetched from `location`."""
        index = await thread_pool.run_in_thread(
            _mark_missing_spans, self._descriptors.group_fd, directory
        )
        await self._puller.snapshotter.ingest_layer(key, directory, info, EROFS_FORMAT)
        layer = self._layer_store[key]
        if layer.directory_name == directory.name:
            layer.is_durable = True  # Its record may precede its data: `start` checks the boot.
            download = _Download(layer, directory, source, LayerTransfer(index.blob_size), location)
            self._downloads[str(directory)] = download
            self._send_commands(download)

    async def set_source(
        self, keys: Iterable[str], source: LayerSource, location: RegistryLocation
    ) -> None:
        """Fetch the incomplete layers in `keys` as `source`, whose credentials are the newest."""
        downloads = [
            download
            for download in self._find_downloads(keys)
            if Reference.parse(download.source.image).registry == location.registry
        ]
        for download in downloads:
            if download.source != source or download.is_unavailable:
                download.source = source
                download.location = location
                self._send_commands(download)
        if downloads:
            async with self._lock:
                await self._store_sources()

    def start_background_download(self, keys: Iterable[str], progress: PullProgress) -> None:
        """Download the rest of the layers `keys`, as the continuation of the pull `progress`."""
        downloads = [download for download in self._find_downloads(keys) if not download.progress]
        background_progress = PullProgress(
            progress.image,
            progress.handler,
            progress.pod,
            progress.registry,
            stage="background",
            transfers=[download.transfer for download in downloads],
            not_lazy_reasons=progress.not_lazy_reasons,
            endpoint_stats=progress.endpoint_stats,
            start_time=progress.start_time,
        )
        for download in downloads:
            download.progress = background_progress
            self._fetcher.send_command(protocol.StartBackground(str(download.directory)))

    def prefetch_files(self, keys: Iterable[str], files: protocol.FileRanges) -> None:
        """Fetch `files` first, from each incomplete layer in `keys` that has them."""
        for download in self._find_downloads(keys):
            download.prefetch_files = files
            self._fetcher.send_command(protocol.Prefetch(str(download.directory), files))

    def find_verified_key(self, diff_id: str) -> str | None:
        """Return the key of a complete lazy layer that is proven to be the archive `diff_id`."""
        layer = self._verified_layers.get(diff_id)
        return layer.key if layer and self._is_registered(layer) else None

    def use_verified_layers(self, image: ResolvedImage) -> ResolvedImage:
        """Return `image` with the keys of complete lazy layers, for diff IDs not stored yet."""
        layers = [
            layer._replace(key=self.find_verified_key(layer.key) or layer.key)
            if not self._layer_store.get_layer(layer.key)
            else layer
            for layer in image.layers
        ]
        return image._replace(layers=layers)

    def list_pulls(self) -> list[PullProgress]:
        """Return the background downloads."""
        downloads = list(self._downloads.values())
        return list(dict.fromkeys(filter(None, (download.progress for download in downloads))))

    async def wait_for_layers(self, keys: Iterable[str]) -> None:
        """Return when no layer in `keys` is incomplete."""
        for download in self._find_downloads(keys):
            await download.ended.wait()

    async def _run_probe(self) -> None:
        with self._puller.snapshotter.reserve_directory() as directory:
            self._probe_result = await thread_pool.run_in_dedicated_thread(
                erofs_mount.probe_kernel, directory
            )

    def _find_downloads(self, keys: Iterable[str]) -> list[_Download]:
        keys = set(keys)
        return [download for download in self._downloads.values() if download.layer.key in keys]

    def _is_registered(self, layer: LayerRecord) -> bool:
        return self._layer_store.get_layer(layer.key) is layer

    # Recovery

    async def _recover_layer(self, layer: LayerRecord) -> None:
        directory = self._layer_store.get_layer_path(layer.directory_name)
        try:
            index, verdict, is_mounted = await thread_pool.run_in_thread(_inspect_layer, directory)
        except (FileNotFoundError, ValueError) as error:  # its files were never synced
            cause = str(error)
        except OSError as error:
            log.error("cannot read a lazy layer", layer=layer.key, error=str(error))
            return
        else:
            cause = ""
            if not verdict and index.boot_id != read_boot_id():
                cause = "it was incomplete at a reboot"
            elif not is_mounted:
                with suppress(OSError):  # A full disk says nothing about the kernel.
                    cause = await self.probe_kernel()
        if cause:
            log.warning("lazy layer removed; pull its images again", layer=layer.key, error=cause)
            await self._remove_images(layer.key)
        elif verdict == "equal":
            self._verified_layers[index.diff_id] = layer
        elif verdict != "rounded":
            source = LayerSource(index.image, Credentials())
            download = _Download(layer, directory, source, LayerTransfer(index.blob_size))
            download.has_verdict = bool(verdict)
            self._downloads[str(directory)] = download

    async def _resume_downloads(self) -> None:
        """Give the downloads of an earlier daemon their endpoints."""
        downloads = [download for download in self._downloads.values() if not download.location]
        for download in downloads:
            if time.monotonic() < download.retry_time:
                continue
            reference = Reference.parse(download.source.image)
            request = PullRequest(reference, credentials=download.source.credentials)
            load_location = partial(self._puller.load_registry_location, request)
            try:
                download.location = await run_request("registry configuration", load_location)
            except CriError as error:  # One registry's hosts.toml must not delay the others.
                log.warning("cannot resume a lazy pull yet", image=str(reference), error=str(error))
                download.retry_time = time.monotonic() + _RESUME_RETRY_SECONDS
                continue
            self._send_commands(download)
            siblings = [x.layer.key for x in downloads if x.source == download.source]
            self.start_background_download(siblings, self._puller.create_progress(request))

    # The fetcher and the reaper's descriptors. The caller holds the lock.

    async def _start_serving(self) -> None:
        if self._descriptors.is_open:
            return
        # This directory tells the next daemon that there may be a fetcher and descriptors.
        await thread_pool.run_in_thread(self._state_directory.mkdir, 0o700, exist_ok=True)
        # The previous fetcher may be the last holder of another group, so mark before its kill.
        await self._descriptors.open_fds(self._mark_downloads)
        sources = self._descriptors.read_sources()
        for download in self._downloads.values():
            if source := sources.get(download.directory.name):
                download.source = LayerSource(*source)
        self._fetcher.start(self._descriptors.group_fd, self._descriptors.journal_fd)

    async def _mark_downloads(self, group_fd: int) -> None:
        for download in list(self._downloads.values()):
            with suppress(FileNotFoundError):  # Its image has been removed since.
                await thread_pool.run_in_thread(_mark_missing_spans, group_fd, download.directory)

    async def _stop_serving(self) -> None:
        is_open = self._descriptors.is_open
        if not is_open and not await thread_pool.run_in_thread(self._state_directory.exists):
            return
        await self._fetcher.stop()
        await self._descriptors.remove_fds()
        await thread_pool.run_in_thread(remove_tree, self._state_directory)

    async def _store_sources(self) -> None:
        await self._descriptors.store_sources(
            {download.directory.name: download.source for download in self._downloads.values()}
        )

    def _unmount_layers(self, used_names: set[str]) -> None:
        layers_directory = self._layer_store.layers_directory.resolve()
        for mount in mountinfo.read_mounts():
            directory = mount.mount_point.parent
            if directory.parent == layers_directory and directory.name not in used_names:
                mounts.unmount(mount.mount_point)

    # Commands and reports

    def _list_commands(self) -> Iterator[protocol.Command]:
        self._limits = self._get_limits()
        yield self._limits
        for download in self._downloads.values():
            yield from download.list_commands()

    def _send_commands(self, download: _Download) -> None:
        for command in download.list_commands():
            self._fetcher.send_command(command)

    def _get_limits(self) -> protocol.SetLimits:
        settings = self._puller.config.pull
        return protocol.SetLimits(
            self._puller.download_queue.free_slot_count,
            settings.max_layers,
            settings.max_layer_bytes,
            settings.lazy_timeout_seconds,
        )

    def _apply_report(self, report: protocol.SpanReport) -> None:
        self._puller.worker_pool.received_bytes += report.received_bytes
        self.totals["delayed_reads"] += report.delayed_read_count
        self.totals["read_delay_seconds"] += report.delay_seconds
        self.totals["failed_reads"] += report.failed_read_count
        if report.failed_read_count:
            log.error("reads of a lazy layer failed with EIO", count=report.failed_read_count)
        for directory, status in report.layers.items():
            if download := self._downloads.get(directory):
                self._apply_status(download, status)
        for progress in self.list_pulls():
            progress.add_sample()

    def _apply_status(self, download: _Download, status: protocol.LayerStatus) -> None:
        download.transfer.set_received_bytes(download.transfer.size - status.missing_bytes)
        download.has_verdict = status.has_verdict
        if progress := download.progress:
            for event in status.endpoint_events:
                progress.record_event(event)
            if status.failing_seconds and progress.last_error != status.last_error:
                progress.last_error = status.last_error
                progress.record_failure()
        # kubelet pulls an absent image again, which brings new credentials.
        is_unavailable = status.failing_seconds >= self._puller.config.pull.lazy_timeout_seconds
        key = download.layer.key
        if is_unavailable and self._layer_store.has_recorded_layers([key]):
            log.error("cannot download a lazy layer", layer=key, error=status.last_error)
            download.is_unavailable = True
            self._layer_store.mark_absent(key)
        elif download.is_unavailable and not is_unavailable:
            download.is_unavailable = False
            self._layer_store.mark_recorded([key])

    # Completion

    async def _monitor_downloads(self) -> None:
        while True:
            await asyncio.sleep(protocol.REPORT_INTERVAL_SECONDS)
            await tasks.retry_with_backoff(self._update_downloads)
            if not (self._descriptors.is_open or self._downloads or self._pull_count):
                return

    async def _update_downloads(self) -> None:
        self._remove_ended_downloads()
        async with self._lock:
            if not self._downloads and not self._pull_count:
                await self._stop_serving()
                return
            await self._start_serving()
            await self._descriptors.refresh_fds()
            if (limits := self._get_limits()) != self._limits:
                self._limits = limits
                self._fetcher.send_command(limits)
        for download in [download for download in self._downloads.values() if download.has_verdict]:
            await self._apply_verdict(download)
        await self._resume_downloads()

    def _remove_ended_downloads(self) -> None:
        for download in list(self._downloads.values()):
            if not self._is_registered(download.layer):
                self._end_download(download)

    def _end_download(self, download: _Download) -> None:
        self._downloads.pop(str(download.directory), None)
        self._fetcher.send_command(protocol.RemoveLayer(str(download.directory)))
        download.ended.set()

    async def _apply_verdict(self, download: _Download) -> None:
        key = download.layer.key
        directory = str(download.directory)
        verdict, message = await thread_pool.run_in_thread(span_index.read_verdict, directory)
        if verdict == "mismatch":
            await self._reject_layer(key, message)
        elif verdict == "equal":
            index = await thread_pool.run_in_thread(SpanIndex.load, directory)
            layers = self._verified_layers | {index.diff_id: download.layer}
            self._verified_layers = {i: x for i, x in layers.items() if self._is_registered(x)}
        if verdict != "mismatch":
            await thread_pool.run_in_thread(read_ahead.increase_read_ahead, download.directory)
        self._end_download(download)
        if progress := download.progress:
            progress.completed_layer_count += 1
            if verdict != "mismatch" and progress.completed_layer_count == len(progress.transfers):
                log.info("lazy image complete", image=progress.image, bytes=progress.total_bytes)
        async with self._lock:
            await self._store_sources()

    async def _reject_layer(self, key: str, cause: str) -> None:
        """Its containers have run bytes that a scanner of the archive never saw."""
        log.error("lazy layer rejected; its containers are stopped", layer=key, error=cause)
        self.rejection_causes[key] = cause
        if len(self.rejection_causes) > MAX_REJECTED_LAYERS:
            del self.rejection_causes[next(iter(self.rejection_causes))]
        self._layer_store.mark_absent(key)
        await self._containers.stop_readers(key)
        await self._remove_images(key)
        self.totals["rejected_layers"] += 1

    async def _remove_images(self, key: str) -> None:
        """Unregister the layer `key`. An image that cannot be deleted now counts as absent."""
        self._layer_store.unregister_layer(key)
        image_store = self._puller.image_store
        with suppress(CriError):
            await image_store.delete_images(
                [image.id for image in image_store], lambda image: key in image.layer_keys
            )


def _inspect_layer(directory: Path) -> tuple[SpanIndex, str, bool]:
    """Return the index and verdict in `directory`, and whether the layer is mounted."""
    is_mounted = os.path.ismount(directory / layout.LAYER_FILES_DIRECTORY)
    return SpanIndex.load(str(directory)), span_index.read_verdict(str(directory))[0], is_mounted


def _mark_missing_spans(group_fd: int, directory: Path) -> SpanIndex:
    index = SpanIndex.load(str(directory))
    erofs_mount.mark_spans(group_fd, directory, index.list_missing_spans(str(directory)))
    return index
