"""Access through /proc and pidfds to processes that are not the keeper's children."""

import errno
import fcntl
import os
import time

from cri_shim.linux.boot_id import read_boot_id

NO_SUCH_PROCESS_ERRNOS = (errno.ESRCH, errno.EINVAL, errno.ENOENT)
"""The errors of pidfd_open for a process that has exited, which differ between kernels."""
# Indexes in /proc/PID/stat, counted from the state field.
_PARENT_PID_INDEX = 1
_START_TIME_INDEX = 19
_EXIT_STATUS_INDEX = 49
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 0x8
_PIDFD_EXIT_CODE_INDEX = 15  # in struct pidfd_info, as 32-bit words


def read_text(path: str) -> str:
    """Return the text of the file at `path`, or "" if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def read_start_id(pid: int) -> str:
    """Return a string that differs for any two processes with this `pid`, or "" if there is none.

    The string is stored in record files, so its format is frozen.
    """
    fields = _read_stat_fields(pid)
    return f"{read_boot_id()}\n{fields[_START_TIME_INDEX]}" if fields else ""


def read_start_time(pid: int) -> float | None:
    """Return when process `pid` started, in seconds since the epoch, or None if there is none."""
    if not (fields := _read_stat_fields(pid)):
        return None
    boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return boot_time + int(fields[_START_TIME_INDEX]) / os.sysconf("SC_CLK_TCK")


def read_parent_pid(pid: int) -> int:
    """Return the parent of process `pid`, or 0 if there is no such process."""
    fields = _read_stat_fields(pid)
    return int(fields[_PARENT_PID_INDEX]) if fields else 0


def read_command_name(pid: int) -> str:
    """Return the `comm` of process `pid`, or "" if there is no such process."""
    return read_text(f"/proc/{pid}/comm")


def list_pids() -> list[int]:
    """Return the pid of every process."""
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def has_argument(pid: int, argument: str) -> bool:
    """Return whether `argument` is in the command line of process `pid`."""
    return argument in read_text(f"/proc/{pid}/cmdline").split("\0")


def read_wait_status(pid: int, expected_start_id: str, pidfd: int | None) -> int | None:
    """Return the wait status of process `pid`, or None if the kernel no longer has it.

    It is available while the process with `expected_start_id` is a zombie or, from Linux 6.15,
    while `pidfd` is open.
    """
    fields = _read_stat_fields(pid)
    if fields and fields[0] == "Z" and read_start_id(pid) == expected_start_id:
        return int(fields[_EXIT_STATUS_INDEX])
    if pidfd is None:
        return None
    info = memoryview(bytearray(64)).cast("I")
    info[0] = _PIDFD_INFO_EXIT
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
    except OSError:
        return None
    return info[_PIDFD_EXIT_CODE_INDEX] if info[0] & _PIDFD_INFO_EXIT else None


def reopen_pipe(inode: int, likely_pid: int) -> int | None:
    """Open a read end of the pipe `inode` through any process, trying `likely_pid` first."""
    for pid in (likely_pid, *list_pids()):
        for path in _list_fd_paths(pid):
            try:
                if os.readlink(path) != f"pipe:[{inode}]":
                    continue
                path_fd = os.open(path, os.O_PATH)  # the number may have been reused since
            except OSError:
                continue
            try:
                if os.readlink(f"/proc/self/fd/{path_fd}") == f"pipe:[{inode}]":
                    return os.open(f"/proc/self/fd/{path_fd}", os.O_RDONLY | os.O_NONBLOCK)
            finally:
                os.close(path_fd)
    return None


def _list_fd_paths(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")]
    except OSError:
        return []


def set_oom_score_adj(pid: int, score: int) -> None:
    """Set the oom_score_adj of process `pid` to `score`, if that is permitted."""
    try:
        with open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"%d" % score)
    except OSError:  # it has exited, or `score` is below what an unprivileged node may set
        return


def _read_stat_fields(pid: int) -> list[str]:
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
