"""The result of a check."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from cri_shim.errors import DiagnosedError

type CheckStatus = Literal["ok", "warning", "failed", "skipped"]


class CheckResult(NamedTuple):
    """One line of the report."""

    status: CheckStatus
    message: str
    suggested_fix: str = ""

    @classmethod
    def from_error(cls, status: CheckStatus, error: DiagnosedError) -> CheckResult:
        """Return a result with `status`, and the summary and suggested fix of `error`."""
        return cls(status, error.summary, error.suggested_fix)

    def to_json_fields(self) -> dict[str, str]:
        """Return the fields under their documented names."""
        return {"status": self.status, "message": self.message, "remedy": self.suggested_fix}


type CheckResults = Iterator[CheckResult]
SKIPPED_WITHOUT_ROOT = CheckResult("skipped", "this check needs root")
