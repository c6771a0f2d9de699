"""The daemon's log on stderr: text on a terminal, and JSON otherwise."""

import logging
import os
import stat
import threading
from collections import deque
from collections.abc import Callable
from typing import override

import structlog
from structlog.typing import EventDict, Processor

from cri_shim.audit import redaction

_STDERR = 2
_MAX_BACKLOG_LINES = 2000
_MAX_BACKLOG_BYTES = 4 << 20
_FLUSH_TIMEOUT_SECONDS = 1
_FILE_WRITE_TIMEOUT_SECONDS = 0.02
_REDACTED_KEYS = ("error", "exception")
_JSON_RENDERER = structlog.processors.JSONRenderer(default=str)


class _StderrSink:
    """Writes lines in a thread, so that a blocked or failing stderr does not affect requests.

    A pipe, socket or terminal blocks until it is read, and a file blocks on a frozen filesystem.
    """

    def __init__(self) -> None:
        self.dropped_line_count = 0
        self._backlog: deque[bytes] = deque()  # the first line is being written
        self._backlog_bytes = 0
        self._condition = threading.Condition()
        self._is_file = stat.S_ISREG(os.fstat(_STDERR).st_mode)
        threading.Thread(target=self._drain_backlog, name="log", daemon=True).start()

    def write_line(self, line: str) -> None:
        """Queue `line`, or count it as dropped if the backlog is full."""
        data = f"{line}\n".encode(errors="replace")
        with self._condition:
            if (
                len(self._backlog) >= _MAX_BACKLOG_LINES
                or self._backlog_bytes + len(data) > _MAX_BACKLOG_BYTES
            ):
                self.dropped_line_count += 1
                return
            self._backlog.append(data)
            self._backlog_bytes += len(data)
            self._condition.notify_all()
            # A responsive file has the line before the RPC returns. A blocked one delays one line.
            if self._is_file and len(self._backlog) == 1:
                self._wait_until_drained(_FILE_WRITE_TIMEOUT_SECONDS)

    # structlog calls the method that is named for the level.
    debug = info = warning = error = critical = exception = write_line

    def close(self) -> None:
        """Wait up to `_FLUSH_TIMEOUT_SECONDS` for the backlog to be written."""
        with self._condition:
            self._wait_until_drained(_FLUSH_TIMEOUT_SECONDS)

    def _wait_until_drained(self, timeout: float) -> None:
        self._condition.wait_for(lambda: not self._backlog, timeout)

    def _drain_backlog(self) -> None:
        reported_count = 0
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._backlog)
            is_written = _write_to_stderr(self._backlog[0])
            lost_count = self.dropped_line_count - reported_count
            if is_written and lost_count and len(self._backlog) == 1:
                reported_count += lost_count
                structlog.get_logger().warning("log lines were dropped", lines_lost=lost_count)
            with self._condition:
                self._backlog_bytes -= len(self._backlog.popleft())
                self.dropped_line_count += not is_written
                self._condition.notify_all()


class _LibraryLogHandler(logging.Handler):
    """Forwards the records of the `logging` module to structlog."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError":
            return  # gRPC could not reply to a client that has disconnected
        structlog.get_logger().log(
            record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info
        )


sink = _StderrSink()
field_providers: list[Callable[[EventDict], None]] = []
"""Each is called with every entry, from any thread, and may add fields to it."""


def configure_logging(level: str) -> None:
    """Send structlog's records from `level` up, and libraries' warnings, to `sink`."""
    renderer: Processor = _render_json
    if os.isatty(_STDERR):
        renderer = structlog.dev.ConsoleRenderer(
            # The default formatter prints local variables, which may be credentials.
            exception_formatter=structlog.dev.plain_traceback,
            repr_native_str=True,  # escape control characters in names
        )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            _add_provided_fields,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            _redact_errors,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: sink,
    )
    logging.basicConfig(handlers=[_LibraryLogHandler()], force=True)
    logging.captureWarnings(True)


def _write_to_stderr(data: bytes) -> bool:
    try:
        while data:
            data = data[os.write(_STDERR, data) :]
    except OSError:
        return False
    return True


def _add_provided_fields(logger: object, method: str, entry: EventDict) -> EventDict:
    for add_fields in field_providers:
        add_fields(entry)
    return entry


def _redact_errors(logger: object, method: str, entry: EventDict) -> EventDict:
    """Remove the current RPC's secrets from the error text in `entry`."""
    for key in _REDACTED_KEYS:
        if isinstance(text := entry.get(key), str):
            entry[key] = redaction.redact_text(text, redaction.current_secrets.get()())
    return entry


def _render_json(logger: object, method: str, entry: EventDict) -> str | bytes:
    """Render `entry` with its timestamp, level and event first, for human readers."""
    leading = {key: entry.pop(key) for key in ("timestamp", "level", "event") if key in entry}
    return _JSON_RENDERER(logger, method, leading | dict(entry))
