"""HTTP framing, connections, proxies and TLS."""

import select
import socket
import ssl
import struct

import pytest

from cri_shim.registry.dialer import connect_tcp
from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import Origin
from cri_shim.registry.proxies import select_proxy
from cri_shim.registry.stall_timeout import Cancellation
from tests.unit.registry.pulls import assert_pull_fails, assert_pull_succeeds, list_header_values
from tests.unit.registry.raw_server import open_raw_response

pytestmark = pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")

STATUS_LINE = b"HTTP/1.1 200 OK\r\n"
CHUNKED_HEAD = STATUS_LINE + b"Transfer-Encoding: chunked\r\n\r\n"
SIZED_BODY = b"Content-Length: 4\r\n\r\ndata"

VALID_RESPONSES = {
    "header case": STATUS_LINE + b"content-LENGTH: 4 \r\n\r\ndata",
    "close": STATUS_LINE + b"Connection: close\r\n" + SIZED_BODY,
    "upgrade offer": STATUS_LINE + b"Upgrade: h2\r\nConnection: Upgrade\r\n" + SIZED_BODY,
    "early hints": b"HTTP/1.1 103\r\nLocation: x\r\n\r\n" + STATUS_LINE + SIZED_BODY,
    "chunked": CHUNKED_HEAD + b"1;a=b\r\nd\r\n3 \r\nata\r\n0\r\nLocation: x\r\n\r\n",
    "bare newlines": b"HTTP/1.0 200 OK\n\ndata",
    "repeated length": STATUS_LINE + b"Content-Length: 4\r\n" + SIZED_BODY,
    "many headers": STATUS_LINE + b"A: b\r\n" * 500 + SIZED_BODY,
    "surplus response": STATUS_LINE + SIZED_BODY + b"HTTP/1.1 404 No\r\n" + SIZED_BODY,
}
INVALID_RESPONSES = {
    "short": (STATUS_LINE + b"Content-Length: 5\r\n\r\ndata", "truncated"),
    "no last chunk": (CHUNKED_HEAD + b"4\r\ndata\r\n", "truncated"),
    "conflicting lengths": (STATUS_LINE + b"Content-Length: 3\r\n" + SIZED_BODY, "conflicting"),
    "other protocol": (b"SSH-2.0\r\n", "not HTTP"),
    "long header": (STATUS_LINE + b"A: " + b"x" * (1 << 20), "limit"),
    "endless headers": (STATUS_LINE + (b"A: " + b"x" * 999 + b"\r\n") * 999, "limit"),
    "long trailer": (CHUNKED_HEAD + b"0\r\nA: " + b"x" * (1 << 20), "limit"),
    "endless interim": (b"HTTP/1.1 100 Continue\r\n\r\n" * 99_999, "limit"),
    "invalid gzip": (STATUS_LINE + b"Content-Encoding: gzip\r\n" + SIZED_BODY, "not valid 'gzip'"),
}


@pytest.mark.parametrize("case", VALID_RESPONSES)
def test_valid_response_is_read(case):
    with open_raw_response(VALID_RESPONSES[case]) as response:
        assert b"".join(response.read_chunks()) == b"data"
        assert response.status == 200
        assert not response.get_header("location")


@pytest.mark.parametrize("case", INVALID_RESPONSES)
def test_invalid_response_is_rejected(case):
    data, expected = INVALID_RESPONSES[case]
    with pytest.raises(FetchError, match=expected), open_raw_response(data) as response:
        list(response.read_chunks())


@pytest.mark.parametrize(
    "headers",
    [
        *({name: "value"} for name in ("", "a b", "a:b", "a\n")),
        *({"a": f"secret{suffix}"} for suffix in ("\r\nX: y", "\r\n y", "\n", "\0")),
    ],
)
def test_header_injection_is_rejected(headers):
    with (
        pytest.raises(FetchError, match="forbids") as raised,
        open_raw_response(b"", "GET", headers),
    ):
        pass
    assert "secret" not in str(raised.value)


def test_configured_headers_replace_the_defaults(server, open_client):
    assert_pull_succeeds(open_client(server.address, 'header = {host = "a", user-agent = "b"}'))
    for _, _, headers in server.requests:
        assert (headers.get_all("Host"), headers.get_all("User-Agent")) == (["a"], ["b"])


def test_redirect_url_is_escaped_only_where_necessary(server, open_client):
    query = "?sig=%3d[|]%&name=a b\xc3\xa9"
    server.fault_hook = lambda request: (
        "?" in request.path or request.send_reply(302, headers={"Location": request.path + query})
    )
    assert_pull_succeeds(open_client(server.address))
    assert server.requests[-1][1].endswith("?sig=%3d[|]%&name=a%20b%C3%A9")


def test_one_connection_serves_a_whole_pull(server, open_client):
    client_addresses = set()
    server.fault_hook = lambda request: client_addresses.add(request.client_address)
    assert_pull_succeeds(open_client(server.address))
    assert len(client_addresses) == 1


def test_request_on_a_closed_pooled_connection_is_resent(server, open_client):
    events = []

    def close_second_request(request):
        if len(server.requests) == 2:
            request.is_answered = True
            request.close_connection = True

    server.fault_hook = close_second_request
    assert_pull_succeeds(open_client(server.address, observer=events.append))
    assert {event.event_type for event in events} == {"request"}


def test_unresponsive_addresses_do_not_delay_a_live_one(server, exit_stack, monkeypatch):
    # A listener with a full backlog drops SYN packets.
    listener = exit_stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    exit_stack.enter_context(socket.create_connection(listener.getsockname()))
    addresses = [listener.getsockname(), listener.getsockname(), server.server_address]
    results = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", address) for address in addresses]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: results)
    # Sequential attempts would exceed the test's timeout.
    with connect_tcp("registry.test", 80, 999, Cancellation()) as sock:
        assert sock.getpeername() == server.server_address


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [
        *((host, True) for host in ("10.1.2.3:5000", "a.corp", "corp", "x.sub.org", "only:444")),
        *((host, True) for host in ("[fd00::5]", "127.0.0.1", "localhost")),
        *((host, False) for host in ("11.1.2.3", "notcorp", "sub.org", "only", "docker.io")),
    ],
)
def test_no_proxy_matches_names_ports_and_networks(host, is_direct):
    environment = {"https_proxy": "p", "no_proxy": "10.0.0.0/8, CORP,.sub.org,only:444,fd00::/8"}
    origin = Origin.from_url(f"https://{host}/")
    assert select_proxy(origin, environment) == ("" if is_direct else "p")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_socks5_proxy_gets_its_login_and_resolves_the_name(
    start_server, open_client, create_certificate, scheme
):
    context, ca_path = create_certificate()
    server = start_server(tls=context if scheme == "https" else None)
    proxy = start_server()
    messages = []

    def serve_socks5(connection, _):
        for reply in (b"\x05\x02", b"\x01\x00", b"\x05\x00\x00\x01" + bytes(6)):
            messages.append(connection.recv(999))
            connection.sendall(reply)
        with socket.create_connection(server.server_address) as upstream:
            peers = {upstream: connection, connection: upstream}
            while data := (readable := select.select(list(peers), [], [])[0][0]).recv(1 << 16):
                peers[readable].sendall(data)

    proxy.finish_request = serve_socks5
    hosts_toml = (
        f'server = "{scheme}://registry.test:80"\nca = "{ca_path}"\n'
        f'proxy = "socks5://ann:p%40ss@{proxy.address}"'
    )
    assert_pull_succeeds(open_client("registry.test", hosts_toml))
    assert messages[1:3] == [
        b"\x01\x03ann\x04p@ss",
        b"\x05\x01\x00\x03\x0dregistry.test" + struct.pack("!H", 80),
    ]
    assert not list_header_values(server, "Proxy-Authorization")


def test_rejected_tunnel_names_the_proxy(server, open_client):
    server.fault_hook = lambda request: request.send_reply(407)
    message = assert_pull_fails(open_client("registry.test", f'proxy = "{server.url}"'))
    assert "the proxy 127.0.0.1 answered 407 Proxy Authentication Required" in message


@pytest.mark.parametrize("key", ["ca", "skip_verify = true", "client", "server"])
def test_tls_error_names_the_key_that_fixes_it(
    start_server, open_client, create_certificate, tmp_path, monkeypatch, key
):
    monkeypatch.setattr(Cancellation, "sleep", lambda *_: None)
    context, ca_path = create_certificate(address="127.0.0.9" if "skip" in key else "127.0.0.1")
    context.verify_mode = ssl.CERT_REQUIRED if key == "client" else ssl.CERT_NONE
    server = start_server(tls=None if key == "server" else context)
    server.handle_error = lambda *_: None
    if key == "server":
        server.finish_request = lambda connection, _: (
            connection.recv(1 << 16) and connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        )
    hosts_toml = f'server = "https://{server.address}"\n'
    hosts_toml += "" if key == "ca" else f'ca = "{ca_path}"'
    message = assert_pull_fails(open_client(server.address, hosts_toml))
    assert f"`{key}`" in message
    assert f"{tmp_path}/{server.address}/hosts.toml" in message


@pytest.mark.parametrize("valid_index", [0, 1])
def test_each_client_certificate_is_offered(
    start_server, open_client, create_certificate, valid_index
):
    context, valid_path = create_certificate()
    context.verify_mode = ssl.CERT_REQUIRED
    server = start_server(tls=context)
    paths = [str(create_certificate("other")[1])]
    paths.insert(valid_index, str(valid_path))
    assert_pull_succeeds(open_client(server.address, f'ca = "{valid_path}"\nclient = {paths}'))


@pytest.mark.parametrize("uses_tls", [True, False])
def test_http_url_with_tls_settings_reaches_either_scheme(
    start_server, open_client, create_certificate, uses_tls
):
    server = start_server(tls=create_certificate()[0] if uses_tls else None)
    events = []
    hosts_toml = f'server = "http://{server.address}"\nskip_verify = true'
    assert_pull_succeeds(open_client("a.test", hosts_toml, None, events.append, stall_timeout=3))
    assert "fallback" not in {event.event_type for event in events}


def test_ca_file_without_a_hash_link_is_trusted(
    start_server, open_client, create_certificate, tmp_path, monkeypatch
):
    context, ca_path = create_certificate()
    (tmp_path / "README").write_text("not a certificate")
    monkeypatch.setenv("SSL_CERT_DIR", f"{tmp_path}/missing:{ca_path.parent}")
    server = start_server(tls=context)
    assert_pull_succeeds(open_client(server.address, f'server = "{server.url}"'))


@pytest.mark.parametrize("header", [b"Server : proxy", b"X Cache: hit", b"Content-Length : 1"])
def test_header_name_with_a_space_does_not_hide_later_headers(header):
    data = b"HTTP/1.1 200 OK: done\r\n%s\r\nContent-Length: 4\r\n\r\na b:next" % header
    with open_raw_response(data) as response:
        assert response.content_length == 4
        assert b"".join(response.read_chunks()) == b"a b:"
