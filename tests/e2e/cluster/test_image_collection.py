"""kubelet's image garbage collection."""

import pytest

from testing.images import build_busybox_layer, build_layer
from tests.e2e.cluster.kube import (
    LONG_TIMEOUT,
    build_container,
    build_pod,
    exec_shell,
    wait_until_ready,
)

pytestmark = [pytest.mark.slow, LONG_TIMEOUT]

# kubelet collects images every five minutes, and every ten seconds under disk pressure.
DISK_PRESSURE_CONFIG = {"evictionHard": {"imagefs.available": "99.99%"}, "imageMinimumGCAge": "1ms"}


def test_kubelet_collects_only_unused_images(cluster, registry):
    cri = cluster.runtime.cri
    used = registry.push_image("used", [build_busybox_layer(), build_layer({"mark": "used"})])
    mounted = registry.push_image("mounted", [build_layer({"mark": "mounted"})])
    unused = registry.push_image("unused", [build_busybox_layer(), build_layer({"mark": "unused"})])
    main = build_container(image=used, volumeMounts=[{"name": "data", "mountPath": "/data"}])
    volumes = [{"name": "data", "image": {"reference": mounted}}]
    cluster.apply_objects(
        build_pod("user", main, volumes=volumes, priorityClassName="system-node-critical")
    )
    wait_until_ready(cluster, "user")
    cri.pull_image(unused)

    def list_tags():
        return {tag for image in cri.ListImages().images for tag in image.repo_tags}

    cluster.kubelet.config |= DISK_PRESSURE_CONFIG
    cluster.kubelet.stop()
    cluster.kubelet.start()
    cluster.wait_until(lambda: unused not in list_tags(), "the unused image to be removed")
    assert list_tags() == {used, mounted}
    cluster.wait_until(
        lambda: cluster.is_kubectl_successful("exec", "user", "--", "true"), "kubelet"
    )
    assert exec_shell(cluster, "user", "cat /mark /data/mark") == "usedmounted"
