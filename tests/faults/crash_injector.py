"""Runs a scenario against a daemon that kills itself at a chosen side effect."""

import os
import re
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import grpc

from testing import leaks
from testing.node import REPOSITORY_ROOT, run_command, wait_until
from testing.processes import list_processes

HOST_PORT = 18765
PORTS = {"port_mappings": [{"container_port": 80, "host_port": HOST_PORT}]}
LIST_ONLY = ""
AFTER_LAST_POINT = "after the last point"
_SET_UP_QUIET_SECONDS = 0.05  # longer than the delay before a spare namespace is created
_CALL_QUIET_SECONDS = 0.3  # longer than the delay before the trash is emptied
_CRASH_TIMEOUT_SECONDS = 1.5  # longer than the delay before an idle pull worker is killed


def build_failpoint_environment(directory):
    """Return the environment that loads the failpoints, which are armed through `directory`."""
    path = [str(Path(__file__).with_name("failpoints")), str(REPOSITORY_ROOT)]
    return {"PYTHONPATH": os.pathsep.join(path), "FAILPOINT_DIRECTORY": str(directory)}


class CrashInjector:
    """Crashes the daemon of `context` during scenarios, and checks for leaks after each."""

    def __init__(self, context):
        self._context = context
        self.daemon = context.daemon
        self._directory = context.directory
        context.cri.run_and_get_output(context.run_pod(**PORTS), ["true"])  # creates shared state
        context.cri.remove_created_pods()
        self._hit_points = []
        # Otherwise the first listing has the deletion of this pod's trash, which never recurs.
        self._arm_failpoint(LIST_ONLY)
        self._wait_for_background_work()
        self._initial_resources = self._snapshot_resources()

    def list_points(self, scenario):
        """Run `scenario` without a crash, and return the points that its call hits."""
        return self.crash_at_point(scenario, LIST_ONLY)

    def crash_at_point(self, scenario, point, restart_point=None):
        """Crash at `point` of the call of `scenario`, and at `restart_point` of the next start.

        Return the points that the last armed daemon hit.
        """
        try:
            self._run_scenario(scenario, point, restart_point)
        except BaseException as error:
            error.add_note(f"after a crash at {point!r}, then at {restart_point!r}")
            raise
        return self._hit_points

    def assert_no_stale_records(self):
        """Stop the daemon, and assert that only the base image's records remain."""
        self.daemon.stop()
        with closing(sqlite3.connect(self.daemon.root / "state.db")) as database:
            record_types = [
                record_type for (record_type,) in database.execute("SELECT kind FROM records")
            ]
        assert not {"pod", "container", "bridge", "cni"} & set(record_types)
        assert record_types.count("image") == record_types.count("layer") == 1

    def _run_scenario(self, scenario, point, restart_point):
        steps = scenario(self._context)
        call = next(steps)
        # The set-up's background work, such as creating a spare namespace, is not the call's.
        self._arm_failpoint(LIST_ONLY)
        self._wait_for_background_work(_SET_UP_QUIET_SECONDS)
        self._arm_failpoint(point)
        if point != LIST_ONLY:
            with suppress(grpc.RpcError, ConnectionError):
                call()
            self._wait_for_crash()
            if restart_point is not None:
                self._start_armed(restart_point)
            self.daemon.start()
        reply = call()
        if point == LIST_ONLY:
            self._wait_for_background_work()
        with suppress(StopIteration):
            steps.send(reply)
        self._assert_removal_leaks_nothing()

    def _assert_removal_leaks_nothing(self):
        for pod, _ in self._context.list_pod_states():
            self.daemon.cri.remove_pod(pod)
        leaks.assert_released(lambda: self._snapshot_resources() - self._initial_resources)
        assert str(HOST_PORT) not in run_command("nft", "list", "ruleset") + run_command(
            "iptables-save"
        )

    def _arm_failpoint(self, point):
        (arm_path := self._directory / "arm").write_text(point)
        os.kill(self.daemon.pid, signal.SIGRTMIN)
        wait_until(lambda: not arm_path.exists())

    def _start_armed(self, point):
        (self._directory / "arm").write_text(point)
        self.daemon.spawn_process()
        wait_until(lambda: not self.daemon.is_running or self.daemon.cri.is_serving())
        if self.daemon.is_running:
            self._wait_for_background_work()
        self._wait_for_crash()

    def _wait_for_crash(self):
        """Some points follow the reply. If none is hit, the crash only loses the reply."""
        with suppress(subprocess.TimeoutExpired):
            self.daemon.process.wait(_CRASH_TIMEOUT_SECONDS)
        assert self.daemon.stop(signal.SIGKILL) == -signal.SIGKILL
        self._read_points()

    def _wait_for_background_work(self, quiet_seconds=_CALL_QUIET_SECONDS):
        """Wait until background tasks hit no point for `quiet_seconds`."""
        previous_points = None
        while previous_points != (previous_points := self._read_points()):
            wait_until(self._is_daemon_idle, "the daemon's subprocesses and threads to finish")
            time.sleep(quiet_seconds)

    def _is_daemon_idle(self):
        if not self.daemon.is_running:
            return True
        children = [
            process for process in list_processes() if process.parent_pid == self.daemon.pid
        ]
        states = run_command("ps", "-L", "-o", "state=", "-p", str(self.daemon.pid))
        subprocesses = [process for process in children if "cri_shim.images" not in process.command]
        return not subprocesses and not {"R", "D"} & set(states)

    def _read_points(self):
        self._hit_points = (self._directory / "points").read_text().splitlines()
        return self._hit_points

    def _snapshot_resources(self):
        resources = leaks.snapshot_resources(
            self.daemon.root, self.daemon.state, Path("/var/lib/cni/networks")
        )
        # The daemon's and an idle keeper's pids change, and pre-created links are replaced later.
        spare_links = {
            f"link veth number {n + 1}" for n in range(4 * (self.daemon.network != "cni"))
        }
        return {
            re.sub(r"^process \d+ (?=.*(cri-shim serve|cri_shim\.keeper))", "", resource)
            for resource in resources
        } | spare_links
