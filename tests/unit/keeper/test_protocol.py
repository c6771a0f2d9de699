"""The frozen values, which running reapers and keepers of earlier releases depend on."""

from cri_shim import layout
from cri_shim.keeper import protocol
from cri_shim.keeper.protocol import ContainerProcessState, ProcessExit


def test_frozen_constants_have_their_released_values():
    expected = {
        "MARSHAL_VERSION": 4,
        "MAX_MESSAGE_BYTES": 65536,
        "HANDSHAKE": "hello",
        "RESTART": "retire",
        "BUILD_KEY": "build",
        "PID_KEY": "pid",
        "VERSION_KEY": "version",
        "REPLY_RESULT": "result",
        "REPLY_ERROR": "error",
        "NOTIFICATION_ID": 0,
        "NOTIFY_PROCESS_STATE": "record",
        "NOTIFY_NETNS_THREAD": "parked",
        "REAPER_CHANNEL_FD": 3,
        "STORE_ENTRY": "keep",
        "REMOVE_ENTRY": "drop",
        "SYNC": "sync",
        "ENTER_NETNS": "park",
        "DETACH": "detach",
        "IDLE_EXIT_STATUS": 0,
        "ENTRY": "entry",
        "SYNCED": "synced",
        "FD_ENTRY": "fd",
        "EXIT_ENTRY": "exit",
        "NETNS_THREAD_ENTRY": "parked",
        "KEEPER_OWNER": "",
        "LOCK_FD": "lock",
        "LISTENER_FD": "listener",
        "STDIN_FD": "stdin",
        "STDOUT_FD": "stdout",
        "STDERR_FD": "stderr",
        "TERMINAL_FD": "terminal",
        "CONSOLE_SOCKET_FD": "console",
        "PROCESS_FD": "process",
        "OOM_EVENTS_FD": "oom_events",
        "LOG_BARRIER_FD": "log_barrier",
        "RESTART_KEEPER_SIGNAL": 10,
    }
    assert {name: getattr(protocol, name) for name in expected} == expected
    assert layout.KEEPER_COMMAND_FILE == "command"


def test_an_exit_entry_has_the_released_field_order():
    exited = ProcessExit(pid=1, wait_status=2, time_ns=3, monotonic_ns=4)
    assert exited.to_entry() == ("exit", 1, 2, 3, 4)
    assert ProcessExit(1, 2, 3, 4).to_entry() == exited.to_entry()


def test_the_stored_keys_of_a_record_do_not_change():
    keys = """id log_path tty stdin oom_counter pod_oom_counter pod_oom_kills launched_at
        launched_monotonic pipes pid identity killed finished_at launch_error exit_code oom_killed
        unrecorded_dropped_bytes create_only log_bytes_per_second"""
    fields = {key: index for index, key in enumerate(keys.split())}
    assert ContainerProcessState(fields).to_fields() == fields
    assert len(ContainerProcessState.__annotations__) == len(fields)
