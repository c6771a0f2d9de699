"""Unusual paths for the root and state directories."""

import os
from pathlib import Path

import pytest

from cri_shim.api import cri_pb2 as api

DEBIAN_RUNC_PATH = "/usr/sbin/runc"
ID_MAPPINGS = [{"host_id": 100_000, "container_id": 0, "length": 65536}]


def create_private_long_paths(base_directory):
    base_directory.chmod(0o700)
    parent = base_directory / "a b\\é" / ("long" * 50)
    return parent / "ro,o:t", parent / "state"


def create_symlinked_paths(base_directory):
    (base_directory / "disk").mkdir()
    (base_directory / "link").symlink_to("disk")
    return base_directory / "link/root", base_directory / "link/state"


def create_shared_relative_path(base_directory):
    return (Path(os.path.relpath(base_directory / "both")),) * 2


@pytest.mark.parametrize(
    ("create_paths", "runtime"),
    [
        (create_private_long_paths, DEBIAN_RUNC_PATH),
        (create_private_long_paths, "crun"),
        (create_symlinked_paths, "runc"),
        (create_shared_relative_path, "crun"),
    ],
)
@pytest.mark.slow
def test_pods_run_without_leaks(daemon, no_leaks, create_paths, runtime):
    shim = daemon(runtime=runtime, start=False)
    shim.root, shim.state = create_paths(shim.directory)
    cri = shim.start().cri
    cri.pull_image()
    with no_leaks(shim):
        pod = cri.run_default_pod(
            linux={"security_context": {"namespace_options": {"pid": api.POD}}}
        )
        assert "terminal" in cri.run_and_get_output(
            pod, "sleep 1000 & test -t 0 && echo terminal", tty=True
        )
        assert cri.exec_shell(cri.start_container(pod), "echo in") == "in\n"
        cri.remove_pod(pod)


def test_user_namespace_needs_no_access_to_the_directories(daemon, no_leaks):
    shim = daemon(start=False)
    shim.root, shim.state = create_private_long_paths(shim.directory)
    cri = shim.start().cri
    cri.pull_image()
    options = {
        "pid": api.POD,
        "userns_options": {"mode": api.POD, "uids": ID_MAPPINGS, "gids": ID_MAPPINGS},
    }
    with no_leaks(shim):
        pod = cri.run_default_pod(
            "mapped", linux={"security_context": {"namespace_options": options}}
        )
        volume = {"container_path": "/image", "readonly": True, "image": {"image": cri.image}}
        container = cri.start_container(pod, mounts=[volume])
        script = "touch /new /dev/shm/new; cat /etc/hostname /proc/self/uid_map; ls -d /image/bin"
        assert cri.exec_shell(container, script).split() == [
            "mapped",
            "0",
            "100000",
            "65536",
            "/image/bin",
        ]
        assert cri.exec_shell(container, "stat -c %u:%g /dev/mqueue") == "0:0\n"
        cri.remove_pod(pod)
    assert not os.listdir("/run/cri-shim-roots")
