from pathlib import Path

import pytest

from cri_shim.config.loader import load_config
from cri_shim.errors import StartupError


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "config.d").mkdir()
    return tmp_path / "config.toml"


def test_drop_ins_override_the_file_and_flags_override_both(config_file):
    config_file.write_text(
        'runtime = "a"\nnetwork = "bridge"\n[pull]\nmax_layers = 7\nmax_concurrent = 1'
    )
    (config_file.parent / "config.d/20.toml").write_text("pull.max_concurrent = 9")
    (config_file.parent / "config.d/10.toml").write_text('runtime = "b"\npull.max_concurrent = 8')
    config = load_config(config_file, {"runtime": "c"})
    assert (config.runtime, config.network) == ("c", "bridge")
    assert (config.pull.max_layers, config.pull.max_concurrent) == (7, 9)


def test_file_with_bom_and_crlf_loads(config_file):
    config_file.write_bytes(b'\xef\xbb\xbfcni_bin_dir = "/a"\r\nsocket = "unix:///s"\r\n')
    config = load_config(config_file, {})
    assert (config.cni_bin_dir, config.socket) == ((Path("/a"),), Path("/s"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("containers.ulimits.memlok = 1", "'memlok'"),
        ("containers.ulimits.core = -2", "`containers.ulimits.core`: Expected `int` >= -1"),
        ("containers.ulimits.core = {soft = 2, hard = 1}", "ulimits.core`: soft 2 exceeds hard 1"),
        ('cgroup-driver = "auto"', "unknown key `cgroup-driver`; did you mean `cgroup_driver`?"),
        ('[handlers.x]\nruntme = "a"', "`handlers.x.runtme`; did you mean `runtime`?"),
        (
            '[admission]\ndeny = ["exce"]',
            "`admission.deny[0]` cannot be 'exce'; did you mean `exec`",
        ),
        ('network = "x"', "the choices are bridge, cni"),
        ("pull.max_layers = 0", "`pull.max_layers`: Expected `int` >= 1"),
        (
            'handlers.a.runtime = "x"\nhandlers.b.runtime = 3',
            "`handlers.b.runtime`: Expected `str`",
        ),
        ("containers.blockio_classes.slow.weight = 1", "`containers.blockio_classes.slow.weight`"),
        ('[containers.rdt_classes."a/b"]', "`containers.rdt_classes`: Expected `str` matching"),
        ('[admission.plugins]\nsocket = "/s"', "write [[admission.plugins]]"),
        ("metrics.port = 9797", "the choices are address ([streaming] has such a key)"),
        ('tracing.endpoint = "http://user:word@127.0.0.1"', "cannot hold credentials"),
        ("root = 3", "`root`: Expected a path"),
        ("root = ", "not valid TOML"),
    ],
)
def test_error_names_file_and_key(config_file, text, message):
    config_file.touch()
    (config_file.parent / "config.d/bad.toml").write_text(text)
    with pytest.raises(StartupError, match=r"config\.d/bad\.toml") as caught:
        load_config(config_file, {})
    assert message in str(caught.value)


def test_tilde_expands_to_home_directory(config_file, monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    config_file.write_text('hosts_dir = "~/certs.d"')
    assert load_config(config_file, {}).hosts_dir == Path("/home/u/certs.d")


def test_explicit_file_must_exist(config_file):
    with pytest.raises(StartupError, match="No such file"):
        load_config(config_file, {})


def test_key_in_wrong_table_suggests_correct_table(config_file):
    config_file.write_text('[pull]\nlog_level = "debug"')
    with pytest.raises(StartupError, match=r"`pull\.log_level`; it belongs above every table"):
        load_config(config_file, {})


def test_rootless_defaults_use_xdg_directories(monkeypatch, tmp_path):
    monkeypatch.setenv("ROOTLESSKIT_STATE_DIR", "/anywhere")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", "/user")
    monkeypatch.setenv("XDG_DATA_HOME", "not/absolute")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (tmp_path / ".config/cri-shim").mkdir(parents=True)
    (tmp_path / ".config/cri-shim/config.toml").write_text('state = "/chosen"')
    config = load_config(None, {})
    assert config.socket == Path("/user/cri-shim/cri-shim.sock")
    assert config.root == tmp_path / ".local/share/cri-shim"
    assert config.state == Path("/chosen")


def test_rootless_node_uses_no_system_hooks_or_preload_directory(config_file, monkeypatch):
    monkeypatch.setenv("ROOTLESSKIT_STATE_DIR", "/run/user/1/node")
    monkeypatch.setenv("XDG_CONFIG_HOME", "/home/u/config")
    monkeypatch.setenv("XDG_DATA_HOME", "/home/u/data")
    config_file.write_text("pull.max_layers = 1")
    config = load_config(config_file, {})
    assert config.containers.hooks_dirs == (Path("/home/u/config/cri-shim/hooks.d"),)
    assert config.pull.preload_dir == Path("/home/u/data/cri-shim-preload")


def test_every_path_is_absolute_after_loading(config_file, monkeypatch):
    monkeypatch.chdir(config_file.parent)
    config_file.write_text("""
        cni_conf_dir = "net.d"
        cni_bin_dir = ["bin"]
        hosts_dir = "/etc/certs.d:certs.d"
        runtime = "bin/runc"
        handlers = {by_path.runtime = "./crun", by_name.runtime = "crun"}
        pull = {preload_dir = "preload", signature_keys = {"*" = ["key.pub"]}}
        admission.plugins = [{command = ["./check", "a/b"]}]
        [containers]
        cdi_dirs = ["cdi"]
        blockio_classes.slow.throttles = [{devices = ["sd?"]}]
    """)
    config = load_config(config_file, {})
    paths = {
        "net.d": config.cni_conf_dir,
        "bin": config.cni_bin_dir[0],
        "bin/runc": config.runtime,
        "crun": config.handlers["by_path"].runtime,
        "preload": config.pull.preload_dir,
        "key.pub": config.pull.signature_keys["*"][0],
        "check": config.admission.plugins[0].command[0],
        "cdi": config.containers.cdi_dirs[0],
        "sd?": config.containers.blockio_classes["slow"].throttles[0].devices[0],
    }
    assert list(map(str, paths.values())) == [str(config_file.parent / name) for name in paths]
    assert str(config.hosts_dir) == f"/etc/certs.d:{config_file.parent}/certs.d"
    assert config.handlers["by_name"].runtime == "crun"
    assert config.admission.plugins[0].command[1] == "a/b"
