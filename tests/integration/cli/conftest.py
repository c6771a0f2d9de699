"""Fixtures that run `cri-shim` commands."""

import pytest

from tests.cli_runner import run_cli

__all__ = ["run_cli"]


@pytest.fixture
def as_nobody(node):
    """A command prefix for nobody, with a capability to read an interpreter in root's home."""
    ids = ["--reuid=65534", "--regid=65534", "--clear-groups"]
    return ["setpriv", *ids, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
