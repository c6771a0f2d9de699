"""The daemon process: start-up, instance lock, reload, logging, metrics and tracing."""

FLAGS_VARIABLE = "CRI_SHIM_FLAGS"
"""The environment variable in which a command passes flags to a temporary daemon, as JSON."""
FATAL_ERROR_PREFIX = "cri-shim: "
"""Precedes the error message that a daemon writes to stderr before it exits with status 1."""
