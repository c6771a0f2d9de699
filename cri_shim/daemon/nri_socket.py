"""The socket on which NRI plugins connect."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cri_shim.daemon.instance_lock import is_socket_listening


@contextmanager
def listen_for_plugins(path: Path) -> Iterator[socket.socket]:
    """Yield a listener at `path` that only root can connect to. Raise `OSError` if it is in use.

    Plugins mount the directory, so only the socket is replaced, and removed at the end.
    """
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if path.is_socket():
        if is_socket_listening(path):
            raise OSError("another program listens there")
        path.unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen()
        status = path.stat()
        try:
            yield listener
        finally:
            with suppress(OSError):
                if os.path.samestat(status, path.stat()):  # containerd replaces a live socket.
                    path.unlink()
