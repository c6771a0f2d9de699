"""The part of containerd's API that cAdvisor and node agents call."""

NAMESPACE = "k8s.io"
"""The only namespace that has containers, tasks, images and content."""
