"""Options, markers and fixtures of every suite. As root, pytest runs in a temporary node."""

import os
from pathlib import Path

import pytest

from testing import node as test_node
from testing.registry import Registry

# Tests in these directories need no root, and must not request the `node` fixture.
UNIT_TEST_DIRECTORIES = [test_node.REPOSITORY_ROOT / "tests" / name for name in ("unit", "fuzz")]


def is_unit_test_path(path):
    """Return whether `path` is in one of UNIT_TEST_DIRECTORIES."""
    return any(map(Path(path).resolve().is_relative_to, UNIT_TEST_DIRECTORIES))


def pytest_addoption(parser):
    """Add --no-node and --slow to `parser`."""
    parser.addoption("--no-node", action="store_true", help="do not create a temporary node")
    parser.addoption("--slow", action="store_true", help="run the slow tests too")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """As root, re-execute pytest in a new node unless only unit tests are selected."""
    option = config.option
    if test_node.is_in_test_node():
        option.basetemp = option.basetemp or test_node.create_temporary_directory("t")
        return
    paths = [argument.partition("::")[0] for argument in config.args]
    if os.geteuid() == 0 and not option.no_node and not all(map(is_unit_test_path, paths)):
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        test_node.enter_test_node()


def pytest_collection_modifyitems(config, items):
    """Deselect tests by `slow` and `outside_node`, and skip those whose `needs` are missing."""

    def is_deselected(item):
        if item.get_closest_marker("slow") and not config.option.slow:
            return True
        return item.get_closest_marker("outside_node") and test_node.is_in_test_node()

    config.hook.pytest_deselected(items=list(filter(is_deselected, items)))
    items[:] = [item for item in items if not is_deselected(item)]
    for item in items:
        required = [name for marker in item.iter_markers("needs") for name in marker.args]
        if missing := [name for name in required if not test_node.find_executable(name)]:
            item.add_marker(pytest.mark.skip(reason=f"not on PATH: {', '.join(missing)}"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Fail `item` if it is a unit test that requests a node."""
    if "node" in item.fixturenames and is_unit_test_path(item.path):
        pytest.fail(f"{item.name} requests a node; move it to tests/integration", pytrace=False)


@pytest.fixture(scope="session")
def node():
    """The node's temporary directory. A test that requests it runs as root in that node."""
    if not test_node.is_in_test_node():
        pytest.skip("creating a temporary node requires root")
    return Path(os.environ["CRI_NODE"])


@pytest.fixture(scope="session")
def registry(node):
    """A registry on loopback that serves the fixture images."""
    with Registry() as registry:
        yield registry
