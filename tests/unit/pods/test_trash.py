"""Background deletion of the directories of removed pods and containers."""

import asyncio
import errno
import os

import pytest

from cri_shim import layout
from cri_shim.linux.filesystem import remove_tree
from cri_shim.pods import trash
from cri_shim.util import tasks
from testing.node import DEFAULT_TIMEOUT


def create_bundle(root, file_count=1, file_bytes=1):
    (upper_directory := root / "bundle/upper").mkdir(parents=True)
    for index in range(file_count):
        (upper_directory / str(index)).write_bytes(os.urandom(file_bytes))
    return upper_directory.parent


async def start_trash(root):
    await (instance := trash.Trash(root)).start()
    return instance


def list_trash(root):
    return os.listdir(root / layout.TRASH_DIRECTORY)


async def test_a_small_directory_is_moved_and_then_deleted(tmp_path):
    await (await start_trash(tmp_path)).remove_directory(bundle := create_bundle(tmp_path))
    assert not bundle.exists()
    assert len(list_trash(tmp_path)) == 1
    await tasks.wait_for_tasks(DEFAULT_TIMEOUT)
    assert not list_trash(tmp_path)


@pytest.mark.parametrize("size", [{"file_count": 100}, {"file_bytes": 1 << 20}])
async def test_a_large_directory_is_deleted_before_the_call_returns(tmp_path, size):
    await (await start_trash(tmp_path)).remove_directory(bundle := create_bundle(tmp_path, **size))
    assert not bundle.exists()
    assert not list_trash(tmp_path)


async def test_a_full_trash_makes_the_caller_delete(tmp_path, monkeypatch):
    monkeypatch.setattr(trash, "MAX_PENDING_COUNT", 0)
    await (await start_trash(tmp_path)).remove_directory(bundle := create_bundle(tmp_path))
    assert not bundle.exists()
    assert not list_trash(tmp_path)


async def test_concurrent_removals_do_not_exceed_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(trash, "MAX_PENDING_COUNT", 2)
    monkeypatch.setattr(trash, "_delete_directories", lambda _: {})
    instance = await start_trash(tmp_path)
    bundles = [create_bundle(tmp_path / str(index)) for index in range(5)]
    await asyncio.gather(*map(instance.remove_directory, bundles))
    await tasks.wait_for_tasks(DEFAULT_TIMEOUT)
    assert not any(bundle.exists() for bundle in bundles)
    assert len(list_trash(tmp_path)) == 2


async def test_a_missing_directory_or_trash_is_no_error(tmp_path):
    instance = trash.Trash(tmp_path)
    await instance.remove_directory(bundle := create_bundle(tmp_path))
    await instance.remove_directory(bundle)
    assert not os.listdir(tmp_path)


async def test_start_deletes_what_an_earlier_daemon_left(tmp_path):
    create_bundle(tmp_path / layout.TRASH_DIRECTORY)
    await start_trash(tmp_path)
    await tasks.wait_for_tasks(DEFAULT_TIMEOUT)
    assert not list_trash(tmp_path)


async def test_a_failed_deletion_is_retried(tmp_path, monkeypatch):
    def fail_once(_):
        monkeypatch.setattr(trash, "remove_tree", remove_tree)
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(trash, "_RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr(trash, "remove_tree", fail_once)
    await (await start_trash(tmp_path)).remove_directory(create_bundle(tmp_path))
    await tasks.wait_for_tasks(DEFAULT_TIMEOUT)
    assert trash.remove_tree is remove_tree
    assert not list_trash(tmp_path)
