"""The jobs that the daemon sends to a pull worker, and their results.

Jobs are pickled. Results are JSON, because a worker handles untrusted data.
"""

from typing import NamedTuple

from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.registry.errors import FetchErrorCause
from cri_shim.registry.types import (
    Blob,
    EndpointEvent,
    EndpointState,
    RegistryLocation,
    SourceLocation,
)


class UnpackJob(NamedTuple):
    """Download, verify and extract `blob`."""

    location: SourceLocation
    blob: Blob
    diff_id: str
    """Empty if no config states one."""
    file_name: str
    """Set for a blob that is one plain file instead of an archive."""
    output_directory: str
    """Empty for a layer that is only to be verified."""
    buffer_size: int
    max_layer_bytes: int
    """The limit on the decompressed size."""
    blob_path: str = ""
    """An existing file that receives a copy of the blob, if set."""


class TocLocation(NamedTuple):
    """A layer's table of contents. eStargz has only `digest`, since its footer has the offset."""

    digest: str
    offset: int = 0
    length: int = 0


class TocJob(NamedTuple):
    """Create a lazy layer for `blob`, a layer of `image`, from its table of contents."""

    location: RegistryLocation
    blob: Blob
    toc: TocLocation
    diff_id: str
    image: str
    output_directory: str
    max_layer_bytes: int


class FixupJob(NamedTuple):
    """Build the fix-up layer for the first of `layer_directories`, which are topmost first."""

    layer_directories: list[str]
    output_directory: str


class SquashJob(NamedTuple):
    """Merge `layer_directories`, an image's lowest layers with the topmost first, into one."""

    layer_directories: list[str]
    output_directory: str


class VerifyJob(NamedTuple):
    """Find the key in `key_paths` that verifies `signature` over `payload`."""

    key_paths: list[str]
    payload: bytes
    signature: str


type Job = UnpackJob | TocJob | FixupJob | SquashJob | VerifyJob


class JobResult(NamedTuple):
    """One line of JSON: the final result if `is_done`, or else a heartbeat or an event."""

    is_done: bool = True
    received_bytes: int = 0
    layer_info: LayerInfo = LayerInfo()
    signing_key: str = ""
    """The PEM text of the key that made the signature, if any did."""
    endpoint_state: EndpointState | None = None
    endpoint_event: EndpointEvent | None = None
    error_cause: FetchErrorCause | None = None
    error_message: str = ""
    is_retryable: bool = False
    """Whether another endpoint may have an intact copy of the blob."""
    is_worker_unusable: bool = False
    """Whether the worker must be terminated, since threads of this job may still run."""
