"""CreateContainer with a stored image that counts as absent."""

import grpc
import pytest

from cri_shim.linux.filesystem import remove_tree
from testing.assertions import assert_rpc_error
from testing.images import build_busybox_layer, build_layer
from tests.integration.daemon.test_reload import reload_config
from tests.integration.images.helpers import create_key, format_policy


def build_volume_mounts(image):
    return [{"container_path": "/volume", "readonly": True, "image": {"image": image}}]


@pytest.mark.parametrize("usage", ["root", "volume"])
def test_creation_reports_a_deleted_layer_and_a_pull_repairs_it(daemon, registry, usage):
    runtime = daemon()
    cri = runtime.cri
    name = registry.push_image("repaired", [build_busybox_layer(), build_layer({"marker": "text"})])
    cri.pull_image(name)
    pod = cri.run_default_pod()
    [marker] = runtime.root.glob("images/layers/*/fs/marker")
    remove_tree(marker.parent)
    fields = {"image": name} if usage == "root" else {"mounts": build_volume_mounts(name)}
    with assert_rpc_error(grpc.StatusCode.NOT_FOUND, "must be pulled again"):
        cri.create_container(pod, **fields)
    cri.pull_image(name)
    path = "/marker" if usage == "root" else "/volume/marker"
    assert cri.run_and_get_output(pod, ["cat", path], **fields).strip() == "text"


def test_reloaded_policy_applies_to_new_containers_only(daemon, registry, tmp_path):
    runtime = daemon()
    cri = runtime.cri
    name = registry.push_image("unsigned", [build_busybox_layer(), build_layer({"marker": "text"})])
    image_id = cri.pull_image(name)
    [digest_name] = cri.ImageStatus(image={"image": name}).image.repo_digests
    running = cri.start_container(pod := cri.run_default_pod(), image=name)
    create_key(tmp_path / "key")
    reload_config(runtime, format_policy(tmp_path / "key", prefix=f"{registry.address}/unsigned"))
    for reference in (name, digest_name, image_id):
        for fields in ({"image": reference}, {"mounts": build_volume_mounts(reference)}):
            with assert_rpc_error(grpc.StatusCode.NOT_FOUND, "signature_keys"):
                cri.create_container(pod, **fields)
        assert not cri.ImageStatus(image={"image": reference}).HasField("image")
    assert cri.exec_shell(running, "cat /marker") == "text"
    reload_config(runtime, "")
    cri.create_container(pod, image=image_id)
