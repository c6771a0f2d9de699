"""Running, updating, stopping and removing pods."""

import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups import resources
from cri_shim.cgroups.hierarchy import SCOPE_PREFIX
from cri_shim.cgroups.warmup import CgroupMigrationWarmer
from cri_shim.errors import InvalidRequest, StoreFailed
from cri_shim.linux import mounts, namespaces
from cri_shim.linux.boot_id import read_boot_id
from cri_shim.linux.filesystem import remove_tree
from cri_shim.network.provider import NetworkProvider
from cri_shim.oci import selinux
from cri_shim.oci.namespaces import get_id_mappings
from cri_shim.pods import pause_container, pod_limits, sandbox_files, sandbox_namespaces
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.pods.container_lifecycle import ContainerLifecycle
from cri_shim.pods.hooks import HookDispatcher
from cri_shim.pods.pod import Pod, get_pod_name_key
from cri_shim.pods.records import PodRecord
from cri_shim.pods.state import RuntimeState
from cri_shim.runtime.backend import Task
from cri_shim.runtime.backend_registry import BackendRegistry
from cri_shim.runtime.handlers import RuntimeHandler
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.runtime.task_monitor import TaskMonitor
from cri_shim.snapshots import overlay
from cri_shim.util import tasks, thread_pool
from cri_shim.util.spans import record_span

_HOST_INIT_PID = 1

type PodSetUp = Callable[[Pod], Awaitable[None]]


class PodLifecycle:
    """Sets up and tears down pod sandboxes: namespaces, network, files and pause container."""

    def __init__(
        self,
        state: RuntimeState,
        active_config: ActiveConfig,
        *,
        container_lifecycle: ContainerLifecycle,
        backends: BackendRegistry,
        network: NetworkProvider,
        keeper: KeeperClient,
        task_monitor: TaskMonitor,
        cgroup_warmer: CgroupMigrationWarmer,
        hooks: HookDispatcher,
    ) -> None:
        self._pods = state.pods
        self._records = state.pod_records
        self._trash = state.trash
        self._active_config = active_config
        self._container_lifecycle = container_lifecycle
        self._backends = backends
        self._network = network
        self._keeper = keeper
        self._task_monitor = task_monitor
        self._cgroup_warmer = cgroup_warmer
        self._hooks = hooks
        self._boot_id = read_boot_id()

    async def run_pod(
        self,
        config: cri.PodSandboxConfig,
        handler_name: str,
        wrap_set_up: Callable[[PodSetUp], PodSetUp] = lambda set_up: set_up,
    ) -> Pod:
        """Create the pod `config` on `handler_name`, or join a pending creation of that name.

        `wrap_set_up` can add steps to the creation. If one fails, the pod is rolled back.
        """
        for field in ("name", "namespace", "uid"):
            if not getattr(config.metadata, field):
                raise InvalidRequest(f"config.metadata.{field} is empty")
        handler = await self._active_config.handlers.get_handler(handler_name)
        spec_builder = self._active_config.spec_builder
        spec_builder.validate_pod(config, handler.features)
        await spec_builder.check_pod_profiles(config, handler.features)
        sandbox_files.validate_hostname_and_dns(config)
        sandbox_namespaces.validate_pod_network(config)
        await pod_limits.validate_annotations(self._active_config.config, config.annotations)
        return await self._pods.create_entry(
            get_pod_name_key(config.metadata),
            lambda: self._allocate_pod(config, handler_name, handler),
            wrap_set_up(self._set_up_pod),
            self.remove_pod,
        )

    def load_pod(self, record: PodRecord) -> Pod:
        """Return the pod for a stored `record`, and watch its pause task."""
        backend = self._backends.get_backend(
            record.runtime_path,
            record.runtime_arguments,
            is_systemd_cgroup=record.is_systemd_cgroup,
            is_vm_isolated=record.is_vm_isolated,
        )
        pod = Pod(record, self._active_config.config, backend)
        self._watch_pause_task(pod)
        return pod

    async def update_resources(
        self, pod: Pod, request: cri.UpdatePodSandboxResourcesRequest
    ) -> None:
        """Validate and store the values in `request`. kubelet itself updates the pod's cgroup."""
        for requested in (request.overhead, request.resources):
            resources.validate_resources(requested, pod.cgroups)
        async with pod.lock:
            pod.require_ready()
            await self._hooks.run_checks(lambda hooks: hooks.before_pod_update(pod, request))
            config = pod.config
            for field in ("overhead", "resources"):
                if request.HasField(field):
                    getattr(config.linux, field).CopyFrom(getattr(request, field))
            serialized_config = config.SerializeToString()
            await self._records.put_record(pod.id, replace(pod.record, config=serialized_config))
            pod.record.config = serialized_config
            await self._hooks.notify_hooks(pod, lambda hooks: hooks.on_pod_updated(pod))

    async def get_netns_task_id(self, pod: Pod) -> int:
        """Return the ID of a thread that stays in the network namespace of `pod` until it stops."""
        async with pod.lock:
            pod.require_ready()
            if pod.pause_task:
                return pod.pause_task.pid
            if pod.netns_path:
                return await self._keeper.start_netns_thread(pod.id, pod.netns_path)
            return _HOST_INIT_PID

    async def mark_not_ready(self, pod: Pod) -> None:
        """Report `pod` as not ready, without stopping its containers.

        kubelet then stops the containers gracefully, and creates a new sandbox.
        """
        async with pod.lock:
            if pod.record.phase != "ready":
                return
            pod.mark_stopped()
            await self._hooks.notify_hooks(pod, lambda hooks: hooks.on_pod_stopped(pod))
            await self._records.put_record(pod.id, pod.record)

    async def stop_pod(self, pod: Pod) -> None:
        """Kill the containers of `pod`, and release its network and namespaces."""
        async with pod.lock:
            await self._stop_locked_pod(pod)

    async def remove_pod(self, pod: Pod) -> None:
        """Stop `pod`, and remove it with its containers. Rollback uses this too."""
        pod.bind_log_context()
        async with pod.lock:
            if pod.id not in self._pods.entries:
                return
            await self._stop_locked_pod(pod)
            await tasks.gather_all(
                map(self._container_lifecycle.remove_container, list(pod.containers.values()))
            )
            if pod.pause_task:
                await pod.backend.delete_task(pod.pause_task)
                await self._task_monitor.unwatch_task(pod.pause_task)
            with record_span("remove the pod's files"):
                await self._trash.remove_directory(pod.sandbox_directory)
            await self._records.delete_record(pod.id)
            self._pods.remove_entry(pod)
            await self._hooks.notify_hooks(pod, lambda hooks: hooks.on_pod_removed(pod))

    def _allocate_pod(
        self, config: cri.PodSandboxConfig, handler_name: str, handler: RuntimeHandler
    ) -> Pod:
        """Create the object and validate its sysctls, with no effect on the host."""
        daemon_config = self._active_config.config
        is_systemd_cgroup = self._active_config.cgroups.is_systemd
        backend = self._backends.get_backend(
            handler.runtime_path,
            handler.settings.arguments,
            is_systemd_cgroup=is_systemd_cgroup,
            is_vm_isolated=handler.features.is_vm_isolated,
        )
        has_pause = (
            config.linux.security_context.namespace_options.pid == cri.POD
            or backend.capabilities.requires_pause_container
            or daemon_config.pods.always_pause
        )
        used_levels = [pod.record.selinux_level for pod in self._pods.entries.values()]
        record = PodRecord(
            id=os.urandom(32).hex(),
            config=config.SerializeToString(),
            created_at=time.time_ns(),
            boot_id=self._boot_id,
            handler=handler_name,
            runtime_path=handler.runtime_path,
            runtime_arguments=handler.settings.arguments,
            privileged_without_host_devices=handler.settings.privileged_without_host_devices,
            is_systemd_cgroup=is_systemd_cgroup,
            scope_prefix=SCOPE_PREFIX,
            is_vm_isolated=handler.features.is_vm_isolated,
            has_pause=has_pause,
            selinux_level=selinux.allocate_level(config, used_levels),
        )
        pod = Pod(record, daemon_config, backend)
        sandbox_namespaces.resolve_sysctls(config.linux.sysctls, pod.namespace_types)
        if config.linux.sysctls and not backend.capabilities.can_set_sysctls:
            raise pod.create_unsupported_error("sysctls")
        self._watch_pause_task(pod)
        return pod

    async def _set_up_pod(self, pod: Pod) -> None:
        config = pod.config
        record = pod.record
        self._cgroup_warmer.warm_for_start()
        with record_span("record the pod"):
            await self._records.put_record(pod.id, record)
        if id_mappings := get_id_mappings(config):
            with record_span("create the user namespace"):
                await thread_pool.run_in_dedicated_thread(
                    _create_user_namespace, pod, config, *id_mappings
                )
        if (netns_path := pod.netns_path) and not pod.is_network_isolated:
            with record_span("attach the network"):
                attachment = await self._network.attach_pod(pod.id, config, netns_path)
            record.addresses, record.network_result = attachment
        with record_span("create namespaces and files"):
            await thread_pool.run_in_dedicated_thread(_set_up_sandbox, pod, config)
        if pod.pause_task:
            await self._start_pause_container(pod, pod.pause_task)
        await self._hooks.run_checks(lambda hooks: hooks.before_pod_start(pod))
        with record_span("record the pod"):
            await self._records.put_record(pod.id, replace(record, phase="ready"))
        record.phase = "ready"
        pod.update_cached_responses()
        self._pods.publish_entry(pod)
        await self._hooks.notify_hooks(pod, lambda hooks: hooks.on_pod_started(pod))

    async def _start_pause_container(self, pod: Pod, task: Task) -> None:
        context = await self._active_config.build_pod_context(pod)
        await thread_pool.run_in_dedicated_thread(
            pause_container.write_pause_bundle, pod, context, self._active_config.spec_builder
        )
        await pod.backend.start_pause_task(
            task, pod.sandbox_directory, context.features, has_netns=bool(pod.netns_path)
        )
        # Containers join the pin, because the kernel can reuse a PID.
        await thread_pool.run_in_thread(
            namespaces.pin_namespace, f"/proc/{task.pid}/ns/pid", pod.pid_namespace_path
        )

    def _watch_pause_task(self, pod: Pod) -> None:
        """Report `pod` as not ready when its pause process exits."""

        def on_change() -> None:
            if pod.state == cri.SANDBOX_READY and not pod.is_ready:
                pod.update_cached_responses()
                self._hooks.notify_hooks_nowait(pod, lambda hooks: hooks.on_pod_stopped(pod))

        if pod.pause_task:
            self._task_monitor.watch_task(pod.pause_task, on_change)

    async def _stop_locked_pod(self, pod: Pod) -> None:
        """Each step is idempotent, so this also reverts a failed or interrupted set-up."""
        if pod.is_torn_down:
            return
        was_ready = pod.record.phase == "ready"
        if was_ready:
            pod.mark_stopped()
            with suppress(StoreFailed):  # A full disk must not prevent the stop.
                await self._records.put_record(pod.id, pod.record)
        await tasks.gather_all(
            map(self._container_lifecycle.kill_container, list(pod.containers.values()))
        )
        await self._hooks.notify_hooks(pod, lambda hooks: hooks.on_pod_stopping(pod))
        if pod.pause_task:
            await pod.backend.kill_task(pod.pause_task)
            await pod.backend.delete_task(pod.pause_task)
        if pod.netns_path:
            await self._keeper.stop_netns_thread(pod.id)
            with record_span("detach the network"):
                await self._network.detach_pod(pod.id)
        with record_span("release namespaces"):
            await thread_pool.run_in_dedicated_thread(_tear_down_sandbox, pod)
        pod.is_torn_down = True
        if was_ready:
            await self._hooks.notify_hooks(pod, lambda hooks: hooks.on_pod_stopped(pod))


def _create_user_namespace(
    pod: Pod, config: cri.PodSandboxConfig, uid_mapping: cri.IDMapping, gid_mapping: cri.IDMapping
) -> None:
    sandbox_files.mount_state_directory(pod, config)
    sandbox_namespaces.create_with_user_namespace(pod.namespace_paths, uid_mapping, gid_mapping)


def _set_up_sandbox(pod: Pod, config: cri.PodSandboxConfig) -> None:
    if "user" not in pod.namespace_types:
        sandbox_files.mount_state_directory(pod, config)
    sandbox_files.create_sandbox_files(pod, config)
    if not pod.pause_task:
        pause_container.create_sandbox_cgroup(pod)
    sysctls = sandbox_namespaces.resolve_sysctls(config.linux.sysctls, pod.namespace_types)
    sandbox_namespaces.configure_namespaces(
        pod.namespace_paths,
        sandbox_files.get_hostname(config),
        sysctls,
        is_network_isolated=pod.is_network_isolated,
    )


def _tear_down_sandbox(pod: Pod) -> None:
    if netns_path := pod.netns_path:
        namespaces.unpin_namespace(netns_path)
    mounts.unmount(pod.state_directory)
    remove_tree(pod.state_directory)
    if pod.pause_task:
        overlay.unmount_bundle(pod.sandbox_directory)
    pause_container.remove_sandbox_cgroup(pod)
