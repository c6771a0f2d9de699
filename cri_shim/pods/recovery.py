"""Start-up recovery: adopt existing pods and containers, and roll back incomplete ones."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from cri_shim import layout
from cri_shim.config.settings import Config
from cri_shim.errors import StartupError
from cri_shim.images.manager import ImageManager
from cri_shim.linux import namespaces
from cri_shim.linux.boot_id import read_boot_id
from cri_shim.linux.filesystem import remove_tree
from cri_shim.network.provider import NetworkProvider
from cri_shim.pods import checkpoint
from cri_shim.pods.container import Container
from cri_shim.pods.container_lifecycle import ContainerLifecycle
from cri_shim.pods.container_state import LifecycleEvent
from cri_shim.pods.hooks import HookDispatcher
from cri_shim.pods.pod import Pod
from cri_shim.pods.pod_lifecycle import PodLifecycle
from cri_shim.pods.state import RuntimeState
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.runtime.task_monitor import TaskMonitor
from cri_shim.snapshots import overlay
from cri_shim.util import tasks, thread_pool
lazy from cri_shim.pods import checkpoint_pod

log = structlog.get_logger()

_ID_PATTERN = re.compile("[0-9a-f]{64}")  # An entry with any other name is not cri-shim's.


@dataclass(kw_only=True)
class StateRecovery:
    """Reconciles the stored records with the keeper and the kernel."""

    config: Config
    state: RuntimeState
    pod_lifecycle: PodLifecycle
    container_lifecycle: ContainerLifecycle
    images: ImageManager
    network: NetworkProvider
    keeper: KeeperClient
    task_monitor: TaskMonitor
    hooks: HookDispatcher

    async def recover_state(self) -> None:
        """Load the records, and return when ListPodSandbox and ListContainers are accurate.

        Rollbacks and directory removal continue in background tasks. Raise StartupError if a
        running container has no record.
        """
        pods = self.state.pods
        containers = self.state.containers
        directories = await thread_pool.run_in_thread(_prepare_directories, self.config)
        await self.state.trash.start()
        await self._load_records()
        await self.task_monitor.recover_tasks()
        known_ids = {*pods.entries, *containers.entries}
        orphan_directories = [path for path in directories if path.name not in known_ids]
        await thread_pool.run_in_thread(self._reject_untracked_containers, orphan_directories)
        await self.network.start(list(pods.entries))
        lost_ids = await thread_pool.run_in_thread(self._find_lost_objects)
        for pod in pods.entries.values():
            self._recover_pod(pod, is_lost=pod.id in lost_ids)
        for container in containers.entries.values():
            self._recover_container(container, is_lost=container.id in lost_ids)
        running = [container for container in containers.published.values() if container.is_running]
        tasks.start_background_task(
            _clean_up_interrupted_checkpoints(list(pods.published.values()), running)
        )
        await self.images.start()
        self._start_garbage_collection(orphan_directories, known_ids)
        await self.hooks.broadcast_notification(
            lambda hooks: hooks.on_state_recovered(
                list(pods.published.values()), list(containers.published.values())
            )
        )

    async def _load_records(self) -> None:
        state = self.state
        for pod_record in (await state.pod_records.load_records()).values():
            state.pods.add_entry(self.pod_lifecycle.load_pod(pod_record))
        for record in (await state.container_records.load_records()).values():
            if not (pod := state.pods.entries.get(record.pod_id)):
                raise StartupError(f"the database is damaged: container {record.id} has no pod")
            state.containers.add_entry(self.container_lifecycle.load_container(record, pod))
            for lease in record.leases:
                self.images.restore_lease(lease)

    def _reject_untracked_containers(self, orphan_directories: list[Path]) -> None:
        """Raise StartupError if a running container or a mounted directory has no record.

        Serving would hide it from kubelet, and garbage collection would delete its files. A record
        is written before any mount, and only a reboot can lose it.
        """
        running_ids = self.task_monitor.untracked_ids
        mounted_ids = {path.name for path in orphan_directories if _contains_mounts(path)}
        if untracked_ids := running_ids | mounted_ids:
            raise StartupError(
                f"{len(untracked_ids)} pods and containers are running that the database in "
                f"{self.config.root} does not know, such as {min(running_ids or mounted_ids)}. "
                "Restore the database or the `root` setting, or reboot the node"
            )

    def _find_lost_objects(self) -> set[str]:
        """Return the IDs that are stored as live, but whose kernel resources are gone."""
        pods = self.state.pods.entries.values()
        containers = self.state.containers.entries.values()
        return {
            *(
                pod.id
                for pod in pods
                if pod.record.phase == "ready" and not _is_sandbox_intact(pod)
            ),
            *(container.id for container in containers if self._is_container_lost(container)),
        }

    def _is_container_lost(self, container: Container) -> bool:
        if not container.accepts_event(LifecycleEvent.PROCESS_EXITED):
            return False
        if self.task_monitor.is_monitored(container.task):
            return False
        rootfs = container.bundle_directory / layout.ROOTFS_DIRECTORY
        return container.is_running or not os.path.ismount(rootfs)

    def _recover_pod(self, pod: Pod, *, is_lost: bool) -> None:
        if is_lost:
            pod.mark_stopped()
            self.hooks.notify_hooks_nowait(pod, lambda hooks: hooks.on_pod_stopped(pod))
        if pod.pause_task and not self.task_monitor.is_monitored(pod.pause_task):
            self.task_monitor.mark_exit_unknown(pod.pause_task)
        if not pod.needs_rollback:
            self.state.pods.publish_entry(pod)
        else:
            remove_pod = self.pod_lifecycle.remove_pod
            tasks.start_background_task(self.state.pods.roll_back_entry(pod, remove_pod))

    def _recover_container(self, container: Container, *, is_lost: bool) -> None:
        containers = self.state.containers
        if is_lost:
            self.task_monitor.mark_exit_unknown(container.task)
        if container.is_complete and not container.pod.needs_rollback:
            containers.publish_entry(container)
        else:
            remove_container = self.container_lifecycle.remove_container
            tasks.start_background_task(containers.roll_back_entry(container, remove_container))

    def _start_garbage_collection(
        self, orphan_directories: list[Path], known_ids: set[str]
    ) -> None:
        """Remove the directories, keeper records and netns threads that belong to no record."""
        keeper = self.keeper
        for work in (
            thread_pool.run_in_dedicated_thread(_remove_orphan_directories, orphan_directories),
            tasks.gather_all(map(keeper.delete_container, keeper.list_container_ids() - known_ids)),
            tasks.gather_all(
                map(keeper.stop_netns_thread, keeper.list_netns_thread_names() - known_ids)
            ),
        ):
            tasks.start_background_task(work)


def _prepare_directories(config: Config) -> list[Path]:
    """Create the parent directories, and return those of all pods and containers on disk."""
    namespaces.share_netns_directory()
    _remove_previous_boot_state(config.state)
    parents = [
        config.root / layout.PODS_DIRECTORY,
        config.root / layout.CONTAINERS_DIRECTORY,
        config.state / layout.PODS_DIRECTORY,
    ]
    for directory in (*parents, config.state / layout.RUNTIMES_DIRECTORY):
        directory.mkdir(0o711, exist_ok=True)
    return [
        path for parent in parents for path in parent.iterdir() if _ID_PATTERN.fullmatch(path.name)
    ]


def _remove_previous_boot_state(state_directory: Path) -> None:
    """Delete the runtimes' state: on a disk, a power failure can truncate crun's filter cache."""
    marker = state_directory / layout.BOOT_ID_SYMLINK  # A symlink is written atomically.
    if marker.is_symlink() and os.readlink(marker) != read_boot_id():
        remove_tree(state_directory / layout.RUNTIMES_DIRECTORY)
        marker.unlink()
    with suppress(OSError):
        marker.symlink_to(read_boot_id())


def _contains_mounts(directory: Path) -> bool:
    return any(map(os.path.ismount, [directory, *directory.iterdir()]))


def _is_sandbox_intact(pod: Pod) -> bool:
    return (
        pod.record.boot_id == read_boot_id()
        and os.path.ismount(pod.state_directory)
        and all(map(namespaces.is_pinned, pod.namespace_paths.values()))
    )


async def _clean_up_interrupted_checkpoints(pods: list[Pod], containers: list[Container]) -> None:
    """Thaw the `containers`, and remove the partial checkpoints of `pods`, that a daemon left."""

    def find_interrupted() -> tuple[list[Pod], list[Container]]:
        return (
            [pod for pod in pods if checkpoint.get_output_symlink(pod).is_symlink()],
            [container for container in containers if container.checkpoint_directory.exists()],
        )

    interrupted_pods, interrupted_containers = await thread_pool.run_in_thread(find_interrupted)
    for pod in interrupted_pods:
        tasks.start_background_task(checkpoint_pod.recover_checkpoint(pod))
    for container in interrupted_containers:
        tasks.start_background_task(checkpoint.recover_checkpoint(container))


def _remove_orphan_directories(directories: Iterable[Path]) -> None:
    """A power failure can preserve a directory and lose the record that was written before it."""
    for directory in directories:
        log.warning("removing a directory that has no record", directory=str(directory))
        overlay.remove_bundle(directory)
