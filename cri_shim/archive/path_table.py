"""A mapping keyed by path, whose memory use does not depend on the size of a layer."""

from collections.abc import Iterator
lazy import sqlite3

from cri_shim.registry.errors import FetchError

_CACHE_KIB = 256


class PathTable:
    """A temporary database, which spills to an unnamed file in SQLITE_TMPDIR.

    Most tables stay empty, so the first `put` creates the database.
    """

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None

    @property
    def is_initialized(self) -> bool:
        return self._database is not None

    def __contains__(self, path: bytes) -> bool:
        return self.get(path) is not None

    def get(self, path: bytes) -> bytes | None:
        """Return the value of `path`, or None."""
        if not self._database:
            return None
        row = self._execute_sql("SELECT value FROM paths WHERE path = ?", path).fetchone()
        return row[0] if row else None

    def put(self, path: bytes, value: bytes = b"") -> None:
        """Set the value of `path` to `value`."""
        self._execute_sql("REPLACE INTO paths VALUES (?, ?)", path, value)

    def discard(self, path: bytes) -> None:
        """Remove `path`, if it is present."""
        self._execute_sql("DELETE FROM paths WHERE path = ?", path)

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each path and its value, in insertion order."""
        if self._database:
            yield from self._execute_sql("SELECT path, value FROM paths ORDER BY rowid")

    def close(self) -> None:
        """Close the database, which deletes it."""
        if self._database:
            self._database.close()

    def _execute_sql(self, statement: str, *parameters: bytes) -> sqlite3.Cursor:
        try:
            if not self._database:
                self._database = sqlite3.connect("")
                self._database.executescript(
                    f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KIB};"
                    "CREATE TABLE paths (path BLOB UNIQUE, value BLOB);"
                )
            return self._database.execute(statement, parameters)
        except sqlite3.OperationalError as error:
            is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
            raise FetchError(
                "full" if is_full else "refused", f"cannot write a temporary path table: {error}"
            ) from None
