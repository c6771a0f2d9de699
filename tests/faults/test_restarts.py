"""Reboots, lost directories, damaged databases and busy mounts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.linux import mounts
from testing import node as node_harness
from testing import processes
from testing.node import run_command, wait_until


def find_sleep_pids():
    return [
        process.pid for process in processes.list_processes() if process.command == "sleep 86400"
    ]


def unmount_subtrees(*directories):
    for line in reversed(Path("/proc/self/mountinfo").read_text().splitlines()):
        if any(line.split()[4].startswith(f"{directory}/") for directory in directories):
            mounts.unmount(line.split()[4])


def get_startup_error(shim):
    assert shim.spawn_process().wait(node_harness.DEFAULT_TIMEOUT) == 1
    return shim.log.splitlines()[-1]


@pytest.mark.parametrize("state", ["erased", "kept", "emptied"])
def test_after_a_reboot_old_pods_are_stopped_and_images_kept(daemon, state):
    """A state directory on a disk stays through a reboot, and a power loss empties its files."""
    shim = daemon(runtime="crun", network="cni")
    cri = shim.cri
    pod = cri.run_default_pod()
    running = cri.start_container(pod)
    created = cri.create_container(pod)
    finished = cri.start_container(pod, "exit 3")
    cri.wait_for_exit(finished)
    wait_until(lambda: not (shim.state / "keeper/containers" / finished).exists())
    lease = Path("/var/lib/cni/networks", shim.cni_bridge, cri.get_pod_ip(pod))
    shim.kill()
    processes.kill_processes(
        [*(process.pid for process in shim.list_helper_processes()), *find_sleep_pids()]
    )
    unmount_subtrees(shim.root, shim.state, "/run/netns")
    (shim.state / "boot").unlink()
    (shim.state / "boot").symlink_to("an-earlier-boot")
    if state == "erased":
        shutil.rmtree(shim.state)
    for path in shim.state.rglob("*") if state == "emptied" else ():
        if path.is_file():
            path.write_bytes(b"")
    shim.start()
    assert cri.get_pod_status(pod).state == api.SANDBOX_NOTREADY
    assert [
        cri.wait_for_exit(container).exit_code for container in (running, created, finished)
    ] == [
        255,
        255,
        3,
    ]
    assert lease.exists()
    cri.remove_pod(pod)
    assert not lease.exists()
    assert cri.run_and_get_output(cri.run_default_pod(), "echo alive") == "alive\n"


def test_a_lost_database_is_detected_with_a_pod_without_processes(daemon):
    shim = daemon(pull=False)
    pod = shim.cri.run_default_pod()
    shim.stop()
    saved = (shim.root / "state.db").read_bytes()
    (shim.root / "state.db").write_bytes(b"")
    assert pod.id in get_startup_error(shim)
    (shim.root / "state.db").write_bytes(saved)
    assert shim.start().cri.get_pod_status(pod).state == api.SANDBOX_READY


@pytest.mark.slow
def test_a_corrupt_database_page_is_rejected_or_has_no_effect(daemon):
    shim = daemon(runtime="crun")
    container = shim.cri.start_container(shim.cri.run_default_pod())
    before = shim.cri.get_container_status(container)
    shim.stop()
    database = shim.root / "state.db"
    saved = database.read_bytes()
    zeroed = [
        saved[:offset] + bytes(4096) + saved[offset + 4096 :]
        for offset in range(0, len(saved), 4096)
    ]
    for corrupt_content in [saved[: len(saved) // 2], *zeroed[:3]]:
        database.write_bytes(corrupt_content)
        try:
            assert shim.start().cri.get_container_status(container) == before
            shim.stop()
        except RuntimeError:
            assert "database" in shim.log.splitlines()[-1]
        assert find_sleep_pids()
    database.write_bytes(saved)
    assert shim.start().cri.exec_shell(container, "echo alive") == "alive\n"


def test_busy_mounts_do_not_block_pod_removal(shared_daemon, no_leaks):
    shim = shared_daemon
    with no_leaks(shim):
        container = shim.cri.start_container(pod := shim.cri.run_default_pod())
        busy_paths = [
            shim.root / "containers" / container / "rootfs",
            shim.state / "pods" / pod.id / "shm",
            f"/run/netns/cri-{pod.id}",
        ]
        open_fds = [os.open(path, os.O_RDONLY) for path in busy_paths]
        try:
            shim.cri.remove_pod(pod)
            assert pod.id not in Path("/proc/self/mountinfo").read_text()
        finally:
            for fd in open_fds:
                os.close(fd)


@pytest.mark.parametrize(
    "command",
    [
        ["conformance.power_cuts", "--quick", "--cuts=3"],
        pytest.param(["conformance.soak_run", "--pods=200"], marks=pytest.mark.slow),
    ],
    ids=["power", "soak"],
)
@pytest.mark.timeout(600)
def test_short_power_loss_and_soak_runs_pass(node, command):
    subprocess.run([sys.executable, "-m", *command], cwd=node_harness.REPOSITORY_ROOT, check=True)


def test_a_lease_restored_by_a_power_loss_is_released_again(daemon, tmp_path):
    shim = daemon(network="cni", pull=False)
    pod = shim.cri.run_default_pod()
    lease = Path("/var/lib/cni/networks", shim.cni_bridge, shim.cri.get_pod_ip(pod))
    saved = lease.read_bytes()
    shim.cri.remove_pod(pod)
    shim.kill()
    lease.write_bytes(saved)
    (tmp_path / "id").write_text("the next boot\n")
    run_command("mount", "--bind", tmp_path / "id", boot_id := "/proc/sys/kernel/random/boot_id")
    try:
        shim.start()
    finally:
        run_command("umount", "--lazy", boot_id)
    wait_until(lambda: not lease.exists(), "a second DEL")
