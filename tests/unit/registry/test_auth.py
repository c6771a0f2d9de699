"""Authentication flows, and which origin receives which credentials."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest

from cri_shim.registry.auth import parse_challenges
from cri_shim.registry.transport import encode_basic_auth
from cri_shim.registry.types import Credentials
from tests.unit.registry.pulls import assert_pull_fails, assert_pull_succeeds, list_header_values

LOGIN = Credentials("ann", "s3cret")
BASIC_HEADER = encode_basic_auth("ann", "s3cret")
PULL_SCOPE = "repository:x:pull"


def parse_parameters(request):
    return parse_qs(request.body.decode() or urlsplit(request.path).query)


def send_token(request, token="valid"):
    request.send_reply(200, json.dumps({"access_token": token}).encode())


def send_token_for_login(request):
    if request.headers["Authorization"] == BASIC_HEADER:
        return send_token(request)
    return request.send_reply(401)


def require_token(server, token_handler=send_token, *, scope=PULL_SCOPE, realm=None, status=None):
    """Require the token "valid". With `status`, only /v2/ sends the challenge."""

    def handle_request(request):
        challenge = f'Bearer realm="{realm or server.url}/token",service="s",scope="{scope}"'
        if request.route.startswith("/token"):
            token_handler(request)
        elif request.headers["Authorization"] == "Bearer valid":
            return
        elif status and request.route != "/v2/":
            request.send_reply(status)
        else:
            request.send_reply(401, headers={"WWW-Authenticate": challenge})

    server.fault_hook = handle_request


def require_basic_auth(request):
    if request.headers["Authorization"] != BASIC_HEADER:
        request.send_reply(401, headers={"WWW-Authenticate": 'Basic realm="r"'})


def redirect_all_requests(server, target):
    server.fault_hook = lambda request: request.send_reply(
        307, headers={"Location": target.url + request.path}
    )


def test_challenges_are_parsed_by_scheme():
    header = (
        'Basic realm="a \\"b\\"", BEARER Realm="https://t/x?a=b",scope="r:x:pull,push", service=s'
    )
    assert parse_challenges(header) == {
        "basic": {"realm": 'a "b"'},
        "bearer": {"realm": "https://t/x?a=b", "scope": "r:x:pull,push", "service": "s"},
    }


@pytest.mark.parametrize("get_status", [200, 400, 401, 403, 404, 405, 500])
def test_token_server_that_authenticates_only_post(server, open_client, get_status):
    def handle_token_request(request):
        if request.command == "GET":
            request.send_reply(get_status, b'{"token": "anonymous"}')
        elif parse_parameters(request)["password"] == ["s3cret"]:
            send_token(request)

    require_token(server, handle_token_request)
    assert_pull_succeeds(open_client(server.address, credentials=LOGIN))


@pytest.mark.parametrize("post_status", [400, 401, 404, 405])
@pytest.mark.parametrize("username", ["", "<token>"])
def test_identity_token_falls_back_to_get(server, open_client, post_status, username):
    def handle_token_request(request):
        if request.headers["Authorization"] == encode_basic_auth(username, "refresh"):
            return send_token(request)
        return request.send_reply(post_status)

    require_token(server, handle_token_request)
    assert_pull_succeeds(open_client(server.address, "", Credentials(identity_token="refresh")))


@pytest.mark.parametrize(
    "required_scopes", [["other", PULL_SCOPE], ["other"], [PULL_SCOPE]], ids=" ".join
)
def test_challenge_scope_without_the_repository(server, open_client, required_scopes):
    def handle_token_request(request):
        if parse_parameters(request)["scope"] == required_scopes:
            return send_token(request)
        return request.send_reply(400)

    require_token(server, handle_token_request, scope="other")
    assert_pull_succeeds(open_client(server.address))


def test_token_request_names_the_account(server, open_client):
    require_token(
        server, lambda request: send_token(request, *parse_parameters(request)["account"])
    )
    assert_pull_succeeds(open_client(server.address, credentials=Credentials("valid", "s3cret")))


@pytest.mark.parametrize(
    "body",
    [b'{"Token": "valid"}', b'{"token": null, "ACCESS_TOKEN": "valid"}', b'{"token":"valid"}\n{}'],
)
def test_token_reply_is_decoded_as_in_go(server, open_client, body):
    require_token(server, lambda request: request.send_reply(201, body))
    assert_pull_succeeds(open_client(server.address))


@pytest.mark.parametrize("status", [401, 403, 404])
def test_challenge_that_only_the_api_root_sends(server, open_client, status):
    require_token(server, send_token_for_login, status=status)
    assert_pull_succeeds(open_client(server.address, credentials=LOGIN))


@pytest.mark.parametrize("trigger", ["GET /v2/x/manifests", "GET /v2/x/blobs"])
def test_challenge_that_only_a_later_request_gets(server, open_client, trigger):
    server.fault_hook = lambda request: (
        f"{request.command} {request.route}".startswith(trigger) and require_basic_auth(request)
    )
    assert_pull_succeeds(open_client(server.address, credentials=LOGIN))


def test_basic_challenge_is_used_when_the_token_server_fails(server, open_client):
    def handle_request(request):
        if request.route == "/token":
            request.send_reply(404)
        elif request.headers["Authorization"] != BASIC_HEADER:
            challenge = f'Basic realm="r", Bearer realm="{server.url}/token"'
            request.send_reply(401, headers={"WWW-Authenticate": challenge})

    server.fault_hook = handle_request
    assert_pull_succeeds(open_client(server.address, credentials=LOGIN))


def test_expired_token_that_gets_403_is_replaced(server, open_client):
    require_token(server, status=403)
    client = open_client(server.address)
    assert_pull_succeeds(client)
    authorizations = client.endpoint_state.authorizations
    authorizations.update(dict.fromkeys(authorizations, "Bearer expired"))
    assert_pull_succeeds(client)


@pytest.mark.parametrize("is_same_origin", [True, False])
def test_token_post_follows_redirects_only_within_its_origin(
    server, start_server, open_client, is_same_origin
):
    other = start_server()

    def handle_token_request(request):
        if request.route == "/token":
            location = f"{(server if is_same_origin else other).url}/token/moved"
            request.send_reply(307, headers={"Location": location})
        elif "password" in parse_parameters(request):
            send_token(request)

    require_token(server, handle_token_request)
    client = open_client(server.address, credentials=LOGIN)
    (assert_pull_succeeds if is_same_origin else assert_pull_fails)(client)
    assert not list_header_values(other, "Authorization")
    assert all(method == "GET" for method, _, _ in other.requests)


@pytest.mark.parametrize("is_same_origin", [True, False])
def test_basic_header_is_the_hosts_login(server, start_server, open_client, is_same_origin):
    token_server = server if is_same_origin else start_server()
    token_server.fault_hook = send_token_for_login
    require_token(server, send_token_for_login, realm=token_server.url)
    hosts_toml = f'header.authorization = "{BASIC_HEADER}"\nheader.x-key = "secret"'
    assert_pull_succeeds(open_client(server.address, hosts_toml))
    [headers] = [headers for _, path, headers in token_server.requests if "/token" in path]
    assert headers["x-key"] == ("secret" if is_same_origin else None)


def test_redirect_target_gets_an_anonymous_token(server, start_server, open_client):
    target = start_server()
    require_token(target)
    redirect_all_requests(server, target)
    assert_pull_succeeds(open_client(server.address, 'header.x-key = "secret"', LOGIN))
    assert set(list_header_values(target, "Authorization")) == {"Bearer valid"}
    assert not list_header_values(target, "x-key")
    assert not list_header_values(server, "Authorization")
    assert sum("/token" in path for _, path, _ in target.requests) == 1


def test_redirect_target_cannot_ask_for_the_login(server, start_server, open_client):
    target = start_server()
    require_token(target, send_token_for_login)
    redirect_all_requests(server, target)
    assert "withheld" in assert_pull_fails(open_client(server.address, credentials=LOGIN))
    assert not list_header_values(target, "Authorization")


def test_mirror_that_redirects_to_the_registry(server, start_server, open_client):
    mirror = start_server()
    events = []
    server.fault_hook = require_basic_auth
    redirect_all_requests(mirror, server)
    assert_pull_succeeds(
        open_client(server.address, f'[host."{mirror.url}"]', LOGIN, events.append)
    )
    assert {event.event_type for event in events} == {"request"}
    assert not list_header_values(mirror, "Authorization")


def test_mirror_gets_the_login_only_with_forward_credentials(server, start_server, open_client):
    mirror = start_server()
    mirror.fault_hook = require_basic_auth
    server.fault_hook = lambda request: request.send_reply(404)
    hosts_toml = f'[host."{mirror.url}"]\n'
    message = assert_pull_fails(open_client(server.address, hosts_toml, LOGIN))
    assert "withheld: set `forward_credentials = true`" in message
    assert not list_header_values(mirror, "Authorization")
    hosts_toml += "forward_credentials = true"
    assert_pull_succeeds(open_client(server.address, hosts_toml, LOGIN))


@pytest.mark.parametrize(
    ("login", "expected"),
    [
        ("", "no credentials were provided"),
        ('username = "ann"\npassword = "wrong"', "the credentials were rejected"),
    ],
)
@pytest.mark.parametrize("has_server_key", [True, False])
def test_server_listed_as_a_host_reports_only_the_401(
    start_server, open_client, create_certificate, login, expected, has_server_key
):
    context, ca_path = create_certificate()
    server = start_server(tls=context)
    server.fault_hook = require_basic_auth
    server_key = f'server = "{server.url}"' if has_server_key else ""
    hosts_toml = f'{server_key}\n{login}\n[host."{server.url}"]\nca = "{ca_path}"'
    message = assert_pull_fails(open_client(server.address, hosts_toml))
    assert message == f"{server.url}/v2: 401 Unauthorized ({expected})"
    if login:
        assert_pull_succeeds(open_client(server.address, hosts_toml.replace("wrong", "s3cret")))


@pytest.mark.parametrize("first_header", ['Basic realm="unclosed', "Bearer", 'Bearer error="e"'])
def test_malformed_challenge_does_not_hide_the_next(first_header):
    assert parse_challenges(first_header, 'Bearer realm="r"')["bearer"] == {"realm": "r"}


def test_challenge_parameters_keep_their_bytes(server, open_client):
    require_token(server, scope="caf\xc3\xa9")
    assert_pull_succeeds(open_client(server.address))
    assert any("scope=caf%C3%A9&" in path for _, path, _ in server.requests)


@pytest.mark.parametrize("valid_key", ["token", "access_token"])
def test_token_reply_with_two_different_tokens(server, open_client, valid_key):
    reply = {"token": "other", "access_token": "other", valid_key: "valid", "expires_in": "60"}
    require_token(server, lambda request: request.send_reply(200, json.dumps(reply).encode()))
    assert_pull_succeeds(open_client(server.address))


@pytest.mark.parametrize("status", [400, 401, 404, 500])
def test_expired_token_that_gets_no_challenge_is_replaced(server, open_client, status):
    reply = b'{"token": "valid", "expires_in": 1}'
    require_token(server, lambda request: request.send_reply(200, reply))
    send_challenge = server.fault_hook

    def handle_request(request):
        if request.route == "/v2/" or request.headers["Authorization"] == "Bearer expired":
            return request.send_reply(status)
        return send_challenge(request)

    server.fault_hook = handle_request
    client = open_client(server.address)
    assert_pull_succeeds(client)
    authorizations = client.endpoint_state.authorizations
    authorizations.update(dict.fromkeys(authorizations, "Bearer expired"))
    assert_pull_succeeds(client)


def test_anonymous_token_that_gets_403_is_replaced_by_post(server, open_client):
    require_token(
        server, lambda request: send_token(request, "valid" if request.body else "anonymous")
    )
    send_challenge = server.fault_hook

    def handle_request(request):
        if request.headers["Authorization"] == "Bearer anonymous":
            return request.send_reply(403)
        return send_challenge(request)

    server.fault_hook = handle_request
    assert_pull_succeeds(open_client(server.address, credentials=LOGIN))


def test_password_is_used_after_a_rejected_registry_token(server, open_client):
    server.fault_hook = require_basic_auth
    assert_pull_succeeds(open_client(server.address, "", LOGIN._replace(registry_token="expired")))


def test_password_that_is_not_utf8_keeps_its_bytes(server, open_client):
    def handle_token_request(request):
        if b"password=%E9" in request.body:
            return send_token(request)
        return request.send_reply(401)

    require_token(server, handle_token_request)
    assert_pull_succeeds(open_client(server.address, "", Credentials("ann", "\udce9")))
    assert "Basic YW5uOuk=" in list_header_values(server, "Authorization")


@pytest.mark.parametrize("challenge", [None, 'Bearer error="invalid_token"'])
def test_challenge_of_a_redirected_api_root(server, open_client, challenge):
    def handle_request(request):
        if request.route == "/v2/":
            request.send_reply(301, headers={"Location": "/ping"})
        elif request.route == "/ping":
            require_basic_auth(request)
        elif request.headers["Authorization"] != BASIC_HEADER:
            request.send_reply(401, headers={"WWW-Authenticate": challenge})

    server.fault_hook = handle_request
    assert_pull_succeeds(open_client(server.address, credentials=LOGIN))


def test_userinfo_of_a_redirect_is_sent_to_its_target(server, start_server, open_client):
    target = start_server()
    target.fault_hook = require_basic_auth
    server.fault_hook = lambda request: request.send_reply(
        307, headers={"Location": f"http://ann:s3cret@{target.address}{request.path}"}
    )
    assert_pull_succeeds(open_client(server.address))


def test_echoed_form_is_redacted(server, open_client):
    def echo_form(request):
        body = json.dumps({"errors": [{"message": request.body.decode()}]}).encode()
        request.send_reply(401 if request.body else 404, body)

    require_token(server, echo_form)
    client = open_client(server.address, credentials=Credentials("ann", "s3cret/+ &"))
    assert "password=*** " in assert_pull_fails(client)


def test_echoed_password_of_another_host_is_redacted(server, start_server, open_client):
    target = start_server()
    target.fault_hook = lambda request: request.send_reply(
        400, b'{"errors": [{"message": "not s3cret"}]}'
    )
    redirect_all_requests(server, target)
    client = open_client(server.address, f'[host."{target.url}"]\npassword = "s3cret"')
    assert "s3cret" not in assert_pull_fails(client)
