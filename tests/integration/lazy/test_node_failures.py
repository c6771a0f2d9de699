"""Lazy images on nodes that fail: timeouts, lost processes, reboots and full disks."""

import json
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

import grpc
import pytest

from cri_shim.linux import mounts
from cri_shim.snapshots import erofs_mount
from testing import node as node_harness
from testing.assertions import assert_rpc_error
from testing.node import run_command, wait_until
from testing.processes import kill_processes
from tests.integration.lazy.lazy_images import (
    LazyImage,
    assert_reader_finishes,
    list_fetcher_pids,
    list_pulls,
    read_checksum,
    start_blocked_reader,
    wait_for_completion,
)

pytestmark = pytest.mark.usefixtures("lazy_kernel")


def pull_incomplete_image(cri, proxy, **fields):
    image = LazyImage.push(proxy)
    image.withhold_file("third")
    cri.pull_image(image.name, **fields)
    return image


def is_present(cri, image):
    return bool(cri.ImageStatus(image={"image": image.name}).image.id)


def kill_all_processes(daemon):
    kill_processes([daemon.pid, *(process.pid for process in daemon.list_helper_processes())])
    daemon.process.wait()


def simulate_reboot(daemon):
    kill_all_processes(daemon)
    shutil.rmtree(daemon.state)
    for path in daemon.root.glob("images/layers/*/index.json"):
        mounts.unmount(path.with_name("fs"))
        path.write_text(json.dumps(json.loads(path.read_text()) | {"boot_id": "previous"}))


@pytest.mark.slow
def test_incomplete_layer_of_a_previous_boot_is_never_mounted(start_daemon, proxy):
    daemon = start_daemon()
    pull_incomplete_image(daemon.cri, proxy)
    simulate_reboot(daemon)
    (spans_directory,) = daemon.root.glob("images/layers/*/spans")
    with pytest.raises(OSError, match="incomplete at a reboot"):
        erofs_mount.mount_layer(spans_directory.parent)


@pytest.mark.slow
def test_fetcher_runs_in_the_pull_cgroup(start_daemon, proxy):
    daemon = start_daemon('cgroup = "/lazy/pulls"\n', flags=["--cgroup-driver", "cgroupfs"])
    image = pull_incomplete_image(daemon.cri, proxy)

    def wait_for_fetcher_in_cgroup(previous_pid):
        (pid,) = wait_until(lambda: set(list_fetcher_pids()) - {previous_pid}, "a new fetcher")
        expected_path = f"/lazy/pulls/cri-shim-spans-{pid}\n"
        wait_until(lambda: expected_path in Path(f"/proc/{pid}/cgroup").read_text())
        return pid

    first_pid = wait_for_fetcher_in_cgroup(None)
    kill_processes([first_pid])
    wait_for_fetcher_in_cgroup(first_pid)
    image.release_files()
    wait_for_completion(daemon.cri)
    root = Path("/sys/fs/cgroup")
    patterns = "lazy/pulls/cri-shim-*", "*/lazy/pulls/cri-shim-*"
    wait_until(lambda: not any(any(root.glob(x)) for x in patterns), "the cgroups' removal")


def test_reboot_keeps_complete_images_and_removes_incomplete_ones(start_daemon, proxy):
    daemon = start_daemon()
    cri = daemon.cri
    complete = LazyImage.push(proxy)
    cri.pull_image(complete.name)
    wait_for_completion(cri)
    incomplete = pull_incomplete_image(cri, proxy)
    simulate_reboot(daemon)
    request_count = len(proxy.blob_requests)
    daemon.start()
    assert not is_present(cri, incomplete)
    assert read_checksum(cri, complete, "third") == complete.format_checksum("third")
    wait_until(lambda: len(list(daemon.root.glob("images/layers/*/spans"))) == 1)
    assert complete.blob_digest not in [x.digest for x in proxy.blob_requests[request_count:]]
    assert not list_fetcher_pids()


@pytest.mark.slow
def test_read_fails_after_the_timeout_until_a_pull_renews_the_credentials(start_daemon, proxy):
    port = node_harness.find_free_port()
    cri = start_daemon(f'lazy_timeout_seconds = 2\n[metrics]\naddress = "127.0.0.1:{port}"').cri
    proxy.password = "old"
    image = pull_incomplete_image(cri, proxy, auth={"username": "user", "password": "old"})
    pod = cri.run_host_network_pod()
    container = cri.start_container(pod, image=image.name)
    proxy.password = "new"
    proxy.tokens.clear()
    image.release_files()
    result = cri.ExecSync(container_id=container, cmd=["sha256sum", "/third"])
    assert (result.stdout, b"Input/output error" in result.stderr) == (b"", True)
    wait_until(lambda: not is_present(cri, image))

    def read_metric(name):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            return float(response.read().decode().split(f"\ncri_shim_{name} ")[1].split()[0])

    assert wait_until(lambda: read_metric("lazy_failed_reads_total"))
    assert read_metric('pulls{state="background"}') == 1
    cri.pull_image(image.name, auth={"username": "user", "password": "new"})
    wait_for_completion(cri)
    assert cri.exec_shell(container, "sha256sum /third") == image.format_checksum("third")
    assert is_present(cri, image)


@pytest.mark.slow
def test_read_gets_no_wrong_bytes_when_every_process_dies(start_daemon, proxy):
    daemon = start_daemon()
    cri = daemon.cri
    image = pull_incomplete_image(cri, proxy)
    container = start_blocked_reader(cri, image, "third")
    (path,) = daemon.root.glob("images/layers/*/fs/third")
    kill_all_processes(daemon)
    with pytest.raises(OSError, match="Input/output error"):
        path.read_bytes()
    daemon.start()
    assert cri.wait_for_exit(container).exit_code
    container = start_blocked_reader(cri, image, "third")
    image.release_files()
    assert_reader_finishes(cri, container, image, "third")


@pytest.mark.slow
def test_new_reaper_holds_the_descriptors(start_daemon, proxy):
    daemon = start_daemon()
    cri = daemon.cri
    image = pull_incomplete_image(cri, proxy)
    container = start_blocked_reader(cri, image, "third")
    kill_processes(x.pid for x in daemon.list_helper_processes() if ".keeper." in x.command)

    def has_reaper_with_group():
        reapers = [x for x in daemon.list_helper_processes() if ".reaper" in x.command]
        return any("fanotify" in run_command("ls", "-l", f"/proc/{x.pid}/fd") for x in reapers)

    wait_until(has_reaper_with_group)
    daemon.kill()
    kill_processes(list_fetcher_pids())
    daemon.start()
    image.release_files()
    assert_reader_finishes(cri, container, image, "third")


@pytest.mark.slow
def test_disk_space_is_reserved_by_the_pull(mount_filesystem, start_daemon, proxy, tmp_path):
    with (disk_image := tmp_path / "disk").open("wb") as file:
        file.truncate(64 << 20)
    run_command("mkfs.ext4", "-q", "-m", "0", "-b", "4096", disk_image)
    disk = mount_filesystem("-o", "loop", disk_image)
    cri = start_daemon(root=disk / "root").cri
    image = pull_incomplete_image(cri, proxy)
    container = start_blocked_reader(cri, image, "third")
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"], capture_output=True)
    image.release_files()
    assert_reader_finishes(cri, container, image, "third")
    os.truncate(disk / "filler", (disk / "filler").stat().st_size - (3 << 20))
    wait_for_completion(cri)
    with assert_rpc_error(grpc.StatusCode.RESOURCE_EXHAUSTED):
        cri.pull_image(LazyImage.push(proxy).name)
    (disk / "filler").unlink()


@pytest.mark.slow
def test_failing_download_does_not_block_other_images(start_daemon, proxy):
    cri = start_daemon("max_concurrent = 1").cri
    image = pull_incomplete_image(cri, proxy)
    other = LazyImage.push(proxy)
    cri.pull_image(other.name)
    assert read_checksum(cri, other, "second") == other.format_checksum("second")
    wait_until(lambda: [pull.image for pull in list_pulls(cri)] == [image.name])
    cri.remove_created_pods()
    cri.RemoveImage(image={"image": image.name})
    wait_for_completion(cri)


@pytest.mark.slow
def test_checkpoint_waits_for_the_download(start_daemon, proxy, tmp_path):
    cri = start_daemon().cri
    image = pull_incomplete_image(cri, proxy)
    container = cri.start_container(cri.run_default_pod(), image=image.name)
    with assert_rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED):
        cri.CheckpointContainer(container_id=container, location=f"{tmp_path}/a.tar", timeout=1)
    assert cri.exec_shell(container, "echo running") == "running\n"


@pytest.mark.slow
def test_reset_removes_an_incomplete_image(start_daemon, proxy, run_cli):
    daemon = start_daemon()
    image = pull_incomplete_image(daemon.cri, proxy)
    start_blocked_reader(daemon.cri, image, "third")
    daemon.cri.pod_ids.clear()
    daemon.stop()
    run_cli("reset", "--yes", flags_from=daemon)
    assert not daemon.root.exists()
    assert not daemon.state.exists()
    assert not daemon.list_helper_processes()
