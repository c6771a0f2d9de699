"""containerd's Version service."""

from cri_shim import __version__
from cri_shim.api import containerd_version_pb2 as version_api

_API_VERSION = "v2.4.0"


class ContainerdVersionService:
    """Handlers for the RPCs of containerd_version.proto."""

    async def Version(self, request: version_api.VersionRequest) -> version_api.VersionResponse:
        """Return the version of containerd's API, with cri-shim's as its build metadata.

        Spegel exits unless this is a semantic version of at least 2.2.
        """
        return version_api.VersionResponse(version=f"{_API_VERSION}+cri-shim.{__version__}")
