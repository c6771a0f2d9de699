"""The SELinux labels in a spec. The test kernels do not enforce them."""

import os

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci import selinux

POLICY = selinux.SelinuxLabels(
    "system_u:system_r:container_t:s0", "system_u:object_r:container_file_t:s0"
)
read_policy = selinux.load_policy_labels.__wrapped__


@pytest.fixture(autouse=True)
def stub_policy(unrestricted_node, monkeypatch):
    monkeypatch.setattr(selinux, "load_policy_labels", lambda: POLICY)


def get_labels(spec):
    return spec["process"].get("selinuxLabel"), spec["linux"].get("mountLabel")


def test_pod_gets_an_unused_category_pair(monkeypatch):
    monkeypatch.setattr(selinux, "_CATEGORY_COUNT", 3)
    assert selinux.allocate_level(api.PodSandboxConfig(), {"s0:c0,c1", "s0:c1,c2"}) == "s0:c0,c2"
    config = api.PodSandboxConfig(
        linux={"security_context": {"selinux_options": {"level": "s0:c7"}}}
    )
    assert selinux.allocate_level(config, {"s0:c7"}) == "s0:c7"


def test_only_an_enforcing_node_needs_a_policy_for_containers(monkeypatch, tmp_path, write_file):
    monkeypatch.setattr(selinux, "_SELINUXFS", tmp_path)
    monkeypatch.setattr(selinux, "_CONFIG_DIRECTORY", tmp_path)
    write_file("config", "SELINUX=permissive\nSELINUXTYPE=targeted\n")
    write_file("enforce", "0")
    assert read_policy() is None
    write_file("enforce", "1")
    with pytest.raises(Unsupported, match="container-selinux"):
        read_policy()
    write_file("targeted/contexts/lxc_contexts", 'process = "{}"\nfile = "{}"\n'.format(*POLICY))
    assert read_policy() == POLICY


def test_container_options_override_the_pod_options(build_spec):
    assert get_labels(build_spec()) == (f"{POLICY.process}:c1,c2", f"{POLICY.mount}:c1,c2")
    pod = {"linux": {"security_context": {"selinux_options": {"type": "a_t", "level": "s0:c5"}}}}
    spec = build_spec(pod=pod, security={"selinux_options": {"type": "spc_t"}})
    assert get_labels(spec) == ("system_u:system_r:spc_t:s0:c5", f"{POLICY.mount}:c5")


def test_privileged_container_has_no_label(build_spec):
    pod = {"linux": {"security_context": {"privileged": True}}}
    assert get_labels(build_spec(pod=pod, security={"privileged": True})) == (None, None)


@pytest.mark.parametrize("options", [{"level": 's0",dev'}, {"type": "a:b"}])
def test_malformed_option_is_rejected(build_spec, options):
    with pytest.raises(InvalidRequest, match="selinux_options"):
        build_spec(security={"selinux_options": options})


def test_relabelling_stays_inside_the_volume(build_spec, write_file, tmp_path, monkeypatch):
    write_file("volume/directory/file", "")
    write_file("outside/file", "")
    (tmp_path / "volume/link").symlink_to(tmp_path / "outside")
    labels_by_inode = {}

    def record_label(path, name, value, *, follow_symlinks):
        labels_by_inode[os.stat(path, follow_symlinks=follow_symlinks).st_ino] = value.decode()

    monkeypatch.setattr(os, "setxattr", record_label)
    mount = {"host_path": str(tmp_path / "volume"), "container_path": "/v", "selinux_relabel": True}
    build_spec(mounts=[mount])
    statuses = [
        (tmp_path / "volume" / name).lstat() for name in ("", "directory", "directory/file", "link")
    ]
    assert labels_by_inode == {status.st_ino: f"{POLICY.mount}:c1,c2" for status in statuses}
    with pytest.raises(InvalidRequest, match="/usr is a system directory"):
        build_spec(mounts=[mount | {"host_path": "/usr/"}])
