"""Seccomp profiles from registries: pulling and storing them. `oci.seccomp` applies them."""
