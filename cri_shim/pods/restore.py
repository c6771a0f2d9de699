"""Creating and starting a container from an archive, or from its part of a pod's checkpoint."""

import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path

import msgspec
lazy from google.protobuf.wrappers_pb2 import StringValue

from cri_shim import layout
from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import read_member_pids
from cri_shim.config.settings import Config
from cri_shim.errors import PermissionDenied, RuntimeFailed
from cri_shim.keeper import procfs
from cri_shim.linux.filesystem import remove_tree
from cri_shim.oci.process import get_oom_score_adj
from cri_shim.oci.spec import decode_spec
from cri_shim.pods import bundle, checkpoint_archive, checkpoint_firewall, sandbox_files
from cri_shim.pods.checkpoint import require_checkpoint_support
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.runtime.oci_backend import read_criu_errors
from cri_shim.snapshots import writable_quota
from cri_shim.util import thread_pool
from cri_shim.util.spans import record_span

_CRIU_LOG_FILE = "restore.log"
_CRIU_CONFIG_FILE = "criu.conf"
_CRIU_CONFIG_ANNOTATION = "org.criu.config"
_TCP_OPTIONS = ("tcp-established", "tcp-close")  # Each is enabled by a file of that name.


def require_restore_enabled(daemon_config: Config, description: str) -> None:
    """Raise PermissionDenied, with `description`, unless `daemon_config` enables restoring."""
    if not daemon_config.pods.restore_checkpoints:
        raise PermissionDenied(
            f"{description}, and restoring checkpoints is off: see `pods.restore_checkpoints`"
        )


async def build_restore_config(
    daemon_config: Config, pod: Pod, config: cri.ContainerConfig
) -> cri.ContainerConfig:
    """Return `config` with the image and command of the checkpoint that it names.

    Nothing else comes from the archive, so it cannot add a host mount or device. Raise
    PermissionDenied unless `daemon_config` enables restoring.
    """
    require_restore_enabled(daemon_config, f"the image {config.image.image!r} is a path")
    require_checkpoint_support(pod)
    metadata = await checkpoint_archive.read_metadata(Path(config.image.image))
    restore_config = cri.ContainerConfig()
    restore_config.CopyFrom(config)
    restore_config.image.image = metadata.rootfs_image_ref
    restore_config.image.user_specified_image = metadata.rootfs_image_name
    restore_config.command[:] = metadata.command
    restore_config.ClearField("args")
    return restore_config


async def extract_checkpoint(container: Container) -> None:
    """Extract the checkpoint of `container` into its restore directory."""
    staging_directory = container.restore_directory
    source_path = Path(container.record.checkpoint_path)
    # Only root may enter the directories, because the layer may contain setuid files.
    await thread_pool.run_in_thread(container.bundle_directory.mkdir, 0o700)
    if source_path.parent == container.pod.restore_directory:  # RestorePod has extracted it.
        await thread_pool.run_in_thread(source_path.rename, staging_directory)
    else:
        await thread_pool.run_in_thread(staging_directory.mkdir, 0o700)
        with record_span("unpack the checkpoint"):
            await checkpoint_archive.extract_archive(source_path, staging_directory)


def restore_volumes(container: Container) -> None:
    """Replace the image volumes in the bundle of `container` with the checkpoint's. Blocking."""
    source_directory = container.restore_directory / layout.VOLUMES_DIRECTORY
    target_directory = container.bundle_directory / layout.VOLUMES_DIRECTORY
    if source_directory.exists():
        remove_tree(target_directory)
        source_directory.rename(target_directory)
        writable_quota.charge_directory(container.bundle_directory, layout.VOLUMES_DIRECTORY)


def set_tcp_mode(container: Container, mode: str) -> None:
    """Have CRIU restore the TCP connections of `container` in the TcpMode `mode`. Blocking."""
    (container.restore_directory / f"tcp-{mode}").touch()


def supervise_start(container: Container) -> AbstractAsyncContextManager[None]:
    """Return the context in which to start `container`. It has an effect only on a restore."""
    return _supervise_restore(container) if container.record.checkpoint_path else nullcontext()


@asynccontextmanager
async def _supervise_restore(container: Container) -> AsyncIterator[None]:
    async with container.resources_lock:
        await thread_pool.run_in_dedicated_thread(_configure_criu, container)
    await thread_pool.run_in_dedicated_thread(_replace_hostname, container)
    async with container.pod.criu_lock:
        try:
            yield
        except Exception as error:
            await checkpoint_firewall.remove_criu_rules(container.pod)
            log_path = container.bundle_directory / _CRIU_LOG_FILE
            if criu_errors := await read_criu_errors(log_path):
                raise RuntimeFailed("; ".join([*criu_errors, str(error)])) from error
            raise
    await thread_pool.run_in_thread(_apply_oom_score, container)


def _configure_criu(container: Container) -> None:
    """Pass CRIU the options for which runc has no flag, in a file that an annotation names."""
    directory = container.restore_directory
    options = [option for option in _TCP_OPTIONS if (directory / option).exists()]
    cgroups = container.pod.cgroups
    if not cgroups.is_unified:
        # The runtime would mount its own cgroups, so the process would read the wrong limits.
        for hierarchy in cgroups.hierarchies:
            value = msgspec.json.encode(f"mnt[{hierarchy}]:{hierarchy}{container.cgroup.path}")
            options.append(f"external {value.decode()}")
    if options:
        config_path = directory / _CRIU_CONFIG_FILE
        config_path.write_text("".join(f"{option}\n" for option in options))
        spec = decode_spec((container.bundle_directory / layout.SPEC_FILE).read_bytes())
        spec.annotations[_CRIU_CONFIG_ANNOTATION] = str(config_path)
        bundle.rewrite_spec(container, msgspec.json.encode(spec))


def _replace_hostname(container: Container) -> None:
    """CRIU writes the checkpoint's hostname to the UTS namespace, which the whole pod shares.

    Its image has two magic numbers, a size and one protobuf message. Field 1 is the hostname, and
    the last occurrence of a field wins.
    """
    hostname = sandbox_files.get_hostname(container.pod.config)
    images_directory = container.restore_directory / checkpoint_archive.CRIU_IMAGES_DIRECTORY
    for path in images_directory.glob("utsns-*.img"):
        if path.info.is_file(follow_symlinks=False):
            image = path.read_bytes()
            message = image[12:] + StringValue(value=hostname).SerializeToString()
            path.write_bytes(image[:8] + len(message).to_bytes(4, sys.byteorder) + message)


def _apply_oom_score(container: Container) -> None:
    """CRIU restores the score that kubelet derived from the original node's memory size."""
    score = get_oom_score_adj(container.record.process_spec)
    directory = container.pod.cgroups.get_directory("memory", container.cgroup.path)
    with suppress(FileNotFoundError):  # The container has exited.
        for pid in read_member_pids(directory):
            procfs.set_oom_score_adj(pid, score)
