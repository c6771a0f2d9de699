"""The child process that writes an OCI archive. Its stdin is the plan, and its stdout is frames."""

import hashlib
import json
import os
import pickle
import sys
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO

from msgspec.structs import replace

from cri_shim.images import oci_documents
from cri_shim.images.export import layer_tar, protocol
from cri_shim.images.export.protocol import (
    ArchivedImage,
    OriginalImage,
    PlannedImage,
    RepackedImage,
)
from cri_shim.registry import manifests
from cri_shim.registry.content import coalesce_chunks, verify_chunks
from cri_shim.registry.errors import FetchError
from cri_shim.registry.manifests import Descriptor, compute_digest
from cri_shim.registry.reference import get_repository

_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


def write_planned_archive() -> None:
    """Read the pickled list of `PlannedImage` from stdin, and write the frames to stdout."""
    plan: list[PlannedImage] = pickle.load(sys.stdin.buffer)
    writer = ArchiveWriter(sys.stdout.buffer)
    with suppress(BrokenPipeError):  # The export was cancelled, or the daemon has exited.
        try:
            images = writer.write_archive(plan)
        except (FetchError, OSError, ValueError) as error:
            writer.send_frame(protocol.ERROR_OFFSET, str(error).encode(errors="replace"))
        else:
            writer.send_frame(protocol.RESULT_OFFSET, json.dumps(images).encode())


class ArchiveWriter:
    """Sends an OCI archive to `output` as frames. Each blob is written once."""

    def __init__(self, output: BinaryIO) -> None:
        self._output = output
        self._offset = 0
        self._written_digests: set[str] = set()
        self._layers_by_directory: dict[str, Descriptor] = {}
        self._index_entries: list[Descriptor] = []

    def write_archive(self, plan: list[PlannedImage]) -> list[ArchivedImage]:
        """Write the images of `plan`, and return their ids, digests and names in the archive."""
        self._write_document("oci-layout", b'{"imageLayoutVersion":"1.0.0"}')
        images = [
            self._copy_image(image)
            if isinstance(image, OriginalImage)
            else self._repack_image(image)
            for image in plan
        ]
        index = {
            "schemaVersion": 2,
            "mediaType": manifests.INDEX_MEDIA_TYPE,
            "manifests": list(map(oci_documents.convert_descriptor, self._index_entries)),
        }
        self._write_document("index.json", oci_documents.encode_json(index))
        self._append_chunks([layer_tar.END_OF_ARCHIVE])
        return images

    def send_frame(self, offset: int, data: bytes) -> None:
        """Send `data`, which belongs at `offset`."""
        self._output.write(protocol.FRAME_HEADER.pack(offset, len(data)))
        self._output.write(data)
        self._output.flush()

    def _copy_image(self, image: OriginalImage) -> ArchivedImage:
        for digest, path in image.blob_paths.items():
            size = os.path.getsize(path)
            chunks = verify_chunks(layer_tar.read_file_chunks(path), digest, size)
            try:
                self._write_blob(digest, size, chunks)
            except FetchError as error:
                raise FetchError(error.cause, f"the kept blob {path} is damaged: {error}") from None
        names = self._add_index_entries(image.target, image.names)
        return ArchivedImage(image.image_id, image.target.digest, names, image.image_id, False)

    def _repack_image(self, image: RepackedImage) -> ArchivedImage:
        layers = list(map(self._repack_layer, image.layer_directories))
        diff_ids = [layer.digest for layer in layers]
        config_file = oci_documents.replace_diff_ids(image.config_file, diff_ids, image.platform)
        image_id = compute_digest(config_file)
        manifest = oci_documents.encode_manifest(config_file, layers)
        self._write_blob(image_id, len(config_file), [config_file])
        self._write_blob(manifest.digest, len(manifest.data), [manifest.data])
        target = Descriptor(manifest.digest, len(manifest.data), manifest.media_type)
        names = self._add_index_entries(target, image.names)
        return ArchivedImage(image_id, manifest.digest, names, image.image_id, True)

    def _repack_layer(self, layer_directory: str) -> Descriptor:
        """The header has the digest and the size, so it is written after the contents."""
        if layer := self._layers_by_directory.get(layer_directory):
            return layer
        header_offset = self._offset
        self._offset += tarfile.BLOCKSIZE
        hasher = hashlib.sha256()
        chunks = layer_tar.generate_layer_tar(layer_directory)
        for chunk in coalesce_chunks(chunks, protocol.CHUNK_BYTES):
            hasher.update(chunk)
            self._append_chunks([chunk])
        size = self._offset - header_offset - tarfile.BLOCKSIZE
        layer = Descriptor(f"sha256:{hasher.hexdigest()}", size, manifests.LAYER_MEDIA_TYPE)
        self.send_frame(header_offset, _encode_header(_get_blob_path(layer.digest), size))
        self._written_digests.add(layer.digest)
        self._layers_by_directory[layer_directory] = layer
        return layer

    def _add_index_entries(self, target: Descriptor, names: list[str]) -> list[str]:
        """Return the names that an import of the new entries gives.

        A tag implies its repo@digest. skopeo needs an image's name if there are several entries.
        """
        tags = [name for name in names if "@" not in name]
        digest_names = dict.fromkeys(f"{get_repository(name)}@{target.digest}" for name in names)
        tagged_repositories = set(map(get_repository, tags))
        untagged = [
            name for name in digest_names if get_repository(name) not in tagged_repositories
        ]
        self._index_entries += [
            replace(target, annotations=dict.fromkeys(_NAME_ANNOTATIONS, name))
            for name in tags + untagged
        ] or [target]
        return [*tags, *digest_names]

    def _write_blob(self, digest: str, size: int, chunks: Iterable[bytes]) -> None:
        if digest not in self._written_digests:
            self._written_digests.add(digest)
            self._write_file(_get_blob_path(digest), size, chunks)

    def _write_document(self, path: str, data: bytes) -> None:
        self._write_file(path, len(data), [data])

    def _write_file(self, path: str, size: int, chunks: Iterable[bytes]) -> None:
        self._append_chunks([_encode_header(path, size)])
        self._append_chunks(chunks)
        self._append_chunks([layer_tar.get_padding(size)])

    def _append_chunks(self, chunks: Iterable[bytes]) -> None:
        for chunk in filter(None, chunks):
            self.send_frame(self._offset, chunk)
            self._offset += len(chunk)


def _get_blob_path(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def _encode_header(path: str, size: int) -> bytes:
    """In GNU's format, one block holds any `size` and a SHA-256 blob's `path`."""
    info = tarfile.TarInfo(path)
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)
