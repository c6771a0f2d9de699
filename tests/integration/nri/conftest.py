"""Fixtures that connect plugins to a daemon."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from testing.node import wait_until
from testing.nri_plugin import FakePlugin
from testing.runtimes import CriShim
from tests.cli_runner import run_cli  # noqa: F401


@pytest.fixture(scope="module")
def module_daemon(request, registry, _shared):
    """A daemon on crun, with the `DAEMON_TOML` of the test's module."""
    _shared.close()
    with CriShim(registry.address, runtime="crun", toml=request.module.DAEMON_TOML) as daemon:
        daemon.cri.pull_image()
        yield daemon
        print(daemon.log)


@pytest.fixture
def cri(module_daemon):
    """A client of the module's daemon. Its pods are removed after the test."""
    yield module_daemon.cri
    module_daemon.cri.remove_created_pods()


@pytest.fixture
def get_nri_info(cri):
    """A function that returns the `nri` document of the verbose status."""
    return lambda: json.loads(cri.Status(verbose=True).info["nri"])


@pytest.fixture
def connect_plugin(get_nri_info):
    """A function that takes the arguments of `FakePlugin`, and returns a synchronized one."""

    def list_names():
        return [plugin["name"] for plugin in get_nri_info()["plugins"]]

    def connect(*arguments, wait=True, **options):
        plugin = FakePlugin(*arguments, **options).connect(Path(get_nri_info()["socket"]))
        stack.callback(plugin.close)
        if wait:
            wait_until(lambda: plugin.full_name in list_names(), "the synchronization")
        return plugin

    with ExitStack() as stack:
        yield connect
    wait_until(lambda: not list_names(), "the plugins' disconnection")
