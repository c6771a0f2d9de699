"""The `cri-shim exec` command."""

import os
import queue
import select
import signal
import sys
import termios
import threading
import tty as terminal_modes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import grpc

from cri_shim.api import admin_pb2 as admin
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.cli.connection import connect_to_daemon, socket_option

_STDIN = 0
_OUTPUT_FDS = {"stdout": 1, "stderr": 2}
_READ_BYTES = 1 << 20
_EOF_CHARACTER = b"\x04"
_FAILURE_EXIT_CODE = 125  # as docker, chroot and timeout use it
_FORWARDED_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@socket_option
@click.option(
    "--user",
    "-u",
    metavar="USER[:GROUP]",
    help="Names from the container's /etc/passwd and /etc/group, or IDs.  "
    "[default: the container's user]",
)
@click.option("--interactive", "-i", is_flag=True, help="Pass standard input to the command.")
@click.option("--tty", "-t", is_flag=True, help="Give the command a terminal.")
@click.argument("container")
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1)
def command(
    socket: Path,
    user: str | None,
    interactive: bool,
    tty: bool,
    container: str,
    arguments: tuple[str, ...],
) -> None:
    """Run COMMAND in CONTAINER, which is an ID or a unique prefix of one.

    The exit status is the command's, or 125 if it could not be run.
    """
    if not (argv := arguments[1:] if arguments[:1] == ("--",) else arguments):
        raise click.UsageError("COMMAND is missing")
    if arguments[0] != "--" and arguments[0].startswith("-"):
        raise click.UsageError(f"the option {arguments[0]} must come before CONTAINER")
    if user == "":  # as from an unset variable, which must not mean the container's user
        raise click.BadParameter("it is empty", param_hint="--user")
    try:
        request = admin.RunCommandRequest(
            container_id=container,
            command=argv,
            user=user,
            stdin=interactive,
            tty=tty,
            size=_get_terminal_size() if tty else None,
        )
    except UnicodeEncodeError:
        raise click.UsageError("an argument is not valid UTF-8, which the runtime needs") from None
    try:
        with connect_to_daemon(socket) as channel:
            sys.exit(_run_session(AdminStub(channel), request))  # type: ignore[no-untyped-call]
    except click.ClickException as error:
        error.show()
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    sys.exit(_FAILURE_EXIT_CODE)


def _run_session(stub: AdminStub, request: admin.RunCommandRequest) -> int:
    events = stub.RunCommand(request)
    controller = _Controller(stub, next(events).session_id)
    with ExitStack() as stack:
        if request.tty and request.stdin and os.isatty(_STDIN):
            stack.enter_context(_set_raw_mode(_STDIN))
        controller.start_forwarding(request)
        for event in events:
            if (field_name := event.WhichOneof("event")) in _OUTPUT_FDS:
                _write_output(_OUTPUT_FDS[field_name], getattr(event, field_name))
    return int(event.exit_code)


class _Controller:
    """Forwards input and signals, in a thread each, so that unread input delays no signal."""

    def __init__(self, stub: AdminStub, session_id: str) -> None:
        self._stub = stub
        self._session_id = session_id
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe in a signal handler

    def start_forwarding(self, request: admin.RunCommandRequest) -> None:
        for signal_number in _FORWARDED_SIGNALS + (signal.SIGWINCH,) * request.tty:
            if signal.getsignal(signal_number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(signal_number, lambda number, _: self._signals.put(number))
        if request.tty:
            self._signals.put(signal.SIGWINCH)  # The size may have changed since the request.
        threading.Thread(target=self._forward_signals, daemon=True).start()
        if request.stdin:
            threading.Thread(target=self._forward_stdin, args=(request.tty,), daemon=True).start()

    def _forward_signals(self) -> None:
        while True:
            if (signal_number := self._signals.get()) != signal.SIGWINCH:
                self._send_action(signal=signal_number)
            elif size := _get_terminal_size():
                self._send_action(size=size)

    def _forward_stdin(self, has_terminal: bool) -> None:
        last_data = b"\n"
        with suppress(OSError):  # A closed descriptor or a hung-up terminal ends the input.
            while select.select([_STDIN], [], []) and (data := os.read(_STDIN, _READ_BYTES)):
                self._send_action(stdin=data)
                last_data = data
        # A terminal's input cannot be closed. After a partial line, the first EOF only flushes it.
        eof_count = 1 if last_data.endswith(b"\n") else 2
        self._send_action(stdin=_EOF_CHARACTER * eof_count if has_terminal else b"")

    def _send_action(self, **action: Any) -> None:
        with suppress(grpc.RpcError, ValueError):  # The session has ended, or the channel closed.
            self._stub.ControlCommand(
                admin.ControlCommandRequest(session_id=self._session_id, **action)
            )


def _get_terminal_size() -> admin.TerminalSize | None:
    for fd in filter(os.isatty, range(3)):
        width, height = os.get_terminal_size(fd)
        if width and height:
            return admin.TerminalSize(width=width, height=height)
    return None


def _write_output(fd: int, data: bytes) -> None:
    while data:
        select.select([], [fd], [])  # Another process may have made it non-blocking.
        data = data[os.write(fd, data) :]


@contextmanager
def _set_raw_mode(fd: int) -> Iterator[None]:
    original_mode = terminal_modes.setraw(fd, termios.TCSANOW)  # keeps what was typed ahead
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal has hung up.
            termios.tcsetattr(fd, termios.TCSADRAIN, original_mode)
