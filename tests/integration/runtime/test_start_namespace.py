"""On a node with many containers, the OCI runtime starts without other pods' mounts."""

import json
import os
import re
import subprocess
from contextlib import ExitStack

import pytest

from cri_shim import layout
from cri_shim.api import cri_pb2 as api
from cri_shim.linux import mountinfo, mounts, syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.linux.mount_namespace import create_partial_namespace
from cri_shim.runtime.start_namespace import MIN_CONTAINER_COUNT, open_start_namespace
from cri_shim.util import thread_pool
from testing.node import create_temporary_directory
from testing.runtimes import CriShim

# Options and the mounted directory, without IDs and peer groups.
LIST_MOUNTS = "cut -d' ' -f4-6 /proc/self/mountinfo"
HOST_NAMESPACE_MESSAGE = "starting in the host's mount namespace"


@pytest.fixture
def mount_tmpfs(node):
    with ExitStack() as stack:

        def create_mount(path):
            path.mkdir(parents=True)
            syscalls.mount("tmpfs", path, "tmpfs")
            stack.callback(mounts.unmount, path)
            (path / "name").write_text(f"{path.name}\n")
            return path

        yield create_mount


@pytest.fixture(scope="module")
def large_node(registry, _shared):
    """A daemon with the handlers crun and runc, and enough containers."""
    _shared.close()
    toml = 'log_level = "debug"\n[handlers.runc]\nruntime = "runc"\n'
    with CriShim(registry.address, runtime="crun", toml=toml) as daemon:
        daemon.cri.pull_image()
        pod = daemon.cri.run_default_pod()
        for _ in range(MIN_CONTAINER_COUNT):
            daemon.cri.start_container(pod)
        yield daemon


def read_mount_table(namespace_fd):
    command = ["nsenter", f"--mount=/proc/self/fd/{namespace_fd}", "cat", "/proc/self/mountinfo"]
    return subprocess.check_output(command, pass_fds=[namespace_fd])


def build_mount(host_path, container_path, **fields):
    return {"host_path": str(host_path), "container_path": container_path, **fields}


def test_a_partial_namespace_has_only_the_mounts_on_its_paths(mount_tmpfs):
    directory = create_temporary_directory("mounts")
    tree = mount_tmpfs(directory / "tree")
    inner = mount_tmpfs(tree / "inner")
    links = mount_tmpfs(directory / "links")
    target = mount_tmpfs(directory / "target")
    mount_tmpfs(target / "unrelated")
    (links / "link").symlink_to("../target")
    host_mounts = mountinfo.read_mounts()
    creation = thread_pool.start_thread(
        lambda: create_partial_namespace(
            [f"{links}/link/name", "/missing/path", "/usr/bin", "/lib"], [str(tree), "/proc"]
        )
    )
    with closing_fd(creation.result()) as fd:
        table = mountinfo.parse_mounts(read_mount_table(fd))
    mount_points = {mount.mount_point for mount in table}
    below_directory = {path for path in mount_points if path.is_relative_to(directory)}
    assert below_directory == {tree, inner, links, target}
    assert not any("shared" in mount.propagation_tags for mount in table)
    assert mountinfo.read_mounts() == host_mounts


@pytest.mark.parametrize("handler", ["", "runc"])
def test_a_container_has_the_same_mounts_as_from_the_hosts_namespace(
    large_node, mount_tmpfs, handler
):
    cri = large_node.cri
    directory = create_temporary_directory("volumes")
    outer = mount_tmpfs(directory / "outer")
    mount_tmpfs(outer / "plain/inner")
    volumes = [build_mount(outer / "plain", "/data"), build_mount(outer / "name", "/name")]
    # Propagation selects the host's namespace.
    slave = build_mount(outer, "/slave", propagation=api.PROPAGATION_HOST_TO_CONTAINER)
    pod = cri.run_default_pod(handler=handler)
    container = cri.start_container(pod, mounts=volumes)
    reference = cri.start_container(pod, mounts=[*volumes, slave])

    def list_mounts(container_id):
        table = re.sub(container_id, "ID", cri.exec_shell(container_id, LIST_MOUNTS))
        return sorted(line for line in table.splitlines() if " /slave" not in line)

    assert list_mounts(container) == list_mounts(reference)
    assert cri.exec_shell(container, "cat /data/inner/name /name") == "inner\nouter\n"
    cri.exec_shell(container, "echo shared >/dev/shm/file")
    assert cri.exec_shell(reference, "cat /dev/shm/file") == "shared\n"
    netns_inode = os.stat(f"/run/netns/cri-{pod.id}").st_ino
    assert cri.exec_shell(container, "readlink /proc/1/ns/net") == f"net:[{netns_inode}]\n"
    assert HOST_NAMESPACE_MESSAGE not in large_node.log


@pytest.mark.parametrize("handler", ["", "runc"])
def test_mounts_propagate_in_both_directions(large_node, mount_tmpfs, handler):
    cri = large_node.cri
    volume = mount_tmpfs(create_temporary_directory("volumes") / "shared")
    security = {"security_context": {"privileged": True}}
    pod = cri.run_default_pod(handler=handler, linux=security)
    mount = build_mount(volume, "/data", propagation=api.PROPAGATION_BIDIRECTIONAL)
    container = cri.start_container(pod, mounts=[mount], linux=security)
    mount_tmpfs(volume / "from-host")
    assert cri.exec_shell(container, "cat /data/from-host/name") == "from-host\n"
    cri.exec_shell(container, "mkdir /data/from-pod && mount -t tmpfs tmpfs /data/from-pod")
    assert os.path.ismount(volume / "from-pod")


@pytest.mark.parametrize("handler", ["", "runc"])
def test_a_volume_shows_other_pods_network_namespaces(large_node, handler):
    cri = large_node.cri
    other = cri.run_default_pod()
    path = f"/run/netns/cri-{other.id}"
    pod = cri.run_default_pod(handler=handler)
    for host_path, prefix in ("/run", "/host/run"), ("/", "/host"):
        volumes = [build_mount(host_path, prefix, readonly=True)]
        inode = cri.run_and_get_output(pod, f"stat -c %i /host{path}", mounts=volumes)
        assert int(inode) == os.stat(path).st_ino
    assert HOST_NAMESPACE_MESSAGE not in large_node.log


def test_a_terminal_and_user_and_pid_namespaces_work(large_node):
    cri = large_node.cri
    mappings = [{"host_id": 100_000, "container_id": 0, "length": 65536}]
    options = {
        "pid": api.POD,
        "userns_options": {"mode": api.POD, "uids": mappings, "gids": mappings},
    }
    pod = cri.run_default_pod(
        handler="runc", linux={"security_context": {"namespace_options": options}}
    )
    output = cri.run_and_get_output(pod, "tty; cat /proc/1/comm /proc/self/uid_map", tty=True)
    assert output.split()[0] == "/dev/pts/0"
    assert output.split()[2:] == ["0", "100000", "65536"]
    assert HOST_NAMESPACE_MESSAGE not in large_node.log


async def test_the_start_namespace_lacks_other_pods_mounts(large_node):
    cri = large_node.cri
    other = cri.run_default_pod()
    pod = cri.run_default_pod()
    bundle_directory = large_node.root / "containers" / cri.create_container(pod)
    async with open_start_namespace(large_node.runtime, bundle_directory, []) as fd:
        table = read_mount_table(fd).decode()
    assert f"/run/netns/cri-{pod.id}" in table
    assert other.id not in table
    assert table.count("/rootfs ") == 1


async def test_a_container_without_a_mount_namespace_starts_in_the_hosts(large_node):
    cri = large_node.cri
    bundle_directory = large_node.root / "containers" / cri.create_container(cri.run_default_pod())
    spec_path = bundle_directory / layout.SPEC_FILE
    spec = json.loads(spec_path.read_bytes())
    spec["linux"]["namespaces"].remove({"type": "mount"})
    spec_path.write_text(json.dumps(spec))
    async with open_start_namespace(large_node.runtime, bundle_directory, []) as fd:
        assert fd is None
