"""The shared test harness: temporary nodes, a registry, runtimes, clients and clusters."""
