"""Pseudoterminal operations that the keeper and the daemon share."""

import fcntl
import os

_TIOCGPTPEER = 0x5441


def open_slave(master_fd: int) -> int | None:
    """Open the slave of `master_fd`, or return None if `master_fd` is not a master.

    While no slave is open, a master polls as hung up and its reads fail with EIO, although a
    process can open one again through /dev/console or /dev/tty. An open slave prevents that state.
    """
    try:
        return fcntl.ioctl(master_fd, _TIOCGPTPEER, os.O_RDONLY | os.O_NOCTTY | os.O_CLOEXEC)
    except OSError:
        return None
