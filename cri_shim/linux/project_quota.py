"""Project quotas, as ext4 and XFS have them. All functions block, and raise `OSError`."""

import errno
import fcntl
import os
import struct
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd

FS_IOC_FSSETXATTR = 0x401C5820
_FS_IOC_FSGETXATTR = 0x801C581F
_FS_XFLAG_PROJINHERIT = 0x200
_FSXATTR = struct.Struct("I8sI12s")  # fsx_xflags and fsx_projid, around other fields

_PRJQUOTA = 2
_Q_GETQUOTA = 0x800007 << 8 | _PRJQUOTA
_Q_SETQUOTA = 0x800008 << 8 | _PRJQUOTA
_Q_XGETQSTAT = 0x5805 << 8 | _PRJQUOTA
_QUOTA_STAT = struct.Struct("2xH76x")  # of an fs_quota_stat: qs_flags
_FS_QUOTA_PDQ_ENFD = 0x20
# Of an if_dqblk: dqb_bhardlimit, dqb_curspace, dqb_ihardlimit, dqb_curinodes and dqb_valid.
_DQBLK = struct.Struct("Q8xQQ8xQ16xI4x")
_QIF_LIMITS = 0x5
_QUOTA_BLOCK_BYTES = 1024


class ProjectUsage(NamedTuple):
    """The allocated bytes and the inodes of a project."""

    size: int
    inode_count: int


def is_enforced(directory: Path) -> bool:
    """Return whether the filesystem of `directory` enforces the limits of projects."""
    with _open_directory(directory) as fd:
        try:
            state = syscalls.quotactl_fd(fd, _Q_XGETQSTAT, 0, bytes(_QUOTA_STAT.size))
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP):
                return False
            raise
    return bool(_QUOTA_STAT.unpack(state)[0] & _FS_QUOTA_PDQ_ENFD)


def get_project_id(directory: Path) -> int:
    """Return the project of `directory`. It is 0 on a filesystem without projects."""
    with _open_directory(directory) as fd:
        try:
            attributes = fcntl.ioctl(fd, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size))
        except OSError as error:
            if error.errno in (errno.ENOTTY, errno.EINVAL, errno.EOPNOTSUPP):
                return 0
            raise
    return int(_FSXATTR.unpack(attributes)[2])


def set_project_id(directory: Path, project_id: int) -> None:
    """Move `directory` to `project_id`, which the files that are later created in it inherit."""
    with _open_directory(directory) as fd:
        attributes = fcntl.ioctl(fd, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size))
        flags, extents, _, remainder = _FSXATTR.unpack(attributes)
        flags |= _FS_XFLAG_PROJINHERIT
        fcntl.ioctl(fd, FS_IOC_FSSETXATTR, _FSXATTR.pack(flags, extents, project_id, remainder))


def set_limits(directory: Path, project_id: int, max_bytes: int, max_inodes: int) -> None:
    """Set the hard limits of `project_id` on the filesystem of `directory`."""
    limits = _DQBLK.pack(max_bytes // _QUOTA_BLOCK_BYTES, 0, max_inodes, 0, _QIF_LIMITS)
    with _open_directory(directory) as fd:
        syscalls.quotactl_fd(fd, _Q_SETQUOTA, project_id, limits)


def read_usage(directory: Path, project_id: int) -> ProjectUsage:
    """Return the usage of `project_id` on the filesystem of `directory`."""
    with _open_directory(directory) as fd:
        try:
            quota = syscalls.quotactl_fd(fd, _Q_GETQUOTA, project_id, bytes(_DQBLK.size))
        except FileNotFoundError:  # XFS has no entry for an unused project
            return ProjectUsage(0, 0)
    _, size, _, inode_count, _ = _DQBLK.unpack(quota)
    return ProjectUsage(size, inode_count)


def _open_directory(directory: Path) -> AbstractContextManager[int]:
    return closing_fd(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
