"""Resource usage of pods and containers."""
