"""The `run_cli` fixture."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run_cli():
    """A function that runs the installed command and returns its output.

    `flags_from` is a daemon whose flags it gets, and `wrapper` is a command prefix.
    """

    def run_command(
        *arguments, flags_from=None, wrapper=(), expected_status=0, env=None, **options
    ):
        flags = [*flags_from.write_config()[2:], *flags_from.flags] if flags_from else []
        result = subprocess.run(
            [*wrapper, Path(sys.executable).with_name("cri-shim"), *arguments, *flags],
            capture_output=True,
            text=True,
            env=os.environ | (env or {}),
            **options,
        )
        assert result.returncode == expected_status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result.stdout + result.stderr

    return run_command
