"""The Admin gRPC service, which the `pulls`, `prefetch-list` and `import` commands call."""

from pathlib import Path

from cri_shim.api import admin_pb2 as admin
from cri_shim.errors import InvalidRequest
from cri_shim.images.manager import ImageManager
lazy from cri_shim.images.importer import import_archive


class AdminService:
    """Handlers for the RPCs of admin.proto."""

    def __init__(self, images: ImageManager) -> None:
        self._images = images

    async def ListPulls(self, request: admin.ListPullsRequest) -> admin.ListPullsResponse:
        """Return the progress of each running or queued pull."""
        return admin.ListPullsResponse(
            pulls=[
                admin.Pull(
                    image=pull.image,
                    handler=pull.handler,
                    pod=pull.pod,
                    stage=pull.stage,
                    bytes=pull.received_bytes,
                    total_bytes=pull.total_bytes,
                    bytes_per_second=round(pull.bytes_per_second),
                    layers_done=pull.completed_layer_count,
                    layers=len(pull.transfers),
                    seconds=round(pull.elapsed_seconds, 1),
                    endpoint=pull.endpoint,
                    fallbacks=pull.fallbacks,
                    retries=pull.retry_count,
                    last_error=pull.last_error,
                    not_lazy_reasons=pull.not_lazy_reasons,
                )
                for pull in self._images.list_pulls()
            ]
        )

    async def GetPrefetchList(
        self, request: admin.GetPrefetchListRequest
    ) -> admin.GetPrefetchListResponse:
        """Return what has been read from the lazy image `request.image`."""
        prefetch_list = await self._images.record_prefetch_list(request.image)
        return admin.GetPrefetchListResponse(json=prefetch_list)

    async def ImportImages(self, request: admin.ImportImagesRequest) -> admin.ImportImagesResponse:
        """Import the images of the archive or OCI layout at `request.path`."""
        if not request.path.startswith("/") or "\0" in request.path:
            raise InvalidRequest(f"path {request.path!r} is not an absolute path")
        imported = await import_archive(
            self._images.puller,
            Path(request.path),
            name=request.name,
            handler=request.handler,
            is_pinned=request.pinned,
        )
        images = [admin.ImportedImage(id=image.id, names=image.names) for image in imported]
        return admin.ImportImagesResponse(images=images)
