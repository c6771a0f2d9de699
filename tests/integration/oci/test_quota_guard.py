"""The seccomp rules of a container with a disk quota, which need no quota to be tested."""

import errno

import msgspec
import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.oci.seccomp import default, quota_guard
from cri_shim.oci.spec import Seccomp, SeccompRule
from testing.node import run_command

# Each call has an invalid argument, so one that passes the filter fails with EBADF.
PROBE_SOURCE = r"""
#include <errno.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
#define PROBE(name, ...) (errno = 0, syscall(__VA_ARGS__), printf("%s %d\n", name, errno))
int main(void) {
    PROBE("set_project", SYS_ioctl, -1L, FS_IOC_FSSETXATTR, 0L);
    PROBE("set_project_high_bits", SYS_ioctl, -1L, FS_IOC_FSSETXATTR | 1UL << 40, 0L);
    PROBE("set_flags", SYS_ioctl, -1L, FS_IOC_SETFLAGS, 0L);
    PROBE("set_flags_32", SYS_ioctl, -1L, FS_IOC32_SETFLAGS, 0L);
    PROBE("file_setattr", 469, -1L, "file", 0L, 0L, 0L);
    PROBE("get_project", SYS_ioctl, -1L, FS_IOC_FSGETXATTR, 0L);
    PROBE("setns", SYS_setns, -1L, 0L);
    int denied_count = 0;
    for (int bit = 0; bit < 32; bit++) {
        syscall(SYS_ioctl, -1L, FS_IOC_FSSETXATTR ^ 1UL << bit, 0L);
        denied_count += errno != EBADF;
        syscall(SYS_ioctl, -1L, FS_IOC_SETFLAGS ^ 1UL << bit, 0L);
        denied_count += errno != EBADF;
    }
    printf("denied_similar_requests %d\n", denied_count);
}
"""


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_only_changes_of_a_project_are_denied(daemon, tmp_path, runtime):
    run_command("gcc", "-static", "-xc", "-o", tmp_path / "probe", "-", stdin=PROBE_SOURCE)
    cri = daemon(runtime=runtime).cri
    pod = cri.run_host_network_pod()
    denylist = Seccomp(
        "SCMP_ACT_ALLOW", syscalls=[SeccompRule(["setns"], "SCMP_ACT_ERRNO", errno_ret=errno.EIO)]
    )
    runtime_default = default.build_profile(frozenset(), run_command("uname", "-m").strip())
    for base, setns_errno in (
        (None, errno.EBADF),
        (denylist, errno.EIO),
        (runtime_default, errno.EPERM),
    ):
        path = tmp_path / f"{setns_errno}.json"
        path.write_bytes(msgspec.json.encode(quota_guard.add_guard_rules(base)))
        profile = {"profile_type": api.SecurityProfile.Localhost, "localhost_ref": str(path)}
        output = cri.run_and_get_output(
            pod,
            ["/probe"],
            mounts=[{"host_path": str(tmp_path / "probe"), "container_path": "/probe"}],
            linux={"security_context": {"seccomp": profile}},
        )
        results = {name: int(value) for name, value in map(str.split, output.splitlines())}
        assert results.pop("file_setattr") in (errno.ENOSYS, errno.EPERM)
        assert results == {
            "set_project": errno.EPERM,
            "set_project_high_bits": errno.EPERM,
            "set_flags": errno.EPERM,
            "set_flags_32": errno.EPERM,
            "get_project": errno.EBADF,
            "setns": setns_errno,
            "denied_similar_requests": 0,
        }
