"""A mount namespace without other pods' mounts, in which the OCI runtime starts one container.

The runtime copies and then unmounts every mount of its namespace, and runc also parses them. In the
host's namespace, a start therefore takes time in proportion to the number of pods.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from pathlib import Path

import msgspec
import structlog

from cri_shim import layout
from cri_shim.linux import host_info, process
from cri_shim.linux.filesystem import closing_fd
from cri_shim.oci.spec import decode_spec
from cri_shim.runtime.oci_cli import is_runc_or_crun
from cri_shim.util import thread_pool
lazy from cri_shim.linux.mount_namespace import create_partial_namespace

log = structlog.get_logger()

MIN_CONTAINER_COUNT = 128
"""With fewer containers on the node, creating the namespace costs more than it saves."""
_TIMEOUT_SECONDS = 2  # after which the runtime's own timeout applies to a hung volume
_MIN_KERNEL = (5, 12)
_KERNEL_TREES = ("/dev", "/proc", "/sys")
# Libraries, configuration, and the sockets of systemd and D-Bus.
_SYSTEM_PATHS = (
    "/etc/selinux",
    "/lib",
    "/lib64",
    "/run/systemd/private",
    "/tmp",
    "/usr/lib",
    "/usr/local/lib",
    "/var/run/dbus/system_bus_socket",
)
_SOURCELESS_FS_TYPES = frozenset(("cgroup", "devpts", "mqueue", "proc", "sysfs", "tmpfs"))


@asynccontextmanager
async def open_start_namespace(
    runtime_path: str, bundle_directory: Path, state_directories: Sequence[str]
) -> AsyncIterator[int | None]:
    """Yield a descriptor of the namespace for `bundle_directory`, or None to use the host's.

    `state_directories` are those in which the executable `runtime_path` writes.
    """
    namespace_fd = None
    if _is_supported(runtime_path):
        paths = [runtime_path, *state_directories, *_SYSTEM_PATHS]
        creation = thread_pool.start_thread(
            partial(_create_namespace, runtime_path, bundle_directory, paths)
        )
        try:
            try:
                namespace_fd = await asyncio.wait_for(
                    asyncio.wrap_future(creation), _TIMEOUT_SECONDS
                )
            except (OSError, msgspec.DecodeError) as error:
                log.debug("starting in the host's mount namespace", cause=repr(error))
            yield namespace_fd
        finally:
            creation.add_done_callback(_close_namespace)
    else:
        yield None


def _is_supported(runtime_path: str) -> bool:
    """A wrapper can access any path, and a user namespace cannot clone a mount without children."""
    return (
        host_info.get_kernel_version() >= _MIN_KERNEL
        and not host_info.is_in_user_namespace()
        and is_runc_or_crun(runtime_path)
    )


def _create_namespace(runtime_path: str, bundle_directory: Path, paths: list[str]) -> int | None:
    spec = decode_spec((bundle_directory / layout.SPEC_FILE).read_bytes())
    linux = spec.linux
    # A hook can access or mount any path, and propagation must not miss an event during the start.
    if spec.hooks or linux.rootfs_propagation:
        return None
    # An NRI plugin can remove the container's own mount namespace, so that it shares the host's.
    if not any(namespace.type == "mount" and not namespace.path for namespace in linux.namespaces):
        return None
    if not all(device.path.startswith("/dev/") for device in linux.devices or ()):
        return None
    trees = [*_KERNEL_TREES, os.path.join(bundle_directory, spec.root.path)]
    for mount in spec.mounts:
        if mount.type == "bind" or not {"bind", "rbind"}.isdisjoint(mount.options):
            trees.append(os.path.join(bundle_directory, mount.source))
        elif mount.type not in _SOURCELESS_FS_TYPES:
            return None
    if not _can_execute_in_namespace(runtime_path, os.stat(runtime_path).st_ctime_ns):
        return None
    namespace_paths = [namespace.path for namespace in linux.namespaces]
    listener_path = linux.seccomp.listener_path if linux.seccomp else ""
    return create_partial_namespace(
        [*paths, str(bundle_directory), *namespace_paths, listener_path], trees
    )


@lru_cache(maxsize=32)
def _can_execute_in_namespace(runtime_path: str, _change_time_ns: int) -> bool:
    """Return False if the runtime needs a shared library on a mount that the namespace lacks."""
    creation = thread_pool.start_thread(
        partial(create_partial_namespace, [runtime_path, *_SYSTEM_PATHS], _KERNEL_TREES)
    )
    with closing_fd(creation.result()) as fd:
        command = ["nsenter", f"--mount=/proc/self/fd/{fd}", runtime_path, "--version"]
        return not process.run_process_sync(command, pass_fds=[fd]).exit_code


def _close_namespace(creation: Future[int | None]) -> None:
    """The last close unmounts the namespace, which waits for an RCU grace period."""
    if not creation.exception() and (namespace_fd := creation.result()) is not None:
        thread_pool.start_thread(partial(os.close, namespace_fd))
