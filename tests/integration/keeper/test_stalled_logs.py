"""A keeper is replaced, or output is dropped, while one log's filesystem takes no writes."""

import os
import shutil
import signal
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from cri_shim.linux.interpreter import build_python_command
from testing import node
from testing.node import freeze_filesystem, run_command, wait_until
from tests.keeper_processes import find_pids


@pytest.fixture
def log_disk(node):
    """A small ext4 filesystem. Request it before `daemon`, so that it is unmounted last."""
    with mount_new_filesystem() as directory:
        yield directory


@contextmanager
def mount_new_filesystem():
    directory = node.create_temporary_directory("logs")
    with (image := directory.with_suffix(".ext4")).open("wb") as file:
        file.truncate(16 << 20)
    run_command("mkfs.ext4", "-q", "-m", "0", image)
    run_command("mount", "-o", "loop", image, directory)
    yield directory
    run_command("umount", "--lazy", directory)
    image.unlink()


def has_blocked_thread(pid):
    return any(") D " in stat.read_text() for stat in Path(f"/proc/{pid}/task").glob("*/stat"))


def start_counter(daemon, log_disk, control_directory):
    """Start a container that logs consecutive numbers to `log_disk` until `stop` exists."""
    script = (
        "i=0; until [ -e /control/stop ]; do i=$((i+1)); echo $i; sleep 0.02; done;"
        "echo $i >/control/n"
    )
    mounts = [{"host_path": str(control_directory), "container_path": "/control"}]
    container = daemon.cri.start_container(
        daemon.cri.run_default_pod(log_directory=str(log_disk)), script, mounts=mounts
    )
    daemon.cri.wait_for_log(container, "1\n")
    return container


def assert_complete_log(daemon, container, control_directory):
    (control_directory / "stop").touch()
    assert daemon.cri.wait_for_exit(container).exit_code == 0
    expected = [str(n + 1) for n in range(int((control_directory / "n").read_text()))]
    wait_until(lambda: len(daemon.cri.read_log_lines(container)) >= len(expected))
    assert daemon.cri.read_logs(container).split() == expected


def wait_for_new_keeper(daemon, old_pids):
    return wait_until(lambda: set(find_pids(daemon, "keeper")) - set(old_pids)).pop()


@pytest.mark.parametrize("event", ["upgrade", "two upgrades", "exit, upgrade", "reaper killed"])
def test_a_frozen_log_stalls_no_other_pod_and_loses_no_line(log_disk, daemon, tmp_path, event):
    shim = daemon(runtime="crun")
    counter = start_counter(shim, log_disk, tmp_path)
    healthy_container = shim.cri.start_container(shim.cri.run_default_pod())
    keeper_pids = find_pids(shim, "keeper")
    with freeze_filesystem(log_disk):
        wait_until(lambda: has_blocked_thread(keeper_pids[0]))
        if "exit" in event:
            (tmp_path / "stop").touch()
            wait_until((tmp_path / "n").exists)
        for _ in range(2 if "two" in event else 1):
            if "reaper" in event:
                os.kill(find_pids(shim, "reaper")[0], signal.SIGKILL)
                wait_until(lambda: find_pids(shim, "reaper"))
            else:
                os.kill(keeper_pids[-1], signal.SIGTERM)
            keeper_pids.append(wait_for_new_keeper(shim, keeper_pids))
            # This call waits for the connection.
            shim.cri.ReopenContainerLog(container_id=healthy_container)
            assert shim.cri.exec_shell(healthy_container, "echo alive") == "alive\n"
        shim.cri.StopContainer(container_id=healthy_container, timeout=0)
    assert_complete_log(shim, counter, tmp_path)
    wait_until(lambda: find_pids(shim, "keeper") == keeper_pids[-1:], "the exit of the old keepers")


@pytest.mark.slow
def test_under_a_reaper_without_detach_the_upgrade_waits_for_the_disk(log_disk, daemon, tmp_path):
    shim = daemon(runtime="crun")
    shim.stop()
    wait_until(lambda: not shim.list_helper_processes())
    shutil.copytree(node.REPOSITORY_ROOT / "cri_shim", tmp_path / "code/cri_shim")
    reaper_source = tmp_path / "code/cri_shim/keeper/reaper.py"
    reaper_source.write_text(reaper_source.read_text().replace("protocol.DETACH", '"unknown"'))
    command = build_python_command("cri_shim.keeper.bootstrap", str(shim.state / "keeper"))
    run_command(
        *(
            argument.replace(f"'{node.REPOSITORY_ROOT}'", f"'{tmp_path}/code'")
            for argument in command
        )
    )
    shim.start()
    counter = start_counter(shim, log_disk, tmp_path)
    healthy_container = shim.cri.start_container(shim.cri.run_default_pod())
    (keeper_pid,) = find_pids(shim, "keeper")
    with freeze_filesystem(log_disk):
        wait_until(lambda: has_blocked_thread(keeper_pid))
        os.kill(keeper_pid, signal.SIGTERM)
        wait_until(lambda: "lost the connection to the keeper" in shim.log)
        assert shim.cri.exec_shell(healthy_container, "echo alive | tee /proc/1/fd/1") == "alive\n"
        shim.cri.StopContainer(container_id=healthy_container, timeout=0)
        assert (
            shim.cri.get_container_status(healthy_container).exit_code,
            shim.cri.read_logs(healthy_container),
        ) == (
            137,
            "alive\n",
        )
        assert find_pids(shim, "keeper") == [keeper_pid]
    wait_for_new_keeper(shim, [keeper_pid])
    assert_complete_log(shim, counter, tmp_path)


@pytest.mark.slow
def test_a_killed_keeper_that_cannot_exit_is_replaced(log_disk, daemon, tmp_path):
    shim = daemon(runtime="crun")
    start_counter(shim, log_disk, tmp_path)
    healthy_container = shim.cri.start_container(shim.cri.run_default_pod())
    (keeper_pid,) = find_pids(shim, "keeper")
    with freeze_filesystem(log_disk):
        wait_until(lambda: has_blocked_thread(keeper_pid))
        shim.kill()
        os.kill(keeper_pid, signal.SIGKILL)
        shim.start()
        assert shim.cri.exec_shell(healthy_container, "echo alive") == "alive\n"


def test_dropped_output_is_logged_and_counted_across_an_upgrade(log_disk, daemon):
    port = node.find_free_port()
    shim = daemon(runtime="crun", toml=f'metrics.address = "127.0.0.1:{port}"')
    container = shim.cri.start_container(shim.cri.run_default_pod(log_directory=str(log_disk)))
    with (log_disk / "filler").open("wb", buffering=0) as filler, pytest.raises(OSError):
        while True:
            filler.write(bytes(1024))
    shim.cri.exec_shell(container, "seq 300000 >/proc/1/fd/1")
    wait_until(lambda: "container output was dropped" in shim.log)
    os.kill(keeper_pid := find_pids(shim, "keeper")[0], signal.SIGTERM)
    wait_for_new_keeper(shim, [keeper_pid])
    (log_disk / "filler").unlink()
    shim.cri.wait_for_log(container, "cri-shim: dropped")
    recorded_bytes = int(shim.cri.read_logs(container, "stderr").split()[2])
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        metrics = dict(line.rsplit(" ", 1) for line in reply.read().decode().splitlines())
    assert float(metrics["cri_shim_container_log_dropped_bytes_total"]) == recorded_bytes > 1 << 20
