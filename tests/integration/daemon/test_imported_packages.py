"""Which heavy packages an idle daemon and each command import. Each costs time and memory.

If a feature fails one of these tests, make its import lazy.
"""

import re

import pytest

from cri_shim.cli.main import main
from tests.cli_runner import run_cli

__all__ = ["run_cli"]

PROFILE_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}
HEAVY_PACKAGES = {
    *("aiofiles", "click", "cryptography", "google.protobuf", "google.protobuf.json_format"),
    *("grpc", "grpc_health.v1", "grpc_reflection.v1alpha", "h11", "isal", "jeepney", "msgspec"),
    *("nacl", "opentelemetry", "prometheus_client", "pygments", "pyroute2", "rich.console"),
    *("re2", "socks", "structlog", "urllib3", "uvloop", "websockets", "yaml"),
    *("asyncio", "email", "http.client", "sqlite3", "tarfile", "tempfile"),
}
CONFIG_PACKAGES = {"click", "msgspec"}
CLIENT_PACKAGES = {"click", "asyncio", "google.protobuf", "grpc"}
LOG_PACKAGES = {"structlog", "rich.console"}  # structlog imports rich if it is installed
DAEMON_PACKAGES = CONFIG_PACKAGES | CLIENT_PACKAGES | LOG_PACKAGES | {"sqlite3", "uvloop"}


def list_heavy_packages(output):
    return HEAVY_PACKAGES.intersection(
        re.findall(r"^import time:.*\| +(\S+)$", output, re.MULTILINE)
    )


@pytest.fixture
def idle_daemon(daemon):
    return daemon(network="cni", env=PROFILE_IMPORTS, pull=False)


def test_idle_daemon_and_its_clients_import_only_what_they_use(idle_daemon, run_cli):
    assert list_heavy_packages(idle_daemon.log) == DAEMON_PACKAGES
    for arguments, expected_packages in {
        ("pulls", "--json"): CLIENT_PACKAGES,
        ("demo",): CLIENT_PACKAGES | {"msgspec", "tarfile", "tempfile"},
        ("doctor",): DAEMON_PACKAGES - {"uvloop", "sqlite3"} | {"tempfile"},
    }.items():
        output = run_cli(*arguments, "--socket", idle_daemon.socket, env=PROFILE_IMPORTS)
        assert list_heavy_packages(output) == expected_packages, arguments


@pytest.mark.parametrize(
    ("arguments", "expected_packages"),
    [
        ("--version", {"click"}),
        ("--help", {"click"}),
        ("completion bash", {"click"}),
        ("config defaults", CONFIG_PACKAGES),
        ("config show", CONFIG_PACKAGES),
        ("config check", CONFIG_PACKAGES),
    ],
)
def test_offline_command_imports_only_what_it_uses(node, run_cli, arguments, expected_packages):
    output = run_cli(*arguments.split(), env=PROFILE_IMPORTS)
    assert list_heavy_packages(output) == expected_packages


@pytest.mark.parametrize("command", main.commands)
def test_no_command_imports_a_feature_library_before_it_runs(run_cli, command):
    output = run_cli(command, "--help", env=PROFILE_IMPORTS)
    assert list_heavy_packages(output) <= DAEMON_PACKAGES | {"tarfile", "tempfile"}
