"""Carrying images over from containerd, with the commands of docs/migrating.md."""

import sys
from pathlib import Path

import pytest

from testing.node import run_command
from testing.runtimes import Containerd


@pytest.mark.slow
@pytest.mark.needs("containerd", "ctr")
def test_image_that_ctr_exported_keeps_its_name_and_id(daemon, registry, tmp_path):
    archive = tmp_path / "images.tar"
    with Containerd(registry.address) as containerd:
        image_id = containerd.cri.pull_image()
        ctr = ["ctr", "--address", containerd.socket, "-n", "k8s.io", "images"]
        names = run_command(*ctr, "list", "-q").split()
        run_command(*ctr, "export", archive, *(name for name in names if name[:7] != "sha256:"))
    shim = daemon(pull=False)
    output = run_command(
        Path(sys.executable).with_name("cri-shim"), "import", "--socket", shim.socket, archive
    )
    assert [line.split()[0] for line in output.splitlines()] == [image_id]
    (image,) = shim.cri.ListImages().images
    assert (image.id, image.repo_tags) == (image_id, [shim.cri.image])
    assert shim.cri.run_and_get_output(shim.cri.run_default_pod(), "echo hello") == "hello\n"
