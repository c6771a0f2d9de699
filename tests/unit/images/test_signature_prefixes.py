"""Selection of signature keys by name prefix."""

import pytest

from cri_shim.config.pull import PullConfig
from cri_shim.images.signatures import get_trusted_keys
from cri_shim.registry.reference import Reference


@pytest.mark.parametrize(
    ("name", "expected_key"),
    [
        ("a.io/team/app", "team"),
        ("A.io:443/team/app", "team"),
        ("a.io/teammate", "registry"),
        ("registry-1.docker.io/library/x", "hub"),
        ("x", "hub"),
        ("a.io:5000/team", "any"),
    ],
)
def test_longest_signature_prefix_selects_the_keys(name, expected_key):
    policy = {"*": "any", "a.io/team/": "team", "a.io": "registry", "docker.io/library": "hub"}
    assert get_trusted_keys(Reference.parse(name), policy) == expected_key


@pytest.mark.parametrize(
    "prefix", ["", "busybox", "https://a.io", "a.io/app:1", "a.io/*", "*.a.io"]
)
def test_signature_prefix_that_cannot_match_is_rejected(prefix):
    with pytest.raises(ValueError, match="signature_keys"):
        PullConfig(signature_keys={prefix: ()})
