"""Creating a pod and all its containers from a checkpoint, or nothing."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cri_shim import layout
from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import AlreadyExists, CriError, DeadlineExceeded, InvalidRequest, Unsupported
from cri_shim.linux import process
from cri_shim.linux.filesystem import remove_tree
from cri_shim.oci.spec import Spec, decode_spec
from cri_shim.pods import (
    checkpoint,
    checkpoint_archive,
    checkpoint_firewall,
    checkpoint_inspection,
    checkpoint_manifest,
    restore,
    sandbox_files,
)
from cri_shim.pods.checkpoint_manifest import ContainerManifest, PodManifest
from cri_shim.pods.container import Container
from cri_shim.pods.container_lifecycle import ContainerLifecycle
from cri_shim.pods.pod import Pod
from cri_shim.pods.pod_lifecycle import PodLifecycle, PodSetUp
from cri_shim.pods.restore_compatibility import require_compatible_spec
from cri_shim.pods.state import RuntimeState
from cri_shim.util import thread_pool
from cri_shim.util.spans import record_span

_MAX_SPEC_BYTES = 32 << 20


@dataclass(kw_only=True)
class PodRestore:
    """One RestorePod call."""

    state: RuntimeState
    pod_lifecycle: PodLifecycle
    container_lifecycle: ContainerLifecycle
    checkpoint_path: Path
    pod_config: cri.PodSandboxConfig
    container_configs: Sequence[cri.ContainerConfig]
    handler_name: str
    runtime_name: str
    """The handler's OCI runtime, which must be the checkpoint's."""
    deadline: float
    """On the monotonic clock. A restore that is incomplete at this time is rolled back."""

    async def restore_pod(self) -> tuple[Pod, list[Container]]:
        """Return the new pod, and a CREATED container for each of `container_configs`.

        As with RunPodSandbox, a retry receives the result if the first caller never did.
        """
        try:
            path = self.checkpoint_path
            manifest = await thread_pool.run_isolated(path, checkpoint_manifest.read_manifest, path)
            self._require_compatible_manifest(manifest)
            checkpoint.require_criu()
            checkpoint_firewall.require_nft()
            pod = await self.pod_lifecycle.run_pod(
                self.pod_config,
                self.handler_name,
                lambda set_up_sandbox: partial(self._set_up_pod, manifest, set_up_sandbox),
            )
        finally:
            self.deadline = 0  # The set-up outlives a cancelled caller, and must then roll back.
        containers = {entry.config.metadata.name: entry for entry in pod.containers.values()}
        names = [config.metadata.name for config in self.container_configs]
        if pod.record.checkpoint_path != str(path) or not containers.keys() >= set(names):
            raise AlreadyExists(f"the name is taken by pod sandbox {pod.id}")
        for container in containers.values():
            container.is_id_returned = True
        return pod, [containers[name] for name in names]

    def _require_compatible_manifest(self, manifest: PodManifest) -> None:
        names = sorted(config.metadata.name for config in self.container_configs)
        expected_names = sorted(container.name for container in manifest.containers)
        if names != expected_names:
            raise InvalidRequest(
                f"container_configs has the names {names}; expected the checkpoint's: "
                f"{expected_names}"
            )
        for description, expected_value, value in (
            ("architecture", manifest.architecture, os.uname().machine),
            ("OCI runtime", manifest.runtime, self.runtime_name),
        ):
            if value != expected_value:
                raise Unsupported(
                    f"the checkpoint needs the {description} {expected_value[:100]!r}, but "
                    f"runtime_handler {self.handler_name!r} has {value!r}"
                )

    def _raise_if_aborted(self) -> None:
        if time.monotonic() > self.deadline:
            raise DeadlineExceeded("the restore timed out or was cancelled, and is rolled back")

    async def _set_up_pod(self, manifest: PodManifest, set_up_sandbox: PodSetUp, pod: Pod) -> None:
        checkpoint.require_checkpoint_support(pod)
        checkpoint_inspection.require_private_namespaces(pod)
        record = pod.record
        record.checkpoint_path = str(self.checkpoint_path)
        record.is_restoring = True
        await set_up_sandbox(pod)
        await self._extract_checkpoint(pod, manifest)
        configs = {config.metadata.name: config for config in self.container_configs}
        for index, entry in enumerate(manifest.containers):
            self._raise_if_aborted()
            container = await self.container_lifecycle.create_container(
                pod, configs[entry.name], str(pod.restore_directory / str(index))
            )
            await thread_pool.run_in_dedicated_thread(_prepare_container, container, entry)
        await thread_pool.run_in_dedicated_thread(remove_tree, pod.restore_directory)
        if manifest.last_pid and pod.pause_task:
            await _reserve_pids(pod, manifest.last_pid)
        if len(manifest.containers) > 1 or manifest.connections:
            await checkpoint_firewall.lock_loopback(pod, manifest.connections)
        async with pod.lock:
            pod.require_ready()
            self._raise_if_aborted()
            await self.state.pod_records.put_record(pod.id, replace(record, is_restoring=False))
            record.is_restoring = False

    async def _extract_checkpoint(self, pod: Pod, manifest: PodManifest) -> None:
        """Make a copy, because the caller may delete the checkpoint before StartContainer."""
        directory = pod.restore_directory
        with record_span("unpack the checkpoint"):
            await thread_pool.run_in_dedicated_thread(
                checkpoint_manifest.copy_files,
                self.checkpoint_path,
                manifest,
                directory,
                self._raise_if_aborted,
            )
            await checkpoint_archive.extract_tar(
                directory / checkpoint_manifest.SHM_FILE,
                sandbox_files.get_shared_mounts(pod)["/dev/shm"],
            )
            for index in range(len(manifest.containers)):
                self._raise_if_aborted()
                await checkpoint_archive.extract_layers(
                    self.checkpoint_path, directory / str(index)
                )


def validate_container_names(configs: Sequence[cri.ContainerConfig]) -> None:
    """Raise InvalidRequest unless there are `configs`, and each has a name of its own."""
    if not configs:
        raise InvalidRequest("container_configs is empty")
    for name, count in Counter(config.metadata.name for config in configs).items():
        if not name:
            raise InvalidRequest("container_configs has an empty metadata.name")
        if count > 1:
            raise InvalidRequest(f"container_configs has the name {name!r} {count} times")


def _prepare_container(container: Container, entry: ContainerManifest) -> None:
    """Check the created `container` against `entry` and its checkpoint, and configure CRIU."""
    record = container.record
    if record.image_lease.image_id != entry.image_id:
        raise InvalidRequest(
            f"container {entry.name!r} has the image {record.image_lease.image_id}; "
            f"expected the checkpoint's: {entry.image_id[:100]}"
        )
    volume_image_ids = {path: lease.image_id for path, lease in record.volume_leases.items()}
    if volume_image_ids != entry.volume_image_ids:
        raise InvalidRequest(
            f"container {entry.name!r} has the image volumes {volume_image_ids}; "
            f"expected the checkpoint's: {entry.volume_image_ids}"
        )
    spec = decode_spec((container.bundle_directory / layout.SPEC_FILE).read_bytes())
    require_compatible_spec(container.config, spec, _read_checkpointed_spec(container))
    if entry.tcp_mode:
        restore.set_tcp_mode(container, entry.tcp_mode)


def _read_checkpointed_spec(container: Container) -> Spec:
    with (container.restore_directory / checkpoint_archive.SPEC_FILE).open("rb") as file:
        try:
            return decode_spec(file.read(_MAX_SPEC_BYTES))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidRequest(
                f"the checkpoint's {checkpoint_archive.SPEC_FILE} is invalid: {error}"
            ) from error


async def _reserve_pids(pod: Pod, last_pid: int) -> None:
    """Keep the first restored container from taking the PIDs, up to `last_pid`, of the others."""
    result = await process.run_process(
        ["nsenter", f"--pid={pod.pid_namespace_path}", "tee", "/proc/sys/kernel/ns_last_pid"],
        stdin=str(last_pid).encode(),
    )
    if result.exit_code:
        raise CriError(f"cannot set ns_last_pid to {last_pid}: {result.error_message}")
