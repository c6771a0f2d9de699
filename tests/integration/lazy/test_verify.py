"""`cri-shim verify` on lazy layers."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.integration.lazy.lazy_images import LazyImage, wait_for_completion


@pytest.fixture
def verify(lazy_daemon, run_cli):
    def run_verify(*arguments, **options):
        output = run_cli("verify", "--json", "--socket", lazy_daemon.socket, *arguments, **options)
        return json.loads(output)["layers"]

    return run_verify


@pytest.mark.slow
def test_damaged_lazy_layer_is_found_and_pulled_again(lazy_daemon, proxy, verify):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy)
    image.withhold_file("third")
    cri.pull_image(image.name)
    (layer,) = [item for item in verify(image.name) if os.path.exists(f"{item['path']}/fs/first")]
    assert layer["status"] == "unchecked"
    assert "its lazy pull has not finished" in layer["unchecked_reason"]
    image.release_files()
    wait_for_completion(cri)
    assert verify(image.name) == []

    pod = cri.run_host_network_pod()
    container = cri.start_container(pod, image=image.name)
    with open(f"{layer['path']}/spans/1", "r+b") as span:
        span.write(os.urandom(16))
    with open(f"{layer['path']}/metadata.erofs", "ab") as metadata:
        metadata.write(b"x")
    (layer,) = verify(image.name, expected_status=1)
    assert layer["errors"] == [
        {"path": "/", "error": "metadata.erofs changed"},
        {"path": "/first", "error": "content changed"},
    ]

    (layer,) = verify("--repair", image.name)
    assert (layer["status"], layer["containers"]) == ("repaired", [container])
    assert cri.exec_shell(container, "sha256sum /second") == image.format_checksum("second")
    output = cri.run_and_get_output(pod, ["sha256sum", "/first"], image=image.name)
    assert output == image.format_checksum("first")
    wait_for_completion(cri)
    assert verify(image.name) == []


@pytest.mark.slow
def test_damaged_lazy_layer_is_kept_if_it_cannot_be_pulled(lazy_daemon, proxy, verify):
    image = LazyImage.push(proxy)
    image_id = lazy_daemon.cri.pull_image(image.name)
    wait_for_completion(lazy_daemon.cri)
    status = lazy_daemon.cri.ImageStatus(image={"image": image.name}, verbose=True)
    (files_directory,) = [
        path
        for path in map(Path, json.loads(status.info["info"])["layerPaths"])
        if (path / "first").exists()
    ]
    (files_directory.parent / "spans/1").unlink()
    repositories = proxy.registry.storage_directory / "docker/registry/v2/repositories"
    shutil.rmtree(repositories / image.repository)
    (layer,) = verify("--repair", image.name, expected_status=1)
    assert layer["errors"] == [{"path": "/first", "error": "missing"}]
    assert "cannot pull" in layer["repair_error"]
    assert lazy_daemon.cri.ImageStatus(image={"image": image.name}).image.id == image_id
