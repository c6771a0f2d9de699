"""The messages that the daemon, the keeper and the reaper exchange, and the keeper's stored state.

Daemon and keeper, on the keeper's socket:

    request        (request_id, operation, arguments)
    reply          (request_id, REPLY_PROGRESS | REPLY_RESULT | REPLY_ERROR, value)
    notification   (NOTIFICATION_ID, notification type, value)

Keeper and reaper, on REAPER_CHANNEL_FD: (message type, value).

A reaper runs until the node is drained, and a new daemon must be able to restart any release's
keeper. Values under a "Frozen" heading therefore never change, whatever their constants are called.
"""

lazy from typing import Any

from cri_shim.keeper.minimal_stdlib import signal

VERSION = 2
"""The version of the parts that are not frozen. Release 0.1.0 reports none, which means 1."""

# Frozen: framing. Each SOCK_SEQPACKET packet is one marshalled message.
MARSHAL_VERSION = 4
MAX_MESSAGE_BYTES = 1 << 16

# Frozen: the exchange between a daemon and another release's keeper.
HANDSHAKE = "hello"
RESTART = "retire"
BUILD_KEY = "build"
PID_KEY = "pid"
VERSION_KEY = "version"
REPLY_RESULT = "result"
REPLY_ERROR = "error"
NOTIFICATION_ID = 0
NOTIFY_PROCESS_STATE = "record"
"""The value is `ContainerProcessState.to_fields()`. It can precede the reply to HANDSHAKE."""
NOTIFY_NETNS_THREAD = "parked"
"""The value is a thread's name. Release 0.1.0 lists these under the same key in its handshake."""

# Daemon and keeper of one VERSION. `Keeper` documents each operation's arguments.
PING = "ping"
START_CONTAINER = "start_container"
SIGNAL_CONTAINER = "signal_container"
DELETE_CONTAINER = "delete_container"
REOPEN_LOG = "reopen_log"
CLOSE_STDIN = "close_stdin"
EXEC = "exec"
ATTACH = "attach"
START_NETNS_THREAD = "start_netns_thread"
STOP_NETNS_THREAD = "stop_netns_thread"
STORE_NODE_FDS = "store_node_fds"
LOAD_NODE_FDS = "load_node_fds"
REMOVE_NODE_FDS = "remove_node_fds"
CANCEL = "cancel"
"""Has the `request_id` of the request to cancel, and no reply."""
REPLY_PROGRESS = "progress"
NOTIFY_LOG_DROPPED = "log_dropped"
"""The value is (container id, byte count)."""

# Frozen: keeper to reaper. A reaper ignores message types that it does not know.
REAPER_CHANNEL_FD = 3
STORE_ENTRY = "keep"
"""The value is an FD_ENTRY, and its descriptor is attached."""
REMOVE_ENTRY = "drop"
SYNC = "sync"
"""The value is a token, which SYNCED returns after the entries of all exited children."""
ENTER_NETNS = "park"
"""The value is a thread's name, and a network namespace is attached."""
DETACH = "detach"
"""Close the channel, and start the next keeper before this one exits. Not in release 0.1.0."""
IDLE_EXIT_STATUS = 0
"""The keeper's exit status that makes the reaper exit too. Any other restarts the keeper."""

# Frozen: daemon to reaper. The reaper's pid is in the lock file. It starts the keeper's command
# line from `layout.KEEPER_COMMAND_FILE`, which is a marshalled list.
RESTART_KEEPER_SIGNAL = signal.SIGUSR1

# Frozen: reaper to keeper. A new keeper gets every entry, and then SYNCED with the token None.
ENTRY = "entry"
SYNCED = "synced"

# Frozen: the reaper's entries. Each is a tuple that starts with one of these types.
type ReaperEntry = tuple[Any, ...]
FD_ENTRY = "fd"
"""(FD_ENTRY, owner, name), where the owner is a container id, KEEPER_OWNER or NODE_OWNER."""
EXIT_ENTRY = "exit"
"""See `ProcessExit`."""
NETNS_THREAD_ENTRY = "parked"
"""(NETNS_THREAD_ENTRY, name, thread id). Removing it ends the thread. Thread id 0 means failure."""

# Frozen: the names in FD_ENTRY entries.
KEEPER_OWNER = ""
NODE_OWNER = "node"
"""Descriptors that a daemon leaves for the next one, under names of its choice."""
LOCK_FD = "lock"
LISTENER_FD = "listener"
STDIN_FD = "stdin"
STDOUT_FD = "stdout"
STDERR_FD = "stderr"
TERMINAL_FD = "terminal"
CONSOLE_SOCKET_FD = "console"
PROCESS_FD = "process"
OOM_EVENTS_FD = "oom_events"
LOG_BARRIER_FD = "log_barrier"

# Frozen: the keys of ContainerProcessState in record files and messages. Attributes may be renamed.
_ATTRIBUTE_BY_KEY = {
    "id": "id",
    "log_path": "log_path",
    "log_bytes_per_second": "log_bytes_per_second",
    "tty": "tty",
    "stdin": "stdin",
    "create_only": "is_create_only",
    "oom_counter": "oom_counter",
    "pod_oom_counter": "pod_oom_counter",
    "pod_oom_kills": "initial_pod_oom_kill_count",
    "launched_at": "launched_at",
    "launched_monotonic": "launched_monotonic",
    "pipes": "pipe_inodes",
    "pid": "pid",
    "identity": "start_id",
    "killed": "was_sent_sigkill",
    "unrecorded_dropped_bytes": "unrecorded_dropped_bytes",
    "finished_at": "finished_at",
    "launch_error": "launch_error",
    "exit_code": "exit_code",
    "oom_killed": "oom_killed",
}


class ProcessExit:
    """The decoded form of an EXIT_ENTRY, which the reaper creates for each process it reaps."""

    __slots__ = ("monotonic_ns", "pid", "time_ns", "wait_status")

    def __init__(self, pid: int, wait_status: int, time_ns: int, monotonic_ns: int) -> None:
        self.pid = pid
        self.wait_status = wait_status
        self.time_ns = time_ns
        self.monotonic_ns = monotonic_ns

    def to_entry(self) -> ReaperEntry:
        """Return the frozen tuple form."""
        return EXIT_ENTRY, self.pid, self.wait_status, self.time_ns, self.monotonic_ns


class ContainerProcessState:
    """A container's process state. Later releases read it, so a new field needs a default."""

    id: str
    log_path: str = ""
    log_bytes_per_second: int = 0
    tty: bool = False
    stdin: bool = False
    is_create_only: bool = False
    """Whether the command is the runtime's `create`, after which the daemon runs `start`."""
    oom_counter: str = ""
    """The path of the cgroup file that counts the container's OOM kills."""
    pod_oom_counter: str = ""
    """The same file of the parent cgroup, because systemd deletes a cgroup once it is empty."""
    initial_pod_oom_kill_count: int = 0

    launched_at: int = 0
    launched_monotonic: int = 0
    pipe_inodes: dict[str, int] = {}  # noqa: RUF012
    """By stream name. A keeper under a new reaper reopens the pipes by these."""
    pid: int = 0
    start_id: str = ""
    """Distinguishes the process from a later one with the same pid. Empty means that it exited."""
    was_sent_sigkill: bool = False
    unrecorded_dropped_bytes: int = 0
    """Output that the previous keeper dropped, and could not record in the log."""

    finished_at: int = 0
    launch_error: str = ""
    exit_code: int | None = None
    """None with `finished_at` set means that the kernel no longer had the exit status."""
    oom_killed: bool = False

    def __init__(self, fields: dict[str, Any]) -> None:
        """Load `fields`, which has the frozen keys. Unknown keys are ignored."""
        for key, attribute in _ATTRIBUTE_BY_KEY.items():
            if key in fields:
                setattr(self, attribute, fields[key])

    def to_fields(self) -> dict[str, Any]:
        """Return the attributes by their frozen keys."""
        return {key: getattr(self, attribute) for key, attribute in _ATTRIBUTE_BY_KEY.items()}
