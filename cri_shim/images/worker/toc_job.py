"""Creates a lazy layer from its table of contents: the metadata image and the empty spans."""

import gc
import os
import re
import struct
from pathlib import Path

lazy from isal.isal_zlib import crc32

from cri_shim import layout
from cri_shim.archive import tar
from cri_shim.archive.compression import decompress_chunks
from cri_shim.archive.layer_metadata import LayerInfo
from cri_shim.archive.toc import MAX_TOC_BYTES, Toc, TocEntry, parse_toc
from cri_shim.images.worker_protocol import TocJob
from cri_shim.linux import syscalls
from cri_shim.linux.boot_id import read_boot_id
from cri_shim.linux.filesystem import closing_fd
from cri_shim.registry.client import RegistryClient
from cri_shim.registry.content import ContentSource, join_chunks, verify_chunks
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots import erofs, span_index
from cri_shim.snapshots.inode_tree import build_inode_tree

_ESTARGZ_TOC_NAME = "stargz.index.json"
_ESTARGZ_LANDMARK = b".prefetch.landmark"
_ESTARGZ_FOOTER_PATTERN = rb"([0-9a-f]{16})STARGZ.{13}\Z"
_ESTARGZ_TAIL_BYTES = 1 << 20  # holds most TOCs, which saves a request
_SKIPPABLE_FRAME_HEADER_BYTES = 8
_OUTPUT_BYTES = 1 << 20
_TAR_HEADER_BYTES = 512
_RESERVED_BYTES_PER_ENTRY = 128  # for the compressed tar headers that follow a span's data


def create_lazy_layer(client: ContentSource, job: TocJob) -> LayerInfo:
    """Run `job` with the blob from `client`. Raises `FetchError` if it cannot be a lazy layer."""
    assert isinstance(client, RegistryClient)
    gc.disable()  # Collections would find nothing, and add a third to the time.
    try:
        fetch_toc = _fetch_zstd_toc if job.toc.length else _fetch_gzip_toc
        return write_lazy_layer(*fetch_toc(client, job), job)
    finally:
        gc.enable()


def write_lazy_layer(toc: Toc, data_end: int, job: TocJob) -> LayerInfo:
    """Create `job.output_directory` for `toc`, whose data ends at the blob offset `data_end`."""
    directory = job.output_directory
    if not 0 < (total_bytes := sum(entry.size for entry in toc.entries)) <= job.max_layer_bytes:
        raise FetchError(
            "refused", f"its files have {total_bytes} bytes; expected 1 to {job.max_layer_bytes}"
        )
    spans, addresses, chunk_table = span_index.assign_addresses(toc, data_end)
    root, info = build_inode_tree(toc.entries, addresses, directory)
    try:
        image = erofs.build_image(root, spans.span_bytes, spans.span_lengths)
    except (ValueError, struct.error) as error:
        raise FetchError("refused", f"cannot write the EROFS image: {error}") from None
    Path(directory, layout.LAYER_METADATA_FILE).write_bytes(image)
    Path(directory, layout.LAYER_CHUNKS_FILE).write_bytes(chunk_table)
    span_index.write_entries(directory, toc.entries, addresses)
    paths = [entry.path for entry in toc.entries]
    landmark = addresses[paths.index(_ESTARGZ_LANDMARK)] if _ESTARGZ_LANDMARK in paths else 0
    span_index.SpanIndex(
        *spans,
        landmark_span_count=-(-landmark // spans.span_bytes),
        blob_digest=job.blob.digest,
        blob_size=job.blob.size,
        diff_id=job.diff_id,
        image=job.image,
        boot_id=read_boot_id(),
        metadata_checksum=crc32(image),
    ).save(directory)
    size = _create_spans(directory, spans, addresses)
    size += sum(entry.stat().st_blocks * 512 for entry in os.scandir(directory))
    return info._replace(size=size)


def _create_spans(directory: str, spans: span_index.SpanLayout, addresses: list[int]) -> int:
    """Create each span with a length of 0, and reserve its blocks. Return their total size."""
    sizes = [length + erofs.BLOCK_BYTES for length in spans.span_lengths]
    for address in addresses:
        sizes[min(address // spans.span_bytes, len(sizes) - 1)] += _RESERVED_BYTES_PER_ENTRY
    os.mkdir(f"{directory}/{layout.LAYER_SPANS_DIRECTORY}", 0o700)
    for index, size in enumerate(sizes):
        path = span_index.get_span_path(directory, index)
        with closing_fd(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
            syscalls.fallocate(fd, syscalls.FALLOC_FL_KEEP_SIZE, 0, size)
    return sum(map(erofs.align_up, sizes))


def _fetch_zstd_toc(client: RegistryClient, job: TocJob) -> tuple[Toc, int]:
    """zstd:chunked's digest covers the compressed TOC, which is in a skippable frame."""
    digest, offset, length = job.toc
    compressed = _read_range(client, job, offset, offset + length)
    data = _decompress_data(join_chunks(verify_chunks([compressed], digest), MAX_TOC_BYTES))
    data_end = offset - _SKIPPABLE_FRAME_HEADER_BYTES
    return parse_toc(data, data_end), data_end


def _fetch_gzip_toc(client: RegistryClient, job: TocJob) -> tuple[Toc, int]:
    """eStargz's digest covers the JSON, which is the last file of the tar archive."""
    tail_offset = max(job.blob.size - _ESTARGZ_TAIL_BYTES, 0)
    tail = _read_range(client, job, tail_offset, job.blob.size)
    if not (footer := re.search(_ESTARGZ_FOOTER_PATTERN, tail[-64:], re.DOTALL)):
        raise FetchError("refused", "the blob has no eStargz footer")
    if (offset := int(footer[1], 16)) < tail_offset:
        tail = _read_range(client, job, offset, tail_offset) + tail
    archive = _decompress_data(tail[max(offset - tail_offset, 0) :])
    header = next(iter(tar.TarReader(iter([archive]))), None)
    # No digest covers this header until the layer is complete, so it may grant no permission.
    is_plain = header and header.entry_type == tar.FILE and not header.xattrs
    if (
        not (header and is_plain)
        or header.path != _ESTARGZ_TOC_NAME.encode()
        or header.mode & ~0o644
    ):
        raise FetchError("refused", f"the eStargz footer does not point to {_ESTARGZ_TOC_NAME}")
    data = archive[_TAR_HEADER_BYTES : _TAR_HEADER_BYTES + header.size]
    data = join_chunks(verify_chunks([data], job.toc.digest), MAX_TOC_BYTES)
    toc_file = TocEntry(
        "reg",
        _ESTARGZ_TOC_NAME,
        mode=header.mode,
        uid=header.uid,
        gid=header.gid,
        size=header.size,
        digest=job.toc.digest,
        offset=offset,
        inner_offset=_TAR_HEADER_BYTES,
    )
    toc = parse_toc(data, job.blob.size, toc_file)
    toc.entries[-1].mtime_ns = header.mtime_ns
    return toc, job.blob.size


def _read_range(client: RegistryClient, job: TocJob, offset: int, end: int) -> bytes:
    if not 0 <= offset < end <= min(job.blob.size, offset + MAX_TOC_BYTES):
        raise FetchError(
            "refused",
            f"the table of contents is at bytes {offset} to {end}; expected at most "
            f"{MAX_TOC_BYTES} bytes within the blob's {job.blob.size}",
        )
    return join_chunks(client.stream_range(job.blob, offset, end), MAX_TOC_BYTES)


def _decompress_data(data: bytes) -> bytes:
    return join_chunks(decompress_chunks(iter([data]), _OUTPUT_BYTES), MAX_TOC_BYTES)
