"""`cri-shim exec`, and entering a pod's namespaces."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import ExitStack
from pathlib import Path

import pytest

from testing.node import DEFAULT_TIMEOUT, REPOSITORY_ROOT, run_command, wait_until

NON_ROOT = {"security_context": {"run_as_user": {"value": 1000}, "supplemental_groups": [77]}}


@pytest.fixture
def container(cri):
    return cri.start_container(cri.run_default_pod(), linux=NON_ROOT)


@pytest.fixture
def start_exec(shared_daemon, container):
    """A function that starts `script` in the container, and returns the client's process."""
    with ExitStack() as stack:

        def start_process(script, *flags, wrapper=(), **options):
            command = [*wrapper, Path(sys.executable).with_name("cri-shim"), "exec", *flags]
            command += ["--socket", shared_daemon.socket, container[:12], "--", "sh", "-c", script]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen(command, **pipes | options))
            stack.callback(process.kill)
            return process

        yield start_process


def read_until(fd, expected):
    output = b""
    while expected not in output:
        assert select.select([fd], [], [], DEFAULT_TIMEOUT)[0], output
        data = os.read(fd, 4096)
        assert data, output
        output += data
    return output


def read_audit_records(runtime, container):
    records = map(json.loads, (runtime.root / "audit.log").read_text().splitlines())
    return [record for record in records if record.get("container_id") == container]


def test_user_is_resolved_in_the_container(start_exec):
    script = "echo $(id -u) $(id -g) $(id -G | tr ' ' '\\n' | sort -n) $HOME; touch /etc/new"
    for flags, expected_output, expected_status in (
        ([], b"1000 0 0 77 /\n", 1),
        (["--user", "root"], b"0 0 0 10 77 /root\n", 0),
        (["--user", "www-data:4242"], b"33 4242 77 4242 /var/www\n", 1),
    ):
        process = start_exec(script, *flags)
        assert process.communicate()[0] == expected_output
        assert process.returncode == expected_status


def test_streams_exit_code_and_audit(shared_daemon, container, start_exec):
    data = os.urandom(3 << 20)
    process = start_exec("cat; echo error >&2; exit 7", "-i", "-u", "0")
    assert process.communicate(data) == (data, b"error\n")
    assert process.returncode == 7
    start, end = read_audit_records(shared_daemon, container)
    assert (start["event"], start["kind"], start["user"]) == ("start", "exec", "0")
    assert (end["result"], end["exit_code"], end["command"]) == ("completed", 7, ["sh"])


def test_signal_is_forwarded_while_input_is_unread(start_exec):
    with open("/dev/zero", "rb") as stdin:
        script = "trap 'exit 42' TERM; (echo ready; exec sleep 1000) & wait"
        process = start_exec(script, "-i", stdin=stdin)
    read_until(process.stdout.fileno(), b"ready")
    process.terminate()
    assert process.wait(DEFAULT_TIMEOUT) == 42


def test_killed_client_ends_a_command_whose_output_is_unread(shared_daemon, container, start_exec):
    process = start_exec("exec yes unread")
    read_until(process.stdout.fileno(), b"unread")
    process.kill()
    wait_until(lambda: len(read_audit_records(shared_daemon, container)) == 2, "the end record")
    assert read_audit_records(shared_daemon, container)[1]["result"] == "disconnected"
    wait_until(lambda: "unread" not in shared_daemon.cri.exec_shell(container, "ps"), "the exit")


def test_terminal_is_resized_interrupted_and_restored(start_exec):
    master, slave = pty.openpty()
    with ExitStack() as stack:
        stack.callback(os.close, master)
        stack.callback(os.close, slave)
        termios.tcsetwinsize(master, (30, 100))
        original_mode = termios.tcgetattr(slave)
        script = "trap 'stty size' WINCH; stty size; while :; do sleep 0.05; done"
        terminal = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        process = start_exec(script, "-it", "-u", "33", wrapper=["setsid", "--ctty"], **terminal)
        read_until(master, b"30 100")
        termios.tcsetwinsize(master, (40, 120))
        read_until(master, b"40 120")
        os.write(master, b"\x03")
        assert process.wait(DEFAULT_TIMEOUT) == 128 + signal.SIGINT
        assert termios.tcgetattr(slave) == original_mode


def test_end_of_piped_input_reaches_a_terminal(start_exec):
    process = start_exec("wc -c", "-it")
    assert process.communicate(b"abc", DEFAULT_TIMEOUT)[0].endswith(b"3\r\n")


def test_errors_name_the_cause(shared_daemon, container, run_cli):
    for arguments, expected_message, expected_status in (
        (["--user", "ghost", container, "--", "id"], "the user 'ghost' is not in", 125),
        (["zzz", "--", "id"], "container 'zzz' not found", 125),
        ([container, "--", "/absent"], "/absent", 125),
        ([container, "--user", "0", "--", "id"], "--user must come before CONTAINER", 2),
    ):
        flags = ["--socket", shared_daemon.socket]
        assert expected_message in run_cli(
            "exec", *flags, *arguments, expected_status=expected_status
        )


def test_documented_command_enters_the_pod_namespaces(shared_daemon, cri):
    pod = cri.run_default_pod("entered")
    manual = (REPOSITORY_ROOT / "docs/operations.md").read_text()
    line = next(line for line in manual.splitlines() if line.startswith("sudo nsenter"))
    line = line.removeprefix("sudo ").replace("/run/cri-shim/", f"{shared_daemon.state}/")
    output = run_command("sh", "-c", f"POD={pod.id}; echo 'hostname; ip address' | {line}")
    assert output.startswith("entered\n")
    assert cri.get_pod_ip(pod) in output


def test_admission_sees_an_exec_and_its_user(daemon, run_cli, tmp_path):
    plugin = tmp_path / "plugin"
    plugin.write_text(
        """#!/bin/sh
grep -q '"user":"root"' && echo '{"allowed": false, "message": "not as root"}' && exit
echo '{"allowed": true}'"""
    )
    plugin.chmod(0o755)
    runtime = daemon(
        runtime="crun", toml=f'[[admission.plugins]]\ncommand = ["{plugin}"]\nrpcs = ["Exec"]'
    )
    container = runtime.cri.start_container(runtime.cri.run_default_pod())
    command = ["exec", "--socket", runtime.socket, "--user"]
    assert run_cli(*command, "nobody", container, "id", "-u") == "65534\n"
    assert "not as root" in run_cli(*command, "root", container, "id", expected_status=125)
    record = read_audit_records(runtime, container)[-1]
    assert (record["event"], record["rpc"], record["user"]) == ("refused", "Exec", "root")
