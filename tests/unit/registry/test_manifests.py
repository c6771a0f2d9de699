"""Decoding of manifests and configs, and selection of an index's entry."""

import json

import pytest

from cri_shim.errors import PlatformMismatch, PullFailed
from cri_shim.oci.image_config import ImageConfig
from cri_shim.registry import platforms
from cri_shim.registry.manifests import (
    Descriptor,
    ImageConfigFile,
    decode_json,
    match_platform,
    parse_manifest,
)
from cri_shim.registry.platforms import Platform

DIGEST = "sha256:" + "a" * 64
AMD64 = {"os": "linux", "architecture": "amd64"}


def parse_document(**fields):
    return parse_manifest(json.dumps(fields).encode(), "manifest")


@pytest.mark.parametrize(
    ("requested", "offered", "expected"),
    [
        ("linux/aarch64", "linux/arm/v7 linux/arm64/v9 linux/arm64", "linux/arm64"),
        ("linux/arm64", "linux/amd64 linux/arm64/v8", "linux/arm64/v8"),
        ("linux/amd64", "linux/amd64/v3 linux/amd64 linux/amd64/v2", "linux/amd64/v2"),
        ("linux/amd64/v1", "linux/amd64/v2 linux/amd64", "linux/amd64"),
        ("linux/amd64", "windows/amd64 unknown/unknown linux/386", "linux/386"),
        ("linux/arm/v6", "linux/arm/v7 linux/arm/v5 linux/arm/v6", "linux/arm/v6"),
        ("linux/386", "linux/amd64 windows/386", None),
    ],
)
def test_best_entry_is_selected_in_any_order(monkeypatch, requested, offered, expected):
    monkeypatch.setattr(platforms, "_detect_amd64_level", lambda: 2)
    entries = [Descriptor(DIGEST, 1, platform=Platform.parse(name)) for name in offered.split()]
    for order in (entries, entries[::-1]):
        if expected:
            assert str(match_platform(order, Platform.parse(requested))[0].platform) == expected
        else:
            with pytest.raises(PlatformMismatch, match=requested):
                match_platform(order, Platform.parse(requested))


@pytest.mark.parametrize(
    ("first_entry", "expected_index"),
    [
        ({"platform": AMD64}, 0),
        ({"platform": {"OS": "Linux", "Architecture": "AMD64", "variant": "V1"}}, 0),
        ({"platform": {"architecture": "X86_64", "variant": None}}, 0),
        ({"platform": AMD64 | {"os.features": [], "os.version": "6"}}, 0),
        ({"platform": AMD64 | {"os.features": ["nydus.remoteimage.v1"]}}, 1),
        ({"platform": AMD64 | {"variant": "other"}}, 1),
        ({"platform": None}, 1),
        ({"platform": {"os": "linux", "architecture": "s390x"}, "digest": "blake3:00"}, 1),
        ({"platform": {"os": "linux", "architecture": "s390x"}, "size": -1}, 1),
    ],
)
def test_index_entry_is_selected_as_in_containerd(first_entry, expected_index):
    index = parse_document(
        manifests=[
            {"digest": DIGEST, "size": 0} | first_entry,
            {"digest": DIGEST, "size": 1, "platform": AMD64},
        ]
    )
    assert match_platform(index.manifests, Platform.parse("linux/amd64"))[0].size == expected_index


@pytest.mark.parametrize("digest", ["", "sha256:../../x", "md5:" + "a" * 32, DIGEST + "\n"])
def test_invalid_digest_is_rejected(digest):
    descriptor = {"digest": digest, "size": 1}
    for fields in (
        {"config": descriptor},
        {"config": {"digest": DIGEST}, "layers": [descriptor]},
        {"manifests": [descriptor]},
    ):
        with pytest.raises(PullFailed, match="expected a SHA-2 digest"):
            parse_document(**fields)


def test_manifest_keys_match_in_any_case_and_null_is_unset():
    manifest = parse_document(
        SchemaVersion=2, Config={"Digest": DIGEST, "mediatype": None}, artifactType=None
    )
    assert manifest.config == Descriptor(DIGEST)
    assert not manifest.is_artifact


def test_config_keys_match_in_any_case_and_repeated_objects_merge():
    data = b'{"config": {"user": "7", "env": ["A=1"]}, "Config": {"workingDir": "/a"}}'
    config = decode_json(data, ImageConfigFile, "config").config
    assert config == ImageConfig(user="7", env=["A=1"], working_dir="/a")
