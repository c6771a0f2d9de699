"""Exporting images as an OCI archive. The daemon plans it, and a child process writes it."""
