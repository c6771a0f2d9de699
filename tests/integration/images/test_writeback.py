"""Beside other processes' dirty pages, a small pull syncs only its own files."""

import errno
import os

import pytest

from cri_shim.images import writeback
from cri_shim.linux import syscalls
from testing.images import Symlink, build_layer

FILES = {"a/b/file": "content", "a/other": "content"}


@pytest.fixture
def sync_calls(harness, monkeypatch):
    """The path of each fsync, and "syncfs" for each syncfs, on a node with 1 GiB of dirty pages."""
    calls = []
    monkeypatch.setattr(writeback, "read_dirty_bytes", lambda: 1 << 30)
    monkeypatch.setattr(syscalls, "syncfs", lambda _: calls.append("syncfs"))
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append(os.readlink(f"/proc/self/fd/{fd}")))
    return calls


async def test_every_file_and_directory_is_synced(harness, fake_registry, sync_calls):
    await harness.pull_image(fake_registry.push_image("x", build_layer(FILES)))
    layers_directory = harness.root / "images/layers"
    expected = {layers_directory.parent, layers_directory, *layers_directory.rglob("*")}
    assert {"file", "other"} <= {path.name for path in expected}
    assert sorted(sync_calls) == sorted(map(str, expected))


async def test_the_directory_of_kept_blobs_is_synced(harness, fake_registry, sync_calls):
    harness.apply_config("pull.keep_blobs = true")
    await harness.pull_image(fake_registry.push_image("x", build_layer(FILES)))
    blob_store = harness.images.puller.image_store.blob_store
    blob_path = blob_store.get_path(fake_registry.layers[0]["digest"])
    assert blob_path.exists()
    assert sync_calls[-2:] == [str(blob_path.parent), str(blob_path.parent.parent)]


@pytest.mark.parametrize("lacks_journal", [False, True])
async def test_a_symlink_needs_syncfs_only_without_a_journal(
    harness, fake_registry, sync_calls, monkeypatch, lacks_journal
):
    monkeypatch.setattr(writeback, "_lacks_journal", lambda _: lacks_journal)
    layer = build_layer(FILES | {"link": Symlink("a/other")})
    await harness.pull_image(fake_registry.push_image("x", layer))
    assert sync_calls
    assert ("syncfs" in sync_calls) == lacks_journal


async def test_many_files_are_synced_with_syncfs(harness, fake_registry, sync_calls, monkeypatch):
    monkeypatch.setattr(writeback, "read_dirty_bytes", lambda: 40 << 20)
    layer = build_layer({f"file{index}": "content" for index in range(200)})
    await harness.pull_image(fake_registry.push_image("x", layer))
    assert sync_calls == ["syncfs"]


async def test_a_failed_fsync_fails_the_pull(harness, fake_registry, sync_calls, monkeypatch):
    def fail_sync(fd):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail_sync)
    error = await harness.assert_pull_fails(fake_registry.push_image("x", build_layer(FILES)))
    assert "Input/output error" in str(error)
