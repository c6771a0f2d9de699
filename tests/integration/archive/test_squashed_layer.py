"""A squashed layer has the merged contents of the layers that it replaces."""

import os
import tarfile

from cri_shim import layout
from cri_shim.archive import tar
from cri_shim.archive.extract import LayerExtractor
from cri_shim.snapshots.fixup_layer import build_squashed_layer
from tests.integration.images.fakes import (
    build_archive,
    build_directory,
    build_entry,
    build_symlink,
)


def test_squashed_layer_keeps_visible_files_and_their_attributes(node, tmp_path):
    attributes = {"mode": 0o4750, "uid": 3, "xattrs": {"user.a": b"b"}}
    layers = {
        "top": build_archive(
            build_directory("merged", 0o711),
            build_entry("merged/.wh.deleted"),
            build_entry("merged/replaced", b"new"),
            build_entry("opaque/.wh..wh..opq"),
            build_symlink("symlink", "/missing"),
        ),
        "base": build_archive(
            *map(build_entry, ["merged/deleted", "merged/replaced", "opaque/hidden"]),
            build_entry("merged/file", b"data", **attributes),
            build_entry("link", entry_type=tarfile.LNKTYPE, linkname="merged/file", **attributes),
        ),
    }
    for name, data in layers.items():
        reader = tar.TarReader(iter([data]))
        with LayerExtractor(str(tmp_path / name)) as extractor:
            for entry in reader:
                extractor.extract_entry(entry, reader)
    build_squashed_layer([str(tmp_path / name) for name in layers], str(tmp_path / "output"))
    root = tmp_path / "output" / layout.LAYER_FILES_DIRECTORY
    paths = sorted(str(path.relative_to(root)) for path in root.rglob("*"))
    assert paths == ["link", "merged", "merged/file", "merged/replaced", "opaque", "symlink"]
    assert (root / "merged/replaced").read_text() == "new"
    assert (root / "merged").stat().st_mode & 0o7777 == 0o711
    assert (root / "link").samefile(root / "merged/file")
    stat_result = (root / "link").stat()
    assert (stat_result.st_mode & 0o7777, stat_result.st_uid) == (0o4750, 3)
    assert os.getxattr(root / "link", "user.a") == b"b"
