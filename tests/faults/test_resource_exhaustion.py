"""A full disk, a disk that takes no writes, and no free descriptors."""

import itertools
import os
import resource
import shutil
import signal
from contextlib import contextmanager, suppress

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.cgroups import hierarchy
from testing.assertions import assert_rpc_error
from testing.images import build_layer
from testing.node import run_command, wait_until
from testing.processes import get_process, list_processes
from tests.keeper_processes import find_pid


def exhaust_disk(disk, resource_type):
    filler = disk / "filler"
    filler.mkdir(exist_ok=True)
    if resource_type == "inodes":
        with suppress(OSError):
            for number in itertools.count(len(os.listdir(filler))):
                (filler / str(number)).touch()
        return
    with (filler / "blocks").open("ab", buffering=0) as file:
        for size in (1 << 20, 4096, 4096):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
            run_command("sync", "--file-system", disk)  # which frees what the journal was holding


def start_daemon_in(daemon, **directories):
    shim = daemon(runtime="crun", start=False)
    vars(shim).update(directories)
    shim.start().cri.pull_image()
    return shim


def list_objects(cri):
    return (
        {pod.id: pod.state for pod in cri.ListPodSandbox().items},
        {container.id: container.state for container in cri.ListContainers().containers},
        {image.id for image in cri.ListImages().images},
    )


def try_pod_lifecycle(cri):
    """Run a pod's lifecycle, and return whether it succeeded. Any error must be a handled one."""
    try:
        container = cri.start_container(pod := cri.run_default_pod())
        cri.ExecSync(container_id=container, cmd=["true"])
        cri.remove_pod(pod)
    except grpc.RpcError as error:
        assert "internal error" not in error.details()
        assert error.code() != grpc.StatusCode.DEADLINE_EXCEEDED
        return False
    return True


def remove_all_pods(cri):
    for pod in cri.ListPodSandbox().items:
        cri.remove_pod(pod.id)


@pytest.mark.parametrize("resource_type", ["blocks", "inodes"])
@pytest.mark.slow
def test_a_full_root_restarts_lists_and_removes(disk, daemon, registry, resource_type):
    shim = start_daemon_in(daemon, root=disk / "root")
    cri = shim.cri
    image = registry.push_image("full/big", [build_layer({"big": os.urandom(2 << 20)})])
    cri.pull_image(image)
    pod = cri.run_default_pod()
    running_container = cri.start_container(pod)
    removed_container = cri.start_container(pod)
    before = list_objects(cri)
    exhaust_disk(disk, resource_type)
    assert not try_pod_lifecycle(cri)
    for restart in (shim.kill, shim.stop):
        restart()
        exhaust_disk(disk, resource_type)
        shim.start()
        assert all(
            old_states.items() <= new_states.items()
            for old_states, new_states in zip(before[:2], list_objects(cri)[:2], strict=True)
        )
        assert list_objects(cri)[2] == before[2]
    assert cri.exec_shell(running_container, "echo alive") == "alive\n"
    exhaust_disk(disk, resource_type)
    cri.RemoveContainer(container_id=removed_container)
    exhaust_disk(disk, resource_type)
    cri.RemoveImage(image={"image": image})
    wait_until(lambda: len(os.listdir(shim.root / "images/layers")) == 1, "the layer's removal")
    shim.kill()
    exhaust_disk(disk, resource_type)
    shim.start()
    assert (set(list_objects(cri)[1]), len(list_objects(cri)[2])) == ({running_container}, 1)
    remove_all_pods(cri)
    shutil.rmtree(disk / "filler")
    assert try_pod_lifecycle(cri)
    assert len(list(shim.root.glob("reserve-*"))) == 8


@pytest.mark.slow
def test_inode_exhaustion_at_any_step_leaks_nothing(disk, daemon, no_leaks):
    shim = start_daemon_in(daemon, root=disk / "root")
    assert try_pod_lifecycle(shim.cri)  # which creates the audit log
    with no_leaks(shim):
        for free in range(100):
            exhaust_disk(disk, "inodes")
            for name in os.listdir(disk / "filler")[:free]:
                (disk / "filler" / name).unlink()
            has_succeeded = try_pod_lifecycle(shim.cri)
            remove_all_pods(shim.cri)
            shutil.rmtree(disk / "filler")
            if has_succeeded:
                break
    assert has_succeeded


@pytest.mark.parametrize("resource_type", ["blocks", "inodes"])
def test_a_full_state_directory_loses_no_exit(tmp_path, daemon, resource_type):
    run_command("mount", "-t", "tmpfs", "-o", "size=4m,nr_inodes=300,mode=755", "tmpfs", tmp_path)
    shim = daemon(runtime="crun", start=False)
    shim.state = tmp_path / shim.directory.name
    cri = shim.start().cri
    cri.pull_image()
    container = cri.start_container(
        cri.run_default_pod(), "trap 'exit 7' TERM; echo up; sleep 1000 & wait"
    )
    cri.wait_for_log(container, "up")
    exhaust_disk(tmp_path, resource_type)
    try_pod_lifecycle(cri)
    shim.kill()
    exhaust_disk(tmp_path, resource_type)
    (shell,) = [p for p in list_processes() if p.command.startswith("sh -c trap")]
    keeper_pid = find_pid(shim, "keeper")
    os.kill(shell.pid, signal.SIGTERM)
    wait_until(lambda: not get_process(shell.pid))
    os.kill(keeper_pid, signal.SIGKILL)
    assert shim.start().cri.wait_for_exit(container).exit_code == 7
    remove_all_pods(cri)
    shutil.rmtree(tmp_path / "filler")
    assert try_pod_lifecycle(cri)


def test_a_read_only_root_allows_stops_and_execs(disk, daemon):
    shim = start_daemon_in(daemon, root=disk / "root")
    cri = shim.cri
    pod = cri.run_default_pod()
    stopped_container = cri.start_container(pod)
    running_container = cri.start_container(pod)
    immutable_paths = [
        *shim.root.glob("state.db*"),
        shim.root,
        shim.root / "pods",
        shim.root / "containers",
    ]
    run_command("chattr", "+i", *immutable_paths)
    try:
        with assert_rpc_error(grpc.StatusCode.UNAVAILABLE, "state.db"):
            cri.run_default_pod()
        cri.StopContainer(container_id=stopped_container, timeout=0)
        assert cri.get_container_status(stopped_container).exit_code == 137
        assert cri.exec_shell(running_container, "echo alive") == "alive\n"
        wait_until(lambda: "will be retried" in shim.log)
    finally:
        run_command("chattr", "-i", *immutable_paths)
    wait_until(
        lambda: not (shim.state / "keeper/containers" / stopped_container).exists(),
        "the exit's storage",
    )
    assert try_pod_lifecycle(cri)


@contextmanager
def limit_free_fds(pid, count):
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = (number for number in itertools.count() if number not in used)
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    soft_limit = next(itertools.islice(free, count, None))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft_limit, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("limited_role", "fd_counts"), [("daemon", range(10)), ("keeper", range(0, 30, 3))]
)
def test_descriptor_exhaustion_at_any_step_leaks_nothing(daemon, no_leaks, limited_role, fd_counts):
    shim = daemon(runtime="crun")
    cri = shim.cri
    keeper_pid = find_pid(shim, "keeper")
    results = []
    with no_leaks(shim):
        for count in fd_counts:
            container = cri.start_container(cri.run_default_pod())
            cri.exec_shell(container, "true")  # by now the keeper has opened all its descriptors
            with limit_free_fds(keeper_pid if limited_role == "keeper" else shim.pid, count):
                results.append(try_pod_lifecycle(cri))
                assert cri.get_container_status(container).state == api.CONTAINER_RUNNING
                cri.StopContainer(container_id=container, timeout=0)
            assert cri.get_container_status(container).exit_code == 137
            remove_all_pods(cri)
        assert try_pod_lifecycle(cri)
    assert not results[0]


def test_an_unreadable_cgroup_is_not_treated_as_deleted(tmp_path):
    (tmp_path / "child").mkdir()
    assert hierarchy.list_subtree(tmp_path) == [tmp_path, tmp_path / "child"]
    assert hierarchy.list_subtree(tmp_path / "gone") == []
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files"):
            hierarchy.list_subtree(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
