"""Detection of a container's OOM kill, even after its cgroup was deleted.

systemd deletes a cgroup as soon as it is empty. On cgroup v2 the parent's counter includes its
kills. On cgroup v1 an eventfd counts the cgroup's OOM events, plus one for its deletion.
"""

import os

from cri_shim.cgroups.oom_counter import read_oom_kill_count
from cri_shim.keeper import procfs
from cri_shim.keeper.protocol import ContainerProcessState
from cri_shim.keeper.transport import close_fds

_INITIAL_PID_NAMESPACE = "pid:[4026531836]"


def subscribe_to_events(counter_path: str, *, create_scope: bool) -> int | None:
    """Return an eventfd for the OOM events of the v1 cgroup of `counter_path`, if it exists.

    `create_scope` creates a systemd scope's directory ahead of systemd, so that a container that
    is killed before its runtime has exited is covered.
    """
    directory, file_name = os.path.split(counter_path)
    if file_name != "memory.oom_control" or (create_scope and not directory.endswith(".scope")):
        return None
    fds: list[int] = []
    try:
        if create_scope:
            os.mkdir(directory)
        fds.append(os.open(counter_path, os.O_RDONLY))
        fds.append(os.eventfd(0))
        with open(f"{directory}/cgroup.event_control", "wb", buffering=0) as control_file:
            control_file.write(b"%d %d" % (fds[1], fds[0]))
        if not create_scope:
            kill_count = read_oom_kill_count(counter_path)
            if kill_count is None:
                return None
            os.eventfd_write(fds[1], kill_count)
        return fds.pop()
    except OSError:
        return None
    finally:
        close_fds(fds)


def detect_kill(state: ContainerProcessState, eventfd: int | None) -> bool | None:
    """Return whether the container of `state` was OOM-killed, or None if that is not yet known.

    None means that `eventfd` has counted one event. That is the cgroup's deletion, or an OOM kill
    if the deletion's event is still to come.
    """
    if (kill_count := read_oom_kill_count(state.oom_counter)) is not None:
        return kill_count > 0
    event_count = 0 if eventfd is None else _peek_event_count(eventfd)
    pod_kill_count = read_oom_kill_count(state.pod_oom_counter) or 0
    has_new_pod_kill = pod_kill_count > state.initial_pod_oom_kill_count
    if event_count > 1 or has_new_pod_kill or _is_kill_logged(state):
        return True
    return None if event_count else False


def _peek_event_count(eventfd: int) -> int:
    """Read the count from fdinfo, because read() would reset it for the next keeper."""
    fields = procfs.read_text(f"/proc/self/fdinfo/{eventfd}").partition("eventfd-count:")[2].split()
    return int(fields[0], 16) if fields else 0


def _is_kill_logged(state: ContainerProcessState) -> bool:
    """Search /dev/kmsg, because a node-wide OOM kill raises no cgroup event.

    The kernel logs the cgroup of at most ten victims in five seconds, but always their pids in the
    initial namespace.
    """
    try:
        has_host_pids = os.readlink("/proc/self/ns/pid") == _INITIAL_PID_NAMESPACE
        kmsg_fd = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        while True:
            try:
                line = os.read(kmsg_fd, 8192)
            except BrokenPipeError:  # newer records have overwritten the next
                continue
            except OSError:  # EAGAIN after the last record
                return False
            if not line:
                return False
            if matches_kill(line, state, has_host_pids=has_host_pids):
                return True
    finally:
        os.close(kmsg_fd)


def matches_kill(line: bytes, state: ContainerProcessState, *, has_host_pids: bool) -> bool:
    """Return whether `line` of /dev/kmsg reports an OOM kill in the container of `state`.

    Pids are compared only if `has_host_pids`, which means that this is the initial PID namespace.
    """
    header, _, message = line.partition(b";")
    if message.startswith(b"oom-kill:"):
        return state.id.encode() in message.partition(b",task_memcg=")[2].partition(b",task=")[0]
    cause, is_victim, _ = message.partition(b": Killed process %d (" % state.pid)
    return (
        has_host_pids
        and bool(is_victim)
        and cause in (b"Out of memory", b"Memory cgroup out of memory")
        and int(header.split(b",")[2]) * 1000 >= state.launched_monotonic
    )
