"""Creating, starting, updating, stopping and removing containers."""

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import DecodeError
from msgspec.structs import replace
from structlog.contextvars import bound_contextvars

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import SCOPE_PREFIX
from cri_shim.cgroups.resources import merge_resources
from cri_shim.cgroups.warmup import CgroupMigrationWarmer
from cri_shim.errors import CriError, InvalidRequest, InvalidState, NotFound
from cri_shim.images.image_store import ImageLease
from cri_shim.images.manager import ImageManager
from cri_shim.linux import namespaces
from cri_shim.linux.filesystem import remove_tree
from cri_shim.oci import spec_resources
from cri_shim.oci.spec_resources import ResourceChange
from cri_shim.pods import bundle, pod_limits, restore, sandbox_files
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.pods.checkpoint_archive import CRIU_IMAGES_DIRECTORY
from cri_shim.pods.container import Container, get_container_name_key
from cri_shim.pods.container_state import LifecycleEvent, LifecycleState
from cri_shim.pods.hooks import HookDispatcher
from cri_shim.pods.pod import Pod
from cri_shim.pods.records import ContainerRecord
from cri_shim.pods.state import RuntimeState
from cri_shim.pods.systemd_reload import UnifiedSettingsRestorer
from cri_shim.runtime.backend import StartOptions
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.runtime.task_monitor import TaskMonitor
from cri_shim.snapshots import overlay
from cri_shim.util import tasks, thread_pool
from cri_shim.util.spans import record_span


class ContainerLifecycle:
    """Performs the side effects of each transition in `container_state.TRANSITIONS`."""

    def __init__(
        self,
        state: RuntimeState,
        active_config: ActiveConfig,
        *,
        images: ImageManager,
        keeper: KeeperClient,
        task_monitor: TaskMonitor,
        cgroup_warmer: CgroupMigrationWarmer,
        hooks: HookDispatcher,
    ) -> None:
        self._containers = state.containers
        self._records = state.container_records
        self._trash = state.trash
        self._active_config = active_config
        self._images = images
        self._keeper = keeper
        self._task_monitor = task_monitor
        self._cgroup_warmer = cgroup_warmer
        self._hooks = hooks
        self._unified_restorer = UnifiedSettingsRestorer(state.containers.entries)

    async def create_container(
        self, pod: Pod, config: cri.ContainerConfig, checkpoint_path: str = ""
    ) -> Container:
        """Create the container `config` in `pod`, or join a pending creation with the same name.

        It is restored from `checkpoint_path`, or from `config.image.image` if that is absolute.
        """
        if not config.metadata.name:
            raise InvalidRequest("config.metadata.name is empty")
        if not config.image.image:
            raise InvalidRequest("config.image.image is empty")
        if not checkpoint_path and os.path.isabs(config.image.image):
            checkpoint_path = config.image.image
            config = await restore.build_restore_config(self._active_config.config, pod, config)
        await self._images.refresh_container_images(config, pod.record.handler)
        return await self._containers.create_entry(
            get_container_name_key(pod, config.metadata),
            lambda: self._allocate_container(pod, config, checkpoint_path),
            self._set_up_container,
            self.remove_container,
        )

    def load_container(self, record: ContainerRecord, pod: Pod) -> Container:
        """Add the container for a new or stored `record` to `pod`, and watch its task."""
        container = Container(record, pod, self._active_config.config.root)
        container.task.is_start_stored = bool(record.started_at)
        pod.containers[record.id] = container
        self._task_monitor.watch_task(container.task, lambda: self._on_task_change(container))
        return container

    async def start_container(self, container: Container) -> None:
        """Start the main process of `container`. Raise InvalidState unless it is CREATED."""
        async with container.lock:
            _require_not_removed(container)
            if container.lifecycle_state is not LifecycleState.CREATED:
                state_name = cri.ContainerState.Name(container.state)
                raise InvalidState(f"the container is {state_name}; expected CONTAINER_CREATED")
            container.pod.require_ready()
            self._cgroup_warmer.warm_for_start()
            async with restore.supervise_start(container):
                await self._start_task(container)

    async def stop_container(self, container: Container, grace_seconds: int) -> None:
        """Send `container` its stop signal once, and kill it after `grace_seconds`.

        The lock is free during the grace period, so a later stop can use a shorter one.
        """
        container.cancel_checkpoints()
        if grace_seconds > 0:
            stop_signal = None
            async with container.lock:  # Wait for a start that is in progress.
                if container.accepts_event(LifecycleEvent.STOP_SIGNAL_SENT):
                    container.apply_event(LifecycleEvent.STOP_SIGNAL_SENT)
                    stop_signal = container.record.stop_signal
            if container.is_running:
                await container.backend.stop_task(container.task, stop_signal, grace_seconds)
        await self.kill_container(container)
        await self._hooks.wait_for_notifications(container.pod)

    async def kill_container(self, container: Container) -> None:
        """Kill all processes of `container`, and wait until they have exited."""
        container.bind_log_context()
        container.cancel_checkpoints()
        if container.pending_creation:
            return  # It has no process yet, and a hung volume may block the holder of its lock.
        if container.task.exited.is_set() and not _may_have_orphan_processes(container):
            return
        async with container.lock:
            await container.backend.kill_task(container.task)
            if _may_have_orphan_processes(container):
                await container.backend.delete_task(container.task)

    async def remove_container(self, container: Container) -> None:
        """Kill and remove `container`. Each step is idempotent, so rollback uses this too."""
        container.bind_log_context()
        container.cancel_checkpoints()
        async with container.lock:
            if container.lifecycle_state is LifecycleState.REMOVED:
                return
            await container.backend.kill_task(container.task)
            await self._hooks.notify_hooks(
                container.pod, lambda hooks: hooks.on_container_removing(container)
            )
            async with container.resources_lock:
                await self._delete_container(container)
            await self._hooks.notify_hooks(
                container.pod, lambda hooks: hooks.on_container_removed(container)
            )

    async def wait_for_layers(self, containers: Iterable[Container]) -> None:
        """Return when the lazy layers of `containers` are complete. Call before a pause."""
        await self._images.wait_for_layers(x for item in containers for x in item.record.leases)

    async def update_resources(
        self, container: Container, limits: cri.LinuxContainerResources
    ) -> None:
        """Apply `limits` to `container`, as the hooks adjust them."""
        async with container.lock:
            await self._hooks.wait_for_notifications(container.pod)
            _require_updatable(container)
            change = ResourceChange(limits)
            await self._hooks.run_checks(
                lambda hooks: hooks.before_container_update(container, change)
            )
            await self.apply_resource_change(container, change)
            await self._hooks.notify_hooks(
                container.pod, lambda hooks: hooks.on_container_updated(container)
            )

    async def apply_resource_change(self, container: Container, change: ResourceChange) -> None:
        """Apply `change` to the cgroup of `container`, or to its spec if it has no process yet.

        This runs no hooks and needs no `Container.lock`, so a hook may call it for any container.
        """
        async with container.resources_lock:
            _require_updatable(container)
            if container.is_running or container.task.is_created:
                resources = await _update_task_resources(container, change)
                if change.extended:  # Only the spec records these.
                    with suppress(DecodeError):  # A wrapper of the runtime has rewritten it.
                        await _update_spec_resources(container, resources, change.extended)
            else:
                cgroups = container.pod.cgroups
                resources = merge_resources(container.resources, change.limits, cgroups)
                await _update_spec_resources(container, resources, change.extended)
            # The kernel has the new values, so the status shows them even if the store fails.
            container.record.resources = resources.SerializeToString()
            container.update_cached_responses()
            self._unified_restorer.track_container(container)
            await self._records.put_record(container.id, container.record)

    async def reopen_log(self, container: Container) -> None:
        """Have the keeper open the log path of the running `container` again, after rotation."""
        container.require_running()
        await self._keeper.reopen_log(container.id)

    def _allocate_container(
        self, pod: Pod, config: cri.ContainerConfig, checkpoint_path: str
    ) -> Container:
        """Lease the images and create the object, with no effect on the host."""
        pod.require_ready()
        settings = self._active_config.config.containers
        limits = pod_limits.resolve_limits(settings, pod.config.annotations)
        with ExitStack() as rollback:
            record = ContainerRecord(
                id=os.urandom(32).hex(),
                pod_id=pod.id,
                config=config.SerializeToString(),
                created_at=time.time_ns(),
                image_lease=self._lease_image(config.image, pod, rollback),
                volume_leases=self._lease_volume_images(config, pod, rollback),
                log_path=bundle.resolve_log_path(pod.config.log_directory, config.log_path),
                resources=config.linux.resources.SerializeToString(),
                scope_prefix=SCOPE_PREFIX,
                max_writable_bytes=limits.max_writable_bytes,
                log_bytes_per_second=limits.log_bytes_per_second,
                checkpoint_path=checkpoint_path,
            )
            container = self.load_container(record, pod)
            rollback.pop_all()
        return container

    def _lease_image(self, image: cri.ImageSpec, pod: Pod, rollback: ExitStack) -> ImageLease:
        lease = self._images.acquire_lease(
            image.image, pod.record.handler, user_specified_name=image.user_specified_image
        )
        rollback.callback(self._images.release_lease, lease)
        return lease

    def _lease_volume_images(
        self, config: cri.ContainerConfig, pod: Pod, rollback: ExitStack
    ) -> dict[str, ImageLease]:
        images = {mount.container_path: mount.image for mount in config.mounts if mount.image.image}
        with overlay.wrap_volume_errors():
            return {path: self._lease_image(image, pod, rollback) for path, image in images.items()}

    async def _set_up_container(self, container: Container) -> None:
        record = container.record
        self._cgroup_warmer.warm_for_start()
        async with container.lock:
            container.pod.require_ready()
            with record_span("record the container"):
                await self._records.put_record(container.id, record)
            if record.checkpoint_path:
                await restore.extract_checkpoint(container)
            with record_span("mount the root and write the spec"):
                spec = await self._create_bundle(container)
            if record.checkpoint_path:
                await thread_pool.run_in_dedicated_thread(restore.restore_volumes, container)
            await self._hooks.wait_for_notifications(container.pod)
            async with container.resources_lock:
                await self._finish_creation(container, spec)
            await self._hooks.notify_hooks(
                container.pod, lambda hooks: hooks.on_container_created(container)
            )

    async def _finish_creation(self, container: Container, spec: bundle.BundleSpec) -> None:
        """Let the hooks adjust `spec`, then store and publish `container`."""
        record = container.record
        container.pod.require_ready()  # StopPodSandbox does not wait for a creation.
        await self._hooks.run_checks(lambda hooks: hooks.before_container_create(container, spec))
        container.pod.require_ready()
        record.process_spec = spec.result.process
        record.stop_signal = spec.result.stop_signal
        record.user = spec.result.user.SerializeToString()
        record.resources = spec.result.resources.SerializeToString()
        with record_span("record the container"):
            await self._records.put_record(container.id, replace(record, is_complete=True))
        container.apply_event(LifecycleEvent.CREATION_FINISHED)
        self._containers.publish_entry(container)

    async def _start_task(self, container: Container) -> None:
        """One `run` is faster than `create` and `start`, so split it only if a hook needs that."""
        backend = container.backend
        options = _build_start_options(container)
        can_create = backend.capabilities.can_create_task and not options.restore_images_directory
        await self._hooks.wait_for_notifications(container.pod)
        if can_create and self._hooks.needs_created_task():
            async with container.resources_lock:
                await backend.create_task(container.task, options)
        try:
            await self._hooks.run_checks(lambda hooks: hooks.before_container_start(container))
        except CriError as error:
            await backend.abort_task(container.task, str(error))
            raise
        async with container.resources_lock:
            await backend.start_task(container.task, options)

    async def _delete_container(self, container: Container) -> None:
        await container.backend.delete_task(container.task)
        with record_span("remove the container's files"):
            await _unmount_container(container)
            await self._trash.remove_directory(container.bundle_directory)
        await self._task_monitor.unwatch_task(container.task)
        await self._records.delete_record(container.id)
        self._containers.remove_entry(container)
        del container.pod.containers[container.id]
        for lease in container.record.leases:
            self._images.release_lease(lease)
        container.apply_event(LifecycleEvent.REMOVAL_FINISHED)

    async def _create_bundle(self, container: Container) -> bundle.BundleSpec:
        record = container.record
        return await thread_pool.run_in_dedicated_thread(
            bundle.create_bundle,
            self._active_config,
            container,
            await self._active_config.build_pod_context(container.pod),
            await self._resolve_pid_namespace(container),
            await self._images.activate_lease(record.image_lease),
            {
                path: await self._images.activate_lease(lease)
                for path, lease in record.volume_leases.items()
            },
        )

    async def _resolve_pid_namespace(self, container: Container) -> Path | None:
        """Return the pinned PID namespace that `container` joins, if any."""
        pod = container.pod
        if container.pid_mode == cri.POD:
            return pod.pid_namespace_path if pod.pause_task else None
        if container.pid_mode != cri.TARGET:
            return None
        if not container.backend.capabilities.can_join_pid_namespace:
            raise pod.create_unsupported_error("PID namespace mode TARGET")
        target_id = container.config.linux.security_context.namespace_options.target_id
        target = self._containers.get_by_id(target_id)
        if target.pod is not pod:
            raise InvalidRequest(f"the target container {target.id} belongs to another pod")
        pin_path = container.target_pid_namespace_path
        with suppress(FileNotFoundError):
            await thread_pool.run_in_thread(
                namespaces.pin_namespace, f"/proc/{target.task.pid}/ns/pid", pin_path
            )
        if not (target.is_running and namespaces.is_pinned(pin_path)):
            raise InvalidState(f"the target container {target.id} is not running")
        return pin_path

    def _on_task_change(self, container: Container) -> None:
        """Apply a start or exit. After a restart, the keeper repeats those already stored."""
        has_exited = container.task.exit_status is not None
        event = LifecycleEvent.PROCESS_EXITED if has_exited else LifecycleEvent.PROCESS_STARTED
        # This callback runs in the keeper connection's context, which must keep its log fields.
        with bound_contextvars(pod=container.pod.id, container=container.id):
            if container.accepts_event(event):
                container.apply_event(event)
                self._hooks.notify_hooks_nowait(
                    container.pod,
                    lambda hooks: (
                        hooks.on_container_exited(container)
                        if has_exited
                        else hooks.on_container_started(container)
                    ),
                )
            self._unified_restorer.track_container(container)
            tasks.start_background_task(
                tasks.retry_with_backoff(lambda: self._persist_process_state(container))
            )

    async def _persist_process_state(self, container: Container) -> None:
        """Store the start or exit. After an exit, release everything but the writable layer."""
        async with container.lock:
            if container.lifecycle_state is LifecycleState.REMOVED:
                return
            if container.record.checkpoint_path:
                # CRIU's images are as large as the process's memory.
                await thread_pool.run_in_dedicated_thread(remove_tree, container.restore_directory)
            if not container.task.exit_status:
                await self._records.put_record(container.id, container.record)
            elif container.accepts_event(LifecycleEvent.CLEANUP_FINISHED):
                await container.backend.delete_task(container.task)
                await thread_pool.run_in_dedicated_thread(
                    overlay.unmount_bundle, container.bundle_directory
                )
                await self._records.put_record(container.id, container.record)
                await self._task_monitor.unwatch_task(container.task)
                container.apply_event(LifecycleEvent.CLEANUP_FINISHED)


def _require_not_removed(container: Container) -> None:
    if container.lifecycle_state is LifecycleState.REMOVED:
        raise NotFound(f"container {container.id} was removed")


def _require_updatable(container: Container) -> None:
    _require_not_removed(container)
    if container.state == cri.CONTAINER_EXITED:
        raise InvalidState(f"container {container.id} has exited")


def _build_start_options(container: Container) -> StartOptions:
    config = container.config
    is_restore = bool(container.record.checkpoint_path)
    return StartOptions(
        bundle_directory=container.bundle_directory,
        log_path=container.record.log_path,
        log_bytes_per_second=container.record.log_bytes_per_second,
        tty=config.tty,
        stdin=config.stdin,
        root_owner=sandbox_files.get_root_owner(container.pod.config),
        restore_images_directory=(
            container.restore_directory / CRIU_IMAGES_DIRECTORY if is_restore else None
        ),
    )


async def _update_task_resources(
    container: Container, change: ResourceChange
) -> cri.LinuxContainerResources:
    if not container.backend.capabilities.can_update_resources:
        raise container.pod.create_unsupported_error("resizing a running container")
    return await container.backend.update_resources(container.task, container.resources, change)


async def _update_spec_resources(
    container: Container,
    limits: cri.LinuxContainerResources,
    extended: spec_resources.ExtendedLimits,
) -> None:
    spec = await bundle.read_spec(container.bundle_directory)
    spec = spec_resources.update_spec_resources(container.pod.cgroups, spec, limits, extended)
    await thread_pool.run_in_dedicated_thread(bundle.rewrite_spec, container, spec)


def _may_have_orphan_processes(container: Container) -> bool:
    """Only in its own PID namespace does the main process's exit kill its children."""
    return container.task.needs_deletion and container.pid_mode != cri.CONTAINER


async def _unmount_container(container: Container) -> None:
    if container.pid_mode == cri.TARGET:
        await thread_pool.run_in_dedicated_thread(
            namespaces.unpin_namespace, container.target_pid_namespace_path
        )
    if container.lifecycle_state is not LifecycleState.CLEANED_UP:
        await thread_pool.run_in_dedicated_thread(
            overlay.unmount_bundle, container.bundle_directory
        )
