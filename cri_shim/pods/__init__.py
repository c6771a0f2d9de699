"""The lifecycle of pods and their containers."""
