"""Netlink access in the calling thread's network namespace. All functions block.

`open_iproute` is the default. pyroute2's request machinery costs about 6 ms for each pod, a quarter
of a pod's start, so per-pod requests are encoded once and sent with `send_requests`.
"""

import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink import (
    NETLINK_EXT_ACK,
    NLM_F_ACK,
    NLM_F_REQUEST,
    NLMSG_DONE,
    NLMSG_ERROR,
    SOL_NETLINK,
)
from pyroute2.netlink.marshal import Marshal

ADDRESS_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_HEADER = struct.Struct("IHHII")  # nlmsghdr: length, type, flags, sequence number, port id
_RECEIVE_BYTES = 1 << 15


class MessageTemplate:
    """An encoded request with placeholders that `render` replaces."""

    def __init__(self, request: bytes, *placeholders: bytes) -> None:
        """Each of `placeholders` is an encoded value that does not occur in `request` by chance."""
        self._placeholders = placeholders
        self._segments = re.split(b"(%b)" % b"|".join(map(re.escape, placeholders)), request)

    def render(self, *values: bytes) -> bytes:
        """Return the request with `values`, each as long as its placeholder."""
        replacements = dict(zip(self._placeholders, values, strict=True))
        return b"".join([replacements.get(segment, segment) for segment in self._segments])


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise pyroute2's `NetlinkError` as an `OSError` with the kernel's message."""
    try:
        yield
    except NetlinkError as error:
        raise OSError(*error.args) from error


@contextmanager
def open_iproute() -> Iterator[Any]:
    """Open pyroute2's routing socket. A failed request raises `OSError`."""
    with translate_errors(), IPRoute(ext_ack=True) as iproute:
        yield iproute


def build_attributes(**values: object) -> dict[str, Any]:
    """Return `values` as nested netlink attributes, in pyroute2's format."""
    return {"attrs": list(values.items())}


def encode_request(codec: Any, message_type: int, flags: int = 0, /, **values: object) -> bytes:
    """Encode a request with `codec`. Upper-case `values` are attributes; others are fields."""
    message = codec()
    message["header"].update(type=message_type, flags=flags | NLM_F_REQUEST | NLM_F_ACK)
    for name, value in values.items():
        if name.isupper():
            message["attrs"].append((name, value))
        else:
            message[name] = value
    message.encode()
    return bytes(message.data)


def build_request_from_reply(reply: bytes, message_type: int) -> bytes:
    """Return a request of `message_type` for the object that `reply` describes."""
    header = _HEADER.pack(len(reply), message_type, NLM_F_REQUEST | NLM_F_ACK, 0, 0)
    return header + reply[_HEADER.size :]


def send_requests(*requests: bytes, protocol: int = socket.NETLINK_ROUTE) -> list[bytes]:
    """Send `requests` in order and return the undecoded replies. Raise the first `OSError`."""
    replies: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as connection:
        connection.setsockopt(SOL_NETLINK, NETLINK_EXT_ACK, 1)
        for request in requests:
            connection.send(request)
            replies += _receive_replies(connection)
    return replies


def _receive_replies(connection: socket.socket) -> Iterator[bytes]:
    while True:
        data = connection.recv(_RECEIVE_BYTES)
        offset = 0
        while offset < len(data):
            length, message_type, *_ = _HEADER.unpack_from(data, offset)
            reply = data[offset : offset + length]
            if message_type in (NLMSG_ERROR, NLMSG_DONE):
                _check_acknowledgement(reply)
                return
            yield reply
            offset += (length + 3) & ~3


def _check_acknowledgement(reply: bytes) -> None:
    (status,) = struct.unpack_from("i", reply, _HEADER.size)
    if status < 0:
        (message,) = Marshal().parse(reply)
        raise OSError(-status, message.get_attr("NLMSGERR_ATTR_MSG") or os.strerror(-status))
