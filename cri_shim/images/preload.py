"""Imports `pull.preload_dir` and pulls `pull.prepull` when the daemon starts."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from cri_shim.errors import CriError
from cri_shim.images.puller import Puller, PullRequest
from cri_shim.registry.reference import Reference
from cri_shim.util import thread_pool
from cri_shim.util.backoff import generate_delays
lazy from cri_shim.images.importer import import_archive

log = structlog.get_logger()
_INITIAL_RETRY_SECONDS = 2
_MAX_RETRY_SECONDS = 300
type PresenceCheck = Callable[[str], Awaitable[bool]]


async def preload_images(puller: Puller, is_present: PresenceCheck) -> None:
    """Import the archives, then pull the images for which `is_present` is false. Log errors."""
    settings = puller.config.pull
    try:
        archives = await thread_pool.run_in_dedicated_thread(_list_archives, settings.preload_dir)
    except OSError as error:
        log.error("cannot preload images", error=str(error))
        archives = []
    for path in archives:
        await _preload_archive(puller, path)
    await asyncio.gather(*(_prepull_image(puller, name, is_present) for name in settings.prepull))


def _list_archives(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir()) if directory.exists() else []
    return [path for path in paths if not path.name.startswith(".")]


async def _preload_archive(puller: Puller, path: Path) -> None:
    try:
        for image in await import_archive(puller, path, is_pinned=True):
            log.info("image preloaded", archive=str(path), image=image.id, names=image.names)
    except CriError as error:
        log.error("cannot preload an image", error=str(error))


async def _prepull_image(puller: Puller, name: str, is_present: PresenceCheck) -> None:
    """Retry until `name` is present: at boot, the network or the registry may be down."""
    delays = generate_delays(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
    while not await is_present(name):
        try:
            await puller.pull_image(PullRequest(Reference.parse(name)))
            return
        except CriError as error:
            log.error("cannot pre-pull an image", error=str(error))
            if error.is_terminal:
                return
            await asyncio.sleep(next(delays))
