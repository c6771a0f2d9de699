"""Pod networks created by standard CNI plugins."""
