"""gRPC handlers for the CRI, the admin API and containerd's API."""
