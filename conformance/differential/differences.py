"""The accepted differences from the peers. docs/migrating.md gives the reason for each."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from conformance.differential.normalize import Properties

_ABSENT = "(absent)"


class Difference(NamedTuple):
    """An accepted difference between cri-shim and `peers`."""

    properties: str
    """A shell pattern for the properties' names."""
    peers: tuple[str, ...]
    expected: str = ".*"
    """A regular expression for cri-shim's value. Unneeded where the other peer fixes the value."""
    scenarios: str = "*"
    """A shell pattern for the scenarios' names."""

    def is_allowed(self, peer: str, scenario: str, name: str, value: str) -> bool:
        """Return whether this entry accepts `value` of property `name` for `peer`, `scenario`."""
        return (
            peer in self.peers
            and fnmatchcase(scenario, self.scenarios)
            and fnmatchcase(name, self.properties)
            and re.fullmatch(self.expected, value) is not None
        )


_CONTAINERD = ("containerd",)
_CRIO = ("crio",)
_BOTH = ("containerd", "crio")
_USER_NAMESPACE = "*user-namespace*"

DIFFERENCES = (
    Difference("fd.?.mode", _BOTH, "666"),
    Difference("limit.open files", _BOTH),  # host-dependent; see tests/integration/oci
    Difference("mount./dev/shm", _BOTH, "tmpfs rw( nosuid nodev noexec)? size=65536k mode=710"),
    Difference("process.oom_score_adj", _BOTH, "1000", "exec*"),
    Difference("file./etc/mtab", _CONTAINERD, "link /proc/mounts"),
    Difference("file./volume", _CONTAINERD, "directory 755 33:33 0:0"),
    Difference("file./dev/shm", _CONTAINERD, "directory 1777 0:0 0:0", _USER_NAMESPACE),
    Difference("file./dev/mqueue", _CONTAINERD, "directory 1777 0:0 0:0", _USER_NAMESPACE),
    Difference("mount./volume", _CRIO),
    Difference("fd.?.owner", _CRIO, scenarios=_USER_NAMESPACE),
    Difference("fd.0.*", _CRIO, scenarios="exec"),
    Difference("fd.*", _CRIO, scenarios="exec-in-terminal-container"),
    Difference("process.has_terminal", _CRIO, scenarios="exec-in-terminal-container"),
    Difference("process.is_foreground", _CRIO, scenarios="exec-in-terminal-container"),
    Difference("terminal.*", _CRIO, scenarios="exec-*terminal*"),
    Difference("env.TERM", _CRIO),
    Difference("status.Cap*", _CRIO),
    Difference("sysctl.*", _CRIO),
    Difference("*./etc/passwd", _CRIO),
    Difference("*./etc/group", _CRIO),
    Difference("*./etc/hosts", _CRIO),
    Difference("*./run*", _CRIO),
    Difference("file./", _CRIO),
    Difference("mount./proc/*", _CRIO),
    Difference("mount./sys/*", _CRIO),
)


def find_unexpected_differences(
    peer: str, scenario: str, actual: Properties, expected: Properties
) -> list[str]:
    """Return a message for each difference in `scenario` that DIFFERENCES does not accept.

    `actual` has cri-shim's properties, and `expected` has those of `peer`.
    """
    messages = []
    for name in sorted(actual | expected):
        value = actual.get(name, _ABSENT)
        peer_value = expected.get(name, _ABSENT)
        is_allowed = any(entry.is_allowed(peer, scenario, name, value) for entry in DIFFERENCES)
        if value != peer_value and not is_allowed:
            messages.append(f"{name}: cri-shim has {value!r}, {peer} has {peer_value!r}")
    return messages
