"""Parsing /proc/self/mountinfo."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class MountInfo(NamedTuple):
    """One line of the mount table."""

    device: str
    root: Path  # the directory of the filesystem that is mounted
    mount_point: Path
    propagation_tags: frozenset[str]  # such as shared or master
    fs_type: str  # such as ext4


def read_mounts() -> list[MountInfo]:
    """Return the mounts of this process's mount namespace. Blocking."""
    return parse_mounts(Path("/proc/self/mountinfo").read_bytes())


def parse_mounts(table: bytes) -> list[MountInfo]:
    """Parse `table`, the content of a mountinfo file."""
    mounts = []
    for line in filter(None, os.fsdecode(table).split("\n")):
        mount_fields, _, filesystem = line.partition(" - ")
        _, _, device, root, mount_point, _, *optional = mount_fields.split(" ")
        tags = frozenset(field.partition(":")[0] for field in optional)
        fs_type = filesystem.partition(" ")[0]
        mounts.append(
            MountInfo(device, _unescape_path(root), _unescape_path(mount_point), tags, fs_type)
        )
    return mounts


def find_mount(path: Path, mounts: Sequence[MountInfo]) -> MountInfo:
    """Return the entry of `mounts` that contains `path`, which must have no symlinks."""
    ancestors = (mount for mount in reversed(mounts) if path.is_relative_to(mount.mount_point))
    return max(ancestors, key=lambda mount: len(mount.mount_point.parts))


def _unescape_path(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))
