import os
from pathlib import Path

import pytest

from cri_shim.linux import mounts, syscalls
from cri_shim.linux.filesystem import remove_tree


def test_overlay_calls_keep_the_working_directory(node, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("root", "lower", "upper", "work"):
        os.mkdir(name)
    Path("lower/file").touch()
    mounts.mount_overlay(Path("root"), [Path("lower")], Path())
    assert os.listdir("root") == ["file"]
    mounts.detach_overlay(Path("root"))
    assert os.listdir("root") == []
    assert Path.cwd() == tmp_path


def test_remove_tree_does_not_cross_mount_points(node, tmp_path):
    (tmp_path / "volume/data").mkdir(parents=True)
    (tmp_path / "tree/mounted").mkdir(parents=True)
    syscalls.mount(tmp_path / "volume", tmp_path / "tree/mounted", flags=syscalls.MS_BIND)
    with pytest.raises(OSError, match="cross-device"):
        remove_tree(tmp_path / "tree")
    mounts.unmount(tmp_path / "tree/mounted")
    assert (tmp_path / "volume/data").exists()
