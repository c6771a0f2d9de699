"""The OCI runtime for tests that run real CRIU."""

import os

import pytest

from testing import checkpoints


def require_criu_runtime():
    """Return $CRIU_RUNTIME or runc. Skip the test unless `criu check` passes."""
    if not checkpoints.is_criu_usable():
        pytest.skip("CRIU is missing, or does not work on this kernel")
    return os.environ.get("CRIU_RUNTIME", "runc")
