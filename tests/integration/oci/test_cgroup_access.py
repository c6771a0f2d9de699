"""Cgroup namespaces and cgroup mount modes in real containers."""

import os
from pathlib import Path

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from testing.assertions import assert_rpc_error
from testing.node import is_cgroup_v2

for_each_runtime = pytest.mark.parametrize("runtime", ["runc", "crun"])
PRIVILEGED = {"security_context": {"privileged": True}}
READ_WRITE = {"security_context": {"cgroup_mount_mode": api.CGROUP_MOUNT_MODE_READ_WRITE}}


def read_cgroup_mounts():
    return [line for line in Path("/proc/self/mounts").read_text().splitlines() if "cgroup" in line]


def has_nsdelegate():
    return is_cgroup_v2() and any("nsdelegate" in line for line in read_cgroup_mounts())


@for_each_runtime
def test_cgroup_namespace_follows_the_mode(daemon, runtime):
    cri = daemon(runtime=runtime).cri
    assert cri.Status().runtime_handlers[0].features.cgroup_namespaces
    pod = cri.run_default_pod(linux=PRIVILEGED)
    initial_mounts = read_cgroup_mounts()
    node_namespace = os.readlink("/proc/self/ns/cgroup")
    script = """readlink /proc/self/ns/cgroup; grep -E '^0::|:memory:' /proc/self/cgroup | head -n1
        cd /sys/fs/cgroup; cd memory 2>/dev/null; mkdir probe 2>/dev/null && rmdir probe; echo $?"""
    for privileged in (False, True):
        for mode in (api.CONTAINER, api.NODE):
            options = {"cgroupns_options": {"mode": mode}}
            security = {"privileged": privileged, "namespace_options": options}
            container = cri.start_container(pod, linux={"security_context": security})
            namespace, membership, mkdir_status = cri.exec_shell(container, script).split()
            assert (namespace == node_namespace) == (mode == api.NODE)
            assert membership.endswith(":/") == (mode == api.CONTAINER)
            assert (mkdir_status == "0") == privileged
            assert read_cgroup_mounts() == initial_mounts  # the superblock keeps its options


@pytest.mark.skipif(not has_nsdelegate(), reason="needs cgroup v2 with nsdelegate")
@for_each_runtime
def test_writable_cgroup_allows_children_but_keeps_its_limits(daemon, runtime):
    cri = daemon(runtime=runtime).cri
    assert cri.Status().features.cgroup_mount_mode
    pod = cri.run_default_pod(linux=PRIVILEGED)
    cri.run_and_get_output(pod, ["true"], linux=PRIVILEGED)  # must not clear nsdelegate
    container = cri.start_container(pod, linux=READ_WRITE)
    script = """cd /sys/fs/cgroup; mkdir child; echo 1 >child/cgroup.procs
        echo max >memory.max; cat memory.max /proc/1/cgroup"""
    assert cri.exec_shell(container, script).split() == [str(256 << 20), "0::/child"]
    cri.remove_pod(pod)
    assert not list(Path("/sys/fs/cgroup").rglob(f"*{container}*"))


@pytest.mark.skipif(has_nsdelegate(), reason="needs a node without nsdelegate")
def test_writable_cgroup_is_rejected_without_nsdelegate(cri):
    assert not cri.Status().features.cgroup_mount_mode
    with assert_rpc_error(grpc.StatusCode.FAILED_PRECONDITION, "nsdelegate"):
        cri.create_container(cri.run_default_pod(), linux=READ_WRITE)


def test_pod_with_cgroupns_options_is_rejected(cri):
    options = {"cgroupns_options": {"mode": api.CONTAINER}}
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, "cgroupns_options"):
        cri.run_default_pod(linux={"security_context": {"namespace_options": options}})
