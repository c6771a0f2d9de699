"""The pulled profiles, in memory and in the database.

A profile's content is part of its record, so each change is one atomic commit and a crash leaves
nothing to clean up.
"""

import asyncio
from collections.abc import Mapping
from types import MappingProxyType
from typing import Self

import msgspec

from cri_shim.errors import ResourceExhausted
from cri_shim.store import RecordTable, Store
from cri_shim.util import tasks

MAX_STORE_BYTES = 32 << 20
MAX_PROFILE_COUNT = 1024
MAX_REFERENCE_COUNT = 256


class ProfileRecord(msgspec.Struct, frozen=True):
    """A profile as its registry served it. The field names are a stored format."""

    content: bytes
    references: tuple[str, ...]
    """The references of all successful pulls, exactly as they were requested."""
    signing_keys: dict[str, str]
    """The fingerprint of the key that verified the profile, by repository."""

    @property
    def size(self) -> int:
        """The bytes that count towards `MAX_STORE_BYTES`."""
        return len(self.content) + sum(map(len, self.references))


class ProfileStore:
    """The `records` of `table`, by manifest digest. Any thread may call `records.get`."""

    def __init__(
        self, table: RecordTable[ProfileRecord], records: dict[str, ProfileRecord]
    ) -> None:
        self.records: Mapping[str, ProfileRecord] = MappingProxyType(records)
        self._records = records
        self._table = table
        self._lock = asyncio.Lock()

    @classmethod
    async def open(cls, store: Store) -> Self:
        """Load the profiles in `store`."""
        table = store.open_table("seccomp_profile", ProfileRecord)
        return cls(table, await table.load_records())

    async def add_profile(self, digest: str, record: ProfileRecord) -> None:
        """Store `record` durably, merged with the references and keys that `digest` already has.

        Raise `ResourceExhausted` if that would exceed a limit.
        """
        await tasks.run_shielded(self._write_record(digest, record))

    async def remove_profile(self, digest: str) -> None:
        """Remove the profile with `digest`, if there is one."""
        await tasks.run_shielded(self._delete_record(digest))

    async def _write_record(self, digest: str, record: ProfileRecord) -> None:
        async with self._lock:
            if stored := self._records.get(digest):
                record = ProfileRecord(
                    stored.content,
                    tuple(dict.fromkeys(stored.references + record.references)),
                    stored.signing_keys | record.signing_keys,
                )
            if record != stored:
                self._check_limits(digest, record)
                await self._table.put_record(digest, record, durable=True)
                self._records[digest] = record

    async def _delete_record(self, digest: str) -> None:
        async with self._lock:
            if digest in self._records:
                await self._table.delete_record(digest)
                del self._records[digest]

    def _check_limits(self, digest: str, record: ProfileRecord) -> None:
        records = (self._records | {digest: record}).values()
        for description, value, limit in (
            ("references to one profile", len(record.references), MAX_REFERENCE_COUNT),
            ("profiles", len(records), MAX_PROFILE_COUNT),
            ("bytes of profiles", sum(stored.size for stored in records), MAX_STORE_BYTES),
        ):
            if value > limit:
                raise ResourceExhausted(
                    f"cannot store the profile {digest}: the node would have {value} "
                    f"{description}, and the limit is {limit}"
                )
