"""`cri-shim config convert`. Each result is loaded as the daemon would load it."""

import base64
import json
import stat
from pathlib import Path
from typing import NamedTuple

import pytest
from click.testing import CliRunner

from cri_shim.cli.main import main
from cri_shim.config.settings import Config
from cri_shim.daemon.configuration import load_daemon_config
from cri_shim.registry.hosts_config import load_endpoints
from cri_shim.registry.types import Credentials

CRI = 'plugins."io.containerd.grpc.v1.cri"'
RUNTIME = 'plugins."io.containerd.cri.v1.runtime"'
IMAGES = 'plugins."io.containerd.cri.v1.images"'
NRI = 'plugins."io.containerd.nri.v1.nri"'
SECRET = "s3cr3t-value"
BASIC_AUTH = base64.b64encode(f"node:{SECRET}".encode()).decode()


class Converted(NamedTuple):
    text: str
    config: Config

    def list_endpoints(self, registry):
        return load_endpoints(str(self.config.hosts_dir), registry, Credentials())


def invoke_command(*arguments, expected_status=0):
    result = CliRunner().invoke(main, ["config", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    assert SECRET not in result.output
    assert BASIC_AUTH not in result.output
    return result.output


@pytest.fixture
def write_files(tmp_path):
    """A function that writes `files` by relative path, and returns the path of the first."""

    def write_all(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path / next(iter(files))

    return write_all


@pytest.fixture
def convert(tmp_path, write_files):
    def convert_files(files):
        text = invoke_command("convert", write_files(files), "--hosts-dir", tmp_path / "hosts")
        return Converted(text, load_daemon_config({"config": write_files({"new/a.toml": text})}))

    return convert_files


@pytest.mark.parametrize(
    ("version", "runtime", "images"), [(2, CRI, CRI), (3, RUNTIME, IMAGES), (4, RUNTIME, IMAGES)]
)
def test_containerd_settings_and_imports(convert, version, runtime, images):
    text, config = convert(
        {
            "config.toml": f"""
                version = {version}
                root = "/data/containerd"
                state = "/run/other"
                imports = ["conf.d/*.toml", "config.toml"]
                grpc.address = "/run/other.sock"
                debug.level = "warn"
                {CRI}.stream_idle_timeout = "1h30m"
                {images}.max_concurrent_downloads = 7
                {images}.unheard_of = "{SECRET}"
                {runtime}.cni.bin_dir = "/cni"
                {runtime}.enable_criu = false
                {runtime}.containerd.default_runtime_name = "runc"
                {runtime}.containerd.runtimes.runc.options.SystemdCgroup = true
                {runtime}.containerd.runtimes.kata.runtime_type = "io.containerd.kata.v2"
            """,
            "conf.d/99-gpu.toml": f"""
                version = 2
                [{CRI}.containerd]
                default_runtime_name = "nvidia"
                [{CRI}.containerd.runtimes.nvidia]
                runtime_type = "io.containerd.runc.v2"
                privileged_without_host_devices = true
                pod_annotations = ["nvidia.com/*"]
                options.binaryname = "/usr/bin/nvidia-container-runtime"
            """,
        }
    )
    assert (config.root, config.state, config.socket) == (
        Config().root,
        Config().state,
        Config().socket,
    )
    assert list(config.handlers) == ["runc", "nvidia"]
    assert config.get_handler("").runtime == "/usr/bin/nvidia-container-runtime"
    assert config.get_handler("").privileged_without_host_devices
    assert config.containers.pass_annotations == ("nvidia.com/*",)
    assert (config.cgroup_driver, config.log_level) == ("systemd", "warning")
    assert (config.pull.max_layers, config.streaming.idle_timeout) == (7, 5400)
    assert (config.cni_bin_dir, config.admission.deny) == ((Path("/cni"),), ("checkpoint",))
    for omitted in (
        'root = "/data/containerd"',
        "grpc.address",
        "unheard_of",
        "io.containerd.kata.v2",
    ):
        assert any(omitted in line for line in text.splitlines() if line.startswith("#"))


def test_key_that_containerd_ignores_is_not_activated(convert):
    text, config = convert({"config.toml": f'version = 3\n{CRI}.cni.conf_dir = "/stale"'})
    assert config.cni_conf_dir == Config().cni_conf_dir
    assert "containerd ignores it in a file of version 3" in text


def test_default_shim_runtime_is_not_replaced_with_runc(convert):
    source = f"""[{CRI}.containerd]
        default_runtime_name = "kata"
        runtimes.kata.runtime_type = "io.containerd.kata.v2"
    """
    assert convert({"config.toml": source}).config.runtime == "containerd-shim-kata-v2"


def test_gvisor_flags_and_base_spec_limits(convert, tmp_path):
    limits = [{"type": "RLIMIT_MEMLOCK", "soft": 1024, "hard": 2**64 - 1}]
    text, config = convert(
        {
            "config.toml": f"""[{CRI}.containerd.runtimes]
                runc.base_runtime_spec = "{tmp_path}/spec.json"
                gvisor.runtime_type = "io.containerd.runsc.v1"
                gvisor.options.ConfigPath = "{tmp_path}/runsc.toml"
            """,
            "runsc.toml": '[runsc_config]\nplatform = "kvm"\nroot = "/run/x"\nnvproxy = "true"',
            "spec.json": json.dumps({"process": {"rlimits": limits}}),
        }
    )
    assert config.handlers["gvisor"].arguments == ("--platform=kvm", "--nvproxy=true")
    assert 'runsc_config.root = "/run/x"' in text
    limit = config.containers.ulimits["memlock"]
    assert (limit.soft, limit.hard) == (1024, -1)


INLINE_REGISTRIES = f"""
    version = 2
    [{CRI}.registry]
    mirrors."docker.io".endpoint = ["mirror.example/v2/hub", "https://u:{SECRET}@second.example"]
    mirrors."lan:5000".endpoint = ["http://lan:5000"]
    mirrors."*".endpoint = ["https://all.example"]
    configs."mirror.example".auth.auth = "{BASIC_AUTH}"
    configs."mirror.example".tls.ca_file = "/etc/ca.pem"
    auths."https://private.example".identitytoken = "{SECRET}"
    headers.Authorization = ["{SECRET}"]
"""


def test_inline_registries(convert, tmp_path):
    converted = convert({"config.toml": INLINE_REGISTRIES})
    mirror, second, hub = converted.list_endpoints("docker.io")
    assert (mirror.url, mirror.tls.ca_files) == ("https://mirror.example/v2/hub", ("/etc/ca.pem",))
    assert (mirror.credentials.password, second.credentials.password) == (SECRET, SECRET)
    assert hub.credentials.is_empty
    assert [endpoint.url for endpoint in converted.list_endpoints("lan:5000")] == [
        "http://lan:5000/v2"
    ]
    fallback, private = converted.list_endpoints("private.example")
    assert (fallback.url, fallback.credentials.is_empty) == ("https://all.example/v2", True)
    assert private.credentials.identity_token == SECRET
    assert all(endpoint.credentials.is_empty for endpoint in converted.list_endpoints("quay.io"))
    assert stat.S_IMODE((tmp_path / "hosts/docker.io/hosts.toml").stat().st_mode) == 0o600


def test_registry_files_are_written_only_on_request_and_never_replaced(write_files, tmp_path):
    path = write_files({"config.toml": INLINE_REGISTRIES, "hosts/lan:5000/hosts.toml": "# mine"})
    before = sorted(tmp_path.rglob("*"))
    assert "run this command again with --hosts-dir" in invoke_command("convert", path)
    report = json.loads(invoke_command("convert", "--json", path))
    assert "mirror.example" in report["hosts_files"]["/etc/cri-shim/certs.d/docker.io/hosts.toml"]
    output = invoke_command("convert", path, "--hosts-dir", tmp_path / "hosts", expected_status=1)
    assert "lan:5000/hosts.toml exists with other contents" in output
    assert sorted(tmp_path.rglob("*")) == before


def test_inline_login_is_merged_with_existing_hosts_files(convert, tmp_path):
    converted = convert(
        {
            "config.toml": f"""[{CRI}.registry]
                config_path = "{tmp_path}/certs.d"
                configs."mirror.example".auth = {{ username = "node", password = "{SECRET}" }}
            """,
            "certs.d/_default/hosts.toml": '[host."https://mirror.example"]\nca = "ca.crt"',
            "certs.d/quay.io/hosts.toml": 'server = "https://quay.example"',
        }
    )
    mirror, _ = converted.list_endpoints("docker.io")
    assert mirror.credentials.password == SECRET
    assert mirror.tls.ca_files == (f"{tmp_path}/certs.d/_default/ca.crt",)
    assert [endpoint.url for endpoint in converted.list_endpoints("quay.io")] == [
        "https://quay.example/v2"
    ]


def test_crio_drop_ins_and_registries(convert, tmp_path):
    converted = convert(
        {
            "crio/crio.conf": f"""
                [crio]
                root = "/data/crio"
                runtime.log_level = "debug"
                runtime.default_env = ["TOKEN={SECRET}"]
                runtime.default_ulimits = ["nofile=1024:2048", "memlock=-1"]
                image.global_auth_file = "{tmp_path}/auth.json"
                metrics = {{ enable_metrics = true, metrics_port = 9537 }}
            """,
            "crio/crio.conf.d/10-runtime": """
                [crio.runtime]
                log_level = "error"
                default_runtime = "fast"
                runtimes.fast.runtime_path = "/opt/crun"
                runtimes.same.inherit_default_runtime = true
                runtimes.kata.runtime_type = "vm"
            """,
            "containers/registries.conf": """
                unqualified-search-registries = ["quay.io"]
                [[registry]]
                location = "docker.io"
                mirror = [{ location = "replaced.example" }]
                [[registry]]
                location = "quay.io/team"
                blocked = true
            """,
            "containers/registries.conf.d/1.conf": """
                [[registry]]
                prefix = "docker.io"
                location = "docker.io"
                blocked = true
                mirror = [
                  { location = "mirror.example/hub", pull-from-mirror = "digest-only" },
                  { location = "lan:5000", insecure = true },
                ]
            """,
            "containers/certs.d/mirror.example/ca.crt": "",
            "containers/policy.json": '{"default": [{"type": "reject"}]}',
            "auth.json": json.dumps({"auths": {"mirror.example": {"auth": BASIC_AUTH}}}),
        }
    )
    text, config = converted
    assert (config.root, config.log_level, config.runtime) == (Config().root, "error", "/opt/crun")
    assert {name: handler.runtime for name, handler in config.handlers.items()} == {
        "fast": "/opt/crun",
        "same": "/opt/crun",
    }
    assert "NET_RAW" not in config.containers.capabilities
    assert config.containers.ulimits["nofile"].hard == 2048
    assert config.metrics.address == "127.0.0.1:9537"
    mirror, lan_https, lan_http, hub = converted.list_endpoints("docker.io")
    assert (mirror.url, mirror.capabilities) == ("https://mirror.example/v2/hub", ("pull",))
    assert mirror.tls.ca_files == (f"{tmp_path}/containers/certs.d/mirror.example/ca.crt",)
    assert mirror.credentials.password == SECRET
    assert (lan_https.tls.skip_verify, lan_http.url) == (True, "http://lan:5000/v2")
    assert hub.capabilities == ("push",)
    for omitted in ("registry quay.io/team", "NOT blocked", "policy.json", "default_env", "kata"):
        assert omitted in text


@pytest.mark.parametrize(
    "source",
    [
        f"""[{NRI}]
            socket_path = "/run/other.sock"
            plugin_request_timeout = "500ms"
            default_validator.enable = true
            default_validator.reject_oci_hook_adjustment = true
            default_validator.required_plugins = ["policy"]
        """,
        """[crio.nri]
            nri_listen = "/run/other.sock"
            nri_plugin_request_timeout = "500ms"
            default_validator.nri_enable_default_validator = true
            default_validator.nri_validator_reject_oci_hook_adjustment = true
            default_validator.nri_validator_required_plugins = ["policy"]
        """,
    ],
)
def test_nri_settings(convert, source):
    nri = convert({"peer.conf": source}).config.nri
    assert (nri.socket, nri.request_timeout) == (Path("/run/other.sock"), 0.5)
    assert (nri.validator.reject_hooks, nri.validator.required_plugins) == (True, ("policy",))


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        (f"{CRI}.containerd.discard_unpacked_layers = false", "set pull.keep_blobs"),
        ('crio.storage_option = ["overlay.size=10G"]', "set containers.max_writable_bytes"),
        (
            '[[registry]]\nlocation = "r.example"\n'
            'mirror = [{ location = "m.example", pull-from-mirror = "tag-only" }]',
            'mirror m.example: pull-from-mirror = "tag-only"',
        ),
    ],
)
def test_setting_that_needs_a_decision_is_explained(convert, source, expected_text):
    assert expected_text in convert({"peer.conf": source}).text


def test_crio_without_a_main_file(write_files):
    drop_in = write_files({"crio/crio.conf.d/10.conf": '[crio.runtime]\ndefault_runtime = "runc"'})
    for path in (drop_in, drop_in.parent, drop_in.parent.with_name("crio.conf")):
        assert json.loads(invoke_command("convert", "--json", path))["config"]["runtime"] == "runc"


def test_line_break_in_a_value_stays_in_its_comment(convert):
    source = r"""
        root = "a\nlog_level = 'debug'"
        "b\nstate = '/c'" = 1
        debug.level = "x\ny"
    """
    config = convert({"config.toml": source}).config
    assert (config.log_level, config.state) == ("info", Config().state)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("version = 5", "`version` is 5; expected 1 to 4"),
        ("version = ", "is not valid TOML"),
        ('imports = ["absent.toml"]', "imports 'absent.toml', which is not a file"),
        (f"{CRI}.cni.conf_dir = 1", "cni.conf_dir`: Expected `str`, got `int`"),
        (f'{CRI}.containerd.default_runtime_name = "x"', "is 'x'; expected one of runc"),
        (f'{CRI}.registry.configs.r.auth.auth = "{SECRET}"', "is not USERNAME:PASSWORD in base64"),
        ('crio.runtime.default_runtime = "RUNC"', "is 'RUNC'; expected one of crun, runc"),
        (f'{CRI}.registry.mirrors.r.endpoint = ["m:port"]', "m:port' is not an http or https URL"),
        ('log_level = "info"', "has no setting of containerd or CRI-O"),
    ],
)
def test_bad_input_names_the_cause(write_files, source, expected_message):
    path = write_files({"config.toml": source})
    assert expected_message in invoke_command("convert", path, expected_status=1)


@pytest.mark.parametrize(
    ("source", "peer"),
    [("version = 2", "containerd"), ("[crio.runtime]", "CRI-O"), ("[[registry]]", "CRI-O")],
)
def test_check_recognizes_a_peer_file(write_files, source, peer):
    output = invoke_command("check", write_files({"config.toml": source}), expected_status=1)
    assert f"it has settings of {peer}" in output
    assert "cri-shim config convert" in output
