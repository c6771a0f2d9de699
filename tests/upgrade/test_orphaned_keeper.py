"""The previous release's reaper dies after its files are deleted, before the daemon restarts."""

import os
import signal

import pytest

from testing import processes
from testing.node import wait_until


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_keeper_that_cannot_import_its_reaper_is_replaced(installation, registry):
    daemon = installation.create_daemon(registry, runtime="crun")
    cri = daemon.cri
    cri.pull_image()
    container = cri.start_container(cri.run_default_pod(), "while echo tick; do sleep 0.05; done")
    keeper_directory = daemon.state / "keeper"
    reaper_pid = int((keeper_directory / "lock").read_text())
    (keeper,) = [p for p in daemon.list_helper_processes() if p.parent_pid == reaper_pid]

    def restart_service():
        assert daemon.stop() == 0
        installation.remove_old_module("keeper/bootstrap.py")
        os.kill(reaper_pid, signal.SIGKILL)
        wait_until(lambda: "ModuleNotFoundError" in (keeper_directory / "errors.log").read_text())
        assert processes.get_process(keeper.pid)
        daemon.start()

    installation.run_documented_upgrade(restart_service)
    wait_until(lambda: not processes.get_process(keeper.pid), "the old keeper's exit")
    cri.exec_shell(container, "echo alive >/proc/1/fd/1")
    cri.wait_for_log(container, "alive")
