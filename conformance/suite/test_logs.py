"""The CRI log format, and log rotation."""

import re
from pathlib import Path

import pytest
from grpc import StatusCode

from testing.client import read_log
from testing.node import wait_until

RFC_3339 = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)"


def run_and_read_records(cri, pod, script, **config):
    container = cri.start_container(pod, script, **config)
    cri.wait_for_exit(container)
    return cri.read_log_lines(container)


def test_record_format(cri, pod):
    lines = run_and_read_records(cri, pod, "echo out; echo err >&2")
    assert {line[1:] for line in lines} == {("stdout", "F", b"out"), ("stderr", "F", b"err")}
    assert all(re.fullmatch(RFC_3339, line.time) for line in lines)


def test_content_is_raw_bytes(cri, pod):
    lines = run_and_read_records(cri, pod, r"printf '\n  a  \n\377\1\n'")
    assert [line.text for line in lines] == [b"", b"  a  ", b"\xff\x01"]


def test_long_line_is_split(cri, pod):
    lines = run_and_read_records(cri, pod, r"head -c 100000 /dev/zero | tr '\0' x; echo")
    assert re.fullmatch("P+F", "".join(line.tag for line in lines))
    assert b"".join(line.text for line in lines) == b"x" * 100_000
    assert max(len(line.text) for line in lines) <= 16 << 10


def test_unterminated_last_line_is_logged(cri, pod):
    assert [line.text for line in run_and_read_records(cri, pod, "printf tail")] == [b"tail"]


def test_streams_do_not_mix_within_a_line(cri, pod):
    container = cri.start_container(pod, "printf a; echo b >&2; sleep 0.1; echo c")
    cri.wait_for_exit(container)
    assert (cri.read_logs(container, "stdout"), cri.read_logs(container, "stderr")) == (
        "ac\n",
        "b\n",
    )


def test_terminal_output_is_stdout(cri, pod):
    (line,) = run_and_read_records(cri, pod, "test -t 2 && echo err >&2", tty=True)
    assert (line.stream, line.text.rstrip(b"\r")) == ("stdout", b"err")


def test_all_output_precedes_the_exit(cri, pod):
    assert cri.run_and_get_output(pod, ["seq", "50000"]).split() == [
        str(n) for n in range(1, 50_001)
    ]


def test_standard_streams_can_be_reopened_by_any_user(cri, pod):
    linux = {"security_context": {"run_as_user": {"value": 1000}}}
    assert cri.run_and_get_output(pod, "echo out > /dev/stdout", linux=linux) == "out\n"


def test_log_file_exists_after_start(cri, pod):
    directory = Path(pod.config["log_directory"], "main")
    directory.mkdir()
    cri.start_container(pod, log_path="main/0.log")
    assert (directory / "0.log").exists()


def test_rotation_loses_no_line(cri, pod):
    container = cri.start_container(pod, "i=0; while :; do echo $((i += 1)); usleep 1000; done")
    path = Path(cri.get_container_status(container).log_path)
    rotated = []
    for index in range(3):
        wait_until(lambda: path.stat().st_size, "output")
        rotated.append(path.rename(f"{path}.{index}"))
        cri.ReopenContainerLog(container_id=container)
        wait_until(path.exists, "the new file")
    cri.StopContainer(container_id=container, timeout=0)
    numbers = [int(line.text) for file in (*rotated, path) for line in read_log(file)]
    assert numbers == list(range(1, len(numbers) + 1))


@pytest.mark.beyond_peers  # CRI-O creates it after responding
def test_new_file_exists_when_reopening_returns(cri, pod):
    container = cri.start_container(pod)
    path = Path(cri.get_container_status(container).log_path)
    path.unlink()
    cri.ReopenContainerLog(container_id=container)
    assert path.exists()


def test_exited_container_is_not_reopened(cri, pod, assert_rejected):
    path = Path(cri.wait_for_exit(container := cri.start_container(pod, ["true"])).log_path)
    path.unlink()
    with assert_rejected(StatusCode.FAILED_PRECONDITION):
        cri.ReopenContainerLog(container_id=container)
    assert not path.exists()
