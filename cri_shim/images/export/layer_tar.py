"""Converting an unpacked layer back into a tar archive."""

import os
import tarfile
from collections.abc import Iterator
from contextlib import closing

from cri_shim.archive import tar
from cri_shim.archive.directory_cursor import PathComponents, is_whiteout, join_path
from cri_shim.archive.extract import OPAQUE_MARKER, WHITEOUT_PREFIX
from cri_shim.archive.path_table import PathTable
from cri_shim.images.export.protocol import CHUNK_BYTES
from cri_shim.registry.content import verify_chunks
from cri_shim.snapshots.fixup_layer import build_tar_entry
from cri_shim.snapshots.merged_view import FileEntry, LowerLayer

END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def generate_layer_tar(layer_directory: str) -> Iterator[bytes]:
    """Yield the layer in `layer_directory` as a tar archive, whose bytes depend only on its files.

    Every directory has an entry, so applying such archives in order gives what overlayfs shows.
    """
    with closing(PathTable()) as opaque_directories, closing(PathTable()) as paths_by_inode:
        layer = LowerLayer.open(layer_directory, opaque_directories)
        yield from _generate_directory(layer, (), paths_by_inode)
    yield END_OF_ARCHIVE


def read_file_chunks(path: str | bytes) -> Iterator[bytes]:
    """Yield the contents of the file at `path`."""
    with open(path, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def get_padding(size: int) -> bytes:
    """Return the zeros that follow `size` bytes of data in a tar archive."""
    return bytes(-size % tarfile.BLOCKSIZE)


def _generate_directory(
    layer: LowerLayer, directory: PathComponents, paths_by_inode: PathTable
) -> Iterator[bytes]:
    if directory and layer.is_opaque(directory):
        yield _encode_header(tar.TarEntry(join_path((*directory, OPAQUE_MARKER)), tar.FILE))
    for name in sorted(os.listdir(layer.get_host_path(directory))):
        path = (*directory, name)
        host_path = layer.get_host_path(path)
        file = FileEntry(host_path, os.lstat(host_path))
        if is_whiteout(file.stat_result):
            marker_path = join_path((*directory, WHITEOUT_PREFIX + name))
            yield _encode_header(tar.TarEntry(marker_path, tar.FILE))
            continue
        entry = build_tar_entry(file, path)
        if not file.is_directory and file.stat_result.st_nlink > 1:
            _link_to_first_path(entry, b"%d" % file.stat_result.st_ino, paths_by_inode)
        yield _encode_header(entry)
        if file.is_directory:
            yield from _generate_directory(layer, path, paths_by_inode)
        elif entry.entry_type == tar.FILE and entry.size:
            yield from verify_chunks(read_file_chunks(host_path), "", entry.size)
            yield get_padding(entry.size)


def _link_to_first_path(entry: tar.TarEntry, inode: bytes, paths_by_inode: PathTable) -> None:
    """A link keeps its attributes, because extraction applies them to the inode again."""
    if first_path := paths_by_inode.get(inode):
        entry.entry_type = tar.HARD_LINK
        entry.link_target = first_path
    else:
        paths_by_inode.put(inode, entry.path)


def _encode_header(entry: tar.TarEntry) -> bytes:
    info = tarfile.TarInfo(_decode_bytes(entry.path))
    info.type = entry.entry_type
    info.mode = entry.mode
    info.uid = entry.uid
    info.gid = entry.gid
    info.size = entry.size if entry.entry_type == tar.FILE else 0
    info.linkname = _decode_bytes(entry.link_target)
    info.devmajor, info.devminor = entry.device
    info.mtime, nanoseconds = divmod(entry.mtime_ns, 10**9)
    info.pax_headers = {
        f"SCHILY.xattr.{_decode_bytes(name)}": _decode_bytes(value)
        for name, value in sorted(entry.xattrs)
    } | ({"mtime": f"{info.mtime}.{nanoseconds:09}"} if nanoseconds else {})
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _decode_bytes(data: bytes) -> str:
    """`tarfile` encodes the result as the same bytes, even if they are not UTF-8."""
    return data.decode(errors="surrogateescape")
