"""Tag resolution, referrers, content encodings, timeouts and endpoint events."""

import gzip
import json
import socket
import zlib
from compression import zstd

import pytest

from cri_shim.registry import range_download
from cri_shim.registry.errors import FetchError
from cri_shim.registry.retry import MAX_ROUNDS
from cri_shim.registry.stall_timeout import Cancellation, ResponseStalled
from cri_shim.registry.transport import HttpTransport
from cri_shim.registry.types import Blob, Credentials
from tests.unit.registry.pulls import (
    SIZE_LIMIT,
    assert_pull_fails,
    assert_pull_succeeds,
    list_header_values,
)


@pytest.fixture
def remote_registry(start_server, create_certificate, monkeypatch):
    """An HTTPS registry named registry.test, so that the client does not treat it as loopback."""
    context, ca_path = create_certificate()
    registry = start_server(tls=context)
    registry.name = f"registry.test:{registry.server_port}"
    registry.hosts_toml = f'ca = "{ca_path}"'
    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, port, **options: getaddrinfo("127.0.0.1", port, **options)
    )
    return registry


def list_manifest_methods(server):
    return [method for method, path, _ in server.requests if "/manifests/" in path]


def download_layer(client, layer, urls=()):
    blob = Blob(layer["digest"], layer["size"], urls=urls)
    return b"".join(client.stream_blob(blob, 1 << 16, ""))


def send_digest_header(server):
    headers = {"Docker-Content-Digest": server.descriptor["digest"]}
    server.fault_hook = lambda request: (
        request.command == "HEAD" and request.send_reply(200, headers=headers)
    )


def send_referrers(request, names, headers=None):
    body = json.dumps({"schemaVersion": 2, "manifests": [{"name": name} for name in names]})
    request.send_reply(200, body.encode(), headers)


def list_referrers(client):
    pages = client.iterate_referrers("sha256:0", SIZE_LIMIT)
    return [entry["name"] for page in pages for entry in json.loads(page)["manifests"]]


@pytest.mark.parametrize("is_by_digest", [False, True])
def test_digest_is_resolved_without_a_get(server, open_client, is_by_digest):
    send_digest_header(server)
    digest = server.descriptor["digest"]
    name = digest if is_by_digest else "latest"
    assert open_client(server.address).resolve_digest(name, SIZE_LIMIT) == digest
    assert list_manifest_methods(server) == ["HEAD"]


@pytest.mark.parametrize("status", [200, 400, 403, 404, 405, 500, 501])
def test_uninformative_head_falls_back_to_one_get(server, open_client, status):
    server.fault_hook = lambda request: request.command == "HEAD" and request.send_reply(status)
    assert_pull_succeeds(open_client(server.address))
    assert list_manifest_methods(server) == ["HEAD", "GET"]


def test_manifest_that_is_served_only_by_tag(server, open_client):
    send_digest_header(server)
    del server.content[f"x/manifests/{server.descriptor['digest']}"]
    assert_pull_succeeds(open_client(server.address))


def test_referrers_follow_link_headers(server, open_client):
    def send_page(request):
        if "page=2" in request.path:
            return send_referrers(request, ["second"])
        link = f'</v2/x/referrers/sha256:0>; rel="prev", <{request.route}?page=2>; rel="next"'
        return send_referrers(request, ["first"], {"Link": link})

    server.fault_hook = send_page
    assert list_referrers(open_client(server.address)) == ["first", "second"]


def test_endless_referrer_pages_are_rejected(server, open_client):
    server.fault_hook = lambda request: send_referrers(request, ["a"], {"Link": "<?a>; rel=next"})
    with pytest.raises(FetchError, match="limit of 16 pages"):
        list_referrers(open_client(server.address))


@pytest.mark.parametrize("capabilities", [[], ["pull", "resolve"]])
def test_empty_referrers_of_a_mirror_do_not_hide_the_registrys(
    server, start_server, open_client, capabilities
):
    mirror = start_server()
    mirror.fault_hook = lambda request: send_referrers(request, [])
    server.fault_hook = lambda request: send_referrers(request, ["signature"])
    client = open_client(server.address, f'[host."{mirror.url}"]\ncapabilities = {capabilities}')
    assert any(b"signature" in page for page in client.iterate_referrers("sha256:0", SIZE_LIMIT))
    assert any("/referrers/" in path for _, path, _ in mirror.requests) == (not capabilities)


def test_referrers_tag_is_read_without_the_api(server, open_client):
    server.add_manifest("x", {"manifests": [{"name": "signature"}]}, tag="sha256-0")
    assert list_referrers(open_client(server.address)) == ["signature"]


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd.compress)],
)
def test_content_encoding_is_decoded(server, open_client, encoding, compress):
    server.fault_hook = lambda request: request.send_reply(
        200,
        compress(server.content[request.route.removeprefix("/v2/")]),
        {"Content-Encoding": encoding},
    )
    assert_pull_succeeds(open_client(server.address))


def test_content_encoding_on_an_unencoded_blob_is_ignored(server, open_client):
    server.fault_hook = lambda request: (
        "/blobs/" in request.route
        and request.send_reply(
            200, server.content[request.route.removeprefix("/v2/")], {"Content-Encoding": "gzip"}
        )
    )
    assert_pull_succeeds(open_client(server.address))


@pytest.mark.parametrize("sends_headers_first", [False, True])
def test_first_blob_byte_may_take_longer_than_the_stall_timeout(
    server, open_client, sends_headers_first
):
    def delay_layer(request):
        def send_delayed_body(body):
            server.closing.wait(1.5)
            request.wfile.write(body)

        if request.is_download_of(server.layers[0]):
            if sends_headers_first:
                request.serve_content(send_delayed_body)
            else:
                server.closing.wait(1.5)

    server.fault_hook = delay_layer
    assert_pull_succeeds(open_client(server.address, stall_timeout=0.5))
    assert len(server.list_downloads(server.layers[0])) == 1


def test_first_byte_timeout_names_its_key_and_is_not_retried(server, open_client):
    layer = server.layers[0]
    server.fault_hook = lambda request: request.is_download_of(layer) and server.closing.wait()
    client = open_client(server.address, f'server = "{server.url}"', first_byte_timeout=1)
    assert "pull.first_byte_seconds" in assert_pull_fails(client)
    assert len(server.list_downloads(layer)) == 1


def test_silent_mirror_gets_only_the_stall_timeout(server, start_server, open_client):
    mirror = start_server()
    mirror.fault_hook = lambda _: mirror.closing.wait()
    hosts_toml = f'[host."{mirror.url}"]\ncapabilities = ["pull"]'
    assert_pull_succeeds(open_client(server.address, hosts_toml, stall_timeout=0.5))
    assert len(mirror.requests) == 1


def test_observer_sees_each_fallback_and_retry(server, start_server, open_client):
    mirror = start_server()
    events = []
    mirror.fault_hook = lambda request: request.send_reply(410)
    server.fault_hook = lambda request: len(server.requests) == 1 and request.send_reply(503)
    hosts_toml = f'server = "{server.url}"\n[host."{mirror.url}"]'
    open_client(server.address, hosts_toml, None, events.append).resolve_digest("latest", 9999)
    assert events == [
        ("request", f"{mirror.url}/v2", "", ""),
        ("fallback", f"{server.url}/v2", f"{mirror.url}/v2", "410 Gone"),
        ("retry", f"{server.url}/v2", f"{server.url}/v2", "503 Service Unavailable"),
    ]


@pytest.mark.parametrize(("status", "expected_delay"), [(429, 1), (500, 0.1)])
def test_backoff_depends_on_the_status_and_not_the_message(
    server, open_client, monkeypatch, status, expected_delay
):
    delays = []
    monkeypatch.setattr(Cancellation, "sleep", lambda _, seconds: delays.append(seconds))
    body = b'{"errors": [{"message": "rate limit"}]}'
    server.fault_hook = lambda request: request.send_reply(status, body)
    assert_pull_fails(open_client(server.address))
    assert delays == pytest.approx([expected_delay * 2**index for index in range(4)], rel=0.26)


def test_host_without_the_referrers_capability_is_asked_last(server, start_server, open_client):
    mirror = start_server()
    mirror.fault_hook = lambda request: (
        "/referrers/" in request.route and send_referrers(request, ["mirror"])
    )
    server.fault_hook = lambda request: send_referrers(request, ["registry"])
    hosts_toml = f'[host."{mirror.url}"]\ncapabilities = ["pull", "resolve"]'
    assert list_referrers(open_client(server.address, hosts_toml)) == ["registry", "mirror"]


def test_digest_header_of_a_referrers_page_is_ignored(server, open_client):
    headers = {"Docker-Content-Digest": server.descriptor["digest"]}
    server.fault_hook = lambda request: send_referrers(request, ["signature"], headers)
    assert list_referrers(open_client(server.address)) == ["signature"]


def test_server_that_drops_head_requests(server, open_client):
    def drop_head_request(request):
        if request.command == "HEAD":
            request.is_answered = True
            request.close_connection = True

    server.fault_hook = drop_head_request
    assert_pull_succeeds(open_client(server.address))


def test_retry_after_a_response_timeout_waits_longer(server, open_client):
    server.fault_hook = lambda _: server.closing.wait()
    events = []

    def record_event(event):
        events.append(event)
        if len(events) == 3:
            server.closing.set()

    hosts_toml = f'server = "{server.url}"'
    client = open_client(server.address, hosts_toml, None, record_event, stall_timeout=0.4)
    assert_pull_succeeds(client)
    assert "for 0.4 s" in events[1].error_message
    assert "for 0.6 s" in events[2].error_message


@pytest.mark.parametrize(
    ("start", "content_range"),
    [(3000, None), (3000, "bytes=3000-4999/5000"), (2048, "Bytes 2048-4999/*")],
)
def test_download_resumes_with_a_nonstandard_content_range(
    server, open_client, start, content_range
):
    data = b"layer" * 1000

    def send_part(request):
        if request.headers["Range"]:
            return request.send_reply(206, data[start:], {"Content-Range": content_range})
        return request.send_reply(200, data, send=lambda body: request.wfile.write(body[:3000]))

    server.fault_hook = send_part
    assert download_layer(open_client(server.address), server.layers[0]) == data


@pytest.mark.parametrize("collection", ["blobs", "manifests"])
def test_https_registry_may_redirect_only_blobs_to_plain_http(
    remote_registry, server, open_client, collection
):
    remote_registry.fault_hook = lambda request: (
        f"/{collection}/" in request.route
        and request.send_reply(307, headers={"Location": f"http://registry.test{request.path}"})
    )
    client = open_client(
        remote_registry.name,
        f'{remote_registry.hosts_toml}\nheader.authorization = "Bearer s3cret"',
        proxy_environment={"http_proxy": server.url},  # `server` acts as the remote storage
    )
    if collection == "blobs":
        assert_pull_succeeds(client)
    else:
        assert "not HTTPS" in assert_pull_fails(client)
    assert bool(server.requests) == (collection == "blobs")
    assert not list_header_values(server, "Authorization")


@pytest.mark.parametrize("is_foreign_url", [False, True])
def test_remote_registry_cannot_refer_to_a_loopback_address(
    remote_registry, server, open_client, is_foreign_url
):
    url = f"http://storage.test:{server.server_port}/layer"
    remote_registry.fault_hook = lambda request: request.send_reply(
        404 if is_foreign_url else 307, headers={"Location": url}
    )
    client = open_client(remote_registry.name, remote_registry.hosts_toml)
    with pytest.raises(FetchError, match="local to this node"):
        download_layer(client, server.layers[0], (url,) if is_foreign_url else ())
    assert not server.requests


def test_foreign_layer_is_downloaded_from_its_urls_without_credentials(
    server, start_server, open_client
):
    storage = start_server()
    layer = storage.add_blob("x", b"foreign")
    url = f"{storage.url}/v2/x/blobs/{layer['digest']}?signature=s3cret"
    urls = ("file:///layer", "http://[", f"{storage.url}/missing", url)
    events = []
    hosts_toml = 'header.authorization = "Bearer s3cret"'
    client = open_client(server.address, hosts_toml, Credentials("ann", "s3cret"), events.append)
    assert download_layer(client, layer, urls) == b"foreign"
    assert not list_header_values(storage, "Authorization")
    assert "s3cret" not in str(events)
    assert not client.has_blob(Blob(layer["digest"], layer["size"], urls=urls))


@pytest.mark.parametrize("status", [200, 429, 503])
def test_rejected_parallel_range_is_neither_retried_nor_sent_upstream(
    server, start_server, open_client, monkeypatch, tmp_path, status
):
    monkeypatch.setattr(range_download, "PART_BYTES", 2000)
    monkeypatch.setattr(
        range_download.RangedDownload, "_should_split", lambda self, *_: self._position > 0
    )
    mirror = start_server()
    mirror.has_range_support = False
    mirror.fault_hook = lambda request: (
        request.headers["Range"] and status != 200 and request.send_reply(status)
    )
    client = open_client(server.address, f'[host."{mirror.url}"]', max_connections=2)
    [layer] = mirror.layers
    chunks = client.stream_blob(Blob(layer["digest"], layer["size"]), 100, str(tmp_path))
    assert b"".join(chunks) == b"layer" * 1000
    assert len(list_header_values(mirror, "Range")) == 1
    assert server.requests == []
    assert client.endpoint_state.failing_endpoints == {}


@pytest.mark.parametrize("status", [401, 404])
def test_unresponsive_mirror_is_dropped_after_the_registrys_final_error(
    server, start_server, open_client, monkeypatch, status
):
    mirror = start_server()
    send_request = HttpTransport.send_request
    timeout_count = 0

    def time_out_at_mirror(transport, endpoint, *arguments):
        nonlocal timeout_count
        if not endpoint.is_mirror:
            return send_request(transport, endpoint, *arguments)
        timeout_count += 1
        raise ResponseStalled("unavailable", "stalled")

    monkeypatch.setattr(HttpTransport, "send_request", time_out_at_mirror)
    monkeypatch.setattr(Cancellation, "sleep", lambda *_: None)
    server.fault_hook = lambda request: request.send_reply(status)
    client = open_client(server.address, f'[host."{mirror.url}"]')
    assert f"stalled; {server.url}/v2: {status}" in assert_pull_fails(client)
    assert timeout_count == 2
    assert_pull_fails(client)
    assert timeout_count == 3
    # A mirror that served the manifest may have the only copy of the image.
    client.endpoint_state.manifest_source_urls.append(f"{mirror.url}/v2")
    assert_pull_fails(client)
    assert timeout_count == 3 + MAX_ROUNDS


def test_failing_mirror_is_asked_last_for_referrers(server, start_server, open_client):
    mirror = start_server()
    mirror.fault_hook = lambda request: request.send_reply(503)
    client = open_client(server.address, f'[host."{mirror.url}"]')
    digest = client.resolve_digest("latest", SIZE_LIMIT)
    page = json.dumps({"manifests": [server.descriptor]}).encode()
    server.content[f"x/referrers/{digest}"] = page
    assert next(client.iterate_referrers(digest, SIZE_LIMIT)) == page
    assert len(mirror.requests) == 1
