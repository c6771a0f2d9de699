"""The descriptors that the reaper holds while any lazy layer is incomplete.

They are the fanotify group, so that readers wait while no fetcher runs; the fetcher's journal; and
a memory file with the pulls' credentials.
"""

import os
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from cri_shim.keeper.transport import close_fds
from cri_shim.linux import fanotify, syscalls
from cri_shim.linux.filesystem import closing_fd
from cri_shim.registry.types import Credentials
from cri_shim.runtime.keeper_client import KeeperClient

# The next release's daemon looks up these names.
_GROUP_FD = "span_group"
_JOURNAL_FD = "span_journal"
_SOURCES_FD = "span_sources"

type _Source = tuple[str, Credentials]
"""An image's name, and the credentials of its pull."""


class SpanDescriptors:
    """The daemon's copies of the descriptors stored through `keeper`. Calls must not overlap."""

    def __init__(self, keeper: KeeperClient) -> None:
        self._keeper = keeper
        self._fds: dict[str, int] = {}
        self._stored_reconnect_count = 0

    @property
    def is_open(self) -> bool:
        return bool(self._fds)

    @property
    def group_fd(self) -> int:
        return self._fds[_GROUP_FD]

    @property
    def journal_fd(self) -> int:
        return self._fds[_JOURNAL_FD]

    async def open_fds(self, mark_spans: Callable[[int], Awaitable[None]]) -> None:
        """Load or create the descriptors, call `mark_spans` with the group, and store them."""
        fds = await self._keeper.load_node_fds()
        try:
            if _GROUP_FD not in fds:
                fds[_GROUP_FD] = fanotify.create_group()
            for name in {_JOURNAL_FD, _SOURCES_FD} - fds.keys():
                fds[name] = syscalls.memfd_create(name)
            await mark_spans(fds[_GROUP_FD])
            await self._store_fds(fds)
        except BaseException:
            close_fds(fds.values())
            raise
        self._fds = fds

    async def remove_fds(self) -> None:
        """Close the descriptors, here and in the reaper."""
        close_fds(self._fds.values())
        self._fds = {}
        await self._keeper.remove_node_fds()

    async def refresh_fds(self) -> None:
        """Store the descriptors again after a reconnect, as the reaper may have been replaced."""
        if self._stored_reconnect_count != self._keeper.reconnect_count:
            await self._store_fds(self._fds)

    def read_sources(self) -> dict[str, _Source]:
        """Return what `store_sources` last stored, in this daemon or an earlier one."""
        fd = self._fds[_SOURCES_FD]
        data = os.pread(fd, os.fstat(fd).st_size, 0)
        records = msgspec.msgpack.decode(data, type=dict[str, list[bytes]]) if data else {}
        return {
            name: (os.fsdecode(image), Credentials(*map(os.fsdecode, credentials)))
            for name, (image, *credentials) in records.items()
        }

    async def store_sources(self, sources: Mapping[str, _Source]) -> None:
        """Store `sources`, by the name of each layer's directory, if the descriptors are open."""
        if not self._fds:
            return
        records = {
            name: [os.fsencode(text) for text in (image, *credentials)]
            for name, (image, credentials) in sources.items()
        }
        # The whole file is replaced, so that a crash cannot leave it half written.
        with closing_fd(syscalls.memfd_create(_SOURCES_FD)) as fd:
            os.write(fd, msgspec.msgpack.encode(records))
            os.dup2(fd, self._fds[_SOURCES_FD], inheritable=False)
        await self._store_fds(self._fds)

    async def _store_fds(self, fds: dict[str, int]) -> None:
        reconnect_count = self._keeper.reconnect_count
        await self._keeper.store_node_fds(fds)
        self._stored_reconnect_count = reconnect_count
