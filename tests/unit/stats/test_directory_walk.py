"""Measuring directory trees that are deep, wide or changing."""

import gc
import os
import subprocess
import tracemalloc
from itertools import islice

import pytest

from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import remove_tree
from cri_shim.stats.directory_walk import MAX_NAMED_DEPTH, DiskUsageTotals, measure_directory


def measure_tree(root):
    totals = DiskUsageTotals()
    for _ in measure_directory(root, totals):
        pass
    return round(totals.size), round(totals.inode_count)


def run_du(root, unit):
    return int(subprocess.check_output(["du", "-s", unit, root]).split()[0])


def count_descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_totals_match_du(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/data").write_bytes(os.urandom(100_000))
    for name in ("one", "a/two"):
        (tmp_path / name).hardlink_to(tmp_path / "a/b/data")
    (tmp_path / "out").symlink_to("/usr")
    os.mkfifo(tmp_path / os.fsdecode(b"\xff"))
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(1 << 30)
    assert measure_tree(tmp_path) == (run_du(tmp_path, "-B1"), run_du(tmp_path, "--inodes"))


def test_a_missing_directory_is_empty(tmp_path):
    assert measure_tree(tmp_path / "gone") == (0, 0)


def test_wide_tree_is_counted_once_in_bounded_memory(tmp_path):
    for number in range(2000):
        os.makedirs(tmp_path / f"{number:0200}/inner")
    totals = DiskUsageTotals()
    filters = [tracemalloc.Filter(True, "*/cri_shim/*")]
    tracemalloc.start()
    try:
        for _ in islice(measure_directory(tmp_path, totals), 0, None, 500):
            traces = tracemalloc.take_snapshot().filter_traces(filters).traces
            assert sum(trace.size for trace in traces) < 100_000
    finally:
        tracemalloc.stop()
    assert totals.inode_count == 4001


@pytest.mark.slow
def test_deep_tree_is_counted_with_one_descriptor(tmp_path):
    fd = os.open(tmp_path, os.O_DIRECTORY)
    for _ in range(MAX_NAMED_DEPTH + 10):
        os.mkdir("deeper", dir_fd=fd)
        parent_fd = fd
        fd = os.open("deeper", os.O_DIRECTORY, dir_fd=parent_fd)
        os.close(parent_fd)
    os.close(fd)
    gc.collect()  # otherwise collecting other tests' garbage changes the descriptor count
    before = count_descriptors()
    totals = DiskUsageTotals()
    max_count = max(count_descriptors() for _ in measure_directory(tmp_path, totals))
    remove_tree(tmp_path / "deeper")
    assert totals.inode_count == MAX_NAMED_DEPTH + 11
    assert (max_count, count_descriptors()) == (before + 1, before)


@pytest.mark.parametrize("named_depth", [1, MAX_NAMED_DEPTH])
def test_concurrent_change_causes_no_error_or_escape_from_the_root(
    tmp_path, monkeypatch, named_depth
):
    monkeypatch.setattr("cri_shim.stats.directory_walk.MAX_NAMED_DEPTH", named_depth)

    def move_subdirectory(root):
        (root / "a/b/c").rename(root / "moved")

    def replace_with_symlink(root):
        (root / "a").rename(root / "moved")
        (root / "a").symlink_to(tmp_path / "outside")

    for name in ("outside/b", "x", "y"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "big").write_bytes(bytes(1 << 20))
    for change in (move_subdirectory, replace_with_symlink, remove_tree):
        for change_step in range(16):
            root = tmp_path / "top"
            totals = DiskUsageTotals()
            for name in ("a/b/c/d", "a/x", "a/y", "x", "y"):
                (root / name).mkdir(parents=True)
            for step, _ in enumerate(measure_directory(root, totals)):
                if step == change_step:
                    change(root)
            assert 0 < totals.inode_count <= 14
            assert totals.size < 1 << 20
            remove_tree(root)


def test_a_directory_is_not_read_again_after_each_subdirectory(tmp_path, monkeypatch):
    """Within its CPU quota, a walk of a few thousand directories would then take a minute."""
    for number in range(500):
        os.makedirs(tmp_path / f"{number}/inner")
    read_entries = []
    getdents64 = syscalls.getdents64

    def record_entries(dir_fd):
        read_entries.extend(entries := getdents64(dir_fd))
        return entries

    monkeypatch.setattr(syscalls, "getdents64", record_entries)
    assert measure_tree(tmp_path)[1] == 1001
    assert len(read_entries) == 1000 + 2 * 1001  # each name once, with the dots


@pytest.mark.parametrize("named_depth", [1, MAX_NAMED_DEPTH])
def test_entries_after_a_deep_subdirectory_are_counted_once(tmp_path, monkeypatch, named_depth):
    monkeypatch.setattr("cri_shim.stats.directory_walk.MAX_NAMED_DEPTH", named_depth)
    for number in range(200):
        os.makedirs(tmp_path / f"{number}/a/b/c/d/e/f")
    assert measure_tree(tmp_path) == (run_du(tmp_path, "-B1"), run_du(tmp_path, "--inodes"))
