"""Concurrency, tracing and JSON utilities that depend on no other subsystem."""
