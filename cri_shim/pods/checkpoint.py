"""Checkpointing a running container with CRIU, and the steps that a pod's checkpoint shares."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from cri_shim import layout
from cri_shim.errors import (
    DeadlineExceeded,
    InvalidRequest,
    InvalidState,
    RuntimeFailed,
    Unsupported,
)
from cri_shim.keeper import procfs
from cri_shim.linux.filesystem import remove_tree
from cri_shim.linux.process import find_executable
from cri_shim.pods import checkpoint_archive, checkpoint_firewall
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.util import tasks, thread_pool
from cri_shim.util.spans import record_span
lazy from cri_shim.pods.container_lifecycle import ContainerLifecycle

_DEFAULT_TIMEOUT_SECONDS = 3600
_DETACH_TIMEOUT_SECONDS = 60
_DETACH_POLL_SECONDS = 0.01


async def checkpoint_container(
    container: Container, location: str, timeout_seconds: int, lifecycle: ContainerLifecycle
) -> None:
    """Write a checkpoint archive of `container` to the absolute path `location`.

    The container continues to run. `limit_checkpoint` describes `timeout_seconds`, which
    includes the wait for `lifecycle` to complete its lazy layers.
    """
    archive_path = Path(location)
    if not archive_path.is_absolute() or "\0" in location or not archive_path.name:
        raise InvalidRequest(f"location {location!r} is not the absolute path of a file")
    require_checkpoint_support(container.pod)
    if timeout_seconds <= 0:
        timeout_seconds = _DEFAULT_TIMEOUT_SECONDS
    staging_directory = container.checkpoint_directory
    async with limit_checkpoint([container], timeout_seconds) as cleanup:
        await thread_pool.run_isolated(archive_path.parent, _validate_location, archive_path)
        await lifecycle.wait_for_layers([container])
        await prepare_containers(container.pod, [container], cleanup)
        await container.backend.pause_task(container.task)
        await dump_container(
            container, staging_directory, timeout_seconds, cleanup, allow_tcp=False
        )
        await container.backend.resume_task(container.task)
        with record_span("write the archive"):
            await checkpoint_archive.write_metadata(container, staging_directory, staging_directory)
            await checkpoint_archive.create_archive(staging_directory, archive_path)


def require_checkpoint_support(pod: Pod) -> None:
    """Raise Unsupported unless containers in `pod` can be checkpointed and restored."""
    if not pod.backend.capabilities.can_checkpoint:
        raise pod.create_unsupported_error("checkpoints")
    if "user" in pod.namespace_types:
        raise Unsupported(f"pod sandbox {pod.id} has a user namespace, which rules out checkpoints")


def require_criu() -> None:
    """Raise Unsupported unless CRIU is installed."""
    if not find_executable("criu"):
        raise Unsupported("a checkpoint needs CRIU: install the criu package")


def get_output_symlink(pod: Pod) -> Path:
    """Return the link to the output of a checkpoint of `pod`. It exists until that is complete."""
    return pod.sandbox_directory / layout.CHECKPOINT_OUTPUT_SYMLINK


@asynccontextmanager
async def limit_checkpoint(
    containers: Collection[Container], timeout_seconds: float
) -> AsyncIterator[AsyncExitStack]:
    """Yield the cleanup stack of a checkpoint of `containers`. No cancellation interrupts it.

    Raise DeadlineExceeded after `timeout_seconds`, and InvalidState if a stop or removal cancels
    the checkpoint through `Container.cancel_checkpoints`.
    """
    timeout = asyncio.timeout(timeout_seconds)
    cleanup = AsyncExitStack()
    try:
        async with timeout:
            for container in containers:
                container.checkpoint_timeouts.add(timeout)
            yield cleanup
    except TimeoutError:
        if any(timeout not in container.checkpoint_timeouts for container in containers):
            raise InvalidState("the checkpoint was cancelled to stop the container") from None
        raise DeadlineExceeded(f"the checkpoint timed out after {timeout_seconds:g} s") from None
    finally:
        for container in containers:
            container.checkpoint_timeouts.discard(timeout)
        await tasks.run_shielded(cleanup.aclose())


async def prepare_containers(
    pod: Pod, containers: Collection[Container], cleanup: AsyncExitStack
) -> None:
    """Do all that must precede a pause of the `containers` of `pod`, for any kind of checkpoint.

    Closing `cleanup` then thaws them and releases their locks.
    """
    require_criu()
    for container in sorted(containers, key=lambda container: container.id):
        await cleanup.enter_async_context(container.lock)
        container.require_running()
    await cleanup.enter_async_context(pod.criu_lock)
    for container in containers:
        await _recover_locked_container(container)  # Recovery may not have reached it yet.
    cleanup.push_async_callback(lambda: tasks.gather_all(map(_clean_up_container, containers)))
    for container in containers:
        # The directory also tells the next daemon to thaw the container.
        staging_directory = container.checkpoint_directory
        await thread_pool.run_isolated(staging_directory, staging_directory.mkdir, 0o700)


async def dump_container(
    container: Container,
    directory: Path,
    timeout_seconds: float,
    cleanup: AsyncExitStack,
    *,
    allow_tcp: bool,
) -> None:
    """Write the processes and the writable layer of the paused `container` into `directory`.

    If the dump is interrupted, closing `cleanup` ends CRIU. `timeout_seconds` is the checkpoint's.
    An established TCP connection fails the dump, unless `allow_tcp`.
    """
    images_directory = directory / checkpoint_archive.CRIU_IMAGES_DIRECTORY
    with record_span("dump the processes"):
        dump_task = tasks.create_tracked_task(
            container.backend.checkpoint_task(
                container.task,
                images_directory,
                container.checkpoint_directory,
                timeout_seconds + _DETACH_TIMEOUT_SECONDS,
                allow_tcp=allow_tcp,
            )
        )
        cleanup.push_async_callback(_end_dump, container, dump_task)
        await asyncio.wait([dump_task])  # Unlike `await`, it does not propagate a cancellation.
        dump_task.result()
        await checkpoint_archive.archive_writable_layer(container, directory)


async def recover_checkpoint(container: Container) -> None:
    """Thaw `container`, if an earlier daemon exited during a checkpoint of it."""
    container.bind_log_context()
    async with container.lock, container.pod.criu_lock:
        await _recover_locked_container(container)


async def _recover_locked_container(container: Container) -> None:
    staging_directory = container.checkpoint_directory
    if not await thread_pool.run_in_thread(staging_directory.exists):
        return
    # The earlier daemon's CRIU may still run, and would freeze the container again as it exits.
    await _abort_criu(container)
    await thread_pool.run_in_dedicated_thread(_kill_orphan_commands, container)
    await checkpoint_firewall.remove_criu_rules(container.pod)
    await _clean_up_container(container)


async def _clean_up_container(container: Container) -> None:
    """Thaw `container` and remove its staging directory, after a checkpoint at any stage."""
    with suppress(RuntimeFailed):  # The container is not frozen.
        await container.backend.resume_task(container.task)
    staging_directory = container.checkpoint_directory
    # The same key orders the removal after any cancelled write.
    await thread_pool.run_isolated(staging_directory, remove_tree, staging_directory)


async def _end_dump(container: Container, dump_task: asyncio.Task[None]) -> None:
    if not dump_task.done():
        await _abort_criu(container)
    elif not dump_task.exception():
        return
    await tasks.cancel_and_wait(dump_task)
    await checkpoint_firewall.remove_criu_rules(container.pod)


async def _abort_criu(container: Container) -> None:
    """Make CRIU fail by deleting its images directory, and wait until it detaches from `container`.

    A killed CRIU would leave its code in the processes, and their TCP sockets in repair mode.
    """
    removal: asyncio.Task[None] | None = None
    with suppress(TimeoutError):
        async with asyncio.timeout(_DETACH_TIMEOUT_SECONDS):
            while await thread_pool.run_in_thread(_is_traced_by_criu, container.task.pid):
                if not removal or removal.done():  # It is not awaited, because it may hang.
                    removal = tasks.start_background_task(_remove_criu_images(container))
                await asyncio.sleep(_DETACH_POLL_SECONDS)


async def _remove_criu_images(container: Container) -> None:
    """Each directory is also the key that orders its own removal after this one."""

    def remove_images(directory: Path) -> None:
        with suppress(OSError):  # CRIU has created another file.
            for images_directory in list(directory.rglob(checkpoint_archive.CRIU_IMAGES_DIRECTORY)):
                remove_tree(images_directory)

    directories = [container.checkpoint_directory]
    with suppress(FileNotFoundError):
        symlink = get_output_symlink(container.pod)
        directories.append(await thread_pool.run_in_thread(symlink.readlink))
    for directory in directories:
        await thread_pool.run_isolated(directory, remove_images, directory)


def _is_traced_by_criu(pid: int) -> bool:
    _, _, text = procfs.read_text(f"/proc/{pid}/status").partition("\nTracerPid:")
    return bool(text) and procfs.read_command_name(int(text.split()[0])).startswith("criu")


def _kill_orphan_commands(container: Container) -> None:
    """Kill the commands that an earlier daemon started to pause or dump `container`."""
    staging_directory = str(container.checkpoint_directory)
    for pid in procfs.list_pids():
        with suppress(ProcessLookupError):
            # `run_process` gives each command a session of its own.
            if os.getsid(pid) == pid and (
                procfs.has_argument(pid, staging_directory)
                or (procfs.has_argument(pid, container.id) and procfs.has_argument(pid, "pause"))
            ):
                os.killpg(pid, signal.SIGKILL)


def _validate_location(archive_path: Path) -> None:
    if not archive_path.parent.is_dir():
        raise InvalidRequest(
            f"parent directory {str(archive_path.parent)!r} of location {str(archive_path)!r} "
            "does not exist"
        )
    if archive_path.is_dir():
        raise InvalidRequest(f"location {str(archive_path)!r} is a directory; expected a file path")
