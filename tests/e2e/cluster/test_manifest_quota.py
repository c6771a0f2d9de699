"""Pods with `imagePullPolicy: Always` and a registry that limits manifest GETs, like Docker Hub."""

import itertools

import pytest

from testing.images import build_busybox_layer
from tests.e2e.cluster.kube import LONG_TIMEOUT, build_container, build_pod, wait_until_ready
from tests.integration.images.fakes import FakeRegistry

pytestmark = [pytest.mark.slow, LONG_TIMEOUT]

MANIFEST_GET_QUOTA = 2


def test_four_pods_of_one_latest_image_run_within_the_quota(cluster):
    get_counter = itertools.count(1)

    def enforce_quota(request):
        is_manifest_get = request.command == "GET" and "/manifests/" in request.route
        if is_manifest_get and next(get_counter) > MANIFEST_GET_QUOTA:
            request.send_reply(429, b'{"errors": [{"code": "TOOMANYREQUESTS"}]}')

    with FakeRegistry() as registry:
        registry.sends_digest_header = True
        registry.fault_hook = enforce_quota
        (cluster.runtime.hosts_dir / registry.address).mkdir()  # bypasses the default mirror
        registry.push_image("quota", build_busybox_layer(), tag="")
        registry.add_manifest("quota", {"manifests": [registry.descriptor]})
        image = f"{registry.address}/quota:latest"
        container = build_container(image=image, imagePullPolicy="Always")
        pod_names = [f"quota-{index}" for index in range(4)]
        cluster.apply_objects(*(build_pod(name, container) for name in pod_names))
        for name in pod_names:
            wait_until_ready(cluster, name)
        methods = [method for method, path, _ in registry.requests if "/manifests/" in path]
    assert methods.count("GET") == MANIFEST_GET_QUOTA
    assert methods.count("HEAD") >= len(pod_names)
