"""Reading hosts.toml as containerd does."""

import pytest
from structlog.testing import capture_logs

from cri_shim.registry.errors import FetchError
from cri_shim.registry.hosts_config import load_endpoints
from cri_shim.registry.redirects import validate_redirect_url
from cri_shim.registry.types import Credentials


def write_hosts_toml(directory, text):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "hosts.toml").write_text(text)


def load_first_endpoint(hosts_dir, text):
    write_hosts_toml(hosts_dir / "a.test", text)
    return load_endpoints(str(hosts_dir), "a.test", Credentials())[0]


def list_urls(hosts_dir, registry):
    return [endpoint.url for endpoint in load_endpoints(str(hosts_dir), registry, Credentials())]


def test_plain_http_is_the_default_only_on_loopback(tmp_path):
    assert list_urls(tmp_path, "docker.io") == ["https://registry-1.docker.io/v2"]
    assert list_urls(tmp_path, "10.0.0.1:5000") == ["https://10.0.0.1:5000/v2"]
    assert list_urls(tmp_path, "[::1]:5000") == ["http://[::1]:5000/v2", "https://[::1]:5000/v2"]


@pytest.mark.parametrize(
    "location", ["http://a.test/token", "http://127.0.0.1/", "file:///x", "https://["]
)
def test_https_endpoint_may_redirect_only_to_https(tmp_path, location):
    with pytest.raises(FetchError, match="the server refers to"):
        validate_redirect_url(location, load_first_endpoint(tmp_path, ""))


@pytest.mark.parametrize(
    ("directory", "server_address", "expected_hosts"),
    [
        ("a.test", "", ["forwarded.test", "origin.test"]),
        ("a.test", "https://a.test/v1/", ["forwarded.test", "origin.test"]),
        ("a.test", "mirror.test", ["mirror.test"]),
        ("a.test", "other.test", []),
        ("_default", "", ["forwarded.test"]),
    ],
)
def test_pull_credentials_go_only_to_their_hosts(
    tmp_path, directory, server_address, expected_hosts
):
    write_hosts_toml(
        tmp_path / directory,
        'server = "origin.test"\n[host."mirror.test"]\n'
        '[host."forwarded.test"]\nforward_credentials = true',
    )
    credentials = Credentials("ann", "s3cret", server=server_address)
    endpoints = load_endpoints(str(tmp_path), "a.test", credentials)
    assert [endpoint.url for endpoint in endpoints if endpoint.credentials.password] == [
        f"https://{host}/v2" for host in expected_hosts
    ]


def test_every_directory_of_hosts_dir_is_searched_in_order(tmp_path):
    write_hosts_toml(tmp_path / "first/a.test", 'server = "first.test"')
    write_hosts_toml(tmp_path / "second/a.test", 'server = "shadowed.test"')
    write_hosts_toml(tmp_path / "second/b.test_5000_", 'server = "second.test"')
    hosts_dir = f"{tmp_path}/missing:{tmp_path}/first:{tmp_path}/second"
    assert list_urls(hosts_dir, "a.test") == ["https://first.test/v2"]
    assert list_urls(hosts_dir, "b.test:5000") == ["https://second.test/v2"]


def test_certificate_files_apply_beside_an_empty_hosts_toml(tmp_path):
    (tmp_path / "a.test/directory.crt").mkdir(parents=True)
    (tmp_path / "a.test/ca.crt").touch()
    (tmp_path / "a.test/dangling.crt").symlink_to("missing")
    assert load_first_endpoint(tmp_path, "").tls.ca_files == (f"{tmp_path}/a.test/ca.crt",)


@pytest.mark.parametrize(
    ("text", "field", "expected"),
    [
        ('[host."b.test"]\ncapabilities = ["Pull"]', "capabilities", ("pull",)),
        ('Server = "b.test"', "url", "https://b.test/v2"),
        ('server = "b.test//a/../b/"', "url", "https://b.test/b/v2"),
        ('server = "https://ann:p%40ss@b.test"', "credentials", Credentials("ann", "p@ss")),
        ('server = "https://ann:s3cret@b.test"', "url", "https://b.test/v2"),
        ("override_path = true", "url", "https://a.test/v2"),
        ('capabilities = ["pull"]', "capabilities", ("pull", "resolve", "push", "referrers")),
        ('dial_timeout = "0s"', "dial_timeout", 3600),
        ('dial_timeout = "0"', "dial_timeout", 3600),
        ('dial_timeout = ""', "dial_timeout", 10),
        ('dial_timeout = ".5s500000us"', "dial_timeout", 1),
    ],
)
def test_value_is_parsed(tmp_path, text, field, expected):
    assert getattr(load_first_endpoint(tmp_path, text), field) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[host."b.test"]\nskip_verify = "yes"', 'host."b.test".skip_verify'),
        ('capabilities = ["pul"]', "unknown capability 'pul'"),
        ('client = [["a", "b", "c"]]', "client has the entry"),
        ('server = "https://ann:s3cret/@b.test"', "not an http or https URL"),
        ('server = "https://ann:[s3cret]@[b.test]"', "not an http or https URL"),
        ('server = "https://ann:s3cret\N{FULLWIDTH SOLIDUS}@b.test"', "not an http or https URL"),
        ('[host."https://ann:s3cret@b.test"]\n' * 2, "Cannot declare .*https://b.test"),
    ],
)
def test_invalid_value_is_named_without_secrets(tmp_path, text, expected):
    with pytest.raises(FetchError, match=expected) as raised:
        load_first_endpoint(tmp_path, text)
    assert "s3cret" not in str(raised.value)


def test_unknown_keys_are_logged_once(tmp_path):
    with capture_logs() as entries:
        for _ in range(2):
            load_first_endpoint(tmp_path, 'sever = "x"\n[host."b.test"]\nskip-verify = true')
    assert [entry["keys"] for entry in entries] == [["sever", 'host."b.test".skip-verify']]


def test_endpoint_repr_omits_credentials(tmp_path):
    text = 'password = "s3cret"\nheader.x-key = "s3cret"\nproxy = "http://ann:s3cret@proxy.test"'
    assert "s3cret" not in repr(load_first_endpoint(tmp_path, text))
