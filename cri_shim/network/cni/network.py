"""The network provider that runs CNI plugins."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import CriError, NetworkFailed, StoreFailed
from cri_shim.linux import namespaces, netdev
from cri_shim.linux.boot_id import read_boot_id
from cri_shim.network import provider
from cri_shim.network.cni import arguments
from cri_shim.network.cni.config_list import NetworkConfigList
from cri_shim.network.cni.plugins import CniAttachment, PluginRunner
from cri_shim.network.cni.status import CniStatusMonitor
from cri_shim.network.provider import POD_INTERFACE, AttachResult
from cri_shim.store import Store
from cri_shim.util import tasks, thread_pool
from cri_shim.util.backoff import generate_delays

log = structlog.get_logger()
MAX_PENDING_DELETES = 4096
_POLL_INTERVAL_SECONDS = 0.5
_WRITEBACK_SECONDS = 120.0  # far longer than the kernel's dirty page expiry
_INITIAL_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 10.0


class _CniNodeRecord(msgspec.Struct):
    pod_cidrs: list[str] = msgspec.field(name="ranges")


class _ReleasedAttachment(msgspec.Struct):
    """A recent DEL, repeated after a reboot: plugins do not sync the removal of an IP lease."""

    attachment: CniAttachment = msgspec.field(name="member")
    boot_id: str = msgspec.field(name="boot_id")


class CniNetwork:
    """The `NetworkProvider` for the first configuration in `conf_dir`."""

    is_awaiting_pod_cidr = False

    def __init__(
        self, conf_dir: Path, bin_dirs: Sequence[Path], timeout: float, store: Store
    ) -> None:
        self._plugins = PluginRunner(bin_dirs, timeout)
        self._status_monitor = CniStatusMonitor(conf_dir, self._plugins)
        self._table = store.open_table("cni", CniAttachment)
        self._node_table = store.open_table("cni-node", _CniNodeRecord)
        self._store = store
        self._released_table = store.open_table("cni-released", _ReleasedAttachment)
        self._boot_id = read_boot_id()
        self._release_deadlines: deque[tuple[float, str]] = deque()  # (deadline, pod id)
        self._attachments: dict[str, CniAttachment] = {}
        self._pod_cidrs: list[str] = []
        self._last_gc_config: NetworkConfigList | None = None
        self._interrupted_pod_ids: set[str] = set()  # a daemon died during their ADD
        self._delete_retry_queue: deque[str] = deque()  # kubelet will not retry these pods
        self._pod_locks: dict[str, asyncio.Event] = {}
        self._gc_lock = asyncio.Lock()
        self._monitor_task: asyncio.Task[None] | None = None
        self._retry_task: asyncio.Task[None] | None = None

    async def start(self, pods: Collection[str]) -> None:
        self._attachments = await self._table.load_records()
        self._pod_cidrs = (
            (await self._node_table.load_records()).get("", _CniNodeRecord([])).pod_cidrs
        )
        for pod_id, released in (await self._released_table.load_records()).items():
            if released.boot_id == self._boot_id:
                self._release_deadlines.append((time.monotonic() + _WRITEBACK_SECONDS, pod_id))
            else:
                self._attachments[pod_id] = released.attachment
        self._interrupted_pod_ids = {
            pod_id for pod_id, attachment in self._attachments.items() if attachment.result is None
        }
        for pod_id in self._interrupted_pod_ids | (self._attachments.keys() - set(pods)):
            self._queue_delete_retry(pod_id)
        await self._status_monitor.reload_config()
        self._monitor_task = tasks.start_background_task(self._run_monitor_loop())

    async def close(self) -> None:
        await tasks.cancel_and_wait(self._monitor_task, self._retry_task)

    def get_not_ready_reason(self) -> str | None:
        return self._status_monitor.not_ready_reason

    async def attach_pod(
        self, pod_id: str, config: cri.PodSandboxConfig, netns: Path
    ) -> AttachResult:
        config_list = await thread_pool.run_in_thread(self._status_monitor.load_config)
        args = arguments.build_cni_args(pod_id, config.metadata)
        capabilities = arguments.build_capability_args(config_list, config, self._pod_cidrs)
        attachment = CniAttachment(pod_id, config_list, str(netns), args, capabilities)
        async with self._lock_pod(pod_id):
            await tasks.gather_all([self._save_attachment(attachment), _prepare_netns(netns)])
            result = await self._plugins.add_attachment(attachment)
            addresses = arguments.parse_pod_addresses(config_list.name, result)
            attachment.result = result
            await self._table.put_record(pod_id, attachment)
        return AttachResult(addresses, msgspec.json.encode(result))

    async def detach_pod(self, pod_id: str) -> None:
        if not (attachment := self._attachments.get(pod_id)):
            return
        try:
            await self._release_attachment(pod_id)
        except NetworkFailed as error:
            if attachment.result is not None:
                raise
            # The cause of a failed ADD often fails DEL too, and must not block the pod's removal.
            if (
                len(self._delete_retry_queue) < MAX_PENDING_DELETES
                or pod_id in self._delete_retry_queue
            ):
                log.warning("CNI DEL will be retried", pod=pod_id, error=str(error))
                self._queue_delete_retry(pod_id)
                return
            # The oldest attempts stay queued: they are the ones that can hold a range's addresses.
            log.error(
                "too many CNI DELs are pending to retry this one", pod=pod_id, error=str(error)
            )
            await self._table.delete_record(pod_id)
            self._attachments.pop(pod_id, None)

    async def set_pod_cidrs(self, cidrs: Sequence[str]) -> Collection[str]:
        parsed_cidrs = [str(network) for network in provider.parse_pod_cidrs(cidrs)]
        if parsed_cidrs and parsed_cidrs != self._pod_cidrs:
            await self._node_table.put_record("", _CniNodeRecord(parsed_cidrs), durable=True)
            self._pod_cidrs = parsed_cidrs
        return ()  # plugins may allocate addresses from other ranges

    @asynccontextmanager
    async def _lock_pod(self, pod_id: str) -> AsyncIterator[None]:
        """CNI allows one operation on a pod at a time, and none during GC."""
        while True:
            async with self._gc_lock:
                if pod_id not in self._pod_locks:
                    self._pod_locks[pod_id] = asyncio.Event()
                    break
            await self._pod_locks[pod_id].wait()
        try:
            yield
        finally:
            self._pod_locks.pop(pod_id).set()

    async def _save_attachment(self, attachment: CniAttachment) -> None:
        """Plugins keep their leases on disk, so this record too must survive a power cut."""
        await self._table.put_record(attachment.pod_id, attachment, durable=True)
        self._attachments[attachment.pod_id] = attachment

    async def _release_attachment(self, pod_id: str) -> None:
        async with self._lock_pod(pod_id):
            if not (attachment := self._attachments.get(pod_id)):
                return
            if pod_id in self._interrupted_pod_ids:
                await self._plugins.wait_for_orphaned_add(pod_id)
                self._interrupted_pod_ids.discard(pod_id)
            await _restore_addresses(attachment)
            await self._run_delete(attachment)
            # Without its result, since by a second DEL its address may be another pod's.
            released = _ReleasedAttachment(
                msgspec.structs.replace(attachment, result=None), self._boot_id
            )
            await self._store.commit(
                self._table.build_change(pod_id, None),
                self._released_table.build_change(pod_id, released),
            )
            self._release_deadlines.append((time.monotonic() + _WRITEBACK_SECONDS, pod_id))
            del self._attachments[pod_id]

    async def _delete_expired_records(self) -> None:
        changes = []
        while self._release_deadlines and self._release_deadlines[0][0] < time.monotonic():
            changes.append(
                self._released_table.build_change(self._release_deadlines.popleft()[1], None)
            )
        if changes:
            with suppress(StoreFailed):  # the next start finds them again
                await self._store.commit(*changes)

    async def _run_delete(self, attachment: CniAttachment) -> None:
        try:
            await self._plugins.delete_attachment(attachment)
        except NetworkFailed:
            # An invalid configuration fails both ADD and DEL, so retry with its correction.
            current = self._status_monitor.config_list
            original = attachment.config_list
            is_corrected = current and current != original and current.name == original.name
            if attachment.result is not None or not is_corrected:
                raise
            await self._plugins.delete_attachment(
                msgspec.structs.replace(attachment, config_list=current)
            )

    def _queue_delete_retry(self, pod_id: str) -> None:
        if pod_id not in self._delete_retry_queue:
            self._delete_retry_queue.append(pod_id)
        if not self._retry_task or self._retry_task.done():
            self._retry_task = tasks.start_background_task(self._retry_deletes())

    async def _retry_deletes(self) -> None:
        """Retry one pod at a time, so that a broken plugin's cost does not grow with the queue."""
        delays = generate_delays(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        while self._delete_retry_queue:
            try:
                await self._release_attachment(self._delete_retry_queue[0])
            except CriError as error:
                log.warning(
                    "CNI DEL will be retried", pod=self._delete_retry_queue[0], error=str(error)
                )
                self._delete_retry_queue.rotate(-1)
                await asyncio.sleep(next(delays))
            else:
                self._delete_retry_queue.popleft()
                delays = generate_delays(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)

    async def _run_monitor_loop(self) -> None:
        monitor = self._status_monitor
        while True:
            if (config_list := monitor.config_list) and config_list.supports_version("1.1.0"):
                await monitor.poll_status(config_list)
                if (
                    config_list.is_gc_enabled
                    and config_list != self._last_gc_config
                    and not monitor.not_ready_reason
                ):
                    await self._collect_garbage(config_list)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            await self._delete_expired_records()
            await monitor.reload_config()

    async def _collect_garbage(self, config_list: NetworkConfigList) -> None:
        if self._pod_locks:  # the next poll retries, so that no pod waits
            return
        async with self._gc_lock:
            for plugin in config_list.plugins:
                try:
                    await self._plugins.collect_garbage(config_list, plugin, self._attachments)
                except NetworkFailed as error:
                    log.warning("CNI GC failed", error=str(error))
        self._last_gc_config = config_list


async def _restore_addresses(attachment: CniAttachment) -> None:
    """Plugins find the rules to delete by the link's addresses, which gVisor removes."""
    if attachment.result is None:
        return
    addresses = arguments.parse_pod_addresses(attachment.config_list.name, attachment.result)

    def restore_addresses() -> None:
        for address in addresses:
            netdev.restore_address(POD_INTERFACE, address)

    with suppress(OSError):  # the namespace or the link has gone, and DEL must run all the same
        await namespaces.run_in_namespace(Path(attachment.netns), restore_addresses)


async def _prepare_netns(netns: Path) -> None:
    def set_up_loopback() -> None:
        if namespaces.is_pinned(netns):
            namespaces.enter_namespace(netns)
        else:
            namespaces.create_namespace("net", netns)
        netdev.set_link_up("lo")

    try:
        await thread_pool.run_in_dedicated_thread(set_up_loopback)
    except OSError as error:
        raise NetworkFailed(f"cannot prepare the network namespace {netns}: {error}") from error
