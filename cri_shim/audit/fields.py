"""The fields of an audit record: the request's target and the session's result."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple, Self

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import DeadlineExceeded


class RequestTarget(NamedTuple):
    """A request's pod and container, from the daemon's records and never from the request."""

    pod_id: str = ""
    pod_config: cri.PodSandboxConfig | None = None
    container_id: str = ""
    container_name: str = ""
    handler: str = ""
    exec_user: str = ""
    """The value of `cri-shim exec --user`, which no CRI request can carry."""

    @property
    def pod_metadata(self) -> cri.PodSandboxMetadata:
        return cri.PodSandboxMetadata() if self.pod_config is None else self.pod_config.metadata


def is_debug_container(container: cri.ContainerConfig) -> bool:
    """Return whether `container` joins another container's PID namespace."""
    return container.linux.security_context.namespace_options.pid == cri.TARGET


@dataclass(slots=True)
class SessionResult:
    """How a session ended. As a context manager, it records the exception that ends it."""

    result: str = "completed"
    exit_code: int | None = None
    error: str | None = None
    container_id: str | None = None  # of a container that the session created

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self.set_error(error)

    def to_audit_fields(self) -> dict[str, object]:
        """Return the fields under their documented names."""
        return {
            "result": self.result,
            "exit_code": self.exit_code,
            "error": self.error,
            "container_id": self.container_id,
        }

    def set_error(self, error: BaseException) -> None:
        """Set the result and the error message from `error`."""
        if isinstance(error, asyncio.CancelledError):
            self.result = "interrupted"
            return
        # It may quote a file name that is not UTF-8, which JSON cannot hold.
        self.error = self.error or str(error).encode(errors="replace").decode()
        if isinstance(error, ConnectionError):
            self.result = "disconnected"
        else:
            self.result = "timed-out" if isinstance(error, DeadlineExceeded) else "failed"
