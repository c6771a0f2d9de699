"""Fixtures for lazy images."""

from contextlib import ExitStack

import pytest

from cri_shim.linux import mounts
from testing import node as node_harness
from testing.node import run_command, wait_until
from testing.registry_proxy import RegistryProxy
from testing.runtimes import CriShim
from tests.cli_runner import run_cli  # noqa: F401
from tests.integration.lazy.lazy_images import LAZY_TOML, require_lazy_kernel, wait_for_completion


@pytest.fixture(scope="module")
def lazy_kernel(node):
    """Skips the module on a kernel without lazy layers."""
    require_lazy_kernel()


@pytest.fixture
def proxy(registry):
    """A link to the registry that the test may break."""
    with RegistryProxy(registry) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def _module_daemon(lazy_kernel, registry, _shared):
    _shared.close()
    with CriShim(registry.address, toml=LAZY_TOML) as daemon:
        yield daemon


@pytest.fixture
def lazy_daemon(_module_daemon, proxy):
    """The module's daemon, for which every registry is lazy. It is emptied after the test."""
    daemon = _module_daemon
    daemon.route_registry(proxy.address, proxy.address)
    log_offset = len(daemon.log)
    yield daemon
    print(daemon.log[log_offset:])
    if not daemon.is_running:
        daemon.start()
    daemon.cri.remove_created_pods()
    for image in daemon.cri.ListImages().images:
        daemon.cri.RemoveImage(image={"image": image.id})
    wait_for_completion(daemon.cri)
    wait_until(lambda: not any((daemon.root / "images/layers").iterdir()), "layers to be deleted")


@pytest.fixture
def mount_filesystem(node):
    """A function that mounts a new filesystem, and returns its path. Request it before `daemon`."""
    with ExitStack() as stack:

        def mount_new(*arguments):
            directory = node_harness.create_temporary_directory("disk")
            run_command("mount", *arguments, directory)
            stack.callback(mounts.unmount, directory)
            return directory

        yield mount_new


@pytest.fixture
def start_daemon(mount_filesystem, daemon, proxy):
    """A function that starts a lazy daemon with more `toml`, and optionally another `root`."""

    def start_lazy_daemon(toml="", root=None, **options):
        runtime = daemon(start=False, runtime="crun", toml=LAZY_TOML + toml, **options)
        runtime.root = root or runtime.root
        runtime.route_registry(proxy.address, proxy.address)
        return runtime.start()

    return start_lazy_daemon
