"""The content source interface, its OCI layout implementation, and chunk verification."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Protocol

from cri_shim.linux.filesystem import closing_fd, open_in_root
from cri_shim.registry.errors import FetchError
from cri_shim.registry.types import (
    Blob,
    EndpointObserver,
    EndpointState,
    LayoutLocation,
    SourceLocation,
)
lazy from cri_shim.registry.client import RegistryClient

_MAX_COALESCED_CHUNKS = 256


class ContentSource(Protocol):
    """Blocking access to the manifests and blobs of a registry or a layout directory.

    Methods raise FetchError. `limit` is the maximum size of a document in bytes.
    """

    @property
    def endpoint_state(self) -> EndpointState | None: ...

    def resolve_digest(self, name: str, limit: int) -> str:
        """Return the digest of the manifest with the tag or digest `name`, by HEAD if possible.

        Registries count GETs against a quota, so the body of a fallback GET is kept for the next
        `read_manifest`.
        """

    def read_manifest(self, path: str, limit: int) -> bytes:
        """Return the manifest at `path`, such as manifests/TAG, verified if that has a digest."""

    def iterate_referrers(self, digest: str, limit: int) -> Iterator[bytes]:
        """Yield each page of each endpoint's index of the manifests that refer to `digest`.

        Endpoints without the `referrers` capability come last. An endpoint's error, other than a
        404, is raised after the other endpoints' pages.
        """

    def read_blob(self, blob: Blob, limit: int) -> bytes:
        """Return the verified contents of a small `blob`."""

    def has_blob(self, blob: Blob) -> bool:
        """Return whether the source confirms that the caller may read `blob`."""

    def stream_blob(self, blob: Blob, chunk_size: int, spool_directory: str) -> Iterator[bytes]:
        """Yield `blob` unverified. Temporary files may be created in `spool_directory`, if set."""

    def has_fallback_endpoint(self, blob: Blob) -> bool:
        """Return whether another endpoint could serve `blob` if this copy were corrupt."""

    def report_corrupt_blob(self, blob: Blob, error_message: str) -> tuple[str, bool]:
        """Exclude the endpoint that served `blob`. Return all errors, and whether to retry."""

    def close(self) -> None:
        """Cancel the requests in progress. Thread-safe."""


class LayoutSource:
    """The ContentSource for the extracted image archive in `directory`."""

    endpoint_state = None

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def resolve_digest(self, name: str, limit: int) -> str:
        return name  # a layout's manifests are addressed only by digest

    def read_manifest(self, path: str, limit: int) -> bytes:
        return self.read_blob(Blob(path.removeprefix("manifests/"), -1), limit)

    def iterate_referrers(self, digest: str, limit: int) -> Iterator[bytes]:
        return iter(())

    def read_blob(self, blob: Blob, limit: int) -> bytes:
        chunks = self.stream_blob(blob, 1 << 16, "")
        return join_chunks(verify_chunks(chunks, blob.digest, blob.size), limit)

    def has_blob(self, blob: Blob) -> bool:
        return False  # an archive is untrusted, so its blobs are always read

    def stream_blob(self, blob: Blob, chunk_size: int, spool_directory: str) -> Iterator[bytes]:
        path = blob.path or "blobs/" + blob.digest.replace(":", "/")
        try:
            with closing_fd(os.open(self._directory, os.O_PATH)) as root_fd:
                path_fd = open_in_root(root_fd, path)
        except FileNotFoundError:
            raise FetchError("not_found", f"{path} is missing") from None
        with closing_fd(path_fd):
            # Opening a device node from an archive would read the host's device.
            if not stat.S_ISREG(os.fstat(path_fd).st_mode):
                raise FetchError("refused", f"{path} is not a regular file")
            with open(f"/proc/self/fd/{path_fd}", "rb", buffering=0) as file:
                yield from iter(lambda: file.read(chunk_size), b"")

    def has_fallback_endpoint(self, blob: Blob) -> bool:
        return False

    def report_corrupt_blob(self, blob: Blob, error_message: str) -> tuple[str, bool]:
        return error_message, False

    def close(self) -> None:
        pass


def open_source(
    location: SourceLocation,
    previous: ContentSource | None = None,
    observer: EndpointObserver | None = None,
) -> ContentSource:
    """Open `location`, reusing the connections of `previous` if it belongs to the same pull.

    `observer` is called before each attempt at a registry request, from the requesting thread.
    """
    if isinstance(location, LayoutLocation):
        return LayoutSource(location.directory)
    previous_client = previous if isinstance(previous, RegistryClient) else None
    return RegistryClient(location, previous_client, observer)


def verify_chunks(
    chunks: Iterable[bytes], digest: str, size: int = -1, digest_name: str = "digest"
) -> Iterator[bytes]:
    """Yield `chunks`, then raise FetchError unless they match `digest` and `size`, where given."""
    algorithm = digest.partition(":")[0]
    hasher = hashlib.new(algorithm) if digest else None
    byte_count = 0
    for chunk in chunks:
        byte_count += len(chunk)
        if 0 <= size < byte_count:
            raise FetchError("corrupt", f"wrong size: longer than the stated {size} bytes")
        if hasher:
            hasher.update(chunk)
        yield chunk
    if byte_count < size:
        raise FetchError("corrupt", f"wrong size: {byte_count} bytes instead of {size}")
    if hasher and (actual := f"{algorithm}:{hasher.hexdigest()}") != digest:
        raise FetchError("corrupt", f"{digest_name} mismatch: expected {digest}, got {actual}")


def limit_chunks(chunks: Iterable[bytes], limit: int) -> Iterator[bytes]:
    """Yield `chunks`, and raise FetchError once they exceed `limit` bytes."""
    byte_count = 0
    for chunk in chunks:
        if (byte_count := byte_count + len(chunk)) > limit:
            raise FetchError("refused", f"too large: the size limit is {limit} bytes")
        yield chunk


def join_chunks(chunks: Iterable[bytes], limit: int) -> bytes:
    """Concatenate `chunks`. Raise FetchError if they exceed `limit` bytes."""
    return b"".join(coalesce_chunks(limit_chunks(chunks, limit), limit))


def coalesce_chunks(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Join small `chunks`, such as TLS records, into chunks of at least `size` bytes."""
    pending: list[bytes] = []
    byte_count = 0
    for chunk in chunks:
        pending.append(chunk)
        byte_count += len(chunk)
        if byte_count >= size or len(pending) >= _MAX_COALESCED_CHUNKS:
            yield b"".join(pending)
            pending = []
            byte_count = 0
    if byte_count:
        yield b"".join(pending)
