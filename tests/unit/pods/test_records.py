"""The defaults of fields that release 0.1.0 did not store."""

import pytest
from msgspec import structs

from cri_shim.cgroups.hierarchy import SCOPE_PREFIX, CgroupManager
from cri_shim.pods.records import ContainerRecord, PodRecord


@pytest.mark.parametrize("record_class", [PodRecord, ContainerRecord])
def test_record_without_a_scope_prefix_keeps_its_scope_name(record_class):
    defaults = {field.name: field.default for field in structs.fields(record_class)}
    cgroups = CgroupManager(is_unified=True, is_systemd=True)
    old = cgroups.get_child_cgroup("pod.slice", "ID", defaults["scope_prefix"])
    new = cgroups.get_child_cgroup("pod.slice", "ID", SCOPE_PREFIX)
    assert (old.path, old.oci_path) == ("/pod.slice/cri-shim-ID.scope", "pod.slice:cri-shim:ID")
    assert new.path == "/pod.slice/cri-containerd-ID.scope"
    assert new.oci_path == "pod.slice:cri-containerd:ID"
