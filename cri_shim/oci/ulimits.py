"""A container's resource limits: the node's defaults, overridden by the request's `ulimits`."""

import resource

import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.config.containers import ULIMIT_NAMES, ContainersConfig, validate_ulimit
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci.context import ContainerContext
from cri_shim.oci.daemon_limits import DaemonLimits
from cri_shim.oci.spec import Rlimit

log = structlog.get_logger()


class UlimitResolver:
    """Builds `process.rlimits` from the defaults in `settings`, within `daemon_limits`."""

    def __init__(self, settings: ContainersConfig, daemon_limits: DaemonLimits) -> None:
        self._daemon_limits = daemon_limits
        self._defaults: dict[str, tuple[int, int]] = {}
        configured = {
            "nofile": (settings.open_files, max(settings.open_files, settings.max_open_files))
        }
        for name, value in settings.ulimits.items():
            configured[name] = (
                (value, value) if isinstance(value, int) else (value.soft, value.hard)
            )
        for ulimit_name, (soft, hard) in configured.items():
            maximum = daemon_limits.get_max_ulimit(ulimit_name)
            self._defaults[ulimit_name] = (
                min(_convert_to_rlimit(soft), maximum),
                min(_convert_to_rlimit(hard), maximum),
            )
            if _convert_to_rlimit(hard) > maximum:
                log.info(
                    "a default ulimit is clamped to the most that the daemon can grant",
                    ulimit=ulimit_name,
                    limit=maximum,
                )

    def build_rlimits(self, context: ContainerContext) -> list[Rlimit]:
        """Return the limits of the container in `context`, which its execs get too.

        Raise `InvalidRequest` for a malformed entry, and `Unsupported` for one that the node or the
        runtime cannot grant.
        """
        features = context.pod.features
        requested: dict[str, tuple[int, int]] = {}
        for ulimit in context.config.linux.security_context.ulimits:
            if ulimit.name in requested:
                raise InvalidRequest(f"ulimits: {ulimit.name} is listed twice; expected once")
            requested[ulimit.name] = self._parse_ulimit(ulimit)
        if requested and not features.has_ulimits:
            raise Unsupported(f"{features.version} does not apply a container's ulimits to execs")
        return [
            Rlimit(f"RLIMIT_{name.upper()}", soft, hard)
            for name, (soft, hard) in (self._defaults | requested).items()
        ]

    def _parse_ulimit(self, ulimit: cri.Ulimit) -> tuple[int, int]:
        name = ulimit.name
        if name not in ULIMIT_NAMES:
            raise InvalidRequest(
                f"ulimits: the name {name[:100]!r} is unknown;"
                f" expected one of {', '.join(sorted(ULIMIT_NAMES))}"
            )
        if not (ulimit.HasField("soft") and ulimit.HasField("hard")):
            raise InvalidRequest(f"ulimits: {name} needs both soft and hard")
        try:
            validate_ulimit(ulimit.soft.value, ulimit.hard.value)
        except ValueError as error:
            raise InvalidRequest(f"ulimits: {name}: {error}") from None
        soft = _convert_to_rlimit(ulimit.soft.value)
        hard = _convert_to_rlimit(ulimit.hard.value)
        maximum = self._daemon_limits.get_max_ulimit(name)
        if name == "nofile":  # Linux has no unlimited value for it, so -1 means the maximum.
            soft = maximum if soft == resource.RLIM_INFINITY else soft
            hard = max(soft, maximum) if hard == resource.RLIM_INFINITY else hard
        if hard > maximum:
            raise Unsupported(
                f"ulimits: {name} has soft {ulimit.soft.value} and hard {ulimit.hard.value},"
                f" but this node can grant at most {maximum}"
            )
        return soft, hard


def _convert_to_rlimit(value: int) -> int:
    return resource.RLIM_INFINITY if value == -1 else value
