"""`cri-shim verify` against a daemon."""

import base64
import json
import os
import shutil
from pathlib import Path

import pytest

from testing.images import build_busybox_layer, build_layer
from testing.node import wait_until
from tests.integration.images.fakes import FakeRegistry, build_archive, build_entry, build_hard_link


def list_layer_paths(cri, name):
    status = cri.ImageStatus(image={"image": name}, verbose=True)
    return list(map(Path, json.loads(status.info["info"])["layerPaths"]))


@pytest.fixture
def pull_image(cri, registry):
    """A function that pulls busybox with more `layers`, and returns the name and layer paths."""
    names = []

    def push_and_pull(*layers):
        name = registry.push_image(
            f"verify-{os.urandom(4).hex()}", [build_busybox_layer(), *layers]
        )
        names.append(cri.pull_image(name))
        return name, list_layer_paths(cri, name)

    yield push_and_pull
    for name in names:
        cri.RemoveImage(image={"image": name})


@pytest.fixture
def verify(shared_daemon, run_cli):
    return lambda *arguments, **options: run_cli(
        "verify", "--socket", shared_daemon.socket, *arguments, **options
    )


def test_layer_is_repaired_under_a_running_container(shared_daemon, cri, pull_image, verify):
    files = {"app/changed": "right", "app/missing": "back", "app/id": os.urandom(8)}
    name, (layer, *_) = pull_image(build_layer(files))
    pod = cri.run_default_pod()
    container = cri.start_container(pod, image=name)
    assert verify(name) == "Layers: 2 intact.\n"
    (layer / "app/changed").write_text("wrong")
    (layer / "app/missing").unlink()
    directories = set(os.listdir(layer.parent.parent))

    report = json.loads(verify("--json", name, expected_status=1))
    (damaged,) = report["layers"]
    assert damaged["errors"] == [
        {"path": "/app/changed", "error": "content changed"},
        {"path": "/app/missing", "error": "missing"},
    ]
    assert (damaged["images"], damaged["containers"]) == ([name], [container])
    assert (layer / "app/changed").read_text() == "wrong"

    assert f"restart these containers: {container[:13]}" in verify("--repair", name)
    assert cri.exec_shell(container, "cat /app/changed /app/missing") == "rightback"
    assert cri.run_and_get_output(pod, "cat /app/changed /app/missing; echo", image=name) == (
        "rightback\n"
    )
    assert verify(name) == "Layers: 2 intact.\n"
    wait_until(lambda: set(os.listdir(layer.parent.parent)) <= directories, "the copy's deletion")


def test_fixup_layer_and_deleted_layer_are_repaired(cri, pull_image, verify):
    name, (fixup_layer, _, lower_layer, _) = pull_image(
        build_layer({"data/target": (content := os.urandom(8).hex())}),
        build_archive(build_hard_link("data/link", "data/target"), build_entry("other", b"x")),
    )
    (fixup_layer / "data/link").write_text("wrong")
    shutil.rmtree(lower_layer.parent)
    assert "Layers: 2 intact, 2 repaired." in verify("--repair", name)
    output = cri.run_and_get_output(cri.run_default_pod(), "cat /data/*; echo", image=name)
    assert output == f"{content * 2}\n"


def test_layer_without_a_file_list_is_unchecked_until_pulled_again(pull_image, verify):
    name, (layer, _) = pull_image(build_layer({"file": "right", "id": os.urandom(8)}))
    (layer.parent / "files").unlink()
    (layer / "file").write_text("wrong")
    assert "Unchecked (1): an earlier release stored no file list" in verify(name)
    assert "1 repaired" in verify("--repair-unchecked", name)
    assert (layer / "file").read_text() == "right"


def test_failed_pull_leaves_the_layer_and_names_the_cause(registry, pull_image, verify):
    name, (layer, _) = pull_image(build_layer({"file": os.urandom(8)}))
    (layer / "file").write_text("wrong")
    repository = name.partition("/")[2].partition(":")[0]
    shutil.rmtree(registry.storage_directory / "docker/registry/v2/repositories" / repository)
    output = verify("--repair", name, expected_status=1)
    assert f"cannot repair it: cannot pull {registry.address}/{repository}@sha256:" in output
    assert (layer / "file").read_text() == "wrong"


def test_login_is_sent_only_to_its_registry(shared_daemon, cri, verify, tmp_path):
    login = base64.b64encode(b"user:hunter2").decode()

    def require_login(request):
        if request.headers["Authorization"] != f"Basic {login}":
            request.send_reply(401, headers={"WWW-Authenticate": 'Basic realm="test"'})

    with FakeRegistry() as private_registry:
        private_registry.fault_hook = require_login
        shared_daemon.route_registry(private_registry.address, private_registry.address)
        name = private_registry.push_image("team/app", build_layer({"file": os.urandom(8)}))
        cri.pull_image(name, auth={"auth": login})
        (list_layer_paths(cri, name)[0] / "file").unlink()
        for scope, expected_status, expected_text in (
            ("other.example", 1, "no credentials were provided"),
            (f"{private_registry.address}/team", 0, "1 repaired"),
        ):
            (tmp_path / "auth.json").write_text(json.dumps({"auths": {scope: {"auth": login}}}))
            flags = ["--repair", "--auth-file", tmp_path / "auth.json"]
            assert expected_text in verify(*flags, name, expected_status=expected_status)
    cri.RemoveImage(image={"image": name})


def test_bad_input_is_named(verify, tmp_path):
    assert "image 'absent' not found" in verify("absent", expected_status=1)
    (tmp_path / "auth.json").write_text('{"auths": {"r.example": {"auth": "hunter2"}}}')
    output = verify("--auth-file", tmp_path / "auth.json", expected_status=1)
    assert "auth.json is not a valid Docker config.json" in output
    assert "hunter2" not in output
