"""Errors that are reported to clients. Each class fixes a gRPC code and a stable reason."""

from typing import ClassVar


class DiagnosedError(Exception):
    """An error that keeps its `summary` and `suggested_fix` apart, as `doctor` reports them."""

    def __init__(self, summary: object = "", *, suggested_fix: str = "") -> None:
        sentence = suggested_fix[:1].upper() + suggested_fix[1:]
        super().__init__(f"{summary}. {sentence}" if suggested_fix else summary)
        self.summary = str(summary)
        self.suggested_fix = suggested_fix


class CriError(DiagnosedError):
    """An RPC error whose message names the object and the cause."""

    code: ClassVar[str] = "INTERNAL"
    reason: ClassVar[str] = "INTERNAL"
    is_terminal: ClassVar[bool] = False  # whether a retry of the same request must fail too


class InvalidRequest(CriError):
    """A field of the request is missing or invalid."""

    code = "INVALID_ARGUMENT"
    reason = "INVALID_REQUEST"
    is_terminal = True


class UnknownHandler(InvalidRequest):
    """The runtime handler is not configured."""

    reason = "UNKNOWN_HANDLER"


class InvalidSysctl(InvalidRequest):
    """A sysctl is malformed, unknown or not namespaced."""

    reason = "INVALID_SYSCTL"


class InvalidProfile(InvalidRequest):
    """A seccomp or AppArmor profile is missing or malformed."""

    reason = "INVALID_PROFILE"


class Unsupported(CriError):
    """The kernel or the OCI runtime does not support the request."""

    code = "FAILED_PRECONDITION"
    reason = "UNSUPPORTED"
    is_terminal = True


class Unimplemented(CriError):
    """The method belongs to containerd's API, and is not served."""

    code = "UNIMPLEMENTED"
    reason = "UNIMPLEMENTED"
    is_terminal = True


class OutOfRange(CriError):
    """A read starts past the end of the content."""

    code = "OUT_OF_RANGE"
    reason = "OUT_OF_RANGE"
    is_terminal = True


class InvalidState(CriError):
    """The pod's or container's state does not allow the operation."""

    code = "FAILED_PRECONDITION"
    reason = "WRONG_STATE"
    is_terminal = True


class NotFound(CriError):
    """The object does not exist."""

    code = "NOT_FOUND"
    reason = "NOT_FOUND"
    is_terminal = True


class ImageNotFound(NotFound):
    """The image is not in the store or the registry."""

    reason = "IMAGE_NOT_FOUND"
    is_terminal = False


class ProfileNotFound(NotFound):
    """The seccomp profile has not been pulled, or must be pulled again."""

    reason = "PROFILE_NOT_FOUND"
    is_terminal = False


class PlatformMismatch(CriError):
    """The image is for another platform."""

    code = "FAILED_PRECONDITION"
    reason = "WRONG_PLATFORM"
    is_terminal = True


class AlreadyExists(CriError):
    """Another pod or container has the same name."""

    code = "ALREADY_EXISTS"
    reason = "NAME_TAKEN"
    is_terminal = True


class PermissionDenied(CriError):
    """The node's policy denies the request."""

    code = "PERMISSION_DENIED"
    reason = "DENIED"
    is_terminal = True


class ResourceExhausted(CriError):
    """Disk space, memory, descriptors or addresses are exhausted."""

    code = "RESOURCE_EXHAUSTED"
    reason = "EXHAUSTED"


class DeadlineExceeded(CriError):
    """The operation timed out."""

    code = "DEADLINE_EXCEEDED"
    reason = "TIMED_OUT"


class Unavailable(CriError):
    """A component is temporarily unavailable."""

    code = "UNAVAILABLE"
    reason = "UNAVAILABLE"


class NetworkNotReady(Unavailable):
    """The pod network is not configured yet."""

    reason = "NETWORK_NOT_READY"


class NetworkFailed(CriError):
    """Attaching or detaching a pod's network failed."""

    code = "UNKNOWN"
    reason = "NETWORK_FAILED"


class RuntimeFailed(CriError):
    """The OCI runtime reported an error."""

    code = "UNKNOWN"
    reason = "OCI_RUNTIME_FAILED"


class PullFailed(CriError):
    """A pull failed. kubelet matches the message's prefix, and only under the code UNKNOWN."""

    code = "UNKNOWN"
    reason = "PULL_FAILED"


class StoreFailed(CriError):
    """A database write failed."""

    code = "UNAVAILABLE"
    reason = "STORE_FAILED"


class StartupError(DiagnosedError):
    """The daemon cannot start, or the configuration is invalid."""
