"""The read-ahead of EROFS mounts, whose default of 128 KiB halves the speed of cold reads.

Each mount has its own backing device in sysfs, and nothing links the two. So the device is
identified as the only one that appears while the mount is created. All functions block.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

READ_AHEAD_KIB = 2048
_DEVICES_DIRECTORY = Path("/sys/class/bdi")
_lock = threading.Lock()
_layer_directories: dict[Path, Path] = {}  # by backing device; the kernel never reuses a name


@contextmanager
def record_backing_device(layer_directory: Path) -> Iterator[None]:
    """Record the backing device of the mount of `layer_directory` that the block creates."""
    with _lock:
        previous_devices = list_backing_devices()
        yield
        new_devices = list_backing_devices() - previous_devices
        for device in _layer_directories.keys() - previous_devices:
            del _layer_directories[device]
        if len(new_devices) == 1:  # Otherwise another program has mounted an EROFS too.
            _layer_directories[new_devices.pop()] = layer_directory


def increase_read_ahead(layer_directory: Path) -> None:
    """Set READ_AHEAD_KIB for `layer_directory`, if this process has mounted it.

    The layer should be complete, because a read also waits for the spans of its read-ahead.
    """
    with _lock, suppress(OSError):  # It affects only speed, and /sys may be read-only.
        for device, directory in _layer_directories.items():
            if directory == layer_directory and device.exists():
                (device / "read_ahead_kb").write_text(str(READ_AHEAD_KIB))


def list_backing_devices() -> set[Path]:
    """Return the sysfs directories of the backing devices of all file-backed EROFS mounts."""
    return set(_DEVICES_DIRECTORY.glob("erofs-*"))
