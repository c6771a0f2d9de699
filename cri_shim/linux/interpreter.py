"""Running a module of this package in an isolated Python interpreter."""

import os
import sys

import cri_shim


def build_python_command(module: str, *arguments: str) -> list[str]:
    """Return the argv that calls `main` of `module` with `arguments`, without site-packages."""
    package_parent = os.path.dirname(cri_shim.__path__[0])
    code = f"import sys; sys.path.append({package_parent!r}); from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", code, *arguments]
