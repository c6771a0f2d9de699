"""System calls, mounts, namespaces and child processes."""
