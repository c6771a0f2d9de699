"""The daemon's second socket, at containerd's default path, for cAdvisor and node agents.

gRPC replaces any socket at its address, and unlinks that path when it stops. So the server binds
a private name, and containerd's path is a hard link to it. That link cannot replace a file, and
its inode shows whose it is. A containerd that starts later replaces the link, as intended.

dockerd would mistake the daemon for a running containerd, so there is no such socket where dockerd
is installed.
"""

import os
import stat
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cri_shim import layout
from cri_shim.config.settings import Config
from cri_shim.daemon.instance_lock import is_socket_listening
from cri_shim.errors import DiagnosedError, StartupError

SOCKET_PATH = Path(layout.CONTAINERD_SOCKET)
_EXECUTABLE_DIRECTORIES = (
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/snap/bin",
)


def create_socket(config: Config, bind_socket: Callable[[Path], None]) -> str | None:
    """Call `bind_socket` and link to its path, if `config` and the node allow a socket.

    Return a warning to log, or None.
    """
    remove_socket(config)  # A daemon that was killed leaves it behind.
    try:
        is_enabled = config.stats.cadvisor and not _find_dockerd()
        if is_enabled and not _is_main_socket(config) and _remove_stale_socket():
            SOCKET_PATH.parent.mkdir(0o711, exist_ok=True)
            bind_socket(_get_private_path(config))
            SOCKET_PATH.hardlink_to(_get_private_path(config))  # fails if containerd was faster
    except (OSError, StartupError) as error:
        return str(_create_warning(config, f"cannot create {SOCKET_PATH}: {error}"))
    warning = check_socket(config)
    return str(warning) if warning else None


def remove_socket(config: Config) -> None:
    """Remove the socket of the daemon with `config`, or the symlink that release 0.1.0 created."""
    with suppress(OSError):
        if _is_own_socket(config) or SOCKET_PATH.readlink() == config.socket.absolute():
            SOCKET_PATH.unlink()
    with suppress(OSError):
        _get_private_path(config).unlink()


def check_socket(config: Config) -> DiagnosedError | None:
    """Return why cAdvisor will not find the daemon with `config`, or None if it will."""
    if not config.stats.cadvisor:
        return DiagnosedError(
            "stats.cadvisor is off, so kubelet lacks pod labels and network metrics",
            suggested_fix="turn it on and restart the daemon to get them",
        )
    if _is_own_socket(config) or _is_main_socket(config):
        return None
    if dockerd := _find_dockerd():
        return _create_warning(
            config, f"{SOCKET_PATH} is not created, because {dockerd} would use it as containerd"
        )
    if os.path.lexists(SOCKET_PATH):
        return _create_warning(config, f"{SOCKET_PATH} belongs to another program")
    return _create_warning(config, f"{SOCKET_PATH} is missing until the daemon next starts")


def _create_warning(config: Config, cause: str) -> DiagnosedError:
    return DiagnosedError(
        cause,
        suggested_fix=f"start kubelet with --containerd={config.socket}, "
        "or it lacks pod labels and network metrics",
    )


def _get_private_path(config: Config) -> Path:
    """The lock on `config.socket` makes this name exclusive too."""
    checksum = zlib.crc32(os.fsencode(config.socket.absolute()))
    return SOCKET_PATH.with_name(f"{layout.CONTAINERD_SOCKET_PRIVATE_PREFIX}{checksum:08x}")


def _is_own_socket(config: Config) -> bool:
    with suppress(OSError):
        return os.path.samestat(SOCKET_PATH.lstat(), _get_private_path(config).lstat())
    return False


def _is_main_socket(config: Config) -> bool:
    return os.path.realpath(SOCKET_PATH) == os.path.realpath(config.socket)


def _remove_stale_socket() -> bool:
    """Remove a socket or symlink without a listener. Return whether the path is now free."""
    try:
        initial_stat = SOCKET_PATH.lstat()
    except FileNotFoundError:
        return True
    if stat.S_ISSOCK(initial_stat.st_mode) and time.time() - initial_stat.st_ctime < 1:
        time.sleep(0.1)  # a containerd may be between its bind and its listen
    is_replaceable = stat.S_ISSOCK(initial_stat.st_mode) or stat.S_ISLNK(initial_stat.st_mode)
    if not is_replaceable or is_socket_listening(SOCKET_PATH):
        return False
    if SOCKET_PATH.lstat().st_ctime_ns != initial_stat.st_ctime_ns:
        return False  # a containerd has just started
    SOCKET_PATH.unlink()
    return True


def _find_dockerd() -> str | None:
    paths = (
        f"{directory}/dockerd" for directory in (*os.get_exec_path(), *_EXECUTABLE_DIRECTORIES)
    )
    return next(filter(os.path.isfile, paths), None)
