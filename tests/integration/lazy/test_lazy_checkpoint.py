"""A checkpoint of a container whose image is still downloading."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from testing import checkpoints
from testing.assertions import assert_rpc_error
from tests.integration.lazy.lazy_images import LAZY_TOML, LazyImage, wait_for_completion


@pytest.mark.slow
def test_checkpoint_waits_for_lazy_layers(lazy_kernel, daemon, proxy, tmp_path):
    shim = daemon(
        runtime=str(checkpoints.create_stub_runtime(tmp_path)),
        toml=LAZY_TOML,
        env={"PATH": f"{os.environ['PATH']}:{tmp_path}"},
        pull=False,
    )
    shim.route_registry(proxy.address, proxy.address)
    cri = shim.cri
    image = LazyImage.push(proxy)
    image.withhold_file("third")
    cri.pull_image(image.name)
    pod = cri.run_default_pod()
    container_ids = checkpoints.start_containers(cri, pod, {"main": {"image": image.name}})
    output_path = tmp_path / "pod"
    with assert_rpc_error(StatusCode.DEADLINE_EXCEEDED):
        checkpoints.checkpoint_pod(cri, pod, container_ids, output_path, deadline=3)
    with assert_rpc_error(StatusCode.DEADLINE_EXCEEDED):
        cri.CheckpointContainer(
            container_id=container_ids["main"], location=str(tmp_path / "main.tar"), timeout=3
        )
    with ThreadPoolExecutor() as pool:
        call = pool.submit(checkpoints.checkpoint_pod, cri, pod, container_ids, output_path)
        image.release_files()
        call.result()
    assert (output_path / "pod-checkpoint/manifest.json").exists()
    wait_for_completion(cri)
