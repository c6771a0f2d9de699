"""Image references, manifests, hosts.toml, and blocking access to registries and layouts."""
