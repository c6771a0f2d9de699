"""Creating a container's OCI bundle and log file. Functions that are not async block."""

import errno
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

lazy import aiofiles  # few nodes ever read a spec back

from cri_shim import layout
from cri_shim.errors import InvalidRequest
from cri_shim.oci import selinux
from cri_shim.oci.builder import SpecBuilder, SpecBuildResult
from cri_shim.oci.context import ContainerContext, PodContext, SpecDraft
from cri_shim.pods import sandbox_files
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.pods.container import Container
from cri_shim.snapshots import overlay, writable_quota

_MAX_PATH_BYTES = 4095
_INVALID_PATH_ERRNOS = (
    errno.EISDIR,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENXIO,
)


@dataclass
class BundleSpec:
    """The spec in a new bundle, and its inputs. A hook that rewrites it replaces `result`."""

    builder: SpecBuilder
    context: ContainerContext
    draft: SpecDraft
    result: SpecBuildResult


def create_bundle(
    active_config: ActiveConfig,
    container: Container,
    pod: PodContext,
    pid_namespace: Path | None,
    layers: Sequence[Path],
    volume_layers: Mapping[str, Sequence[Path]],
) -> BundleSpec:
    """Mount the image's `layers` and write config.json and the log file for `container` in `pod`.

    `volume_layers` has the layers of each image volume, by container path. `pid_namespace` is the
    PID namespace to join, if any.
    """
    bundle_directory = container.bundle_directory
    config = container.config
    record = container.record
    owner = sandbox_files.get_root_owner(pod.config)
    security = config.linux.security_context
    labels = selinux.resolve_labels(pod, security.selinux_options, privileged=security.privileged)
    overlay.create_private_directory(bundle_directory, owner)
    if record.max_writable_bytes:
        writable_quota.create_quota(bundle_directory, record.max_writable_bytes)
    mounter = overlay.OverlayMounter(
        bundle_directory, owner, pod.namespaces.get("user"), labels.mount
    )
    context = ContainerContext(
        id=container.id,
        config=config,
        pod=pod,
        image_config=record.image_lease.config,
        cgroup=container.cgroup,
        rootfs=mounter.mount_rootfs(layers, volatile=active_config.config.pods.volatile),
        volumes_directory=bundle_directory / layout.VOLUMES_DIRECTORY,
        image_mounts={
            mount.container_path: mounter.mount_image_volume(
                index, volume_layers[mount.container_path], mount.image_sub_path
            )
            for index, mount in enumerate(config.mounts)
            if mount.image.image
        },
        pid_namespace=pid_namespace,
        has_disk_quota=bool(record.max_writable_bytes),
    )
    sandbox_files.create_mtab_link(context.rootfs, owner)
    builder = active_config.spec_builder
    draft = builder.build_prepared_draft(context)
    result = builder.encode_draft(draft, context)
    (bundle_directory / layout.SPEC_FILE).write_bytes(result.spec)
    if record.checkpoint_path:
        # Only now, so that the spec's user comes from the image's /etc/passwd, as it first did.
        overlay.replace_writable_layer(bundle_directory, container.restore_directory)
        if record.max_writable_bytes:
            writable_quota.create_quota(bundle_directory, record.max_writable_bytes)
        mounter.mount_rootfs(layers, volatile=active_config.config.pods.volatile, is_restore=True)
    if record.log_path:
        create_log_file(record.log_path)
    return BundleSpec(builder, context, draft, result)


async def read_spec(bundle_directory: Path) -> bytes:
    """Return the content of config.json in `bundle_directory`."""
    async with aiofiles.open(bundle_directory / layout.SPEC_FILE, "rb") as file:
        return await file.read()


def rewrite_spec(container: Container, spec: bytes) -> None:
    """Atomically replace the config.json of `container` with `spec`."""
    temporary_file = container.bundle_directory / f"{layout.SPEC_FILE}.new"
    temporary_file.write_bytes(spec)
    temporary_file.rename(container.bundle_directory / layout.SPEC_FILE)


def replace_unused_spec(container: Container, spec: bytes) -> None:
    """Replace the config.json of `container`, whose creation is not complete, with `spec`.

    It is not atomic: ext4 starts writeback when a file is truncated or renamed over another.
    """
    path = container.bundle_directory / layout.SPEC_FILE
    path.unlink()
    path.write_bytes(spec)


def resolve_log_path(directory: str, relative: str) -> str:
    """Return the absolute path of `relative` in the pod's log `directory`.

    Return "", which discards the output, if either is empty. Raise `InvalidRequest` if the path is
    outside `directory`.
    """
    if not (directory and relative):
        return ""
    if not os.path.isabs(directory):
        raise InvalidRequest(f"the pod's log_directory {directory!r} is not absolute")
    base = os.path.normpath(directory)
    path = os.path.normpath(f"{base}/{relative}")
    description = f"log_path {relative[:200]!r}"
    if "\0" in path:
        raise InvalidRequest(f"{description} or its log_directory contains a NUL character")
    if (length := len(path.encode())) > _MAX_PATH_BYTES:
        raise InvalidRequest(
            f"{description} makes a path of {length} bytes; the limit is {_MAX_PATH_BYTES}"
        )
    if not path.startswith(f"{base.rstrip('/')}/"):
        raise InvalidRequest(f"{description} resolves outside log_directory {directory[:200]!r}")
    return path


def create_log_file(path: str) -> None:
    """Create the log file at `path`. kubelet links to it only if it exists at container start."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o640))
    except OSError as error:
        if error.errno not in _INVALID_PATH_ERRNOS:
            raise
        raise InvalidRequest(f"cannot create the log file {path}: {error.strerror}") from error
