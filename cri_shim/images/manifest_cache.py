"""Recently fetched manifests, since registries such as Docker Hub limit manifest GETs."""

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

MAX_CACHE_BYTES = 1 << 20
MAX_ENTRY_COUNT = 256


class ManifestCache:
    """Verified manifests by REGISTRY/REPOSITORY@DIGEST, which therefore never become stale.

    It grants no access: each pull first resolves its name with its own credentials.
    """

    def __init__(self) -> None:
        self._manifests: dict[str, bytes] = {}  # oldest first
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def read_manifest(self, name: str, fetch: Callable[[], Awaitable[bytes]]) -> bytes:
        """Return the manifest `name`. Concurrent callers call `fetch` until one succeeds."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            if (data := self._manifests.get(name)) is None:
                data = await fetch()
                self._add_manifest(name, data)
            return data

    def _add_manifest(self, name: str, data: bytes) -> None:
        if len(data) <= MAX_CACHE_BYTES:
            self._manifests[name] = data
        while (
            len(self._manifests) > MAX_ENTRY_COUNT
            or sum(map(len, self._manifests.values())) > MAX_CACHE_BYTES
        ):
            del self._manifests[next(iter(self._manifests))]
