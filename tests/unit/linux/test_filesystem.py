import os

import pytest

from cri_shim.linux import filesystem
from cri_shim.linux.filesystem import closing_fd, open_in_root, remove_tree


@pytest.mark.parametrize("target", ["/file", "../../file"])
def test_symlinks_resolve_inside_the_root(tmp_path, target):
    root = tmp_path / "root"
    root.mkdir()
    (tmp_path / "file").write_text("outside")
    (root / "file").write_text("inside")
    (root / "link").symlink_to(target)
    with closing_fd(open_in_root(root, "link", os.O_RDONLY)) as fd:
        assert os.read(fd, 10) == b"inside"


def test_remove_tree_does_not_follow_symlinks(tmp_path):
    (tmp_path / "kept/file").mkdir(parents=True)
    (tmp_path / "tree/a/b").mkdir(parents=True)
    (tmp_path / "tree/a/link").symlink_to(tmp_path / "kept")
    remove_tree(tmp_path / "tree")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept"]


def test_remove_tree_lists_subdirectories_in_batches(tmp_path, monkeypatch):
    batch_sizes = []
    unlink_files = filesystem._unlink_files

    def record_batch_size(dir_fd):
        batch_sizes.append(len(names := unlink_files(dir_fd)))
        return names

    monkeypatch.setattr(filesystem, "_SUBDIRECTORY_BATCH_SIZE", 16)
    monkeypatch.setattr(filesystem, "_unlink_files", record_batch_size)
    for index in range(1000):
        os.makedirs(tmp_path / f"tree/{index}/inner")
    remove_tree(tmp_path / "tree")
    assert max(batch_sizes) == 17  # one batch, plus the marker for further entries
    assert os.listdir(tmp_path) == []
