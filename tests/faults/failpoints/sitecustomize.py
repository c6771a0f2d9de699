"""Makes a daemon kill itself just before a chosen side effect. Loaded through PYTHONPATH.

A side effect is any call into the operating system that is not known to be a read, so new code is
covered automatically. A point's name is its stack and hit count, which other threads cannot change.

To arm it, write a point's name, or nothing, to the file `arm` in $FAILPOINT_DIRECTORY and send
SIGRTMIN. The file is then deleted, and `points` gets the name of each point that is hit. A daemon
that finds the file at start-up is armed from its first lock, before which it changes nothing on the
node.
"""

import os
import signal
import sys
import threading
import traceback
import zlib
from collections import Counter

CONTROL_DIRECTORY = os.environ.get("FAILPOINT_DIRECTORY", "")
READ_ONLY_CALLS = {
    *("access", "close", "cpu_count", "dup", "fspath", "fstat", "getcwd", "geteuid", "getpid"),
    *("listdir", "lstat", "memfd_create", "open", "pidfd_open", "pipe", "pipe2", "pread", "read"),
    *("readlink", "scandir", "set_blocking", "stat", "statvfs", "strerror", "urandom", "waitpid"),
    *("waitstatus_to_exitcode", "WIFSTOPPED", "_path_normpath", "chdir", "uname", "pwrite"),
    *("openat2", "malloc_trim", "getdents64", "lseek", "isatty", "umask", "register_at_fork"),
    *("mallopt", "_path_splitroot_ex", "fsconfig"),
}
OTHER_EFFECTS = ("Connection.execute", "Connection.commit", "socket.send", "fork_exec", "ioctl")
WRITE_CALLS = ("FileIO.write", "BufferedWriter.write")
ALWAYS_COUNTED = ("Connection.execute", "fork_exec")

lock = threading.RLock()
points_fd = None
fatal_point = None
hit_counts = Counter()


def hit_failpoint(name, frame):
    stack = []
    for stack_frame, line in traceback.walk_stack(frame):
        _, separator, path = stack_frame.f_code.co_filename.rpartition("/cri_shim/")
        if separator:
            stack.append(
                f"{path}:{stack_frame.f_code.co_name}+{line - stack_frame.f_code.co_firstlineno}"
            )
    location = f"{name} at {', '.join(stack[:3])}, {zlib.crc32(str(stack).encode()):08x}"
    with lock:
        hit_counts[location] += 1
        # Later iterations of a loop are equivalent to the second.
        if hit_counts[location] > 2 and name not in ALWAYS_COUNTED:
            return
        point = f"{location} #{hit_counts[location]}"
        os.write(points_fd, f"{point}\n".encode())
        if point == fatal_point:
            os.kill(os.getpid(), signal.SIGKILL)


def on_call(frame, event, function):
    if points_fd is None or frame.f_code.co_filename == __file__:
        return
    if event == "c_call":
        name = function.__qualname__
        is_system_call = function.__module__ == "posix" and name not in READ_ONLY_CALLS
        if is_system_call or name.startswith(OTHER_EFFECTS + WRITE_CALLS):
            hit_failpoint(name, frame)
    elif event == "call" and frame.f_code.co_filename.endswith("linux/syscalls.py"):
        name = frame.f_code.co_name
        if name[0].isalpha() and name not in READ_ONLY_CALLS:
            hit_failpoint(name, frame.f_back)


def on_audit(event, arguments):
    """Detect file creation from the flags of `open`, which a profile function cannot see."""
    if points_fd is not None and event == "open" and arguments[2] & os.O_CREAT:
        hit_failpoint("create", sys._getframe(1))
    elif (
        points_fd is None and event == "fcntl.flock" and os.path.exists(f"{CONTROL_DIRECTORY}/arm")
    ):
        enable_failpoints()


def enable_failpoints(*_):
    global points_fd, fatal_point
    points_fd = None
    with open(f"{CONTROL_DIRECTORY}/arm") as arm_file:
        fatal_point = arm_file.read()
    hit_counts.clear()
    points_fd = os.open(f"{CONTROL_DIRECTORY}/points", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.unlink(f"{CONTROL_DIRECTORY}/arm")
    sys.setprofile(on_call)


if CONTROL_DIRECTORY and "serve" in sys.orig_argv:
    signal.signal(signal.SIGRTMIN, enable_failpoints)
    threading.setprofile(on_call)
    sys.addaudithook(on_audit)
