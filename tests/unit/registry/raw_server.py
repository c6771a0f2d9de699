"""A loopback server that sends given bytes as its HTTP response."""

import socket
import threading
from contextlib import closing, contextmanager, suppress

from cri_shim.registry.transport import HttpTransport
from cri_shim.registry.types import Credentials, Endpoint, TlsSettings


@contextmanager
def open_raw_response(data, method="GET", headers=None):
    """Yield the transport's response from a server that sends `data` and disconnects."""

    def send_data():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(data)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(HttpTransport({}, 30)) as transport,
    ):
        thread = threading.Thread(target=send_data, daemon=True)
        thread.start()
        url = "http://{}:{}/v2".format(*listener.getsockname())
        endpoint = Endpoint(url, False, (), TlsSettings(), (), Credentials(), "", 30)
        try:
            with transport.send_request(endpoint, method, url, headers or {}) as response:
                yield response
        finally:
            listener.shutdown(socket.SHUT_RDWR)
