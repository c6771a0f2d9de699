"""Image VOLUMEs and /etc/mtab in real containers."""

import os
import stat

import pytest

from conformance.differential.scenarios import USER_NAMESPACE
from cri_shim.api import cri_pb2 as api
from cri_shim.linux import mounts, syscalls
from cri_shim.pods.sandbox_files import create_mtab_link
from testing.images import Symlink, build_busybox_layer, build_layer
from testing.node import create_temporary_directory

with_and_without_user_namespace = pytest.mark.parametrize(
    "pod_config", [{}, USER_NAMESPACE], ids=["host-users", "user-namespace"]
)


@pytest.fixture
def pull_image(cri, registry):
    def pull_image(files, **config):
        image = registry.push_image(
            "image-paths", [build_busybox_layer(), build_layer(files)], **config
        )
        cri.pull_image(image)
        return image

    return pull_image


@pytest.mark.parametrize(
    "files", [{}, {"db/data/seed": ""}, {"db/data": Symlink("/tmp")}], ids=["absent", "dir", "link"]
)
def test_data_in_a_volume_below_a_pod_mount_reaches_that_mount(cri, pull_image, tmp_path, files):
    image = pull_image(files, Volumes={"/db/data": {}})
    volumes = [{"host_path": str(tmp_path / "claim"), "container_path": "/db"}]
    cri.run_and_get_output(
        cri.run_default_pod(),
        "mkdir -p /db/data; echo row >/db/data/table",
        image=image,
        mounts=volumes,
    )
    assert (tmp_path / "claim/data/table").read_text() == "row\n"


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_default_mounts_do_not_propagate_through_a_volume_above_them(daemon, runtime):
    cri = daemon(runtime=runtime).cri
    volume = create_temporary_directory("volume")
    syscalls.mount("tmpfs", volume, "tmpfs")
    try:
        os.mknod(volume / "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        for name in ("cgroup", "shm"):
            (volume / name).mkdir()
            (volume / name / "from-host").write_text(f"{name}\n")
        security = {"security_context": {"privileged": True}}
        request = {"host_path": str(volume), "propagation": api.PROPAGATION_BIDIRECTIONAL}
        output = cri.run_and_get_output(
            cri.run_default_pod(linux=security),
            "cat /sys/fs/cgroup/from-host /dev/shm/from-host",
            mounts=[request | {"container_path": path} for path in ("/sys/fs", "/dev")],
            linux=security,
        )
        assert not any(map(os.path.ismount, volume.iterdir()))
        assert output == "cgroup\nshm\n"
    finally:
        mounts.unmount(volume)


@with_and_without_user_namespace
def test_volume_that_no_layer_has_belongs_to_the_container_user(cri, pull_image, pod_config):
    volumes = {"/new": {}, "/new/nested": {}, "/existing": {}}
    image = pull_image({"existing": None}, User="1234:56", Volumes=volumes)
    script = "touch /new/file /new/nested/file && stat -c %u:%g /new /new/nested /existing"
    output = cri.run_and_get_output(cri.run_default_pod(**pod_config), script, image=image)
    assert output.split() == ["1234:56", "1234:56", "0:0"]


@with_and_without_user_namespace
def test_mtab_lists_the_mounts_under_a_read_only_root(cri, pod_config):
    script = "grep -c '^proc /proc ' /etc/mtab; stat -c %u:%g /etc/mtab"
    linux = {"security_context": {"readonly_rootfs": True}}
    assert cri.run_and_get_output(
        cri.run_default_pod(**pod_config), script, linux=linux
    ).split() == ["1", "0:0"]


def test_mtab_of_the_image_is_kept(cri, pull_image):
    image = pull_image({"etc/mtab": "from the image\n"})
    assert (
        cri.run_and_get_output(cri.run_default_pod(), "cat /etc/mtab", image=image)
        == "from the image\n"
    )


def test_mtab_link_is_created_in_an_image_without_etc(tmp_path):
    create_mtab_link(tmp_path, (os.getuid(), os.getgid()))
    assert os.readlink(tmp_path / "etc/mtab") == "/proc/mounts"


@pytest.mark.parametrize("target_exists", [True, False])
def test_mtab_link_stays_inside_the_root(tmp_path, target_exists):
    rootfs = tmp_path / "rootfs"
    outside = tmp_path / "outside"
    inside = rootfs / outside.relative_to("/")
    outside.mkdir()
    (inside if target_exists else rootfs).mkdir(parents=True)
    (rootfs / "etc").symlink_to(outside)
    create_mtab_link(rootfs, (os.getuid(), os.getgid()))
    assert os.listdir(outside) == []
    assert (inside / "mtab").is_symlink() == target_exists
