"""The per-container limits that the node configures, and that a pod's annotations may lower."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from cri_shim.config.containers import (
    MIN_LOG_BYTES_PER_SECOND,
    MIN_WRITABLE_BYTES,
    ContainersConfig,
)
from cri_shim.config.settings import Config
from cri_shim.errors import InvalidRequest, StartupError, Unsupported
from cri_shim.snapshots import writable_quota
from cri_shim.util import thread_pool

WRITABLE_BYTES_ANNOTATION = "cri-shim/max-writable-bytes"
LOG_RATE_ANNOTATION = "cri-shim/log-bytes-per-second"

_MAX_VALUE = 2**63 - 1
_QUANTITY_PATTERN = "([0-9]{1,19})(|[kMGT]|[KMGT]i)"


class PodLimits(NamedTuple):
    """The limits of each container in a pod. 0 means no limit."""

    max_writable_bytes: int
    log_bytes_per_second: int


def resolve_limits(settings: ContainersConfig, annotations: Mapping[str, str]) -> PodLimits:
    """Return the lower of `settings` and a pod's `annotations` for each limit.

    Raise `InvalidRequest` for a malformed annotation.
    """

    def resolve_limit(configured: int, key: str, minimum: int) -> int:
        if key not in annotations:
            return configured
        return min(_parse_quantity(key, annotations[key], minimum), configured or _MAX_VALUE)

    return PodLimits(
        resolve_limit(settings.max_writable_bytes, WRITABLE_BYTES_ANNOTATION, MIN_WRITABLE_BYTES),
        resolve_limit(settings.log_bytes_per_second, LOG_RATE_ANNOTATION, MIN_LOG_BYTES_PER_SECOND),
    )


async def validate_annotations(config: Config, annotations: Mapping[str, str]) -> None:
    """Reject a pod's `annotations` if they are malformed, or need a quota that `config` lacks."""
    resolve_limits(config.containers, annotations)
    if WRITABLE_BYTES_ANNOTATION in annotations:
        await thread_pool.run_in_thread(writable_quota.require_enforcement, config.root)


async def check_node_support(config: Config) -> None:
    """Raise `StartupError` if `config` has a quota that its root directory cannot enforce."""
    if config.containers.max_writable_bytes:
        try:
            await thread_pool.run_in_thread(writable_quota.require_enforcement, config.root)
        except Unsupported as error:
            raise StartupError(f"`containers.max_writable_bytes`: {error}") from error


def _parse_quantity(key: str, text: str, minimum: int) -> int:
    if match := re.fullmatch(_QUANTITY_PATTERN, text):
        digits, suffix = match.groups()
        base = 1024 if suffix.endswith("i") else 1000
        exponent = "KMGT".index(suffix[0].upper()) + 1 if suffix else 0
        value: int = int(digits) * base**exponent
        if value >= minimum:
            return value
    raise InvalidRequest(
        f"the annotation {key} is {text[:100]!r}; expected a whole number of bytes from {minimum},"
        " with an optional suffix such as Ki, M or Gi"
    )
