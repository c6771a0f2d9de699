"""Looking up network interfaces."""

import errno
import socket
from unittest.mock import Mock

import pytest

from cri_shim.linux import netdev


def test_link_index_is_none_for_a_missing_interface():
    assert (netdev.get_link_index("lo"), netdev.get_link_index("no-such-link")) == (1, None)


@pytest.mark.parametrize(
    "error", [OSError("no interface with this name"), OSError(errno.ENODEV, "No such device")]
)
def test_missing_interface_is_detected_with_or_without_errno(monkeypatch, error):
    monkeypatch.setattr(socket, "if_nametoindex", Mock(side_effect=error))
    assert netdev.get_link_index("gone") is None


def test_other_errors_are_raised(monkeypatch):
    monkeypatch.setattr(socket, "if_nametoindex", Mock(side_effect=OSError(errno.EMFILE, "Full")))
    with pytest.raises(OSError, match="Full"):
        netdev.get_link_index("lo")
