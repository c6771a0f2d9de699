"""A fast import of the registry client, for the pull worker's start."""

import importlib

from cri_shim.util.lazy_imports import LIBRARIES, enable_lazy_imports

# What every request executes, so that a worker loads it while it waits for its first job.
_REQUEST_MODULES = (
    "email.feedparser",
    "email.parser",
    "email.utils",
    "urllib3.poolmanager",
    "urllib3.response",
    "urllib3.util.request",
    "urllib3.util.response",
    "urllib3.util.retry",
    "urllib3.util.url",
    "cri_shim.registry.hostnames",
    "cri_shim.registry.stall_timeout",
    "cri_shim.registry.transport",
    "cri_shim.registry.connections",
    "cri_shim.registry.dialer",
    "cri_shim.registry.retry",
    "cri_shim.registry.session",
    "cri_shim.registry.client",
)


def preload_client() -> None:
    """Import the registry client with lazy imports, which skips a third of urllib3's modules."""
    enable_lazy_imports(*LIBRARIES, "cri_shim.registry", "hashlib", "json", "logging", "ssl")
    for name in _REQUEST_MODULES:
        importlib.import_module(name)
