"""The order and error handling of lifecycle notifications."""

import asyncio
from types import SimpleNamespace

from cri_shim.pods.hooks import HookDispatcher, LifecycleHooks


class RecordingHooks(LifecycleHooks):
    def __init__(self):
        self.calls = []
        self.is_unblocked = asyncio.Event()
        self.is_unblocked.set()

    async def on_pod_stopped(self, pod):
        await self.is_unblocked.wait()
        self.calls.append(("stopped", pod.id))

    async def on_pod_removed(self, pod):
        self.calls.append(("removed", pod.id))


class FailingHooks(LifecycleHooks):
    async def on_pod_removed(self, pod):
        raise OSError("injected failure")


def create_pod(pod_id):
    return SimpleNamespace(id=pod_id, hook_lock=asyncio.Lock())


def create_dispatcher(*all_hooks):
    dispatcher = HookDispatcher()
    for hooks in all_hooks:
        dispatcher.register_hooks(hooks)
    return dispatcher


async def test_hooks_that_never_suspend_run_synchronously():
    recorder = RecordingHooks()
    pod = create_pod("a")
    create_dispatcher(recorder).notify_hooks_nowait(pod, lambda hooks: hooks.on_pod_stopped(pod))
    assert recorder.calls == [("stopped", "a")]


async def test_blocked_hook_delays_only_later_notifications_of_its_pod():
    recorder = RecordingHooks()
    recorder.is_unblocked.clear()
    dispatcher = create_dispatcher(recorder)
    pod = create_pod("a")
    other_pod = create_pod("b")
    dispatcher.notify_hooks_nowait(pod, lambda hooks: hooks.on_pod_stopped(pod))
    removal = asyncio.create_task(
        dispatcher.notify_hooks(pod, lambda hooks: hooks.on_pod_removed(pod))
    )
    await asyncio.sleep(0)
    await dispatcher.notify_hooks(other_pod, lambda hooks: hooks.on_pod_removed(other_pod))
    recorder.is_unblocked.set()
    await removal
    assert recorder.calls == [("removed", "b"), ("stopped", "a"), ("removed", "a")]


async def test_failing_hook_affects_neither_the_caller_nor_later_hooks():
    recorder = RecordingHooks()
    pod = create_pod("a")
    dispatcher = create_dispatcher(FailingHooks(), recorder)
    await dispatcher.notify_hooks(pod, lambda hooks: hooks.on_pod_removed(pod))
    assert recorder.calls == [("removed", "a")]


async def test_remote_hooks_delay_no_hooks_that_are_registered_later():
    remote = RecordingHooks()
    remote.is_unblocked.clear()
    local = RecordingHooks()
    dispatcher = HookDispatcher()
    dispatcher.register_hooks(remote, is_remote=True)
    dispatcher.register_hooks(local)
    pod = create_pod("a")
    dispatcher.notify_hooks_nowait(pod, lambda hooks: hooks.on_pod_stopped(pod))
    assert (local.calls, remote.calls) == ([("stopped", "a")], [])
    remote.is_unblocked.set()
    await dispatcher.wait_for_notifications(pod)
    assert remote.calls == local.calls
