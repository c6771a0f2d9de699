"""Applies `pull.signature_keys` to stored images, by the key fingerprints in their records."""

import asyncio
from collections.abc import Iterable, Mapping
from pathlib import Path

import structlog
from msgspec.structs import replace

from cri_shim.images.image_store import ImageReferences
from cri_shim.images.signatures import compute_fingerprint, get_trusted_keys
from cri_shim.registry.reference import Reference, get_repository
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()


class SignaturePolicy:
    """Decides which names of a stored image may be used."""

    def __init__(self) -> None:
        self._key_paths: Mapping[str, tuple[Path, ...]] = {}
        self._fingerprints: dict[Path, str] = {}
        self._load_task: asyncio.Task[None] | None = None

    @property
    def is_enabled(self) -> bool:
        return bool(self._key_paths)

    def reconfigure(self, key_paths: Mapping[str, tuple[Path, ...]]) -> None:
        """Set `key_paths`, by name prefix, and start reading the key files."""
        self._key_paths = key_paths
        self._load_task = tasks.start_monitored_task(self.load_keys()) if key_paths else None

    async def load_keys(self) -> None:
        """Read the key files, and update their fingerprints."""
        paths = {path for paths in self._key_paths.values() for path in paths}
        self._fingerprints = await thread_pool.run_isolated(self, _read_fingerprints, paths)

    async def wait_for_keys(self) -> None:
        """Return when the key files of the latest `reconfigure` have been read."""
        while self._load_task and not self._load_task.done():
            await asyncio.wait([self._load_task])

    def filter_names(self, references: ImageReferences) -> ImageReferences | None:
        """Return `references` with only the allowed names, or None if none is allowed."""
        # Only an import sets `is_pinned`, which is the only evidence of one in an old record.
        if not self._key_paths or references.is_imported or references.is_pinned:
            return references
        if not references.names:
            return None if self._key_paths.get("*") else references
        names = tuple(
            name for name in references.names if self.allows_name(name, references.signing_keys)
        )
        if names == references.names:
            return references
        return replace(references, names=names) if names else None

    def allows_name(self, name: str, signing_keys: Mapping[str, str]) -> bool:
        """Whether `name` may be used, given the fingerprints in `signing_keys`, by repository."""
        repository = get_repository(name)
        registry, _, path = repository.partition("/")
        key_paths = get_trusted_keys(Reference(registry, path, "", ""), self._key_paths)
        fingerprint = signing_keys.get(repository, "")
        return not key_paths or fingerprint in map(self._fingerprints.get, key_paths)


def _read_fingerprints(paths: Iterable[Path]) -> dict[Path, str]:
    """An unreadable key is omitted, so the images that it verified count as absent."""
    fingerprints = {}
    for path in paths:
        try:
            fingerprints[path] = compute_fingerprint(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            log.error("cannot read a key of pull.signature_keys", path=str(path), error=str(error))
    return fingerprints
