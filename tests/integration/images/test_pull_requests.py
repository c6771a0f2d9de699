"""The manifest requests that pulls send, and the diagnosis of retries and fallbacks."""

import asyncio
from unittest.mock import Mock

import pytest

from cri_shim.api import admin_pb2
from cri_shim.errors import PullFailed
from cri_shim.images import progress
from cri_shim.server.admin import AdminService
from testing.node import DEFAULT_TIMEOUT
from tests.integration.images.helpers import block_downloads, build_random_layer


def count_manifest_gets(registry):
    return sum(method == "GET" and "/manifests/" in path for method, path, _ in registry.requests)


async def test_concurrent_and_repeated_pulls_get_each_manifest_once(harness, fake_registry):
    fake_registry.push_image("x", build_random_layer(), tag="")
    index = fake_registry.add_manifest("x", {"manifests": [fake_registry.descriptor]})
    name = f"{fake_registry.address}/x"
    [image_id] = set(await asyncio.gather(*(harness.pull_image(name) for _ in range(4))))
    await harness.restart()
    assert await harness.pull_image(name) == image_id
    assert await harness.pull_image(f"{name}@{index['digest']}") == image_id
    assert count_manifest_gets(fake_registry) == 2


async def test_retry_of_a_failed_pull_does_not_get_the_manifest_again(harness, fake_registry):
    name = fake_registry.push_image("x", build_random_layer())
    fake_registry.fault_hook = lambda request: (
        "/blobs/" in request.route and request.send_reply(403)
    )
    await harness.assert_pull_fails(name)
    fake_registry.fault_hook = lambda _: None
    await harness.pull_image(name)
    assert count_manifest_gets(fake_registry) == 1


async def test_cached_manifest_gives_no_access(harness, fake_registry):
    await harness.pull_image(fake_registry.push_image("x", build_random_layer()))
    fake_registry.fault_hook = lambda request: request.send_reply(403)
    with pytest.raises(PullFailed, match="403"):
        await harness.pull_image(f"{fake_registry.address}/x@{fake_registry.descriptor['digest']}")


async def test_fallbacks_and_retries_are_listed_logged_and_counted(
    harness, fake_registry, start_fake_registry, monkeypatch
):
    monkeypatch.setattr(progress, "log", log := Mock())
    mirror = start_fake_registry()
    mirror.fault_hook = lambda request: request.send_reply(404)
    harness.write_hosts_toml(
        fake_registry.address, f'server = "{fake_registry.url}"\n[host."{mirror.url}"]'
    )
    name = fake_registry.push_image("x", build_random_layer())
    [layer] = fake_registry.layers
    unblock = block_downloads(fake_registry, layer)

    def fail_first_download(request):
        if request.is_download_of(layer):
            if len(fake_registry.list_downloads(layer)) == 1:
                request.send_reply(503)
            else:
                unblock.wait(DEFAULT_TIMEOUT)

    fake_registry.fault_hook = fail_first_download
    pull = asyncio.create_task(harness.pull_image(name))
    await harness.wait_until(lambda: any(pull.retry_count for pull in harness.images.list_pulls()))
    [listed] = (await AdminService(harness.images).ListPulls(admin_pb2.ListPullsRequest())).pulls
    unblock.set()
    await pull
    mirror_url = f"{mirror.url}/v2"
    registry_url = f"{fake_registry.url}/v2"
    assert (listed.endpoint, listed.retries) == (registry_url, 1)
    assert listed.fallbacks == [f"{mirror_url} -> {registry_url}"]
    assert "503" in listed.last_error
    events = [call.args[0] for call in log.warning.call_args_list]
    counters = harness.images.puller.endpoint_stats.counters
    # The tag, the manifest, the config and the layer. "/v2/" is requested for its challenge.
    missing_paths = {path for _, path, _ in mirror.requests} - {"/v2/"}
    assert events.count("pull fallback") == len(missing_paths) == 4
    assert counters[fake_registry.address, mirror_url].fallback_count == len(missing_paths)
    assert (
        events.count("pull retry") == counters[fake_registry.address, registry_url].retry_count == 1
    )


async def test_inferred_scheme_is_not_reported_as_a_fallback(harness, fake_registry):
    await harness.pull_image(fake_registry.push_image("x", build_random_layer()))
    counters = harness.images.puller.endpoint_stats.counters.values()
    assert {(counter.fallback_count, counter.retry_count) for counter in counters} == {(0, 0)}


async def test_fallback_from_a_corrupt_blob_is_logged_and_counted(
    harness, fake_registry, start_fake_registry, monkeypatch
):
    monkeypatch.setattr(progress, "log", log := Mock())
    name = fake_registry.push_image("x", build_random_layer())
    [layer] = fake_registry.layers
    mirror = start_fake_registry()
    mirror.content = fake_registry.content | {f"x/blobs/{layer['digest']}": bytes(layer["size"])}
    harness.write_hosts_toml(fake_registry.address, f'[host."{mirror.url}"]')
    await harness.pull_image(name)
    [warning] = log.warning.call_args_list
    assert warning.args == ("pull fallback",)
    assert "digest mismatch" in warning.kwargs["error"]
    counters = harness.images.puller.endpoint_stats.counters
    assert counters[fake_registry.address, f"{mirror.url}/v2"].fallback_count == 1
