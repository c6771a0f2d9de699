"""Turning a process into the reaper. The exec discards the modules that this one imports."""

import fcntl
import marshal
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
lazy from typing import NoReturn

from cri_shim import layout
from cri_shim.keeper import protocol
from cri_shim.keeper.transport import listen_on_path
from cri_shim.linux import syscalls
from cri_shim.linux.interpreter import build_python_command

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    """Fork a reaper, and return once the keeper's socket listens.

    The arguments are the keeper's directory, and the cgroup directories to join.
    """
    keeper_directory, *cgroup_directories = sys.argv[1:]
    os.chdir(keeper_directory)
    lock_fd = os.open(layout.LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o600)
    fcntl.flock(lock_fd, fcntl.LOCK_EX)  # the previous keeper or reaper may still be exiting
    with suppress(FileNotFoundError):
        os.unlink(layout.KEEPER_SOCKET_FILE)
    listener_fd = listen_on_path(f"./{layout.KEEPER_SOCKET_FILE}", socket.SOCK_SEQPACKET)
    log_fd = os.open(layout.KEEPER_ERROR_LOG_FILE, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600)
    if os.fork():
        return
    os.setsid()
    os.dup2(log_fd, 1)
    os.dup2(log_fd, 2)
    _configure_process(cgroup_directories)
    fds = {protocol.LOCK_FD: lock_fd, protocol.LISTENER_FD: listener_fd}
    become_reaper(
        {(protocol.FD_ENTRY, protocol.KEEPER_OWNER, name): [fd] for name, fd in fds.items()}
    )


def become_reaper(entries: dict[protocol.ReaperEntry, list[int]]) -> NoReturn:
    """Execute the reaper in this process, passing it `entries` and their descriptors on stdin."""
    syscalls.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(protocol.RESTART_KEEPER_SIGNAL, signal.SIG_IGN)  # until the reaper handles it
    for fds in entries.values():
        for fd in fds:
            os.set_inheritable(fd, True)
    entries_fd = syscalls.memfd_create("entries")
    os.pwrite(entries_fd, marshal.dumps(entries), 0)
    os.dup2(entries_fd, 0)
    with open(layout.LOCK_FILE, "w") as lock_file:
        lock_file.write(str(os.getpid()))
    os.execv(sys.executable, build_python_command("cri_shim.keeper.reaper", os.getcwd()))


def _configure_process(cgroup_directories: list[str]) -> None:
    """Raise RLIMIT_NOFILE, lower the OOM score and join `cgroup_directories`.

    A nested or rootless node denies the last two, and must still work.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score_file:
        score_file.write("-999")
    for directory in cgroup_directories:
        with suppress(OSError):
            os.makedirs(directory, exist_ok=True)
            with open(f"{directory}/cgroup.procs", "w") as procs_file:
                procs_file.write("0")
