"""Converts tar archives to zstd:chunked and eStargz, far faster than the real converters do."""

import base64
import gzip
import io
import json
import struct
import tarfile
from collections.abc import Callable
from compression import zstd
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from testing import images
from testing.images import compute_digest
from testing.registry import MANIFEST_MEDIA_TYPE, OCI_MEDIA_TYPE_PREFIX, Descriptor, Registry

ZSTD_CHUNKED = "zstd:chunked"
ESTARGZ = "estargz"
_ZSTD_ANNOTATION_PREFIX = "io.github.containers.zstd-chunked"
_XATTR_PREFIX = "SCHILY.xattr."
_TYPE_NAMES = {
    tarfile.REGTYPE: "reg",
    tarfile.LNKTYPE: "hardlink",
    tarfile.SYMTYPE: "symlink",
    tarfile.CHRTYPE: "char",
    tarfile.BLKTYPE: "block",
    tarfile.DIRTYPE: "dir",
    tarfile.FIFOTYPE: "fifo",
}
type TocEntries = list[dict[str, Any]]


class Layer(NamedTuple):
    """A blob, and what a manifest and a config say about it."""

    blob: bytes
    diff_id: str
    compression: str
    annotations: dict[str, str]


def compress_layer(archive: bytes, level: int = 1) -> Layer:
    """Return the tar `archive` as an ordinary gzip layer of `level`."""
    return Layer(gzip.compress(archive, level, mtime=0), compute_digest(archive), "gzip", {})


def convert_layer(
    archive: bytes,
    layer_format: str = ZSTD_CHUNKED,
    *,
    chunk_bytes: int = 80_000,
    min_stream_bytes: int = 0,
    level: int = 1,
    edit_toc: Callable[[TocEntries], object] = lambda entries: None,
) -> Layer:
    """Return the tar `archive` in `layer_format` at `level`, in chunks of up to `chunk_bytes`.

    eStargz chunks share a stream of at least `min_stream_bytes`. `edit_toc` may change the table
    of contents before it is stored.
    """
    is_zstd = layer_format == ZSTD_CHUNKED
    compressor = zstd.ZstdCompressor(level)
    blob = io.BytesIO()
    position = 0

    def end_stream(offset: int) -> None:
        nonlocal position
        data = archive[position:offset]
        position = offset
        if data:
            blob.write(
                compressor.compress(data, compressor.FLUSH_FRAME)
                if is_zstd
                else gzip.compress(data, level, mtime=0)
            )

    entries: TocEntries = []
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            entries.append(entry := _describe_member(member))
            for chunk_offset in range(0, member.size, chunk_bytes):
                if chunk_offset:
                    entries.append(entry := {"type": "chunk", "name": member.name})
                start = member.offset_data + chunk_offset
                size = min(chunk_bytes, member.size - chunk_offset)
                digest = compute_digest(archive[start : start + size])
                if is_zstd or start - position >= min_stream_bytes:
                    end_stream(start)
                entry |= {"offset": blob.tell(), "innerOffset": start - position}
                if size == member.size:
                    entry["digest"] = digest
                else:
                    entry |= {"chunkOffset": chunk_offset, "chunkSize": size, "chunkDigest": digest}
                if is_zstd:  # eStargz leaves the next header in the same stream.
                    end_stream(start + size)
        entries_end = tar.offset
    edit_toc(entries)
    toc = json.dumps({"version": 1, "entries": entries}).encode()
    if is_zstd:
        end_stream(len(archive))
        annotations = _append_zstd_toc(blob, toc)
        return Layer(blob.getvalue(), compute_digest(archive), "zstd", annotations)
    end_stream(entries_end)
    diff_id = compute_digest(archive[:entries_end] + _append_gzip_toc(blob, toc))
    annotations = {"containerd.io/snapshot/stargz/toc.digest": compute_digest(toc)}
    return Layer(blob.getvalue(), diff_id, "gzip", annotations)


def push_layers(registry: Registry, name: str, layers: list[Layer], **config: Any) -> Descriptor:
    """Push `layers` to `registry` as `name`, with the image configuration fields `config`.

    Return the manifest's descriptor.
    """
    repository = name.partition(":")[0]
    image = {
        "architecture": images.ARCHITECTURE,
        "os": "linux",
        "config": {"Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"], "Cmd": ["sh"]} | config,
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
    }
    body = {
        "config": registry.push_blob(
            repository, json.dumps(image).encode(), f"{OCI_MEDIA_TYPE_PREFIX}.config.v1+json"
        ),
        "layers": [
            registry.push_blob(
                repository, layer.blob, f"{OCI_MEDIA_TYPE_PREFIX}.layer.v1.tar+{layer.compression}"
            )
            | {"annotations": layer.annotations}
            for layer in layers
        ],
    }
    return registry.put_manifest(name, MANIFEST_MEDIA_TYPE, body)


def attach_prefetch_list(
    registry: Registry, repository: str, subject: Descriptor, prefetch_list: bytes
) -> None:
    """Attach `prefetch_list` to the manifest `subject` in `repository`, by the referrers tag."""
    artifact_type = "application/vnd.cri-shim.prefetch-list.v1+json"
    body = {
        "artifactType": artifact_type,
        "config": registry.push_blob(repository, b"{}", "application/vnd.oci.empty.v1+json"),
        "layers": [registry.push_blob(repository, prefetch_list, "application/json")],
        "subject": subject,
    }
    referrer = registry.put_manifest(f"{repository}:prefetch-list", MANIFEST_MEDIA_TYPE, body)
    tag = subject["digest"].replace(":", "-")
    registry.push_index(f"{repository}:{tag}", [referrer | {"artifactType": artifact_type}])


def _describe_member(member: tarfile.TarInfo) -> dict[str, Any]:
    seconds, fraction = divmod(Decimal(member.pax_headers.get("mtime", member.mtime)), 1)
    time = datetime.fromtimestamp(int(seconds), UTC)
    fields = {
        "type": _TYPE_NAMES[member.type],
        "name": member.name,
        "linkName": member.linkname,
        "mode": member.mode,
        "size": member.size,
        "uid": member.uid,
        "gid": member.gid,
        "modtime": f"{time:%Y-%m-%dT%H:%M:%S}.{int(fraction * 10**9):09}Z",
        "devMajor": member.devmajor,
        "devMinor": member.devminor,
        "xattrs": {
            key.removeprefix(_XATTR_PREFIX): base64.b64encode(
                value.encode(errors="surrogateescape")
            ).decode()
            for key, value in member.pax_headers.items()
            if key.startswith(_XATTR_PREFIX)
        },
    }
    return {key: value for key, value in fields.items() if value}


def _append_zstd_toc(blob: io.BytesIO, toc: bytes) -> dict[str, str]:
    compressed = zstd.compress(toc)
    position = blob.tell() + 8, len(compressed), len(toc), 1
    blob.writelines(
        struct.pack("<II", 0x184D2A50, len(frame)) + frame
        for frame in (compressed, struct.pack("<4Q24x8s", *position, b"GNUlInUx"))
    )
    return {
        f"{_ZSTD_ANNOTATION_PREFIX}.manifest-checksum": compute_digest(compressed),
        f"{_ZSTD_ANNOTATION_PREFIX}.manifest-position": ":".join(map(str, position)),
    }


def _append_gzip_toc(blob: io.BytesIO, toc: bytes) -> bytes:
    """Append `toc` as a tar entry, and then the footer. Return the end of the tar archive."""
    archive_end = images.build_layer({"stargz.index.json": images.File(toc, 0)})
    extra_field = b"SG\x16\0%016xSTARGZ" % blob.tell()
    blob.write(gzip.compress(archive_end, mtime=0))
    blob.write(
        b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x1a\0" + extra_field + b"\x01\0\0\xff\xff" + bytes(8)
    )
    return archive_end
