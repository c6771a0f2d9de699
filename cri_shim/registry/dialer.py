"""TCP connections: direct, with Happy Eyeballs (RFC 8305), or through a SOCKS5 proxy."""

import errno
import ipaddress
import os
import select
import socket
import time
from collections import deque
from itertools import chain, zip_longest
from typing import Any

lazy import socks

from cri_shim.registry.errors import FetchError
from cri_shim.registry.hostnames import encode_hostname
from cri_shim.registry.proxies import Proxy
from cri_shim.registry.stall_timeout import POLL_INTERVAL_SECONDS, Cancellation

_ATTEMPT_DELAY_SECONDS = 0.25

type _Address = tuple[int, tuple[Any, ...]]


def connect_tcp(
    host: str,
    port: int,
    timeout: float,
    cancellation: Cancellation,
    *,
    blocks_local_addresses: bool = False,
) -> socket.socket:
    """Return a non-blocking socket for the first address of `host` that accepts a connection.

    Attempts start _ATTEMPT_DELAY_SECONDS apart and overlap. Raise TimeoutError `timeout` seconds
    after the last one started, or the last OSError if all fail. With `blocks_local_addresses`,
    raise FetchError if `host` has a loopback or link-local address.
    """
    addresses = _resolve_addresses(host, port)
    if blocks_local_addresses and any(_is_local_address(address[0]) for _, address in addresses):
        raise FetchError(
            "refused", f"the image or its registry refers to {host}, which is local to this node"
        )
    attempts: dict[int, socket.socket] = {}
    poller = select.poll()
    error_number = errno.EHOSTUNREACH
    next_attempt_time = 0.0
    deadline = 0.0
    try:
        while addresses or attempts:
            cancellation.raise_if_cancelled()
            now = time.monotonic()
            if addresses and (not attempts or now >= next_attempt_time):
                try:
                    sock = _start_connection(addresses.popleft())
                except OSError as error:
                    error_number = error.errno or error_number
                    continue
                attempts[sock.fileno()] = sock
                poller.register(sock, select.POLLOUT)
                next_attempt_time = now + _ATTEMPT_DELAY_SECONDS
                deadline = now + timeout
            wait_seconds = (next_attempt_time if addresses else deadline) - now
            events = poller.poll(max(min(wait_seconds, POLL_INTERVAL_SECONDS), 0) * 1000)
            if not events and wait_seconds <= 0:
                raise TimeoutError
            for fd, _ in events:
                sock = attempts.pop(fd)
                if not (error_number := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return sock
                poller.unregister(fd)
                sock.close()
                next_attempt_time = 0
        raise OSError(error_number, os.strerror(error_number))
    finally:
        for sock in attempts.values():
            sock.close()


def connect_socks(host: str, port: int, timeout: float, proxy: Proxy) -> socket.socket:
    """Connect to `host` and `port` through `proxy`, which resolves `host`, as in Go."""
    sock: socket.socket = socks.create_connection(
        (host, port),
        timeout=timeout,
        proxy_type=socks.SOCKS5,
        proxy_addr=proxy.origin.host,
        proxy_port=proxy.origin.port,
        proxy_rdns=True,
        proxy_username=proxy.username or None,
        proxy_password=proxy.password or None,
    )
    return socket.socket(fileno=sock.detach())  # a plain socket supports dup()


def _resolve_addresses(host: str, port: int) -> deque[_Address]:
    """Return the addresses of `host`, alternating between address families."""
    by_family: dict[int, list[_Address]] = {}
    results = socket.getaddrinfo(encode_hostname(host), port, type=socket.SOCK_STREAM)
    for family, *_, address in results:
        by_family.setdefault(family, []).append((family, address))
    return deque(filter(None, chain.from_iterable(zip_longest(*by_family.values()))))


def _is_local_address(text: str) -> bool:
    address = ipaddress.ip_address(text)
    return address.is_loopback or address.is_link_local or address.is_unspecified


def _start_connection(address: _Address) -> socket.socket:
    family, socket_address = address
    sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    if (error_number := sock.connect_ex(socket_address)) not in (0, errno.EINPROGRESS):
        sock.close()
        raise OSError(error_number, os.strerror(error_number))
    return sock
