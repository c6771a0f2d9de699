"""The socket at containerd's path never replaces a path that is in use."""

import os
import socket
from contextlib import ExitStack

import pytest

from cri_shim.config.settings import Config
from cri_shim.daemon import containerd_socket
from cri_shim.daemon.instance_lock import is_socket_listening


@pytest.fixture
def run_directory(tmp_path_factory):
    """A substitute for /run, whose name is short enough for socket paths."""
    return tmp_path_factory.mktemp("run")


@pytest.fixture
def socket_path(run_directory, monkeypatch):
    monkeypatch.setattr(containerd_socket, "SOCKET_PATH", run_directory / "containerd" / "sock")
    monkeypatch.setattr(containerd_socket, "_EXECUTABLE_DIRECTORIES", ())
    monkeypatch.setenv("PATH", str(run_directory))
    return containerd_socket.SOCKET_PATH


@pytest.fixture
def config(run_directory):
    return Config(socket=run_directory / "cri-shim.sock")


def listen_as_containerd(path):
    """Unlink `path` and listen on it, as containerd does. Return the socket."""
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener


@pytest.fixture
def create_socket(socket_path, config):
    """A function that calls `create_socket` with a plain listener for a server."""
    with ExitStack() as listeners:

        def bind_socket(path):
            listeners.enter_context(listen_as_containerd(path))

        yield lambda: containerd_socket.create_socket(config, bind_socket)


def test_socket_is_replaced_only_when_it_has_no_listener(socket_path, config, create_socket):
    with listen_as_containerd(socket_path):
        assert f"--containerd={config.socket}" in create_socket()
        containerd_socket.remove_socket(config)
        assert os.listdir(socket_path.parent) == [socket_path.name]
    assert create_socket() is None
    assert not socket_path.is_symlink()
    assert is_socket_listening(socket_path)
    containerd_socket.remove_socket(config)
    assert not os.listdir(socket_path.parent)


def test_a_containerd_that_starts_later_keeps_its_socket(socket_path, config, create_socket):
    assert create_socket() is None
    with listen_as_containerd(socket_path):
        assert "another program" in str(containerd_socket.check_socket(config))
        containerd_socket.remove_socket(config)
        assert is_socket_listening(socket_path)


def test_a_containerd_that_binds_first_keeps_its_socket(socket_path, config):
    with ExitStack() as listeners:

        def bind_both_sockets(path):
            listeners.enter_context(listen_as_containerd(path))
            listeners.enter_context(listen_as_containerd(socket_path))

        assert "cannot create" in containerd_socket.create_socket(config, bind_both_sockets)
        containerd_socket.remove_socket(config)
        assert is_socket_listening(socket_path)


def test_symlink_to_another_listening_socket_is_preserved(socket_path, config, create_socket):
    with listen_as_containerd(other := socket_path.with_name("other")):
        socket_path.symlink_to(other)
        assert create_socket()
        containerd_socket.remove_socket(config)
        assert socket_path.readlink() == other


def test_symlink_of_the_previous_release_is_replaced(socket_path, config, create_socket):
    socket_path.parent.mkdir()
    socket_path.symlink_to(config.socket)
    with listen_as_containerd(config.socket):
        assert create_socket() is None
    assert not socket_path.is_symlink()
    assert is_socket_listening(socket_path)


def test_main_socket_at_containerds_path_is_preserved(socket_path):
    with listen_as_containerd(socket_path):
        config = Config(socket=socket_path)
        assert containerd_socket.create_socket(config, pytest.fail) is None
        containerd_socket.remove_socket(config)
        assert is_socket_listening(socket_path)


def test_regular_file_is_preserved(socket_path, create_socket):
    socket_path.parent.mkdir()
    socket_path.write_text("kept")
    assert create_socket()
    assert socket_path.read_text() == "kept"


def test_leftover_socket_is_removed_if_dockerd_is_installed(socket_path, create_socket):
    create_socket()
    (socket_path.parents[1] / "dockerd").touch()
    assert "dockerd" in create_socket()
    assert not os.listdir(socket_path.parent)
