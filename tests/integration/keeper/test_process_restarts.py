"""Containers, their logs and their exit codes outlive the daemon, the keeper and the reaper."""

import marshal
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from cri_shim.keeper import oom
from cri_shim.keeper.protocol import ContainerProcessState
from cri_shim.linux.filesystem import closing_fd
from testing import processes, streams
from testing.client import read_log
from testing.node import is_cgroup_v2, wait_until
from tests.keeper_processes import wait_for_pid


def start_waiting_container(daemon, tmp_path, script, **config):
    """Return a container, and the path of a file whose creation makes it run `script`."""
    mounts = [{"host_path": str(tmp_path), "container_path": "/control"}]
    full_script = f"echo waiting; until [ -e /control/open ]; do sleep 0.02; done; {script}"
    container = daemon.cri.start_container(
        daemon.cri.run_default_pod(), full_script, mounts=mounts, **config
    )
    daemon.cri.wait_for_log(container, "waiting")
    return container, tmp_path / "open"


def is_reaped(pid):
    return not Path(f"/proc/{pid}").exists()


def get_orphan_exit_codes(exit_code):
    """Return what may be reported as `exit_code` for a container that outlived its reaper."""
    kernel_version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return {exit_code} if kernel_version >= (6, 15) else {exit_code, 255}


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_output_and_exit_code_survive_daemon_downtime(daemon, tmp_path, runtime):
    shim = daemon(runtime=runtime)
    container, trigger_path = start_waiting_container(shim, tmp_path, "seq 200000; exit 9")
    pid = shim.cri.get_container_pid(container)
    shim.kill()
    trigger_path.touch()
    wait_until(lambda: is_reaped(pid))
    shim.start()
    status = shim.cri.wait_for_exit(container)
    assert (status.exit_code, status.reason) == (9, "Error")
    assert shim.cri.read_logs(container).split() == ["waiting", *map(str, range(1, 200001))]


def test_a_frozen_daemon_blocks_no_output(daemon, tmp_path):
    shim = daemon(runtime="crun")
    container, trigger_path = start_waiting_container(shim, tmp_path, "seq 200000; exit 9")
    log = shim.cri.get_container_status(container).log_path
    os.kill(shim.pid, signal.SIGSTOP)
    try:
        trigger_path.touch()
        wait_until(lambda: len(read_log(log)) == 200001)
    finally:
        os.kill(shim.pid, signal.SIGCONT)
    assert shim.cri.wait_for_exit(container).exit_code == 9


def test_sigterm_leaves_containers_running(daemon):
    shim = daemon()
    pod = shim.cri.run_default_pod()
    container = shim.cri.start_container(pod)
    before = (
        shim.cri.get_container_status(container),
        shim.cri.get_pod_status(pod),
        shim.cri.get_container_pid(container),
    )
    assert shim.stop() == 0
    assert not shim.socket.exists()
    shim.start()
    assert (
        shim.cri.get_container_status(container),
        shim.cri.get_pod_status(pod),
        shim.cri.get_container_pid(container),
    ) == before
    assert shim.cri.exec_shell(container, "echo alive") == "alive\n"


def test_an_idle_daemon_leaves_no_process(daemon):
    shim = daemon(pull=False)
    shim.stop()
    wait_until(lambda: not shim.list_helper_processes())


@pytest.mark.parametrize("killed_roles", ["keeper", "keeper daemon", "reaper", "reaper daemon"])
def test_containers_keep_stdio_and_exit_codes_when_a_process_is_killed(
    daemon, tmp_path, killed_roles
):
    shim = daemon()
    container, trigger_path = start_waiting_container(shim, tmp_path, "seq 50000; exit 7")
    pod = shim.cri.run_default_pod()
    readers = {
        tty: shim.cri.start_container(pod, ["cat"], stdin=True, tty=tty) for tty in (False, True)
    }
    keeper_pid = wait_for_pid(shim, "keeper")
    if "daemon" in killed_roles:
        shim.kill()
    os.kill(wait_for_pid(shim, killed_roles.split()[0]), signal.SIGKILL)
    wait_until(lambda: wait_for_pid(shim, "keeper") != keeper_pid)
    trigger_path.touch()
    if "daemon" in killed_roles:
        shim.start()
    get_expected_codes = (
        get_orphan_exit_codes if "reaper" in killed_roles else lambda exit_code: {exit_code}
    )
    assert shim.cri.wait_for_exit(container).exit_code in get_expected_codes(7)
    assert shim.cri.read_logs(container).split() == ["waiting", *map(str, range(1, 50001))]
    for tty, reader in readers.items():
        shim.cri.exec_shell(reader, "echo alive >/proc/1/fd/1")
        shim.cri.wait_for_log(reader, "alive")
        with streams.attach_container(shim.cri, reader, stdin=True, tty=tty) as client:
            client.stdin.write(b"typed\n")
            client.stdout.read_until(b"typed")
        shim.cri.StopContainer(container_id=reader, timeout=0)
        assert shim.cri.get_container_status(reader).exit_code in get_expected_codes(137)


def test_an_exit_while_the_keeper_is_down_is_kept(daemon, tmp_path):
    shim = daemon()
    container, trigger_path = start_waiting_container(shim, tmp_path, "echo last; exit 5")
    pid = shim.cri.get_container_pid(container)
    keeper_pid = wait_for_pid(shim, "keeper")
    os.kill(keeper_pid, signal.SIGSTOP)
    trigger_path.touch()
    wait_until(lambda: is_reaped(pid))
    os.kill(keeper_pid, signal.SIGKILL)
    assert shim.cri.wait_for_exit(container).exit_code == 5
    assert shim.cri.read_logs(container) == "waiting\nlast\n"


@pytest.mark.parametrize(
    ("script", "reason"),
    [("exec dd if=/dev/zero of=/dev/null bs=20M", "OOMKilled"), ("exit 137", "Error")],
)
def test_an_oom_kill_is_reported_after_its_cgroup_is_deleted(daemon, tmp_path, script, reason):
    """systemd deletes a scope as soon as it is empty."""
    shim = daemon(runtime="crun")
    limit = {"memory_limit_in_bytes": 15 << 20, "memory_swap_limit_in_bytes": 15 << 20}
    container, trigger_path = start_waiting_container(
        shim, tmp_path, script, linux={"resources": limit}
    )
    pid = shim.cri.get_container_pid(container)
    keeper_pid = wait_for_pid(shim, "keeper")
    cgroups = [path for path, _, _ in os.walk("/sys/fs/cgroup") if container in path]
    os.kill(keeper_pid, signal.SIGSTOP)
    try:
        trigger_path.touch()
        wait_until(lambda: is_reaped(pid))
        for cgroup in reversed(cgroups):
            with suppress(FileNotFoundError):
                os.rmdir(cgroup)
    finally:
        os.kill(keeper_pid, signal.SIGCONT)
    status = shim.cri.wait_for_exit(container)
    assert (status.exit_code, status.reason) == (137, reason)


@pytest.mark.parametrize(
    ("script", "reason"),
    [("dd if=/dev/zero of=/dev/null bs=20M; exit $?", "OOMKilled"), ("exit 137", "Error")],
)
@pytest.mark.slow
def test_oom_kills_beyond_the_kernel_log_rate_limit_are_reported(daemon, tmp_path, script, reason):
    shim = daemon(runtime="crun")
    limit = {"memory_limit_in_bytes": 15 << 20, "memory_swap_limit_in_bytes": 15 << 20}
    container_count = 14 if reason == "OOMKilled" else 2
    started = [
        start_waiting_container(shim, tmp_path, script, linux={"resources": limit})
        for _ in range(container_count)
    ]
    pids = {container: shim.cri.get_container_pid(container) for container, _ in started}
    cgroups = [path for path, _, _ in os.walk("/sys/fs/cgroup") if any(c in path for c in pids)]
    keeper_pid = wait_for_pid(shim, "keeper")
    shim.kill()
    os.kill(keeper_pid, signal.SIGSTOP)
    try:
        started[0][1].touch()
        wait_until(lambda: all(map(is_reaped, pids.values())))
        for cgroup in reversed(cgroups):
            with suppress(FileNotFoundError):
                os.rmdir(cgroup)
    finally:
        os.kill(keeper_pid, signal.SIGKILL)  # the OOM counts must survive this too
    shim.start()
    assert [shim.cri.wait_for_exit(container).reason for container in pids] == [
        reason
    ] * container_count


@pytest.mark.usefixtures("node")
def test_a_scope_is_watched_from_before_systemd_creates_it():
    if is_cgroup_v2():
        pytest.skip("the parent's counter serves on cgroup v2")
    scope = Path("/sys/fs/cgroup/memory/cri-shim-early.scope")
    record = ContainerProcessState({"id": "0" * 64, "oom_counter": f"{scope}/memory.oom_control"})
    eventfd = oom.subscribe_to_events(record.oom_counter, create_scope=True)
    try:
        (scope / "memory.limit_in_bytes").write_text("8M")
        (scope / "memory.swappiness").write_text("0")
        script = f"echo 0 >{scope}/cgroup.procs; exec dd if=/dev/zero of=/dev/null bs=20M count=1"
        assert subprocess.run(["sh", "-c", script]).returncode == -signal.SIGKILL
    finally:
        scope.rmdir()
    with closing_fd(eventfd):
        wait_until(lambda: oom.detect_kill(record, eventfd))


def test_a_keeper_that_rejects_the_handshake_restarts_gracefully(daemon):
    """As that of 0.1.0, whose handshake takes no argument and has no reply at 1,000 pods."""
    shim = daemon(runtime="crun")
    container = shim.cri.start_container(shim.cri.run_default_pod())
    shim.stop()
    command_file = shim.state / "keeper/command"
    *interpreter, script, _, directory = marshal.loads(command_file.read_bytes())
    handshake_patch = "import Keeper, main; Keeper._handle_handshake = lambda self, request: None"
    script = script.replace("import main", handshake_patch)
    command_file.write_bytes(marshal.dumps([*interpreter, script, "silent-build", directory]))
    os.kill(wait_for_pid(shim, "keeper"), signal.SIGTERM)
    wait_until(lambda: any("silent-build" in p.command for p in shim.list_helper_processes()))
    shim.start()
    assert shim.cri.exec_shell(container, "echo alive") == "alive\n"
    assert "replacing the keeper with this release's" in shim.log


def test_an_orphans_exit_code_survives_a_killed_keeper(daemon, tmp_path):
    shim = daemon(runtime="crun")
    container, trigger_path = start_waiting_container(shim, tmp_path, "exit 0")
    pid = shim.cri.get_container_pid(container)
    first_keeper_pid = wait_for_pid(shim, "keeper")
    os.kill(wait_for_pid(shim, "reaper"), signal.SIGKILL)
    wait_until(lambda: wait_for_pid(shim, "keeper") != first_keeper_pid)
    shim.cri.ReopenContainerLog(container_id=container)
    os.kill(keeper_pid := wait_for_pid(shim, "keeper"), signal.SIGSTOP)
    trigger_path.touch()
    wait_until(lambda: is_reaped(pid))
    os.kill(keeper_pid, signal.SIGKILL)
    assert shim.cri.wait_for_exit(container).exit_code in get_orphan_exit_codes(0)


@pytest.mark.slow
def test_a_stopped_keeper_is_resumed_to_replace_a_killed_reaper(daemon, tmp_path):
    shim = daemon(runtime="crun")
    container, trigger_path = start_waiting_container(shim, tmp_path, "echo last; exit 6", tty=True)
    pid = shim.cri.get_container_pid(container)
    shim.kill()
    os.kill(wait_for_pid(shim, "keeper"), signal.SIGSTOP)
    os.kill(wait_for_pid(shim, "reaper"), signal.SIGKILL)
    trigger_path.touch()
    wait_until(lambda: is_reaped(pid))
    shim.start()
    assert shim.cri.wait_for_exit(container).exit_code in get_orphan_exit_codes(6)
    assert shim.cri.read_logs(container).split() == ["waiting", "last"]


def test_the_daemon_keeps_output_pipes_open_without_keeper_and_reaper(daemon, tmp_path):
    shim = daemon(runtime="crun")
    script = "seq 1000; touch /control/written; exec sleep 1000"
    container, trigger_path = start_waiting_container(shim, tmp_path, script)
    keeper_and_reaper_pids = [wait_for_pid(shim, "reaper"), wait_for_pid(shim, "keeper")]
    os.kill(shim.pid, signal.SIGSTOP)
    try:
        processes.kill_processes(keeper_and_reaper_pids)
        trigger_path.touch()
        wait_until((tmp_path / "written").exists)
    finally:
        os.kill(shim.pid, signal.SIGCONT)
    shim.cri.wait_for_log(container, "\n1000\n")
    assert len(shim.cri.read_log_lines(container)) == 1001


def kill_daemon_keeper_and_reaper(shim):
    keeper_and_reaper_pids = [wait_for_pid(shim, "reaper"), wait_for_pid(shim, "keeper")]
    shim.kill()
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in keeper_and_reaper_pids:
            os.kill(pid, signal_number)
    wait_until(lambda: not shim.list_helper_processes())


def test_a_new_keeper_and_reaper_adopt_running_containers(daemon, tmp_path):
    shim = daemon()
    container, trigger_path = start_waiting_container(shim, tmp_path, "seq 50000; exec sleep 1000")
    killed_container = shim.cri.start_container(shim.cri.run_default_pod())
    killed_pid = shim.cri.get_container_pid(killed_container)
    kill_daemon_keeper_and_reaper(shim)
    os.kill(killed_pid, signal.SIGKILL)
    wait_until(lambda: is_reaped(killed_pid))
    shim.start()
    trigger_path.touch()
    killed_status = shim.cri.wait_for_exit(killed_container)
    assert (killed_status.exit_code, killed_status.reason) == (255, "Unknown")
    shim.cri.wait_for_log(container, "\n50000\n")
    assert len(shim.cri.read_log_lines(container)) == 50001
    assert shim.cri.exec_shell(container, "echo alive") == "alive\n"
    shim.cri.StopContainer(container_id=container, timeout=0)
    assert shim.cri.get_container_status(container).exit_code in get_orphan_exit_codes(137)


@pytest.mark.slow
def test_a_frozen_keeper_does_not_block_a_restart(daemon):
    shim = daemon()
    container = shim.cri.start_container(shim.cri.run_default_pod())
    shim.kill()
    os.kill(wait_for_pid(shim, "keeper"), signal.SIGSTOP)
    shim.start()
    assert shim.cri.exec_shell(container, "echo alive") == "alive\n"


def test_an_upgrade_replaces_the_keeper_and_loses_no_line(daemon, tmp_path):
    shim = daemon()
    script = "i=0; until [ -e /control/stop ]; do i=$((i+1)); echo $i; done; exit 3"
    container, trigger_path = start_waiting_container(shim, tmp_path, script)
    shim.stop()
    command_file = shim.state / "keeper/command"
    *command, _, directory = marshal.loads(command_file.read_bytes())
    command_file.write_bytes(marshal.dumps([*command, "an-older-build", directory]))
    reaper_pid = wait_for_pid(shim, "reaper")
    trigger_path.touch()
    os.kill(wait_for_pid(shim, "keeper"), signal.SIGTERM)
    wait_until(lambda: any("an-older-build" in p.command for p in shim.list_helper_processes()))
    shim.start()
    assert not any("an-older-build" in p.command for p in shim.list_helper_processes())
    assert wait_for_pid(shim, "reaper") == reaper_pid
    (tmp_path / "stop").touch()
    assert shim.cri.wait_for_exit(container).exit_code == 3
    numbers = shim.cri.read_logs(container).split()[1:]
    assert numbers == [str(n + 1) for n in range(len(numbers))]


@pytest.mark.slow
def test_a_keeper_that_cannot_import_the_reaper_exits_and_is_replaced(daemon):
    shim = daemon(runtime="crun")
    container = shim.cri.start_container(shim.cri.run_default_pod())
    shim.stop()
    command_file = shim.state / "keeper/command"
    *interpreter, script, build_hash, directory = marshal.loads(command_file.read_bytes())
    script = script.replace("main()", "sys.modules['cri_shim.keeper.bootstrap'] = None; main()")
    command_file.write_bytes(marshal.dumps([*interpreter, script, build_hash, directory]))
    os.kill(wait_for_pid(shim, "keeper"), signal.SIGTERM)
    wait_until(lambda: any("= None" in p.command for p in shim.list_helper_processes()))
    shim.start()
    old_pids = [wait_for_pid(shim, "reaper"), wait_for_pid(shim, "keeper")]
    os.kill(old_pids[0], signal.SIGKILL)
    wait_until(
        lambda: wait_for_pid(shim, "keeper") not in old_pids and all(map(is_reaped, old_pids))
    )
    shim.cri.ReopenContainerLog(container_id=container)  # which waits for the connection
    shim.cri.exec_shell(container, "echo alive >/proc/1/fd/1")
    shim.cri.wait_for_log(container, "alive")
