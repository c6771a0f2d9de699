"""Usage of containers that have no cgroup on the host, as their runtime backend reports it."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from cri_shim.cgroups.stats import CgroupUsage
from cri_shim.errors import RuntimeFailed
from cri_shim.pods.container import Container

_MAX_CONCURRENT_QUERIES = 4
_QUERY_TIMEOUT_SECONDS = 5  # A hung sandbox must not block the stats of other pods.


async def collect_runtime_usage(containers: Iterable[Container]) -> dict[Container, CgroupUsage]:
    """Return the usage of those running `containers` that have no cgroup. Omit failed queries."""
    usage_by_container: dict[Container, CgroupUsage] = {}
    pending = [
        container
        for container in containers
        if not container.backend.capabilities.has_container_cgroups and container.is_running
    ]

    async def run_worker() -> None:
        while pending:
            container = pending.pop()
            with suppress(RuntimeFailed, TimeoutError):  # The container may have just exited.
                usage_by_container[container] = await _query_usage(container)

    await asyncio.gather(*(run_worker() for _ in pending[:_MAX_CONCURRENT_QUERIES]))
    return usage_by_container


async def _query_usage(container: Container) -> CgroupUsage:
    async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
        usage = await container.backend.get_stats(container.task)
    limit_bytes = container.resources.memory_limit_in_bytes
    usage.memory_limit = limit_bytes if limit_bytes > 0 else None
    return usage
