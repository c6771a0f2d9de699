"""Removing a directory that still contains a mount."""

import os
from pathlib import Path

import pytest

from cri_shim import layout
from cri_shim.linux import mounts, syscalls
from cri_shim.pods.trash import Trash


@pytest.mark.parametrize("create_path", [Path.touch, Path.mkdir], ids=["file", "directory"])
async def test_a_bind_mount_fails_the_removal_until_it_is_unmounted(node, tmp_path, create_path):
    await (trash := Trash(tmp_path)).start()
    (bundle_directory := tmp_path / "bundle").mkdir()
    create_path(source := tmp_path / "source")
    create_path(mount_point := bundle_directory / "volume")
    syscalls.mount(str(source), mount_point, flags=syscalls.MS_BIND)
    with pytest.raises(OSError, match=r"busy|cross-device"):
        await trash.remove_directory(bundle_directory)
    assert not os.listdir(tmp_path / layout.TRASH_DIRECTORY)
    mounts.unmount(mount_point)
    await trash.remove_directory(bundle_directory)
    assert not bundle_directory.exists()
