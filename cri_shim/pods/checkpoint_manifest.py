"""The layout of a pod's checkpoint, and the manifest that lists and verifies its files.

    pod-checkpoint/
        manifest.json   written last
        shm.tar         the pod's /dev/shm
        0/, 1/, ...     one for each container, with the contents of a container's archive

A checkpoint that is read is untrusted input. All functions block.
"""

import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from cri_shim.errors import InvalidRequest, NotFound
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd, sync_paths
from cri_shim.pods.checkpoint_archive import CRIU_IMAGES_DIRECTORY, REQUIRED_FILES, RESTORED_FILES

ROOT_DIRECTORY = "pod-checkpoint"
SHM_FILE = "shm.tar"
_MANIFEST_FILE = "manifest.json"
_MAX_MANIFEST_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20
_MAX_PID = 1 << 22

type TcpMode = Literal["established", "close"]
"""Whether a restore re-creates a container's TCP connections, or closes them."""
type Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class FileChecksum(msgspec.Struct, frozen=True):
    """Detects truncation and corruption. It does not authenticate a file."""

    size: int
    crc32: int


class ContainerManifest(msgspec.Struct, kw_only=True):
    """A container. The name of its directory is its index in `PodManifest.containers`."""

    name: str
    image_id: str
    volume_image_ids: dict[str, str]
    """By path in the container."""
    tcp_mode: TcpMode | None


class PodManifest(msgspec.Struct, kw_only=True):
    """The contents of `manifest.json`. Its field names are a stored format."""

    version: Literal[1]
    architecture: str
    runtime: str
    """The first word of the OCI runtime's `--version`."""
    containers: list[ContainerManifest]
    connections: list[tuple[Port, Port]]
    last_pid: Annotated[int, msgspec.Meta(ge=0, le=_MAX_PID)]
    files: dict[str, FileChecksum] = {}
    """The files that a restore reads, by relative path."""


def write_manifest(root_directory: Path, manifest: PodManifest) -> None:
    """Add the files in `root_directory` to `manifest`, and write it there. Sync all of them."""
    directories = [root_directory, *filter(Path.is_dir, root_directory.rglob("*"))]
    for path in filter(Path.is_file, root_directory.rglob("*")):
        name = str(path.relative_to(root_directory))
        with FileIO(path) as file:
            if _is_restored_file(name, manifest):
                manifest.files[name] = _compute_checksum(file, lambda chunk: None)
            os.fsync(file.fileno())
    with (root_directory / _MANIFEST_FILE).open("xb") as manifest_file:
        manifest_file.write(msgspec.json.encode(manifest))
    sync_paths(root_directory / _MANIFEST_FILE, *directories, root_directory.parent)


def read_manifest(checkpoint_path: Path) -> PodManifest:
    """Return the manifest in `checkpoint_path`, after checking the type and size of each file.

    Raise NotFound if `checkpoint_path` does not exist, and InvalidRequest for any other defect.
    """
    if not checkpoint_path.exists():
        raise NotFound(f"checkpoint_path {str(checkpoint_path)!r} does not exist")
    with _open_member(checkpoint_path, _MANIFEST_FILE) as file:
        size = os.fstat(file.fileno()).st_size
        if size > _MAX_MANIFEST_BYTES:
            raise _create_error(checkpoint_path, _MANIFEST_FILE, f"too large, at {size} bytes")
        try:
            manifest = msgspec.json.decode(file.readall(), type=PodManifest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _create_error(checkpoint_path, _MANIFEST_FILE, str(error)) from error
    for name in _list_required_files(manifest):
        if name not in manifest.files:
            raise _create_error(checkpoint_path, name, "not in the manifest")
    for name, checksum in manifest.files.items():
        if not _is_restored_file(name, manifest):
            raise _create_error(checkpoint_path, name, "not a checkpoint file")
        with _open_member(checkpoint_path, name) as file:
            if (size := os.fstat(file.fileno()).st_size) != checksum.size:
                raise _create_error(
                    checkpoint_path, name, f"{size} bytes; expected {checksum.size}"
                )
    return manifest


def is_complete(checkpoint_path: Path) -> bool:
    """Return whether `checkpoint_path` has a manifest, and each file that it lists."""
    try:
        read_manifest(checkpoint_path)
    except InvalidRequest, NotFound:
        return False
    return True


def copy_files(
    checkpoint_path: Path,
    manifest: PodManifest,
    target_directory: Path,
    raise_if_aborted: Callable[[], None],
) -> None:
    """Copy the files of `manifest` from `checkpoint_path` to the new `target_directory`.

    Raise InvalidRequest if a checksum differs. `raise_if_aborted` is called for each chunk.
    """
    target_directory.mkdir(0o700)
    for index in range(len(manifest.containers)):
        (target_directory / str(index)).mkdir(0o700)
        (target_directory / str(index) / CRIU_IMAGES_DIRECTORY).mkdir(0o700)
    for name, expected_checksum in manifest.files.items():
        checksum = _copy_member(checkpoint_path, name, target_directory / name, raise_if_aborted)
        if checksum != expected_checksum:
            raise _create_error(checkpoint_path, name, "its checksum differs from the manifest's")


def _copy_member(
    checkpoint_path: Path, name: str, target_path: Path, raise_if_aborted: Callable[[], None]
) -> FileChecksum:
    with _open_member(checkpoint_path, name) as source, target_path.open("xb") as target:

        def write_chunk(chunk: memoryview) -> None:
            raise_if_aborted()
            target.write(chunk)

        return _compute_checksum(source, write_chunk)


def _compute_checksum(file: FileIO, on_chunk: Callable[[memoryview], None]) -> FileChecksum:
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    size = 0
    crc32 = 0
    while byte_count := file.readinto(buffer):
        chunk = buffer[:byte_count]
        size += byte_count
        crc32 = zlib.crc32(chunk, crc32)
        on_chunk(chunk)
    return FileChecksum(size, crc32)


def _list_required_files(manifest: PodManifest) -> Iterator[str]:
    yield SHM_FILE
    for index in range(len(manifest.containers)):
        for name in REQUIRED_FILES:
            yield f"{index}/{name}"


def _is_restored_file(name: str, manifest: PodManifest) -> bool:
    index, *components = name.split("/")
    if index not in map(str, range(len(manifest.containers))):
        return name == SHM_FILE
    match components:
        case [file_name]:
            return file_name in RESTORED_FILES
        case [directory_name, file_name]:
            return directory_name == CRIU_IMAGES_DIRECTORY and file_name.isprintable()
    return False


@contextmanager
def _open_member(checkpoint_path: Path, name: str) -> Iterator[FileIO]:
    """The type is checked first: opening a FIFO would block, and a device has side effects."""
    resolve = syscalls.RESOLVE_BENEATH | syscalls.RESOLVE_NO_SYMLINKS
    try:
        with closing_fd(os.open(checkpoint_path, os.O_PATH | os.O_DIRECTORY)) as directory_fd:
            path = f"{ROOT_DIRECTORY}/{name}"
            path_fd = syscalls.openat2(directory_fd, path, os.O_PATH, resolve=resolve)
    except OSError as error:
        raise _create_error(checkpoint_path, name, error.strerror or str(error)) from error
    with closing_fd(path_fd):
        if not stat.S_ISREG(os.fstat(path_fd).st_mode):
            raise _create_error(checkpoint_path, name, "not a regular file")
        with FileIO(f"/proc/self/fd/{path_fd}") as file:
            yield file


def _create_error(checkpoint_path: Path, name: str, cause: str) -> InvalidRequest:
    return InvalidRequest(
        f"checkpoint_path {str(checkpoint_path)!r} is not a valid pod checkpoint: "
        f"{name[:200]!r}: {cause}"
    )
