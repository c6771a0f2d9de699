"""The distribution's metadata and changelog."""

from importlib import metadata

from cri_shim import __version__
from testing import node


def test_metadata_has_the_version_license_and_requirements():
    fields = metadata.metadata("cri-shim")
    assert (fields["Version"], fields["License-Expression"]) == (__version__, "Apache-2.0")
    assert (fields["Requires-Python"], fields["Provides-Extra"]) == (">=3.15", "tracing")


def test_the_changelog_has_this_version():
    assert f"\n## {__version__} " in (node.REPOSITORY_ROOT / "CHANGELOG.md").read_text()
