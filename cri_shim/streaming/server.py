"""The loopback server behind the URLs that Exec, Attach and PortForward return."""

import asyncio

from cri_shim.audit.fields import RequestTarget
from cri_shim.audit.log import AuditLog
from cri_shim.config.settings import Config
from cri_shim.errors import StartupError
from cri_shim.streaming.backend import StreamingBackend
from cri_shim.streaming.request_cache import RequestCache, StreamingRequest
from cri_shim.streaming.tcp_connection import TcpConnection
from cri_shim.util import tasks

# Lazy, because on many nodes no client ever connects.
lazy from cri_shim.streaming import handshake, sessions

LISTEN_ADDRESS = "127.0.0.1"
# Any local user can connect. Above this many connections without a token, the oldest is dropped.
MAX_HANDSHAKES = 256
STOP_TIMEOUT_SECONDS = 5


class StreamingServer:
    """Issues single-use URLs, and serves each connection's session through `backend`."""

    def __init__(self, config: Config, backend: StreamingBackend, audit_log: AuditLog) -> None:
        self._settings = config.streaming
        self._backend = backend
        self._audit_log = audit_log
        self._request_cache = RequestCache()
        self._listener: asyncio.Server | None = None
        self._port = self._settings.port
        self._connection_tasks: set[asyncio.Task[None]] = set()
        self._handshakes: dict[TcpConnection, None] = {}  # oldest first

    async def start(self) -> None:
        """Listen on the configured port. Raise StartupError if that fails."""
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: TcpConnection(self._accept_connection, self._settings.idle_timeout),
                LISTEN_ADDRESS,
                self._port,
            )
        except OSError as error:
            raise StartupError(
                f"cannot serve streams on {LISTEN_ADDRESS}:{self._port}: {error.strerror}. "
                "Bring the loopback link up, or change `port` in [streaming]"
            ) from error
        self._port = self._listener.sockets[0].getsockname()[1]

    async def create_url(self, request: StreamingRequest, target: RequestTarget) -> str:
        """Return a URL that serves `request` once, and audits it under `target`."""
        path = self._request_cache.insert_request(request, target)
        return f"http://{LISTEN_ADDRESS}:{self._port}{path}"

    async def close(self) -> None:
        """Stop listening, and end every session with a failure status."""
        if self._listener:
            self._listener.close()
        for task in self._connection_tasks:
            task.cancel()
        if self._connection_tasks:
            await asyncio.wait(self._connection_tasks, timeout=STOP_TIMEOUT_SECONDS)

    def _accept_connection(self, connection: TcpConnection) -> None:
        task = tasks.start_background_task(self._serve_connection(connection))
        self._connection_tasks.add(task)
        task.add_done_callback(self._connection_tasks.discard)
        task.add_done_callback(lambda _: connection.close())

    async def _serve_connection(self, connection: TcpConnection) -> None:
        if upgrade := await self._negotiate_upgrade(connection):
            await sessions.serve_session(connection, upgrade, self._backend, self._audit_log)

    async def _negotiate_upgrade(self, connection: TcpConnection) -> handshake.Upgrade | None:
        if len(self._handshakes) >= MAX_HANDSHAKES:
            oldest_connection = next(iter(self._handshakes))
            del self._handshakes[oldest_connection]
            oldest_connection.close()
        self._handshakes[connection] = None
        try:
            return await handshake.negotiate_upgrade(connection, self._request_cache)
        finally:
            self._handshakes.pop(connection, None)
