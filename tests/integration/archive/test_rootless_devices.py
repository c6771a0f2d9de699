"""Device entries on a rootless node, which cannot create devices."""

import os
import tarfile

from cri_shim import layout
from cri_shim.archive import extract, tar
from cri_shim.linux import mounts
from tests.integration.images.fakes import build_archive, build_entry, build_hard_link


def test_omitted_device_hides_the_file_that_it_replaces(node, tmp_path, monkeypatch):
    monkeypatch.setattr(extract, "is_in_user_namespace", lambda: True)
    device = {"entry_type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3}
    layers = {
        "top": build_archive(
            build_entry("same-layer"),
            build_entry("same-layer", **device),
            build_entry("lower-layer", **device),
            build_hard_link("link", "lower-layer"),
        ),
        "base": build_archive(build_entry("lower-layer"), build_entry("link"), build_entry("kept")),
    }
    for name, data in layers.items():
        reader = tar.TarReader(iter([data]))
        with extract.LayerExtractor(str(tmp_path / name)) as extractor:
            for tar_entry in reader:
                extractor.extract_entry(tar_entry, reader)
            extractor.finish_layer()
    for name in ("upper", "work", "merged"):
        (tmp_path / name).mkdir()
    lower_directories = [tmp_path / name / layout.LAYER_FILES_DIRECTORY for name in layers]
    mounts.mount_overlay(tmp_path / "merged", lower_directories, tmp_path)
    try:
        assert os.listdir(tmp_path / "merged") == ["kept"]
    finally:
        mounts.unmount(tmp_path / "merged")
