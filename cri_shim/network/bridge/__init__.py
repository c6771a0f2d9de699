"""The built-in bridge."""
