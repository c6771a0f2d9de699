"""A commit is atomic."""

import sqlite3
from contextlib import closing

import pytest

from cri_shim.errors import StoreFailed
from cri_shim.store import RecordChange, Store


@pytest.mark.parametrize("durable", [False, True])
async def test_commit_that_fails_halfway_changes_nothing(tmp_path, durable):
    Store(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        db.execute(
            "CREATE TRIGGER fault BEFORE INSERT ON records WHEN new.key = 'bad'"
            " BEGIN SELECT RAISE(ABORT, 'injected'); END"
        )
    initial_records = {"changed": b"old", "deleted": b"old"}
    changes = [RecordChange("k", "changed", b"new"), RecordChange("k", "deleted", None)]
    with closing(Store(tmp_path)) as store:
        await store.commit(
            *(RecordChange("k", *item) for item in initial_records.items()), durable=durable
        )
        with pytest.raises(StoreFailed, match="injected"):
            await store.commit(*changes, RecordChange("k", "bad", b""), durable=durable)
        assert await store.read_records("k", bytes) == initial_records
        await store.commit(RecordChange("k", "later", b"new"))  # no transaction was left open
    with closing(Store(tmp_path)) as store:
        assert await store.read_records("k", bytes) == initial_records | {"later": b"new"}
        await store.commit(*changes, durable=durable)
    with closing(Store(tmp_path)) as store:
        assert await store.read_records("k", bytes) == {"changed": b"new", "later": b"new"}
