"""A checkpoint's tar file, in the layout that checkpointctl reads."""

import errno
import os
import stat
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

import msgspec

from cri_shim import layout
from cri_shim.errors import CriError, InvalidRequest, ResourceExhausted
from cri_shim.linux import process
from cri_shim.linux.filesystem import closing_fd
from cri_shim.oci.spec import decode_process
from cri_shim.pods.bundle import read_spec
from cri_shim.pods.container import Container
from cri_shim.snapshots.overlay import get_writable_directory
from cri_shim.util import tasks, thread_pool

CRIU_IMAGES_DIRECTORY = "checkpoint"
_ROOTFS_DIFF_FILE = "rootfs-diff.tar"
_VOLUMES_FILE = "volumes.tar"
_METADATA_FILE = "config.dump"
SPEC_FILE = "spec.dump"
REQUIRED_FILES = (_ROOTFS_DIFF_FILE, SPEC_FILE)
RESTORED_FILES = (*REQUIRED_FILES, _VOLUMES_FILE)
"""The files that a restore reads, beside CRIU's images."""
# Whiteouts and opaque directories are archived in overlayfs format: as devices and xattrs.
_TAR_COMMAND = ("tar", "--xattrs", "--xattrs-include=*", "--numeric-owner", "--sparse")
_TAR_TIMEOUT_SECONDS = 6 * 3600  # A shorter timeout of the caller applies first.


class TarFailed(CriError):
    """tar exited with an error, other than a full disk."""


class CheckpointMetadata(msgspec.Struct):
    """The contents of `config.dump`."""

    id: str = msgspec.field(name="id")
    name: str = msgspec.field(name="name")
    rootfs_image_name: str = msgspec.field(name="rootfsImageName")
    rootfs_image_ref: str = msgspec.field(name="rootfsImageRef")
    runtime: str = msgspec.field(name="runtime")
    created_time: datetime = msgspec.field(name="createdTime")
    checkpointed_time: datetime = msgspec.field(name="checkpointedTime")
    command: list[str] = msgspec.field(name="command", default_factory=list)


async def archive_writable_layer(container: Container, staging_directory: Path) -> None:
    """Archive the writable layer and image volumes of `container` into `staging_directory`.

    The container must be frozen, so that its files are consistent with its memory.
    """
    writable_directory = get_writable_directory(container.bundle_directory)
    await archive_directory(writable_directory, staging_directory / _ROOTFS_DIFF_FILE)
    volumes_directory = container.bundle_directory / layout.VOLUMES_DIRECTORY
    if volumes_directory.exists():
        await archive_directory(volumes_directory, staging_directory / _VOLUMES_FILE)


async def archive_directory(directory: Path, archive: Path) -> None:
    """Write the contents of `directory` to the tar file `archive`."""
    await _run_tar("-cf", archive, "-C", directory, ".")


async def extract_tar(archive: Path, directory: Path) -> None:
    """Extract the tar file `archive` into `directory`. Raise InvalidRequest if it is malformed."""
    try:
        await _run_tar("-xpf", archive, "-C", directory)
    except TarFailed as error:
        raise InvalidRequest(f"cannot extract the checkpoint's {archive.name}: {error}") from error


async def write_metadata(container: Container, staging_directory: Path, write_key: Path) -> None:
    """Write the spec, config and status files of `container` into `staging_directory`.

    A later `run_isolated` call with `write_key` follows the writes, even if this one is cancelled.
    """
    record = container.record
    metadata = CheckpointMetadata(
        id=record.id,
        name=container.config.metadata.name,
        rootfs_image_name=record.image_lease.name,
        rootfs_image_ref=record.image_lease.image_id,
        runtime=os.path.basename(container.pod.record.runtime_path),
        created_time=datetime.fromtimestamp(record.created_at / 1e9, UTC),
        checkpointed_time=datetime.now(UTC),
        command=decode_process(record.process_spec).args,
    )
    status = {"CreatedAt": record.created_at, "StartedAt": record.started_at}
    contents = {
        SPEC_FILE: await read_spec(container.bundle_directory),
        _METADATA_FILE: msgspec.json.encode(metadata),
        "status": msgspec.json.encode(status),
    }
    for name, content in contents.items():
        path = staging_directory / name
        await thread_pool.run_isolated(write_key, path.write_bytes, content)


async def create_archive(staging_directory: Path, location: Path) -> None:
    """Archive `staging_directory` as `location`, which appears only when it is complete.

    The archive contains the container's memory, so only root may read it.
    """
    # The directory may hang. Calls with one key run in order, so the close follows the last use.
    directory = location.parent
    archive = await thread_pool.run_isolated(directory, _open_unnamed_file, directory)
    try:
        path = f"/proc/{os.getpid()}/fd/{archive.fileno()}"
        await _run_tar("-cf", path, "-C", staging_directory, *sorted(os.listdir(staging_directory)))
        await thread_pool.run_isolated(directory, _link_archive, archive.fileno(), location)
    finally:
        tasks.start_background_task(thread_pool.run_isolated(directory, archive.close))


def _open_unnamed_file(directory: Path) -> FileIO:
    """Return a file object, so that garbage collection closes it if the caller is cancelled."""
    return FileIO(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o600), "w")


def _link_archive(archive_fd: int, location: Path) -> None:
    os.fsync(archive_fd)
    location.unlink(missing_ok=True)
    with closing_fd(os.open("/proc/self/fd", os.O_PATH)) as proc_fd:
        os.link(str(archive_fd), location, src_dir_fd=proc_fd)


async def read_metadata(archive: Path) -> CheckpointMetadata:
    """Return the metadata in `archive`. Raise InvalidRequest if it is not a checkpoint."""
    try:
        return msgspec.json.decode(
            await _run_tar("-xOf", archive, _METADATA_FILE), type=CheckpointMetadata
        )
    except (CriError, msgspec.DecodeError) as error:
        raise InvalidRequest(f"{archive} is not a checkpoint: {error}") from error


async def extract_archive(archive: Path, staging_directory: Path) -> None:
    """Extract `archive` into `staging_directory`: CRIU's images, `upper` and any `volumes`."""
    await extract_tar(archive, staging_directory)
    await thread_pool.run_in_thread(_validate_members, archive, staging_directory)
    await extract_layers(archive, staging_directory)


async def extract_layers(archive: Path, staging_directory: Path) -> None:
    """Replace the tar files in `staging_directory`, a copy of `archive`, by their contents."""
    volumes_directory = staging_directory / layout.VOLUMES_DIRECTORY
    for inner_archive, directory in (
        (staging_directory / _ROOTFS_DIFF_FILE, get_writable_directory(staging_directory)),
        (staging_directory / _VOLUMES_FILE, volumes_directory),
    ):
        if inner_archive.exists():
            directory.mkdir()
            await extract_tar(inner_archive, directory)
            await thread_pool.run_in_thread(inner_archive.unlink)
    await thread_pool.run_in_thread(_validate_volumes, archive, volumes_directory)


def _validate_members(archive: Path, staging_directory: Path) -> None:
    """Reject unexpected file types: a symlink would be followed on the host."""
    file_types = {
        name: stat.S_IFMT((staging_directory / name).lstat().st_mode)
        for name in os.listdir(staging_directory)
    }
    if (
        file_types.pop(CRIU_IMAGES_DIRECTORY, None) != stat.S_IFDIR
        or _ROOTFS_DIFF_FILE not in file_types
    ):
        raise InvalidRequest(
            f"{archive} lacks the directory {CRIU_IMAGES_DIRECTORY} or {_ROOTFS_DIFF_FILE}"
        )
    reserved_names = (get_writable_directory(staging_directory).name, layout.VOLUMES_DIRECTORY)
    for name, file_type in file_types.items():
        if file_type != stat.S_IFREG or name in reserved_names:
            raise InvalidRequest(f"{archive} contains {name!r}, which is not a checkpoint file")


def _validate_volumes(archive: Path, volumes: Path) -> None:
    """Require each volume to be a directory, since it becomes the source of a bind mount."""
    for volume in volumes.iterdir() if volumes.exists() else ():
        if not stat.S_ISDIR(volume.lstat().st_mode):
            raise InvalidRequest(f"volume {volume.name!r} in {archive} is not a directory")


async def _run_tar(*arguments: str | Path) -> bytes:
    result = await process.run_process(
        [*_TAR_COMMAND, "--force-local", *arguments], timeout=_TAR_TIMEOUT_SECONDS
    )
    if result.exit_code:
        is_disk_full = any(
            os.strerror(code) in result.error_message for code in (errno.ENOSPC, errno.EDQUOT)
        )
        raise (ResourceExhausted if is_disk_full else TarFailed)(result.error_message)
    return result.stdout
