"""Admission rules and plugins that allow or deny requests."""
