"""The SQLite database, as typed tables of records by key."""

import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from cri_shim import layout
from cri_shim.errors import StartupError, StoreFailed
from cri_shim.util.thread_pool import ThreadPool

FORMAT_VERSION = 1
# The reserve is released one file at a time: whatever filled the disk soon uses what is left.
_RESERVE_FILE_BYTES = 1 << 20
_NO_SPACE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
# The WAL is checkpointed at 1 MiB, so that the reserve always covers both.
_WAL_CHECKPOINT_PAGES = 256
# REPLACE would move the row, and write the index's pages too.
_UPSERT = (
    "INSERT INTO records VALUES (?,?,?) ON CONFLICT(kind,key) DO UPDATE SET value=excluded.value"
)


class RecordChange(NamedTuple):
    """A write or a deletion of one record."""

    record_type: str
    key: str
    value: bytes | None  # None deletes


class Store:
    """The database in the directory `root`. One thread runs all access, in call order."""

    def __init__(self, root: Path) -> None:
        self._path = root / layout.DATABASE_FILE
        self._reserve_paths = [root / name for name in layout.RESERVE_FILES]
        self._is_reserve_allocated = False
        self._is_durable = False
        self._thread = ThreadPool("store", 1)
        try:
            self._db = self._run_with_reserve(self._open_database)
        except (sqlite3.Error, OSError) as error:
            raise self._create_startup_error(error) from error
        self._restore_reserve()

    def open_table[R: msgspec.Struct](
        self, record_type: str, record_class: type[R]
    ) -> RecordTable[R]:
        """Return the table named `record_type`, whose values decode as `record_class`."""
        return RecordTable(self, record_type, record_class)

    async def commit(self, *changes: RecordChange, durable: bool = False) -> None:
        """Apply all `changes` or none. Raises `StoreFailed`.

        Every commit survives a crash of the daemon. A `durable` one, and all before it, also
        survive a power loss, at the cost of a disk flush.
        """
        try:
            await self._thread.run_job(lambda: self._write_changes(changes, durable))
        except sqlite3.Error as error:
            raise StoreFailed(f"cannot write to {self._path}: {error}") from error

    async def read_records[T](self, record_type: str, decode: Callable[[bytes], T]) -> dict[str, T]:
        """Return the records of `record_type` by key, each converted by `decode`.

        Raises `StartupError` if the database or a record is damaged.
        """

        def select_records() -> dict[str, T]:
            rows = self._db.execute("SELECT key, value FROM records WHERE kind = ?", (record_type,))
            return {key: decode(value) for key, value in rows}

        try:
            return await self._thread.run_job(select_records)
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise self._create_startup_error(error) from error

    def close(self) -> None:
        """Wait for queued commits, and close the database."""
        self._thread.close()
        self._db.close()

    def _open_database(self) -> sqlite3.Connection:
        self._path.touch(0o600)  # it contains containers' environment variables
        db = sqlite3.connect(self._path, check_same_thread=False, isolation_level=None)
        try:
            # An exclusive lock keeps the WAL index in memory, where a full disk cannot break it.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise StartupError(
                    f"{self._path} has format version {version}, and this cri-shim reads up to "
                    f"{FORMAT_VERSION}: run the newer release that wrote it"
                )
            db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -128;"
                f"PRAGMA wal_autocheckpoint = {_WAL_CHECKPOINT_PAGES};"
            )
            if version == 0:
                db.executescript(
                    "BEGIN; CREATE TABLE records (kind TEXT, key TEXT, value BLOB,"
                    f" PRIMARY KEY (kind, key)); PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
                )
            (check_result,) = db.execute("PRAGMA quick_check(1)").fetchone()
            if check_result != "ok":
                raise sqlite3.DatabaseError(check_result.splitlines()[-1])
        except BaseException:
            db.close()
            raise
        return db

    def _write_changes(self, changes: Sequence[RecordChange], durable: bool) -> None:
        def apply_changes() -> None:
            with self._db:
                if len(changes) > 1:  # one statement is a transaction, at a third of the cost
                    self._db.execute("BEGIN")
                for record_type, key, value in changes:
                    if value is None:
                        self._db.execute(
                            "DELETE FROM records WHERE kind=? AND key=?", (record_type, key)
                        )
                    else:
                        self._db.execute(_UPSERT, (record_type, key, value))

        if durable != self._is_durable:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._is_durable = durable
        if any(change.value is None for change in changes):
            self._run_with_reserve(apply_changes)
        else:
            self._restore_reserve()
            apply_changes()

    def _run_with_reserve[T](self, operation: Callable[[], T]) -> T:
        """Run `operation`, releasing reserve files while it fails for lack of space.

        Opening and deleting need some space, and must work on a full disk.
        """
        while True:
            try:
                return operation()
            except sqlite3.OperationalError as error:
                if (
                    error.sqlite_errorcode & 0xFF not in _NO_SPACE_CODES
                    or not self._release_reserve_file()
                ):
                    raise

    def _release_reserve_file(self) -> bool:
        self._is_reserve_allocated = False
        for path in self._reserve_paths:
            with suppress(OSError):
                path.unlink()
                return True
        return False

    def _restore_reserve(self) -> None:
        if self._is_reserve_allocated:
            return
        with suppress(OSError):
            space = os.statvfs(self._path)
            if space.f_bavail * space.f_frsize > 2 * len(self._reserve_paths) * _RESERVE_FILE_BYTES:
                for path in self._reserve_paths:
                    with path.open("ab") as file:
                        os.posix_fallocate(file.fileno(), 0, _RESERVE_FILE_BYTES)
                self._is_reserve_allocated = True

    def _create_startup_error(self, error: Exception) -> StartupError:
        return StartupError(
            f"cannot use the database {self._path}: {error}. Running containers are untouched",
            suggested_fix="if the file is damaged, restore it, or drain and reboot the node "
            "and move it away",
        )


class RecordTable[R: msgspec.Struct]:
    """The records of one `record_type`, encoded as MessagePack."""

    def __init__(self, store: Store, record_type: str, record_class: type[R]) -> None:
        self._store = store
        self._record_type = record_type
        self._decoder = msgspec.msgpack.Decoder(record_class)

    async def load_records(self) -> dict[str, R]:
        """Return all records by key."""
        return await self._store.read_records(self._record_type, self._decoder.decode)

    def build_change(self, key: str, record: R | None) -> RecordChange:
        """Return the change for `Store.commit` that writes `record` at `key`. None deletes it."""
        return RecordChange(
            self._record_type, key, None if record is None else msgspec.msgpack.encode(record)
        )

    async def put_record(self, key: str, record: R, *, durable: bool = False) -> None:
        """Write `record` at `key`. With `durable`, also flush it to the disk."""
        await self._store.commit(self.build_change(key, record), durable=durable)

    async def delete_record(self, key: str) -> None:
        """Delete the record at `key`, if there is one."""
        await self._store.commit(self.build_change(key, None))
