"""containerd's Namespaces service."""

from cri_shim.api import containerd_namespaces_pb2 as namespaces_api
from cri_shim.errors import NotFound
from cri_shim.server.containerd import NAMESPACE


class ContainerdNamespaceService:
    """Handlers for the RPCs of containerd_namespaces.proto."""

    async def Get(
        self, request: namespaces_api.GetNamespaceRequest
    ) -> namespaces_api.GetNamespaceResponse:
        """Return the namespace `request.name`. containerd's client reads defaults from it."""
        if request.name != NAMESPACE:
            raise NotFound(f"namespace {request.name[:100]!r} not found; expected {NAMESPACE!r}")
        return namespaces_api.GetNamespaceResponse(namespace={"name": NAMESPACE})

    async def List(
        self, request: namespaces_api.ListNamespacesRequest
    ) -> namespaces_api.ListNamespacesResponse:
        """Return the only namespace."""
        return namespaces_api.ListNamespacesResponse(namespaces=[{"name": NAMESPACE}])
