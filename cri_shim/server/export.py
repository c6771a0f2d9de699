"""The Export gRPC service, which the `export` command calls."""

from collections.abc import AsyncIterator

from cri_shim.api import export_pb2 as export_api
from cri_shim.images.export.exporter import ArchiveChunk, export_images
from cri_shim.images.manager import ImageManager
from cri_shim.server.producer import stream_from_task


class ExportService:
    """Handlers for the RPCs of export.proto."""

    def __init__(self, images: ImageManager) -> None:
        self._images = images

    async def ExportImages(
        self, request: export_api.ExportImagesRequest
    ) -> AsyncIterator[export_api.ExportImagesResponse]:
        """Yield the chunks of an archive of `request.images`, and then their descriptions."""
        items = export_images(self._images, request.images, request.handler)
        async for item in stream_from_task(items):
            if isinstance(item, ArchiveChunk):
                yield export_api.ExportImagesResponse(**item._asdict())
            else:
                yield export_api.ExportImagesResponse(images=[image._asdict() for image in item])
