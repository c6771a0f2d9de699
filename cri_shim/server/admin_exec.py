"""The Admin service's RPCs for `cri-shim exec`."""

import asyncio
import os
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from cri_shim import layout
from cri_shim.admission.controller import AdmissionController, get_container_target
from cri_shim.api import admin_pb2 as admin
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.log import AuditLog
from cri_shim.errors import InvalidRequest, NotFound
from cri_shim.oci import users
from cri_shim.oci.spec import User
from cri_shim.pods.container import Container
from cri_shim.pods.exec_attach import PodStreamingBackend, SignalSender
from cri_shim.pods.state import RuntimeState
from cri_shim.runtime.stdio import STDOUT, PipeSession
from cri_shim.server.producer import stream_from_task
from cri_shim.util import tasks, thread_pool


@dataclass
class _CommandSession:
    streams: PipeSession
    signal_sender: SignalSender
    stdin_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    stdin_tasks: set[asyncio.Task[None]] = field(default_factory=set)


class ExecService:
    """Runs commands as any user. To `admission` and `audit_log`, each is the CRI's Exec."""

    def __init__(
        self,
        state: RuntimeState,
        backend: PodStreamingBackend,
        admission: AdmissionController,
        audit_log: AuditLog,
    ) -> None:
        self._state = state
        self._backend = backend
        self._admission = admission
        self._audit_log = audit_log
        self._sessions: dict[str, _CommandSession] = {}

    def RunCommand(self, request: admin.RunCommandRequest) -> AsyncIterator[admin.CommandEvent]:
        """Yield the session's ID, the output of `request.command`, and then its exit code."""
        return stream_from_task(self._run_command(request))

    async def ControlCommand(self, request: admin.ControlCommandRequest) -> bytes:
        """Deliver the input, size or signal in `request`, unless its session has ended."""
        if not (session := self._sessions.get(request.session_id)):
            raise NotFound(f"exec session {request.session_id[:64]!r} not found")
        match request.WhichOneof("action"):
            case "size":
                session.streams.resize_terminal(request.size.width, request.size.height)
            case "signal" if 0 < request.signal < signal.NSIG:
                session.signal_sender.send_signal(request.signal)
            case "signal":
                raise InvalidRequest(f"signal is {request.signal}; expected 1 to {signal.NSIG - 1}")
            case "stdin":
                task = asyncio.create_task(_write_stdin(session, request.stdin))
                session.stdin_tasks.add(task)
                task.add_done_callback(session.stdin_tasks.discard)
                await asyncio.wait([task])
        return b""

    async def _run_command(
        self, request: admin.RunCommandRequest
    ) -> AsyncGenerator[admin.CommandEvent]:
        container = self._state.get_running_container(request.container_id)
        container.bind_log_context()
        exec_request = cri.ExecRequest(
            container_id=container.id,
            cmd=request.command,
            tty=request.tty,
            stdin=request.stdin,
            stdout=True,
            stderr=not request.tty,
        )
        target = get_container_target(container)._replace(exec_user=request.user)
        await self._admission.admit_request("Exec", exec_request, target)
        size = (request.size.width, request.size.height) if request.size.width else None
        async with self._audit_log.record_session(
            "exec", target, command=list(request.command), tty=request.tty, stdin=request.stdin
        ) as result:
            user = await _resolve_user(container, request.user) if request.user else None
            try:
                with SignalSender() as signal_sender:
                    async with (
                        self._backend.start_exec(
                            exec_request, size, user, signal_sender
                        ) as streams,
                        self._register_session(
                            _CommandSession(streams, signal_sender)
                        ) as session_id,
                    ):
                        yield admin.CommandEvent(session_id=session_id)
                        async for stream, chunk in streams.read_output():
                            field_name = "stdout" if stream == STDOUT else "stderr"
                            yield admin.CommandEvent(**{field_name: chunk})  # type: ignore[arg-type]
                        result.exit_code = await streams.wait_for_exit_code()
            except asyncio.CancelledError, GeneratorExit:
                result.result = "disconnected"
                return
        yield admin.CommandEvent(exit_code=result.exit_code)

    @asynccontextmanager
    async def _register_session(self, session: _CommandSession) -> AsyncIterator[str]:
        session_id = os.urandom(16).hex()
        self._sessions[session_id] = session
        try:
            yield session_id
        finally:
            del self._sessions[session_id]
            await tasks.cancel_and_wait(*session.stdin_tasks)  # before their descriptor is closed


async def _write_stdin(session: _CommandSession, data: bytes) -> None:
    async with session.stdin_lock:
        await (session.streams.write_stdin(data) if data else session.streams.close_stdin())


async def _resolve_user(container: Container, user: str) -> User:
    """Look up USER[:GROUP] as for an image's user, and keep the pod's supplemental groups."""
    if user.startswith(":") or user.endswith(":"):
        raise InvalidRequest(f"user is {user!r}; expected USER or USER:GROUP, as names or IDs")
    security = container.config.linux.security_context
    groups_only = cri.LinuxContainerSecurityContext(
        supplemental_groups=security.supplemental_groups,
        supplemental_groups_policy=security.supplemental_groups_policy,
    )
    rootfs = container.bundle_directory / layout.ROOTFS_DIRECTORY
    databases = await thread_pool.run_isolated(container.id, users.read_user_databases, rootfs)
    return users.resolve_container_user(groups_only, user, databases)
