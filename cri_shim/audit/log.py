"""The audit log of sessions in containers, and of denied requests."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime

import msgspec
import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.audit import redaction
from cri_shim.audit.exec_sync_counter import ExecSyncCounter
from cri_shim.audit.fields import RequestTarget, SessionResult, is_debug_container
from cri_shim.audit.log_file import AuditFile, SerialWriter
from cri_shim.config.settings import Config
from cri_shim.errors import Unavailable
from cri_shim.util import tasks

DRAIN_INTERVAL_SECONDS = 5
_FREE_TEXT_KEYS = ("error", "message", "reason")

log = structlog.get_logger()


class AuditFailed(Unavailable):
    """Neither the audit log nor its backlog can be written."""

    reason = "AUDIT_FAILED"


class AuditLog:
    """Writes audit records as JSON lines, as `config.admission.audit` specifies."""

    def __init__(self, config: Config) -> None:
        self._log_writer = SerialWriter()
        self._backlog_writer = SerialWriter()
        self._drain_task: asyncio.Task[None] | None = None
        self._exec_sync_counter = ExecSyncCounter()
        self._report_task: asyncio.Task[None] | None = None
        self.reconfigure(config)
        if self._file.has_backlog():  # an earlier daemon's
            self._drain_task = tasks.start_monitored_task(self._drain_backlog())

    def reconfigure(self, config: Config) -> None:
        """Apply the audit settings of `config` to later records."""
        self._settings = config.admission.audit
        self._file = AuditFile(config)

    def record_session(
        self, session_type: str, target: RequestTarget, **details: object
    ) -> AbstractAsyncContextManager[SessionResult]:
        """Record the start and the end of a `session_type` session in `target`, with `details`.

        Raises `AuditFailed` on entry if the start cannot be recorded.
        """
        return self._record_start_and_end(_build_fields(session_type, target, details))

    @asynccontextmanager
    async def record_exec_sync(
        self, target: RequestTarget, command: Sequence[str]
    ) -> AsyncIterator[SessionResult]:
        """Record the first run of `command` in `target` as a session, and count later runs."""
        key = (target.container_id, *command)
        if repeated_command := self._exec_sync_counter.get_command(key):
            with repeated_command.count_run() as session_result:
                yield session_result
            return
        fields = _build_fields("exec-sync", target, {"command": key[1:], "tty": False})
        async with self._record_start_and_end(fields) as session_result:
            self._exec_sync_counter.add_command(key, fields)
            self._report_task = self._report_task or tasks.start_monitored_task(
                self._report_periodically()
            )
            yield session_result

    def record_container_creation(
        self, target: RequestTarget, container: cri.ContainerConfig
    ) -> AbstractAsyncContextManager[SessionResult]:
        """Record the creation of `container` in `target` if it is a debug container."""
        if not is_debug_container(container):
            return nullcontext(SessionResult())
        details: dict[str, object] = {
            "image": container.image.user_specified_image or container.image.image,
            "command": [*container.command, *container.args],
            "tty": container.tty,
            "target_id": container.linux.security_context.namespace_options.target_id,
        }
        if container.args and not (container.command or self._settings.arguments):
            details["command"] = [
                "",
                *container.args,
            ]  # args may follow the image's entrypoint
        target = target._replace(container_name=container.metadata.name)
        fields = _build_fields("debug-container", target, details)
        return self._record_start_and_end(fields, redaction.list_secrets(container))

    def record_container_exit(
        self, target: RequestTarget, container: cri.ContainerConfig, exit_code: int
    ) -> None:
        """Stop counting the commands of `target`. Record `exit_code` for a debug `container`."""
        self._exec_sync_counter.remove_idle_commands(target.container_id)
        if is_debug_container(container):
            fields = _build_fields("debug-container", target, {"exit_code": exit_code})
            tasks.start_background_task(self._write_or_log(self._encode_record("exit", fields)))

    async def record_port_connection(self, target: RequestTarget, port: int) -> None:
        """Record a connection to `port` of `target`. Raises `AuditFailed`.

        kubectl names a port only when it connects to it.
        """
        fields = _build_fields("port-forward", target, {"port": port})
        await self._write_lines(self._encode_record("connect", fields))

    async def record_denial(
        self, rpc: str, target: RequestTarget, secrets: Iterable[str] = (), /, **details: object
    ) -> None:
        """Record that `rpc` was denied for `target`, with `details` and without `secrets`."""
        fields = _build_fields("refusal", target, {"rpc": rpc, **details})
        await self._write_or_log(self._encode_record("refused", fields, secrets))

    async def close(self) -> None:
        """Cancel the periodic tasks, and write the pending repeat counts."""
        for task in (self._report_task, self._drain_task):
            if task:
                task.cancel()
        await self._report_repeats()

    @asynccontextmanager
    async def _record_start_and_end(
        self, fields: dict[str, object], secrets: Iterable[str] = ()
    ) -> AsyncIterator[SessionResult]:
        fields = {**fields, "session": os.urandom(8).hex()}
        await self._write_lines(self._encode_record("start", fields))
        try:
            with SessionResult() as session_result:
                yield session_result
        finally:
            end_fields = fields | _omit_empty(session_result.to_audit_fields())
            await tasks.run_shielded(
                self._write_or_log(self._encode_record("end", end_fields, secrets))
            )

    async def _report_periodically(self) -> None:
        while True:
            await asyncio.sleep(self._settings.repeat_interval)
            await tasks.run_shielded(self._report_repeats())

    async def _report_repeats(self) -> None:
        counts = self._exec_sync_counter.flush_counts()
        await self._write_or_log(
            b"".join(self._encode_record("repeats", fields) for fields in counts)
        )

    async def _write_or_log(self, lines: bytes) -> None:
        """Write `lines`, and only log a failure: the event has happened and cannot be denied."""
        try:
            await self._write_lines(lines)
        except AuditFailed as error:
            log.error("an audit record may be lost", error=str(error))

    async def _write_lines(self, lines: bytes) -> None:
        """Append to the log, or else to the backlog. Raises `AuditFailed` if both fail."""
        if not self._settings.enabled:
            return
        try:
            await self._log_writer.write_lines(self._file.append_lines, lines)
        except OSError as error:
            if lines:
                await self._write_backlog(lines, error.strerror or str(error))

    async def _write_backlog(self, lines: bytes, cause: str) -> None:
        try:
            await self._backlog_writer.write_lines(self._file.defer_lines, lines)
        except OSError as error:
            raise AuditFailed(
                f"cannot write the audit log {self._file.path}: {cause}; "
                f"nor its backlog: {error.strerror or error}"
            ) from error
        if not self._drain_task or self._drain_task.done():
            log.error("cannot write the audit log", path=str(self._file.path), error=cause)
            self._drain_task = tasks.start_monitored_task(self._drain_backlog())

    async def _drain_backlog(self) -> None:
        """The backlog does not survive a reboot, so it must not wait for the next record."""
        while self._file.has_backlog():
            await asyncio.sleep(DRAIN_INTERVAL_SECONDS)
            with suppress(OSError):
                await self._log_writer.write_lines(self._file.append_lines, b"")

    def _encode_record(
        self, event: str, fields: dict[str, object], secrets: Iterable[str] = ()
    ) -> bytes:
        record = {"time": datetime.now(UTC), "event": event, **fields}
        secrets = list(secrets)
        if isinstance(command := record.get("command"), Sequence) and command:
            record["argument_count"] = len(command) - 1
            if not self._settings.arguments:
                record["command"] = [redaction.get_executable(command)]
                secrets += redaction.list_command_secrets(command)
        for key in _FREE_TEXT_KEYS:
            if isinstance(text := record.get(key), str):
                record[key] = redaction.redact_text(text, secrets)
        if isinstance(image := record.get("image"), str):
            record["image"] = redaction.redact_text(image)
        return msgspec.json.encode(record) + b"\n"


def _build_fields(
    session_type: str, target: RequestTarget, details: dict[str, object]
) -> dict[str, object]:
    names = {
        "namespace": target.pod_metadata.namespace,
        "pod": target.pod_metadata.name,
        "pod_uid": target.pod_metadata.uid,
        "pod_id": target.pod_id,
        "container": target.container_name,
        "container_id": target.container_id,
        "user": target.exec_user,
    }
    return _omit_empty({"kind": session_type, **names, **details})


def _omit_empty(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value not in (None, "")}
