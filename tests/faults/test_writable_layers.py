"""What other programs do to the filesystem that holds containers' writable layers."""

import os
import threading
from pathlib import Path

import pytest

from cri_shim.linux import mounts
from testing import node as node_harness
from testing.node import freeze_filesystem, run_command, wait_until


@pytest.fixture
def thin_disk(disk):
    """A filesystem in a sparse file on `disk`. Its writes fail or wait when those of `disk` do."""
    directory = node_harness.create_temporary_directory("thin")
    with (image := disk / "thin.ext4").open("wb") as file:
        file.truncate(128 << 20)
    run_command("mkfs.ext4", "-q", "-b", "4096", "-N", "512", "-E", "lazy_itable_init=0", image)
    run_command("mount", "-o", "loop,commit=600", image, directory)
    yield directory
    run_command("umount", "--lazy", directory)


def start_daemon(daemon, containers_filesystem):
    shim = daemon(start=False, runtime="crun")
    (shim.root / "containers").mkdir(parents=True)
    (shim.root / "lock").touch()
    (containers_filesystem / "containers").mkdir(0o711)
    run_command("mount", "--bind", containers_filesystem / "containers", shim.root / "containers")
    shim.start().cri.pull_image()
    return shim


def count_syncing_threads(pid):
    return sum(
        "generic_shutdown_super" in stack.read_text()
        for stack in Path(f"/proc/{pid}/task").glob("*/stack")
    )


def test_fsync_works_after_a_write_error_of_another_program(disk, thin_disk, daemon):
    shim = start_daemon(daemon, thin_disk)
    container = shim.cri.start_container(shim.cri.run_default_pod())
    with (thin_disk / "other").open("wb", buffering=0) as other_file:
        run_command("sync", "--file-system", thin_disk)
        other_file.write(bytes(80 << 20))
        with pytest.raises(OSError):  # `disk` is full
            os.fdatasync(other_file)
    run_command("fallocate", "--dig-holes", disk / "thin.ext4")
    shim.cri.exec_shell(container, "echo data | dd of=/new conv=fsync")


def test_stop_and_removal_do_not_wait_for_dirty_data_of_another_program(disk, thin_disk, daemon):
    shim = start_daemon(daemon, thin_disk)
    pod = shim.cri.run_default_pod()
    container = shim.cri.start_container(pod)
    (thin_disk / "other").write_bytes(b"clean")
    run_command("sync", "--file-system", thin_disk)
    with (thin_disk / "other").open("r+b") as other_file:
        other_file.write(b"dirty")
    with freeze_filesystem(disk):
        shim.cri.StopContainer(container_id=container, deadline=node_harness.DEFAULT_TIMEOUT)
        shim.cri.StopPodSandbox(pod_sandbox_id=pod.id, deadline=node_harness.DEFAULT_TIMEOUT)
        shim.cri.RemovePodSandbox(pod_sandbox_id=pod.id, deadline=node_harness.DEFAULT_TIMEOUT)
        assert not os.listdir(shim.root / "containers")
        wait_until(lambda: count_syncing_threads(shim.pid) == 1, "the sync in the background")
        shim.process.kill()
    shim.process.wait()
    assert not shim.start().cri.ListPodSandbox().items
    assert container not in Path("/proc/self/mountinfo").read_text()


def test_background_syncs_are_bounded(disk, thin_disk, monkeypatch):
    monkeypatch.setattr(mounts, "_pending_syncs", threading.BoundedSemaphore(2))
    targets = [thin_disk / str(index) / "root" for index in range(3)]
    for target in targets:
        for name in ("root", "lower", "upper", "work"):
            (target.parent / name).mkdir(parents=True)
        mounts.mount_overlay(target, [target.parent / "lower"], target.parent)
    (thin_disk / "other").write_bytes(b"dirty")
    detaching = threading.Thread(target=lambda: list(map(mounts.detach_overlay, targets)))
    with freeze_filesystem(disk):
        detaching.start()
        wait_until(lambda: count_syncing_threads(os.getpid()) == 2, "two syncs")
        assert str(targets[2]) in Path("/proc/self/mountinfo").read_text()
    detaching.join()
    assert not any(map(os.path.ismount, targets))
