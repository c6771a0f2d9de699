"""Mounting a lazy layer, and the probe of the kernel's support for it. All functions block."""

import errno
import os
import select
import stat
from collections.abc import Iterable
from pathlib import Path

from cri_shim import layout
from cri_shim.linux import fanotify, syscalls
from cri_shim.linux.boot_id import read_boot_id
from cri_shim.linux.filesystem import closing_fd, remove_tree
from cri_shim.linux.host_info import is_in_user_namespace
from cri_shim.snapshots import erofs, read_ahead
from cri_shim.snapshots.span_index import SpanIndex, get_span_path, read_verdict
from cri_shim.util import thread_pool

_PROBE_POLL_MILLISECONDS = 10
_PROBE_FILE = b"file"


def mount_layer(layer_directory: Path) -> None:
    """Mount the layer in `layer_directory` at its `fs`, unless it is mounted.

    Missing spans must be marked first: a mark that is added later reports nothing.
    """
    if os.path.ismount(target := layer_directory / layout.LAYER_FILES_DIRECTORY):
        return
    index = SpanIndex.load(str(layer_directory))
    is_complete = read_verdict(str(layer_directory))[0] in ("equal", "rounded")
    # After a power cut, a span that was not synced may have its full length and read as zeros.
    if not is_complete and index.boot_id != read_boot_id():
        raise OSError(errno.EIO, "the layer was incomplete at a reboot", str(layer_directory))
    with closing_fd(_create_mount(layer_directory, len(index.span_lengths))) as mount_fd:
        syscalls.move_mount(mount_fd, target)
    if is_complete:
        read_ahead.increase_read_ahead(layer_directory)


def mark_spans(group_fd: int, layer_directory: Path, indexes: Iterable[int]) -> None:
    """Make reads of the spans `indexes` in `layer_directory` wait for the group `group_fd`."""
    with closing_fd(os.open(layer_directory / layout.LAYER_SPANS_DIRECTORY, os.O_PATH)) as dir_fd:
        for index in indexes:
            fanotify.add_mark(group_fd, dir_fd, str(index))


def probe_kernel(directory: Path) -> str:
    """Return why lazy layers cannot be used beside `directory`, or "" if they can.

    `directory` is created and deleted. A shortage of resources raises OSError.
    """
    if is_in_user_namespace():
        return "a rootless node cannot mount EROFS"
    step = "mount EROFS from a file"
    try:
        _create_probe_layer(directory)
        with closing_fd(_create_mount(directory, 1)) as mount_fd:
            if _read_probe_file(mount_fd) != errno.EIO:
                return "the kernel's EROFS does not fail a read beyond the end of a device"
        step = "report fanotify pre-content events on this filesystem"
        return "" if _is_read_reported(directory) else f"the kernel cannot {step}"
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        return f"the kernel cannot {step}: {error.strerror}"
    finally:
        remove_tree(directory)


def _create_mount(layer_directory: Path, span_count: int) -> int:
    """Return a detached mount. Paths are relative to a descriptor, as a value has 255 bytes."""
    with (
        closing_fd(os.open(layer_directory, os.O_PATH)) as dir_fd,
        closing_fd(syscalls.fsopen("erofs")) as context_fd,
    ):
        directory = f"/proc/self/fd/{dir_fd}"
        syscalls.fsconfig(context_fd, "source", f"{directory}/{layout.LAYER_METADATA_FILE}")
        syscalls.fsconfig(context_fd, "ro")
        syscalls.fsconfig(context_fd, "directio")  # otherwise the data would be cached twice
        for index in range(span_count):
            syscalls.fsconfig(context_fd, "device", get_span_path(directory, index))
        with read_ahead.record_backing_device(layer_directory):
            return syscalls.fsmount(context_fd, syscalls.MOUNT_ATTR_RDONLY)


def _create_probe_layer(directory: Path) -> None:
    root = erofs.Inode(stat.S_IFDIR | 0o755, 0, 0, 0)
    root.children = {_PROBE_FILE: erofs.Inode(stat.S_IFREG | 0o644, 0, 0, 0, size=1)}
    (directory / layout.LAYER_SPANS_DIRECTORY).mkdir(parents=True)
    Path(get_span_path(str(directory), 0)).touch()
    image = erofs.build_image(root, erofs.BLOCK_BYTES, [erofs.BLOCK_BYTES])
    (directory / layout.LAYER_METADATA_FILE).write_bytes(image)


def _read_probe_file(mount_fd: int) -> int | None:
    """Return the errno of a read."""
    with closing_fd(os.open(_PROBE_FILE, os.O_RDONLY, dir_fd=mount_fd)) as fd:
        try:
            os.read(fd, 1)
        except OSError as error:
            return error.errno
    return None


def _is_read_reported(directory: Path) -> bool:
    event_count = 0
    with closing_fd(fanotify.create_group()) as group_fd:
        mark_spans(group_fd, directory, [0])
        with closing_fd(_create_mount(directory, 1)) as mount_fd:
            read = thread_pool.start_thread(lambda: _read_probe_file(mount_fd))
            poller = select.poll()
            poller.register(group_fd, select.POLLIN)
            while not read.done():
                poller.poll(1 if event_count else _PROBE_POLL_MILLISECONDS)
                for event in fanotify.read_events(group_fd):
                    event_count += 1
                    with closing_fd(event.fd):
                        fanotify.answer_event(group_fd, event.fd, errno.EIO)
    return event_count > 0 and read.result() == errno.EIO
