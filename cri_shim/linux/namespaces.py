"""Creating and entering namespaces that bind mounts pin, and connecting from them."""

import errno
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from cri_shim.linux import mounts, process, syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.util import thread_pool

type NamespaceType = Literal["net", "ipc", "uts", "user", "pid"]

NETNS_DIRECTORY = Path("/run/netns")  # where ip-netns, Multus and Istio look
THREAD_NETNS_PATH = "/proc/thread-self/ns/net"
CLONE_FLAGS: dict[NamespaceType, int] = {
    "net": os.CLONE_NEWNET,
    "ipc": os.CLONE_NEWIPC,
    "uts": os.CLONE_NEWUTS,
    "user": os.CLONE_NEWUSER,
}

# Starting a thread for each connection would take longer than the rest of its set-up. This thread
# only creates sockets, so no other code runs in a pod's namespace.
_socket_pool = thread_pool.ThreadPool("sockets", 1)


async def run_in_namespace[T](namespace: Path, function: Callable[[], T]) -> T:
    """Call `function` in the pinned `namespace`. A socket that it creates stays there."""

    def enter_and_call() -> T:
        enter_namespace(namespace)
        return function()

    return await thread_pool.run_in_dedicated_thread(enter_and_call)


@contextmanager
def restore_netns_on_exit() -> Iterator[None]:
    """Return the calling thread to its network namespace on exit, so that it holds no pod's."""
    with closing_fd(os.open(THREAD_NETNS_PATH, os.O_RDONLY)) as original_fd:
        try:
            yield
        finally:
            os.setns(original_fd)


def enter_namespace(namespace: str | Path) -> None:
    """Move the calling thread into the pinned `namespace`.

    The thread must exit afterwards, or be inside `restore_netns_on_exit`.
    """
    fd = os.open(namespace, os.O_RDONLY)
    try:
        os.setns(fd)
    finally:
        os.close(fd)


def create_namespace(namespace_type: NamespaceType, path: Path) -> None:
    """Move the calling thread into a new namespace of `namespace_type`, and pin it at `path`.

    Call only through `run_in_dedicated_thread`.
    """
    os.unshare(CLONE_FLAGS[namespace_type])
    pin_namespace(f"/proc/thread-self/ns/{namespace_type}", path)


def pin_namespace(namespace: str | Path, path: Path) -> None:
    """Bind-mount the nsfs file `namespace` at `path`, which keeps the namespace alive."""
    os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o444))
    syscalls.mount(namespace, path, flags=syscalls.MS_BIND)


def unpin_namespace(path: Path) -> None:
    """Unmount and delete `path`, if it exists."""
    mounts.unmount(path)
    path.unlink(missing_ok=True)


def is_pinned(path: Path) -> bool:
    """Return whether `path` is a namespace mount, and not the empty file that a reboot leaves."""
    try:
        return path.stat().st_dev == os.stat("/proc/self/ns/net").st_dev
    except FileNotFoundError:
        return False


def share_netns_directory() -> None:
    """Make `NETNS_DIRECTORY` a shared mount, as ip-netns does, so that pins propagate."""
    NETNS_DIRECTORY.mkdir(mode=0o755, parents=True, exist_ok=True)
    flags = syscalls.MS_SHARED | syscalls.MS_REC
    try:
        syscalls.mount("", NETNS_DIRECTORY, flags=flags)
    except OSError:  # not a mount point yet
        syscalls.mount(NETNS_DIRECTORY, NETNS_DIRECTORY, flags=syscalls.MS_BIND | syscalls.MS_REC)
        syscalls.mount("", NETNS_DIRECTORY, flags=flags)


async def connect_in_netns(netns: Path | None, address: str, port: int) -> socket.socket:
    """Connect a non-blocking TCP socket to `address` and `port`, or raise `OSError`.

    `netns` is a pinned network namespace, or None for the daemon's own.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with ExitStack() as cleanup:
        connection = (
            await _socket_pool.run_job(_create_socket_in_netns, netns, family)
            if netns
            else _create_socket(family)
        )
        cleanup.enter_context(connection)
        # On loopback the first call completes the connection, and the second reports that.
        status = connection.connect_ex((address, port))
        if status == errno.EINPROGRESS:
            status = connection.connect_ex((address, port))
        if status == errno.EALREADY:
            await process.wait_writable(connection.fileno())
            status = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if status:
            raise OSError(status, os.strerror(status))
        cleanup.pop_all()
    return connection


def _create_socket_in_netns(netns: Path, family: int) -> socket.socket:
    with restore_netns_on_exit():
        enter_namespace(netns)
        return _create_socket(family)


def _create_socket(family: int) -> socket.socket:
    return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
