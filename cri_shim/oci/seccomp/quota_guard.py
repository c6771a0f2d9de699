"""The seccomp rules that keep a container's files in the project of its disk quota.

Linux lets a file's owner change its project, or stop a directory's files from inheriting it, with
no capability. A user namespace does not prevent that for a file that overlayfs has yet to copy up.
"""

import errno
import os
from functools import lru_cache

import msgspec

from cri_shim.errors import Unsupported
from cri_shim.linux.project_quota import FS_IOC_FSSETXATTR
from cri_shim.oci.context import ContainerContext
from cri_shim.oci.seccomp import default, intersection
from cri_shim.oci.spec import Seccomp, SeccompArgument, SeccompRule

_FS_IOC_SETFLAGS = 0x40086602
_FS_IOC32_SETFLAGS = 0x40046602
_REQUEST_MASK = 0xFFFFFFFF  # the kernel ignores the upper half of an ioctl's request
_DENY_RULES = (
    SeccompRule(("file_setattr",), "SCMP_ACT_ERRNO", errno_ret=errno.ENOSYS),
    *(
        SeccompRule(
            ("ioctl",),
            "SCMP_ACT_ERRNO",
            (SeccompArgument(1, "SCMP_CMP_MASKED_EQ", _REQUEST_MASK, request),),
        )
        for request in (FS_IOC_FSSETXATTR, _FS_IOC_SETFLAGS, _FS_IOC32_SETFLAGS)
    ),
)
_PERMISSIVE_ACTIONS = ("SCMP_ACT_ALLOW", "SCMP_ACT_LOG", "SCMP_ACT_TRACE")
# The system calls of Linux that the default profile has for no set of capabilities, or only with
# conditions, and that are not file_setattr.
_OTHER_SYSCALLS = """
    socket personality add_key request_key keyctl io_uring_setup io_uring_enter io_uring_register
    userfaultfd pivot_root swapon swapoff kexec_load kexec_file_load migrate_pages move_pages
    open_tree_attr file_getattr listns uprobe sysfs ustat uselib vm86 vm86old nice readdir
    signal sigaction sigpending sigsuspend sgetmask ssetmask
    oldfstat oldlstat oldstat olduname oldolduname
"""


def restrict_filter(profile: Seccomp | None, context: ContainerContext) -> Seccomp | None:
    """Return `profile`, which is None if unconfined, with the rules for the container `context`.

    A privileged container could lift its quota anyway, and gVisor passes on no such call.
    """
    features = context.pod.features
    if context.config.linux.security_context.privileged or features.has_builtin_confinement:
        return profile
    if not features.has_seccomp:
        raise Unsupported(f"max_writable_bytes needs seccomp, which {features.version} lacks")
    return add_guard_rules(profile)


def add_guard_rules(profile: Seccomp | None) -> Seccomp:
    """Return a filter that denies changes of a file's project, and otherwise equals `profile`."""
    machine = os.uname().machine
    profile = profile or Seccomp("SCMP_ACT_ALLOW", default.ARCHITECTURES[machine])
    return _intersect_with_guard(msgspec.json.encode(profile), machine)


@lru_cache(maxsize=16)
def _intersect_with_guard(encoded_profile: bytes, machine: str) -> Seccomp:
    profile = msgspec.json.decode(encoded_profile, type=Seccomp)
    if profile.default_action in _PERMISSIVE_ACTIONS:
        # The runtime drops a rule for a name that its libseccomp does not know, and file_setattr
        # is recent. So only an allowlist is sure to deny it.
        names = (*default.list_syscall_names(machine), *_OTHER_SYSCALLS.split())
        guard = Seccomp(
            "SCMP_ACT_ERRNO",
            profile.architectures,
            syscalls=(SeccompRule(names, "SCMP_ACT_ALLOW"), *_DENY_RULES),
            default_errno_ret=errno.ENOSYS,
        )
    else:
        guard = Seccomp("SCMP_ACT_ALLOW", profile.architectures, syscalls=_DENY_RULES)
    return intersection.intersect_profiles(profile, guard)
