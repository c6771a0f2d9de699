"""Parsing of image references."""

import pytest

from cri_shim.errors import InvalidRequest
from cri_shim.registry.reference import Reference

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("busybox", "docker.io/library/busybox:latest"),
        ("index.docker.io/busybox:1", "docker.io/library/busybox:1"),
        ("team/app__x:v1.0-a", "docker.io/team/app__x:v1.0-a"),
        ("localhost/app", "localhost/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("Registry/app", "Registry/app:latest"),
        ("[::1]:5000/a/b/c", "[::1]:5000/a/b/c:latest"),
        (f"a.io/app:1@{DIGEST}", f"a.io/app@{DIGEST}"),
    ],
)
def test_reference_is_normalized(text, expected):
    assert str(Reference.parse(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "App",
        "a:",
        "a@",
        "a b",
        "a\n",
        "a/../b",
        "a.io//b",
        "http://a.io/b",
        "a" * 64,
        "a" * 999,
        "a@sha256:1",
        "a:-1",
        "a?x",
        "a.io:0443/b",
    ],
)
def test_invalid_reference_is_rejected(text):
    with pytest.raises(InvalidRequest):
        Reference.parse(text)
