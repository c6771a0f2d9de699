"""Exclusive use of the root directory, the state directory and the socket."""

import fcntl
import os
import socket
import stat
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from cri_shim import layout
from cri_shim.config.settings import Config
from cri_shim.errors import StartupError
from cri_shim.linux.filesystem import closing_fd

_MAX_SOCKET_PATH_BYTES = 107


class _LockFile(NamedTuple):
    path: Path
    description: str
    flag: str


def check_locks_available(config: Config) -> None:
    """Raise `StartupError` if the paths of `config` are in use or unusable. Create nothing."""
    _validate_user_and_paths(config)
    with ExitStack() as stack:
        for lock in _list_lock_files(config):
            if lock.path.exists():
                _acquire_lock(lock, stack)
    _check_socket_available(config.socket)


def check_ownership(config: Config) -> None:
    """Raise `StartupError` if the daemon would delete foreign data in a directory of `config`."""
    for directory, flag, names, markers in (
        (config.root, "--root", layout.ROOT_COLLECTED_DIRECTORIES, layout.ROOT_MARKERS),
        (config.state, "--state", layout.STATE_COLLECTED_DIRECTORIES, layout.STATE_MARKERS),
    ):
        conflicts = [name for name in names if os.path.lexists(directory / name)]
        if conflicts and not any(os.path.lexists(directory / name) for name in markers):
            raise StartupError(
                f"{directory} is not cri-shim's, but already contains {', '.join(conflicts)}, "
                "whose contents cri-shim would delete",
                suggested_fix=f"move that away, or give another {flag}",
            )


def acquire_locks(config: Config, stack: ExitStack) -> None:
    """Lock the paths of `config` until `stack` closes. Raises `StartupError`."""
    _validate_user_and_paths(config)
    check_ownership(config)  # before the lock files, which are markers, are created
    try:
        for lock in _list_lock_files(config):
            # The OCI runtime traverses it as a user namespace's root, an unprivileged user.
            lock.path.parent.mkdir(0o711, parents=True, exist_ok=True)
            _acquire_lock(lock, stack)
        _check_socket_available(config.socket)
    except OSError as error:
        raise StartupError(f"cannot use {error.filename}: {error.strerror}") from error


def _validate_user_and_paths(config: Config) -> None:
    if os.geteuid() != 0:
        raise StartupError(
            "cri-shim must run as root",
            suggested_fix="use sudo, or `cri-shim rootless` for a node without root",
        )
    if len(os.fsencode(config.socket)) > _MAX_SOCKET_PATH_BYTES:
        raise StartupError(
            f"the socket path {config.socket} is over {_MAX_SOCKET_PATH_BYTES} bytes",
            suggested_fix="give a shorter --socket",
        )
    if set(",:") & set(str(config.state)):
        raise StartupError(
            f"runc and crun cannot use the directory {config.state}",
            suggested_fix="give a --state without a comma or a colon",
        )


def _list_lock_files(config: Config) -> list[_LockFile]:
    directories = {config.state: "--state", config.root: "--root"}
    return [
        _LockFile(Path(f"{config.socket}.lock"), f"the socket {config.socket}", "--socket"),
        *(
            _LockFile(directory / layout.LOCK_FILE, f"the directory {directory}", flag)
            for directory, flag in directories.items()
        ),
    ]


def _acquire_lock(lock: _LockFile, stack: ExitStack) -> None:
    fd = stack.enter_context(closing_fd(os.open(lock.path, os.O_CREAT | os.O_NOFOLLOW, 0o600)))
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(
            f"{lock.description} is in use: another cri-shim is already running and holds the lock "
            f"{lock.path}",
            suggested_fix=f"stop it, or give this one another {lock.flag}",
        ) from None


def _check_socket_available(path: Path) -> None:
    """Raise `StartupError` if `path` is in use: gRPC would replace it silently."""
    with suppress(FileNotFoundError):
        if not stat.S_ISSOCK(path.stat().st_mode):
            raise StartupError(
                f"{path} exists and is not a socket", suggested_fix="give another --socket"
            )
        if is_socket_listening(path):
            raise StartupError(
                f"the socket {path} is in use by another program",
                suggested_fix="stop it, or give another --socket",
            )


def is_socket_listening(path: Path) -> bool:
    """Return whether a process listens on the Unix socket at `path`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(str(path))
        except ConnectionRefusedError, FileNotFoundError:
            return False
        except BlockingIOError:  # its backlog is full
            pass
    return True
