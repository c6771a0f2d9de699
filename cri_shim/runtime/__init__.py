"""OCI runtime backends, runtime handlers, and the daemon's client for the keeper."""
