"""A Kubernetes container runtime that drives runc or crun."""

__version__ = "0.2.0"
