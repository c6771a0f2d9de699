"""Building OCI runtime specs from CRI requests."""
