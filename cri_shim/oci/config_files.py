"""Loading the files that an administrator writes: seccomp profiles, CDI specs and hooks."""

import codecs
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog

from cri_shim.linux.filesystem import closing_fd, read_regular_file

MAX_FILE_BYTES = 4 << 20

log = structlog.get_logger()


class InvalidConfigFile(Exception):
    """A file cannot be read or decoded. The message names the file and the cause."""


def load_config_file[T](path: Path, decode: Callable[[bytes], T]) -> T:
    """Return `decode` applied to the file at `path`, or raise `InvalidConfigFile`. Blocking."""
    try:
        with closing_fd(os.open(path, os.O_PATH)) as path_fd:
            data = read_regular_file(path_fd, MAX_FILE_BYTES)
        return decode(data.removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise InvalidConfigFile(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        cause = " ".join(str(error).split())  # a YAML error spans several lines
        raise InvalidConfigFile(f"{path}: {cause}") from error


class ConfigDirectoryCache[T]:
    """The files with one of `suffixes` in `directories`, passed to `decode` when they change."""

    def __init__(
        self, directories: Sequence[Path], decode: Callable[[bytes], T], *suffixes: str
    ) -> None:
        self._directories = directories
        self._decode = decode
        self._suffixes = suffixes
        self._cache: dict[tuple[Path, int, int, int], T | InvalidConfigFile] = {}

    def load_files(self) -> dict[Path, T | InvalidConfigFile]:
        """Return each file's content or error, ordered by directory and then by name. Blocking."""
        cached = self._cache
        current = {}
        for path in self._list_paths():
            with suppress(FileNotFoundError):
                status = path.stat() if path.exists() else path.lstat()
                version = (path, status.st_ino, status.st_size, status.st_ctime_ns)
                current[version] = cached[version] if version in cached else self._load_file(path)
        self._cache = current
        return {version[0]: document for version, document in current.items()}

    def _list_paths(self) -> list[Path]:
        paths: list[Path] = []
        for directory in self._directories:
            with suppress(FileNotFoundError, NotADirectoryError):
                names = sorted(os.listdir(directory))
                paths += [directory / name for name in names if name.endswith(self._suffixes)]
        return paths

    def _load_file(self, path: Path) -> T | InvalidConfigFile:
        try:
            return load_config_file(path, self._decode)
        except InvalidConfigFile as error:
            log.error("configuration file ignored", error=str(error))
            # Cache a copy without the traceback, which references the file's text.
            return InvalidConfigFile(str(error))
