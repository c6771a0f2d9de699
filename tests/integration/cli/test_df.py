"""`cri-shim df`, the paths in verbose statuses, and ImageFsInfo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from testing.images import build_layer
from testing.node import run_command, wait_until

MIB = 1 << 20


def measure_with_du(path):
    return int(run_command("du", "-s", "-B1", path).split()[0])


def find_item(items, item_id):
    return next(item for item in items if item["id"] == item_id)


@pytest.fixture
def read_usage(shared_daemon, run_cli):
    return lambda: json.loads(run_cli("df", "--json", "--socket", shared_daemon.socket))


def test_shared_unique_and_reclaimable_bytes(cri, registry, read_usage):
    base, used, unused = (build_layer({"data": os.urandom(size * MIB)}) for size in (1, 2, 3))
    before = read_usage()["totals"]["images"]
    used_id = cri.pull_image(used_name := registry.push_image("df-used", [base, used]))
    unused_id = cri.pull_image(registry.push_image("df-unused", [base, unused]))
    cri.create_container(cri.run_default_pod(), image=used_name)

    usage = read_usage()
    image = find_item(usage["images"], used_id)
    assert image["names"][0] == used_name
    assert (image["shared_bytes"] // MIB, image["unique_bytes"] // MIB) == (1, 2)
    assert (image["container_count"], image["reclaimable"]) == (1, False)
    assert find_item(usage["images"], unused_id)["reclaimable"]
    layers = [layer for layer in usage["layers"] if layer["key"] in image["layers"]]
    assert [layer["image_count"] for layer in layers] == [1, 2]
    for layer in layers:
        assert layer["bytes"] == pytest.approx(measure_with_du(layer["path"]), rel=0.02)
    totals = usage["totals"]["images"]
    freed_bytes = totals["reclaimable_bytes"] - before["reclaimable_bytes"]
    assert freed_bytes // MIB == 3

    cri.RemoveImage(image={"image": unused_id})
    assert read_usage()["totals"]["images"]["bytes"] == totals["bytes"] - freed_bytes
    cri.RemoveImage(image={"image": used_id})
    leased = [layer for layer in read_usage()["layers"] if layer["key"] in image["layers"]]
    assert [(layer["image_count"], layer["container_count"]) for layer in leased] == [(0, 1)] * 2


def test_container_usage_and_paths(shared_daemon, cri, read_usage, run_cli):
    layer_bytes = cri.ImageFsInfo().image_filesystems[0].used_bytes.value
    pod = cri.run_default_pod("filler")
    container = cri.start_container(pod, f"head -c {4 * MIB} /dev/urandom >/big; echo done")
    log_path = cri.wait_for_exit(container).log_path
    Path(f"{log_path}.20260101-000000.gz").write_bytes(os.urandom(MIB))

    usage = read_usage()
    item = find_item(usage["containers"], container)
    assert (item["pod"], item["state"]) == ("default/filler", "exited")
    assert item["writable_bytes"] == measure_with_du(item["writable_path"]) >= 4 * MIB
    assert item["log_bytes"] // MIB == 1
    assert usage["totals"]["writable_layers"]["reclaimable_bytes"] == item["writable_bytes"]
    table = run_cli("df", "--socket", shared_daemon.socket)
    row = next(line for line in table.splitlines() if line.startswith(container[:13]))
    assert row.split()[1] == "default/filler"
    assert row.endswith(item["writable_path"])

    info = json.loads(cri.ContainerStatus(container_id=container, verbose=True).info["info"])
    image_info = json.loads(cri.ImageStatus(image={"image": cri.image}, verbose=True).info["info"])
    assert Path(info["writableLayerPath"], "big").stat().st_size == 4 * MIB
    assert info["layerPaths"] == image_info["layerPaths"]
    assert Path(info["layerPaths"][-1], "bin/busybox").exists()

    def get_added_bytes():
        return cri.ImageFsInfo().image_filesystems[0].used_bytes.value - layer_bytes

    wait_until(lambda: get_added_bytes() == item["writable_bytes"], "the writable layer's usage")


def test_kept_blobs_are_counted_and_progress_is_shown_on_a_terminal(daemon, registry, run_cli):
    runtime = daemon(toml="[pull]\nkeep_blobs = true", pull=False)
    layer = build_layer({"data": os.urandom(2 * MIB)})
    runtime.cri.pull_image(registry.push_image("df-blobs", [layer]))
    usage = json.loads(run_cli("df", "--json", "--socket", runtime.socket))
    blobs = usage["totals"]["blobs"]
    assert blobs["bytes"] == blobs["reclaimable_bytes"]
    assert blobs["bytes"] == pytest.approx(measure_with_du(usage["blobs_path"]), rel=0.02)
    assert usage["images"][0]["unique_bytes"] // MIB == 4
    on_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    options = {"wrapper": on_terminal, "env": {"TERM": "xterm"}, "stdin": subprocess.DEVNULL}
    output = run_cli("verify", "--socket", runtime.socket, **options)
    assert "checking" in output
    assert "Layers: 1 intact." in output


def test_missing_daemon_is_named(run_cli, tmp_path):
    output = run_cli("df", "--socket", tmp_path / "absent", expected_status=1)
    assert f"no daemon answers at {tmp_path}/absent" in output
