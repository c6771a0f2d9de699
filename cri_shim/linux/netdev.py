"""Network interfaces and sysctls in the calling thread's namespace. All functions block."""

import errno
import fcntl
import os
import socket
import struct
from contextlib import suppress

from cri_shim.linux.filesystem import closing_fd

IFF_UP = 0x1
_SIOCGIFFLAGS = 0x8913
_SIOCSIFFLAGS = 0x8914
_SIOCGIFMTU = 0x8921
_SIOCGIFADDR = 0x8915
_SIOCSIFADDR = 0x8916
_IFREQ = struct.Struct("16si20x")
_IFREQ_ADDRESS = struct.Struct("16sH2x4s16x")
_IN6_IFREQ = struct.Struct("16sIi")


def set_link_up(name: str) -> None:
    """Set the interface `name` administratively up."""
    _call_link_ioctl(_SIOCSIFFLAGS, name, _call_link_ioctl(_SIOCGIFFLAGS, name) | IFF_UP)


def get_mtu(name: str) -> int:
    """Return the MTU of the interface `name`."""
    return _call_link_ioctl(_SIOCGIFMTU, name)


def restore_address(name: str, address: str) -> None:
    """Add `address` to the interface `name`: IPv6 if missing, IPv4 only if it has no address."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    packed = socket.inet_pton(family, address)
    with socket.socket(family, socket.SOCK_DGRAM) as control_socket:
        if family == socket.AF_INET6:
            with suppress(FileExistsError):
                request = _IN6_IFREQ.pack(packed, 128, socket.if_nametoindex(name))
                fcntl.ioctl(control_socket, _SIOCSIFADDR, request)
            return
        request = _IFREQ_ADDRESS.pack(os.fsencode(name), family, packed)
        try:
            fcntl.ioctl(control_socket, _SIOCGIFADDR, request)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
            fcntl.ioctl(control_socket, _SIOCSIFADDR, request)


def get_link_index(name: str) -> int | None:
    """Return the index of the interface `name`, or None. This never waits for the RTNL lock."""
    try:
        return socket.if_nametoindex(name)
    except OSError as error:
        if error.errno not in (errno.ENODEV, None):  # some Python builds set no errno
            raise
        return None


def read_net_sysctl(path: str) -> int:
    """Return the integer at `path`, relative to /proc/sys/net."""
    with closing_fd(os.open(f"/proc/sys/net/{path}", os.O_RDONLY)) as fd:
        return int(os.read(fd, 32))


def write_net_sysctl(path: str, value: int) -> None:
    """Write `value` to `path`, relative to /proc/sys/net."""
    with closing_fd(os.open(f"/proc/sys/net/{path}", os.O_WRONLY)) as fd:
        os.write(fd, b"%d" % value)


def _call_link_ioctl(request: int, name: str, value: int = 0) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control_socket:
        response = fcntl.ioctl(control_socket, request, _IFREQ.pack(os.fsencode(name), value))
    return int(_IFREQ.unpack(response)[1])
