"""The error raised when image content cannot be fetched or unpacked."""

import errno
from typing import Literal
lazy import traceback

type FetchErrorCause = Literal["unavailable", "not_found", "denied", "corrupt", "refused", "full"]

_MAX_MESSAGE_LENGTH = 4000


class FetchError(Exception):
    """A content source cannot be read, or a worker's job failed.

    `retry_after` is the server's Retry-After in seconds, `is_rate_limited` marks a 429 response,
    and `is_retryable=False` prevents another attempt at an endpoint that is "unavailable".
    """

    def __init__(
        self,
        cause: FetchErrorCause,
        message: str,
        *,
        retry_after: float = 0,
        is_rate_limited: bool = False,
        is_retryable: bool = True,
    ) -> None:
        # Parts of `message` come from registries and archives.
        message = message[:_MAX_MESSAGE_LENGTH]
        super().__init__("".join(char if char.isprintable() else "?" for char in message))
        self.cause: FetchErrorCause = cause
        self.retry_after = retry_after
        self.is_rate_limited = is_rate_limited
        self.is_retryable = is_retryable and cause == "unavailable"

    def copy(self, message: str = "", cause: FetchErrorCause | None = None) -> FetchError:
        """Return a copy without a traceback, with `message` and `cause` replaced if given."""
        return FetchError(
            cause or self.cause,
            message or str(self),
            retry_after=self.retry_after,
            is_rate_limited=self.is_rate_limited,
            is_retryable=self.is_retryable,
        )

    @staticmethod
    def from_exception(error: Exception) -> FetchError:
        """Convert any `error` to a FetchError whose message is safe to show."""
        if isinstance(error, FetchError):
            return error
        if isinstance(error, OSError):
            is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            return FetchError("full" if is_disk_full else "refused", str(error))
        # An unexpected exception's text might quote a credential, so report only its location.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return FetchError(
            "refused", f"{type(error).__name__} in {frame.name} ({frame.filename}:{frame.lineno})"
        )
