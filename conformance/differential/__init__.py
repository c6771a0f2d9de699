"""Compares what a process can see in containers of cri-shim, containerd and CRI-O."""
