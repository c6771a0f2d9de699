import os
from contextlib import ExitStack, contextmanager

import pytest

from cri_shim.linux import syscalls
from testing import node as node_harness
from testing.node import run_command


@pytest.fixture
def disk(node):
    """A small ext4 filesystem. Request it before `daemon`, so that it is unmounted last."""
    directory = node_harness.create_temporary_directory("disk")
    with (image := directory.with_suffix(".ext4")).open("wb") as file:
        file.truncate(64 << 20)
    run_command("mkfs.ext4", "-q", "-m", "0", "-N", "1024", "-b", "4096", image)
    run_command("mount", "-o", "loop", image, directory)
    yield directory
    run_command("umount", "--lazy", directory)
    image.unlink()


@pytest.fixture
def hang_directory(node):
    """`with hang_directory(path):` blocks every access to `path`, like a dead NFS server."""

    @contextmanager
    def mount_unresponsive_fuse(directory):
        with ExitStack() as stack:
            fuse_fd = os.open("/dev/fuse", os.O_RDWR)  # no request is ever read
            stack.callback(os.close, fuse_fd)
            options = f"fd={fuse_fd},rootmode=40000,user_id=0,group_id=0"
            syscalls.mount("hung", directory, "fuse", 0, options)
            stack.callback(syscalls.umount2, directory, syscalls.MNT_DETACH)
            yield

    return mount_unresponsive_fuse
