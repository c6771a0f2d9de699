"""The kernel version, and whether this process runs in a user namespace."""

import os
import re
from functools import cache

_INITIAL_UID_MAP = ["0", "0", "4294967295"]


@cache
def is_in_user_namespace() -> bool:
    """Return True on a rootless node, which can neither set trusted xattrs nor create devices."""
    with open("/proc/self/uid_map") as mapping:
        return mapping.read().split() != _INITIAL_UID_MAP


def get_kernel_version() -> tuple[int, int]:
    """Return the (major, minor) version of the running kernel."""
    return parse_kernel_version(os.uname().release)


def parse_kernel_version(release: str) -> tuple[int, int]:
    """Return the (major, minor) version in `release`, such as "6.1.0-18-amd64"."""
    major, minor = re.findall(r"\d+", release)[:2]
    return int(major), int(minor)
