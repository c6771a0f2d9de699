"""Registries, mirrors and proxies that are strict, slow or broken."""

import base64
import itertools
import json
import os
import select
import socket
import ssl
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from cri_shim.errors import ImageNotFound, InvalidRequest, PlatformMismatch
from cri_shim.util import spans
from testing.images import ARCHITECTURE, compute_digest
from testing.node import find_free_port
from tests.integration.images.fakes import build_archive, build_entry

SMALL_LAYER = build_archive(build_entry("f", b"data"))
LOGIN = {"username": "ann", "password": "s3cret:é"}
ENCODED_LOGIN = base64.b64encode("ann:s3cret:é".encode()).decode()


def build_random_layer(size):
    return build_archive(build_entry("random", os.urandom(size)))


def require_basic_auth(request):
    if (authorization := request.headers["Authorization"]) != f"Basic {ENCODED_LOGIN}":
        echo = json.dumps({"errors": [{"message": f"refused {authorization}"}]}).encode()
        request.send_reply(401, echo, {"WWW-Authenticate": 'Basic realm="r"'})


class BearerAuthHook:
    """Bearer authentication whose tokens are valid for `max_uses` requests."""

    def __init__(self, realm, max_uses=99):
        self.realm = realm
        self.max_uses = max_uses
        self.remaining_uses = {}
        self.serials = itertools.count()

    def __call__(self, request):
        token = (request.headers["Authorization"] or "").removeprefix("Bearer ")
        if request.route == "/token":
            self.issue_token(request)
        elif self.remaining_uses.get(token, 0) > 0:
            self.remaining_uses[token] -= 1
        else:
            challenge = (
                f'Bearer realm="{self.realm}/token",service="a, b",scope="repository:x:pull"'
            )
            request.send_reply(401, headers={"WWW-Authenticate": challenge})

    def issue_token(self, request):
        form = parse_qs(request.body.decode() or urlsplit(request.path).query)
        is_authorized = request.headers["Authorization"] == f"Basic {ENCODED_LOGIN}" or (
            (form.get("grant_type"), form.get("refresh_token")) == (["refresh_token"], ["r&t"])
        )
        if not is_authorized or (form["service"], form["scope"]) != (
            ["a, b"],
            ["repository:x:pull"],
        ):
            return request.send_reply(401)
        self.remaining_uses[token := f"token{next(self.serials)}"] = self.max_uses
        key = "access_token" if request.body else "token"
        return request.send_reply(200, json.dumps({key: token}).encode())


@pytest.mark.parametrize("auth", [LOGIN, {"auth": ENCODED_LOGIN}])
async def test_basic_challenge_is_answered(harness, fake_registry, auth):
    fake_registry.fault_hook = require_basic_auth
    assert await harness.pull_image(fake_registry.push_image("x", SMALL_LAYER), auth=auth)


@pytest.mark.parametrize("auth", [LOGIN, {"identity_token": "r&t"}, {"registry_token": "given"}])
async def test_bearer_challenge_is_answered(harness, fake_registry, auth):
    fake_registry.fault_hook = BearerAuthHook(fake_registry.url)
    fake_registry.fault_hook.remaining_uses["given"] = 99
    assert await harness.pull_image(fake_registry.push_image("x", SMALL_LAYER), auth=auth)


async def test_expired_tokens_are_replaced(harness, fake_registry):
    fake_registry.fault_hook = BearerAuthHook(fake_registry.url, max_uses=1)
    assert await harness.pull_image(
        fake_registry.push_image("x", *(build_random_layer(100) for _ in range(6))), auth=LOGIN
    )


async def test_wrong_credentials_are_not_retried_and_are_redacted(harness, fake_registry):
    name = fake_registry.push_image("x", SMALL_LAYER)
    wrong_login = {"username": "ann", "password": "hunter2"}
    # A token server gets one GET and one POST.
    for hook, request_count in ((require_basic_auth, 2), (BearerAuthHook(fake_registry.url), 3)):
        fake_registry.fault_hook = hook
        fake_registry.requests.clear()
        message = str(await harness.assert_pull_fails(name, auth=wrong_login))
        assert "401" in message
        assert "hunter2" not in message
        assert base64.b64encode(b"ann:hunter2").decode() not in message
        assert len(fake_registry.requests) == request_count
    assert "hunter2" not in str(
        await harness.assert_pull_fails(name, auth={"registry_token": "hunter2\r\nX: y"})
    )
    with pytest.raises(InvalidRequest, match="base64"):
        await harness.pull_image(name, auth={"auth": "hunter2"})


async def test_present_image_still_requires_credentials(harness, fake_registry):
    fake_registry.fault_hook = require_basic_auth
    await harness.pull_image(name := fake_registry.push_image("x", SMALL_LAYER), auth=LOGIN)
    assert "401" in str(await harness.assert_pull_fails(name))
    assert "401" in str(
        await harness.assert_pull_fails(
            f"{fake_registry.address}/x@{fake_registry.descriptor['digest']}"
        )
    )


async def test_credentials_do_not_follow_a_redirect(harness, fake_registry, start_fake_registry):
    name = fake_registry.push_image("x", SMALL_LAYER)
    cdn = start_fake_registry()
    cdn.content = fake_registry.content
    query = "?sig=a%2Fb+c%3d&x=%7E"
    harness.write_hosts_toml(fake_registry.address, 'header.x-key = "secret"')

    def redirect_blobs(request):
        require_basic_auth(request)
        if not request.is_answered and "/blobs/" in request.path:
            request.send_reply(307, headers={"Location": cdn.url + request.route + query})

    fake_registry.fault_hook = redirect_blobs
    cdn.fault_hook = require_basic_auth
    assert "401" in str(await harness.assert_pull_fails(name, auth=LOGIN))
    cdn.fault_hook = lambda request: None
    await harness.pull_image(name, auth=LOGIN)
    assert all(path.endswith(query) for _, path, _ in cdn.requests)
    assert not any(headers["Authorization"] or headers["x-key"] for _, _, headers in cdn.requests)


async def test_mirrors_get_their_own_credentials_only(harness, fake_registry, start_fake_registry):
    name = fake_registry.push_image("x", SMALL_LAYER)
    mirror = start_fake_registry()
    mirror.content = fake_registry.content
    mirror.fault_hook = require_basic_auth
    fake_registry.fault_hook = require_basic_auth
    harness.write_hosts_toml(fake_registry.address, f'[host."{mirror.url}"]')
    await harness.pull_image(name, auth=LOGIN)
    assert mirror.requests
    assert not any(headers["Authorization"] for _, _, headers in mirror.requests)
    fake_registry.requests.clear()
    harness.write_hosts_toml(
        fake_registry.address, f'[host."{mirror.url}"]\nusername = "ann"\npassword = "s3cret:é"'
    )
    await harness.pull_image(name)
    assert not fake_registry.requests


async def test_hosts_file_options_apply(harness, fake_registry, start_fake_registry):
    mirror = start_fake_registry()
    fake_registry.push_image("library/x", SMALL_LAYER)
    mirror.content = {f"cache/{key}": value for key, value in fake_registry.content.items()}
    harness.write_hosts_toml(
        "docker.io",
        f'\ufeffserver = "{fake_registry.url}"\r\n[host."{mirror.url}/v2/cache"]\r\n'
        'capabilities = ["pull"]\r\noverride_path = true\r\n'
        'dial_timeout = "1m0.5s"\r\nheader.x-a = ["1", "2"]\r\n',
    )
    await harness.pull_image("x")
    assert [path for _, path, _ in fake_registry.requests] == [
        "/v2/library/x/manifests/latest?ns=docker.io"
    ]
    assert {headers["x-a"] for _, _, headers in mirror.requests} == {"1, 2"}
    assert all(path.endswith("?ns=docker.io") for _, path, _ in mirror.requests)
    assert (await harness.get_image_status("docker.io/x")).repo_tags == [
        "docker.io/library/x:latest"
    ]


@pytest.mark.parametrize(
    "toml",
    [
        "server = ",
        "server = 1",
        'host."ftp://a" = {}',
        "ca = [1]",
        'dial_timeout = "3"',
        'capabilities = ["pul"]',
    ],
)
async def test_invalid_hosts_file_error_names_the_file(harness, fake_registry, toml):
    harness.write_hosts_toml(fake_registry.address, toml)
    assert "hosts.toml" in str(
        await harness.assert_pull_fails(fake_registry.push_image("x", SMALL_LAYER))
    )


MIRROR_FAULTS = {
    "down": lambda request, blob: request.send_reply(503),
    "invalid date": lambda request, blob: request.send_reply(
        503, headers={"Retry-After": "Mon, 01 Jan 99999 00:00:00 GMT"}
    ),
    "empty": lambda request, blob: "/blobs/" in request.path and request.send_reply(200),
    "HTML page": lambda request, blob: request.send_reply(200, b"<html>Log in</html>"),
    "garbage": lambda request, blob: (
        request.is_download_of(blob) and request.send_reply(200, b"x" * blob["size"])
    ),
}


@pytest.mark.parametrize("fault", MIRROR_FAULTS)
async def test_broken_mirror_falls_back_to_registry(
    harness, fake_registry, start_fake_registry, fault
):
    name = fake_registry.push_image("x", SMALL_LAYER)
    mirror = start_fake_registry()
    mirror.content = dict(fake_registry.content)
    mirror.fault_hook = lambda request: MIRROR_FAULTS[fault](request, fake_registry.layers[0])
    harness.write_hosts_toml(fake_registry.address, f'[host."{mirror.url}"]')
    assert (await harness.pull_and_mount(name) / "f").read_text() == "data"
    assert mirror.requests


@pytest.mark.parametrize("entries", [[build_entry("../x")], [build_entry("a"), build_entry("a/x")]])
async def test_unextractable_corrupt_mirror_blob_falls_back_to_registry(
    harness, fake_registry, start_fake_registry, entries
):
    tar = build_archive(build_entry("f", b"data"), build_entry("large", bytes(4 << 20)))
    name = fake_registry.push_image("x", tar, compress=bytes)
    mirror = start_fake_registry()
    forged = build_archive(*entries).ljust(len(tar), b"\0")
    mirror.content = fake_registry.content | {f"x/blobs/{compute_digest(tar)}": forged}
    harness.write_hosts_toml(fake_registry.address, f'[host."{mirror.url}"]')
    assert (await harness.pull_and_mount(name) / "f").read_text() == "data"


async def test_extraction_error_aborts_download_without_fallback_endpoint(harness, fake_registry):
    harness.apply_config("pull.stall_seconds = 999")
    name = fake_registry.push_image(
        "x", build_archive(build_entry("a"), build_entry("a/x", bytes(4 << 20))), compress=bytes
    )
    fake_registry.fault_hook = lambda request: (
        request.is_download_of(fake_registry.layers[0]) and send_throttled(request, 2 << 20, 999)
    )
    assert "a/x" in str(await harness.assert_pull_fails(name))


async def test_every_endpoints_error_is_reported(harness, fake_registry, start_fake_registry):
    name = fake_registry.push_image("x", SMALL_LAYER)
    mirror = start_fake_registry()
    mirror.content = dict(fake_registry.content)
    mirror.fault_hook = lambda request: MIRROR_FAULTS["garbage"](request, fake_registry.layers[0])
    fake_registry.fault_hook = lambda request: request.send_reply(403)
    harness.write_hosts_toml(fake_registry.address, f'[host."{mirror.url}"]')
    message = str(await harness.assert_pull_fails(name))
    assert f"{mirror.url}/v2: digest mismatch" in message
    assert f"{fake_registry.url}/v2: 403" in message


async def test_missing_image_and_unreachable_registry_have_distinct_errors(harness, fake_registry):
    assert isinstance(
        await harness.assert_pull_fails(f"{fake_registry.address}/none"), ImageNotFound
    )
    error = await harness.assert_pull_fails(f"127.0.0.1:{find_free_port()}/x")
    assert (error.code, str(error).partition(":")[0]) == ("UNKNOWN", "RegistryUnavailable")


@pytest.mark.parametrize("role", ["storage", "token server", "proxy"])
async def test_connection_error_names_the_unreachable_host(harness, fake_registry, role):
    name = fake_registry.push_image("x", SMALL_LAYER)
    closed_address = f"127.0.0.1:{find_free_port()}"
    if role == "storage":
        redirect = {"Location": f"http://{closed_address}/?signature=secret"}
        fake_registry.fault_hook = lambda request: (
            request.is_download_of(fake_registry.layers[0])
            and request.send_reply(307, headers=redirect)
        )
    elif role == "token server":
        fake_registry.fault_hook = BearerAuthHook(f"http://{closed_address}")
    else:
        harness.write_hosts_toml(
            fake_registry.address, f'proxy = "http://ann:secret@{closed_address}"'
        )
    message = str(await harness.assert_pull_fails(name))
    assert f"{closed_address}: Connection refused" in message
    assert "secret" not in message


async def test_tls_error_names_the_redirect_host(
    harness, fake_registry, start_fake_registry, server_tls
):
    name = fake_registry.push_image("x", SMALL_LAYER)
    storage = start_fake_registry(tls=server_tls[0])
    fake_registry.fault_hook = lambda request: (
        "/blobs/" in request.path and request.send_reply(307, headers={"Location": storage.url})
    )
    assert f"{storage.address}: TLS" in str(await harness.assert_pull_fails(name))


async def test_http_error_names_the_redirect_host(harness, fake_registry, start_fake_registry):
    name = fake_registry.push_image("x", SMALL_LAYER)
    storage = start_fake_registry("127.0.0.2")
    fake_registry.fault_hook = lambda request: (
        "/blobs/" in request.path and request.send_reply(307, headers={"Location": storage.url})
    )
    storage.fault_hook = lambda request: request.send_reply(403)
    assert "403 Forbidden from 127.0.0.2" in str(await harness.assert_pull_fails(name))


async def test_dial_timeout_is_not_reported_as_a_stall(harness):
    # Once its queue is full, a listener drops packets as a firewall does.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        host = "{}:{}".format(*listener.getsockname())
        harness.write_hosts_toml(host, f'server = "http://{host}"\ndial_timeout = "50ms"')
        with socket.create_connection(listener.getsockname()):
            assert f"{host}: timed out" in str(await harness.assert_pull_fails(f"{host}/x"))


@pytest.mark.parametrize(
    "proxy", ["http://ann:secret@127.0.0.1:http", "127.0.0.1:1/secret@127.0.0.1"]
)
async def test_malformed_proxy_error_omits_the_password(harness, fake_registry, proxy):
    harness.write_hosts_toml(fake_registry.address, f'proxy = "{proxy}"')
    message = str(await harness.assert_pull_fails(fake_registry.push_image("x", SMALL_LAYER)))
    assert "the proxy is not" in message
    assert "secret" not in message


def send_throttled(request, chunk_size, interval):
    def send_body(body):
        for offset in range(0, len(body), chunk_size):
            request.wfile.write(body[offset : offset + chunk_size])
            if request.server.closing.wait(interval):
                return

    request.serve_content(send_body)


async def test_stalled_download_resumes_at_its_offset(harness, fake_registry):
    harness.apply_config("pull.stall_seconds = 1")
    name = fake_registry.push_image("x", build_random_layer(200_000))
    [blob] = fake_registry.layers
    fake_registry.fault_hook = lambda request: (
        request.is_download_of(blob)
        and not request.headers["Range"]
        and send_throttled(request, 100_000, 99)
    )
    await harness.pull_image(name)
    assert fake_registry.list_downloads(blob)[-1]["Range"] == "bytes=100000-"


async def test_download_below_minimum_rate_fails(harness, fake_registry):
    harness.apply_config("pull.stall_seconds = 0.3")
    name = fake_registry.push_image("x", build_random_layer(200_000))
    fake_registry.fault_hook = lambda request: (
        request.is_download_of(fake_registry.layers[0]) and send_throttled(request, 1, 0.05)
    )
    assert "stalled" in str(await harness.assert_pull_fails(name))


async def test_slow_download_above_minimum_rate_is_not_restarted(harness, fake_registry):
    harness.apply_config("pull.stall_seconds = 1")
    name = fake_registry.push_image("x", build_random_layer(50_000))
    fake_registry.fault_hook = lambda request: (
        request.is_download_of(fake_registry.layers[0]) and send_throttled(request, 1000, 0.05)
    )
    await harness.pull_image(name)
    assert len(fake_registry.list_downloads(fake_registry.layers[0])) == 1


async def test_progress_resets_the_retry_limit(harness, fake_registry):
    name = fake_registry.push_image("x", build_random_layer(10 << 20))
    fake_registry.fault_hook = lambda request: request.serve_content(
        lambda body: request.wfile.write(body[: 1 << 20])
    )
    await harness.pull_image(name)
    assert len(fake_registry.list_downloads(fake_registry.layers[0])) == 11


async def test_download_resumes_when_server_ignores_range(harness, fake_registry):
    name = fake_registry.push_image("x", build_random_layer(300_000))
    fake_registry.has_range_support = False
    fake_registry.fault_hook = lambda request: (
        request.headers["Range"]
        or request.serve_content(lambda body: request.wfile.write(body[:99_999]))
    )
    assert await harness.pull_image(name)


@pytest.mark.parametrize("ranges", ["all", "none", "only one"])
async def test_slow_download_switches_to_parallel_ranges(harness, fake_registry, ranges):
    tar = build_random_layer(40 << 20)
    name = fake_registry.push_image("x", tar, compress=bytes)
    fake_registry.has_range_support = ranges != "none"
    [blob] = fake_registry.layers

    def throttle_single_connection(request):
        def send_body(body):
            for offset in range(0, len(body), 1 << 16):
                request.wfile.write(body[offset : offset + (1 << 16)])
                time.sleep(0.02 if len(fake_registry.list_downloads(blob)) == 1 else 0)

        first, _, last = (request.headers["Range"] or "").removeprefix("bytes=").partition("-")
        if ranges == "only one" and last and int(first) > 16 << 20:
            request.send_reply(403)
        elif request.is_download_of(blob):
            request.serve_content(send_body)

    fake_registry.fault_hook = throttle_single_connection
    assert (await harness.pull_and_mount(name) / "random").read_bytes() == tar[
        512 : 512 + (40 << 20)
    ]
    assert len([headers for headers in fake_registry.list_downloads(blob) if headers["Range"]]) >= 3


async def test_retry_after_is_obeyed(harness, fake_registry):
    name = fake_registry.push_image("x", SMALL_LAYER)
    request_times = []

    def send_rate_limit(request):
        request_times.append(time.monotonic())
        if len(request_times) <= 2:
            request.send_reply(429, headers={"Retry-After": 1})

    fake_registry.fault_hook = send_rate_limit
    await harness.pull_image(name)
    assert request_times[1] - request_times[0] >= 1 <= request_times[2] - request_times[1]


@pytest.mark.parametrize(("retry_after", "remaining_seconds"), [(3600, 9999), (60, 30)])
async def test_retry_after_beyond_the_limit_fails_immediately(
    harness, fake_registry, retry_after, remaining_seconds
):
    fake_registry.fault_hook = lambda request: request.send_reply(
        429, headers={"Retry-After": retry_after}
    )
    spans.current_trace.set(trace := spans.Trace())
    trace.deadline = time.monotonic() + remaining_seconds
    assert "rate limit" in str(
        await harness.assert_pull_fails(fake_registry.push_image("x", SMALL_LAYER))
    )
    assert len(fake_registry.requests) == 1


async def test_long_retry_after_of_a_mirror_does_not_fail_the_pull(
    harness, fake_registry, start_fake_registry
):
    name = fake_registry.push_image("x", SMALL_LAYER)
    mirror = start_fake_registry()
    mirror.fault_hook = lambda request: request.send_reply(429, headers={"Retry-After": 3600})
    fake_registry.fault_hook = lambda request: (
        len(fake_registry.requests) == 1 and request.send_reply(503)
    )
    harness.write_hosts_toml(fake_registry.address, f'[host."{mirror.url}"]')
    await harness.pull_image(name)
    assert len(mirror.requests) == 1


@pytest.mark.parametrize("body", [b"{}", b'{"errors": [{"code": "UNKNOWN"}]}', b"<html>"])
async def test_non_manifest_mirror_response_falls_back_to_registry(
    harness, fake_registry, start_fake_registry, body
):
    name = fake_registry.push_image("x", SMALL_LAYER)
    mirror = start_fake_registry()
    mirror.fault_hook = lambda request: request.send_reply(200, body)
    harness.write_hosts_toml(fake_registry.address, f'[host."{mirror.url}"]')
    await harness.pull_image(name)


async def test_reissued_identical_token_is_used(harness, fake_registry):
    name = fake_registry.push_image("x", SMALL_LAYER)
    uses = []

    def require_token(request):
        if request.route == "/token":
            uses.append(1)
            request.send_reply(200, b'{"token": "same"}')
        elif uses and request.headers["Authorization"] == "Bearer same":
            uses.pop()
        else:
            request.send_reply(
                401, headers={"WWW-Authenticate": f'Bearer realm="{fake_registry.url}/token"'}
            )

    fake_registry.fault_hook = require_token
    await harness.pull_image(name)


def send_endless_body(request):
    def send_body(_):
        while True:
            request.wfile.write(b"{" * 65536)

    request.send_reply(200, headers={"Content-Length": None}, send=send_body)


BLOB_FAULTS = {
    "digest mismatch": lambda request, data: request.send_reply(200, data[:-9] + bytes(9)),
    "wrong size": lambda request, data: request.send_reply(200, data + b"x"),
    "longer than": lambda request, data: send_endless_body(request),
    "truncated": lambda request, data: request.send_reply(
        200, data, send=lambda _: request.wfile.write(data[:9])
    ),
}


@pytest.mark.parametrize("cause", BLOB_FAULTS)
async def test_corrupt_blob_error_names_layer_and_cause(harness, fake_registry, cause):
    name = fake_registry.push_image("x", SMALL_LAYER, build_random_layer(9999))
    blob = fake_registry.layers[1]
    data = fake_registry.content[f"x/blobs/{blob['digest']}"]
    fake_registry.fault_hook = lambda request: (
        request.is_download_of(blob) and BLOB_FAULTS[cause](request, data)
    )
    message = str(await harness.assert_pull_fails(name))
    assert f"layer {blob['digest']}" in message
    assert cause in message


async def test_invalid_manifests_are_rejected(harness, fake_registry):
    name = fake_registry.push_image("x", SMALL_LAYER)
    valid_manifest = json.loads(fake_registry.content["x/manifests/latest"])
    for cause, body in {
        "size limit": valid_manifest | {"padding": "x" * (4 << 20)},
        "schema version 1": {"schemaVersion": 1, "fsLayers": []},
        "malformed": valid_manifest | {"layers": [{"digest": "sha256:../../x", "size": 1}]},
        "either a config": valid_manifest | {"manifests": []},
        "limit is 500": valid_manifest | {"layers": valid_manifest["layers"] * 501},
        "diff IDs": valid_manifest | {"layers": valid_manifest["layers"] * 2},
        "too large": valid_manifest | {"config": valid_manifest["config"] | {"size": 1 << 30}},
        "wrong size": {"manifests": [fake_registry.descriptor | {"size": 1}]},
    }.items():
        fake_registry.add_manifest("x", body)
        assert cause in str(await harness.assert_pull_fails(name))
    fake_registry.content[f"x/manifests/{compute_digest(b'')}"] = b"{}"
    assert "digest mismatch" in str(
        await harness.assert_pull_fails(f"{fake_registry.address}/x@{compute_digest(b'')}")
    )
    fake_registry.fault_hook = send_endless_body
    assert "size limit" in str(await harness.assert_pull_fails(name))


async def test_nested_index_resolves_to_the_native_platform(harness, fake_registry):
    def push_variant(architecture, **fields):
        fake_registry.push_image("x", build_archive(build_entry(architecture)), tag="")
        return (
            fake_registry.descriptor
            | {"platform": {"os": "linux", "architecture": architecture}}
            | fields
        )

    attestation = {"annotations": {"vnd.docker.reference.type": "attestation-manifest"}}
    foreign = fake_registry.add_manifest("x", {"manifests": [push_variant("s390x")]}, tag="foreign")
    native = fake_registry.add_manifest("x", {"manifests": [push_variant(ARCHITECTURE)]}, tag="")
    top = fake_registry.add_manifest(
        "x", {"manifests": [push_variant("", **attestation), foreign, native]}
    )
    name = f"{fake_registry.address}/x"
    assert os.listdir(await harness.pull_and_mount(name)) == [ARCHITECTURE]
    assert (await harness.get_image_status(name)).repo_digests == [f"{name}@{top['digest']}"]
    error = await harness.assert_pull_fails(f"{name}:foreign")
    assert isinstance(error, PlatformMismatch)
    assert "linux/s390x" in str(error)


async def test_stored_layer_is_not_reused_without_access_to_its_blob(
    harness, fake_registry, start_fake_registry
):
    await harness.pull_image(fake_registry.push_image("private", secret := build_random_layer(99)))
    [blob] = fake_registry.layers
    diff_ids = [compute_digest(secret)]
    other_blob = fake_registry.add_image(
        "unauthorized", [fake_registry.add_blob("unauthorized", SMALL_LAYER)], diff_ids
    )
    assert "diff ID mismatch" in str(await harness.assert_pull_fails(other_blob))
    assert "404" in str(
        await harness.assert_pull_fails(fake_registry.add_image("unauthorized", [blob], diff_ids))
    )
    head_only_registry = start_fake_registry()
    head_only_registry.fault_hook = lambda request: (
        request.command == "HEAD" and request.send_reply(200)
    )
    assert "404" in str(
        await harness.assert_pull_fails(
            head_only_registry.add_image("unauthorized", [blob], diff_ids)
        )
    )


async def test_ca_and_client_certificate_settings_apply(harness, start_fake_registry, server_tls):
    context, pem = server_tls
    name = (fake_registry := start_fake_registry(tls=context)).push_image("x", SMALL_LAYER)
    assert "CERTIFICATE_VERIFY_FAILED" in str(await harness.assert_pull_fails(name))
    for toml in ("skip_verify = true", f'ca = "{pem}"'):
        harness.write_hosts_toml(fake_registry.address, toml)
        await harness.pull_image(name)
    context.verify_mode = ssl.CERT_REQUIRED
    await harness.assert_pull_fails(name)
    harness.write_hosts_toml(
        fake_registry.address, f'ca = ["{pem}"]\nclient = [["../../crt", "../../key"]]'
    )
    await harness.pull_image(name)
    harness.write_hosts_toml(fake_registry.address, 'ca = "missing.crt"')
    assert "missing.crt" in str(await harness.assert_pull_fails(name))


async def test_ca_in_the_system_bundle_is_trusted(
    harness, start_fake_registry, server_tls, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(server_tls[1]))
    assert await harness.pull_image(
        start_fake_registry(tls=server_tls[0]).push_image("x", SMALL_LAYER)
    )


async def test_each_address_of_a_name_is_tried(harness, fake_registry, monkeypatch):
    def resolve_addresses(host, port, **_):
        assert host == b"registry.test"
        return [
            (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))
            for port in (find_free_port(), fake_registry.server_port)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_addresses)
    harness.write_hosts_toml("registry.test", 'server = "http://registry.test"')
    assert isinstance(await harness.assert_pull_fails("registry.test/absent"), ImageNotFound)


def create_tunnel_hook(target):
    def relay_bytes(request):
        with socket.create_connection(target.server_address) as upstream:
            request.send_reply(200)
            request.close_connection = True
            peers = {upstream: request.connection, request.connection: upstream}
            while data := (ready := select.select(list(peers), [], [])[0][0]).recv(1 << 16):
                peers[ready].sendall(data)

    return relay_bytes


@pytest.mark.parametrize("secure_proxy", [False, True])
async def test_https_is_tunneled_through_a_proxy(
    harness, start_fake_registry, server_tls, monkeypatch, secure_proxy
):
    context, pem = server_tls
    fake_registry = start_fake_registry(tls=context)
    proxy = start_fake_registry(tls=context if secure_proxy else None)
    fake_registry.push_image("x", build_random_layer(999_999))
    proxy.fault_hook = create_tunnel_hook(fake_registry)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//ann:s3cret%3A%C3%A9@"))
    harness.write_hosts_toml("registry.test", f'ca = "{pem}"')
    await harness.pull_image("registry.test/x")
    assert {
        (method, path, headers["Proxy-Authorization"]) for method, path, headers in proxy.requests
    } == {("CONNECT", "registry.test:443", f"Basic {ENCODED_LOGIN}")}
    assert {
        (headers["Host"], headers["Proxy-Authorization"])
        for _, _, headers in fake_registry.requests
    } == {("registry.test", None)}


async def test_registry_proxy_overrides_environment_which_workers_do_not_inherit(
    harness, fake_registry, monkeypatch
):
    harness.apply_config("pull.idle_seconds = 60")
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{find_free_port()}")
    fake_registry.push_image("x", SMALL_LAYER)
    harness.write_hosts_toml(
        "registry.test", f'server = "http://registry.test"\nproxy = "{fake_registry.url}"'
    )
    await harness.pull_image("registry.test/x")
    assert fake_registry.requests[0][1] == "http://registry.test/v2/x/manifests/latest"
    with open(f"/proc/{harness.list_worker_pids()[0]}/environ") as environment:  # noqa: ASYNC230
        assert "_proxy=" not in environment.read().lower()
