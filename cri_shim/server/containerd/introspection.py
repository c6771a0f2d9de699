"""containerd's Introspection service."""

import os

from cri_shim.api import containerd_introspection_pb2 as introspection_api
from cri_shim.errors import NotFound
from cri_shim.images.manager import ImageManager


class ContainerdIntrospectionService:
    """Handlers for the RPCs of containerd_introspection.proto."""

    def __init__(self, images: ImageManager) -> None:
        self._images = images

    async def Server(
        self, request: introspection_api.ServerRequest
    ) -> introspection_api.ServerResponse:
        """Return the daemon's PID. Without this call, each command of ctr prints a warning."""
        return introspection_api.ServerResponse(pid=os.getpid())

    async def PluginInfo(
        self, request: introspection_api.PluginInfoRequest
    ) -> introspection_api.PluginInfoResponse:
        """Return the settings that Spegel reads from the plugin `request.type` and `request.id`."""
        config = self._images.puller.config
        match request.type, request.id:
            case "io.containerd.content.v1", "content":
                exports = {"root": str(self._images.image_store.blob_store.directory)}
            case "io.containerd.cri.v1", "images":
                exports = {
                    "RegistryConfigPath": str(config.hosts_dir),
                    "DiscardUnpackedLayers": str(not config.pull.keep_blobs).lower(),
                }
            case _:
                raise NotFound(
                    f"plugin {request.type[:100]}.{request.id[:100]} not found: this is cri-shim"
                )
        plugin = introspection_api.Plugin(type=request.type, id=request.id, exports=exports)
        return introspection_api.PluginInfoResponse(plugin=plugin)
