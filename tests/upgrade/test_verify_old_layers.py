"""`cri-shim verify` on the layers that the previous release stored."""

import json

import pytest

from testing.images import build_busybox_layer, build_layer
from testing.node import TOOLS_DIRECTORY
from tests.cli_runner import run_cli
from tests.integration.images.fakes import build_archive, build_entry, build_hard_link

__all__ = ["run_cli"]

OLD_BIN_DIRECTORY = TOOLS_DIRECTORY / "previous-release/venv/bin"


@pytest.mark.skipif(not OLD_BIN_DIRECTORY.exists(), reason="run `scripts/install upgrade`")
def test_old_layers_are_unchecked_until_they_are_pulled_again(daemon, registry, run_cli):
    runtime = daemon(start=False)
    old_command = [OLD_BIN_DIRECTORY / "python", "-I", OLD_BIN_DIRECTORY / "cri-shim"]
    old_command += runtime.write_config()[1:]
    runtime.write_config = lambda: old_command
    top_layer = build_archive(build_hard_link("data/link", "data/file"), build_entry("bin/.wh.vi"))
    layers = [build_busybox_layer(), build_layer({"data/file": "right\n"}), top_layer]
    image = runtime.start().cri.pull_image(registry.push_image("old-layers", layers))
    runtime.stop()
    del runtime.write_config
    cri = runtime.start().cri

    def count_layers(*flags):
        report = json.loads(run_cli("verify", "--json", "--socket", runtime.socket, *flags))
        return {status: count for status, count in report["counts"].items() if count}

    assert count_layers() == {"unchecked": 4}  # with the fix-up layer
    for path in runtime.root.glob("images/layers/*/fs/data/*"):
        path.write_text("wrong\n")
    assert count_layers("--repair-unchecked") == {"repaired": 4}
    assert count_layers() == {"intact": 4}
    output = cri.run_and_get_output(cri.run_default_pod(), "cat /data/*; ls /bin/v*", image=image)
    assert output.startswith("right\nright\n")
    assert "/bin/vi" not in output.split()
