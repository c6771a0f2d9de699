"""`pull.lazy_registries` on a node that fails the kernel probe. This runs on every kernel."""

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.cli.doctor import options
from cri_shim.config.pull import PullConfig
from cri_shim.config.settings import Config
from cri_shim.snapshots.erofs_mount import probe_kernel
from testing import node
from tests.integration.lazy.lazy_images import LazyImage, list_pulls, read_checksum


@pytest.mark.slow
def test_unsupported_node_pulls_whole_images(mount_filesystem, start_daemon, proxy, run_cli):
    root = None
    if not probe_kernel(node.create_temporary_directory("probe") / "layer"):
        root = mount_filesystem("-t", "tmpfs", "tmpfs") / "root"  # tmpfs fails it on any kernel
    daemon = start_daemon(root=root)
    image = LazyImage.push(proxy)
    proxy.bytes_per_second = 200_000  # keeps the pull in the list
    request = api.PullImageRequest(image={"image": image.name}).SerializeToString()
    pull = daemon.cri.channel.unary_unary("/runtime.v1.ImageService/PullImage").future(request)
    (reason,) = node.wait_until(
        lambda: [text for listed in list_pulls(daemon.cri) for text in listed.not_lazy_reasons]
    )
    assert reason.startswith("the kernel")
    assert "not lazy: the kernel" in run_cli("pulls", "--socket", daemon.socket)
    proxy.bytes_per_second = 0
    pull.result()
    assert read_checksum(daemon.cri, image, "third") == image.format_checksum("third")
    assert not list(daemon.root.glob("images/layers/*/spans"))
    (result,) = options.check_lazy_pulls(
        Config(root=daemon.root, pull=PullConfig(lazy_registries=("*",)))
    )
    assert result.status == "warning"
    assert reason in result.message
