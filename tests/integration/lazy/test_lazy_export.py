"""`cri-shim export` of an image whose layers are lazy."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from testing.node import run_command, wait_until
from testing.processes import list_processes
from tests.integration.lazy.lazy_images import LazyImage

pytestmark = pytest.mark.slow


def is_export_blocked():
    """Return whether the process that writes the archive waits for a span."""
    return any(
        "fanotify" in Path(f"/proc/{process.pid}/wchan").read_text()
        for process in list_processes()
        if "export.main" in process.command
    )


def test_export_waits_for_the_download_and_has_every_file(lazy_daemon, proxy, run_cli, tmp_path):
    image = LazyImage.push(proxy)
    image.withhold_file("third")
    lazy_daemon.cri.pull_image(image.name)
    archive = tmp_path / "image.tar"
    arguments = ("--socket", lazy_daemon.socket, "--json", "--output", archive, image.name)
    with ThreadPoolExecutor() as executor:
        export = executor.submit(run_cli, "export", *arguments)
        try:
            wait_until(lambda: export.done() or is_export_blocked(), "the export to block")
            assert not export.done(), export.result()
        finally:
            image.release_files()
        assert json.loads(export.result())["images"][0]["digests_changed"]
    run_command("tar", "--extract", "--file", archive, "--directory", tmp_path)
    run_command("umoci", "unpack", "--image", f"{tmp_path}:{image.name}", tmp_path / "bundle")
    for name, content in image.files.items():
        assert (tmp_path / "bundle/rootfs" / name).read_bytes() == content
