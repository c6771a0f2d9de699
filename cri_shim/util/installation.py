"""Detecting that this process's installation was replaced, as by `pip install --upgrade`.

A module that is loaded late, or a new pull worker, would otherwise mix two releases.
"""

import os
import sys
from collections.abc import Callable
lazy from collections.abc import Sequence
lazy from types import ModuleType

import cri_shim
from cri_shim.errors import Unavailable


def _read_identity() -> tuple[int, int] | None:
    """Identify the package's `__init__.py`, which each installation rewrites."""
    try:
        status = os.stat(cri_shim.__file__)
    except FileNotFoundError, NotADirectoryError:
        return None
    return status.st_ino, status.st_mtime_ns


_loaded_identity = _read_identity()
replacement_observers: list[Callable[[], object]] = []
"""Each is called, in any thread, before `require_unchanged_installation` raises."""


def require_unchanged_installation() -> None:
    """Raise Unavailable if the package's files were replaced or deleted since they were loaded."""
    if _read_identity() != _loaded_identity:
        for observer in replacement_observers:
            observer()
        raise Unavailable(
            f"the files of cri-shim {cri_shim.__version__} in {cri_shim.__path__[0]} were replaced "
            "or deleted; the daemon restarts when a complete installation is there"
        )


class _ImportGuard:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if name.partition(".")[0] not in sys.stdlib_module_names:
            require_unchanged_installation()


def guard_imports() -> None:
    """Call `require_unchanged_installation` before each import outside the standard library."""
    sys.meta_path.insert(0, _ImportGuard())
