"""Counting repeated ExecSync commands, such as probes, which would fill the audit log."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cri_shim.audit.fields import SessionResult

# Past these limits a command is recorded on every run instead of counted.
MAX_TRACKED_COMMANDS = 2048
MAX_COMMAND_LENGTH = 16 << 10

type CommandKey = tuple[str, ...]  # a container's id, and then the command


@dataclass(slots=True)
class RepeatedCommand:
    """A command that has been recorded once for its container, and its runs since then."""

    audit_fields: dict[str, object]
    result_counts: Counter[str] = field(default_factory=Counter)
    running_count: int = 0

    @property
    def is_idle(self) -> bool:
        return not (self.result_counts or self.running_count)

    @contextmanager
    def count_run(self) -> Iterator[SessionResult]:
        """Count the context as one run, under the result that it yields."""
        self.running_count += 1
        try:
            with SessionResult() as session_result:
                yield session_result
        finally:
            exit_code = session_result.exit_code
            self.result_counts[
                session_result.result if exit_code is None else f"exit {exit_code}"
            ] += 1
            self.running_count -= 1


class ExecSyncCounter:
    """A bounded table of repeated commands."""

    def __init__(self) -> None:
        self._commands: dict[CommandKey, RepeatedCommand] = {}

    def get_command(self, key: CommandKey) -> RepeatedCommand | None:
        """Return the tracked command for `key`, or None."""
        return self._commands.get(key)

    def add_command(self, key: CommandKey, audit_fields: dict[str, object]) -> None:
        """Track `key` with its `audit_fields`, unless that exceeds a limit."""
        if len(self._commands) < MAX_TRACKED_COMMANDS and sum(map(len, key)) <= MAX_COMMAND_LENGTH:
            self._commands.setdefault(key, RepeatedCommand(audit_fields))

    def remove_idle_commands(self, container_id: str) -> None:
        """Remove the idle commands of `container_id`, or exited containers would fill the table."""
        for key in [key for key in self._commands if key[0] == container_id]:
            if self._commands[key].is_idle:
                del self._commands[key]

    def flush_counts(self) -> list[dict[str, object]]:
        """Return the counts as audit fields and reset them. Remove the commands that were idle."""
        counts = []
        for key, command in list(self._commands.items()):
            if command.is_idle:
                del self._commands[key]
            elif results := command.result_counts:
                counts.append(command.audit_fields | {"count": results.total(), "results": results})
                command.result_counts = Counter()
        return counts
