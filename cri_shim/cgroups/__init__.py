"""Cgroup paths, resource limits, updates and statistics, for cgroup v1 and v2."""
