"""A lazy image under kubelet."""

import pytest

from testing.registry_proxy import RegistryProxy
from tests.e2e.cluster.kube import (
    LONG_TIMEOUT,
    build_container,
    build_pod,
    exec_shell,
    wait_until_ready,
)
from tests.e2e.cluster.test_image_collection import DISK_PRESSURE_CONFIG
from tests.integration.lazy import lazy_images

pytestmark = [pytest.mark.slow, LONG_TIMEOUT]


@pytest.mark.parametrize("cluster", [{"toml": lazy_images.LAZY_TOML}], indirect=True)
def test_pod_runs_before_the_download_ends_and_its_image_is_collected(cluster, registry):
    lazy_images.require_lazy_kernel()
    runtime = cluster.runtime
    with RegistryProxy(registry) as proxy:
        runtime.route_registry(proxy.address, proxy.address)
        image = lazy_images.LazyImage.push(proxy)
        image.withhold_file("third")
        cluster.apply_objects(build_pod("lazy", build_container(image=image.name)))
        wait_until_ready(cluster, "lazy")
        output = exec_shell(cluster, "lazy", "sha256sum /first")
        assert output.split() == image.format_checksum("first").split()
        assert [pull.stage for pull in lazy_images.list_pulls(runtime.cri)] == ["background"]

        assert cluster.is_kubectl_successful("delete", "pod", "lazy", "--grace-period=1")
        cluster.kubelet.config |= DISK_PRESSURE_CONFIG
        cluster.kubelet.stop()
        cluster.kubelet.start()
        cluster.wait_until(
            lambda: not any(runtime.root.glob("images/layers/*/spans")), "the layer's deletion"
        )
        assert not runtime.cri.ImageStatus(image={"image": image.name}).image.id
        lazy_images.wait_for_completion(runtime.cri)
