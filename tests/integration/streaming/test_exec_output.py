"""Output that comes after a command's exit, or after its terminal was closed for a while."""

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.pods.exec_attach import MAX_EXEC_SYNC_BYTES
from testing import streams

# The same as bash's `exec > >(filter)`: the filter outlives the shell.
FILTERED_SCRIPT = """
    mkfifo /tmp/$$; (sleep 0.1; while read line; do echo "$line"; done) </tmp/$$ &
    exec >/tmp/$$; seq 2000; exit 3
"""
ENDLESS_CHILD_SCRIPT = "(trap '' HUP; while echo tick; do sleep 0.1; done) & sleep 0.1; exit 3"


def format_numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


@pytest.fixture
def container(cri):
    return cri.start_container(cri.run_default_pod())


@pytest.mark.parametrize("transport", ["spdy", "websocket"])
def test_exec_sends_the_output_of_a_filter_that_outlives_the_command(cri, container, transport):
    result = streams.start_exec(
        cri, container, FILTERED_SCRIPT, transport=transport
    ).wait_for_result()
    assert (result.stdout.decode(), result.exit_code) == (format_numbers(2000), 3)


def test_exec_reads_a_child_for_as_long_as_it_writes(cri, container):
    script = "for n in 1 2 3 4; do sleep 1; echo $n; done &"
    result = streams.start_exec(cri, container, script).wait_for_result()
    assert (result.stdout.decode(), result.exit_code) == (format_numbers(4), 0)


def test_exec_returns_and_leaves_a_silent_child_running(cri, container):
    result = streams.start_exec(cri, container, "sleep 300 & echo fine; exit 3").wait_for_result()
    assert (result.stdout, result.exit_code) == (b"fine\n", 3)
    assert "sleep 300" in cri.exec_shell(container, "ps")


def test_a_background_job_does_not_keep_a_terminal_session_open(cri, container):
    assert (
        streams.start_exec(cri, container, ENDLESS_CHILD_SCRIPT, tty=True)
        .wait_for_result()
        .exit_code
        == 3
    )


def test_exec_sync_returns_the_output_of_a_filter_that_outlives_the_command(cri, container):
    reply = cri.ExecSync(container_id=container, cmd=["sh", "-c", FILTERED_SCRIPT])
    assert (reply.stdout.decode(), reply.stderr, reply.exit_code) == (format_numbers(2000), b"", 3)


def test_a_child_that_keeps_writing_does_not_make_exec_sync_time_out(cri, container):
    reply = cri.ExecSync(container_id=container, cmd=["sh", "-c", ENDLESS_CHILD_SCRIPT], timeout=3)
    assert reply.exit_code == 3
    assert b"still writing" in reply.stderr


def test_exec_sync_bounds_the_output_of_a_child(cri, container):
    reply = cri.ExecSync(container_id=container, cmd=["sh", "-c", "cat /dev/zero & exit 3"])
    assert (len(reply.stdout), reply.exit_code) == (MAX_EXEC_SYNC_BYTES, 3)
    assert b"cut at 16 MiB" in reply.stderr


def test_exec_output_resumes_when_the_terminal_is_reopened(cri, container):
    script = "path=$(tty); exec </dev/null >/dev/null 2>&1; sleep 0.5; exec >$path; seq 50000"
    result = streams.start_exec(cri, container, script, tty=True).wait_for_result()
    assert result.stdout.decode().replace("\r", "") == format_numbers(50000)
    assert result.exit_code == 0


def test_container_output_resumes_when_the_terminal_is_reopened(cri):
    script = "exec </dev/null >/dev/null 2>&1; sleep 0.5; exec >/dev/console; seq 50000"
    assert cri.run_and_get_output(cri.run_default_pod(), script, tty=True).replace(
        "\r", ""
    ) == format_numbers(50000)


def test_root_in_a_user_namespace_owns_the_streams_of_an_exec(cri):
    mappings = [{"container_id": 0, "host_id": 200_000, "length": 65536}]
    options = {"userns_options": {"mode": api.POD, "uids": mappings, "gids": mappings}}
    container = cri.start_container(
        cri.run_default_pod(linux={"security_context": {"namespace_options": options}})
    )
    script = "chown 33 /proc/self/fd/1 /proc/self/fd/2 && stat -L -c %u /proc/self/fd/1"
    assert cri.exec_shell(container, script) == "33\n"
