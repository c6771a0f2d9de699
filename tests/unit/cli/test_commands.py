"""Commands that need no root."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from cri_shim import __version__
from cri_shim.cli.main import main
from cri_shim.config.loader import load_config
from cri_shim.config.settings import Config

ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture
def config_file(tmp_path):
    return tmp_path / "config.toml"


def test_version_flag_prints_version(run_cli):
    assert run_cli("--version") == f"cri-shim {__version__}\n"


def test_serve_help_shows_schema_defaults(run_cli):
    text = "".join(run_cli("serve", "--help").split())
    assert f"[default:{Config().root}]" in text
    assert "--networkbridge|cni" in text
    assert "[default:/opt/cni/bin,then/usr/lib/cni]" in text


def test_serve_imports_no_daemon_library():
    source = "import sys, cri_shim.cli.main, cri_shim.cli.serve; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"msgspec", "grpc", "rich", "asyncio"} & set(modules)


def test_help_loads_no_command(run_cli):
    output = run_cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Serve the CRI." in output
    assert "grpc" not in output


@pytest.mark.parametrize("command", main.commands)
def test_every_listed_command_has_help(run_cli, command):
    assert f"Usage: cri-shim {command}" in run_cli(command, "--help")


def test_empty_config_path_is_rejected(run_cli):
    assert "'--config': the path is empty" in run_cli(
        "config", "show", "--config", "", expected_status=2
    )


def test_invalid_flag_value_suggests_nearest_choice(run_cli):
    assert "did you mean `bridge`?" in run_cli(
        "config", "check", "--network=brige", expected_status=1
    )


def test_bash_completes_commands_flags_and_values():
    script = """
    source <(cri-shim completion bash)
    for line in "do" "serve --cgr" "serve --network b"; do
      COMP_WORDS=(cri-shim $line) COMPREPLY=()
      COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
      _cri_shim_completion cri-shim
      echo "${COMPREPLY[@]}"
    done
    """
    completed = subprocess.check_output(["bash", "-c", script], text=True, env=ON_PATH)
    assert completed.split() == ["doctor", "--cgroup-driver", "bridge"]


@pytest.mark.needs("fish")
def test_fish_completes_commands_and_values(tmp_path):
    script = """
    cri-shim completion fish | source
    complete -C "cri-shim do"
    complete -C "cri-shim serve --network b"
    """
    completed = subprocess.check_output(
        ["fish", "--no-config", "-c", script], text=True, env=ON_PATH | {"HOME": str(tmp_path)}
    )
    assert [line.split()[0] for line in completed.splitlines()] == ["doctor", "bridge"]


def test_printed_defaults_equal_builtin_defaults(run_cli, config_file):
    config_file.write_text(run_cli("config", "defaults"))
    expected = "## The lowest level that is logged. Choices: debug, error, info, warning.\n"
    assert f'{expected}log_level = "info"\n' in config_file.read_text()
    assert load_config(config_file, {}) == load_config(Path(os.devnull), {})


def test_effective_values_round_trip(run_cli, config_file):
    config_file.write_text(
        '[handlers."a.b"]\nruntime = "x\\"y"\n[[admission.plugins]]\nsocket = "/s"'
    )
    expected = load_config(config_file, {"runtime": "crun"})
    config_file.write_text(run_cli("config", "show", "--config", config_file, "--runtime", "crun"))
    assert load_config(config_file, {}) == expected


def test_secrets_are_hidden(run_cli, config_file):
    config_file.write_text("""
        [[admission.plugins]]
        command = ["/check", "--token", "s3cret", "--api-key=s3cret", "PASSWORD=s3cret", "-v"]
        name = "https://user:s3cret@checks.example"
    """)
    output = run_cli("config", "show", "--config", config_file)
    assert "s3cret" not in output
    (plugin,) = tomllib.loads(output)["admission"]["plugins"]
    assert (
        " ".join(plugin["command"]) == "/check --token HIDDEN --api-key=HIDDEN PASSWORD=HIDDEN -v"
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[pul]", "did you mean `pull`?"),
        ('containers.capabilities = ["CHWON"]', "'CHWON' is not a capability"),
        ('handlers.x = {runtime = "runc", platform = "arm"}', "`handlers.x.platform`"),
        ('metrics.address = "9797"', "HOST:PORT"),
    ],
)
def test_check_rejects_invalid_configuration(run_cli, config_file, text, expected_message):
    config_file.write_text(text)
    output = run_cli("config", "check", config_file, expected_status=1)
    assert expected_message in output
    assert str(config_file) in output
