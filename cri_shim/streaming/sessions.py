"""One client's session, from its audit record to the close of its connection."""

import asyncio
from contextlib import AbstractAsyncContextManager

import structlog
from structlog.contextvars import bind_contextvars

from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import SessionResult
from cri_shim.audit.log import AuditFailed, AuditLog
from cri_shim.errors import CriError
from cri_shim.streaming.backend import StreamingBackend
from cri_shim.streaming.handshake import TUNNEL_PROTOCOL, HandshakeRejected, Upgrade
from cri_shim.streaming.port_forward import PortForwarder
from cri_shim.streaming.remote_command import RemoteCommand
from cri_shim.streaming.request_cache import CachedRequest
from cri_shim.streaming.spdy import SpdyMultiplexer
from cri_shim.streaming.tcp_connection import ProtocolError, TcpConnection

# Lazy, because kubelet uses SPDY, so most nodes never need it.
lazy from cri_shim.streaming import websocket

log = structlog.get_logger()


async def serve_session(
    connection: TcpConnection, upgrade: Upgrade, backend: StreamingBackend, audit_log: AuditLog
) -> None:
    """Complete `upgrade` on `connection`, and serve its request through `backend`.

    If `audit_log` cannot record the session, respond with HTTP 503.
    """
    target = upgrade.cached_request.target
    bind_contextvars(pod=target.pod_id)
    if target.container_id:
        bind_contextvars(container=target.container_id)
    session = _Session(connection, upgrade, backend, audit_log)
    try:
        await session.serve_connection()
    except AuditFailed as error:
        connection.write(HandshakeRejected(503, str(error)).encode_response())


class _Session:
    def __init__(
        self,
        connection: TcpConnection,
        upgrade: Upgrade,
        backend: StreamingBackend,
        audit_log: AuditLog,
    ) -> None:
        self._upgrade = upgrade
        self._backend = backend
        self._audit_log = audit_log
        self._multiplexer = _create_multiplexer(connection, upgrade)
        self._has_protocol_error = False

    async def serve_connection(self) -> None:
        async with _audit_session(self._upgrade.cached_request, self._audit_log) as session_result:
            self._multiplexer.connection.write(self._upgrade.response)
            # Channels exist without being opened, so the work must run before any input is read.
            request_task = asyncio.create_task(self._serve_request(session_result))
            receive_task = asyncio.create_task(self._receive_input(session_result))
            await self._wait_for_request(request_task, receive_task)
            if not request_task.cancelled():
                request_task.result()
            elif not session_result.error:
                session_result.result = "disconnected"
            self._multiplexer.close_gracefully()  # the client need not wait for the audit record
        if self._has_protocol_error:  # such a client may never complete the closing handshake
            self._multiplexer.connection.close()
        await receive_task

    async def _receive_input(self, session_result: SessionResult) -> None:
        """Return at the latest when the connection closes."""
        try:
            await self._multiplexer.receive_until_closed()
        except ProtocolError as error:
            log.warning("closed a streaming connection", error=str(error))
            session_result.set_error(error)

    async def _wait_for_request(
        self, request_task: asyncio.Task[None], receive_task: asyncio.Task[None]
    ) -> None:
        """Wait for `request_task`, and cancel it if the client disconnects or the daemon stops."""
        try:
            await asyncio.wait([request_task, receive_task], return_when=asyncio.FIRST_COMPLETED)
            if not request_task.done():
                await asyncio.wait([request_task], timeout=self._get_grace_seconds())
        finally:
            if request_task.cancel():
                await asyncio.wait([request_task])

    def _get_grace_seconds(self) -> float:
        request = self._upgrade.cached_request.request
        if isinstance(request, cri.PortForwardRequest) or (request.stdin and not request.tty):
            return self._multiplexer.input_grace
        return 0

    async def _serve_request(self, session_result: SessionResult) -> None:
        request, target, _ = self._upgrade.cached_request
        if not isinstance(request, cri.PortForwardRequest):
            await self._run_command(request, session_result)
            return
        forwarder = PortForwarder(request.pod_sandbox_id, target, self._backend, self._audit_log)
        if isinstance(self._multiplexer, SpdyMultiplexer):
            await forwarder.serve_streams(self._multiplexer)
        else:
            await forwarder.serve_channels(self._multiplexer, request.port)

    async def _run_command(
        self, request: cri.ExecRequest | cri.AttachRequest, session_result: SessionResult
    ) -> None:
        command = RemoteCommand(request, self._upgrade.version, self._backend)
        try:
            if isinstance(self._multiplexer, SpdyMultiplexer):
                await command.accept_streams(self._multiplexer)
            else:
                command.open_channels(self._multiplexer)
            exit_code = await command.run_session()
        except asyncio.CancelledError:
            command.report_failure("the container runtime is stopping")
            raise
        except Exception as raised_error:
            error = _unwrap_exception_group(raised_error)
            if not isinstance(error, CriError | ConnectionError):
                log.exception("a streaming session failed")
            self._has_protocol_error = isinstance(error, ProtocolError)
            command.report_failure(str(error) or repr(error))
            session_result.set_error(error)
        else:
            command.report_exit(exit_code)
            session_result.exit_code = exit_code if isinstance(request, cri.ExecRequest) else None


def _create_multiplexer(
    connection: TcpConnection, upgrade: Upgrade
) -> SpdyMultiplexer | websocket.ChannelMultiplexer:
    if not upgrade.is_websocket:
        return SpdyMultiplexer(connection)
    if upgrade.protocol == TUNNEL_PROTOCOL:
        return websocket.TunnelMultiplexer(connection)
    is_base64 = "base64" in upgrade.protocol
    return websocket.ChannelMultiplexer(
        connection, base64=is_base64, half_close=upgrade.version >= 5
    )


def _audit_session(
    cached_request: CachedRequest, audit_log: AuditLog
) -> AbstractAsyncContextManager[SessionResult]:
    request, target, _ = cached_request
    if isinstance(request, cri.PortForwardRequest):
        return audit_log.record_session("port-forward", target, ports=list(request.port))
    if isinstance(request, cri.AttachRequest):
        return audit_log.record_session("attach", target, tty=request.tty, stdin=request.stdin)
    command = list(request.cmd)
    return audit_log.record_session(
        "exec", target, command=command, tty=request.tty, stdin=request.stdin
    )


def _unwrap_exception_group(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
