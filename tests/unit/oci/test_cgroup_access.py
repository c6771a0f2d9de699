"""The combinations of `cgroupns_options` and `cgroup_mount_mode` on a cgroup v2 node."""

from dataclasses import replace
from pathlib import Path

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci.cgroup_access import resolve_cgroup_access

READ_ONLY = api.CGROUP_MOUNT_MODE_READ_ONLY
READ_WRITE = api.CGROUP_MOUNT_MODE_READ_WRITE


@pytest.fixture
def resolve_access(create_builder_and_context, monkeypatch):
    monkeypatch.setattr(CgroupManager, "has_nsdelegate", lambda _: True)

    def resolve(namespace_mode=None, mount_mode=0, privileged=False, namespaces=None, **options):
        security = {"cgroup_mount_mode": mount_mode, "privileged": privileged}
        if namespace_mode is not None:
            security["namespace_options"] = {"cgroupns_options": {"mode": namespace_mode}}
        _, context = create_builder_and_context(security=security, **options)
        context = replace(context, pod=replace(context.pod, namespaces=namespaces or {}))
        return resolve_cgroup_access(context, CgroupManager(is_unified=True, is_systemd=False))

    return resolve


@pytest.mark.parametrize(
    ("request_fields", "expected"),
    [
        ({}, (True, "cgroup", "ro")),
        ({"mount_mode": READ_ONLY}, (True, "cgroup", "ro")),
        ({"mount_mode": READ_WRITE}, (True, "cgroup", "rw")),
        ({"namespace_mode": api.NODE}, (False, "bind", "ro")),
        ({"privileged": True}, (False, "bind", "rw")),
        ({"privileged": True, "namespace_mode": api.CONTAINER}, (True, "cgroup", "rw")),
        (
            {"privileged": True, "namespace_mode": api.NODE, "mount_mode": READ_WRITE},
            (False, "bind", "rw"),
        ),
    ],
)
def test_request_selects_namespace_and_mount(resolve_access, request_fields, expected):
    has_namespace, mount = resolve_access(**request_fields)
    assert (has_namespace, mount.type, mount.options[-1]) == expected


@pytest.mark.parametrize(
    ("request_fields", "message"),
    [
        ({"namespace_mode": api.POD}, "must be CONTAINER or NODE"),
        ({"namespace_mode": api.TARGET}, "must be CONTAINER or NODE"),
        ({"namespace_mode": api.NODE, "mount_mode": READ_WRITE}, "only a privileged container"),
        ({"namespace_mode": api.NODE, "namespaces": {"user": Path("/user")}}, "user namespace"),
        ({"mount_mode": READ_ONLY, "privileged": True}, "is privileged"),
        ({"mount_mode": 9}, "not 9"),
        ({"mount_mode": READ_ONLY, "mounts": [{"container_path": "/sys/fs/cgroup/"}]}, "replaces"),
        ({"mount_mode": READ_ONLY, "mounts": [{"container_path": "/sys"}]}, "replaces"),
    ],
)
def test_forbidden_combination_is_rejected(resolve_access, request_fields, message):
    with pytest.raises(InvalidRequest, match=message):
        resolve_access(**request_fields)


@pytest.mark.parametrize(
    "request_fields", [{"namespace_mode": api.NODE}, {"mount_mode": READ_ONLY}]
)
def test_sandboxed_runtime_rejects_both_fields(resolve_access, request_fields):
    with pytest.raises(Unsupported):
        resolve_access(features={"has_host_cgroups": False}, **request_fields)
