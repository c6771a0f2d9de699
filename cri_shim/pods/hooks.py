"""Hooks by which other parts of the daemon observe, veto and adjust lifecycle transitions."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.oci.spec_resources import ResourceChange
from cri_shim.pods.bundle import BundleSpec
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod

log = structlog.get_logger()

type Notification = Callable[[LifecycleHooks], Awaitable[None]]


class LifecycleHooks:
    """Hooks around lifecycle transitions. A subclass overrides the methods that it needs.

    An `on_` method is a notification, whether an RPC, a rollback, recovery or a process exit caused
    the transition. A `before_` method vetoes its transition by raising `CriError`. The caller may
    hold the pod's or container's lock, so a hook must not acquire either.
    """

    def needs_created_task(self) -> bool:
        """Return whether `before_container_start` needs the container's PID and cgroup."""
        return False

    async def before_pod_start(self, pod: Pod) -> None:
        """Check `pod`, whose namespaces and addresses exist, before clients can see it."""

    async def before_pod_update(
        self, pod: Pod, request: cri.UpdatePodSandboxResourcesRequest
    ) -> None:
        """Check `request` before it is applied to `pod`."""

    async def before_container_create(self, container: Container, spec: BundleSpec) -> None:
        """Check or adjust `spec`, which is complete, before clients can see `container`."""

    async def before_container_start(self, container: Container) -> None:
        """Check `container` before its command runs. After a veto it is exited."""

    async def before_container_update(self, container: Container, change: ResourceChange) -> None:
        """Check or adjust `change` before it is applied to `container`."""

    async def on_state_recovered(
        self, pods: Collection[Pod], containers: Collection[Container]
    ) -> None:
        """Handle the `pods` and `containers` that start-up found, before any RPC is served."""

    async def on_pod_started(self, pod: Pod) -> None:
        """Handle `pod` becoming ready."""

    async def on_pod_updated(self, pod: Pod) -> None:
        """Handle a change of the resources of `pod`."""

    async def on_pod_stopping(self, pod: Pod) -> None:
        """Handle a stop or rollback of `pod`. Its containers have exited; its network exists."""

    async def on_pod_stopped(self, pod: Pod) -> None:
        """Handle `pod` becoming not ready. A stop after its pause process exited repeats this."""

    async def on_pod_removed(self, pod: Pod) -> None:
        """Handle the removal of `pod`. After a rollback, `pod.is_complete` is false."""

    async def on_container_created(self, container: Container) -> None:
        """Handle the creation of `container`."""

    async def on_container_started(self, container: Container) -> None:
        """Handle the start of the main process of `container`."""

    async def on_container_updated(self, container: Container) -> None:
        """Handle a change of the resources of `container`."""

    async def on_container_exited(self, container: Container) -> None:
        """Handle the exit or failed start of `container`. Its record has the exit status."""

    async def on_container_removing(self, container: Container) -> None:
        """Handle a removal or rollback of `container`. It has no process; its bundle exists."""

    async def on_container_removed(self, container: Container) -> None:
        """Handle the removal of `container`. After a rollback, `container.is_complete` is false."""


class HookDispatcher:
    """Delivers each notification to all registered hooks, in order within a pod."""

    def __init__(self) -> None:
        self._hooks: list[LifecycleHooks] = []
        self._local_count = 0
        self._pending_tasks: set[asyncio.Task[None]] = set()

    def register_hooks(self, hooks: LifecycleHooks, *, is_remote: bool = False) -> None:
        """Add `hooks`, to be called in order of registration.

        With `is_remote`, they wait for other programs, and so are called after all others.
        """
        index = len(self._hooks) if is_remote else self._local_count
        # A new list, because a notification may be iterating over this one.
        self._hooks = [*self._hooks[:index], hooks, *self._hooks[index:]]
        self._local_count += not is_remote

    def needs_created_task(self) -> bool:
        """Return whether any hook needs the OCI `create` before `before_container_start`."""
        return any(hooks.needs_created_task() for hooks in self._hooks)

    async def wait_for_notifications(self, pod: Pod) -> None:
        """Wait until all earlier notifications for `pod` and its containers are delivered."""
        async with pod.hook_lock:
            pass

    async def run_checks(self, check: Notification) -> None:
        """Call `check`, which calls a `before_` method, on each hook until one raises."""
        for hooks in self._hooks:
            await check(hooks)

    async def notify_hooks(self, pod: Pod, notification: Notification) -> None:
        """Deliver `notification` after all earlier ones for `pod` and its containers."""
        async with pod.hook_lock:
            await self.broadcast_notification(notification)

    def notify_hooks_nowait(self, pod: Pod, notification: Notification) -> None:
        """Call `notify_hooks` from synchronous code.

        The task starts eagerly, so hooks that never suspend have run when this returns.
        """
        task = asyncio.Task(
            self.notify_hooks(pod, notification), loop=asyncio.get_running_loop(), eager_start=True
        )
        if not task.done():
            self._pending_tasks.add(task)
            task.add_done_callback(self._pending_tasks.discard)

    async def broadcast_notification(self, notification: Notification) -> None:
        """Call `notification` on each hook. Log exceptions: the transition cannot be undone."""
        for hooks in self._hooks:
            try:
                await notification(hooks)
            except Exception:
                log.exception("a lifecycle hook failed", hook=type(hooks).__name__)
