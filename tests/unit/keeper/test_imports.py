"""The keeper and the reaper are resident on every node, so they load few modules."""

import subprocess
from pathlib import Path

import pytest

import cri_shim
from cri_shim.linux.interpreter import build_python_command
from cri_shim.runtime.keeper_launcher import list_keeper_sources

# Python modules of the standard library that may be loaded beyond those that `import os` loads.
ALLOWED_MODULES = {"reaper": set(), "server": {"struct", "ctypes", "types"}}


def list_loaded_sources(module):
    """Return the source file of each Python module that importing `module` loads, by name."""
    *interpreter, script = build_python_command(f"cri_shim.keeper.{module}")
    script = script.replace("import sys;", "import os, sys; before = set(sys.modules);")
    script = script.removesuffix("main()") + (
        "[print(name, getattr(module, '__file__', ''), sep='=')"
        " for name, module in list(sys.modules.items()) if name not in before]"
    )
    lines = subprocess.check_output([*interpreter, script], text=True).splitlines()
    paths = dict(line.split("=", 1) for line in lines)
    return {name: Path(path) for name, path in paths.items() if path.endswith(".py")}


@pytest.mark.parametrize("module", ALLOWED_MODULES)
def test_only_allowed_modules_are_loaded(module):
    packages = {name.partition(".")[0] for name in list_loaded_sources(module)}
    assert packages <= {"cri_shim", *ALLOWED_MODULES[module]}


@pytest.mark.parametrize("module", [*ALLOWED_MODULES, "bootstrap"])
def test_the_build_hash_covers_every_loaded_module(module):
    package_directory = Path(cri_shim.__file__).parent
    paths = {
        path
        for path in list_loaded_sources(module).values()
        if path.is_relative_to(package_directory) and path.name != "__init__.py"
    }
    assert paths
    assert paths <= set(list_keeper_sources())
