"""Checkpointing several containers of a pod at one instant. They continue to run."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest, InvalidState, Unsupported
from cri_shim.linux.filesystem import remove_tree
from cri_shim.pods import (
    checkpoint,
    checkpoint_archive,
    checkpoint_firewall,
    checkpoint_inspection,
    checkpoint_manifest,
    sandbox_files,
)
from cri_shim.pods.checkpoint_inspection import PodInspection
from cri_shim.pods.checkpoint_manifest import ContainerManifest, PodManifest
from cri_shim.pods.container import Container
from cri_shim.pods.container_lifecycle import ContainerLifecycle
from cri_shim.pods.pod import Pod
from cri_shim.util import tasks, thread_pool
from cri_shim.util.spans import record_span

_MAX_PAUSE_ATTEMPTS = 50
_PAUSE_RETRY_SECONDS = 0.02


async def checkpoint_pod(
    pod: Pod,
    containers: Sequence[Container],
    output_path: Path,
    *,
    lifecycle: ContainerLifecycle,
    runtime_name: str,
    timeout_seconds: float,
) -> None:
    """Write a checkpoint of the `containers` of `pod` into the empty directory `output_path`.

    `runtime_name` identifies the OCI runtime. After an error, which includes the end of
    `timeout_seconds`, the containers run and `output_path` is empty. `lifecycle` first completes
    their lazy layers.
    """
    _require_supported_pod(pod, containers)
    root_directory = output_path / checkpoint_manifest.ROOT_DIRECTORY
    async with checkpoint.limit_checkpoint(containers, timeout_seconds) as cleanup:
        await lifecycle.wait_for_layers(containers)
        await cleanup.enter_async_context(pod.checkpoint_lock)
        await _remove_partial_checkpoint(pod)  # An earlier daemon's, if recovery has not yet.
        await thread_pool.run_isolated(root_directory, _validate_output_path, output_path)
        # The directory may hang, so it is removed after the containers are thawed and unlocked.
        output_cleanup = await cleanup.enter_async_context(AsyncExitStack())
        await checkpoint.prepare_containers(pod, containers, cleanup)
        await _wait_until_dumpable(pod, containers)
        output_cleanup.push_async_callback(_remove_output, pod, root_directory)
        try:
            await thread_pool.run_isolated(
                root_directory, _create_output, pod, root_directory, len(containers)
            )
        except FileExistsError:
            output_cleanup.pop_all()
            raise InvalidRequest(
                f"output_path {str(output_path)!r} is in use by another checkpoint"
            ) from None
        cleanup.push_async_callback(checkpoint_firewall.unlock_loopback, pod)
        inspection = await _pause_containers(pod, containers)
        if inspection.connections:
            await checkpoint_firewall.lock_loopback(pod, inspection.connections)
        for index, container in enumerate(containers):
            await checkpoint.dump_container(
                container, root_directory / str(index), timeout_seconds, cleanup, allow_tcp=True
            )
        await checkpoint_archive.archive_directory(
            sandbox_files.get_shared_mounts(pod)["/dev/shm"],
            root_directory / checkpoint_manifest.SHM_FILE,
        )
        await checkpoint_firewall.unlock_loopback(pod)
        await _resume_containers(containers)
        with record_span("write the manifest"):
            for index, container in enumerate(containers):
                await checkpoint_archive.write_metadata(
                    container, root_directory / str(index), root_directory
                )
            manifest = _build_manifest(containers, inspection, runtime_name)
            await thread_pool.run_isolated(
                root_directory, checkpoint_manifest.write_manifest, root_directory, manifest
            )
        await thread_pool.run_isolated(root_directory, checkpoint.get_output_symlink(pod).unlink)
        output_cleanup.pop_all()


async def recover_checkpoint(pod: Pod) -> None:
    """Revert a checkpoint of `pod` that an earlier daemon began and did not complete."""
    pod.bind_log_context()
    async with pod.checkpoint_lock:
        await _remove_partial_checkpoint(pod)


def _require_supported_pod(pod: Pod, containers: Sequence[Container]) -> None:
    checkpoint.require_checkpoint_support(pod)
    checkpoint_inspection.require_private_namespaces(pod)
    checkpoint_firewall.require_nft()
    for container in containers:
        if container.pid_mode == cri.TARGET:
            raise Unsupported(
                f"container {container.id} has the PID namespace mode TARGET, which rules out pod "
                "checkpoints; omit it from container_ids"
            )
    if checkpoint_firewall.has_pending_restore(pod):
        raise InvalidState(f"pod sandbox {pod.id} has a restored container that is not started")


def _validate_output_path(output_path: Path) -> None:
    try:
        names = os.listdir(output_path)
    except OSError as error:
        raise InvalidRequest(
            f"output_path {str(output_path)!r}: {error.strerror}; expected an empty directory"
        ) from error
    if names:
        raise InvalidRequest(
            f"output_path {str(output_path)!r} contains {min(names)!r}; expected an empty directory"
        )


def _create_output(pod: Pod, root_directory: Path, container_count: int) -> None:
    """Record `root_directory` for the next daemon, and then create it."""
    symlink = checkpoint.get_output_symlink(pod)
    symlink.symlink_to(root_directory)
    try:
        root_directory.mkdir(0o700)  # The checkpoint contains the containers' memory.
    except FileExistsError:
        symlink.unlink()
        raise
    for index in range(container_count):
        (root_directory / str(index)).mkdir()


async def _remove_output(pod: Pod, root_directory: Path) -> None:
    # The same key orders the removal after any cancelled write.
    await thread_pool.run_isolated(root_directory, remove_tree, root_directory)
    await thread_pool.run_in_thread(checkpoint.get_output_symlink(pod).unlink, missing_ok=True)


async def _remove_partial_checkpoint(pod: Pod) -> None:
    try:
        root_directory = await thread_pool.run_in_thread(
            checkpoint.get_output_symlink(pod).readlink
        )
    except FileNotFoundError:
        return
    for container in list(pod.containers.values()):
        if container.is_running:
            await checkpoint.recover_checkpoint(container)  # It ends the earlier daemon's CRIU.
    await checkpoint_firewall.unlock_loopback(pod)
    # A power failure can revert the symlink's removal after CheckpointPod has succeeded.
    output_path = root_directory.parent
    if await thread_pool.run_isolated(root_directory, checkpoint_manifest.is_complete, output_path):
        await thread_pool.run_in_thread(checkpoint.get_output_symlink(pod).unlink, missing_ok=True)
    else:
        await _remove_output(pod, root_directory)


async def _wait_until_dumpable(pod: Pod, containers: Sequence[Container]) -> None:
    """Raise an error, before any pause, for a state that is permanent or that does not end."""
    with record_span("inspect the pod"):
        for _ in range(_MAX_PAUSE_ATTEMPTS):
            inspection = await checkpoint_inspection.inspect_pod(pod, containers)
            if not inspection.transient_cause:
                return
            await asyncio.sleep(_PAUSE_RETRY_SECONDS)
    raise InvalidState(f"cannot checkpoint the pod while {inspection.transient_cause}")


async def _pause_containers(pod: Pod, containers: Sequence[Container]) -> PodInspection:
    """Pause `containers` at an instant at which CRIU can dump them, and return their state."""
    with record_span("pause the containers"):
        for _ in range(_MAX_PAUSE_ATTEMPTS):
            await tasks.gather_all(
                container.backend.pause_task(container.task) for container in containers
            )
            inspection = await checkpoint_inspection.inspect_pod(pod, containers)
            if not inspection.transient_cause:
                return inspection
            await _resume_containers(containers)
            await asyncio.sleep(_PAUSE_RETRY_SECONDS)
    raise InvalidState(f"cannot checkpoint the pod while {inspection.transient_cause}")


async def _resume_containers(containers: Sequence[Container]) -> None:
    await tasks.gather_all(
        container.backend.resume_task(container.task) for container in containers
    )


def _build_manifest(
    containers: Sequence[Container], inspection: PodInspection, runtime_name: str
) -> PodManifest:
    return PodManifest(
        version=1,
        architecture=os.uname().machine,
        runtime=runtime_name,
        containers=[
            ContainerManifest(
                name=container.config.metadata.name,
                image_id=container.record.image_lease.image_id,
                volume_image_ids={
                    path: lease.image_id for path, lease in container.record.volume_leases.items()
                },
                tcp_mode=inspection.tcp_modes.get(container.config.metadata.name),
            )
            for container in containers
        ],
        connections=inspection.connections,
        last_pid=inspection.last_pid,
    )
