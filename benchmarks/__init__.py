"""Times any CRI runtime, and compares cri-shim with its peers."""
