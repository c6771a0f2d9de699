"""The daemon's composition root: it creates the components, and starts and stops them."""

import asyncio
import os
import signal
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import grpc
import structlog
from google.protobuf.message import Message

from cri_shim import __version__, layout
from cri_shim.admission.controller import AdmissionController
from cri_shim.api import admin_pb2
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit import redaction
from cri_shim.audit.log import AuditLog
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.warmup import CgroupMigrationWarmer
from cri_shim.config.settings import Config
from cri_shim.daemon import configuration, containerd_socket, instance_lock, log_output, memory
from cri_shim.daemon.container_logging import ContainerLogging
from cri_shim.daemon.nri_socket import listen_for_plugins
from cri_shim.daemon.oom_logging import OomKillLogging
from cri_shim.daemon.reloader import ConfigReloader
from cri_shim.daemon.sd_notify import SystemdNotifier
from cri_shim.daemon.upgrade import wait_for_upgrade
from cri_shim.errors import CriError, StartupError
from cri_shim.images.manager import ImageManager
from cri_shim.images.puller import ContainerControl
from cri_shim.network.provider import create_network_provider
from cri_shim.nri.service import NriService
from cri_shim.oci.daemon_limits import DaemonLimits
from cri_shim.pods import pod_limits
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.pods.checkpoint_firewall import LoopbackUnlockHooks
from cri_shim.pods.container_lifecycle import ContainerLifecycle
from cri_shim.pods.events import EventPublisher
from cri_shim.pods.exec_attach import PodStreamingBackend
from cri_shim.pods.hooks import HookDispatcher
from cri_shim.pods.pod_lifecycle import PodLifecycle
from cri_shim.pods.recovery import StateRecovery
from cri_shim.pods.state import RuntimeState
from cri_shim.pods.trash import Trash
from cri_shim.runtime.backend_registry import BackendRegistry
from cri_shim.runtime.handlers import HandlerRegistry
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.runtime.task_monitor import TaskMonitor
from cri_shim.security_profiles.manager import ProfileManager
from cri_shim.security_profiles.profile_store import ProfileStore
from cri_shim.server import rpc
from cri_shim.server.admin import AdminService
from cri_shim.server.admin_disk_usage import DiskUsageService
from cri_shim.server.admin_exec import ExecService
from cri_shim.server.admin_verify import VerifyService
from cri_shim.server.audit_hooks import AuditHooks
from cri_shim.server.containerd.handler import ContainerdApiHandler
from cri_shim.server.containers import ContainerService
from cri_shim.server.health import HealthAndReflectionHandler
from cri_shim.server.images import ImageService
from cri_shim.server.lazy_service import LazyServiceHandler
from cri_shim.server.pod_checkpoints import PodCheckpointService
from cri_shim.server.pod_cidr import PodCidrService
from cri_shim.server.pods import PodService
from cri_shim.server.request_admission import RequestAdmission
from cri_shim.server.runtime_info import RuntimeInfoService
from cri_shim.server.security_profiles import SecurityProfileService
from cri_shim.server.stats import StatsService
from cri_shim.server.streams import StreamService
from cri_shim.stats.collector import StatsCollector
from cri_shim.store import Store
from cri_shim.streaming.server import StreamingServer
from cri_shim.util import tasks
lazy from cri_shim.daemon import metrics
lazy from cri_shim.daemon.tracing import TracingInterceptor
lazy from cri_shim.pods.layer_readers import stop_layer_readers
lazy from cri_shim.server.export import ExportService

log = structlog.get_logger()

MAX_MESSAGE_BYTES = 16 << 20
_EXPORT_SERVICE = "cri_shim.export.v1.Export"
_TASK_SHUTDOWN_TIMEOUT_SECONDS = 3
_RPC_SHUTDOWN_TIMEOUT_SECONDS = 1


async def run_daemon(flags: Mapping[str, Any]) -> bool:
    """Serve with the command line's `flags` until SIGTERM or SIGINT. Containers keep running.

    Return True if it stopped instead because a new release has replaced its files.
    """
    loop = asyncio.get_running_loop()
    stop_requested = asyncio.Event()
    reload_requested = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop_requested.set)
    # Installed before the config file is read, so that no edit is missed.
    loop.add_signal_handler(signal.SIGHUP, reload_requested.set)
    config = configuration.load_daemon_config(flags)
    notifier = SystemdNotifier()
    log_output.configure_logging(config.log_level)
    async with AsyncExitStack() as stack:
        instance_lock.acquire_locks(config, stack.enter_context(ExitStack()))
        daemon = await Daemon.create(config, flags, stack)
        await daemon.start(stack)
        log.info("serving", socket=str(config.socket), version=__version__)
        notifier.send_state("READY=1", "STATUS=Serving")
        notifier.start_watchdog_pings()
        reload_task = tasks.start_monitored_task(
            daemon.reloader.handle_reload_requests(reload_requested, notifier)
        )
        stack.callback(reload_task.cancel)
        waiters = map(tasks.start_monitored_task, (stop_requested.wait(), wait_for_upgrade()))
        await asyncio.wait(waiters, return_when=asyncio.FIRST_COMPLETED)
        notifier.send_state("STOPPING=1" if stop_requested.is_set() else "STATUS=Restarting")
        log.info("stopping; containers keep running")
    return not stop_requested.is_set()


class Daemon:
    """Owns the components, and passes each its dependencies as constructor arguments."""

    def __init__(
        self,
        active_config: ActiveConfig,
        store: Store,
        images: ImageManager,
        profiles: ProfileManager,
        flags: Mapping[str, Any],
    ) -> None:
        config = active_config.config
        cgroups = active_config.cgroups
        cgroup_warmer = CgroupMigrationWarmer(cgroups)
        self._active_config = active_config
        self._images = images
        self._profiles = profiles
        self._flags = flags
        self._state = RuntimeState(store, Trash(config.root))
        self._network = create_network_provider(config, store)
        self._keeper = KeeperClient(config.state / layout.KEEPER_DIRECTORY, cgroups)
        self._task_monitor = TaskMonitor(self._keeper)
        self._backends = BackendRegistry(config, cgroups, self._keeper, self._task_monitor)
        self._events = EventPublisher()
        self._audit_log = AuditLog(config)
        self._hooks = HookDispatcher()
        container_logging = ContainerLogging(self._state)
        log_output.field_providers.append(container_logging.add_names)
        self._oom_kill_logging = OomKillLogging(self._state)
        self._hooks.register_hooks(self._oom_kill_logging)
        self._hooks.register_hooks(container_logging)
        self._hooks.register_hooks(self._events)
        self._hooks.register_hooks(AuditHooks(self._audit_log))
        self._hooks.register_hooks(LoopbackUnlockHooks())
        self._create_lifecycles(cgroup_warmer)
        images.puller.containers = ContainerControl(
            self._keeper,
            lambda key: stop_layer_readers(self._state, self._container_lifecycle, key),
        )
        self._admission = AdmissionController(config, self._audit_log, images.get_image_names)
        self._nri = NriService(
            active_config,
            self._container_lifecycle.apply_resource_change,
            self._admission.admit_adjusted_container,
        )
        self._stats_collector = StatsCollector(self._state, cgroups, config.stats)
        self._streaming_backend = PodStreamingBackend(self._state, self._keeper, cgroup_warmer)
        self._streaming_server = StreamingServer(config, self._streaming_backend, self._audit_log)
        self.reloader = ConfigReloader(active_config, flags, self._reconfigure)

    @classmethod
    async def create(cls, config: Config, flags: Mapping[str, Any], stack: AsyncExitStack) -> Self:
        """Check the host, probe the runtimes of `config`, and open the stores on `stack`."""
        DaemonLimits.detect().require_capabilities()
        handlers = HandlerRegistry(config, config.state)
        await handlers.load_handlers()
        await pod_limits.check_node_support(config)
        store = Store(config.root)
        stack.callback(store.close)
        images = await ImageManager.open(config, store)
        profiles = ProfileManager(await ProfileStore.open(store), images.puller)
        cgroups = CgroupManager.detect(config.cgroup_driver)
        active_config = ActiveConfig(config, cgroups, handlers, profiles.read_profile)
        return cls(active_config, store, images, profiles, flags)

    async def start(self, stack: AsyncExitStack) -> None:
        """Recover the state and start serving. Closing `stack` stops the components."""
        config = self._active_config.config
        stack.push_async_callback(self._keeper.close)
        server, agent_server = self._create_grpc_servers(_create_interceptors(config, stack))
        _bind_socket(server, config.socket)
        # kubelet's cAdvisor looks for this socket once, when kubelet finds the runtime ready.
        if warning := containerd_socket.create_socket(config, partial(_bind_socket, agent_server)):
            log.warning(warning)
        stack.callback(containerd_socket.remove_socket, config)
        rpc.secret_sources.append(self._list_container_secrets)
        if config.metrics.address:
            self._start_metrics_server(config.metrics.address)
        stack.push_async_callback(self._audit_log.close)
        stack.push_async_callback(tasks.wait_for_tasks, _TASK_SHUTDOWN_TIMEOUT_SECONDS)
        stack.push_async_callback(self._network.close)
        stack.push_async_callback(self._images.close)
        stack.push_async_callback(self._oom_kill_logging.close)
        stack.push_async_callback(self._stats_collector.disk_usage_cache.close)
        await self._streaming_server.start()
        stack.push_async_callback(self._streaming_server.close)
        if config.nri.enabled:
            self._hooks.register_hooks(self._nri, is_remote=True)
        await self._recover_state()
        if config.nri.enabled:
            await self._start_nri(stack)
        await agent_server.start()
        await server.start()
        stack.push_async_callback(_stop_servers, server, agent_server)
        # Before gRPC unlinks the private name, which shows whose socket it is.
        stack.callback(containerd_socket.remove_socket, config)
        memory.configure_allocator()

    def _create_lifecycles(self, cgroup_warmer: CgroupMigrationWarmer) -> None:
        self._container_lifecycle = ContainerLifecycle(
            self._state,
            self._active_config,
            images=self._images,
            keeper=self._keeper,
            task_monitor=self._task_monitor,
            cgroup_warmer=cgroup_warmer,
            hooks=self._hooks,
        )
        self._pod_lifecycle = PodLifecycle(
            self._state,
            self._active_config,
            container_lifecycle=self._container_lifecycle,
            backends=self._backends,
            network=self._network,
            keeper=self._keeper,
            task_monitor=self._task_monitor,
            cgroup_warmer=cgroup_warmer,
            hooks=self._hooks,
        )

    async def _recover_state(self) -> None:
        await StateRecovery(
            config=self._active_config.config,
            state=self._state,
            pod_lifecycle=self._pod_lifecycle,
            container_lifecycle=self._container_lifecycle,
            images=self._images,
            network=self._network,
            keeper=self._keeper,
            task_monitor=self._task_monitor,
            hooks=self._hooks,
        ).recover_state()

    async def _start_nri(self, stack: AsyncExitStack) -> None:
        path = self._active_config.config.nri.socket
        listener = None
        try:
            listener = stack.enter_context(listen_for_plugins(path))
        except OSError as error:
            self._nri.socket_error = f"NRI plugins cannot connect at {path}: {error}"
            log.warning(self._nri.socket_error)
        stack.push_async_callback(self._nri.close)
        await self._nri.start(listener)

    def _start_metrics_server(self, address: str) -> None:
        metrics.start_metrics_server(
            address,
            self._state,
            self._keeper,
            self._network,
            self._images,
            self._hooks,
            self._nri,
            lambda: self.reloader.is_last_reload_successful,
        )

    def _list_container_secrets(self, request: Message | None) -> Iterable[str]:
        """An OCI runtime's error may quote the config of the container that `request` names."""
        with suppress(CriError):
            container = self._state.containers.get_by_id(getattr(request, "container_id", ""))
            return redaction.list_secrets(container.config)
        return ()

    def _reconfigure(self, config: Config) -> None:
        for component in (self._images, self._admission, self._audit_log, self._backends):
            component.reconfigure(config)
        self._stats_collector.disk_usage_cache.settings = config.stats

    def _create_grpc_servers(self, interceptors: list[Any]) -> list[grpc.aio.Server]:
        """Return the main server, and one without the admin API for containerd's socket path."""
        cri_services = cri.DESCRIPTOR.services_by_name
        services: dict[Any, list[object]] = {
            cri_services["RuntimeService"]: self._create_runtime_services(),
            cri_services["ImageService"]: [
                ImageService(self._images, self._state, self._stats_collector.disk_usage_cache),
                SecurityProfileService(self._profiles),
            ],
            admin_pb2.DESCRIPTOR.services_by_name["Admin"]: [
                AdminService(self._images),
                DiskUsageService(self._state, self._images),
                ExecService(self._state, self._streaming_backend, self._admission, self._audit_log),
                VerifyService(self._state, self._images, self._admission),
            ],
        }
        admit_request = RequestAdmission(self._state, self._admission).admit_request
        handlers = {
            service.full_name: rpc.create_service_handler(
                service, *objects, admit_request=admit_request
            )
            for service, objects in services.items()
        }
        cri_handlers = {
            service.full_name: handlers[service.full_name] for service in cri_services.values()
        }
        export = LazyServiceHandler(
            _EXPORT_SERVICE, lambda: ExportService(self._images), admit_request
        )
        containerd = ContainerdApiHandler(
            self._state,
            self._pod_lifecycle,
            self._images,
            self._hooks,
            self._audit_log,
            admit_request,
        )
        shared = [containerd] if self._active_config.config.stats.cadvisor else []
        return [
            self._create_grpc_server(handlers, [*shared, export], interceptors),
            self._create_grpc_server(cri_handlers, [*shared], interceptors),
        ]

    def _create_grpc_server(
        self,
        handlers_by_service: dict[str, grpc.GenericRpcHandler],
        lazy_handlers: list[grpc.GenericRpcHandler],
        interceptors: list[Any],
    ) -> grpc.aio.Server:
        health = HealthAndReflectionHandler([*handlers_by_service], lambda: self._keeper.is_healthy)
        handlers = [*handlers_by_service.values(), *lazy_handlers, health]
        options = [
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.enable_channelz", 0),
        ]
        return grpc.aio.server(handlers=handlers, interceptors=interceptors, options=options)

    def _create_runtime_services(self) -> list[object]:
        state = self._state
        images_directory = self._images.images_directory
        return [
            RuntimeInfoService(
                self._active_config, self._keeper, self._network, self._nri, self._flags
            ),
            PodCidrService(state, self._pod_lifecycle, self._network),
            PodService(state, self._pod_lifecycle, self._events),
            ContainerService(
                state,
                self._container_lifecycle,
                self._events,
                self._audit_log,
                self._images.layer_store,
            ),
            PodCheckpointService(
                state,
                self._active_config,
                pod_lifecycle=self._pod_lifecycle,
                container_lifecycle=self._container_lifecycle,
                admission=self._admission,
                audit_log=self._audit_log,
            ),
            StatsService(state, self._active_config, self._stats_collector, images_directory),
            StreamService(state, self._streaming_backend, self._streaming_server, self._audit_log),
        ]


def _create_interceptors(config: Config, stack: AsyncExitStack) -> list[Any]:
    if not config.tracing.endpoint:
        return []
    try:
        interceptor = TracingInterceptor(config.tracing)  # This triggers the lazy import.
    except ImportError as error:
        raise StartupError(
            f"`tracing.endpoint` is set, but: {error}. Install cri-shim with its extra, [tracing]"
        ) from error
    stack.push_async_callback(interceptor.flush_spans)
    return [interceptor]


async def _stop_servers(*servers: grpc.aio.Server) -> None:
    await asyncio.gather(*(server.stop(_RPC_SHUTDOWN_TIMEOUT_SECONDS) for server in servers))


def _bind_socket(server: grpc.aio.Server, path: Path) -> None:
    """Bind `path` with mode 0600. The umask is process-wide, so call this before other work."""
    previous_umask = os.umask(0o177)
    try:
        server.add_insecure_port(f"unix:{quote(str(path))}")
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {path}: {error}") from error
    finally:
        os.umask(previous_umask)
