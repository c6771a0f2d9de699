"""A container's output on real pipes and terminals, while its log is full, frozen or deleted."""

import _thread
import fcntl
import os
import re
import shutil
import time
import tracemalloc
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from cri_shim.keeper import attach, container_log
from cri_shim.keeper.container_io import ContainerOutput
from cri_shim.keeper.event_loop import EventLoop
from cri_shim.keeper.io_threads import IoThreadPool
from testing import node as node_harness
from testing.client import read_log

DROP_RECORD = re.compile(rb"cri-shim: dropped (\d+) bytes of output")
NUMBERS = b"".join(b"%d\n" % number for number in range(300_000))
MEMORY_LIMIT = 3 << 20  # the backlog, one read, and the copies that formatting makes of it


class Harness:
    def __init__(self, stack):
        self.stack = stack
        self.loop = EventLoop()
        self.thread_pool = IoThreadPool(self.loop)
        self.dropped_counts = []

    def create_pipe(self):
        read_fd, write_fd = os.pipe2(os.O_NONBLOCK)
        self.stack.callback(os.close, read_fd)
        self.stack.callback(os.close, write_fd)
        return read_fd, write_fd

    def create_output(self, log_path):
        output = ContainerOutput(
            self.loop, self.thread_pool, str(log_path), self.dropped_counts.append
        )
        read_fd, write_fd = self.create_pipe()
        output.add_source("stdout", read_fd)
        return output, write_fd

    def run_until(self, condition):
        deadline = time.monotonic() + node_harness.DEFAULT_TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, "the condition was not met before the timeout"
            timer = self.loop.call_later(0.005, lambda: None)
            self.loop.run_once()
            timer.cancel()

    def write_all(self, fd, data, stop_condition=lambda: False):
        """Return how much of `data` was written before `stop_condition` held."""
        remaining = memoryview(data)

        def write_chunk():
            nonlocal remaining
            with suppress(BlockingIOError):
                remaining = remaining[os.write(fd, remaining) :]
            return not remaining or stop_condition()

        self.run_until(write_chunk)
        return len(data) - len(remaining)

    def drain_output(self, output):
        finished = []
        output.drain_and_close(lambda: finished.append(True))
        self.run_until(lambda: finished)


@pytest.fixture
def harness(capfd):
    with ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        yield Harness(stack)
    assert "Traceback" not in capfd.readouterr().err  # the loop prints the errors of callbacks


@pytest.fixture
def full_disk(node):
    """A filesystem that is full until its file `filler` is deleted."""
    directory = node_harness.create_temporary_directory("full")
    node_harness.run_command("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", directory)
    (directory / "filler").write_bytes(bytes((16 << 20) - 20_000))
    yield directory
    node_harness.run_command("umount", "--lazy", directory)


@pytest.fixture
def frozen_disk(node):
    """Yield a directory, and functions that freeze and thaw its filesystem."""
    directory = node_harness.create_temporary_directory("frozen")
    with (image := directory.with_suffix(".ext4")).open("wb") as file:
        file.truncate(256 << 20)
    node_harness.run_command("mkfs.ext4", "-q", "-N", "4096", image)
    node_harness.run_command("mount", "-o", "loop", image, directory)
    with ExitStack() as thaw_stack:

        def freeze():
            node_harness.run_command("fsfreeze", "--freeze", directory)
            thaw_stack.callback(node_harness.run_command, "fsfreeze", "--unfreeze", directory)

        yield directory, freeze, thaw_stack.close
    node_harness.run_command("umount", "--lazy", directory)
    image.unlink()


def read_content(path):
    return b"".join(line.text + b"\n" * (line.tag == "F") for line in read_log(path))


def count_threads():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.parametrize("line", [b"\n", b"y\n", b"x" * 99 + b"\n", b"x"], ids=len)
def test_a_full_disk_bounds_memory_and_does_not_block_the_writer(harness, full_disk, line):
    output, fd = harness.create_output(full_disk / "0.log")
    data = line * ((4 << 20) // len(line))
    tracemalloc.start()
    for _ in range(4):
        harness.write_all(fd, data)
        retry_time = time.monotonic() + 0.25
        harness.run_until(lambda: time.monotonic() > retry_time)  # noqa: B023
    assert tracemalloc.get_traced_memory()[1] < MEMORY_LIMIT
    harness.run_until(lambda: harness.dropped_counts)  # while the disk is still full
    tracemalloc.stop()
    harness.drain_output(output)


def test_the_log_records_the_size_of_a_gap_at_the_gap(harness, full_disk):
    output, fd = harness.create_output(path := full_disk / "0.log")
    harness.write_all(fd, NUMBERS)
    (full_disk / "filler").unlink()
    harness.run_until(lambda: DROP_RECORD.search(path.read_bytes()))
    harness.write_all(fd, b"end\n")
    harness.drain_output(output)
    offset = 0
    for line in read_log(path)[:-1]:
        if match := DROP_RECORD.match(line.text):
            offset += int(match[1])
        else:
            assert NUMBERS.startswith(line.text + b"\n", offset)
            assert offset == 0 or NUMBERS[offset - 1] == ord("\n")
            offset += len(line.text) + 1
    assert offset == len(NUMBERS)
    assert sum(harness.dropped_counts) == sum(map(int, DROP_RECORD.findall(path.read_bytes())))


@pytest.mark.parametrize("data", [NUMBERS, NUMBERS[:30_003]], ids=len)
def test_a_gap_is_recorded_when_space_returns_after_the_exit(harness, full_disk, data):
    output, fd = harness.create_output(path := full_disk / "0.log")
    harness.write_all(fd, data)
    harness.drain_output(output)
    dropped_bytes = len(data) - len(read_content(path))
    assert sum(harness.dropped_counts) == output.unrecorded_dropped_bytes == dropped_bytes
    (full_disk / "filler").unlink()
    harness.run_until(lambda: not output.unrecorded_dropped_bytes)
    assert DROP_RECORD.findall(path.read_bytes()) == [b"%d" % dropped_bytes]


def test_a_log_that_is_deleted_after_the_exit_is_not_recreated(harness, full_disk):
    (directory := full_disk / "pod").mkdir()
    output, fd = harness.create_output(directory / "0.log")
    harness.write_all(fd, NUMBERS)
    harness.drain_output(output)
    shutil.rmtree(directory)
    harness.run_until(lambda: not output.unrecorded_dropped_bytes)
    assert not directory.exists()


def test_the_drop_record_is_not_joined_to_a_partial_line(harness, full_disk):
    output, fd = harness.create_output(path := full_disk / "0.log")
    harness.write_all(fd, b"x" * (4 << 20))
    (full_disk / "filler").unlink()
    harness.drain_output(output)
    assert b"x\ncri-shim: dropped" in read_content(path)


def test_the_gap_of_an_earlier_keeper_is_recorded_before_new_output(harness, tmp_path):
    output, fd = harness.create_output(path := tmp_path / "0.log")
    output.record_dropped(123)
    harness.write_all(fd, b"later\n")
    harness.drain_output(output)
    assert re.fullmatch(rb"cri-shim: dropped 123 bytes.*\nlater\n", read_content(path))
    assert harness.dropped_counts == []


def test_a_deleted_log_directory_is_recreated(harness, tmp_path):
    output, fd = harness.create_output(path := tmp_path / "pod/container/0.log")
    output.open_log()
    harness.run_until(path.exists)
    for line in (b"first\n", b"second\n"):
        harness.write_all(fd, line)
        harness.run_until(lambda: path.exists() and read_content(path) == line)  # noqa: B023
        shutil.rmtree(tmp_path / "pod")
    harness.drain_output(output)


@pytest.mark.parametrize("line", [b"\n", b"x" * 31 + b"\n", b"x"], ids=len)
def test_a_frozen_disk_bounds_memory_and_loses_nothing(harness, frozen_disk, line):
    directory, freeze, thaw = frozen_disk
    output, fd = harness.create_output(path := directory / "0.log")
    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 512 << 10)
    data = line * ((2 << 20) // len(line))
    freeze()
    tracemalloc.start()
    written_bytes = harness.write_all(fd, data, lambda: output.log_file.is_full)
    finished = []
    output.drain_and_close(lambda: finished.append(True))
    assert tracemalloc.get_traced_memory()[1] < MEMORY_LIMIT
    tracemalloc.stop()
    thaw()
    harness.run_until(lambda: finished)
    assert re.sub(rb"\S+ stdout (?:F |P (.*)\n)", rb"\1", path.read_bytes()) == data[:written_bytes]
    assert harness.dropped_counts == []


@pytest.mark.slow
def test_a_thousand_frozen_logs_use_one_thread_each_and_delay_no_other(
    harness, frozen_disk, tmp_path
):
    directory, freeze, thaw = frozen_disk
    freeze()
    thread_count = count_threads()
    outputs = [harness.create_output(directory / f"{index}.log") for index in range(1000)]
    for _ in range(3):
        for _, fd in outputs:
            os.write(fd, b"line\n")
        healthy, fd = harness.create_output(tmp_path / "healthy.log")
        harness.write_all(fd, b"line\n")
        harness.drain_output(healthy)
    assert read_content(tmp_path / "healthy.log") == b"line\n" * 3
    assert count_threads() <= thread_count + 1000 + 3
    thaw()
    for index, (output, _) in enumerate(outputs):
        harness.drain_output(output)
        assert read_content(directory / f"{index}.log") == b"line\n" * 3
    harness.run_until(lambda: count_threads() <= thread_count)


def test_a_frozen_disk_bounds_the_reopen_requests(harness, frozen_disk):
    directory, freeze, thaw = frozen_disk
    output, fd = harness.create_output(path := directory / "0.log")
    freeze()
    written_bytes = harness.write_all(fd, NUMBERS, lambda: output.log_file.is_full)
    errors = []
    for _ in range(100):
        output.log_file.reopen(errors.append)
    assert len(errors) == 100 - container_log.MAX_PENDING_REOPENS
    thaw()
    harness.write_all(fd, NUMBERS[written_bytes:])
    harness.drain_output(output)
    assert errors.count(None) == container_log.MAX_PENDING_REOPENS
    assert read_content(path) == NUMBERS


def test_a_thread_that_cannot_start_loses_no_output(harness, tmp_path, monkeypatch):
    def fail_to_start(*_):
        raise RuntimeError("can't start new thread")

    output, fd = harness.create_output(path := tmp_path / "0.log")
    finished = []
    with monkeypatch.context() as patch:
        patch.setattr(_thread, "start_new_thread", fail_to_start)
        harness.write_all(fd, b"line\n")
        output.drain_and_close(lambda: finished.append(True))
        restore_time = time.monotonic() + 0.3
        harness.run_until(lambda: time.monotonic() > restore_time)
    harness.run_until(lambda: finished)
    assert read_content(path) == b"line\n"


def test_stuck_attach_clients_share_one_backlog_and_are_detached(harness):
    output, fd = harness.create_output("")
    results = []
    data = bytes(4 * attach.MAX_BACKLOG_BYTES)
    for _ in range(100):
        output.add_attach_client({"stdout": os.dup(harness.create_pipe()[1])}, results.append)
    tracemalloc.start()
    harness.write_all(fd, data)
    assert tracemalloc.get_traced_memory()[1] < 2 * attach.MAX_BACKLOG_BYTES
    assert results == [False] * 100


def test_a_terminal_is_read_after_its_slave_was_closed_and_reopened(harness, tmp_path):
    master_fd, slave_fd = os.openpty()
    harness.stack.callback(os.close, master_fd)
    slave_path = Path(os.ttyname(slave_fd))
    os.close(slave_fd)
    output = ContainerOutput(harness.loop, harness.thread_pool, str(path := tmp_path / "0.log"))
    output.add_source("stdout", master_fd)
    harness.loop.call_later(0, lambda: None)
    harness.loop.run_once()
    slave_fd = os.open(slave_path, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
    harness.write_all(slave_fd, NUMBERS[:200_000])
    os.close(slave_fd)
    harness.drain_output(output)
    assert read_content(path).replace(b"\r", b"") == NUMBERS[:200_000]
    with pytest.raises(OSError, match="Input/output error"):  # no slave is left open
        os.read(master_fd, 1)


@pytest.mark.parametrize(("script", "expected"), [("echo hello", "hello\n"), ("true", "")])
def test_a_log_directory_that_is_deleted_before_the_start_is_recreated(cri, script, expected):
    pod = cri.run_default_pod()
    container = cri.create_container(pod, script)
    shutil.rmtree(pod.config["log_directory"])
    cri.StartContainer(container_id=container)
    cri.wait_for_exit(container)
    assert cri.read_logs(container) == expected
