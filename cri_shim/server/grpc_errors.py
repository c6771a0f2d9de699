"""Converting the exception of a failed call to a log line and a gRPC status."""

import errno
import traceback
from collections.abc import Sequence
from typing import NoReturn

import grpc
import structlog
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]
from grpc_status import rpc_status  # type: ignore[import-untyped]

from cri_shim.audit.redaction import redact_text
from cri_shim.errors import CriError, ResourceExhausted

type RpcContext = grpc.aio.ServicerContext[bytes, bytes]

log = structlog.get_logger()

ERROR_DOMAIN = "cri-shim"
_MAX_MESSAGE_BYTES = 2000  # The trailers contain it twice, and clients limit them to 8 KiB.
_EXHAUSTION_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def log_and_convert_error(
    cause: Exception, rpc_name: str, description: str, secrets: Sequence[str], *, is_mutating: bool
) -> CriError:
    """Log the failure of `rpc_name` without `secrets`, and return `cause` as a CriError.

    NOT_FOUND is logged at debug level unless `is_mutating`, since kubelet causes it routinely.
    """
    if isinstance(cause, CriError):
        error = cause
    elif isinstance(cause, OSError):
        error = (ResourceExhausted if cause.errno in _EXHAUSTION_ERRNOS else CriError)(str(cause))
    else:
        error = CriError(f"internal error: {cause!r}")
    error.__notes__ = getattr(cause, "__notes__", [])
    fields = {"error": redact_text(str(error), secrets)}
    if not isinstance(cause, CriError | OSError):
        fields["exception"] = redact_text("".join(traceback.format_exception(cause)), secrets)
    log_method = log.debug if error.code == "NOT_FOUND" and not is_mutating else log.warning
    log_method(f"{rpc_name} failed", on=description, **fields)
    return error


async def abort_rpc(context: RpcContext, error: CriError, description: str) -> NoReturn:
    """Abort the call with the status for `error`, naming the request's `description`."""
    # The cause comes first, because kubelet matches the start of some messages.
    encoded_message = "; ".join([str(error), *error.__notes__]).encode(errors="replace")
    message = encoded_message[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    if description and description.rpartition(" ")[2] not in message:
        message += f" ({description})"
    metadata = {"terminal": str(error.is_terminal).lower()}
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN, metadata=metadata)
    rich_status = status_pb2.Status(code=grpc.StatusCode[error.code].value[0], message=message)
    rich_status.details.add().Pack(info)
    status = rpc_status.to_status(rich_status)
    await context.abort(status.code, status.details, status.trailing_metadata)
