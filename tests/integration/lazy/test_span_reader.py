"""Reading spans from a blob that is damaged, or that its table of contents describes wrongly."""

import random

import pytest

from cri_shim.images.worker.span_reader import read_spans
from cri_shim.images.worker.span_verifier import TocVerifier
from cri_shim.registry.errors import FetchError
from cri_shim.snapshots.span_index import MIN_SPAN_BYTES, ChunkTable, SpanIndex
from testing import chunked_layers, images
from tests.integration.lazy.test_same_files import MAX_LAYER_BYTES, BlobClient, create_empty_layer

pytestmark = pytest.mark.usefixtures("node")

FILES = {name: random.Random(name).randbytes(MIN_SPAN_BYTES - 5000) for name in "abc"}
LAYER_FORMATS = [chunked_layers.ZSTD_CHUNKED, chunked_layers.ESTARGZ]


def create_layer(tmp_path, layer_format, **options):
    """Return the blob, directory and index of a layer with one span for each of FILES."""
    layer = chunked_layers.convert_layer(images.build_layer(FILES), layer_format, **options)
    directory = str(tmp_path / "layer")
    create_empty_layer(layer, directory)
    return layer.blob, directory, SpanIndex.load(directory)


def damage_byte(blob, offset):
    return blob[:offset] + bytes([blob[offset] ^ 1]) + blob[offset + 1 :]


@pytest.mark.parametrize("layer_format", LAYER_FORMATS)
def test_span_does_not_depend_on_the_first_chunk_of_the_next(tmp_path, layer_format):
    blob, directory, index = create_layer(tmp_path, layer_format)
    blob = damage_byte(blob, index.span_offsets[1] + 1000)
    table = ChunkTable(directory, index)
    data = [blob[index.span_offsets[0] :]]
    spans = read_spans(directory, index, table, range(len(table)), data)
    assert next(spans).encode_file().startswith(FILES["a"])
    with pytest.raises(FetchError, match=r"the table of contents has sha256|invalid gzip data"):
        next(spans)


@pytest.mark.parametrize("layer_format", LAYER_FORMATS)
def test_only_an_intact_blob_proves_a_wrong_offset(tmp_path, layer_format):
    def move_chunk(entries):
        entries[3]["offset"] += 7

    blob, directory, index = create_layer(tmp_path, layer_format, edit_toc=move_chunk)
    assert TocVerifier(directory, index, BlobClient(blob), MAX_LAYER_BYTES).find_chunk_mismatch()
    client = BlobClient(damage_byte(blob, len(blob) - 1))
    with pytest.raises(FetchError):
        TocVerifier(directory, index, client, MAX_LAYER_BYTES).find_chunk_mismatch()


@pytest.mark.parametrize("layer_format", LAYER_FORMATS)
def test_correct_offsets_are_no_mismatch(tmp_path, layer_format):
    blob, directory, index = create_layer(tmp_path, layer_format)
    verifier = TocVerifier(directory, index, BlobClient(blob), MAX_LAYER_BYTES)
    assert verifier.find_chunk_mismatch() == ""
