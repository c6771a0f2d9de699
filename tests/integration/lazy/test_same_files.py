"""A lazy layer shows what the extractor creates from the same archive."""

import io
import json
import os
import random
import stat
import struct
import subprocess
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from cri_shim.archive import tar
from cri_shim.archive.compression import decompress_chunks
from cri_shim.archive.extract import LayerExtractor
from cri_shim.images.lazy_pull import find_toc
from cri_shim.images.worker.span_reader import read_spans
from cri_shim.images.worker.span_verifier import TocVerifier
from cri_shim.images.worker.toc_job import create_lazy_layer
from cri_shim.images.worker_protocol import TocJob
from cri_shim.linux import mounts
from cri_shim.linux.filesystem import remove_tree
from cri_shim.registry.client import RegistryClient
from cri_shim.registry.errors import FetchError
from cri_shim.registry.manifests import Descriptor
from cri_shim.registry.types import Blob
from cri_shim.snapshots import erofs_mount, layer_format, span_index
from testing import chunked_layers, images, node

pytestmark = pytest.mark.usefixtures("lazy_kernel", "worker_umask")

MAX_MTIME_NS = 1_700_000_001 * 10**9
MAX_LAYER_BYTES = 1 << 30
ACL = struct.pack("<I" + "HHi" * 5, 2, 1, 7, -1, 2, 5, 9, 4, 5, -1, 0x10, 5, -1, 0x20, 0, -1)
XATTRS = [
    {"user.a": b"1", "user.long": b"x" * 1001},
    {"trusted.overlay.opaque": b"y", "user.overlay.redirect": b"/", "com.apple.x": b"1"},
    {"security.capability": struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)},
    {"system.posix_acl_access": ACL},
    {"system.posix_acl_default": ACL},
]
FILE_SIZES = [0, 1, 100, 4096, 5000]


class BlobClient(RegistryClient):
    """Serves `data`, with no registry."""

    def __init__(self, data):
        self.data = data

    def stream_range(self, blob, offset, end):
        return iter([self.data[offset:end]])

    def stream_blob(self, blob, chunk_size, spool_directory):
        return iter([self.data])


@pytest.fixture
def worker_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def generate_archive(generator, *, is_orderly):
    """Return random entries. Unless `is_orderly`, they replace and alias each other."""
    archive = io.BytesIO()
    directories = [""]
    paths = ["data"]
    with tarfile.open(fileobj=archive, mode="w") as writer:
        add_member(writer, tarfile.TarInfo("data"), b"data")
        for index in range(generator.randint(1, 30 if is_orderly else 10)):
            name = f"n{index}" if is_orderly else generator.choice("abc")
            parent = generator.choice(directories) + generator.choice([""] * 5 + ["implicit/"])
            member = generate_member(generator, parent, name, paths)
            size = generator.choice(FILE_SIZES) if member.isreg() else 0
            add_member(writer, member, generator.randbytes(size))
            if member.isdir() or (member.issym() and not is_orderly):
                directories.append(f"{member.name}/")
            if not member.isdir():
                paths.append(member.name)
    return archive.getvalue()


def generate_member(generator, parent, name, paths):
    member = tarfile.TarInfo(generator.choice(["", "", "./", "/"]) + parent + name)
    member.mode = generator.choice([0o644, 0o755, 0o2775, 0o4711, 0o1777, 0])
    member.uid = generator.choice([0, 0, 1000, 2**32 - 1])
    member.gid = generator.choice([0, 0, 70_000])
    member.pax_headers["mtime"] = generator.choice(["0", "86399", "1700000000.123456789"])
    member.type = generator.choice([b"0"] * 5 + [b"5"] * 4 + [b"1", b"2", b"2", b"3", b"4", b"6"])
    if member.islnk():
        member.linkname = generator.choice([*paths, "lower/file"])
    elif member.issym():
        member.linkname = generator.choice(["a", "../b", "/c", ".", "x/" * 2000])
    elif member.isdev() and not member.isfifo():
        member.devmajor, member.devminor = generator.choice([(0, 0), (1, 3), (300, 70_000)])
    elif member.isreg() and generator.random() < 0.3:
        hidden_name = generator.choice([".wh..opq", "a", "n1", "n2", "implicit"])
        member.name = f"{parent}.wh.{hidden_name}"
    if generator.random() < 0.1:
        for key, value in generator.choice(XATTRS).items():
            member.pax_headers[f"SCHILY.xattr.{key}"] = value.decode(errors="surrogateescape")
    return member


def add_member(writer, member, data):
    member.size = len(data)
    writer.addfile(member, io.BytesIO(data))


def extract_layer(layer, directory):
    reader = tar.TarReader(decompress_chunks(iter([layer.blob]), 1 << 20))
    with LayerExtractor(str(directory)) as extractor:
        for entry in reader:
            extractor.extract_entry(entry, reader)
        info = extractor.finish_layer()
    layer_format._set_overlay_xattrs(directory)
    return info


def create_empty_layer(layer, directory):
    """Create the lazy form of `layer` in `directory`, with no span filled."""
    blob = Blob(images.compute_digest(layer.blob), len(layer.blob))
    toc = find_toc(Descriptor(annotations=layer.annotations))
    job = TocJob(None, blob, toc, layer.diff_id, "", directory, MAX_LAYER_BYTES)
    return create_lazy_layer(BlobClient(layer.blob), job)


def create_filled_layer(layer, directory):
    """Create the lazy form of `layer` in `directory`. Each span is fetched alone."""
    client = BlobClient(layer.blob)
    path = str(directory)
    info = create_empty_layer(layer, path)
    index = span_index.SpanIndex.load(path)
    table = span_index.ChunkTable(path, index)
    for number in reversed(range(len(index.span_lengths))):
        chunks = table.find_chunks(range(number, number + 1))
        data = client.stream_range(None, *map(table.get_offset, (chunks.start, chunks.stop)))
        for span in read_spans(path, index, table, chunks, data):
            if span.index == number:
                Path(span_index.get_span_path(path, number)).write_bytes(span.encode_file())
    client.stream_blob = None  # The spans must suffice.
    return info, TocVerifier(path, index, client, MAX_LAYER_BYTES).verify_spans()


def describe_tree(root):
    """Return the attributes, content and first hard link of each file below `root`."""
    description = {}
    first_paths = {}
    for path in sorted(root.rglob("*", recurse_symlinks=False)):
        status = path.lstat()
        names = os.listxattr(path, follow_symlinks=False)
        description[str(path.relative_to(root))] = (
            (status.st_mode, status.st_uid, status.st_gid),
            min(status.st_mtime_ns, MAX_MTIME_NS),  # A whiteout has its time of creation.
            (status.st_rdev, status.st_nlink),
            first_paths.setdefault(status.st_ino, path.relative_to(root)),
            {name: os.getxattr(path, name, follow_symlinks=False) for name in names},
            stat.S_ISREG(status.st_mode) and images.compute_digest(path.read_bytes()),
            path.is_symlink() and os.readlink(path),
        )
    return description


def assert_same_files(layer, directory):
    """Compare both forms of `layer` in `directory`. Return False if both reject it."""
    extracted = directory / "extracted"
    lazy = directory / "lazy"
    with ExitStack() as stack:
        for path in (extracted, lazy):
            stack.callback(remove_tree, path)
        try:
            expected_info = extract_layer(layer, extracted)
        except FetchError, OSError:
            with pytest.raises((FetchError, OSError)):
                create_filled_layer(layer, lazy)
            return False
        info, verdict = create_filled_layer(layer, lazy)
        assert verdict == ("equal", "")
        assert (info.inode_count, info.needs_fixup) == expected_info[1:3]
        erofs_mount.mount_layer(lazy)
        stack.callback(mounts.unmount, lazy / "fs")
        assert describe_tree(lazy / "fs") == describe_tree(extracted / "fs")
        for name in ("opaque", "links"):
            assert read_list(lazy / name) == read_list(extracted / name)
    return True


def read_list(path):
    return path.exists() and path.read_bytes()


def compare_generated_layers(directory, seeds):
    accepted_count = 0
    for seed in seeds:
        generator = random.Random(seed)
        archive = generate_archive(generator, is_orderly=seed % 3 > 0)
        layer_format = generator.choice([chunked_layers.ZSTD_CHUNKED, chunked_layers.ESTARGZ])
        layer = chunked_layers.convert_layer(
            archive, layer_format, chunk_bytes=3000, min_stream_bytes=seed % 2 * 8000
        )
        try:
            accepted_count += assert_same_files(layer, directory)
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
    assert accepted_count > len(seeds) / 2


def test_generated_layers_are_equal(tmp_path):
    compare_generated_layers(tmp_path, range(20))


@pytest.mark.slow
def test_many_generated_layers_are_equal(tmp_path):
    compare_generated_layers(tmp_path, range(20, 1500))


def build_large_archive():
    """Return files on both sides of each size limit, and directories of several blocks."""
    generator = random.Random(0)
    sizes = [(1 << 20) - 1, 1 << 20, 3, (1 << 20) + 1, 700_000, 700_000, 6 << 20]
    files = {f"large/{index}": generator.randbytes(size) for index, size in enumerate(sizes)}
    files |= {f"many/{'+' * (index % 200)}{index}": str(index) for index in range(600)}
    return images.build_layer(files | {"zeros": bytes(3 << 20), "é": "", "!": None})


@pytest.mark.parametrize(
    ("layer_format", "chunk_bytes"),
    [(chunked_layers.ZSTD_CHUNKED, 80_001), (chunked_layers.ESTARGZ, 5 << 20)],
)
def test_large_files_and_directories_are_equal(tmp_path, layer_format, chunk_bytes):
    layer = chunked_layers.convert_layer(
        build_large_archive(), layer_format, chunk_bytes=chunk_bytes, min_stream_bytes=1_500_000
    )
    assert assert_same_files(layer, tmp_path)


@pytest.mark.needs("fsck.erofs")
def test_fsck_accepts_the_image(tmp_path):
    archives = [generate_archive(random.Random(seed), is_orderly=True) for seed in (1, 2, 4)]
    for number, archive in enumerate([build_large_archive(), *archives]):
        directory = tmp_path / str(number)
        create_filled_layer(chunked_layers.convert_layer(archive), directory)
        span_count = len(os.listdir(directory / "spans"))
        devices = [f"--device={directory}/spans/{index}" for index in range(span_count)]
        command = ["fsck.erofs", "--extract", *devices, directory / "metadata.erofs"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.needs("skopeo-chunked")
def test_layer_from_skopeo_is_equal(tmp_path, registry):
    generator = random.Random(0)
    files = {"random": generator.randbytes(1_500_000), "holes": b"a" + bytes(2 << 20) + b"b"}
    archives = [images.build_layer(files), generate_archive(generator, is_orderly=True)]
    source = registry.push_image("skopeo/source", archives)
    node.run_command(
        *("skopeo-chunked", "--insecure-policy", "copy", "--src-tls-verify=false"),
        *("--dest-compress-format", "zstd:chunked", "--dest-force-compress-format"),
        *(f"docker://{source}", f"oci:{tmp_path}/image"),
    )

    def read_blob(descriptor):
        return (tmp_path / "image/blobs" / descriptor["digest"].replace(":", "/")).read_bytes()

    (manifest,) = json.loads((tmp_path / "image/index.json").read_bytes())["manifests"]
    descriptors = json.loads(read_blob(manifest))["layers"]
    for archive, descriptor in zip(archives, descriptors, strict=True):
        diff_id = images.compute_digest(archive)
        layer = chunked_layers.Layer(read_blob(descriptor), diff_id, "", descriptor["annotations"])
        assert assert_same_files(layer, tmp_path)
