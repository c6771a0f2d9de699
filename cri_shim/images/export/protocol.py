"""The plan that the daemon sends to the archive writer, and the frames that it gets back."""

import struct
from typing import NamedTuple

from cri_shim.registry.manifests import Descriptor
from cri_shim.registry.platforms import Platform

FRAME_HEADER = struct.Struct("=qI")
"""The offset in the archive, or one of the negative values below, and the length of the data."""
RESULT_OFFSET = -1
"""The last frame. Its data is a JSON list of `ArchivedImage`."""
ERROR_OFFSET = -2
"""The last frame. Its data is an error message."""
CHUNK_BYTES = 1 << 20


class OriginalImage(NamedTuple):
    """An image whose blobs are kept, so that it is exported with its digests."""

    image_id: str
    names: list[str]
    target: Descriptor
    blob_paths: dict[str, str]
    """By digest."""


class RepackedImage(NamedTuple):
    """An image whose layers are rebuilt from their files."""

    image_id: str
    names: list[str]
    config_file: bytes
    platform: Platform
    layer_directories: list[str]
    """The lowest first."""


type PlannedImage = OriginalImage | RepackedImage


class ArchivedImage(NamedTuple):
    """An image as the archive has it."""

    id: str
    digest: str
    names: list[str]
    original_id: str
    digests_changed: bool
