"""The daemon's log neither blocks nor grows while stderr is blocked."""

import subprocess
import sys

import pytest

WRITER_SOURCE = """
import os, sys, tracemalloc
from cri_shim.daemon import log_output
tracemalloc.start()
for _ in range(5000):
    log_output.sink.write_line("x" * int(sys.argv[1]))
print(tracemalloc.get_traced_memory()[1], log_output.sink.dropped_line_count, flush=True)
os._exit(0)
"""
# A write to a file on a frozen filesystem blocks in the kernel, as this one does on an event.
BLOCKED_FILE_SOURCE = """
import os, threading
from cri_shim.daemon import log_output
unblocked = threading.Event()
write = os.write
os.write = lambda fd, data: unblocked.wait() and write(fd, data)
for index in range(100):
    log_output.sink.write_line(str(index))
unblocked.set()
for _ in range(60):
    log_output.sink.close()
"""


def test_blocked_log_file_does_not_block_caller_and_loses_no_line(tmp_path):
    log_path = tmp_path / "log"
    with log_path.open("w") as log:
        command = [sys.executable, "-c", BLOCKED_FILE_SOURCE]
        subprocess.run(command, stderr=log, timeout=60, check=True)
    assert log_path.read_text().split() == [str(index) for index in range(100)]


@pytest.mark.parametrize("line_length", [100, 100_000])
def test_backlog_is_bounded_while_stderr_is_not_read(line_length):
    command = [sys.executable, "-c", WRITER_SOURCE, str(line_length)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as writer:
        peak_bytes, dropped_count = map(int, writer.stdout.readline().split())
    assert peak_bytes < 5 << 20
    assert dropped_count > 2000
