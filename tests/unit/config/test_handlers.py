"""The validation of `[handlers.NAME]` and `default_handler`."""

import pytest

from cri_shim.daemon.configuration import load_daemon_config
from cri_shim.errors import StartupError


def load_text(directory, text):
    (directory / "config.toml").write_text(text)
    return load_daemon_config({"config": directory / "config.toml"})


def test_default_handler_may_be_defined_in_a_drop_in(tmp_path):
    (tmp_path / "config.d").mkdir()
    (tmp_path / "config.d/gpu.toml").write_text('handlers.gpu.runtime = "wrapper"')
    assert load_text(tmp_path, 'default_handler = "gpu"').get_handler("").runtime == "wrapper"


def test_unknown_default_handler_is_rejected(tmp_path):
    with pytest.raises(StartupError, match=r"`default_handler`.*'gpu' \(configured: other\)"):
        load_text(tmp_path, 'default_handler = "gpu"\nhandlers.other.runtime = "crun"')


@pytest.mark.parametrize("argument", ["--root", "-root=/x", "--systemd-cgroup", r"--a\u0000"])
def test_reserved_or_malformed_argument_is_rejected(tmp_path, argument):
    with pytest.raises(StartupError, match="`arguments` has"):
        load_text(tmp_path, f'handlers.a = {{runtime = "runc", arguments = ["{argument}"]}}')
