"""A cached read-only mount of the crun executable, against CVE-2019-5736.

A container can reach its runtime's file through /proc/self/exe. So at each run, crun creates a
detached read-only mount of itself and re-executes from it, which is a sixth of an exec's latency.
This module creates that mount once. crun detects that it is read-only and skips the step.

A sealed memfd is no alternative: a container could change its mode, or keep many copies alive.
"""

import os

from cri_shim.linux import syscalls

_CLONED_BINARY_ENV = {
    "_LIBCONTAINER_CLONED_BINARY": "1"
}  # crun sets this when it re-executes itself
_mounts: dict[str, tuple[tuple[int, int, int], int | None]] = {}


def prepare_executable(runtime_path: str) -> tuple[str, dict[str, str]]:
    """Return the path to execute for `runtime_path`, and the variables to add to its environment.

    The path is valid until the next call.
    """
    if os.path.basename(runtime_path) != "crun":
        return runtime_path, {}
    status = os.stat(runtime_path)
    version = status.st_dev, status.st_ino, status.st_ctime_ns
    mounted_version, mount_fd = _mounts.get(runtime_path, (None, None))
    if mounted_version != version:
        outdated_fd = mount_fd
        mount_fd = _mount_read_only(runtime_path)
        _mounts[runtime_path] = version, mount_fd
        if outdated_fd is not None:
            os.close(outdated_fd)
    return (
        (runtime_path, {})
        if mount_fd is None
        else (f"/proc/{os.getpid()}/fd/{mount_fd}", _CLONED_BINARY_ENV)
    )


def _mount_read_only(runtime_path: str) -> int | None:
    """Return an O_PATH descriptor of the mount, or None to let crun create its own."""
    try:
        if not _is_relocatable(runtime_path):
            return None
        tree_fd = syscalls.open_tree(syscalls.AT_FDCWD, runtime_path, syscalls.OPEN_TREE_CLONE)
        try:
            syscalls.mount_setattr(tree_fd, syscalls.MOUNT_ATTR_RDONLY)
            return os.open(f"/proc/self/fd/{tree_fd}", os.O_PATH)
        finally:
            os.close(tree_fd)  # this unmounts it, so it cannot be remounted read-write
    except OSError:  # as before Linux 5.12
        return None


def _is_relocatable(runtime_path: str) -> bool:
    """A script may depend on its path, and an SELinux label applies only on an attached mount."""
    with open(runtime_path, "rb") as file:
        is_binary = file.read(4) == b"\x7fELF"
    return is_binary and not any(
        name.startswith("security.") for name in os.listxattr(runtime_path)
    )
