"""Fixtures that run cri-shim."""

from contextlib import ExitStack, contextmanager

import hypothesis
import pytest

from testing import leaks
from testing.cluster import Cluster
from testing.runtimes import CriShim

# Property tests generate the same examples in every run, and assert nothing about speed.
hypothesis.settings.register_profile(
    "reproducible",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("reproducible")


class SharedDaemon:
    """One daemon for many tests. It is stopped for a test that starts its own."""

    def __init__(self, registry):
        self._registry = registry
        self._daemon = None

    def get_daemon(self):
        """Return the running daemon, with busybox pulled. Start it if necessary."""
        if not self._daemon:
            self._daemon = CriShim(self._registry.address).start()
        if not self._daemon.cri.ImageStatus(image={"image": self._daemon.cri.image}).image.id:
            self._daemon.cri.pull_image()
        return self._daemon

    def close(self):
        """Stop the daemon, if it is running."""
        daemon = self._daemon
        self._daemon = None
        if daemon:
            daemon.close()


@pytest.fixture(scope="session")
def _shared(registry):
    shared = SharedDaemon(registry)
    yield shared
    shared.close()


@pytest.fixture
def shared_daemon(_shared):
    """A daemon with default settings on the built-in bridge, which later tests reuse."""
    daemon = _shared.get_daemon()
    log_offset = len(daemon.log)
    yield daemon
    print(daemon.log[log_offset:])  # pytest shows it when the test has failed
    try:
        daemon.cri.remove_created_pods()
    except Exception:
        _shared.close()
        raise


@pytest.fixture
def cri(shared_daemon):
    """A client of the shared daemon, with busybox pulled. Its pods are removed after the test."""
    return shared_daemon.cri


@pytest.fixture
def daemon(request, registry, _shared):
    """A factory of daemons for this test alone. Keywords are those of `CriRuntime`."""
    if "shared_daemon" not in request.fixturenames:
        _shared.close()  # two daemons would share the bridge and its address range
    with ExitStack() as stack:

        def create_daemon(*, start=True, pull=True, **settings):
            runtime = CriShim(registry.address, **settings)
            stack.callback(lambda: runtime.process and print(runtime.log))
            stack.callback(runtime.close)
            if start:
                runtime.start()
                if pull:
                    runtime.cri.pull_image()
            return runtime

        yield create_daemon


@pytest.fixture(scope="module")
def cluster(request, registry, _shared):
    """A real cluster. Indirect parameters are keywords of `Cluster` and of `CriRuntime`."""
    _shared.close()
    settings = dict(getattr(request, "param", {}))
    options = {key: settings.pop(key, None) for key in ("feature_gates", "kubelet_config")}
    with CriShim(registry.address, **settings) as runtime, Cluster(runtime, **options) as cluster:
        yield cluster


@pytest.fixture
def no_leaks(node):
    """`with no_leaks(daemon):` fails if the block leaves a mount, cgroup, link, process or file."""

    @contextmanager
    def assert_no_daemon_leaks(daemon):
        # The first pod creates the resources that all pods share, such as the bridge.
        pod = daemon.cri.run_default_pod()
        daemon.cri.run_and_get_output(pod, ["true"])
        daemon.cri.remove_pod(pod)
        with leaks.assert_no_leaks(daemon.root, daemon.state):
            yield

    return assert_no_daemon_leaks
