"""Lazy imports inside whole packages, of which each process uses only a part.

Python makes a module's top-level imports lazy if its `__lazy_modules__` contains them. Unlike
`sys.set_lazy_imports`, that affects no other module and no other thread.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
lazy from collections.abc import Sequence
lazy from types import ModuleType

LIBRARIES = (
    *("click", "cryptography", "email", "google.protobuf", "grpc", "grpc_status._async", "http"),
    *("pyroute2", "rich", "urllib3"),
)
"""None depends on the side effects of an import whose name it never uses."""

# Not their submodules, since logging must work when no descriptor is left for an import.
_LAZY_MODULES = ("msgspec", "structlog")


class _AllModules:
    def __contains__(self, name: str) -> bool:
        return True


class _LazyImportLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        module.__dict__["__lazy_modules__"] = _AllModules()
        super().exec_module(module)


class _Finder:
    def __init__(self) -> None:
        self.prefixes: tuple[str, ...] = ()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_lazy = name in _LAZY_MODULES or f"{name}.".startswith(self.prefixes)
        # Generated protobuf code imports its dependencies for their side effects.
        if not is_lazy or name.endswith("_pb2"):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LazyImportLoader(name, spec.loader.path)
        return spec


_finder = _Finder()


def enable_lazy_imports(*packages: str) -> None:
    """Make the top-level imports lazy in each module of `packages` that is not loaded yet."""
    _finder.prefixes += tuple(f"{package}." for package in packages)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)
