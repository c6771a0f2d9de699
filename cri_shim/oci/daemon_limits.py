"""The daemon's own limits, which bound those of its containers on nested and rootless nodes."""

import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cri_shim.config.containers import ULIMIT_NAMES
from cri_shim.errors import StartupError
from cri_shim.linux import host_info
from cri_shim.oci import capabilities

REQUIRED_CAPABILITIES = frozenset({"CAP_SETPCAP", "CAP_FSETID", "CAP_SETFCAP"})
"""Without these, dropped capabilities silently stay, and image files lose their capabilities."""
MISSING_CAPABILITY_FIX = (
    "add to the daemon's bounding set; in a container, run it with --privileged"
)


@dataclass(frozen=True)
class DaemonLimits:
    """The most that the daemon can grant to a container."""

    capabilities: frozenset[str]
    max_open_files: int
    min_oom_score_adj: int
    is_rootless: bool = False
    hard_ulimits: Mapping[str, int] = field(default_factory=dict)
    """The daemon's hard limits by name. Empty if it can raise them."""

    @classmethod
    def detect(cls) -> Self:
        """Read the limits of the current process."""
        status = Path("/proc/self/status").read_bytes()
        bounding_set = capabilities.decode_mask(int(status.partition(b"CapBnd:")[2].split()[0], 16))
        is_rootless = host_info.is_in_user_namespace()
        if "CAP_SYS_RESOURCE" in bounding_set and not is_rootless:
            return cls(bounding_set, int(Path("/proc/sys/fs/nr_open").read_text()), -1000)
        hard_ulimits = {
            name: resource.getrlimit(number)[1] for number, name in enumerate(ULIMIT_NAMES)
        }
        oom_score_adj = int(Path("/proc/self/oom_score_adj").read_text())
        return cls(bounding_set, hard_ulimits["nofile"], oom_score_adj, is_rootless, hard_ulimits)

    def get_max_ulimit(self, name: str) -> int:
        """Return the highest hard value that a container can have for the ulimit `name`."""
        if name == "nofile":
            return self.max_open_files
        return self.hard_ulimits.get(name, resource.RLIM_INFINITY)

    def describe_missing_capabilities(self, required: frozenset[str]) -> str:
        """Return an error message that names the missing ones of `required`, or "" if none is."""
        missing = required - self.capabilities
        return f"root lacks {', '.join(sorted(missing))}" if missing else ""

    def require_capabilities(self) -> None:
        """Raise `StartupError` if any of `REQUIRED_CAPABILITIES` is missing."""
        if error_message := self.describe_missing_capabilities(REQUIRED_CAPABILITIES):
            raise StartupError(f"{error_message}: {MISSING_CAPABILITY_FIX}")
